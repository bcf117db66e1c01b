"""The rotation of one camera that best makes synchronized keypoint tracks agree."""

from dataclasses import replace

import numpy as np

from annotate.consistency.tracks import (
    KeypointTracks,
    measure_error_m,
    stack_rays,
)
from calibration.moved import POSE_TOLERANCE
from calibration.solver.rays import compute_ray_residuals
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.utils.arrays import FloatArray

_FINITE_DIFFERENCE_RAD = 1e-4
_LOSS_SCALE_M = 0.02
_DAMPING = 1.0
"""In square metres per square radian. Two views do not observe all three axes of a rotation."""


def rotate_camera(tracks: KeypointTracks, view: int, rotation_vector: FloatArray) -> KeypointTracks:
    """Return the tracks with one camera's rays rotated about its position, in the world's axes."""
    camera = tracks[view].camera
    world_from_camera = camera.world_from_camera.copy()
    rotation = make_rigid_transform(rotation_vector, np.zeros(3))[:3, :3]
    world_from_camera[:3, :3] = rotation @ world_from_camera[:3, :3]
    camera = replace(camera, camera_from_world=np.linalg.inv(world_from_camera))
    return [*tracks[:view], replace(tracks[view], camera=camera), *tracks[view + 1 :]]


def fit_camera_rotation(tracks: KeypointTracks, view: int, iteration_count: int) -> FloatArray:
    """Return the argument of `rotate_camera` with the least error, by robust Gauss-Newton steps."""
    origins, rays = stack_rays(tracks)

    def compute_residuals(rotation_vector: FloatArray) -> FloatArray:
        rotated = rays.copy()
        rotated[:, view] @= make_rigid_transform(rotation_vector, np.zeros(3))[:3, :3].T
        return compute_ray_residuals(origins, rotated).reshape(-1, 3)

    rotation_vector = np.zeros(3)
    for _ in range(iteration_count):
        residuals = compute_residuals(rotation_vector)
        steps = rotation_vector + _FINITE_DIFFERENCE_RAD * np.eye(3)
        differences = [(compute_residuals(step) - residuals).ravel() for step in steps]
        jacobian = np.nan_to_num(differences) / _FINITE_DIFFERENCE_RAD
        residuals = np.nan_to_num(residuals)
        weights = 1 / np.hypot(1, np.linalg.norm(residuals, axis=1) / _LOSS_SCALE_M)
        weighted = jacobian * np.repeat(weights, 3)
        normal_matrix = weighted @ jacobian.T + _DAMPING * np.eye(3)
        rotation_vector -= np.linalg.solve(normal_matrix, weighted @ residuals.ravel())
    return rotation_vector


def measure_unexplained_error_m(tracks: KeypointTracks) -> float:
    """Return the error that remains after rotating any one camera within `POSE_TOLERANCE`.

    Without this allowance, a hypothesis could gain by imitating an ordinary calibration error.
    """
    max_angle_deg, max_shift_m = POSE_TOLERANCE
    errors_m = [measure_error_m(tracks)]
    center = Rig(tuple(track.camera for track in tracks)).volume_center
    for view, track in enumerate(tracks):
        range_m = np.linalg.norm(center - track.camera.position)
        max_angle_rad = min(np.radians(max_angle_deg), max_shift_m / range_m)
        rotation_vector = fit_camera_rotation(tracks, view, iteration_count=1)
        rotation_vector *= max_angle_rad / max(np.linalg.norm(rotation_vector), max_angle_rad)
        errors_m.append(measure_error_m(rotate_camera(tracks, view, rotation_vector)))
    return min(errors_m)
