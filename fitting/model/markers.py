"""Markers: the positions on the body model of each joint source's joints.

A detector's hip is not SMPL's hip. A shift vector (Ajanohoun et al. 2021) is the difference. Here
it is constant in the joint's own frame, so it rotates with the person.
"""

import json
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from importlib.resources import files

import numpy as np

from fitting.model.body import PosedBody
from fitting.model.skinning import SkinnedPoints
from polarrig.skeleton import Keypoint, KinectJoint, SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray, compute_finite_median

_LIMB_PARTS = ("SHOULDER", "ELBOW", "WRIST", "HIP", "KNEE", "ANKLE")
_SIDES = ("LEFT", "RIGHT")
_SEGMENT_TEMPLATES = (
    ("{}_SHOULDER", "{}_ELBOW"),
    ("{}_ELBOW", "{}_WRIST"),
    ("{}_HIP", "{}_KNEE"),
    ("{}_KNEE", "{}_ANKLE"),
    ("{}_HIP", "{}_SHOULDER"),
    ("{}_EAR", "NOSE"),
    ("{}_HEEL", "{}_BIG_TOE"),
    ("{}_ANKLE", "{}_FOOT"),
    ("{}_WRIST", "{}_HAND_TIP"),
    ("LEFT_HIP", "RIGHT_HIP"),
    ("LEFT_SHOULDER", "RIGHT_SHOULDER"),
    ("NECK", "HEAD"),
)
"""Pairs of joint names, in which `{}` stands for each side."""
_FACE_SEGMENT_TEMPLATES = (
    ("{}_EAR", "NOSE"),
    ("{}_EAR", "{}_EYE"),
    ("LEFT_EAR", "RIGHT_EAR"),
    ("LEFT_EYE", "RIGHT_EYE"),
)
_SHRINKAGE_FRAME_COUNT = 10
"""A shift estimated from this many frames is halved."""


@dataclass(frozen=True, eq=False)
class MarkerSet:
    """One marker for each joint of a source's skeleton."""

    skeleton: type[IntEnum]
    bones: IntArray
    """The SMPL joint that each marker is fixed to, shape (joints,)."""
    offsets: FloatArray
    """Metres from that SMPL joint, in its frame, shape (joints, 3)."""
    is_used: BoolArray
    """False for joints that add no information, such as the mean of two other joints."""

    @cached_property
    def skinned_points(self) -> SkinnedPoints:
        return SkinnedPoints.from_bone_offsets(self.bones, self.offsets)

    @cached_property
    def torso_indices(self) -> IntArray:
        return self.get_indices("LEFT_SHOULDER", "RIGHT_SHOULDER", "LEFT_HIP", "RIGHT_HIP")

    @cached_property
    def is_limb_joint(self) -> BoolArray:
        """Whether each marker is a joint's centre, as opposed to a point on the skin."""
        return np.array([joint.name.endswith(_LIMB_PARTS) for joint in self.skeleton])

    @cached_property
    def segments(self) -> IntArray:
        """The joint pairs whose directions `BoneDirectionTerm` fits, shape (segments, 2)."""
        return self._find_segments(_SEGMENT_TEMPLATES)

    @cached_property
    def face_segments(self) -> IntArray:
        """The joint pairs that give the head's orientation, shape (segments, 2)."""
        return self._find_segments(_FACE_SEGMENT_TEMPLATES)

    def _find_segments(self, templates: Sequence[tuple[str, str]]) -> IntArray:
        pairs = {
            (start.format(side), end.format(side)) for start, end in templates for side in _SIDES
        }
        names = self.skeleton.__members__.keys()
        return np.array([self.get_indices(*pair) for pair in sorted(pairs) if names >= set(pair)])

    def get_indices(self, *names: str) -> IntArray:
        """Return the indices of the joints with these names in `skeleton`."""
        return np.array([self.skeleton[name] for name in names])

    def with_shifts(self, shifts: FloatArray) -> MarkerSet:
        """Return a copy with `shifts`, shape (joints, 3) in metres, added to the offsets."""
        return replace(self, offsets=self.offsets + shifts)

    def compute_local_residuals(self, posed: PosedBody, observed: FloatArray) -> FloatArray:
        """Compute observed minus predicted marker positions, each in its joint's frame.

        Args:
            posed: The body, with one pose for each frame.
            observed: World positions, shape (frames, joints, 3), NaN where not observed.

        Returns:
            Metres, shape (frames, joints, 3), NaN where not observed.
        """
        residuals = observed - self.skinned_points.compute_positions(posed)
        return np.einsum("fjab,fja->fjb", posed.world_from_joint[:, self.bones], residuals)


def build_marker_set(
    skeleton: type[IntEnum], extra_markers: dict[str, tuple[str, tuple[float, float, float]]]
) -> MarkerSet:
    """Build a marker set whose limb joints coincide with SMPL's.

    Args:
        skeleton: The source's joints. Those without a marker are marked as unused.
        extra_markers: For each further joint name, the SMPL joint that it is fixed to and its
            offset in metres on the left side. In both names, `{}` stands for each side.
    """
    limb_markers = {f"{{}}_{part}": (f"{{}}_{part}", (0.0, 0.0, 0.0)) for part in _LIMB_PARTS}
    bones, offsets = np.zeros(len(skeleton), int), np.zeros((len(skeleton), 3))
    is_used = np.zeros(len(skeleton), bool)
    for name, (bone, (x, y, z)) in (limb_markers | extra_markers).items():
        for side, sign in zip(_SIDES, (1, -1), strict=True):
            joint = skeleton[name.format(side)]
            bones[joint], is_used[joint] = SmplJoint[bone.format(side)], True
            offsets[joint] = sign * x, y, z
    return MarkerSet(skeleton, bones, offsets, is_used)


# Markers without a corresponding SMPL joint start at their positions on an average adult.
KEYPOINT_MARKERS = build_marker_set(
    Keypoint,
    {
        "NOSE": ("HEAD", (0.0, 0.025, 0.125)),
        "{}_EYE": ("HEAD", (0.032, 0.06, 0.1)),
        "{}_EAR": ("HEAD", (0.075, 0.04, 0.015)),
        "{}_BIG_TOE": ("{}_FOOT", (-0.015, -0.015, 0.055)),
        "{}_SMALL_TOE": ("{}_FOOT", (0.04, -0.02, 0.03)),
        "{}_HEEL": ("{}_ANKLE", (0.0, -0.045, -0.045)),
    },
)
KINECT_MARKERS = build_marker_set(
    KinectJoint,
    {
        "SPINE_BASE": ("PELVIS", (0.0, -0.05, 0.0)),
        "SPINE_MID": ("SPINE2", (0.0, 0.0, 0.0)),
        "SPINE_SHOULDER": ("NECK", (0.0, -0.05, 0.0)),
        "NECK": ("NECK", (0.0, 0.0, 0.0)),
        "HEAD": ("HEAD", (0.0, 0.04, 0.0)),
        "{}_HAND": ("{}_HAND", (0.0, 0.0, 0.0)),
        "{}_HAND_TIP": ("{}_HAND", (0.07, 0.0, 0.0)),
        "{}_FOOT": ("{}_FOOT", (0.0, 0.0, 0.0)),
    },
)
MARKER_SETS = {
    "mediapipe": KEYPOINT_MARKERS,
    "openpose": KEYPOINT_MARKERS,
    "vitpose": KEYPOINT_MARKERS,
    "kinect": KINECT_MARKERS,
}
"""The marker set of each joint source, without shifts. The keys are stored in result files."""


def load_default_shifts(source: str) -> FloatArray:
    """Load the bundled shift vectors, which were measured on rendered people.

    They are the initial estimate for a subject with depth, whose own surface then corrects them.

    Args:
        source: A key of `MARKER_SETS`.

    Returns:
        Metres, shape (joints, 3). They are zero for a source that has not been measured.
    """
    tables = json.loads(files("fitting").joinpath("data/shifts.json").read_text())["shifts_mm"]
    shifts_mm, skeleton = tables.get(source, {}), MARKER_SETS[source].skeleton
    return np.array([shifts_mm.get(joint.name, (0, 0, 0)) for joint in skeleton]) / 1000


def estimate_shifts(residuals: FloatArray) -> FloatArray:
    """Estimate shift vectors as median residuals, shrunk towards zero where frames are few.

    Args:
        residuals: From `MarkerSet.compute_local_residuals`, shape (frames, joints, 3), NaN where
            not observed.

    Returns:
        Metres, shape (joints, 3).
    """
    frame_counts = np.isfinite(residuals).sum(axis=0)
    medians = np.nan_to_num(compute_finite_median(residuals, 0))
    return medians * frame_counts / (frame_counts + _SHRINKAGE_FRAME_COUNT)
