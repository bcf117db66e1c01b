"""The limits that a calibration must meet, and the messages for those that it exceeds."""

from collections.abc import Iterator

import numpy as np

from calibration.solver.bundle import BundleSolution, FreeParameters, adjust_bundle
from calibration.solver.lens import compute_round_trip_error_px
from calibration.target.observations import BoardObservations
from calibration.validation.report import CameraCalibrationReport, compute_rms
from polarrig.utils.arrays import FloatArray

MAX_ERROR_MM = 5.0
"""The reprojection error at the board. Beyond 5 m, the limit is 1 mm per metre of range."""
MAX_ERROR_PER_DIAGONAL = 0.003
"""The reprojection error as a fraction of the image's diagonal."""
MAX_SINGLE_CAMERA_ERROR_PX = 1.0
MAX_SIZE_ERROR_MM = 5.0
MAX_DEPTH_DIFFERENCE_MM = 10.0
MAX_STANDARD_ERROR_PER_RANGE = 0.03
"""The standard error of a camera's position as a fraction of its range to the board."""
MAX_RELATIVE_FOCAL_ERROR = 0.05
MAX_ROUND_TRIP_ERROR_PX = 0.05
LAG_WARNING_THRESHOLD_S = 0.01
COVERAGE_WARNING_THRESHOLD = 0.25

_SIGNIFICANT_ERROR_RATIO = 0.7
"""Given intrinsics are suspect only if solving them lowers the error below this ratio."""


def find_camera_failures(
    report: CameraCalibrationReport, camera_count: int, free: FreeParameters
) -> Iterator[str]:
    """Yield a message for each limit that one camera exceeds. A NaN value fails its check."""
    name, range_m = report.camera.name, float(np.median(report.ranges_m))
    solved_intrinsics = FreeParameters.LENSES in free
    limit_px = (
        MAX_ERROR_PER_DIAGONAL * np.hypot(*report.camera.size)
        if camera_count > 1
        else MAX_SINGLE_CAMERA_ERROR_PX
    )
    limit_mm = max(MAX_ERROR_MM, range_m)
    if not (report.rms_error_px <= limit_px and report.rms_error_mm <= limit_mm):
        hint = "" if solved_intrinsics else " Check that --intrinsics belongs to this lens."
        yield (
            f"{name} has a reprojection error of {report.rms_error_px:.1f} px, or "
            f"{report.rms_error_mm:.1f} mm; the limits are {limit_px:.1f} px and {limit_mm:.1f} "
            "mm. Record again with a stiff board, moved slowly, and let nothing touch a "
            f"camera.{hint}"
        )
    position_limit_mm = 1000 * MAX_STANDARD_ERROR_PER_RANGE * range_m
    if not report.position_standard_error_mm <= position_limit_mm:
        yield (
            f"{name}'s position has a standard error of {report.position_standard_error_mm:.0f} "
            f"mm; the limit is {position_limit_mm:.0f} mm. Record again, with the board near and "
            "far, tilted, and at the edges of its image."
        )
    if solved_intrinsics and not (
        compute_round_trip_error_px(report.camera) < MAX_ROUND_TRIP_ERROR_PX
    ):
        yield (
            f"{name}'s distortion cannot be inverted in the corners of its image. Record again "
            "with the board in those corners. Give a fisheye lens with --intrinsics."
        )


def find_focal_length_failures(
    solution: BundleSolution, observations: BoardObservations
) -> Iterator[str]:
    """Yield a message for each given focal length that the observations contradict.

    The camera's distance absorbs most of a focal length error, so it shows only in an adjustment
    with free intrinsics.
    """
    refined = adjust_bundle(solution, observations, ~FreeParameters.NONE)
    error_px = np.nanmean(np.abs(solution.compute_residuals_px(observations)))
    refined_error_px = np.nanmean(np.abs(refined.compute_residuals_px(observations)))
    is_significant = refined_error_px < _SIGNIFICANT_ERROR_RATIO * error_px
    for given, solved in zip(solution.cameras, refined.cameras, strict=True):
        if is_significant and abs(solved.focal_px / given.focal_px - 1) > MAX_RELATIVE_FOCAL_ERROR:
            yield (
                f"{given.name} has a focal length of about {solved.focal_px:.0f} px, not "
                f"{given.focal_px:.0f}. Check that --intrinsics belongs to this lens and zoom."
            )


def find_metric_failures(
    size_errors_mm: FloatArray, depth_differences_mm: dict[tuple[str, str], FloatArray]
) -> Iterator[str]:
    """Yield a message for each limit on the board's measured size or surface that is exceeded."""
    if (size_error_mm := compute_rms(size_errors_mm)) > MAX_SIZE_ERROR_MM:
        yield (
            f"The board size error is {size_error_mm:.1f} mm; the limit is {MAX_SIZE_ERROR_MM:g} "
            "mm. Record again with a stiff, flat board, and check that its squares are as wide as "
            "they are high."
        )
    for (first, second), differences_mm in depth_differences_mm.items():
        if (difference_mm := compute_rms(differences_mm)) > MAX_DEPTH_DIFFERENCE_MM:
            yield (
                f"{first} and {second} disagree on the board's surface by {difference_mm:.0f} mm; "
                f"the limit is {MAX_DEPTH_DIFFERENCE_MM:g} mm. Let them warm up for 30 minutes, "
                "and record again with a matt board."
            )


def find_camera_warnings(report: CameraCalibrationReport, free: FreeParameters) -> Iterator[str]:
    """Yield a message for a large clock lag, and for low coverage of a solved lens."""
    name = report.camera.name
    if abs(report.lag_s) > LAG_WARNING_THRESHOLD_S:
        yield (
            f"{name} exposes about {abs(report.lag_s) * 1000:,.0f} ms "
            f"{'later' if report.lag_s > 0 else 'earlier'} than its timestamps."
        )
    if FreeParameters.LENSES in free and report.coverage < COVERAGE_WARNING_THRESHOLD:
        yield (
            f"The board covered {report.coverage:.0%} of {name}'s image; the distortion in the "
            "rest is extrapolated."
        )
