"""Refinement of a supplied calibration's poses, where held-out keypoints prove the gain."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from calibration.moved import POSE_TOLERANCE, measure_pose_change
from calibration.people.bundle import CameraPrior, KeypointObservations, adjust_keypoint_bundle
from calibration.people.cross_validation import (
    align_cameras,
    measure_bone_length_m,
    split_by_limb,
    split_by_time,
)
from polarrig.geometry.camera import Camera, Rig
from polarrig.utils.arrays import BoolArray

logger = logging.getLogger(__name__)

_MIN_CAMERA_COUNT = 3
"""Two cameras can absorb almost any bias of the detector."""
_MIN_ROW_COUNT = 12
_BONE_LENGTH_RANGE_M = (0.17, 0.55)
"""Outside it the calibration has the wrong unit, and the user must correct the original file."""
_MAX_LIMB_ERROR_RATIO, _MAX_HALF_ERROR_RATIO = 0.9, 1.0
"""The held-out error over the initial one, for one limb and for half of the body and the take."""


@dataclass(frozen=True, eq=False)
class PoseRefinement:
    """A rig with refined poses, and the mean errors of the keypoints in metres."""

    rig: Rig
    initial_error_m: float
    held_out_error_m: float


def refine_poses(
    rig: Rig, observations: KeypointObservations, cameras: Sequence[Camera], prior: CameraPrior
) -> PoseRefinement | None:
    """Adjust the poses of all cameras, keeping the people where `rig` puts them.

    A detector's bias persists over time, so new frames alone cannot tell it from a pose error. The
    poses must also lower the error of limbs that they were not fitted to.

    Args:
        rig: The calibration.
        observations: Synchronized keypoints of both arms, followed by both legs.
        cameras: The cameras of `observations`, which belong to `rig`.
        prior: The calibration's expected errors.

    Returns:
        None if the gain is not proven, or if a camera changes by more than `POSE_TOLERANCE`, which
        is a fault for the camera check to name.
    """
    if len(cameras) < _MIN_CAMERA_COUNT or len(observations.times_s) < _MIN_ROW_COUNT:
        return None
    min_length_m, max_length_m = _BONE_LENGTH_RANGE_M
    if not min_length_m < measure_bone_length_m(observations, cameras) < max_length_m:
        return None
    initial_errors_m = observations.compute_errors_m(cameras)

    def measure_error_ratio(folds: list[tuple[BoolArray, BoolArray]]) -> float:
        errors_m = np.full_like(initial_errors_m, np.nan)
        for training, held_out in folds:
            solved = adjust_keypoint_bundle(observations.select_keypoints(training), cameras, prior)
            errors_m = np.where(held_out, observations.compute_errors_m(solved.cameras), errors_m)
        is_shared = np.isfinite(errors_m + initial_errors_m)
        return float(errors_m[is_shared].sum() / max(initial_errors_m[is_shared].sum(), 1e-9))

    limbs, quarters = split_by_limb(observations), split_by_time(observations)
    halves = ([masks[0] | masks[1], masks[2] | masks[3]] for masks in (limbs, quarters))
    half_ratio = measure_error_ratio([(~a & ~b, a & b) for a, b in product(*halves)])
    logger.debug("Held-out error ratio of the other half: %.2f", half_ratio)
    if not 0 < half_ratio < _MAX_HALF_ERROR_RATIO:
        return None
    if (limb_ratio := measure_error_ratio([(~m, m) for m in limbs])) > _MAX_LIMB_ERROR_RATIO:
        return None
    solved = adjust_keypoint_bundle(observations, cameras, prior).cameras
    by_name = {camera.name: camera for camera in align_cameras(observations, solved, cameras)}
    refined = replace(rig, cameras=tuple(by_name.get(camera.name, camera) for camera in rig))
    if any(np.greater(measure_pose_change(rig, refined, n), POSE_TOLERANCE).any() for n in by_name):
        return None
    initial_error_m = float(np.nanmean(initial_errors_m))
    return PoseRefinement(refined, initial_error_m, limb_ratio * initial_error_m)
