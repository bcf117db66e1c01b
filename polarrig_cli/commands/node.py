"""`polarrig node`."""

import time
from pathlib import Path

import click

from polarrig.settings.capture import DEFAULT_RECORDINGS_DIRECTORY
from polarrig_cli.options import DIRECTORY


@click.command("node")
@click.argument("key_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--folder",
    "recording_directory",
    type=DIRECTORY,
    default=DEFAULT_RECORDINGS_DIRECTORY,
    show_default=True,
    help="Where recordings are stored until they are collected. Choose a fast local disk.",
)
@click.option(
    "--master", metavar="HOST:PORT", help="Connect to this address instead of the one in KEY_FILE."
)
def command(key_file: Path, recording_directory: Path, master: str | None) -> None:
    """Record this PC's sensor on the master's commands, until Ctrl-C.

    KEY_FILE is the file that `polarrig init` created for this node. The master sends all settings.
    """
    from capture.network.keys import NodeCredentials
    from capture.node.service import Node, install_stop_signal_handlers

    credentials = NodeCredentials.load(key_file)
    if master:
        credentials = NodeCredentials.from_dict(
            credentials.model_dump() | {"master": master}, "--master"
        )
    recording_directory = recording_directory.expanduser()
    node = Node(credentials, recording_directory)
    click.echo(f"Node {credentials.node}, recording to {recording_directory / credentials.node}.")
    node.run(
        install_stop_signal_handlers(), lambda state: click.echo(f"{time.strftime('%X')}  {state}")
    )
