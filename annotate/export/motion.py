"""A take's body and motion, in the upright world of the motion formats."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial.transform import Rotation

from annotate.export.orientation import compute_upright_from_world
from annotate.export.take import ExportTake
from annotate.export.timing import PERIOD_TOLERANCE, compute_relative_times_s, estimate_fps
from fitting.model.body import ShapedBody
from fitting.model.motion import Motion
from fitting.model_files import load_body_model
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray

_MAX_INTERVAL_PERIODS = 1.5
"""A longer interval between two frames means that a frame was dropped."""


def load_shaped_body(take: ExportTake) -> ShapedBody:
    """Return the rest pose of the body that the take's labels describe."""
    model = load_body_model(take.handle.study.settings.body_model, take.labels.gender)
    return model.with_shape(take.labels.betas)


@dataclass(frozen=True, eq=False)
class UprightMotion:
    """A body and its labelled poses."""

    body: ShapedBody
    motion: Motion
    """The labelled frames, with times from the take's first frame."""
    frame_times_s: FloatArray
    """The times of all frames, shape (frames,)."""
    fps: float

    @classmethod
    def from_take(cls, take: ExportTake) -> Self:
        """Load the exported labels, rotated about the world's origin so that Y is up."""
        labels, times_s = take.labels, compute_relative_times_s(take.labels.times_ns)
        motion = Motion(times_s, labels.poses, labels.translations)[labels.labelled]
        original = cls(load_shaped_body(take), motion, times_s, estimate_fps(labels.times_ns))
        return original.with_rotation(compute_upright_from_world(take))

    def with_rotation(self, new_from_old: FloatArray) -> Self:
        """Return the motion in a world that is rotated by the matrix `new_from_old`, (3, 3)."""
        poses, pelvis = self.motion.poses.astype(float), self.body.joints[SmplJoint.PELVIS]
        root_rotations = Rotation.from_matrix(new_from_old) * Rotation.from_rotvec(poses[:, 0])
        poses[:, 0] = root_rotations.as_rotvec()
        translations = (self.motion.translations + pelvis) @ new_from_old.T - pelvis
        motion = Motion(self.motion.times_s, poses, translations)
        return replace(self, motion=motion)

    def find_labelled_times(self, times_s: FloatArray) -> BoolArray:
        """Return whether each time is at a labelled frame, or between two consecutive ones."""
        tolerance_s = PERIOD_TOLERANCE / self.fps
        labelled_times_s = np.concatenate([[-np.inf], self.motion.times_s, [np.inf]])
        after = np.searchsorted(labelled_times_s, times_s - tolerance_s)
        is_at_frame = labelled_times_s[after] <= times_s + tolerance_s
        intervals_s = labelled_times_s[after] - labelled_times_s[after - 1]
        return is_at_frame | (intervals_s < _MAX_INTERVAL_PERIODS / self.fps)
