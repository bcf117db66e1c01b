"""The Gaussian pose prior and the joint limits.

Both apply to a frame's 69 joint angles: the rotation vectors of all joints except the root.
"""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Self

import numpy as np

from fitting.model.body import JOINT_COUNT
from polarrig.skeleton import SmplJoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray

# The range of each rotation-vector component for the left and central joints. The ranges are wide
# enough for dancers, but exclude hyperextended knees and elbows. X is left, Y up and Z forward.
_JOINT_RANGES_RAD = {
    SmplJoint.LEFT_HIP: ((-2.6, 0.9), (-1.1, 1.3), (-0.8, 1.6)),
    SmplJoint.LEFT_KNEE: ((-0.15, 2.8), (-0.6, 0.6), (-0.4, 0.4)),
    SmplJoint.LEFT_ANKLE: ((-0.9, 1.2), (-0.8, 0.8), (-0.6, 0.6)),
    SmplJoint.LEFT_FOOT: ((-0.7, 0.4), (-0.15, 0.15), (-0.15, 0.15)),
    SmplJoint.SPINE1: ((-0.7, 1.2), (-0.5, 0.5), (-0.5, 0.5)),
    SmplJoint.SPINE2: ((-0.5, 0.7), (-0.5, 0.5), (-0.4, 0.4)),
    SmplJoint.SPINE3: ((-0.4, 0.5), (-0.4, 0.4), (-0.4, 0.4)),
    SmplJoint.NECK: ((-0.8, 0.9), (-0.9, 0.9), (-0.6, 0.6)),
    SmplJoint.HEAD: ((-0.8, 0.7), (-0.9, 0.9), (-0.6, 0.6)),
    SmplJoint.LEFT_COLLAR: ((-0.5, 0.5), (-0.7, 0.5), (-0.6, 0.8)),
    SmplJoint.LEFT_SHOULDER: ((-1.7, 1.7), (-2.2, 1.1), (-1.9, 1.7)),
    SmplJoint.LEFT_ELBOW: ((-1.1, 1.1), (-2.8, 0.15), (-0.9, 0.9)),
    SmplJoint.LEFT_WRIST: ((-1.7, 1.7), (-0.7, 0.7), (-1.2, 1.2)),
    SmplJoint.LEFT_HAND: ((-0.2, 0.2), (-0.2, 0.2), (-1.0, 0.4)),
}
_LIMIT_SIGMA_RAD = 0.03
"""The limits are soft: exceeding one by this angle costs one standard deviation."""
_SPINE_SIGMA_RAD = 0.1
_MIRROR_SIGNS = np.array([1, -1, -1])
"""The effect on a rotation vector of a reflection in the plane X = 0."""


@dataclass(frozen=True, eq=False)
class PosePrior:
    """A Gaussian over the 69 joint angles."""

    mean: FloatArray
    """Radians, shape (69,)."""
    precision: FloatArray
    """The inverse covariance, shape (69, 69)."""

    @classmethod
    def from_joint_limits(cls) -> Self:
        """Create a prior centred on the T-pose, with a quarter of each range as its sigma."""
        lower, upper = get_joint_limits()
        return cls(np.zeros(len(lower)), np.diag((4 / (upper - lower)) ** 2))

    def with_stiffer_spine(self) -> PosePrior:
        """Return a copy in which the spine bends less.

        Neither joints nor a shirt show whether the pelvis tilts or the spine bends, and the error
        recurs in every frame.
        """
        is_spine = np.repeat([joint.body_part == "SPINE" for joint in SmplJoint][1:], 3)
        return PosePrior(self.mean, self.precision + np.diag(is_spine / _SPINE_SIGMA_RAD**2))


@cache
def load_pose_prior() -> PosePrior:
    """Load the bundled prior, which tools/build_pose_prior.py estimates from CMU motion capture."""
    with files("fitting").joinpath("data/pose_prior.npz").open("rb") as file:
        arrays = np.load(file)
        return PosePrior(arrays["mean"], arrays["precision"])


def mirror_poses(poses: FloatArray) -> FloatArray:
    """Return `poses`, shape (..., 24, 3), with left and right exchanged."""
    return poses[..., get_mirror_permutation(SmplJoint), :] * _MIRROR_SIGNS


@cache
def get_joint_limits() -> tuple[FloatArray, FloatArray]:
    """Return the lower and upper limits of the joint angles in radians, each of shape (69,)."""
    bounds = np.full((2, JOINT_COUNT, 3), np.nan)
    for joint, ranges in _JOINT_RANGES_RAD.items():
        bounds[:, joint] = np.transpose(ranges)
    bounds = np.sort(np.where(np.isnan(bounds), mirror_poses(bounds), bounds), axis=0)
    return bounds[0, 1:].ravel(), bounds[1, 1:].ravel()


def compute_limit_violations(angles: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Compute how far `angles`, shape (frames, 69), lie outside the joint limits.

    Returns:
        The signed violations in radians, and the weight of each squared violation. Both are zero
        within the limits.
    """
    violations = angles - angles.clip(*get_joint_limits())
    return violations, (violations != 0) / _LIMIT_SIGMA_RAD**2
