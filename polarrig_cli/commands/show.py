"""`polarrig show`."""

from pathlib import Path
from typing import Any

import click

from polarrig_cli.options import PATH, bits_option, four_option


@click.command("show")
@click.argument("source", metavar="IMAGE...|DATASET", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, required=True, help="The PNG or JPEG file to write.")
@click.option("--take", help="The dataset's take to draw.  [default: the first with labels]")
@click.option(
    "--frame",
    type=int,
    help="The frame to draw, counted from 0.  [default: the middle labelled frame]",
)
@click.option(
    "--body-model", type=PATH, help="The dataset's body model, unless it is the bundled one."
)
@four_option
@bits_option
def command(source: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Draw the intensity, DoLP and AoLP of a polarization image.

    An image is a raw mosaic, a PHSPD pair, or four files whose names differ only in the angle. For
    a dataset, one frame is drawn, with its normal labels, mask and body.
    """
    from polarrig import show

    click.echo(f"{out}: from {show(source, out, **options)}.")
