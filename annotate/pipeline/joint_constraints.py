"""A fitter that holds some joints at the positions that a reviewer has given."""

from dataclasses import dataclass, fields

import numpy as np

from fitting.fitter import BodyFitter
from fitting.model.body import JOINT_COUNT
from fitting.model.clothed_body import PosedClothedBody
from fitting.model.skinning import JOINT_POINTS
from fitting.observations import Observations
from fitting.terms.base import ResidualBlock, ResidualTerm
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray

_CONSTRAINT_SIGMA_M = 0.001


@dataclass(frozen=True, eq=False)
class JointConstraint:
    """The position that one joint must have in the frame at `time_s`."""

    time_s: float
    joint: SmplJoint
    position: FloatArray
    """In world coordinates."""


@dataclass(frozen=True, eq=False)
class _JointConstraintTerm:
    """A quadratic term. It has no robust loss, because a reviewer's edit is never an outlier."""

    positions: FloatArray
    """Shape (frames, 24, 3); NaN for an unconstrained joint."""
    lag_s: None = None

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        errors_m = body.posed_body.joints - self.positions[body.frames]
        errors_m = errors_m.reshape(-1, 3 * JOINT_COUNT)
        residuals = np.nan_to_num(errors_m) / _CONSTRAINT_SIGMA_M
        axes = np.tile(np.eye(3), (JOINT_COUNT, 1))
        directions = np.isfinite(errors_m)[..., None] * axes / _CONSTRAINT_SIGMA_M
        point_indices = np.tile(np.arange(JOINT_COUNT).repeat(3), (len(errors_m), 1))
        costs = np.square(residuals).sum(axis=1)
        return ResidualBlock(JOINT_POINTS, point_indices, directions, residuals, costs)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ConstrainedFitter(BodyFitter):
    constraints: list[JointConstraint]

    def build_joint_terms(self, observations: Observations) -> list[ResidualTerm]:
        positions = np.full((len(observations.times_s), JOINT_COUNT, 3), np.nan)
        for constraint in self.constraints:
            rows = observations.times_s == constraint.time_s
            positions[rows, constraint.joint] = constraint.position
        return [*super().build_joint_terms(observations), _JointConstraintTerm(positions)]

    def find_uncertain_frames(self, observations: Observations) -> BoolArray:
        """Exclude the constrained frames, whose edited joints lack observations but are known."""
        is_constrained = np.isin(observations.times_s, [each.time_s for each in self.constraints])
        return super().find_uncertain_frames(observations) & ~is_constrained


def constrain_joints(fitter: BodyFitter, constraints: list[JointConstraint]) -> BodyFitter:
    """Return a copy of `fitter` with a term for `constraints`, or `fitter` if there are none."""
    arguments = {field.name: getattr(fitter, field.name) for field in fields(fitter)}
    return _ConstrainedFitter(**arguments, constraints=constraints) if constraints else fitter
