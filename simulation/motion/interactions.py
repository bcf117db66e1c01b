"""The motions of two people who shake hands, hug, or walk past each other."""

import numpy as np
from scipy.spatial.transform import Rotation

from fitting.model.body import ShapedBody
from fitting.model.motion import Motion
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray
from simulation.motion.actions import generate_action_sequence
from simulation.motion.placement import place_clip_on_stage

_ACTION_NAMES = {
    "handshake": ("shaking hands", "shaking hands"),
    "hug": ("hugging the shoulders", "hugging the waist"),
    "passing": ("walking straight", "walking straight"),
}
_SEPARATION_M, _APPROACH_S = 1.0, (0.2, 1.0)
"""The distance between the pelvises at first, and the times between which it shrinks."""
_CONTACT_OFFSETS_M = {"handshake": (0.9, 0.18), "hug": (0.3, 0.12)}
"""From one pelvis to the other: forward, and to the right."""
_WALK_AMPLITUDE_M, _WALK_PERIOD_S, _WALK_CLEARANCE_M = 1.3, 6.0, 0.6


def generate_interaction(
    name: str, bodies: tuple[ShapedBody, ShapedBody], duration_s: float, rng: np.random.Generator
) -> list[Motion]:
    """Return the world motions of two people around the origin, along a random horizontal axis.

    Args:
        name: A value of `Conditions.interaction` other than "none".
        bodies: The two people's bodies.
        duration_s: The minimum duration.
        rng: The source of the axis and of the variation of the poses.
    """
    motions, heading_rad = [], rng.uniform(0, 2 * np.pi)
    for index, (action_name, body) in enumerate(zip(_ACTION_NAMES[name], bodies, strict=True)):
        clip = generate_action_sequence([action_name], duration_s + 0.1, rng)
        motion = place_clip_on_stage(clip, body, duration_s, rng)
        root = Rotation.from_rotvec(motion.poses[:, SmplJoint.PELVIS])
        forward = root.apply([0, 0, 1]).mean(axis=0)
        path, headings_rad = _compute_path(name, motion.times_s)
        world_from_path = Rotation.from_rotvec([0, 0, heading_rad + np.pi * index])
        yaws_rad = headings_rad - np.arctan2(forward[1], forward[0])
        root = world_from_path * Rotation.from_euler("z", yaws_rad[:, None]) * root
        poses, translations = motion.poses.copy(), motion.translations.copy()
        poses[:, SmplJoint.PELVIS] = root.as_rotvec()
        translations[:, :2] = (world_from_path.apply(path) - body.joints[SmplJoint.PELVIS])[:, :2]
        motions.append(Motion(motion.times_s, poses, translations))
    return motions


def _compute_path(name: str, times_s: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the pelvis (times, 3) and heading (times,) of a person who first faces along X."""
    zeros = np.zeros(len(times_s))
    if name == "passing":
        phases = 2 * np.pi * times_s / _WALK_PERIOD_S
        x = -_WALK_AMPLITUDE_M * np.cos(phases)
        headings_rad = np.pi / 2 * (1 - np.tanh(5 * np.sin(phases + 0.4)))
        return np.column_stack([x, zeros - _WALK_CLEARANCE_M / 2, zeros]), headings_rad
    forward_m, right_m = _CONTACT_OFFSETS_M[name]
    progress = np.sin(np.interp(times_s, _APPROACH_S, (0, np.pi / 2))) ** 2
    distances_m = _SEPARATION_M + progress * (forward_m - _SEPARATION_M)
    return np.column_stack([-distances_m / 2, zeros + right_m / 2, zeros]), zeros
