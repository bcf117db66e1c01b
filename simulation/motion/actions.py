"""Generation of motion clips from the keyframes of the built-in actions."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.interpolate import PchipInterpolator
from scipy.spatial.transform import Rotation

from fitting.model.body import JOINT_COUNT
from polarrig.skeleton import SmplJoint
from polarrig.take import ActionInterval
from polarrig.utils.arrays import FloatArray
from simulation.motion.action_keyframes import (
    ACTION_CYCLES,
    FLOOR_ACTION_CYCLES,
    INTERACTION_CYCLES,
    LIMB_DEFAULTS,
    TRUNK_DEFAULTS,
    ActionCycle,
    ChannelKeyframes,
)
from simulation.motion.clip import Z_UP_FROM_Y_UP, MotionClip

ACTION_NAMES = tuple(ACTION_CYCLES)
ACTION_GROUPS = {1: ACTION_NAMES[:7], 2: ACTION_NAMES[7:13], 3: ACTION_NAMES[13:]}
"""The action names in each of PHSPD's three groups."""
SEATED_GROUP = 2
FLOOR_ACTION_NAMES = tuple(FLOOR_ACTION_CYCLES)

_ALL_CYCLES = ACTION_CYCLES | FLOOR_ACTION_CYCLES | INTERACTION_CYCLES
_CLIP_RATE_HZ = 60
_TRANSITION_SIGMA_S = 0.2
_DURATION_SCALE_RANGE = (0.88, 1.15)


def generate_action_clip(name: str, rng: np.random.Generator) -> MotionClip:
    """Generate one performance of the action `name`, with a random tempo and pose variation."""
    return generate_action_sequence([name], 0, rng)


def generate_action_sequence(
    action_names: Sequence[str], duration_s: float, rng: np.random.Generator
) -> MotionClip:
    """Generate a clip of consecutive built-in actions.

    Args:
        action_names: From `ACTION_NAMES` or `FLOOR_ACTION_NAMES`, performed in order, cyclically.
        duration_s: The minimum duration. The clip holds whole actions, and at least one.
        rng: The source of the tempo and pose variation.
    """
    segments: list[dict[str, FloatArray]] = []
    actions, start_s = [], 0.0
    while not segments or start_s < duration_s:
        name = action_names[len(segments) % len(action_names)]
        segments.append(_sample_channels(_ALL_CYCLES[name], rng))
        end_s = start_s + len(segments[-1]["jump_height"]) / _CLIP_RATE_HZ
        actions.append(ActionInterval(name=name, start_s=start_s, end_s=end_s))
        start_s = end_s
    channels = {
        channel: _concatenate_smoothly([segment[channel] for segment in segments])
        for channel in segments[0]
        if channel != "heading_step"
    }
    heading_steps = np.concatenate([segment["heading_step"] for segment in segments])
    channels["heading"] = np.cumsum(heading_steps)

    poses = _convert_channels_to_poses(channels)
    # Low-frequency noise keeps repetitions from being identical, and joints from being static.
    noise = ndimage.gaussian_filter1d(rng.normal(size=poses.shape), 0.5 * _CLIP_RATE_HZ, axis=0)
    poses[:, SmplJoint.NECK :] += 0.6 * noise[:, SmplJoint.NECK :]
    poses[:, 1 : SmplJoint.NECK] += 0.15 * noise[:, 1 : SmplJoint.NECK]
    clip = MotionClip(
        times_s=np.arange(len(poses)) / _CLIP_RATE_HZ,
        poses=poses,
        root_trajectory=np.outer(channels["jump_height"] / 100, (0, 1, 0)),
        foot_driven=True,
        actions=tuple(actions),
    )
    return clip.apply_rotation(Z_UP_FROM_Y_UP)


def _sample_channels(cycle: ActionCycle, rng: np.random.Generator) -> dict[str, FloatArray]:
    """Sample each channel over one performance, and `heading_step` in degrees per frame."""
    duration_s = cycle.period_s * cycle.repeat_count * rng.uniform(*_DURATION_SCALE_RANGE)
    frame_count = round(duration_s * _CLIP_RATE_HZ)
    phase = np.linspace(0, cycle.repeat_count, frame_count, endpoint=False)

    def interpolate_channel(channel_keyframes: ChannelKeyframes, lag: float = 0) -> FloatArray:
        values = np.tile(channel_keyframes, 3)  # Three cycles make the middle one periodic.
        spline = PchipInterpolator(np.linspace(-1, 2, len(values), endpoint=False), values)
        curve = spline((phase - lag) % 1)
        return ndimage.gaussian_filter1d(curve, 0.025 * _CLIP_RATE_HZ, mode="wrap")

    keyframes = {**LIMB_DEFAULTS, **TRUNK_DEFAULTS, **cycle.keyframes}
    channels = {
        name: interpolate_channel(keyframes[name]) for name in (*LIMB_DEFAULTS, *TRUNK_DEFAULTS)
    }
    for name in LIMB_DEFAULTS:
        right_keyframes = keyframes.get(f"right_{name}", keyframes[name])
        channels[f"right_{name}"] = interpolate_channel(right_keyframes, cycle.alternate / 2)
    easing = np.sin(np.linspace(0, np.pi, frame_count))
    channels["heading_step"] = cycle.full_turn * rng.choice([-360, 360]) * easing / easing.sum()
    return channels


def _concatenate_smoothly(curves: list[FloatArray]) -> FloatArray:
    """Concatenate curves, and spread the discontinuity at each boundary over about a second."""
    concatenated = np.concatenate(curves)
    boundaries = np.cumsum([len(curve) for curve in curves[:-1]], dtype=int)
    steps = np.zeros(len(concatenated))
    steps[boundaries] = concatenated[boundaries] - concatenated[boundaries - 1]
    step_function = np.cumsum(steps)
    sigma = _TRANSITION_SIGMA_S * _CLIP_RATE_HZ
    smoothed_steps = ndimage.gaussian_filter1d(step_function, sigma, mode="nearest")
    return concatenated - step_function + smoothed_steps


def _make_rotation(axes: str, *angles_deg: FloatArray) -> Rotation:
    return Rotation.from_euler(axes, np.stack(angles_deg, axis=1), degrees=True)


def _convert_channels_to_poses(channels: dict[str, FloatArray]) -> FloatArray:
    """Return SMPL rotation vectors in a world with Y up, shape (frames, 24, 3)."""
    lean, twist = channels["lean"], channels["twist"]
    common_hip_flexion = np.minimum(channels["hip_flexion"], channels["right_hip_flexion"])
    pelvis_pitch = 0.45 * lean - 0.12 * np.clip(common_hip_flexion, 0, 90)
    spine = _make_rotation("YXZ", twist / 3, (lean - pelvis_pitch) / 3, channels["tilt"] / 3)
    head = _make_rotation(
        "YX", channels["head_yaw"] / 2 - twist / 3, channels["head_pitch"] / 2 - lean / 4
    )
    poses = np.zeros((len(lean), JOINT_COUNT, 3))
    root_angles_deg = (channels["heading"], pelvis_pitch + channels["body_pitch"])
    poses[:, SmplJoint.PELVIS] = _make_rotation(
        "YXY", *root_angles_deg, channels["body_roll"]
    ).as_rotvec()
    poses[:, [SmplJoint.SPINE1, SmplJoint.SPINE2, SmplJoint.SPINE3]] = spine.as_rotvec()[:, None]
    poses[:, [SmplJoint.NECK, SmplJoint.HEAD]] = head.as_rotvec()[:, None]
    for side, prefix, mirror_signs in (("LEFT", "", (1, 1, 1)), ("RIGHT", "right_", (1, -1, -1))):
        limb_channels = {name: channels[prefix + name] for name in LIMB_DEFAULTS}
        for joint_name, rotation in _compute_limb_rotations(limb_channels, pelvis_pitch).items():
            poses[:, SmplJoint[f"{side}_{joint_name}"]] = rotation.as_rotvec() * mirror_signs
    return poses


def _compute_limb_rotations(
    channels: dict[str, FloatArray], pelvis_pitch: FloatArray
) -> dict[str, Rotation]:
    """Return the local rotations of a left arm and leg, by joint name."""
    arm_flexion, arm_abduction = channels["arm_flexion"], channels["arm_abduction"]
    hip_flexion, hip_abduction = channels["hip_flexion"], channels["hip_abduction"]
    collar = _make_rotation("Z", 0.15 * (np.hypot(arm_flexion, arm_abduction) - 90))
    upper_arm = _make_rotation("XZX", -arm_flexion, arm_abduction - 90, channels["arm_rotation"])
    ankle_flexion = np.clip(hip_flexion - channels["knee"] + channels["heel_lift"], -32, 45)
    return {
        "COLLAR": collar,
        "SHOULDER": collar.inv() * upper_arm,
        "ELBOW": _make_rotation("Y", -channels["elbow"]),
        "WRIST": _make_rotation("Y", channels["wrist"]),
        "HAND": _make_rotation("Z", np.full(len(pelvis_pitch), -18)),
        "HIP": _make_rotation("XZ", -hip_flexion - pelvis_pitch, hip_abduction),
        "KNEE": _make_rotation("X", channels["knee"]),
        "ANKLE": _make_rotation("XZ", ankle_flexion, -hip_abduction),
    }
