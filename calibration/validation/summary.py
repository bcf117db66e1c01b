"""Presentation of a calibration report as text and as a plot."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from calibration.validation.report import CalibrationReport, CameraCalibrationReport, compute_rms
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import write_atomically

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_HEADINGS = ("views", "coverage", "error px", "error mm", "position ±mm", "direction ±°")
_CAMERAS_PER_ROW = 4


def format_calibration_report(report: CalibrationReport) -> str:
    """Format a table of the cameras' errors, the rig's errors and the notes, but no failures."""
    cameras = [camera_report.camera for camera_report in report.cameras]
    name_width = max(len("camera"), *(len(camera.name) for camera in cameras))
    lines = ["  ".join(["camera".ljust(name_width), *_HEADINGS])]
    lines += [_format_camera_row(camera_report, name_width) for camera_report in report.cameras]
    if np.isfinite(size_error_mm := compute_rms(report.size_errors_mm)):
        lines.append(f"Board size error: {size_error_mm:.2f} mm.")
    lines += [
        f"Depth of {camera.name}: scale {camera.depth_scale:.4f}, "
        f"offset {camera.depth_offset_m * 1000:+.1f} mm."
        for camera in cameras
        if camera.kind == "depth"
    ]
    lines += [
        f"{first} and {second} disagree by {compute_rms(differences_mm):.2f} mm."
        for (first, second), differences_mm in report.depth_differences_mm.items()
    ]
    return "\n".join([*lines, *report.notes])


def _format_camera_row(report: CameraCalibrationReport, name_width: int) -> str:
    errors = (
        report.rms_error_px,
        report.rms_error_mm,
        report.position_standard_error_mm,
        report.rotation_standard_error_deg,
    )
    cells = (str(report.view_count), f"{report.coverage:.0%}", *(f"{e:.2f}" for e in errors))
    padded = (cell.rjust(len(heading)) for cell, heading in zip(cells, _HEADINGS, strict=True))
    return "  ".join([report.camera.name.ljust(name_width), *padded])


def save_report_plot(report: CalibrationReport, path: Path) -> None:
    """Save an image of each camera's coverage, above the held-out errors over time."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    row_count = -(-len(report.cameras) // _CAMERAS_PER_ROW) + 1
    # Camera names are user text, and must not be parsed as formulae.
    style = rc_context({"text.parse_math": False, "font.size": 9})
    with style, write_atomically(path) as temporary_path:
        figure = Figure(figsize=(14, 3 * row_count + 0.5))
        figure.subplots_adjust(0.05, 0.07, 0.99, 0.94, wspace=0.2, hspace=0.3)
        for position, camera_report in enumerate(report.cameras, start=1):
            _draw_coverage(figure.add_subplot(row_count, _CAMERAS_PER_ROW, position), camera_report)
        plots = _collect_error_series(report)
        first_position = (row_count - 1) * len(plots) + 1
        for position, (title, series) in enumerate(plots.items(), start=first_position):
            _draw_error_series(figure.add_subplot(row_count, len(plots), position), title, series)
        figure.savefig(temporary_path, dpi=100)


def _collect_error_series(report: CalibrationReport) -> dict[str, dict[str, FloatArray]]:
    """Return the per-frame errors by plot title and legend label, without empty plots."""
    plots = {"Held-out error, px": {r.camera.name: r.view_errors_px for r in report.cameras}}
    if np.isfinite(report.size_errors_mm).any():
        plots["Board size error, mm"] = {"": _compute_frame_rms(report.size_errors_mm)}
    if report.depth_differences_mm:
        plots["Depth disagreement, mm"] = {
            " and ".join(pair): _compute_frame_rms(differences_mm)
            for pair, differences_mm in report.depth_differences_mm.items()
        }
    return plots


def _compute_frame_rms(values: FloatArray) -> FloatArray:
    return np.array([compute_rms(frame_values) for frame_values in values])


def _draw_error_series(axes: Axes, title: str, series: dict[str, FloatArray]) -> None:
    lines = [axes.plot(values, ".", markersize=4)[0] for values in series.values()]
    axes.set(title=title, xlabel="board view", ylim=(0, 1.3 * axes.get_ylim()[1]))
    if any(series):
        axes.legend(lines, list(series), fontsize=7, loc="upper right", ncols=2)


def _draw_coverage(axes: Axes, report: CameraCalibrationReport) -> None:
    width, height = report.camera.size
    axes.plot(*report.pixels.T, ".", markersize=1.5)
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], aspect="equal")
    axes.set_title(f"{report.camera.name}: {report.view_count} views cover {report.coverage:.0%}")
