"""`polarrig init`."""

from pathlib import Path

import click

from polarrig_cli.options import DIRECTORY


@click.command("init")
@click.argument("study", type=DIRECTORY)
@click.option(
    "--master",
    metavar="HOST",
    help="The name or address by which the capture PCs reach this PC.  [default: its host name]",
)
@click.option(
    "--rig",
    metavar="NAME",
    help="The cameras to start from: phspd, realsense, femto or azure_kinect.  [default: phspd]",
)
def command(study: Path, master: str | None, rig: str | None) -> None:
    """Prepare STUDY for recording: its rig, its plan of takes, and keys for the nodes.

    Run it again after adding a node to study.toml. Settings, takes and keys are kept.
    """
    from capture.network.keys import get_credentials_path
    from polarrig import init_study

    nodes = init_study(study, master, rig).settings.capture.nodes
    click.echo(f"The rig, the plan and the subjects are in {study / 'study.toml'}.")
    click.echo("Copy each of these files to its capture PC, and there run `polarrig node FILE`:")
    for node in nodes:
        path = get_credentials_path(study, node)
        click.echo(f"  {path}" if path.exists() else f"  ({path.name} was moved, and stays valid)")
    click.echo(
        "Then run `polarrig record` on the study. To rehearse without cameras, add --simulate."
    )
