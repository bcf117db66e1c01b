"""`polarrig annotate`."""

from pathlib import Path
from typing import Literal

import click

from polarrig_cli.options import PATH, scheduler_option, workers_option
from polarrig_cli.output import exit_on_failed_takes


def _parse_people(text: str) -> int | str:
    if text != "all" and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{text!r} is neither a number from 1 nor 'all'.")
    return text if text == "all" else int(text)


@click.command("annotate")
@click.argument("study", type=PATH)
@click.argument("takes", metavar="[TAKE]...", nargs=-1)
@click.option(
    "--people",
    metavar="N|all",
    type=_parse_people,
    help="How many people to label in each take. The study remembers the value.  [default: 1]",
)
@click.option(
    "--body-model",
    type=PATH,
    help="An SMPL, SMPL+H or SMPL-X file, or a directory of them. The study remembers the path.",
)
@click.option(
    "--relearn",
    is_flag=True,
    help="Estimate the body shapes and shift vectors again, as when a stored one is damaged.",
)
@workers_option
@scheduler_option
def command(
    study: Path,
    takes: tuple[str, ...],
    people: int | Literal["all"] | None,
    body_model: Path | None,
    relearn: bool,
    workers: int | None,
    scheduler: str | None,
) -> None:
    """Fit the body model to every frame of the named takes, or of all takes.

    A second run resumes the first, and recomputes only what has changed.
    """
    from polarrig import annotate

    result = annotate(
        study,
        takes,
        people=people,
        body_model=body_model,
        relearn=relearn,
        workers=workers,
        scheduler=scheduler,
    )
    for take in result.labelled:
        counts = result.counts[take]
        click.echo(f"{take}: {counts.labelled_count} of {counts.frame_count} frames labelled")
        for reason, count in counts.discard_counts.items():
            click.echo(f"  {count} discarded: {reason}")
        if counts.flagged_count:
            click.echo(f"  {counts.flagged_count} flagged: not exported unless accepted in review")
        if counts.missing_image_count:
            click.echo(f"  {counts.missing_image_count} images were missing or corrupt")
    for take, reason in result.excluded.items():
        click.echo(f"{take}: left out, because {reason}")
    for note in result.notes:
        click.echo(note)
    if result.unchanged:
        click.echo(f"Already up to date: {len(result.unchanged)} of the takes.")
    exit_on_failed_takes(result.failed)
