"""Robust bundle adjustment of all intrinsics, camera poses, clock lags and board poses.

The Jacobians are analytic, and the result is deterministic.

The rig's parameter vector holds `PARAMETERS_PER_CAMERA` values for each camera, followed by the
board's two bow parameters.
"""

from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import partial
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from calibration.solver.least_squares import (
    BlockNormalEquations,
    compute_cauchy_loss,
    compute_cauchy_weights,
    minimize_cost,
)
from calibration.solver.lens import (
    compute_projection_jacobian,
    get_lens_parameters,
    linearize_lens_prior,
    replace_lens_parameters,
)
from calibration.target.observations import BoardObservations
from polarrig.board import CalibrationBoard
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import make_rigid_transform, transform_points
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray, compute_finite_median

POSE_SLICE, LENS_SLICE, LAG_INDEX = slice(0, 6), slice(6, 15), 15
PARAMETERS_PER_CAMERA = 16

LAG_PRIOR_SIGMA_S = 0.05
BOW_PRIOR_SIGMA = 0.002
"""As a fraction of the board's longer side."""
MIN_NOISE_PX = 0.02

_MAX_NOISE_ROUNDS = 4
_NOISE_TOLERANCE = 0.15
_RAYLEIGH_MEDIAN = 1.18
"""The median distance of a 2D Gaussian from its mean, in standard deviations."""


class FreeParameters(Flag):
    """The parameter groups that an adjustment may change, in addition to the board poses."""

    NONE = 0
    POSES = auto()
    LENSES = auto()
    LAGS = auto()
    BOW = auto()


@dataclass(frozen=True, eq=False)
class BundleSolution:
    """The values of all parameters of the bundle adjustment."""

    cameras: tuple[Camera, ...]
    world_from_board: FloatArray
    """Shape (frames, 4, 4)."""
    lags_s: FloatArray
    """Each camera's delay from timestamp to exposure, relative to the first camera."""
    bow_m: FloatArray
    """The deflection of the board's center from its edges, across its width and its height."""

    def compute_world_corners(self, board: CalibrationBoard) -> FloatArray:
        """Return the board's corners in the world, shape (frames, corners, 3)."""
        rotations, translations = self.world_from_board[:, :3, :3], self.world_from_board[:, :3, 3]
        return _compute_bowed_corners(board, self.bow_m) @ rotations.mT + translations[:, None]

    def compute_residuals_px(self, observations: BoardObservations) -> FloatArray:
        """Return predicted minus observed corners, shape (frames, cameras, corners, 2)."""
        corners = self.compute_world_corners(observations.board)
        predicted = np.stack([camera.project(corners) for camera in self.cameras], axis=1)
        return predicted - observations.compensate_lags(self.lags_s)[..., :2]

    def compute_view_errors_px(self, observations: BoardObservations) -> FloatArray:
        """Return each view's median reprojection error, shape (frames, cameras).

        The median ignores a single occluded corner, but not a wrong view.
        """
        errors_px = np.linalg.norm(self.compute_residuals_px(observations), axis=-1)
        return compute_finite_median(errors_px, axis=2)

    def select_frames(self, selection: IntArray | BoolArray) -> Self:
        """Return the solution with the board poses at the given indices or mask."""
        return replace(self, world_from_board=self.world_from_board[selection])


def adjust_bundle(
    initial: BundleSolution, observations: BoardObservations, free: FreeParameters
) -> BundleSolution:
    """Minimize the robust reprojection error.

    Args:
        initial: The starting point, with one board pose for each frame of `observations`.
        observations: The observed corners.
        free: The parameters to refine besides the board poses. The first camera's pose and lag
            are always fixed.
    """
    camera_count = len(initial.cameras)
    if FreeParameters.LENSES in free and FreeParameters.LAGS not in free and camera_count > 1:
        # The intrinsics would absorb an unmodelled lag. They are therefore solved with free lags,
        # even if the poses are then solved with fixed ones.
        with_lags = adjust_bundle(initial, observations, free | FreeParameters.LAGS)
        initial = replace(with_lags, lags_s=initial.lags_s)
        free ^= FreeParameters.LENSES
    camera_mask = np.zeros((camera_count, PARAMETERS_PER_CAMERA), bool)
    camera_mask[1:, POSE_SLICE] = FreeParameters.POSES in free
    camera_mask[:, LENS_SLICE] = FreeParameters.LENSES in free
    camera_mask[1:, LAG_INDEX] = FreeParameters.LAGS in free
    free_mask = np.r_[camera_mask.ravel(), [FreeParameters.BOW in free] * 2]

    solution, noise_px = initial, _estimate_noise_px(initial, observations)
    if FreeParameters.LENSES in free:
        # Otherwise the loss would reject every view of a camera whose initial lens is poor.
        worst_px = np.nanmax(compute_finite_median(initial.compute_view_errors_px(observations), 0))
        noise_px = np.maximum(noise_px, worst_px)
    for _ in range(_MAX_NOISE_ROUNDS):
        solution = _minimize_cost(solution, observations, noise_px, free_mask)
        assumed_noise_px, noise_px = noise_px, _estimate_noise_px(solution, observations)
        if np.allclose(noise_px, assumed_noise_px, rtol=_NOISE_TOLERANCE):
            break
    return solution


def _estimate_noise_px(solution: BundleSolution, observations: BoardObservations) -> FloatArray:
    """Estimate the corners' standard deviation, shape (cameras, 1), for each kind of camera.

    A separate estimate for each camera would be unstable: the board poses would follow the camera
    with the least noise, and so lower its estimate further.
    """
    errors_px = np.linalg.norm(solution.compute_residuals_px(observations), axis=-1)
    kinds = np.array([camera.kind for camera in solution.cameras])
    noise_px = np.full((len(kinds), 1), MIN_NOISE_PX)
    for kind in kinds[np.isfinite(errors_px).any(axis=(0, 2))]:
        median_px = np.nanmedian(errors_px[:, kinds == kind])
        noise_px[kinds == kind] = max(median_px / _RAYLEIGH_MEDIAN, MIN_NOISE_PX)
    return noise_px


def _minimize_cost(
    solution: BundleSolution,
    observations: BoardObservations,
    noise_px: FloatArray,
    free_mask: BoolArray,
) -> BundleSolution:
    return minimize_cost(
        solution,
        free_mask,
        partial(_compute_cost, observations=observations, noise_px=noise_px),
        partial(_build_normal_equations, observations=observations, noise_px=noise_px),
        _apply_step,
    )


def _compute_cost(
    solution: BundleSolution, observations: BoardObservations, noise_px: FloatArray
) -> float:
    squared = np.square(solution.compute_residuals_px(observations)).sum(axis=-1) / noise_px**2
    observed = ~np.isnan(observations.corners[..., 0])
    # An observed corner has a NaN residual if it is predicted behind the camera.
    squared = np.nan_to_num(squared[observed], nan=1e12)
    prior_residuals, _ = _linearize_priors(solution, observations.board)
    return float(compute_cauchy_loss(squared).sum() + np.square(prior_residuals).sum())


def _linearize_priors(
    solution: BundleSolution, board: CalibrationBoard
) -> tuple[FloatArray, FloatArray]:
    """Return residuals in standard deviations, and their Jacobian by the rig's parameters."""
    identity = np.eye(PARAMETERS_PER_CAMERA * len(solution.cameras) + 2)
    bow_sigma_m = BOW_PRIOR_SIGMA * board.size_m.max()
    residuals = [solution.bow_m / bow_sigma_m, solution.lags_s / LAG_PRIOR_SIGMA_S]
    jacobians = [
        identity[-2:] / bow_sigma_m,
        identity[LAG_INDEX::PARAMETERS_PER_CAMERA] / LAG_PRIOR_SIGMA_S,
    ]
    for index, camera in enumerate(solution.cameras):
        lens_residuals, lens_jacobian = linearize_lens_prior(camera)
        residuals.append(lens_residuals)
        jacobians.append(lens_jacobian @ identity[index * PARAMETERS_PER_CAMERA :][LENS_SLICE])
    return np.concatenate(residuals), np.concatenate(jacobians)


def _build_normal_equations(
    solution: BundleSolution, observations: BoardObservations, noise_px: FloatArray
) -> BlockNormalEquations:
    prior_residuals, prior_jacobian = _linearize_priors(solution, observations.board)
    frame_count, parameter_count = len(observations.corners), prior_jacobian.shape[1]
    equations = BlockNormalEquations(
        rig_block=prior_jacobian.T @ prior_jacobian,
        blocks=np.zeros((frame_count, 6, 6)),
        coupling=np.zeros((frame_count, 6, parameter_count)),
        rig_gradient=prior_jacobian.T @ prior_residuals,
        block_gradients=np.zeros((frame_count, 6)),
    )
    residuals = solution.compute_residuals_px(observations) / noise_px[..., None]
    sqrt_weights = np.nan_to_num(np.sqrt(compute_cauchy_weights(np.square(residuals).sum(-1))))
    for index, visible in enumerate((sqrt_weights > 0).any(axis=2).T):
        if not visible.any():
            continue
        jacobian = compute_jacobian(
            solution.select_frames(visible), observations.select_frames(visible), index
        )
        jacobian /= noise_px[index]
        # With the residuals as a last column, one product gives both JᵀJ and Jᵀr.
        augmented = np.concatenate([jacobian, residuals[visible, index, ..., None]], axis=-1)
        augmented = np.nan_to_num(augmented * sqrt_weights[visible, index, :, None, None])
        augmented = augmented.reshape(len(augmented), -1, augmented.shape[-1])
        products = augmented.mT @ augmented
        camera_columns = np.arange(PARAMETERS_PER_CAMERA) + index * PARAMETERS_PER_CAMERA
        columns = np.r_[camera_columns, parameter_count - 2, parameter_count - 1]
        equations.blocks[visible] += products[:, :6, :6]
        equations.block_gradients[visible] += products[:, :6, -1]
        equations.coupling[np.ix_(visible, np.arange(6), columns)] += products[:, :6, 6:-1]
        equations.rig_block[np.ix_(columns, columns)] += products[:, 6:-1, 6:-1].sum(axis=0)
        equations.rig_gradient[columns] += products[:, 6:-1, -1].sum(axis=0)
    return equations


def compute_jacobian(
    solution: BundleSolution, observations: BoardObservations, camera_index: int
) -> FloatArray:
    """Return the Jacobian of one camera's residuals, shape (frames, corners, 2, 24).

    The columns are the board's rotation (3) and translation (3), the camera's parameters (16),
    and the bow (2).
    """
    camera, board = solution.cameras[camera_index], observations.board
    points = transform_points(camera.camera_from_world, solution.compute_world_corners(board))
    by_camera = compute_projection_jacobian(camera, points.reshape(-1, 3))
    by_camera = by_camera.reshape(*points.shape[:2], 2, -1)
    camera_from_board = camera.camera_from_world @ solution.world_from_board
    by_translation = by_camera[..., 3:6] @ camera_from_board[:, None, :3, :3]
    by_rotation = np.cross(_compute_bowed_corners(board, solution.bow_m)[:, None], by_translation)
    by_lag = np.nan_to_num(observations.rates[:, camera_index, :, :2, None])
    by_bow = by_translation[..., 2:] * _compute_bow_basis(board)[:, None]
    return np.concatenate([by_rotation, by_translation, by_camera, by_lag, by_bow], axis=-1)


def _apply_step(
    solution: BundleSolution, rig_step: FloatArray, board_steps: FloatArray
) -> BundleSolution:
    camera_steps = rig_step[:-2].reshape(-1, PARAMETERS_PER_CAMERA)
    cameras = tuple(
        replace(
            replace_lens_parameters(camera, get_lens_parameters(camera) + step[LENS_SLICE]),
            camera_from_world=make_rigid_transform(step[:3], step[3:6]) @ camera.camera_from_world,
        )
        for camera, step in zip(solution.cameras, camera_steps, strict=True)
    )
    increments = np.tile(np.eye(4), (len(board_steps), 1, 1))
    increments[:, :3, :3] = Rotation.from_rotvec(board_steps[:, :3]).as_matrix()
    increments[:, :3, 3] = board_steps[:, 3:]
    return BundleSolution(
        cameras,
        solution.world_from_board @ increments,
        solution.lags_s + camera_steps[:, LAG_INDEX],
        solution.bow_m + rig_step[-2:],
    )


def _compute_bow_basis(board: CalibrationBoard) -> FloatArray:
    """Return each corner's deflection (corners, 2) per unit of the two bow parameters."""
    return 1 - np.square(2 * board.corners[:, :2] / board.size_m - 1)


def _compute_bowed_corners(board: CalibrationBoard, bow_m: FloatArray) -> FloatArray:
    return board.corners + np.outer(_compute_bow_basis(board) @ bow_m, [0, 0, 1])
