"""`polarrig collect`."""

from pathlib import Path

import click

from polarrig_cli.options import DIRECTORY


@click.command("collect")
@click.argument("study", type=DIRECTORY)
@click.option(
    "--delete", is_flag=True, help="Delete each file from its node once the copy is verified."
)
@click.option(
    "--without",
    metavar="NODE",
    multiple=True,
    help="Complete the takes without this node's files, for example if its disk is lost.",
)
@click.option(
    "--accept-loss",
    metavar="TAKE",
    multiple=True,
    help="Use what remains of this collected take, whose damaged files cannot be restored.",
)
def command(
    study: Path, delete: bool, without: tuple[str, ...], accept_loss: tuple[str, ...]
) -> None:
    """Copy STUDY's recordings from the nodes, and verify them. An interrupted copy resumes."""
    from polarrig import collect

    results = collect(
        study, delete=delete, without=without, accept_loss=accept_loss, on_status=click.echo
    )
    if failed_count := sum(result.failed for result in results):
        raise click.ClickException(f"{failed_count} of {len(results)} takes were not collected.")
    if not results:
        click.echo("There is nothing to collect.")
