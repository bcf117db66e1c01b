"""Least squares under the Cauchy loss, as all of the calibration solvers use it.

Levenberg-Marquardt solves a rig and many independent blocks, such as board poses or points. The
Schur complement eliminates the blocks, so the run time is linear in their number.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from polarrig.utils.arrays import BoolArray, FloatArray

CAUCHY_SCALE = 2.385
"""The residual, in standard deviations, that has half weight. This value gives 95% efficiency."""

_MAX_ITERATIONS = 30
_COST_TOLERANCE = 3e-5
_INITIAL_DAMPING, _MAX_DAMPING = 1e-6, 1e3


def compute_cauchy_loss(squared_residuals: FloatArray) -> FloatArray:
    """Return the Cauchy loss of squared residuals that are in units of their variance."""
    return CAUCHY_SCALE**2 * np.log1p(squared_residuals / CAUCHY_SCALE**2)


def compute_cauchy_weights(
    squared_residuals: FloatArray, scale: float = CAUCHY_SCALE
) -> FloatArray:
    """Return the weights under which least squares has the gradient of the Cauchy loss."""
    return 1 / (1 + squared_residuals / scale**2)


def build_robust_normal_equations(
    jacobian: FloatArray, residuals: FloatArray, weights: FloatArray, scale: float
) -> tuple[FloatArray, FloatArray]:
    """Return the normal matrix and the gradient of one reweighted step under the Cauchy loss.

    Args:
        jacobian: Shape (residuals, parameters).
        residuals: In standard deviations, shape (residuals,).
        weights: The fraction of an independent measurement that each residual represents.
        scale: The residual that has half weight.
    """
    weighted = jacobian.T * (weights * compute_cauchy_weights(np.square(residuals), scale))
    return weighted @ jacobian, weighted @ residuals


@dataclass(frozen=True, eq=False)
class BlockNormalEquations:
    """The normal equations in blocks: the rig, each independent block, and their coupling."""

    rig_block: FloatArray
    """Shape (parameters, parameters)."""
    blocks: FloatArray
    """Shape (blocks, size, size)."""
    coupling: FloatArray
    """Shape (blocks, size, parameters)."""
    rig_gradient: FloatArray
    block_gradients: FloatArray

    def solve_step(self, free_mask: BoolArray, damping: float) -> tuple[FloatArray, FloatArray]:
        """Return the damped step of the rig's parameters, and the blocks', shape (blocks, size)."""
        rig_block = self.rig_block[np.ix_(free_mask, free_mask)]
        coupling, identity = self.coupling[..., free_mask], np.eye(len(rig_block))
        block_identity = np.eye(self.blocks.shape[-1])
        inverses = np.linalg.inv(
            self.blocks * (1 + damping * block_identity) + 1e-6 * block_identity
        )
        elimination = inverses @ coupling
        schur_complement = rig_block * (1 + damping * identity) + 1e-6 * identity
        schur_complement -= np.tensordot(coupling, elimination, ([0, 1], [0, 1]))
        gradient = self.rig_gradient[free_mask] - np.tensordot(self.block_gradients, elimination)
        rig_step = np.zeros(len(free_mask))
        rig_step[free_mask] = -np.linalg.solve(schur_complement, gradient)
        uncoupled_steps = -(inverses @ self.block_gradients[..., None])[..., 0]
        return rig_step, uncoupled_steps - elimination @ rig_step[free_mask]


def minimize_cost[Solution](
    solution: Solution,
    free_mask: BoolArray,
    compute_cost: Callable[[Solution], float],
    build_equations: Callable[[Solution], BlockNormalEquations],
    apply_step: Callable[[Solution, FloatArray, FloatArray], Solution],
    cost_tolerance: float = _COST_TOLERANCE,
) -> Solution:
    """Iterate from `solution` until a step lowers the cost by less than `cost_tolerance` of it.

    `free_mask` selects the rig's parameters that may change. `apply_step` receives a solution and
    the result of `BlockNormalEquations.solve_step`.
    """
    cost, damping = compute_cost(solution), _INITIAL_DAMPING
    for _ in range(_MAX_ITERATIONS):
        equations = build_equations(solution)
        while True:
            candidate = apply_step(solution, *equations.solve_step(free_mask, damping))
            if (decrease := cost - compute_cost(candidate)) > 0:
                break
            if (damping := damping * 30) > _MAX_DAMPING:
                return solution
        solution, cost, damping = candidate, cost - decrease, damping / 10
        if decrease < cost_tolerance * cost:
            break
    return solution
