"""`polarrig mark`."""

from pathlib import Path

import click

from polarrig_cli.options import PATH


@click.command("mark")
@click.argument("study", type=PATH)
@click.argument("takes", metavar="TAKE...", nargs=-1, required=True)
@click.option("--keep/--redo", default=None, help="Override the recording's verdict.")
@click.option(
    "--exclude/--include",
    default=None,
    help="Leave the takes out, or use them even if they are rehearsals or have the verdict redo.",
)
@click.option(
    "--people",
    metavar="SUBJECT,...",
    help="The subjects who are person 1, 2 and so on. An empty name skips a person.",
)
@click.option("--reset", is_flag=True, help="Remove the takes' earlier verdicts and exclusions.")
def command(
    study: Path,
    takes: tuple[str, ...],
    keep: bool | None,
    exclude: bool | None,
    people: str | None,
    reset: bool,
) -> None:
    """Change the verdict of takes, exclude or include them, or name their people.

    A take that is left out is not annotated, reported or exported, and affects no body shape or
    calibration. Its files are kept.
    """
    from polarrig import mark_takes

    reasons = mark_takes(
        study,
        takes,
        verdict=None if keep is None else "keep" if keep else "redo",
        excluded=exclude,
        people=None if people is None else [name.strip() for name in people.split(",")],
        reset=reset,
    )
    for take, reason in reasons.items():
        click.echo(f"{take}: left out, because {reason}" if reason else f"{take}: counts")
