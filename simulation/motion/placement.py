"""Placement of a motion clip on the studio's stage, at the size of one body."""

from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicSpline
from scipy.spatial.transform import Rotation
from scipy.special import softmax

from fitting.model.body import JOINT_COUNT, ShapedBody
from fitting.model.motion import Motion
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray
from simulation.motion.clip import MotionClip, measure_leg_length
from simulation.scene.appearance import SOLE_THICKNESS_M

MOTION_RATE_HZ = 120
STAGE_RADIUS_M = 0.45
"""Within this distance of the origin, PHSPD's cameras see a person from the feet to about 2 m."""

_MAX_FLIGHT_TIME_S = 1.0
_MIN_JUMP_HEIGHT_M = 0.1
_FOOT_CONTACT_SCALE_M = 0.012
"""A foot that is this much higher than the other has 1/e of its contact weight."""
_MEAN_HEADING_RAD = np.radians(-110)
"""The direction between the Kinects, slightly to the side of the polarization camera."""
_POSES_PER_BATCH = 500


def place_clip_on_stage(
    clip: MotionClip, body: ShapedBody, duration_s: float, rng: np.random.Generator
) -> Motion:
    """Scale a segment of a clip to a body, and place it on the floor near the origin.

    The body faces the cameras on average. A clip that is too short plays forward and backward.

    Args:
        clip: The motion. It is used from its start if it has named actions, and otherwise from a
            random time.
        body: The body that performs it.
        duration_s: The minimum duration of the result.
        rng: The source of the start time and the heading.

    Returns:
        The motion in world coordinates, sampled at `MOTION_RATE_HZ` from time 0.
    """
    times_s = np.arange(int(duration_s * MOTION_RATE_HZ) + 2) / MOTION_RATE_HZ
    max_start_s = 0 if clip.actions else max(clip.times_s[-1] - times_s[-1], 0)
    clip_times_s = _reflect_times(times_s + rng.uniform(0, max_start_s), clip.times_s[-1])
    clip = _resample_clip(clip, clip_times_s)
    forward = Rotation.from_rotvec(clip.poses[:, 0]).apply([0, 0, 1]).mean(0)
    yaw_rad = _MEAN_HEADING_RAD + rng.uniform(-0.5, 0.5) - np.arctan2(forward[1], forward[0])
    clip = clip.apply_rotation(Rotation.from_euler("z", yaw_rad))

    translations = clip.root_trajectory * measure_leg_length(body.joints)
    floor_z, feet = _compute_lowest_z_and_feet(body, clip.poses)
    if clip.foot_driven:  # The body moves so that the lower foot does not slide.
        contact_weights = softmax(-feet[1:, :, 2:] / _FOOT_CONTACT_SCALE_M, axis=1)
        contact_steps = (contact_weights * np.diff(feet, axis=0)).sum(1)
        translations[1:, :2] = -np.cumsum(contact_steps, axis=0)[:, :2]
    else:  # The floor is the lower envelope of the body, at whatever height the file has it.
        floor_z += translations[:, 2]
        envelope_z = ndimage.grey_opening(floor_z, int(_MAX_FLIGHT_TIME_S * MOTION_RATE_HZ))
        clearance_m = floor_z - envelope_z
        # A small clearance is not a jump. It results from the actor's different proportions.
        floor_z -= clearance_m * np.minimum(clearance_m / _MIN_JUMP_HEIGHT_M, 1) ** 2
    translations[:, 2] += SOLE_THICKNESS_M - _smooth_over_time(floor_z, 0.03)
    horizontal = _smooth_over_time(translations[:, :2], 0.03 if clip.foot_driven else 0.001)
    translations[:, :2] = _confine_to_stage(horizontal)
    return Motion(times_s, clip.poses, translations)


def _smooth_over_time(values: FloatArray, sigma_s: float) -> FloatArray:
    return ndimage.gaussian_filter1d(values, sigma_s * MOTION_RATE_HZ, axis=0, mode="nearest")


def _reflect_times(times_s: FloatArray, clip_duration_s: float) -> FloatArray:
    """Map times into the clip, so that playback decelerates and reverses at both of its ends."""
    if times_s[-1] <= clip_duration_s:
        return times_s
    triangle_wave = clip_duration_s - np.abs(times_s % (2 * clip_duration_s) - clip_duration_s)
    return _smooth_over_time(triangle_wave, 0.12)


def _resample_clip(clip: MotionClip, times_s: FloatArray) -> MotionClip:
    """Resample with cubic splines, so that velocities are continuous even at a low frame rate."""
    first, last = np.searchsorted(clip.times_s, (times_s.min(), times_s.max()))
    frames = slice(max(first - 2, 0), last + 2)
    poses = np.empty((len(times_s), JOINT_COUNT, 3))
    for joint in range(JOINT_COUNT):  # For all joints at once, ten minutes would need 700 MB.
        matrices = Rotation.from_rotvec(clip.poses[frames, joint]).as_matrix()
        matrices = CubicSpline(clip.times_s[frames], matrices)(times_s)
        poses[:, joint] = Rotation.from_matrix(matrices).as_rotvec()
    root_trajectory = CubicSpline(clip.times_s[frames], clip.root_trajectory[frames])(times_s)
    return replace(clip, times_s=times_s, poses=poses, root_trajectory=root_trajectory)


def _compute_lowest_z_and_feet(
    body: ShapedBody, poses: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Pose a subset of the vertices with zero translation.

    Returns:
        The z of the lowest vertex, shape (frames,), and the foot centers, shape (frames, 2, 3).
    """
    is_sole = body.vertices[:, 1] < body.vertices[:, 1].min() + 0.015
    subset = np.union1d(np.flatnonzero(is_sole)[::3], np.arange(0, len(is_sole), 25))
    model = replace(body.model, skin_weights=body.model.skin_weights[subset], pose_dirs=None)
    sparse_body = ShapedBody(model, body.vertices[subset], body.joints)
    lowest_z, feet = [], []
    for batch in np.array_split(poses, len(poses) // _POSES_PER_BATCH + 1):
        posed_body = sparse_body.with_pose(batch, np.zeros(3))
        ankles = posed_body.joints[:, [SmplJoint.LEFT_ANKLE, SmplJoint.RIGHT_ANKLE]]
        toes = posed_body.joints[:, [SmplJoint.LEFT_FOOT, SmplJoint.RIGHT_FOOT]]
        lowest_z.append(posed_body.vertices[..., 2].min(1))
        feet.append((ankles + toes) / 2)
    return np.concatenate(lowest_z), np.concatenate(feet)


def _confine_to_stage(trajectory: FloatArray) -> FloatArray:
    """Scale down the low-frequency travel until it fits the stage, and keep the faster sway."""
    travel = _smooth_over_time(trajectory, 0.4)
    sway = trajectory - travel
    travel = travel - (travel.min(0) + travel.max(0)) / 2
    for travel_scale in np.linspace(1, 0, 51):
        trajectory = sway + travel_scale * travel
        radius_m = np.linalg.norm(trajectory, axis=1).max()
        if radius_m <= STAGE_RADIUS_M:
            break
    return trajectory * min(1, STAGE_RADIUS_M / (radius_m + 1e-9))
