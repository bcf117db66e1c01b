"""Each fitted joint's uncertainty, from the rays, Kinect joints and depth that observe it."""

from dataclasses import replace

import numpy as np

from annotate.quality.time_series import compute_moving_mean
from fitting.fitter import BodyFitter
from fitting.model.motion import Motion
from fitting.observations import Observations, RayObservations
from fitting.optimization.uncertainty import estimate_joint_sigmas
from fitting.terms.base import FINE_KERNEL_SCALE_M
from polarrig.utils.arrays import BoolArray, FloatArray

_MIN_VISIBLE_CONFIDENCES = {"mediapipe": 0.5}
"""By detector. MediaPipe predicts occluded joints too, and its confidence is their visibility."""
_DEFAULT_MIN_VISIBLE_CONFIDENCE = 0.25
_VISIBILITY_RADIUS_S = 0.25
_CLOUD_POINT_FRACTION = 0.35
_UNOBSERVED_SPEED_M_S = 0.8
"""The rate at which a joint's uncertainty grows from the last frame that determined it."""


def find_visible_keypoints(
    keypoints: FloatArray, times_s: FloatArray, detector_name: str
) -> BoolArray:
    """Return which keypoints the detector observed, as opposed to predicted behind an occluder.

    A confident keypoint also needs confident neighbors in time, because the confidence of an
    occluded joint fluctuates.

    Args:
        keypoints: Pixel x, y and confidence, shape (frames, views, 25, 3).
        times_s: Increasing frame times, shape (frames,).
        detector_name: A key of `DETECTORS`.

    Returns:
        Shape (frames, views, 25).
    """
    confidences = np.where(keypoints[..., 2] > 0, keypoints[..., 2], np.nan)
    mean_confidences = compute_moving_mean(confidences, times_s, _VISIBILITY_RADIUS_S)
    threshold = _MIN_VISIBLE_CONFIDENCES.get(detector_name, _DEFAULT_MIN_VISIBLE_CONFIDENCE)
    return np.minimum(confidences, mean_confidences) >= threshold


def estimate_joint_uncertainty(
    fitter: BodyFitter,
    observations: Observations,
    motion: Motion,
    ray_observations: tuple[RayObservations, ...],
) -> FloatArray:
    """Return each joint's expected error in metres, shape (frames, 24).

    Args:
        fitter: The fitter that produced `motion`.
        observations: The observations that it was fitted to.
        motion: The fitted motion.
        ray_observations: The rays of the visible keypoints. They replace the triangulated joints,
            whose isotropic uncertainty does not show the direction that parallel rays leave free.
    """
    observations = replace(observations, ray_observations=ray_observations)
    terms = fitter.build_joint_terms(observations)
    terms += fitter.build_surface_terms(observations, _CLOUD_POINT_FRACTION, FINE_KERNEL_SCALE_M)
    sigmas_m = estimate_joint_sigmas(fitter.build_problem(terms, motion), motion)
    drifts_m = _UNOBSERVED_SPEED_M_S * np.subtract.outer(motion.times_s, motion.times_s)
    return np.sqrt((sigmas_m**2 + drifts_m[..., None] ** 2).min(axis=1))
