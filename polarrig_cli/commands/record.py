"""`polarrig record`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from polarrig_cli.options import DIRECTORY
from polarrig_cli.output import print_status

if TYPE_CHECKING:
    from polarrig.take import TakePurpose


@click.command("record")
@click.argument("study", type=DIRECTORY)
@click.option(
    "--simulate", is_flag=True, help="Rehearse: start the nodes on this PC, with simulated sensors."
)
@click.option(
    "--scale",
    type=float,
    default=1.0,
    show_default=True,
    help="With --simulate, multiply each image's width and height by this. Lower it on a slow PC.",
)
@click.option("--take", metavar="NAME", help="Record this one take, without the console.")
@click.option("--seconds", type=float, help="The take's duration.  [default: until Ctrl-C]")
@click.option("--subject", metavar="NAME", help="The name of the subject who is recorded.")
@click.option(
    "--purpose",
    type=click.Choice(["subject", "board", "sync"]),
    default="subject",
    show_default=True,
    help="A board take calibrates the rig. A sync take measures each camera's latency.",
)
def command(
    study: Path,
    simulate: bool,
    scale: float,
    take: str | None,
    seconds: float | None,
    subject: str | None,
    purpose: "TakePurpose",
) -> None:
    """Record takes into STUDY. Without --take, open the operator's console.

    A take never replaces another: if NAME is in use, it becomes NAME-2.
    """
    from polarrig import operate, record

    if take is not None:
        log = record(
            study,
            take,
            seconds,
            subject=subject,
            purpose=purpose,
            simulate=simulate,
            scale=scale,
            on_status=print_status,
        )
        click.echo(log.report())
    elif seconds is not None or purpose != "subject":
        raise click.UsageError("--seconds and --purpose need --take NAME.")
    elif not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError("The console needs a terminal. In a script, give --take NAME.")
    else:
        operate(study, subject=subject, simulate=simulate, scale=scale, on_status=print_status)
