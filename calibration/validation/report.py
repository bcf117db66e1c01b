"""The measured errors of a calibration, for the rig and for each camera."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray

_COVERAGE_GRID_SIZE = 8


@dataclass(frozen=True, eq=False)
class CameraCalibrationReport:
    """The errors of one camera, measured on held-out views."""

    camera: Camera
    pixels: FloatArray
    """All corners that the camera observed, shape (corners, 2)."""
    view_errors_px: FloatArray
    """Each held-out view's median reprojection error, shape (frames,). NaN without a view."""
    ranges_m: FloatArray
    """The distance to the board's center, shape (frames,)."""
    position_standard_error_mm: float
    """The jackknife estimate over the cross-validation folds."""
    rotation_standard_error_deg: float
    """The jackknife estimate over the cross-validation folds."""
    lag_s: float
    """The delay from timestamp to exposure, relative to the median camera."""

    @property
    def view_count(self) -> int:
        return int(np.isfinite(self.view_errors_px).sum())

    @property
    def rms_error_px(self) -> float:
        return compute_rms(self.view_errors_px)

    @property
    def rms_error_mm(self) -> float:
        """The reprojection error as a distance at the board."""
        return compute_rms(1000 * self.view_errors_px * self.ranges_m / self.camera.focal_px)

    @property
    def coverage(self) -> float:
        """The fraction of the cells of an 8 by 8 grid over the image that contain a corner."""
        extent = [(-1, side) for side in self.camera.size]
        counts, _ = np.histogramdd(self.pixels, bins=_COVERAGE_GRID_SIZE, range=extent)
        return float((counts > 0).mean())


@dataclass(frozen=True, eq=False)
class CalibrationReport:
    """The errors of a rig, and the acceptance checks that it failed."""

    cameras: tuple[CameraCalibrationReport, ...]
    size_errors_mm: FloatArray
    """Triangulated minus true distances between corners, shape (frames, corner pairs)."""
    depth_differences_mm: dict[tuple[str, str], FloatArray]
    """For each pair of depth cameras, the distance between their measurements of the board's
    surface, shape (frames, corners)."""
    failures: tuple[str, ...]
    """Messages with a cause and a remedy. A calibration with any failure is not stored."""
    notes: tuple[str, ...]
    """Warnings that do not prevent the calibration's use."""

    def with_note(self, note: str) -> Self:
        """Return a copy with `note` appended to `notes`."""
        return replace(self, notes=(*self.notes, note))


def compute_rms(values: FloatArray) -> float:
    """Return the root mean square of the finite values, or NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(finite**2))) if finite.size else np.nan
