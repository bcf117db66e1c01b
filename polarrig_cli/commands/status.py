"""`polarrig status`."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from polarrig_cli.options import PATH

_COLUMNS = (
    "name",
    "subject",
    "frames",
    "dropped",
    "skew_ms",
    "verdict",
    "labelled",
    "flagged",
    "state",
)


@click.command("status")
@click.argument("study", type=PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def command(study: Path, as_json: bool) -> None:
    """List a study's takes and their states."""
    from polarrig import status

    takes = status(study)
    if as_json:
        click.echo(json.dumps({"version": 1, "takes": list(map(asdict, takes))}, indent=2))
        return
    if not takes:
        click.echo("The study has no takes yet.")
        return
    rows = [
        _COLUMNS,
        *([_format_cell(getattr(take, column)) for column in _COLUMNS] for take in takes),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    for take in takes:
        if take.left_out:
            click.echo(f"{take.name}: left out, because {take.left_out}")
        for message in filter(None, (take.error, *take.warnings)):
            click.echo(f"{take.name}: {message}")


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1f}"
    return "-" if value is None else str(value)
