"""The members of the SMPL family, which share the first 22 joints and differ after the wrists."""

from dataclasses import dataclass

import numpy as np

from polarrig.skeleton import SMPL_PARENTS, SmplJoint
from polarrig.utils.arrays import FloatArray, IntArray

SHARED_JOINT_COUNT = int(SmplJoint.LEFT_HAND)
_JOINTS_PER_FINGER = 3
_JOINTS_PER_HAND = 5 * _JOINTS_PER_FINGER
_WRISTS = (SmplJoint.LEFT_WRIST, SmplJoint.RIGHT_WRIST)


@dataclass(frozen=True)
class ModelFamily:
    """The kinematic tree of a kind of model file."""

    name: str
    """The `model_type` of the `smplx` package."""
    has_fingers: bool = False
    face_joints: tuple[str, ...] = ()
    """The children of the head that follow the shared joints, and precede the fingers."""

    @property
    def parents(self) -> IntArray:
        """The parent of each joint, and -1 for the root."""
        if not self.has_fingers:
            return SMPL_PARENTS
        parents = [*SMPL_PARENTS[:SHARED_JOINT_COUNT], *[SmplJoint.HEAD] * len(self.face_joints)]
        for wrist in _WRISTS:
            for index in range(_JOINTS_PER_HAND):
                parents.append(len(parents) - 1 if index % _JOINTS_PER_FINGER else wrist)
        return np.array(parents)

    @property
    def joint_count(self) -> int:
        return len(self.parents)

    @property
    def smpl_joint_indices(self) -> IntArray:
        """The joint at the position of each `SmplJoint`. A hand is its middle finger's base."""
        if not self.has_fingers:
            return np.arange(len(SmplJoint))
        left_hand = SHARED_JOINT_COUNT + len(self.face_joints) + _JOINTS_PER_FINGER
        return np.array([*range(SHARED_JOINT_COUNT), left_hand, left_hand + _JOINTS_PER_HAND])

    def expand_poses(self, poses: FloatArray) -> FloatArray:
        """Convert SMPL `poses` (frames, 24, 3) to (frames, 3 * `joint_count`).

        The fingers and the face are at rest.
        """
        kept_count = SHARED_JOINT_COUNT if self.has_fingers else len(SmplJoint)
        expanded = np.zeros((len(poses), self.joint_count, 3))
        expanded[:, :kept_count] = poses[:, :kept_count]
        return expanded.reshape(len(poses), 3 * self.joint_count)

    def split_poses(self, poses: FloatArray) -> dict[str, FloatArray]:
        """Return `expand_poses(poses)` as the arguments of this family's `smplx` model."""
        body_joint_count = SHARED_JOINT_COUNT if self.has_fingers else len(SmplJoint)
        joint_counts = {"global_orient": 1, "body_pose": body_joint_count - 1}
        joint_counts |= {f"{joint}_pose": 1 for joint in self.face_joints}
        if self.has_fingers:
            joint_counts |= dict.fromkeys(("left_hand_pose", "right_hand_pose"), _JOINTS_PER_HAND)
        boundaries = 3 * np.cumsum([*joint_counts.values()])[:-1]
        return dict(zip(joint_counts, np.hsplit(self.expand_poses(poses), boundaries), strict=True))


SMPL = ModelFamily("smpl")
SMPL_H = ModelFamily("smplh", has_fingers=True)
SMPL_X = ModelFamily("smplx", has_fingers=True, face_joints=("jaw", "leye", "reye"))
MODEL_FAMILIES = (SMPL, SMPL_X, SMPL_H)
"""In order of preference, for a directory that has several."""
