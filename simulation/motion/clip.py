"""A motion that is independent of the subject's size and position."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from polarrig.skeleton import SmplJoint
from polarrig.take import ActionInterval
from polarrig.utils.arrays import FloatArray

Z_UP_FROM_Y_UP = Rotation.from_euler("x", 90, degrees=True)


@dataclass(frozen=True, eq=False)
class MotionClip:
    """A sequence of poses that any body can perform.

    Attributes:
        times_s: Increasing frame times, shape (frames,).
        poses: SMPL rotation vectors, shape (frames, 24, 3). The root's is in a world with Z up.
        root_trajectory: The position of the pelvis in leg lengths, shape (frames, 3).
        foot_driven: Whether horizontal travel is derived from the foot contacts. If so,
            `root_trajectory` contributes only the height of jumps.
        actions: The named intervals of the clip.
    """

    times_s: FloatArray
    poses: FloatArray
    root_trajectory: FloatArray
    foot_driven: bool = False
    actions: tuple[ActionInterval, ...] = ()

    def apply_rotation(self, rotation: Rotation) -> Self:
        """Return a copy of the clip, rotated about the world's origin."""
        poses = self.poses.copy()
        poses[:, 0] = (rotation * Rotation.from_rotvec(poses[:, 0])).as_rotvec()
        return replace(self, poses=poses, root_trajectory=rotation.apply(self.root_trajectory))


def measure_leg_length(joints: FloatArray) -> float:
    """Return the length of the left thigh plus shin, in the unit of `joints`, shape (24, 3)."""
    leg_joints = joints[[SmplJoint.LEFT_HIP, SmplJoint.LEFT_KNEE, SmplJoint.LEFT_ANKLE]]
    return float(np.linalg.norm(np.diff(leg_joints, axis=0), axis=1).sum())
