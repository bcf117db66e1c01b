"""A residual term on the joints' orientations, such as a network estimates from one image."""

from dataclasses import dataclass

import numpy as np

from fitting.model.body import JOINT_COUNT
from fitting.model.clothed_body import PosedClothedBody
from fitting.model.skinning import SkinnedPoints
from fitting.observations import OrientationObservations
from fitting.terms.base import CAUCHY_SCALE, ResidualBlock, TermContext
from fitting.terms.joints import build_robust_block

_JOINT_AXES = SkinnedPoints.from_bone_vectors(
    np.arange(JOINT_COUNT).repeat(3), np.tile(np.eye(3), (JOINT_COUNT, 1))
)


@dataclass(frozen=True, eq=False)
class OrientationTerm:
    """Penalizes the distance between each joint's three axes and their observed directions."""

    observations: OrientationObservations
    lag_s: None = None

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Return three rows for each axis of each joint."""
        frame_count = len(body.frames)
        observed = self.observations.world_from_joint[body.frames]
        errors = (body.posed_body.world_from_joint - observed).mT.reshape(frame_count, -1, 3)
        # A small rotation moves the three axes by a total of sqrt(2) times its angle.
        sigmas = np.sqrt(2) * self.observations.sigmas_rad[body.frames].repeat(3, axis=1)[..., None]
        gradients = np.eye(3) / sigmas[..., None]
        return build_robust_block(_JOINT_AXES, gradients, errors / sigmas, CAUCHY_SCALE)


def build_orientation_terms(context: TermContext) -> list[OrientationTerm]:
    """Build one term for each set of observed orientations."""
    return [OrientationTerm(observations) for observations in context.observations.orientations]
