"""Keypoints in the frames on which the detector has not run."""

import numpy as np

from polarrig.utils.arrays import BoolArray, FloatArray

_SIGMA_PER_CURVATURE = 2.0
"""An interpolated joint's standard deviation, per distance from the chord between its detections.
Tuned on simulated takes of the CMU training clips."""


def interpolate_keypoints(keypoints: FloatArray, times_s: FloatArray, time_s: float) -> FloatArray:
    """Evaluate the polynomial through some detections. A keypoint that one of them lacks is zero.

    Args:
        keypoints: Pixel x, y and confidence, shape (detections, ..., 3).
        times_s: Shape (detections,).
        time_s: The time of the result.
    """
    interpolated = np.tensordot(_compute_polynomial_weights(times_s, time_s), keypoints, 1)
    confidences = keypoints[..., 2]
    interpolated[..., 2] = interpolated[..., 2].clip(confidences.min(0), confidences.max(0))
    return interpolated * (confidences > 0).all(axis=0)[..., None]


def estimate_interpolation_sigmas_m(
    joints: FloatArray, times_s: FloatArray, time_s: float
) -> FloatArray:
    """Return the uncertainty that interpolating `joints` (detections, 25, 3) adds, shape (25,)."""
    chord_weights = [np.interp(time_s, times_s, values) for values in np.eye(len(times_s))]
    offsets = np.tensordot(_compute_polynomial_weights(times_s, time_s) - chord_weights, joints, 1)
    return _SIGMA_PER_CURVATURE * np.nan_to_num(np.linalg.norm(offsets, axis=-1))


def refine_interpolation(
    keypoints: FloatArray, times_s: FloatArray, is_detected: BoolArray
) -> FloatArray:
    """Return a copy with cubic interpolation, wherever a keypoint has two detections on each side.

    Args:
        keypoints: Detected or interpolated, shape (frames, ..., 3).
        times_s: Shape (frames,).
        is_detected: Whether the detector ran on each frame.
    """
    refined, detected_rows = keypoints.copy(), np.flatnonzero(is_detected)
    for row in np.flatnonzero(~is_detected):
        index = np.searchsorted(detected_rows, row)
        if 2 <= index <= len(detected_rows) - 2:
            rows = detected_rows[index - 2 : index + 2]
            cubic = interpolate_keypoints(keypoints[rows], times_s[rows], times_s[row])
            is_valid = (cubic[..., 2] > 0) & (keypoints[row, ..., 2] > 0)
            refined[row, is_valid, :2] = cubic[is_valid, :2]
    return refined


def _compute_polynomial_weights(times_s: FloatArray, time_s: float) -> FloatArray:
    return np.linalg.solve(np.vander(times_s - time_s).T, np.eye(len(times_s))[-1])
