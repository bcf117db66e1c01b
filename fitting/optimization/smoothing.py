"""Temporal modelling in the solver: an acceleration prior, and the motion between exposures.

The prior is weighed against each frame's observations, joint by joint. A well-observed joint
stays where it was measured, and an unobserved one follows the neighbouring frames. The prior is
heavy-tailed, so that it does not smooth away a punch or a landing.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import solveh_banded

from fitting.model.motion import Motion
from fitting.model.skinning import POSE_PARAMETER_COUNT, compute_pose_increments
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray, IntArray

# Velocity is modelled as a random walk. These are the standard deviations of its change in 1 s.
_ANGULAR_VELOCITY_SIGMAS_RAD_S = {
    "PELVIS": 3.0, "SPINE": 1.5, "NECK": 2.0, "HEAD": 2.0, "COLLAR": 1.5, "SHOULDER": 6.0,
    "ELBOW": 8.0, "WRIST": 5.0, "HAND": 2.0, "HIP": 5.0, "KNEE": 7.0, "ANKLE": 5.0, "FOOT": 3.0,
}  # fmt: skip
_LINEAR_VELOCITY_SIGMA_M_S = 1.0
_VELOCITY_SIGMAS = np.repeat(
    [
        _LINEAR_VELOCITY_SIGMA_M_S,
        *(_ANGULAR_VELOCITY_SIGMAS_RAD_S[joint.body_part] for joint in SmplJoint),
    ],
    3,
)
_CAUCHY_SCALE = 2.0
"""The scale of the prior's robust loss, in standard deviations."""
_MAX_FRAME_INTERVAL_S = 0.15
"""Frames further apart than this are not used to estimate each other's velocity."""


@dataclass(frozen=True, eq=False)
class MotionDerivatives:
    """The first and second time derivatives of the pose parameters, each of shape (frames, 75)."""

    velocities: FloatArray
    accelerations: FloatArray

    def __getitem__(self, frames: IntArray) -> MotionDerivatives:
        return MotionDerivatives(self.velocities[frames], self.accelerations[frames])

    @classmethod
    def from_motion(cls, motion: Motion) -> Self:
        """Estimate the derivatives by finite differences. They are zero for an isolated frame."""
        intervals_s = np.diff(motion.times_s)[:, None]
        velocities = compute_pose_increments(motion.poses, motion.translations) / intervals_s
        velocities = np.where(intervals_s <= _MAX_FRAME_INTERVAL_S, velocities, np.nan)
        velocities = np.pad(velocities, ((1, 1), (0, 0)), constant_values=np.nan)
        intervals_s = np.pad(intervals_s, ((1, 1), (0, 0)), constant_values=1)
        # At either end of a contiguous sequence, the one-sided difference is used for both sides.
        backward, forward = velocities[:-1], velocities[1:]
        backward = np.nan_to_num(np.where(np.isnan(backward), forward, backward))
        forward = np.where(np.isnan(forward), backward, forward)
        accelerations = 2 * (forward - backward) / (intervals_s[:-1] + intervals_s[1:])
        return cls(backward + accelerations * intervals_s[:-1] / 2, accelerations)

    def extrapolate_increments(self, frames: IntArray, lags_s: FloatArray) -> FloatArray:
        """Return the pose increments, shape (frames, 75), that advance `frames` by `lags_s`."""
        lags_s = lags_s[:, None]
        return lags_s * (self.velocities[frames] + lags_s / 2 * self.accelerations[frames])


def solve_smoothed_increments(
    motion: Motion, hessians: FloatArray, gradients: FloatArray, smoothness: float
) -> FloatArray:
    """Solve the Gauss-Newton step of all frames, coupled by the prior, as one banded system.

    Args:
        motion: The current estimate, with at least three frames.
        hessians: Each frame's Hessian, shape (frames, 75, 75).
        gradients: Each frame's gradient, shape (frames, 75).
        smoothness: The weight of the acceleration prior.

    Returns:
        Pose increments, shape (frames, 75).
    """
    intervals_s = np.diff(motion.times_s)[:, None]
    velocities = compute_pose_increments(motion.poses, motion.translations) / intervals_s
    velocity_changes = np.diff(velocities, axis=0)
    change_count = len(velocity_changes)
    weights = smoothness / (_VELOCITY_SIGMAS**2 * (intervals_s[:-1] + intervals_s[1:]) / 2)
    # A joint's three components share one robust weight.
    squared_residuals = (weights * velocity_changes**2).reshape(change_count, -1, 3).sum(axis=-1)
    weights /= 1 + squared_residuals.repeat(3, axis=1) / _CAUCHY_SCALE**2

    # band[frame, column, d] is the matrix entry d rows below that parameter's diagonal entry.
    band = np.zeros((len(motion), POSE_PARAMETER_COUNT, 2 * POSE_PARAMETER_COUNT + 1))
    for column in range(POSE_PARAMETER_COUNT):
        band[:, column, : POSE_PARAMETER_COUNT - column] = hessians[:, column, column:]
    gradients = gradients.copy()
    stencil = (
        1 / intervals_s[:-1],
        -1 / intervals_s[:-1] - 1 / intervals_s[1:],
        1 / intervals_s[1:],
    )
    for first in range(3):
        frames = slice(first, first + change_count)
        gradients[frames] += stencil[first] * weights * velocity_changes
        for second in range(first, 3):
            diagonal = (second - first) * POSE_PARAMETER_COUNT
            band[frames, :, diagonal] += stencil[first] * stencil[second] * weights
    matrix = band.reshape(-1, band.shape[-1]).T
    increments = solveh_banded(
        matrix, -gradients.ravel(), overwrite_ab=True, lower=True, check_finite=False
    )
    return increments.reshape(gradients.shape)
