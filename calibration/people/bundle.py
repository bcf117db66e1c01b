"""Robust bundle adjustment of camera poses, clocks and 3D joints, from people's keypoints.

Each camera has eight parameters: a rotation and a translation in its own frame, a time offset and
a clock drift. The lenses are fixed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.linalg import block_diag
from scipy.spatial.transform import Rotation

from calibration.solver.least_squares import (
    BlockNormalEquations,
    compute_cauchy_loss,
    compute_cauchy_weights,
    minimize_cost,
)
from calibration.solver.rays import compute_joint_errors_m, intersect_rays
from calibration.validation.residuals import KEYPOINT_SIGMA_M
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors
from polarrig.utils.arrays import BoolArray, FloatArray

_PARAMETER_COUNT = 8
_INDEPENDENT_ROW_COUNT = 10
"""A detector's error persists over time, so all rows together count as this many."""
_COST_TOLERANCE = 1e-3
_MIN_DEPTH_M = 0.05


@dataclass(frozen=True)
class CameraPrior:
    """The standard deviations of a camera's parameters. A value of 0 fixes that parameter."""

    rotation_deg: float
    translation_m: float
    offset_s: float = 0.0
    drift: float = 0.0

    @property
    def sigmas(self) -> FloatArray:
        pose_sigmas = np.repeat([np.radians(self.rotation_deg), self.translation_m], 3)
        return np.r_[pose_sigmas, self.offset_s, self.drift]


@dataclass(frozen=True, eq=False)
class KeypointObservations:
    """Keypoints that correspond between the cameras. A row is one person at one time."""

    times_s: FloatArray
    """Shape (rows,)."""
    coordinates: FloatArray
    """Undistorted x / z and y / z, shape (rows, cameras, joints, 2). NaN where undetected."""
    rates: FloatArray
    """The time derivatives of `coordinates` per second, and 0 where they are unknown."""

    def select_joints(self, joints: slice) -> Self:
        """Return the observations of a range of joints."""
        coordinates, rates = self.coordinates[:, :, joints], self.rates[:, :, joints]
        return replace(self, coordinates=coordinates, rates=rates)

    def select_keypoints(self, mask: BoolArray) -> Self:
        """Return a copy without the keypoints outside `mask`, broadcast to (rows, joints)."""
        mask = np.broadcast_to(mask, self.coordinates.shape[::2])
        return replace(self, coordinates=np.where(mask[:, None, :, None], self.coordinates, np.nan))

    def compute_world_rays(self, cameras: Sequence[Camera]) -> tuple[FloatArray, FloatArray]:
        """Return origins (cameras, 3) and unit directions (rows, cameras, joints, 3)."""
        rays = np.concatenate([self.coordinates, np.ones_like(self.coordinates[..., :1])], axis=-1)
        rotations = np.array([camera.camera_from_world[:3, :3] for camera in cameras])
        origins = np.array([camera.position for camera in cameras])
        return origins, normalize_vectors(rays) @ rotations

    def triangulate_joints(self, cameras: Sequence[Camera]) -> FloatArray:
        """Return world positions, shape (rows, joints, 3), with NaN where views are too few."""
        return intersect_rays(*self.compute_world_rays(cameras), np.ones(1))

    def compute_errors_m(self, cameras: Sequence[Camera]) -> FloatArray:
        """Return the result of `compute_joint_errors_m`, shape (rows, joints)."""
        return compute_joint_errors_m(*self.compute_world_rays(cameras))


@dataclass(frozen=True, eq=False)
class KeypointSolution:
    """The values of all parameters of the bundle adjustment."""

    cameras: tuple[Camera, ...]
    clock_errors: FloatArray
    """Shape (cameras, 2): the seconds to add to a camera's times at the observations' mean time,
    and the change of that per second."""
    points: FloatArray
    """The triangulated joints, shape (points, 3)."""


def adjust_keypoint_bundle(
    observations: KeypointObservations,
    cameras: Sequence[Camera],
    prior: CameraPrior,
    prior_cameras: Sequence[Camera] = (),
) -> KeypointSolution:
    """Minimize the robust reprojection error, measured in metres at the people.

    The clocks are linearized, so after a change of over a frame, sample the keypoints again.

    Args:
        observations: The keypoints.
        cameras: The starting point, in a world with metres as its unit.
        prior: How far each camera may move. It also fixes the world's frame, scale and clock.
        prior_cameras: The poses at which the prior is centered, if not `cameras`.
    """
    points = observations.triangulate_joints(cameras)
    is_valid = np.isfinite(points[..., 0])
    initial = KeypointSolution(tuple(cameras), np.zeros((len(cameras), 2)), points[is_valid])
    if not is_valid.any():
        return initial
    problem = _KeypointProblem(observations, is_valid, initial, prior, prior_cameras or cameras)
    return minimize_cost(
        initial,
        np.tile(prior.sigmas > 0, len(cameras)),
        problem.compute_cost,
        problem.build_equations,
        _apply_step,
        _COST_TOLERANCE,
    )


class _KeypointProblem:
    """The residuals of the triangulated joints. Arrays have shape (points, cameras, ...)."""

    def __init__(
        self,
        observations: KeypointObservations,
        is_valid: BoolArray,
        initial: KeypointSolution,
        prior: CameraPrior,
        prior_cameras: Sequence[Camera],
    ) -> None:
        coordinates = observations.coordinates.swapaxes(1, 2)[is_valid]
        self._coordinates = np.nan_to_num(coordinates)
        self._rates = observations.rates.swapaxes(1, 2)[is_valid]
        times_s = observations.times_s[np.nonzero(is_valid)[0]] - observations.times_s.mean()
        self._clock_basis = np.c_[np.ones(len(times_s)), times_s]
        # The ranges are constant, so that shrinking the world does not lower the cost.
        ranges_m = np.linalg.norm(_transform_to_cameras(initial), axis=-1)
        self._scales = np.isfinite(coordinates[..., :1]) * ranges_m[..., None] / KEYPOINT_SIGMA_M
        self._weight = min(1, _INDEPENDENT_ROW_COUNT / is_valid.any(axis=1).sum())
        self._prior_poses = np.array([camera.world_from_camera for camera in prior_cameras])
        self._prior_weights = np.where(prior.sigmas > 0, prior.sigmas, np.inf) ** -2

    def compute_cost(self, solution: KeypointSolution) -> float:
        squares = np.square(self._compute_residuals(solution)).sum(axis=-1)
        prior_cost = (np.square(self._compute_deviations(solution)) @ self._prior_weights).sum()
        return float(self._weight * compute_cauchy_loss(squares).sum() + prior_cost)

    def build_equations(self, solution: KeypointSolution) -> BlockNormalEquations:
        points, residuals = _transform_to_cameras(solution), self._compute_residuals(solution)
        squares = np.square(residuals).sum(axis=-1, keepdims=True)
        sqrt_weights = np.sqrt(self._weight * compute_cauchy_weights(squares))
        scales = (self._scales * sqrt_weights)[..., None]
        by_translation = np.zeros((*points.shape[:2], 2, 3))
        by_translation[..., :2] = np.eye(2)
        by_translation[..., 2] = -points[..., :2] / points[..., 2:]
        by_translation *= scales / points[..., 2:, None]
        by_clock = scales * self._rates[..., None] * self._clock_basis[:, None, None]
        by_rotation = np.cross(points[:, :, None], by_translation)
        by_camera = np.concatenate([by_rotation, by_translation, by_clock], axis=-1)
        rotations = np.array([camera.camera_from_world[:3, :3] for camera in solution.cameras])
        by_point, residuals = by_translation @ rotations, residuals * sqrt_weights

        camera_rows = by_camera.swapaxes(0, 1).reshape(len(rotations), -1, _PARAMETER_COUNT)
        point_rows = by_point.reshape(len(points), -1, 3)
        gradients = np.einsum("pcak,pca->ck", by_camera, residuals)
        gradients += self._prior_weights * self._compute_deviations(solution)
        return BlockNormalEquations(
            rig_block=block_diag(*(camera_rows.mT @ camera_rows + np.diag(self._prior_weights))),
            blocks=point_rows.mT @ point_rows,
            coupling=(by_point.mT @ by_camera).swapaxes(1, 2).reshape(len(points), 3, -1),
            rig_gradient=gradients.ravel(),
            block_gradients=np.einsum("pcak,pca->pk", by_point, residuals),
        )

    def _compute_residuals(self, solution: KeypointSolution) -> FloatArray:
        """Return standard deviations, shape (points, cameras, 2), and 0 where undetected."""
        points = _transform_to_cameras(solution)
        lags_s = self._clock_basis @ solution.clock_errors.T
        observed = self._coordinates - self._rates * lags_s[..., None]
        return (points[..., :2] / points[..., 2:] - observed) * self._scales

    def _compute_deviations(self, solution: KeypointSolution) -> FloatArray:
        """Return each camera's parameters relative to the prior's center, shape (cameras, 8)."""
        poses = np.array([camera.camera_from_world for camera in solution.cameras])
        changes = poses @ self._prior_poses
        rotation_vectors = Rotation.from_matrix(changes[:, :3, :3]).as_rotvec()
        return np.c_[rotation_vectors, changes[:, :3, 3], solution.clock_errors]


def _transform_to_cameras(solution: KeypointSolution) -> FloatArray:
    """Return the points in each camera's frame, shape (points, cameras, 3), at positive depths."""
    poses = np.array([camera.camera_from_world for camera in solution.cameras])
    points = (solution.points @ poses[:, :3, :3].mT).swapaxes(0, 1) + poses[:, :3, 3]
    points[..., 2] = points[..., 2].clip(min=_MIN_DEPTH_M)
    return points


def _apply_step(
    solution: KeypointSolution, rig_step: FloatArray, point_steps: FloatArray
) -> KeypointSolution:
    steps = rig_step.reshape(-1, _PARAMETER_COUNT)
    cameras = tuple(
        replace(
            camera,
            camera_from_world=make_rigid_transform(step[:3], step[3:6]) @ camera.camera_from_world,
        )
        for camera, step in zip(solution.cameras, steps, strict=True)
    )
    clock_errors = solution.clock_errors + steps[:, 6:]
    return KeypointSolution(cameras, clock_errors, solution.points + point_steps)
