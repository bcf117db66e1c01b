"""Joint indices of the SMPL, OpenPose and Kinect skeletons. Sides are the subject's."""

from enum import IntEnum
from functools import cache

import numpy as np

from polarrig.utils.arrays import IntArray


# fmt: off
class SmplJoint(IntEnum):
    """The 24 joints of the SMPL body model."""

    (
        PELVIS, LEFT_HIP, RIGHT_HIP, SPINE1, LEFT_KNEE, RIGHT_KNEE, SPINE2, LEFT_ANKLE,
        RIGHT_ANKLE, SPINE3, LEFT_FOOT, RIGHT_FOOT, NECK, LEFT_COLLAR, RIGHT_COLLAR, HEAD,
        LEFT_SHOULDER, RIGHT_SHOULDER, LEFT_ELBOW, RIGHT_ELBOW, LEFT_WRIST, RIGHT_WRIST,
        LEFT_HAND, RIGHT_HAND,
    ) = range(24)

    @property
    def body_part(self) -> str:
        """The joint name without its side or number, such as KNEE or SPINE."""
        return self.name.split("_")[-1].rstrip("123")


class Keypoint(IntEnum):
    """The joints of OpenPose's BODY_25 layout, which every 2D detector outputs."""

    (
        NOSE, NECK, RIGHT_SHOULDER, RIGHT_ELBOW, RIGHT_WRIST, LEFT_SHOULDER, LEFT_ELBOW,
        LEFT_WRIST, MID_HIP, RIGHT_HIP, RIGHT_KNEE, RIGHT_ANKLE, LEFT_HIP, LEFT_KNEE, LEFT_ANKLE,
        RIGHT_EYE, LEFT_EYE, RIGHT_EAR, LEFT_EAR, LEFT_BIG_TOE, LEFT_SMALL_TOE, LEFT_HEEL,
        RIGHT_BIG_TOE, RIGHT_SMALL_TOE, RIGHT_HEEL,
    ) = range(25)


class KinectJoint(IntEnum):
    """The Kinect V2 SDK's JointType."""

    (
        SPINE_BASE, SPINE_MID, NECK, HEAD, LEFT_SHOULDER, LEFT_ELBOW, LEFT_WRIST, LEFT_HAND,
        RIGHT_SHOULDER, RIGHT_ELBOW, RIGHT_WRIST, RIGHT_HAND, LEFT_HIP, LEFT_KNEE, LEFT_ANKLE,
        LEFT_FOOT, RIGHT_HIP, RIGHT_KNEE, RIGHT_ANKLE, RIGHT_FOOT, SPINE_SHOULDER, LEFT_HAND_TIP,
        LEFT_THUMB, RIGHT_HAND_TIP, RIGHT_THUMB,
    ) = range(25)


SMPL_PARENTS = np.array(
    [-1, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 9, 12, 13, 14, 16, 17, 18, 19, 20, 21]
)
"""The parent of each `SmplJoint` in the kinematic tree, and -1 for the root."""
# fmt: on


class KinectTrackingState(IntEnum):
    """The Kinect V2 SDK's TrackingState."""

    NOT_TRACKED, INFERRED, TRACKED = range(3)


@cache
def get_mirror_permutation(joints: type[IntEnum]) -> IntArray:
    """Return the index of each joint's mirror image: left and right joints swap, others stay."""
    opposite_side = {"LEFT": "RIGHT", "RIGHT": "LEFT"}
    mirrored_names = (
        "_".join(opposite_side.get(word, word) for word in joint.name.split("_"))
        for joint in joints
    )
    return np.array([joints[name] for name in mirrored_names])
