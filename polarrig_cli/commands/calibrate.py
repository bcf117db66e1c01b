"""`polarrig calibrate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from polarrig_cli.logging_options import add_logging_options
from polarrig_cli.options import PATH, keypoint_layout_option, keypoints_option

if TYPE_CHECKING:
    from calibration.workflows import CalibrationResult

_BOARD_SYNTAX = (
    "The board, as charuco:COLUMNSxROWS:SQUARE_MM:MARKER_MM:DICTIONARY, which counts squares, or "
    "as checkerboard:COLUMNSxROWS:SQUARE_MM, which counts inner corners."
)
_board_option = click.option(
    "--board", help=f"{_BOARD_SYNTAX}  [default: the A0 board of `polarrig calibrate board`]"
)
_intrinsics_option = click.option(
    "--intrinsics",
    type=PATH,
    help="Take the lens parameters from this calibration file, and solve only the poses.",
)


class _DefaultCommandGroup(click.Group):
    """Treats any first argument that is not a subcommand as the path of a study."""

    ignore_unknown_options = True  # A study's options may come before it.

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] in self.commands:
            return super().resolve_command(ctx, args)
        unknown_options = {argument.partition("=")[0] for argument in args} - _list_option_names(
            calibrate_study_command
        )
        for name, subcommand in self.commands.items():
            if misplaced_options := unknown_options & _list_option_names(subcommand):
                raise click.UsageError(
                    f"{min(misplaced_options)} is an option of `polarrig calibrate {name}`. "
                    "Begin with that."
                )
        return "", calibrate_study_command, args


def _list_option_names(command: click.Command) -> set[str]:
    return {name for option in command.params for name in option.opts if name.startswith("-")}


@click.group(cls=_DefaultCommandGroup, subcommand_metavar="STUDY [TAKE]... | COMMAND [ARGS]...")
def command() -> None:
    """Calibrate the cameras from a board or a person.

    A calibration that fails its checks is not kept. For the options of a study's calibration, see
    `polarrig calibrate STUDY --help`.
    """


@add_logging_options
@click.command("study")
@click.argument("study", type=PATH)
@click.argument("takes", nargs=-1, metavar="[TAKE]...")
@_board_option
@_intrinsics_option
def calibrate_study_command(
    study: Path, takes: tuple[str, ...], board: str | None, intrinsics: Path | None
) -> None:
    """Calibrate from a study's newest board take, or from the named takes."""
    import tomlkit

    from polarrig import calibrate_study
    from polarrig.board import DEFAULT_BOARD

    result = calibrate_study(study, takes, board=board or DEFAULT_BOARD, intrinsics=intrinsics)
    _print_calibration_result(
        result, f"Adopted calibration {result.path.stem} from {', '.join(result.board_takes)}"
    )
    if outdated_takes := result.takes_with_older_calibration:
        click.echo(
            "Some takes were recorded after the board, but keep an older calibration. "
            "To give them this one, enter them under [take_calibrations] in study.toml:"
        )
        click.echo(tomlkit.dumps(dict.fromkeys(outdated_takes, result.path.stem)), nl=False)


@command.command("videos")
@click.argument("videos", nargs=-1, required=True, type=PATH, metavar="VIDEO...")
@_board_option
@click.option("--out", required=True, type=PATH, help="The Anipose TOML file to write.")
@_intrinsics_option
@click.option(
    "--lenses-only",
    is_flag=True,
    help="Solve each lens alone, to pass the result as --intrinsics later.",
)
@click.option(
    "--lags/--no-lags",
    default=True,
    show_default=True,
    help="Solve each camera's time offset, or treat the timestamps as exact.",
)
def calibrate_videos_command(
    videos: tuple[Path, ...], board: str | None, out: Path, **options: Any
) -> None:
    """Calibrate from footage of a board, and write a calibration file.

    Give one video or image directory for each camera, or the directory that contains them.
    """
    from polarrig import calibrate_videos
    from polarrig.board import DEFAULT_BOARD

    result = calibrate_videos(videos, board or DEFAULT_BOARD, out, **options)
    _print_calibration_result(result, f"Wrote {out}")


@command.command("people")
@click.argument("videos", nargs=-1, required=True, type=PATH, metavar="VIDEO...")
@click.option(
    "--intrinsics",
    type=PATH,
    help="A calibration file with the lens parameters. RGB-D recordings need none.",
)
@click.option(
    "--height",
    type=float,
    metavar="METRES",
    help="The person's standing height. RGB-D recordings need none.",
)
@click.option("--out", required=True, type=PATH, help="The Anipose TOML file to write.")
@keypoints_option
@keypoint_layout_option
@click.option(
    "--fps",
    type=float,
    help="The frame rate of image directories, or the true rate of slow-motion video.",
)
def calibrate_people_command(videos: tuple[Path, ...], out: Path, **options: Any) -> None:
    """Find the cameras' poses from a person who moves about, with no board."""
    from polarrig import calibrate_people

    click.echo(calibrate_people(videos, out=out, **options).verdict.format_table())
    click.echo(f"Passed. Wrote {out}.")


def _print_calibration_result(result: "CalibrationResult", outcome: str) -> None:
    from calibration.validation.summary import format_calibration_report

    click.echo(format_calibration_report(result.verdict))
    click.echo(f"Passed. {outcome}. Coverage and errors: {result.picture}")


@command.command("board")
@click.argument("out", type=PATH, metavar="OUT.pdf")
@_board_option
def save_board_command(out: Path, board: str | None) -> None:
    """Write the calibration board as a PDF file, to print at its true size."""
    from calibration.target.detection import has_half_turn_symmetry
    from polarrig import save_board
    from polarrig.board import DEFAULT_BOARD, CalibrationBoard

    calibration_board = CalibrationBoard.from_string(board or DEFAULT_BOARD)
    paper = save_board(calibration_board, out)
    click.echo(f"Wrote {calibration_board} to {out}. Print it at 100% on matt {paper} paper.")
    if has_half_turn_symmetry(calibration_board):
        click.echo(
            "It looks the same upside down, so it serves only for --lenses-only. "
            "A rig needs one odd and one even side."
        )


@command.command("polarization")
@click.argument("study", type=PATH)
@click.option("--dark", metavar="SOURCE", help="An image that was taken with the lens cap on.")
@click.option("--flat", metavar="SOURCE", help="An image of evenly lit matt paper.")
@click.option(
    "--polarizer",
    "polarizers",
    type=(click.FloatRange(-360, 360), str),
    multiple=True,
    metavar="DEGREES SOURCE",
    help="An image of a polarizer at an angle counter-clockwise from horizontal, as displayed. "
    "Give two or more.",
)
def calibrate_polarization_command(
    study: Path, dark: str | None, flat: str | None, polarizers: tuple[tuple[float, str], ...]
) -> None:
    """Measure the polarization sensor's dark level, channel gains and angles.

    A SOURCE is the name of a take, or a raw image file.
    """
    from polarrig import calibrate_polarization

    if len(dict(polarizers)) < len(polarizers):
        raise click.UsageError("Give each angle of --polarizer once.")
    version, measurement = calibrate_polarization(study, dark, flat, dict(polarizers))
    polarimetry = measurement.polarimetry
    gains = ", ".join(f"{gain:.4f}" for gain in polarimetry.gains)
    click.echo(
        f"Dark level {polarimetry.dark_level:.2%}; gains of 0, 45, 90 and 135 degrees: {gains}."
    )
    if measurement.errors_deg:
        direction = "counter-clockwise" if polarimetry.angle_sign > 0 else "clockwise"
        max_error_deg = max(map(abs, measurement.errors_deg.values()))
        click.echo(
            f"Angles run {direction} from {polarimetry.angle_zero_deg:.1f} degrees, "
            f"and match the polarizer within {max_error_deg:.1f}."
        )
    click.echo(f"Adopted calibration {version}.")
