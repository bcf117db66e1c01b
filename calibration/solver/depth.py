"""Calibration of the depth cameras' readings against the solved board poses."""

from dataclasses import replace

import numpy as np

from calibration.solver.bundle import BundleSolution
from calibration.solver.least_squares import (
    compute_cauchy_weights,
)
from calibration.target.observations import BoardObservations
from polarrig.errors import PolarrigError
from polarrig.geometry.transforms import transform_points
from polarrig.utils.arrays import FloatArray

MIN_DEPTH_VIEW_COUNT = 5
SCALE_PRIOR_SIGMA = 0.01
MAX_RELATIVE_SIZE_ERROR = 0.02
"""This exceeds any Kinect's error: its offset of 1 to 3 cm is about 1% across a room."""

_MIN_NOISE_M = 5e-4


def fit_depth_corrections(
    solution: BundleSolution, observations: BoardObservations
) -> BundleSolution:
    """Return `solution` with each depth camera's scale and offset fitted to the board's depths."""
    cameras = list(solution.cameras)
    for index, camera in enumerate(cameras):
        if camera.kind == "depth":
            depth_pairs = _compute_board_depths(solution, observations, index)
            scale, offset_m = _fit_scale_and_offset(*depth_pairs)
            cameras[index] = replace(camera, depth_scale=scale, depth_offset_m=offset_m)
    return replace(solution, cameras=tuple(cameras))


def check_board_depths(solution: BundleSolution, observations: BoardObservations) -> None:
    """Check the board's size against depth, which is the only independent source of scale.

    Raises:
        PolarrigError: If a depth camera has too few readings of the board, or if the board was
            printed at another size than described.
    """
    ratios = []
    for index, camera in enumerate(solution.cameras):
        if camera.kind == "depth":
            readings_m, depths_m = _compute_board_depths(solution, observations, index)
            if len(readings_m) < MIN_DEPTH_VIEW_COUNT:
                raise PolarrigError(
                    f"{camera.name} has depth on the board in {len(readings_m)} views; expected "
                    f"at least {MIN_DEPTH_VIEW_COUNT}. Record again, with a matt board 1 to 4 m "
                    "away."
                )
            ratios.append(np.median(readings_m / depths_m))
    if ratios and abs((ratio := np.median(ratios)) - 1) > MAX_RELATIVE_SIZE_ERROR:
        square_mm = observations.board.square_m * 1000
        raise PolarrigError(
            "The board is not the size described: the depth cameras measure its squares as "
            f"{square_mm * ratio:.0f} mm, not {square_mm:g}. Measure them and correct --board."
        )


def _compute_board_depths(
    solution: BundleSolution, observations: BoardObservations, camera_index: int
) -> tuple[FloatArray, FloatArray]:
    """Return the corners' mean reading and mean solved depth, for each view that has depth."""
    readings_m = observations.compensate_lags(solution.lags_s)[:, camera_index, :, 2]
    corners = transform_points(
        solution.cameras[camera_index].camera_from_world,
        solution.compute_world_corners(observations.board),
    )
    has_depth = np.isfinite(readings_m).any(axis=1)
    depths_m = np.where(np.isnan(readings_m), np.nan, corners[..., 2])
    return np.nanmean(readings_m[has_depth], axis=1), np.nanmean(depths_m[has_depth], axis=1)


def _fit_scale_and_offset(readings_m: FloatArray, depths_m: FloatArray) -> tuple[float, float]:
    """Fit a robust line from readings to depths. At a constant range, the prior keeps scale 1."""
    design, corrections_m = np.c_[readings_m, np.ones_like(readings_m)], depths_m - readings_m
    coefficients = np.array([0, np.median(corrections_m)])
    for _ in range(10):
        residuals_m = design @ coefficients - corrections_m
        sigma_m = max(1.5 * np.median(np.abs(residuals_m)), _MIN_NOISE_M)
        weighted = design.T * compute_cauchy_weights((residuals_m / sigma_m) ** 2) / sigma_m**2
        coefficients = np.linalg.solve(
            weighted @ design + np.diag([SCALE_PRIOR_SIGMA**-2, 0]), weighted @ corrections_m
        )
    return float(1 + coefficients[0]), float(coefficients[1])
