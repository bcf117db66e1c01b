"""Approximate poses from one person's limb joints, with no calibration."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import cv2
import numpy as np

from calibration.people.bundle import CameraPrior, KeypointObservations, adjust_keypoint_bundle
from calibration.people.cross_validation import measure_bone_length_m
from calibration.solver.rays import MAX_ERROR_M
from polarrig.geometry.camera import Camera, scale_cameras
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.utils.arrays import FloatArray, compute_finite_median

FREE_POSE_PRIOR = CameraPrior(rotation_deg=30.0, translation_m=2.0)
"""It only keeps the world's frame and scale from wandering."""

_MAX_START_COUNT = 6
_MIN_POINT_COUNT = 60
_TYPICAL_BONE_LENGTH_M, TYPICAL_EXTENT_M = 0.34, 1.35
"""The mean of the limbs' bones, and the distance from the shoulders to the ankles."""
INLIER_DISTANCE_M = 0.04


def find_initial_poses(
    observations: KeypointObservations, cameras: Sequence[Camera]
) -> tuple[Camera, ...] | None:
    """Return the best adjusted poses from several pairs of cameras, at an adult's scale.

    A distant person constrains two views weakly, so one pair alone can give a wrong minimum.

    Args:
        observations: One person's limb joints.
        cameras: The lenses.

    Returns:
        None if the views share too few keypoints to link all cameras.
    """
    is_visible = np.isfinite(observations.coordinates[..., 0])
    pairs = sorted(
        combinations(range(len(cameras)), 2),
        key=lambda pair: -is_visible[:, pair].all(axis=1).sum(),
    )
    candidates = [
        _normalize_scale(
            observations, adjust_keypoint_bundle(observations, posed, FREE_POSE_PRIOR).cameras
        )
        for pair in pairs[:_MAX_START_COUNT]
        for posed in _pose_cameras_from_pair(observations, cameras, *pair)
    ]

    def compute_cost(posed: Sequence[Camera]) -> float:
        errors_m = observations.compute_errors_m(posed)[is_visible.sum(axis=1) > 1]
        return float(np.fmin(errors_m, MAX_ERROR_M).mean())

    return min(candidates, key=compute_cost, default=None)


def _pose_cameras_from_pair(
    observations: KeypointObservations, cameras: Sequence[Camera], first: int, second: int
) -> Iterator[tuple[Camera, ...]]:
    """Yield the poses from one pair's essential matrix and the others' resection, if they exist."""
    coordinates = observations.coordinates
    threshold = INLIER_DISTANCE_M / TYPICAL_EXTENT_M * measure_extent(coordinates)
    is_shared = np.isfinite(coordinates[:, first] + coordinates[:, second]).all(axis=-1)
    if is_shared.sum() < _MIN_POINT_COUNT:
        return
    pair = coordinates[:, first][is_shared], coordinates[:, second][is_shared]
    essential, _ = cv2.findEssentialMat(*pair, np.eye(3), cv2.USAC_ACCURATE, 0.999, threshold / 2)
    if essential is None:
        return
    _, rotation, translation, _ = cv2.recoverPose(essential[:3], *pair, np.eye(3))
    poses = {first: np.eye(4), second: make_rigid_transform(rotation, translation)}
    while True:
        posed = [
            replace(c, camera_from_world=poses.get(i, np.eye(4))) for i, c in enumerate(cameras)
        ]
        is_posed = np.isin(range(len(cameras)), list(poses))
        known = replace(
            observations, coordinates=np.where(is_posed[:, None, None], coordinates, np.nan)
        )
        joints = known.triangulate_joints(posed)
        is_usable = np.isfinite(joints[:, None, :, 0] + coordinates[..., 0])
        counts = is_usable.sum(axis=(0, 2))
        view = int(np.argmax(counts * ~is_posed))
        if counts[view] < _MIN_POINT_COUNT:
            return
        if is_posed.all():
            yield _normalize_scale(observations, posed)
            return
        points = joints[is_usable[:, view]], coordinates[:, view][is_usable[:, view]]
        is_found, rotation, translation, _ = cv2.solvePnPRansac(
            *points, np.eye(3), None, reprojectionError=2 * threshold, flags=cv2.SOLVEPNP_SQPNP
        )
        if is_posed[view] or not is_found:
            return
        poses[view] = make_rigid_transform(rotation, translation)


def measure_extent(coordinates: FloatArray) -> float:
    """Return the person's median extent in the images, for coordinates (..., joints, 2)."""
    extents = np.fmax.reduce(coordinates, axis=-2) - np.fmin.reduce(coordinates, axis=-2)
    return float(compute_finite_median(extents.max(axis=-1)))


def _normalize_scale(
    observations: KeypointObservations, cameras: Sequence[Camera]
) -> tuple[Camera, ...]:
    scale = _TYPICAL_BONE_LENGTH_M / measure_bone_length_m(observations, cameras)
    return scale_cameras(cameras, np.nan_to_num(scale, nan=1))
