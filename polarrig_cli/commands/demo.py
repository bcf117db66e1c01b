"""`polarrig demo`."""

from pathlib import Path

import click

from polarrig_cli.options import PATH


@click.command("demo")
@click.argument("output_directory", metavar="[DIR]", type=PATH, default="demo")
def command(output_directory: Path) -> None:
    """Calibrate, record, annotate, export, verify and predict on the simulated rig.

    The results are written to DIR, which is `demo` by default.
    """
    from polarrig import demo

    demo(output_directory)
