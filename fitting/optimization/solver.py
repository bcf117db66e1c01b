"""Damped Gauss-Newton optimization of a sequence of poses, for any list of residual terms."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fitting.model.clothed_body import ClothedBody, PosedClothedBody
from fitting.model.motion import Motion
from fitting.model.skinning import POSE_PARAMETER_COUNT, apply_pose_increments, fill_pose_jacobian
from fitting.optimization.prior import PosePrior, compute_limit_violations
from fitting.optimization.smoothing import MotionDerivatives, solve_smoothed_increments
from fitting.terms.base import ResidualBlock, ResidualTerm
from polarrig.utils.arrays import FloatArray, IntArray

_DAMPING = np.r_[np.full(3, 10.0), np.full(POSE_PARAMETER_COUNT - 3, 2.0)]
"""Added to the Hessian's diagonal: first for the translation, then for the rotations."""
_MAX_ROTATION_STEP_RAD = 0.6
"""Beyond this angle, the linearization of a rotation is no longer valid."""
_ROOT_PARAMETER_COUNT = 6
"""The translation and the root rotation, which precede the joint angles and have no prior."""

type LinearizedTerm = tuple[PosedClothedBody, ResidualBlock]
"""A term's residuals, with the body at which they were evaluated."""


@dataclass(frozen=True, eq=False)
class FrameNormalEquations:
    """The normal equations of each frame, without coupling between frames."""

    hessians: FloatArray
    """Shape (frames, 75, 75), including the damping."""
    gradients: FloatArray
    """Shape (frames, 75)."""
    costs: FloatArray
    """The cost of the pose prior and the joint limits only, shape (frames,)."""


@dataclass(frozen=True, eq=False)
class FitProblem:
    """The objective of a pose fit: residual terms and priors for one clothed body.

    In its methods, `frames` gives the index into the observations of each frame of `motion`.
    """

    clothed_body: ClothedBody
    terms: Sequence[ResidualTerm]
    prior: PosePrior
    prior_weight: float = 1.0
    use_joint_limits: bool = True
    motion_derivatives: MotionDerivatives | None = None
    """For each observed frame. If None, all observations of a frame count as simultaneous."""

    def pose_body(
        self, motion: Motion, frames: IntArray, lag_s: FloatArray | None = None
    ) -> PosedClothedBody:
        """Pose the body by `motion`, extrapolated by `lag_s` (one for each observed frame)."""
        poses, translations = motion.poses, motion.translations
        if lag_s is not None and self.motion_derivatives is not None:
            increments = self.motion_derivatives.extrapolate_increments(frames, lag_s[frames])
            poses, translations = apply_pose_increments(poses, translations, increments)
        return PosedClothedBody(self.clothed_body, frames, poses, translations)

    def linearize_terms(self, motion: Motion, frames: IntArray) -> list[LinearizedTerm]:
        """Linearize each term at the pose of its own exposure time."""
        body_at_frame = self.pose_body(motion, frames)
        bodies = [
            body_at_frame if term.lag_s is None else self.pose_body(motion, frames, term.lag_s)
            for term in self.terms
        ]
        return [(body, term.linearize(body)) for body, term in zip(bodies, self.terms, strict=True)]

    def build_prior_equations(self, motion: Motion) -> FrameNormalEquations:
        """Build the normal equations of the pose prior, the joint limits and the damping."""
        angles = motion.poses.reshape(len(motion), -1)[:, 3:]
        deviations = angles - self.prior.mean
        precision = self.prior_weight * self.prior.precision
        prior_gradients = deviations @ precision
        violations, limit_weights = compute_limit_violations(angles)
        limit_weights = limit_weights * self.use_joint_limits
        root_padding = ((0, 0), (_ROOT_PARAMETER_COUNT, 0))
        hessians = np.zeros((len(motion), POSE_PARAMETER_COUNT, POSE_PARAMETER_COUNT))
        hessians[:, _ROOT_PARAMETER_COUNT:, _ROOT_PARAMETER_COUNT:] = precision
        np.einsum("fii->fi", hessians)[:] += _DAMPING + np.pad(limit_weights, root_padding)
        gradients = np.pad(prior_gradients + limit_weights * violations, root_padding)
        costs = (prior_gradients * deviations + limit_weights * violations**2).sum(axis=1)
        return FrameNormalEquations(hessians, gradients, costs)

    def build_normal_equations(self, motion: Motion, frames: IntArray) -> FrameNormalEquations:
        """Build the normal equations of the priors and all terms."""
        equations = self.build_prior_equations(motion)
        linearized_terms = self.linearize_terms(motion, frames)
        for frame in range(len(motion)):
            jacobian = build_augmented_jacobian(linearized_terms, frame)
            gram_matrix = jacobian.T @ jacobian
            equations.hessians[frame] += gram_matrix[:-1, :-1]
            equations.gradients[frame] += gram_matrix[-1, :-1]
        return equations

    def compute_costs(self, motion: Motion, frames: IntArray) -> FloatArray:
        """Return each frame's robust cost of the priors and all terms, shape (frames,)."""
        data_costs = sum(block.costs for _, block in self.linearize_terms(motion, frames))
        return self.build_prior_equations(motion).costs + data_costs


def build_augmented_jacobian(linearized_terms: Sequence[LinearizedTerm], frame: int) -> FloatArray:
    """Stack one frame's pose Jacobians, with the residuals as the last column: shape (rows, 76)."""
    row_count = sum(block.point_indices.shape[1] for _, block in linearized_terms)
    jacobian = np.empty((row_count, POSE_PARAMETER_COUNT + 1))
    start = 0
    for body, block in linearized_terms:
        stop = start + block.point_indices.shape[1]
        posed, points = body.posed_body, block.points
        fill_pose_jacobian(
            *(posed.joints[frame], posed.world_from_joint[frame], body.rotation_axes[frame]),
            *(points.bones, points.weights, points.offsets),
            *(block.point_indices[frame], block.directions[frame], jacobian[start:stop]),
        )
        jacobian[start:stop, -1] = block.residuals[frame]
        start = stop
    return jacobian


def solve_motion(
    problem: FitProblem,
    motion: Motion,
    iterations: int,
    *,
    frames: IntArray | None = None,
    smoothness: float = 0.0,
) -> Motion:
    """Refine a motion by a fixed number of Gauss-Newton iterations.

    Args:
        problem: The objective.
        motion: The initial estimate, which is not modified.
        iterations: The number of iterations.
        frames: The index into the observations of each frame of `motion`. By default, `motion`
            covers all observed frames.
        smoothness: The weight of the acceleration prior. With 0, frames are independent.
    """
    frames = np.arange(len(motion)) if frames is None else frames
    for _ in range(iterations):
        equations = problem.build_normal_equations(motion, frames)
        hessians, gradients = equations.hessians, equations.gradients
        if smoothness and len(motion) > 2:
            increments = solve_smoothed_increments(motion, hessians, gradients, smoothness)
        else:
            increments = -np.linalg.solve(hessians, gradients[..., None])[..., 0]
        motion = apply_clamped_increments(motion, increments)
    return motion


def apply_clamped_increments(motion: Motion, increments: FloatArray) -> Motion:
    """Apply `increments` (frames, 75), scaling down any frame in which a joint rotates too far."""
    angles_rad = np.linalg.norm(increments[:, 3:].reshape(motion.poses.shape), axis=-1)
    max_angles_rad = np.maximum(angles_rad.max(axis=1, keepdims=True), _MAX_ROTATION_STEP_RAD)
    increments = increments * _MAX_ROTATION_STEP_RAD / max_angles_rad
    return Motion(
        motion.times_s, *apply_pose_increments(motion.poses, motion.translations, increments)
    )
