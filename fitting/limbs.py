"""The arms and legs that a track's joints locate too poorly to start the surface fit."""

import numpy as np

from fitting.model.markers import MARKER_SETS
from fitting.observations import JointTrack
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray

LIMB_MIDDLE_JOINTS = np.array(
    [SmplJoint.LEFT_ELBOW, SmplJoint.RIGHT_ELBOW, SmplJoint.LEFT_KNEE, SmplJoint.RIGHT_KNEE]
)
_LIMB_END_NAMES = ("LEFT_WRIST", "RIGHT_WRIST", "LEFT_ANKLE", "RIGHT_ANKLE")
_MAX_CERTAIN_SIGMA_M = 0.08


def find_uncertain_limbs(track: JointTrack) -> BoolArray:
    """Return whether each limb's wrist or ankle is missing or imprecise, shape (frames, 4 limbs).

    The limbs are in the order of `LIMB_MIDDLE_JOINTS`.
    """
    ends = MARKER_SETS[track.source].get_indices(*_LIMB_END_NAMES)
    return np.isnan(track.positions[:, ends, 0]) | (track.sigmas_m[:, ends] > _MAX_CERTAIN_SIGMA_M)
