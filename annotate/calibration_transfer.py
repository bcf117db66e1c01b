"""Transfer of world points from the calibration that a reviewer saw to the current one.

A new calibration may move the world's origin, rescale it, or correct a single camera. No world or
camera frame is invariant under all three, but the pixels at which the reviewer saw a point are.
"""

import cv2
import numpy as np

from annotate.storage.decisions import ProjectionMatrices
from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors, transform_points
from polarrig.utils.arrays import FloatArray

_MAX_RAY_DISTANCE_M = 0.003
"""Rays that miss their intersection by more than this include that of a corrected camera."""
_MEDIAN_WEIGHT = 0.01
"""Relative to a ray's weight. It determines the depth where there is one ray, or parallel ones."""


def get_projection_matrices(rig: Rig) -> ProjectionMatrices:
    """Return the calibration of the cameras that the review page shows, for a decision to store."""
    return {
        camera.name: tuple((camera.matrix @ camera.camera_from_world[:3]).ravel().tolist())
        for camera in rig
        if camera.kind != "depth"
    }


def extract_camera_pose(projection: tuple[float, ...]) -> FloatArray:
    """Return `camera_from_world`, shape (4, 4), from one of `get_projection_matrices`."""
    matrix = np.reshape(projection, (3, 4))
    intrinsics, rotation, *_ = cv2.decomposeProjectionMatrix(matrix)
    return make_rigid_transform(rotation, np.linalg.solve(intrinsics, matrix[:, 3]))


def transfer_points(points: FloatArray, projections: ProjectionMatrices, rig: Rig) -> FloatArray:
    """Express points of an earlier calibration's world in the world of `rig`.

    Each point is triangulated from its earlier pixels. Where the rays do not intersect, it is the
    median of the cameras' back-projections, which a minority of corrected cameras cannot move.

    Args:
        points: Earlier world coordinates in metres, shape (..., 3). NaN is preserved.
        projections: The result of `get_projection_matrices` for the earlier calibration.
        rig: The current calibration.

    Returns:
        Current world coordinates, shape (..., 3). NaN if the calibrations share no camera.
    """
    if projections == get_projection_matrices(rig):
        return points
    cameras = [camera for camera in rig if camera.name in projections]
    if not cameras:
        return np.full_like(points, np.nan)
    # The axes are (..., cameras, 3).
    candidates = np.stack([_back_project(points, projections[c.name], c) for c in cameras], -2)
    median = np.median(candidates, axis=-2, keepdims=True)
    rays = normalize_vectors(candidates - [camera.position for camera in cameras])
    projectors = np.eye(3) - rays[..., None] * rays[..., None, :]
    offsets = candidates - median
    correction = np.linalg.solve(
        projectors.sum(axis=-3) + _MEDIAN_WEIGHT * np.eye(3),
        np.matvec(projectors, offsets).sum(axis=-2)[..., None],
    ).mT
    ray_distances_m = np.linalg.norm(np.matvec(projectors, offsets - correction), axis=-1)
    is_consistent = ray_distances_m.max(axis=-1) < _MAX_RAY_DISTANCE_M
    return (median + is_consistent[..., None, None] * correction)[..., 0, :]


def _back_project(points: FloatArray, projection: tuple[float, ...], camera: Camera) -> FloatArray:
    """Return the world points that have in `camera` the pixels and depths of `projection`."""
    camera_from_points = np.linalg.solve(camera.matrix, np.reshape(projection, (3, 4)))
    return transform_points(camera.world_from_camera, transform_points(camera_from_points, points))
