"""The expected errors of a detector's keypoints, and of the joints triangulated from them.

The constants were measured against the truth of simulated takes, and agree with a real take.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polarrig.utils.arrays import FloatArray, compute_finite_median

DETECTOR_BIAS_M = 0.012
"""The part of the error that all views share, so that more views do not reduce it."""

_INFERRING_DETECTORS = ("mediapipe",)
"""These output a position for a hidden joint too, and their confidence is its visibility."""
_HIDDEN_ERROR_FACTOR = 5.0
"""A hidden keypoint's error exceeds a visible one's by this multiple of the latter."""
_MAX_MEASURED_SIGMA_M, _INFERRED_SIGMA_EXPONENT = 0.03, 1.5
_SPIKE_RADIUS_FRAMES = 2
_MAX_ACCELERATION_M_S2, _MAX_NOISE_M = 100.0, 0.04


def compute_keypoint_weights(confidences: FloatArray, detector_name: str) -> FloatArray:
    """Convert confidences to inverse variances, relative to that at full confidence."""
    if detector_name not in _INFERRING_DETECTORS:
        return confidences
    return (confidences > 0) / (1 + _HIDDEN_ERROR_FACTOR * (1 - confidences)) ** 2


def calibrate_joint_sigmas_m(sigmas_m: FloatArray, detector_name: str) -> FloatArray:
    """Correct triangulation's standard deviations, which assume that the views are independent.

    Inferred keypoints are not: in every view, the detector's prior determines a hidden limb. So
    such a joint's error grows much faster than triangulation predicts.
    """
    sigmas_m = np.hypot(sigmas_m, DETECTOR_BIAS_M)
    if detector_name not in _INFERRING_DETECTORS:
        return sigmas_m
    return sigmas_m * np.maximum(sigmas_m / _MAX_MEASURED_SIGMA_M, 1) ** _INFERRED_SIGMA_EXPONENT


def measure_spikes_m(positions: FloatArray, times_s: FloatArray) -> FloatArray:
    """Return each joint's distance from its moving median if no motion explains it, or else 0.

    The fit's acceleration prior is heavy-tailed, so it would follow a detector's brief failure.

    Args:
        positions: Triangulated joints, shape (frames, joints, 3), NaN where not observed.
        times_s: Increasing frame times, shape (frames,).
    """
    radius, spikes_m = _SPIKE_RADIUS_FRAMES, np.zeros(positions.shape[:2])
    if len(times_s) > 2 * radius:
        windows = sliding_window_view(positions, 2 * radius + 1, axis=0)
        offsets_m = positions[radius:-radius] - compute_finite_median(windows, -1)
        distances_m = np.linalg.norm(offsets_m, axis=-1)
        radii_s = (times_s[2 * radius :] - times_s[: -2 * radius])[:, None] / 2
        is_spike = distances_m > _MAX_NOISE_M + _MAX_ACCELERATION_M_S2 * radii_s**2 / 2
        spikes_m[radius:-radius] = np.where(is_spike, distances_m, 0)
    return spikes_m
