"""`polarrig export`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from annotate.export.formats import EXPORT_FORMATS
from polarrig_cli.options import DIRECTORY, PATH, scheduler_option, workers_option
from polarrig_cli.output import exit_on_failed_takes, print_empty_splits, print_incompatibilities

if TYPE_CHECKING:
    from annotate.export.exporter import ExportResult


@click.command("export")
@click.argument("study", type=PATH)
@click.argument("output_directory", metavar="OUT", type=DIRECTORY)
@click.option(
    "--format",
    type=click.Choice(list(EXPORT_FORMATS), case_sensitive=False),
    default="phspd",
    show_default=True,
    help=" ".join(f"{name}: {row.description}." for name, row in EXPORT_FORMATS.items()),
)
@click.option(
    "--take", "takes", multiple=True, help="Export only this take. Repeat the option for several."
)
@click.option(
    "--blur-faces/--no-blur-faces",
    default=None,
    help="Blur faces in dataset images and overlay videos.  "
    "[default: as in the last export to OUT, or else no]",
)
@click.option(
    "--include-flagged/--no-include-flagged",
    default=None,
    help="Also export flagged frames that were not accepted in review.  "
    "[default: as in the last export to OUT, or else no]",
)
@click.option(
    "--allow-loss",
    is_flag=True,
    help="Replace an exported take even if its input has since lost frames or images.",
)
@click.option(
    "--view-height",
    "view_height_px",
    type=int,
    metavar="PIXELS",
    help="The height of each view in an overlay video.  [default: 480]",
)
@workers_option
@scheduler_option
def command(study: Path, output_directory: Path, **options: Any) -> None:
    """Write the labelled takes to the directory OUT.

    A second run rewrites only what has changed, and removes the takes that are now left out.
    """
    from polarrig import export

    result = export(study, output_directory, **options)
    for take in result.written:
        counts = result.counts[take]
        click.echo(
            f"{take}: exported, {counts.labelled_count:,} of {counts.frame_count:,} frames labelled"
        )
    if result.unchanged:
        click.echo(f"Already up to date: {len(result.unchanged)} of the takes.")
    for take, reason in result.excluded.items():
        action = "removed" if take in result.removed else "left out"
        click.echo(f"{take}: {action}, because {reason}")
    for take in result.unknown_takes:
        click.echo(f"{take}: not in this study, and left in {output_directory} as it was")
    if not (result.written or result.unchanged or result.failed):
        click.echo("There is nothing to export: no take of a subject counts.")
    _print_omissions(result)
    print_empty_splits(result.empty_splits)
    print_incompatibilities(result.incompatibilities)
    exit_on_failed_takes(result.failed)


def _print_omissions(result: "ExportResult") -> None:
    """Print the totals of flagged frames and missing images, over written and unchanged takes."""
    takes = result.counts.values()
    if flagged_count := sum(take.flagged_count for take in takes):
        if result.includes_flagged:
            outcome = "included. Pass --no-include-flagged to leave them out"
        else:
            outcome = "left out. Accept them in `polarrig review`, or pass --include-flagged"
        click.echo(f"Flagged frames: {flagged_count:,} {outcome}.")
    if missing_count := sum(take.missing_polarization_count for take in takes):
        click.echo(f"Frames without a polarization image: {missing_count:,} left out.")
    if blank_counts := sum((Counter(take.blank_image_counts) for take in takes), Counter()):
        cameras = ", ".join(f"{count:,} of {camera}" for camera, count in blank_counts.items())
        click.echo(f"Missing images, written blank and listed in manifest.json: {cameras}.")
