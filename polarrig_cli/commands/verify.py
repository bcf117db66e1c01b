"""`polarrig verify`."""

from pathlib import Path
from typing import Any

import click

from polarrig_cli.options import PATH, scheduler_option, workers_option
from polarrig_cli.output import print_empty_splits, print_incompatibilities


@click.command("verify")
@click.argument("dataset", type=PATH)
@click.option(
    "--body-model",
    type=PATH,
    help="The SMPL file or directory that the labels use, to check the parameters too.",
)
@workers_option
@scheduler_option
def command(dataset: Path, **options: Any) -> None:
    """Check that a dataset in PHSPD's layout is complete, unaltered and agrees with its images."""
    from polarrig import verify

    result = verify(dataset, **options)
    print_empty_splits(result.empty_splits)
    print_incompatibilities(result.incompatibilities)
    if not result.has_checksums:
        click.echo("There is no manifest, so there are no checksums to compare.")
    for problem in result.problems:
        click.echo(f"Error: {problem}", err=True)
    if result.problems:
        raise SystemExit(1)
    take_count = result.take_count
    click.echo(f"OK: {result.frame_count:,} frames in {take_count} of {take_count} takes.")
