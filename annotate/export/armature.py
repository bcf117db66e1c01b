"""The bones of a body, for the formats that store a skeleton."""

import numpy as np

from fitting.model.body import ShapedBody
from polarrig.skeleton import SMPL_PARENTS, SmplJoint
from polarrig.utils.arrays import FloatArray

JOINT_NAMES = tuple(
    joint.name.title().replace("Left_", "L").replace("Right_", "R") for joint in SmplJoint
)
"""Names such as `LKnee`, following Pose2Sim's marker sets."""

_MAIN_CHILDREN = {SmplJoint.PELVIS: SmplJoint.SPINE1, SmplJoint.SPINE3: SmplJoint.NECK}
_LEAF_DIRECTIONS = {
    SmplJoint.HEAD: (0, 1, 0),
    SmplJoint.LEFT_HAND: (1, 0, 0),
    SmplJoint.RIGHT_HAND: (-1, 0, 0),
    SmplJoint.LEFT_FOOT: (0, 0, 1),
    SmplJoint.RIGHT_FOOT: (0, 0, 1),
}
_LEAF_RADIUS_M = 0.25


def get_children(joint: int) -> list[int]:
    """Return the indices of an SMPL joint's children."""
    return np.flatnonzero(joint == SMPL_PARENTS).tolist()


def compute_joint_offsets(body: ShapedBody) -> FloatArray:
    """Return each joint's rest position relative to its parent (24, 3), and 0 for the root."""
    return body.joints - body.joints[SMPL_PARENTS.clip(0)]


def compute_bone_vectors(body: ShapedBody) -> FloatArray:
    """Return the vector from each joint to the end of its bone at rest, shape (24, 3).

    A bone ends at the next joint. Those of the head, hands and feet end at the body's surface.
    """
    vectors, offsets = np.empty_like(body.joints), compute_joint_offsets(body)
    for joint in SmplJoint:
        if direction := _LEAF_DIRECTIONS.get(joint):
            relative = body.vertices - body.joints[joint]
            nearby = relative[np.linalg.norm(relative, axis=1) < _LEAF_RADIUS_M]
            vectors[joint] = np.multiply(direction, (nearby @ direction).max(initial=0.01))
        else:
            vectors[joint] = offsets[_MAIN_CHILDREN.get(joint, get_children(joint)[0])]
    return vectors
