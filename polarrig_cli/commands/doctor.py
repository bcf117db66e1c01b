"""`polarrig doctor`."""

from pathlib import Path

import click

from polarrig_cli.options import DIRECTORY, PATH


@click.command("doctor")
@click.option(
    "--body-model",
    type=PATH,
    help="Check this SMPL file or directory instead of the bundled model.",
)
@click.option("--capture-pc", is_flag=True, help="Check only what recording needs.")
@click.option(
    "--folder",
    "recording_directory",
    type=DIRECTORY,
    help="Measure the write speed of this recording directory.",
)
@click.option("--network", is_flag=True, help="Also search the network for cameras.")
def command(
    body_model: Path | None, capture_pc: bool, recording_directory: Path | None, network: bool
) -> None:
    """Check this machine, and print the remedy for each failed check.

    Without --capture-pc, a missing sensor is not a failure.
    """
    from polarrig import doctor

    all_passed = True
    for diagnostic in doctor(body_model, capture_pc, recording_directory, network):
        outcome = "ok" if diagnostic.passed else "FAILED" if diagnostic.required else "absent"
        click.echo(f"{outcome:<8}{diagnostic.name:<21}{diagnostic.message}")
        all_passed &= diagnostic.passed or not diagnostic.required
    if not all_passed:
        raise SystemExit(1)
