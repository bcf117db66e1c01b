"""The uncertainty of fitted joints, from the curvature of the objective (Laplace approximation)."""

import numpy as np
from scipy.linalg import solve_triangular

from fitting.model.body import JOINT_COUNT
from fitting.model.motion import Motion
from fitting.model.skinning import JOINT_POINTS
from fitting.optimization.solver import FitProblem, build_augmented_jacobian
from fitting.terms.base import ResidualBlock
from polarrig.utils.arrays import FloatArray


def estimate_joint_sigmas(problem: FitProblem, motion: Motion) -> FloatArray:
    """Return each joint's root-mean-square position error in metres, shape (frames, 24).

    Each frame is treated alone. A joint that no term constrains gets the spread of the pose prior,
    and an observation that the robust loss rejects contributes nothing.

    Args:
        problem: The objective.
        motion: Its solution, for all observed frames.
    """
    frames = np.arange(len(motion))
    hessians = problem.build_normal_equations(motion, frames).hessians
    body, shape = problem.pose_body(motion, frames), (len(frames), 3 * JOINT_COUNT)
    coordinates = ResidualBlock(
        JOINT_POINTS,
        np.tile(np.arange(JOINT_COUNT).repeat(3), (len(frames), 1)),
        np.tile(np.eye(3), (len(frames), JOINT_COUNT, 1)),
        np.zeros(shape),
        np.zeros(len(frames)),
    )
    variances_m2 = np.empty(shape)
    for frame, factor in enumerate(np.linalg.cholesky(hessians)):
        jacobian = build_augmented_jacobian([(body, coordinates)], frame)[:, :-1]
        whitened = solve_triangular(factor, jacobian.T, lower=True, check_finite=False)
        variances_m2[frame] = np.square(whitened).sum(axis=0)
    return np.sqrt(variances_m2.reshape(-1, JOINT_COUNT, 3).sum(axis=-1))
