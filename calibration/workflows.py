"""Calibration of a study or of separate footage. Only a result that passes validation is stored."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calibration.board_takes import find_takes_with_older_calibration, select_board_takes
from calibration.solve import SolvedCalibration, calibrate_rig
from calibration.validation.report import CalibrationReport
from calibration.validation.summary import format_calibration_report, save_report_plot
from polarrig.board import DEFAULT_BOARD, CalibrationBoard
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.importers.pairing import (
    find_camera_footage,
    get_distinguishing_name,
    match_paths_to_cameras,
)
from polarrig.importers.rgbd_devices import read_factory_lenses
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.io.footage import create_footage_source, open_footage_views
from polarrig.selection import TakeSelection
from polarrig.study import Study
from polarrig.take import RgbdSource, Take, TakeInfo
from polarrig.utils.files import make_natural_sort_key, write_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CalibrationResult:
    """A calibration that passed validation and was stored."""

    rig: Rig
    verdict: CalibrationReport
    """The errors measured by cross-validation."""
    path: Path
    """The calibration file. In a study, its stem is the name of the calibration version."""
    picture: Path
    """The plot of the board's coverage and the held-out errors."""
    board_takes: tuple[str, ...] = ()
    """The study's takes that were used. Empty for `calibrate_videos`."""
    takes_with_older_calibration: tuple[str, ...] = ()
    """The subject takes that were recorded after `board_takes` but keep an older calibration. To
    apply this one, list them under `[take_calibrations]` in `study.toml`."""


def calibrate_study(
    study: Study | Path | str,
    takes: Sequence[str] = (),
    *,
    board: str = DEFAULT_BOARD,
    intrinsics: Path | None = None,
) -> CalibrationResult:
    """Calibrate a study's rig, and make the result the calibration of new takes.

    Args:
        study: The study, or its directory.
        takes: The names of the board takes. The default is the newest one that counts.
        board: The board's description, as for `--board`.
        intrinsics: A calibration file whose intrinsics are kept. Without it they are solved,
            but imported RGB-D recordings keep their factory lenses.

    Raises:
        PolarrigError: If a board take is missing, left out or not collected, the board's views do
            not determine the rig, or the result fails validation. No calibration is then stored.
    """
    study = Study.open(study)
    board_takes = select_board_takes(study, takes)
    parsed_board = CalibrationBoard.from_string(board)
    known_intrinsics = _read_intrinsics(intrinsics)
    opened_takes = [study.take(name) for name in board_takes]
    if known_intrinsics is None and isinstance(source := opened_takes[0].info.source, RgbdSource):
        known_intrinsics = read_factory_lenses(source)
    solved = calibrate_rig(opened_takes, parsed_board, known_intrinsics)
    _require_no_failures(solved.report, study.root / "calibrations" / "failed.png")
    rig = _copy_current_polarimetry(study, solved.rig)
    is_rehearsal = any(map(TakeSelection(study).is_rehearsal, board_takes))
    path = study.get_calibration_path(_store_current_calibration(study, rig, is_rehearsal))
    write_text(path.with_suffix(".txt"), format_calibration_report(solved.report) + "\n")
    save_report_plot(solved.report, plot_path := path.with_suffix(".png"))
    logger.info("Stored the calibration as %s", path)
    older_takes = find_takes_with_older_calibration(study, board_takes)
    return CalibrationResult(rig, solved.report, path, plot_path, board_takes, older_takes)


def calibrate_videos(
    videos: Sequence[Path],
    board: str,
    out: Path,
    *,
    intrinsics: Path | None = None,
    lenses_only: bool = False,
    lags: bool = True,
) -> CalibrationResult:
    """Calibrate cameras from footage of a board, and write an Anipose TOML file.

    Args:
        videos: One video or image directory for each camera.
        board: The board's description, as for `--board`.
        out: The `.toml` file to write. The plot is written beside it.
        intrinsics: A calibration file whose intrinsics are kept, or None to solve them.
        lenses_only: Solve each camera's intrinsics separately, and no poses. The footage then
            need not be of one recording.
        lags: Solve each camera's time offset. If false, the timestamps are taken as exact.

    Raises:
        PolarrigError: If the arguments conflict, the board's views do not determine the cameras,
            or the result fails validation. `out` is then left unchanged.
    """
    parsed_board, output_path = CalibrationBoard.from_string(board), Path(out)
    validate_output_path(output_path, intrinsics)
    if intrinsics is not None and lenses_only:
        raise PolarrigError("--intrinsics and --lenses-only exclude each other. Pass one of them.")
    known_intrinsics = _read_intrinsics(intrinsics)
    paths = _assign_camera_names(find_camera_footage(videos), known_intrinsics)
    if lenses_only:
        takes = (open_footage_as_take({name: path}) for name, path in paths.items())
        solved = _merge_calibrations([calibrate_rig([take], parsed_board) for take in takes])
    else:
        take = open_footage_as_take(paths)
        solved = calibrate_rig([take], parsed_board, known_intrinsics, lags=lags)
    _require_no_failures(solved.report, output_path.with_suffix(".failed.png"))
    write_text(output_path, format_calibration_toml(solved.rig))
    save_report_plot(solved.report, plot_path := output_path.with_suffix(".verdict.png"))
    logger.info("Stored the calibration as %s", output_path)
    return CalibrationResult(solved.rig, solved.report, output_path, plot_path)


def validate_output_path(output_path: Path, intrinsics: Path | None) -> None:
    """Raise `PolarrigError` unless a calibration may be written to `output_path`."""
    if output_path.suffix.lower() != ".toml":
        raise PolarrigError(f"{output_path} must end in .toml. Correct --out.")
    if output_path == Study(output_path.parent).settings_path:
        raise PolarrigError(
            f"{output_path} has the name of a study's settings file. Choose another --out."
        )
    if intrinsics is not None and output_path.resolve() == Path(intrinsics).resolve():
        raise PolarrigError(f"{output_path} would overwrite the intrinsics. Choose another --out.")


def open_footage_as_take(paths: dict[str, Path]) -> Take:
    """Open videos or image directories, by camera name, as a board take outside any study."""
    source = create_footage_source(paths)
    info = TakeInfo(name="board", subject="", purpose="board", calibration=None, source=source)
    return Take(info, open_footage_views(source))


def _read_intrinsics(path: Path | None) -> Rig | None:
    return None if path is None else read_calibration(Path(path), read_poses=False)


def _store_current_calibration(study: Study, rig: Rig, is_rehearsal: bool) -> str:
    """Store `rig` as the study's current calibration, and return its version name.

    Takes that were recorded before any calibration use the first one made from a board. They are
    pinned to it when a later one replaces it.
    """
    previous = study.settings.real_calibration
    version = study.add_calibration(rig, make_default=False)
    # Only a board calibration has a text report. If none exists, `previous` came from an import
    # or a simulation.
    replaces_board_calibration = previous not in (None, version) and any(
        study.root.glob("calibrations/v*.txt")
    )
    names = study.take_names() if replaces_board_calibration else []
    takes = [study.read_take_info(name) for name in names]
    with study.editing() as settings:
        settings["calibration"] = version
        if is_rehearsal:
            settings["rehearsal_calibration"] = version
        for take in takes:
            if take.purpose == "subject" and take.calibration is None:
                settings.setdefault("take_calibrations", {}).setdefault(take.name, previous)
    return version


def _copy_current_polarimetry(study: Study, rig: Rig) -> Rig:
    """Copy the polarimetry, which a board cannot measure, from the study's current calibration."""
    if study.settings.real_calibration is None:
        return rig
    current = read_calibration(study.get_calibration_path(study.settings.real_calibration))
    polarimetry = {camera.name: camera.polarimetry for camera in current}
    cameras = tuple(
        replace(camera, polarimetry=polarimetry.get(camera.name, camera.polarimetry))
        for camera in rig
    )
    return replace(rig, cameras=cameras)


def _assign_camera_names(paths: list[Path], intrinsics: Rig | None) -> dict[str, Path]:
    """Return the footage by camera name, using the names in `intrinsics` if it is given."""
    paths_by_name = {get_distinguishing_name(path, paths): path for path in paths}
    if len(paths_by_name) < len(paths):
        raise PolarrigError(
            f"The {len(paths)} videos or directories have only {len(paths_by_name)} distinct "
            "names. Rename them so that each camera has its own."
        )
    if intrinsics is not None:
        names = [camera.name for camera in intrinsics]
        return match_paths_to_cameras(names, paths, all_cameras=False)
    return {name: paths_by_name[name] for name in sorted(paths_by_name, key=make_natural_sort_key)}


def _merge_calibrations(calibrations: list[SolvedCalibration]) -> SolvedCalibration:
    """Combine the calibrations of single cameras."""
    reports = [calibration.report for calibration in calibrations]
    merged = CalibrationReport(
        cameras=tuple(camera_report for report in reports for camera_report in report.cameras),
        size_errors_mm=np.zeros((0, 0)),
        depth_differences_mm={},
        failures=tuple(failure for report in reports for failure in report.failures),
        notes=tuple(note for report in reports for note in report.notes),
    )
    return SolvedCalibration(Rig(tuple(report.camera for report in merged.cameras)), merged)


def _require_no_failures(report: CalibrationReport, plot_path: Path) -> None:
    """Save the plot and raise a `PolarrigError` if the report has failures."""
    if report.failures:
        save_report_plot(report, plot_path)
        lines = ["The calibration failed, and was not stored.", format_calibration_report(report)]
        raise PolarrigError("\n".join([*lines, *report.failures, f"See {plot_path}."]))
