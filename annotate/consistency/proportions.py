"""The triangulated bone lengths, which reveal a wrong joint order and an implausible correction."""

import numpy as np

from annotate.consistency.tracks import KeypointTracks, stack_rays
from annotate.reconstruction.triangulation import LIMB_JOINTS
from calibration.solver.rays import intersect_rays
from polarrig.io.keypoint_layouts import TYPICAL_BONE_LENGTHS_M
from polarrig.skeleton import Keypoint

_LENGTH_RATIO_RANGE = (0.55, 1.5)
"""Of a bone's length to its typical length, after removing the person's overall size."""
_MIN_FRAME_FRACTION = 0.5
_MIN_BONE_COUNT = 4
_MIN_SIZE = 1e-3


def measure_body_size(tracks: KeypointTracks) -> float:
    """Return the person's size in synchronized tracks relative to an adult's, or 1 if unknown."""
    ratios = _measure_length_ratios(tracks)
    return max(float(np.median(list(ratios.values()))), _MIN_SIZE) if ratios else 1.0


def describe_implausible_bone(tracks: KeypointTracks) -> str | None:
    """Return a clause about a bone of implausible length in synchronized tracks, or None."""
    size, (min_ratio, max_ratio) = measure_body_size(tracks), _LENGTH_RATIO_RANGE
    for name, ratio in _measure_length_ratios(tracks).items():
        if not min_ratio < ratio / size < max_ratio:
            return (
                f"the distance from {name.lower().replace('_', ' ')} is {ratio / size:.1f} times "
                f"the usual; expected {min_ratio} to {max_ratio}"
            )
    return None


def _measure_length_ratios(tracks: KeypointTracks) -> dict[str, float]:
    """Return each limb bone's median length over its typical length, or none if too few show."""
    joints = intersect_rays(*stack_rays(tracks), np.ones(1))
    positions = {Keypoint(joint).name: joints[:, row] for row, joint in enumerate(LIMB_JOINTS)}
    ratios = {}
    for bone, typical_length_m in TYPICAL_BONE_LENGTHS_M.items():
        for side in ("LEFT", "RIGHT"):
            start, end = (name.format(side) for name in bone)
            if start in positions and end in positions:
                lengths_m = np.linalg.norm(positions[start] - positions[end], axis=1)
                lengths_m = np.sort(lengths_m[np.isfinite(lengths_m)])
                if len(lengths_m) >= _MIN_FRAME_FRACTION * len(joints):
                    ratios[f"{start} to {end}"] = lengths_m[len(lengths_m) // 2] / typical_length_m
    return ratios if len(ratios) >= _MIN_BONE_COUNT else {}
