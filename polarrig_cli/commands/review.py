"""`polarrig review`."""

import signal
import time
from contextlib import suppress
from pathlib import Path

import click

from polarrig_cli.options import PATH
from polarrig_cli.output import print_skipped_takes


@click.command("review")
@click.argument("study", type=PATH)
@click.argument("takes", metavar="[TAKE]...", nargs=-1)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    help="The local port of the page.  [default: any free port]",
)
@click.option("--browser/--no-browser", default=True, help="Open the page, or only print its URL.")
def command(study: Path, takes: tuple[str, ...], port: int, browser: bool) -> None:
    """Inspect the worst frames of the named takes, or of all takes, in the browser.

    Each decision is saved at once. End with Ctrl-C.
    """
    import webbrowser

    from annotate.review.page import serve_review_page
    from polarrig import reviewing

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        reviewing(study, takes) as review,
        serve_review_page(review, port) as address,
    ):
        print_skipped_takes(review.skipped_takes)
        with suppress(KeyboardInterrupt):
            click.echo(f"Review at {address}\nEach decision is saved at once. End with Ctrl-C.")
            if browser:
                webbrowser.open(address)
            while True:
                time.sleep(60)
    click.echo("The labels include every decision.")
