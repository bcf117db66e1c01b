"""Approximate time offsets between uncalibrated views, from one person's limb joints."""

import numpy as np

from calibration.people.initialization import INLIER_DISTANCE_M, TYPICAL_EXTENT_M, measure_extent
from calibration.solver.rays import MAX_ERROR_M
from calibration.solver.time_offsets import OffsetCurve
from polarrig.utils.arrays import FloatArray, compute_finite_median, sample_evenly

_EPIPOLAR_SAMPLE_COUNT = 32
_REWEIGHTING_COUNT = 3


def compute_epipolar_curve(first: FloatArray, second: FloatArray, step_s: float) -> OffsetCurve:
    """Fit a fundamental matrix at each time offset of two uncalibrated views.

    Args:
        first: Undistorted coordinates at regular times, shape (times, joints, 2), or NaN.
        second: The other view's, at the same timestamps.
        step_s: The interval between the times.
    """
    first, second = (_normalize_coordinates(view) for view in (first, second))
    rows = sample_evenly(
        np.flatnonzero(np.isfinite(first).all(axis=2).any(axis=1)), _EPIPOLAR_SAMPLE_COUNT
    )
    steps = np.arange(1 - len(second), len(first))
    padded = np.pad(second, [(len(first),) * 2, (0, 0), (0, 0)], constant_values=np.nan)
    targets = padded[len(first) + rows - steps[:, None]].reshape(len(steps), -1, 3)
    sources = first[rows].reshape(-1, 3)
    is_valid = np.isfinite(targets + sources).all(axis=2)
    targets, sources = np.nan_to_num(targets), np.nan_to_num(sources)
    design = (targets[..., None] * sources[:, None]).reshape(len(steps), -1, 9)
    weights = is_valid.astype(float)
    for _ in range(_REWEIGHTING_COUNT):
        solutions = np.linalg.eigh((design * weights[..., None]).mT @ design)[1][..., :1]
        matrices = solutions.reshape(-1, 3, 3)
        lines = np.dstack([(sources @ matrices.mT)[..., :2], (targets @ matrices)[..., :2]])
        norms = np.linalg.norm(lines, axis=2) + 1e-3
        errors_m = np.minimum(np.abs(design @ solutions)[..., 0] / norms, MAX_ERROR_M)
        weights = is_valid / norms**2 / (1 + (2 * errors_m / INLIER_DISTANCE_M) ** 2)
    counts = is_valid.sum(axis=1)
    # Eight of the points fit exactly, and a brief overlap shows only one pose.
    means_m = (errors_m * is_valid).sum(axis=1) / np.maximum(counts - 8, 1)
    return OffsetCurve.from_errors(step_s * steps, means_m, counts * (counts > counts.max() / 3))


def _normalize_coordinates(coordinates: FloatArray) -> FloatArray:
    """Return homogeneous coordinates that are centered, and roughly in metres at the person."""
    centered = coordinates - compute_finite_median(coordinates, axis=(0, 1))
    scaled = centered * TYPICAL_EXTENT_M / measure_extent(coordinates)
    return np.dstack([scaled, np.ones(scaled.shape[:2])])
