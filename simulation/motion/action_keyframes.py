"""Keyframes of PHSPD's actions (Zou et al. 2020, supplement, table 1), and of a full turn.

An action is a cycle of channels. Each channel is an anatomical angle in degrees, given as one
constant or as evenly spaced keyframes. A limb channel applies to both sides, unless the cycle also
has that channel with the prefix `right_`.

- Arm: `arm_flexion` (forward), `arm_abduction` (sideways), `arm_rotation` (inward, about the arm's
  own axis), `elbow` and `wrist`.
- Leg: `hip_flexion` (forward), `hip_abduction` (sideways), `knee`, and `heel_lift` (from a level
  foot).
- Trunk and head: `lean` (forward), `tilt` (sideways), `twist`, `head_pitch` (down) and `head_yaw`.
- Whole body: `body_pitch` (face down), and `body_roll` about its long axis.
- `jump_height` is not an angle: it is in percent of the leg length.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

type ChannelKeyframes = float | tuple[float, ...]
type Keyframes = Mapping[str, ChannelKeyframes]


@dataclass(frozen=True)
class ActionCycle:
    """One periodic action.

    Attributes:
        period_s: The nominal duration of one cycle.
        keyframes: The channels that differ from `LIMB_DEFAULTS` and `TRUNK_DEFAULTS`.
        repeat_count: The number of cycles in one performance.
        alternate: Whether the right limbs lag the left by half a cycle.
        full_turn: Whether the heading changes by 360 degrees during one performance.
    """

    period_s: float
    keyframes: Keyframes
    repeat_count: int = 1
    alternate: bool = False
    full_turn: bool = False


# fmt: off
LIMB_DEFAULTS: Keyframes = {
    "arm_flexion": 2, "arm_abduction": 13, "arm_rotation": 10, "elbow": 14, "wrist": 0,
    "hip_flexion": 2, "hip_abduction": 2, "knee": 4, "heel_lift": 0}
TRUNK_DEFAULTS: Keyframes = {
    "lean": 0, "tilt": 0, "twist": 0, "head_pitch": 0, "head_yaw": 0, "jump_height": 0,
    "body_pitch": 0, "body_roll": 0}
_SEATED: Keyframes = {
    "hip_flexion": 84, "knee": 86, "hip_abduction": 7, "lean": 4, "arm_flexion": 16, "elbow": 58}

ACTION_CYCLES = {
    "warming-up": ActionCycle(3.2, {
        "arm_abduction": (20, 150, 95, 150), "arm_rotation": (0, -60, -20, -60),
        "elbow": (10, 30, 10, 30), "tilt": (0, 20, 0, -20), "hip_abduction": 9,
        "knee": (30, 4, 12, 4), "hip_flexion": (18, 2, 6, 2)}),
    "walking": ActionCycle(1.15, {
        "hip_flexion": (21, 16, 5, -6, -12, -4, 15, 24), "knee": (4, 14, 8, 5, 12, 44, 58, 24),
        "heel_lift": (-12, 0, 0, 3, 14, 38, 26, 0), "arm_flexion": (-14, 1, 16, 1),
        "elbow": (14, 20, 32, 20), "twist": (5, -5), "hip_abduction": -1, "lean": 3}, 5,
        alternate=True, full_turn=True),
    "running": ActionCycle(0.74, {
        "hip_flexion": (14, 12, 2, 10, 42, 38), "knee": (20, 30, 20, 62, 92, 48),
        "heel_lift": (8, 0, 22, 45, 40, 18), "arm_flexion": (-25, 22), "elbow": (80, 100),
        "arm_rotation": 22, "jump_height": (1, 0, 4, 1, 0, 4), "twist": (7, -7), "lean": 7}, 4,
        alternate=True),
    "jumping": ActionCycle(1.4, {
        "hip_flexion": (4, 25, 55, 8, 12, 8, 45, 20), "knee": (6, 38, 80, 10, 22, 12, 68, 30),
        "heel_lift": (0, 0, 0, 28, 32, 20, 0, 0), "lean": (0, 14, 34, 6, 0, 4, 22, 10),
        "arm_flexion": (5, -15, -35, 55, 85, 55, 25, 12), "elbow": 35, "arm_abduction": 20,
        "jump_height": (0, 0, 0, 2, 20, 2, 0, 0)}, 2),
    "drinking": ActionCycle(3.0, {
        "right_arm_flexion": (10, 45, 62, 40), "right_elbow": (70, 125, 130, 120),
        "right_arm_rotation": 32, "right_arm_abduction": (13, 18, 28, 18),
        "head_pitch": (6, 0, -18, 0)}),
    "lifting dumbbells": ActionCycle(1.8, {
        "elbow": (12, 128), "arm_flexion": (2, 18), "arm_rotation": -5, "hip_abduction": 5,
        "tilt": (3, -3)}, 2, alternate=True),
    "turning round": ActionCycle(0.9, {
        "hip_flexion": (3, 3, 3, 18), "knee": (6, 6, 8, 40), "heel_lift": (0, 0, 2, 14),
        "arm_abduction": 24, "head_yaw": 15}, 4, alternate=True, full_turn=True),
    "sitting": ActionCycle(4.0, {
        "hip_flexion": (84, 80, 6, 2, 60, 84), "knee": (86, 90, 10, 4, 70, 86), "hip_abduction": 7,
        "lean": (4, 38, 6, 0, 34, 6), "arm_flexion": (16, 35, 5, 2, 30, 16),
        "elbow": (58, 45, 18, 14, 35, 58)}),
    "eating": ActionCycle(1.7, {
        **_SEATED, "right_arm_flexion": (25, 42), "right_elbow": (75, 132), "arm_rotation": 35,
        "elbow": 85, "lean": (10, 16), "head_pitch": (18, 4)}, 2),
    "driving": ActionCycle(3.0, {
        **_SEATED, "arm_flexion": (42, 72), "elbow": (48, 32), "arm_rotation": (18, 35), "lean": -4,
        "head_yaw": (20, -20), "tilt": (3, -3)}, alternate=True),
    "reading": ActionCycle(3.0, {
        **_SEATED, "arm_flexion": 22, "elbow": 92, "arm_rotation": 18,
        "right_arm_rotation": (18, 18, 50, 18), "head_pitch": 24, "head_yaw": (8, -8, 8, -8),
        "lean": 10}),
    "phoning": ActionCycle(3.0, {
        **_SEATED, "right_arm_flexion": 48, "right_elbow": 138, "right_arm_abduction": 24,
        "right_arm_rotation": 14, "elbow": (58, 85, 62), "head_yaw": (-15, 18), "tilt": (0, 5)}),
    "waiting": ActionCycle(3.2, {
        **_SEATED, "arm_rotation": 42, "lean": (0, 22), "head_yaw": (35, 0, -35, 0),
        "arm_flexion": (14, 30)}),
    "presenting": ActionCycle(3.0, {
        "right_arm_abduction": (25, 80, 70, 25), "right_arm_flexion": (25, 15, 40, 30),
        "right_arm_rotation": -25, "right_elbow": (80, 15, 25, 70), "elbow": (70, 85, 50, 90),
        "arm_rotation": (30, 0, 20, -15), "twist": (0, -22, -12, 8), "head_yaw": (0, -35, 0, 15)}),
    "boxing": ActionCycle(1.1, {
        "arm_flexion": (32, 84, 36, 30, 30, 30), "elbow": (122, 14, 115, 125, 125, 125),
        "arm_rotation": (18, 55, 20, 18, 18, 18), "arm_abduction": (14, 2, 14, 14, 14, 14),
        "twist": (0, -24, -4, 0, 24, 4), "hip_flexion": 26, "right_hip_flexion": 2,
        "knee": (22, 30, 22, 30), "hip_abduction": 7, "lean": 10, "head_pitch": 6}, 3,
        alternate=True),
    "posing": ActionCycle(3.6, {
        "arm_abduction": (42, 42, 88, 88), "arm_rotation": (80, 80, -80, -80),
        "elbow": (90, 90, 105, 105), "arm_flexion": (-18, -18, 0, 0), "tilt": (8, 8, -4, -4),
        "twist": (15, 15, -15, -15), "hip_abduction": 7, "head_yaw": (-25, -25, 25, 25)}),
    "throwing": ActionCycle(1.9, {
        "right_arm_abduction": (20, 75, 95, 60, 15, 14),
        "right_arm_flexion": (15, 0, 5, 95, 45, 15),
        "right_arm_rotation": (20, -60, -95, 0, 45, 20), "right_elbow": (80, 95, 100, 25, 20, 50),
        "arm_flexion": (15, 55, 65, 0, -15, 5), "elbow": 55, "twist": (0, -28, -36, 16, 30, 8),
        "lean": (2, -4, -8, 14, 26, 10), "hip_flexion": 22, "right_hip_flexion": -8, "knee": 16,
        "hip_abduction": 6}, 2),
    "greeting": ActionCycle(0.7, {
        "right_arm_abduction": (68, 78), "right_arm_rotation": -80, "right_elbow": (65, 110),
        "right_wrist": (10, -10), "tilt": -3}, 4),
    "hugging": ActionCycle(3.0, {
        "arm_flexion": (25, 60, 76, 74), "arm_abduction": (30, 62, 18, 16),
        "arm_rotation": (5, 20, 68, 70), "elbow": (25, 25, 68, 72), "lean": (0, 2, 10, 10),
        "head_yaw": (0, 0, 22, 22)}),
    "shaking hands": ActionCycle(0.5, {
        "right_arm_flexion": (34, 40), "right_elbow": (42, 58), "right_arm_abduction": 6,
        "right_arm_rotation": 18, "lean": 9, "hip_flexion": -2, "right_hip_flexion": 14, "knee": 8},
        5),
}
FLOOR_ACTION_CYCLES = {
    "lying": ActionCycle(3.0, {
        "body_pitch": -90, "body_roll": 8, "hip_flexion": (4, 50), "knee": (6, 95),
        "arm_flexion": (4, 70), "arm_abduction": (20, 40), "elbow": (14, 60), "head_pitch": (4, 20),
        "head_yaw": (20, -20)}, alternate=True),
    "kneeling": ActionCycle(3.0, {
        "hip_flexion": (8, 45), "knee": (100, 135), "heel_lift": 140, "hip_abduction": 6,
        "lean": (4, 30), "arm_flexion": (10, 65), "elbow": (50, 20), "twist": (15, -15)}),
    "lying face down": ActionCycle(3.0, {
        "body_pitch": 90, "body_roll": 8, "hip_flexion": 0, "knee": (6, 70), "heel_lift": 110,
        "arm_flexion": 0, "arm_abduction": (40, 85), "elbow": 10, "lean": (-2, -12),
        "head_pitch": -25, "head_yaw": (40, 10)}, alternate=True),
}
"""The field conditions add these to PHSPD's actions."""
INTERACTION_CYCLES = {
    "hugging the shoulders": ActionCycle(3.0, {
        "arm_flexion": (92, 100), "arm_abduction": (22, 16), "arm_rotation": 80,
        "elbow": (55, 70), "lean": (3, 7), "twist": (6, -6), "head_yaw": 20}),
    "hugging the waist": ActionCycle(2.6, {
        "arm_flexion": (44, 52), "arm_abduction": (24, 18), "arm_rotation": 62,
        "elbow": (58, 72), "lean": (2, 5), "twist": (-5, 5), "head_yaw": 20}),
    "walking straight": replace(ACTION_CYCLES["walking"], full_turn=False),
}
"""The parts of two people in `simulation.motion.interactions`."""
# fmt: on
