"""The `polarrig` command: lazy loading of subcommands, and errors without tracebacks."""

import logging
import os
import sys
from importlib import import_module
from io import TextIOWrapper
from typing import Any

import click

from polarrig.errors import PolarrigError, format_os_error
from polarrig.utils.installation import require_full_python
from polarrig_cli.logging_options import add_logging_options, set_log_level

logger = logging.getLogger(__name__)

# Libraries read these variables at import. OpenCV reports its failures through return values, so
# its log adds nothing. Each core has a worker and the matrices are small, so BLAS threads idle.
os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Each is `command` in the module of the same name. This table lets --help import none of them.
COMMANDS = {
    "demo": "Run the whole product on the simulated rig.",
    "doctor": "Check this machine's libraries, sensors and disk.",
    "init": "Create a study for recording.",
    "simulate": "Render takes, sample videos or a training set.",
    "import": "Add footage or a PHSPD dataset to a study.",
    "node": "Run one sensor on a capture PC.",
    "record": "Record takes with the rig.",
    "collect": "Copy recordings from the nodes and verify them.",
    "calibrate": "Calibrate the cameras from a board or a person.",
    "annotate": "Fit the body model to every frame.",
    "status": "List a study's takes and their states.",
    "mark": "Change the verdict of takes, or exclude them.",
    "report": "Write an HTML report on the quality of the labels.",
    "review": "Inspect and correct the worst frames in the browser.",
    "export": "Write the labels as a dataset or as motion files.",
    "verify": "Check an exported dataset.",
    "show": "Draw a polarization image, or a frame of a dataset with its labels.",
    "sfp": "Train, evaluate and run shape-from-polarization networks.",
}
_CAPTURE_NODE_COMMANDS = ("doctor", "node")


class LazyCommandGroup(click.Group):
    """Imports a command only when it is called, and prints expected errors as messages."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        if name not in _CAPTURE_NODE_COMMANDS:
            require_full_python(f"`polarrig {name}`")
        return add_logging_options(import_module(f"polarrig_cli.commands.{name}").command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        set_log_level(logging.WARNING)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # The reader of standard output has exited, which click handles silently.
        except (PolarrigError, ImportError, OSError) as error:
            logger.debug("The command failed.", exc_info=True)
            raise click.ClickException(_format_error(error)) from error


def _format_error(error: Exception) -> str:
    match error:
        case ModuleNotFoundError():
            return (
                f"{error}. This command needs the full install: run `pip install .` in the source "
                "directory."
            )
        case ImportError():
            return f"{error}. Run `polarrig doctor` for the remedy."
        case OSError():
            return format_os_error(error)
        case _:
            return str(error)


@click.group(
    cls=LazyCommandGroup,
    commands=[click.Command(name) for name in COMMANDS],  # For click's suggestions after a typo.
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="polarrig")
def main() -> None:
    """Record, label and export 3D human datasets from video, depth and polarization cameras."""
    # On Windows, redirected output uses a code page that cannot encode most non-ASCII names.
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)


add_logging_options(main)
