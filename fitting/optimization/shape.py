"""Joint optimization of one subject's shape and the poses of a sample of frames.

The shape parameters are the 10 betas, the 24 clothing thicknesses and the weights of the relief.
"""

from collections.abc import Sequence
from copy import replace

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import lsq_linear

from fitting.model.body import BETA_COUNT, JOINT_COUNT
from fitting.model.clothed_body import ClothedBody, PosedClothedBody
from fitting.model.motion import Motion
from fitting.model.relief import RELIEF_PARAMETER_COUNT, get_relief_basis
from fitting.model.skinning import POSE_PARAMETER_COUNT
from fitting.optimization.depth_bias import DepthBiases
from fitting.optimization.measurements import NO_MEASUREMENTS, BodyMeasurements
from fitting.optimization.shape_limits import compute_beta_bounds
from fitting.optimization.solver import (
    FitProblem,
    apply_clamped_increments,
    build_augmented_jacobian,
)
from fitting.terms.base import ResidualBlock
from fitting.terms.cloud import CloudTerm
from polarrig.skeleton import SMPL_PARENTS, SmplJoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray, IntArray

_HAND_BONES = [
    SmplJoint.LEFT_WRIST,
    SmplJoint.RIGHT_WRIST,
    SmplJoint.LEFT_HAND,
    SmplJoint.RIGHT_HAND,
]
_UNCLOTHED_BONES = [*_HAND_BONES, SmplJoint.HEAD]
MEAN_CLOTHING_M = np.where(np.isin(range(JOINT_COUNT), _UNCLOTHED_BONES), 0.002, 0.012)
_SHARED_CLOTHING_SIGMA_M = 0.005
"""Of the thickness that all bones share, and of that which a left-right pair shares."""
_BONE_CLOTHING_SIGMA_M = 0.001
_HAND_SIGMA_FACTOR = 0.25
_LOOSE_BONES = [
    SmplJoint.PELVIS,
    SmplJoint.SPINE1,
    SmplJoint.SPINE2,
    SmplJoint.LEFT_KNEE,
    SmplJoint.RIGHT_KNEE,
]
_LOOSE_SIGMA_M = 0.015
"""A shirt can hang off the waist, and trousers off the shins, whatever the rest is like."""

_EFFECTIVE_FRAME_COUNT = 10
"""Detector bias and folds of cloth recur in every frame, so the frames together are weighted
against the priors as at most this many independent ones."""


def solve_shape(
    problems: Sequence[FitProblem],
    motions: Sequence[Motion],
    iterations: int,
    *,
    optimize_betas: bool = True,
    optimize_clothing: bool,
) -> tuple[ClothedBody, list[Motion]]:
    """Refine the clothed body that several problems share, and each problem's motion.

    Poses are eliminated frame by frame with the Schur complement, so the cost is linear in the
    number of frames. The betas stay within `compute_beta_bounds`, because the Gaussian prior alone
    yields to the many depth points on a coat.

    Args:
        problems: The objectives. The first one's body is the initial estimate.
        motions: The initial motion of each problem, covering all its frames.
        iterations: The number of Gauss-Newton iterations.
        optimize_betas: Whether the betas may change.
        optimize_clothing: Whether the clothing thicknesses and the relief may change.

    Returns:
        The refined body and motions.
    """
    no_biases = DepthBiases.from_clouds(())
    body, _, motions = solve_shape_and_biases(
        problems,
        motions,
        no_biases,
        iterations,
        optimize_betas=optimize_betas,
        optimize_clothing=optimize_clothing,
    )
    return body, motions


def solve_shape_and_biases(
    problems: Sequence[FitProblem],
    motions: Sequence[Motion],
    biases: DepthBiases,
    iterations: int,
    *,
    optimize_betas: bool,
    optimize_clothing: bool,
    effective_frame_count: float = _EFFECTIVE_FRAME_COUNT,
    measurements: BodyMeasurements = NO_MEASUREMENTS,
) -> tuple[ClothedBody, DepthBiases, list[Motion]]:
    """Do what `solve_shape` does, and refine the depth cameras' errors too.

    Args:
        problems: The objectives, with uncorrected clouds.
        motions: The initial motion of each problem.
        biases: The initial estimate. The clouds of other cameras are not corrected.
        iterations: The number of Gauss-Newton iterations.
        optimize_betas: Whether the betas may change.
        optimize_clothing: Whether the clothing thicknesses and the relief may change.
        effective_frame_count: All frames together have the weight of at most this many.
        measurements: The subject's known height and mass, which constrain the betas.
    """
    body, motions = problems[0].clothed_body, list(motions)
    parameter_counts = [BETA_COUNT, JOINT_COUNT, RELIEF_PARAMETER_COUNT, biases.values_m.size]
    free_indices = np.flatnonzero(
        np.repeat([optimize_betas, optimize_clothing, optimize_clothing, True], parameter_counts)
    )
    data_weight = min(1.0, effective_frame_count / sum(map(len, motions)))
    prior_mean = np.pad(MEAN_CLOTHING_M, (BETA_COUNT, sum(parameter_counts[2:])))
    for _ in range(iterations):
        parameters = np.r_[body.betas, body.clothing_m, body.relief, biases.values_m.ravel()]
        precision = block_diag(_build_prior_precision(), biases.build_prior_precision())
        gradient = precision @ (parameters - prior_mean)
        jacobian, residuals = measurements.linearize(body)
        precision[:BETA_COUNT, :BETA_COUNT] += jacobian.T @ jacobian
        gradient[:BETA_COUNT] += jacobian.T @ residuals
        # The Hessian of the free parameters, with their gradient as the last column.
        system = np.column_stack([precision[:, free_indices], gradient])[free_indices] / data_weight
        back_substitutions = []
        for problem, motion in zip(problems, motions, strict=True):
            reduced_system, back_substitution = _eliminate_poses(
                replace(problem, clothed_body=body), motion, biases, free_indices
            )
            system += reduced_system
            back_substitutions.append(back_substitution)
        increment = -np.linalg.solve(system[:, :-1], system[:, -1])
        if optimize_betas or optimize_clothing:
            increment = _bound_increment(body, free_indices, system[:, :-1], increment)
        parameters[free_indices] += increment
        *shape_parameters, bias_values_m = np.split(parameters, np.cumsum(parameter_counts[:-1]))
        if optimize_betas or optimize_clothing:
            body = ClothedBody(body.model, *shape_parameters)
        biases = biases.with_values(bias_values_m)
        motions = [
            apply_clamped_increments(motion, -back_substitution @ np.r_[increment, 1])
            for motion, back_substitution in zip(motions, back_substitutions, strict=True)
        ]
    return body, biases, motions


def _bound_increment(
    body: ClothedBody, free_indices: IntArray, hessian: FloatArray, increment: FloatArray
) -> FloatArray:
    """Return the increment of least cost that keeps the betas in bounds and clothing outside."""
    is_beta = free_indices < BETA_COUNT
    is_clothing = ~is_beta & (free_indices < BETA_COUNT + JOINT_COUNT)
    bounds = np.repeat([[-np.inf], [np.inf]], len(increment), axis=1)
    if is_beta.any():
        beta_bounds = compute_beta_bounds(body.model, body.betas + increment[is_beta])
        bounds[:, is_beta] = np.array(beta_bounds) - body.betas
    if is_clothing.any():
        bounds[0, is_clothing] = -body.clothing_m
    factor = np.linalg.cholesky(hessian).T
    return lsq_linear(factor, factor @ increment, tuple(bounds), method="bvls").x


def _eliminate_poses(
    problem: FitProblem, motion: Motion, biases: DepthBiases, free_indices: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Form the Schur complement of the poses.

    Returns:
        The reduced system of the free shape parameters, shape (free, free + 1), and the matrices
        that map (shape increment, 1) to negated pose increments, shape (frames, 75, free + 1).
    """
    terms = [
        replace(term, cloud=biases.correct_cloud(term.cloud))
        if isinstance(term, CloudTerm)
        else term
        for term in problem.terms
    ]
    linearized_terms = replace(problem, terms=terms).linearize_terms(motion, np.arange(len(motion)))
    bias_jacobians = np.hstack(
        [
            biases.compute_jacobian(term.cloud, -block.directions)
            if isinstance(term, CloudTerm)
            else np.zeros((*block.residuals.shape, biases.values_m.size))
            for term, (_, block) in zip(terms, linearized_terms, strict=True)
        ]
    )
    priors = problem.build_prior_equations(motion)
    shape_indices = free_indices[: len(free_indices) - biases.values_m.size]
    shape_terms = [
        (ShapeJacobian(body), block) for body, block in linearized_terms if len(shape_indices)
    ]
    system, back_substitutions = np.zeros((len(free_indices), len(free_indices) + 1)), []
    for frame in range(len(motion)):
        pose_jacobian, residuals = np.hsplit(
            build_augmented_jacobian(linearized_terms, frame), [POSE_PARAMETER_COUNT]
        )
        shape_jacobian = np.empty((len(residuals), 0))
        if shape_terms:
            rows = [jacobian.compute_rows(block, frame) for jacobian, block in shape_terms]
            shape_jacobian = np.vstack(rows)[:, shape_indices]
        augmented = np.hstack([shape_jacobian, bias_jacobians[frame], residuals])
        coupling = pose_jacobian.T @ augmented
        coupling[:, -1] += priors.gradients[frame]
        pose_hessian = priors.hessians[frame] + pose_jacobian.T @ pose_jacobian
        back_substitutions.append(np.linalg.solve(pose_hessian, coupling))
        system += (augmented.T @ augmented - coupling.T @ back_substitutions[-1])[:-1]
    return system, np.array(back_substitutions)


class ShapeJacobian:
    """The Jacobian of residuals with respect to the shape parameters, at one posed body."""

    def __init__(self, body: PosedClothedBody) -> None:
        self._clothed_body, self._rotations = body.clothed_body, body.posed_body.world_from_joint
        self._rest_joint_dirs = rest_dirs = body.clothed_body.model.joint_dirs
        self._posed_joint_dirs = np.tile(rest_dirs, (len(body.frames), 1, 1, 1))
        for joint, parent in enumerate(SMPL_PARENTS[1:], start=1):
            bone_dirs = self._rotations[:, parent] @ (rest_dirs[joint] - rest_dirs[parent])
            self._posed_joint_dirs[:, joint] = self._posed_joint_dirs[:, parent] + bone_dirs

    def compute_rows(self, block: ResidualBlock, frame: int) -> FloatArray:
        """Return the Jacobian of the residuals of `block` in one frame, with one row each."""
        point_indices, directions = block.point_indices[frame], block.directions[frame]
        points, rotations = block.points, self._rotations[frame]
        joint_dirs, row_count = self._posed_joint_dirs[frame], len(point_indices)
        bone_weights = np.bincount(
            (JOINT_COUNT * np.arange(row_count)[:, None] + points.bones[point_indices]).ravel(),
            points.weights[point_indices].ravel(),
            row_count * JOINT_COUNT,
        ).reshape(row_count, JOINT_COUNT)

        def blend_and_project(bone_matrices: FloatArray) -> FloatArray:
            """Blend matrices (24, 3, n) by each row's weights, and project on its direction."""
            blended = bone_weights @ bone_matrices.reshape(JOINT_COUNT, -1)
            return np.einsum("rx,rxn->rn", directions, blended.reshape(row_count, 3, -1))

        if points.vertex_indices is None:
            # A marker has a constant offset from its joint, and does not depend on the clothing.
            padding = (0, 0), (0, JOINT_COUNT + RELIEF_PARAMETER_COUNT)
            return np.pad(blend_and_project(joint_dirs), padding)
        vertex_indices, body = points.vertex_indices[point_indices], self._clothed_body
        rest_directions = blend_and_project(rotations)
        beta_jacobian = blend_and_project(joint_dirs - rotations @ self._rest_joint_dirs)
        beta_jacobian += np.einsum(
            "rx,rxn->rn", rest_directions, body.model.shape_dirs[vertex_indices]
        )
        normal_components = np.einsum("rx,rx->r", rest_directions, body.normals[vertex_indices])
        thickness_basis = np.hstack([bone_weights, get_relief_basis(body.model)[vertex_indices]])
        return np.hstack([beta_jacobian, normal_components[:, None] * thickness_basis])


def _build_prior_precision() -> FloatArray:
    """Build the inverse covariance of the shape parameters.

    Betas and the relief have unit variance. Clothing thicknesses are correlated over the whole
    body, more strongly between left and right. They vary little on the hands, and most on the
    loose bones.
    """
    identity = np.eye(JOINT_COUNT)
    sigma_factors = np.where(np.isin(range(JOINT_COUNT), _HAND_BONES), _HAND_SIGMA_FACTOR, 1.0)
    is_same_pair = (identity + identity[get_mirror_permutation(SmplJoint)]).clip(max=1)
    covariance = (
        _SHARED_CLOTHING_SIGMA_M**2 * (1 + is_same_pair) + _BONE_CLOTHING_SIGMA_M**2 * identity
    )
    is_loose = np.isin(range(JOINT_COUNT), _LOOSE_BONES)
    covariance += _LOOSE_SIGMA_M**2 * is_same_pair * is_loose
    clothing_precision = np.linalg.inv(covariance * np.outer(sigma_factors, sigma_factors))
    return block_diag(np.eye(BETA_COUNT), clothing_precision, np.eye(RELIEF_PARAMETER_COUNT))
