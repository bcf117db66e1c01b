"""The joint layouts of 2D detectors: their inference, and their conversion to BODY_25.

Keypoint arrays are as in `polarrig.io.openpose`.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_MAX_SAMPLED_PERSON_COUNT = 10_000
_MIN_LAYOUT_VOTE_FRACTION = 0.9
_MIN_BONE_CONFIDENCE = 0.2
_MAX_RELATIVE_BONE_SCALE = 2.5


def _expand_sides(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in ("LEFT", "RIGHT")]


_BODY_25 = [joint.name for joint in Keypoint]
_BODY_25_FEET = _BODY_25[Keypoint.LEFT_BIG_TOE :]
_COCO_17 = [
    "NOSE",
    *_expand_sides("EYE", "EAR", "SHOULDER", "ELBOW", "WRIST", "HIP", "KNEE", "ANKLE"),
]
_HALPE_FEET = _expand_sides("BIG_TOE", "SMALL_TOE", "HEEL")
KEYPOINT_LAYOUTS = {
    "BODY_25": _BODY_25,
    "BODY_25B": [*_COCO_17, "UPPER_NECK", "HEAD_TOP", *_BODY_25_FEET],
    "COCO_18": [name for name in _BODY_25[: Keypoint.LEFT_BIG_TOE] if name != "MID_HIP"],
    "COCO_17": _COCO_17,
    "COCO_133": [*_COCO_17, *_BODY_25_FEET, *["FACE_OR_HAND"] * 110],
    "HALPE_26": [*_COCO_17, "HEAD_TOP", "UPPER_NECK", "PELVIS", *_HALPE_FEET],
}
"""The joint names of each supported layout, in file order."""

_MIDPOINT_JOINTS = {"NECK": "SHOULDER", "MID_HIP": "HIP"}
"""BODY_25 joints that can be derived as the midpoint of a left and a right joint."""
TYPICAL_BONE_LENGTHS_M = {
    ("NOSE", "{}_EYE"): 0.07,
    ("{}_EYE", "{}_EAR"): 0.11,
    ("{}_EAR", "{}_SHOULDER"): 0.22,
    ("NECK", "{}_SHOULDER"): 0.18,
    ("{}_SHOULDER", "{}_ELBOW"): 0.29,
    ("{}_ELBOW", "{}_WRIST"): 0.25,
    ("{}_SHOULDER", "{}_HIP"): 0.5,
    ("MID_HIP", "{}_HIP"): 0.12,
    ("{}_HIP", "{}_KNEE"): 0.42,
    ("{}_KNEE", "{}_ANKLE"): 0.41,
    ("{}_ANKLE", "{}_HEEL"): 0.1,
}
_BONE_JOINTS = np.array(
    [
        [Keypoint[name.format(side)] for name in bone]
        for bone in TYPICAL_BONE_LENGTHS_M
        for side in ("LEFT", "RIGHT")
    ]
)


def convert_to_keypoints(people: FloatArray, layout: str) -> FloatArray:
    """Convert keypoints to BODY_25.

    Joints that BODY_25 lacks are dropped. A missing neck or mid-hip is derived as a midpoint.

    Args:
        people: Keypoints of shape (people, joints, 3).
        layout: The layout of `people`, a key of `KEYPOINT_LAYOUTS`.

    Returns:
        Keypoints of shape (people, 25, 3).
    """
    keypoints = np.zeros((len(people), len(Keypoint), 3))
    if len(people):
        joints, source_indices = _find_source_joints(layout)
        first, second = people[:, source_indices[:, 0]], people[:, source_indices[:, 1]]
        confidences = np.minimum(first[..., 2], second[..., 2])
        keypoints[:, joints] = (first + second) / 2 * (confidences[..., None] > 0)
        keypoints[:, joints, 2] = confidences
    return keypoints


@cache
def _find_source_joints(layout: str) -> tuple[IntArray, IntArray]:
    """Return the keypoints that a layout gives, and the two of its joints that each is between."""
    names = KEYPOINT_LAYOUTS[layout]
    sources = {name: _expand_sides(part) for name, part in _MIDPOINT_JOINTS.items()}
    sources |= {name: [name, name] for name in names if name in Keypoint.__members__}
    pairs = {Keypoint[name]: pair for name, pair in sources.items() if set(pair) <= set(names)}
    return np.array([*pairs]), np.array([[*map(names.index, pair)] for pair in pairs.values()])


def infer_keypoint_layout(
    frames: Iterable[FloatArray], source: object, declared_layout: str | None = None
) -> str:
    """Infer the joint layout from the joint count and, if necessary, the bone lengths.

    BODY_25 and BODY_25B both have 25 joints. Interpreting either as the other gives implausible
    bones, such as an eye at an ankle.

    Args:
        frames: Results of `read_openpose_json`.
        source: The origin of the frames, for error messages.
        declared_layout: The layout that the user specified, if any.

    Returns:
        A key of `KEYPOINT_LAYOUTS`.

    Raises:
        PolarrigError: The frames contain no people, match no layout, contradict
            `declared_layout`, or are ambiguous without it.
    """
    joint_counts: set[int] = set()
    sampled_people: list[FloatArray] = []
    for people in filter(len, frames):
        joint_counts.add(people.shape[1])
        if people.shape[1] == len(Keypoint) and len(sampled_people) < _MAX_SAMPLED_PERSON_COUNT:
            sampled_people += list(people)
    if not joint_counts:
        raise PolarrigError(f"There is nobody in {source}. Check that the detector found people.")
    candidates = [
        name for name, joints in KEYPOINT_LAYOUTS.items() if {len(joints)} == joint_counts
    ]
    if not candidates:
        raise PolarrigError(
            f"{source} has people with {' and '.join(map(str, sorted(joint_counts)))} joints. "
            f"Detect them all with one of the layouts {', '.join(KEYPOINT_LAYOUTS)}."
        )
    votes = _count_layout_votes(np.array(sampled_people))
    min_votes = _MIN_LAYOUT_VOTE_FRACTION * votes.total()
    candidates = [name for name in candidates if votes[name] > min_votes] or candidates
    if declared_layout is not None and declared_layout not in candidates:
        raise PolarrigError(
            f"The keypoints in {source} are laid out as {' or '.join(candidates)}, not as "
            f"{declared_layout}. Correct --keypoint-layout, or omit it."
        )
    if declared_layout is None and len(candidates) > 1:
        raise PolarrigError(
            f"The keypoints in {source} could be {' or '.join(candidates)}. "
            "Specify the layout with --keypoint-layout."
        )
    return declared_layout or candidates[0]


def _count_layout_votes(people: FloatArray) -> Counter[str]:
    """Count the `people` (people, 25, 3) who are plausible in only one of the 25-joint layouts."""
    fits_body25, fits_body25b = (
        _has_plausible_bones(convert_to_keypoints(people, layout))
        for layout in ("BODY_25", "BODY_25B")
    )
    return Counter(
        BODY_25=int((fits_body25 & ~fits_body25b).sum()),
        BODY_25B=int((fits_body25b & ~fits_body25).sum()),
    )


def _has_plausible_bones(people: FloatArray) -> BoolArray:
    """Return, per person, whether no bone is far too long relative to the others.

    Short bones are not tested, because foreshortening can cause them.
    """
    endpoints = people[:, _BONE_JOINTS]
    is_detected = (endpoints[..., 2] > _MIN_BONE_CONFIDENCE).all(-1)
    lengths_px = np.linalg.norm(endpoints[:, :, 0, :2] - endpoints[:, :, 1, :2], axis=-1)
    lengths_m = np.repeat(list(TYPICAL_BONE_LENGTHS_M.values()), 2)
    px_per_m = np.sort(is_detected * lengths_px / lengths_m)
    bone_counts = is_detected.sum(1)
    median_px_per_m = px_per_m[np.arange(len(people)), -1 - bone_counts // 2]
    return (px_per_m[:, -1] < _MAX_RELATIVE_BONE_SCALE * median_px_per_m) | (bone_counts < 3)
