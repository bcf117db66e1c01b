"""The trajectories of a body's joints and skin landmarks, for the formats that store markers."""

import numpy as np

from annotate.export.armature import JOINT_NAMES
from annotate.export.motion import UprightMotion
from fitting.model.body import ShapedBody
from fitting.model.landmarks import LANDMARK_NAMES, select_landmarks
from fitting.model.motion import Motion
from polarrig.utils.arrays import FloatArray

MARKER_NAMES = (*JOINT_NAMES, *LANDMARK_NAMES)


def compute_markers(body: ShapedBody, motion: Motion) -> FloatArray:
    """Return the positions of `MARKER_NAMES` in metres, shape (frames, markers, 3)."""
    posed = select_landmarks(body).with_pose(motion.poses, motion.translations)
    return np.concatenate([posed.joints, posed.vertices], axis=1)


def compute_trajectories(upright: UprightMotion, times_s: FloatArray) -> FloatArray:
    """Return the markers at `times_s`, shape (times, markers, 3), and NaN without a label."""
    markers = np.full((len(times_s), len(MARKER_NAMES), 3), np.nan)
    if (is_labelled := upright.find_labelled_times(times_s)).any():
        motion = upright.motion.resample(times_s[is_labelled])
        markers[is_labelled] = compute_markers(upright.body, motion)
    return markers
