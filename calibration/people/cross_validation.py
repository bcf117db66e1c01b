"""Cross-validation of the keypoint bundle adjustment.

A detector's errors are correlated within a frame, and persist in a joint over time. The keypoints
are therefore held out in both ways: by blocks of time, and by limbs.
"""

from collections.abc import Sequence

import numpy as np

from calibration.people.bundle import CameraPrior, KeypointObservations, adjust_keypoint_bundle
from calibration.validation.jackknife import compute_jackknife_errors
from polarrig.geometry.camera import Camera, transform_cameras
from polarrig.geometry.transforms import align_points
from polarrig.utils.arrays import BoolArray, FloatArray, compute_finite_median

TIME_FOLD_COUNT = 4
JOINTS_PER_LIMB = 3
"""The joints of `KeypointObservations` must be ordered by limb."""


def split_by_time(observations: KeypointObservations) -> list[BoolArray]:
    """Return disjoint masks of consecutive rows, shape (rows, 1)."""
    row_count = len(observations.times_s)
    folds = np.arange(row_count)[:, None] * TIME_FOLD_COUNT // row_count
    return [folds == fold for fold in range(TIME_FOLD_COUNT)]


def split_by_limb(observations: KeypointObservations) -> list[BoolArray]:
    """Return a mask of each limb's joints, shape (1, joints)."""
    limbs = np.arange(observations.coordinates.shape[2])[None] // JOINTS_PER_LIMB
    return [limbs == limb for limb in np.unique(limbs)]


def measure_bone_length_m(observations: KeypointObservations, cameras: Sequence[Camera]) -> float:
    """Return the median length of the limbs' triangulated bones, or NaN if there are none."""
    joints = observations.triangulate_joints(cameras)
    bones = np.diff(joints.reshape(len(joints), -1, JOINTS_PER_LIMB, 3), axis=2)
    return float(compute_finite_median(np.linalg.norm(bones, axis=-1)))


def align_cameras(
    observations: KeypointObservations,
    cameras: Sequence[Camera],
    targets: Sequence[Camera],
    *,
    estimate_scale: bool = False,
) -> tuple[Camera, ...]:
    """Move `cameras` together, so that their joints best match those that `targets` triangulate."""
    joints = np.array([observations.triangulate_joints(each) for each in (cameras, targets)])
    view_counts = np.isfinite(observations.coordinates[..., 0]).sum(axis=1)
    # The joints with the most views are the most accurate.
    is_used = np.isfinite(joints).all(axis=(0, 3)) & (view_counts >= np.median(view_counts))
    if is_used.sum() < 3:
        return tuple(cameras)
    new_from_old = align_points(*joints[:, is_used], estimate_scale=estimate_scale)
    return transform_cameras(cameras, new_from_old)


def estimate_clock_standard_errors(
    observations: KeypointObservations,
    cameras: Sequence[Camera],
    prior: CameraPrior,
    prior_cameras: Sequence[Camera],
    reference: int,
) -> FloatArray:
    """Return the standard errors of `KeypointSolution.clock_errors`, shape (cameras, 2).

    They are relative to the camera with index `reference`. The other arguments are those of
    `adjust_keypoint_bundle`, at its solution.
    """
    standard_errors = []
    for masks in (split_by_time(observations), split_by_limb(observations)):
        subsets = (observations.select_keypoints(~mask) for mask in masks)
        estimates = np.array(
            [
                adjust_keypoint_bundle(subset, cameras, prior, prior_cameras).clock_errors
                for subset in subsets
            ]
        )
        standard_errors.append(compute_jackknife_errors(estimates - estimates[:, [reference]]))
    return np.max(standard_errors, axis=0)
