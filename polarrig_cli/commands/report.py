"""`polarrig report`."""

from pathlib import Path

import click

from polarrig_cli.options import PATH, workers_option
from polarrig_cli.output import print_skipped_takes


@click.command("report")
@click.argument("study", type=PATH)
@workers_option
def command(study: Path, workers: int | None) -> None:
    """Write an HTML page on the quality of the study's labels, and one for each take.

    A second run rewrites only the pages of takes that have changed.
    """
    from polarrig import report

    result = report(study, workers)
    print_skipped_takes(result.skipped_takes)
    click.echo(f"The report is at {result.path}")
