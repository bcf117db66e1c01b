"""The direction of gravity, from how a person rests on the floor.

A candidate up vector has a cost, roughly a negative log-likelihood. It is low if the person touches
one plane throughout the take, is balanced on that plane, and has the cameras above it. Only the
cameras' positions enter the cost, so it is the same however they are rotated on their mounts.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation

from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

_RADIUS_M_AND_MASS_PERCENT = {
    "PELVIS": (0.1, 10),
    "HIP": (0.09, 9),
    "SPINE": (0.1, 9),
    "KNEE": (0.055, 8),
    "ANKLE": (0.07, 3),
    "FOOT": (0.02, 0.5),
    "NECK": (0.06, 2),
    "COLLAR": (0.08, 1),
    "HEAD": (0.1, 7),
    "SHOULDER": (0.06, 2),
    "ELBOW": (0.04, 2),
    "WRIST": (0.03, 1),
    "HAND": (0.02, 0.5),
}
"""The body as a sphere at each joint."""
_RADII_M, _MASSES = np.array([_RADIUS_M_AND_MASS_PERCENT[joint.body_part] for joint in SmplJoint]).T
_HIPS, _KNEES, _ANKLES, _FEET = (
    [joint for joint in SmplJoint if joint.body_part == part]
    for part in ("HIP", "KNEE", "ANKLE", "FOOT")
)

_MAX_FRAME_COUNT = 40
_SPHERE_DIRECTION_COUNT = 400
_REFINEMENT_STEPS_DEG = (4, 1.5, 0.5)
_FLOOR_QUANTILE = 0.2
_CONTACT_SCALE_M = 0.05
_LEAN_SCALE_RAD = np.radians(7)
_FOOT_PITCH_SINE, _FOOT_PITCH_SCALE = 0.37, 0.25
"""The sine of the slope from the ankle to the toes, in a foot that is flat on the floor."""
_SEATED_COST, _ONE_FOOT_COST, _SQUAT_COST, _RESTING_COST = 0.2, 0.5, 1.0, 0.6
"""How much less likely these postures are than standing with straight legs."""
_RESTING_STEP_SCALE_M = 0.1
_RESTING_HEIGHT_SCALE_M = 0.25
_SUPPORT_SLOPE = 2.0
"""A joint that is 1 cm above the floor extends the base of support by this many cm less."""
_CAMERA_HEIGHT_M, _CAMERA_HEIGHT_SCALE_M = 1.5, 1.0
_BELOW_FLOOR_SCALE_M = 0.2
_ELEVATION_SCALE_RAD = np.radians(20)
"""Cameras are usually beside a person. An elevation of up to this angle has no cost."""

_Z_UP_MARGIN, _AXIS_UP_MARGIN = 0.5, 0.25
"""A world axis is taken as up if its cost exceeds the lowest by less than this."""
_Z_UP_TIE_MARGIN = 1.25
"""The margin for Z against a very different direction, as between lying and standing still."""
_MAX_TIE_COSINE = np.cos(np.radians(45))
_MIN_Z_UP_COSINE = np.cos(np.radians(10))
"""A person's posture cannot prove a smaller tilt of a Z-up world."""
_DEPTH_PLANE_MARGIN = 1.0
_CALIBRATED_FLOOR_MARGIN = 3.0
_PLANE_GAP_SCALE_M = 0.3
_MIN_AXIS_COSINE = np.cos(np.radians(1))
_AXES = np.array([[0.0, 0, 1], [0, 0, -1], [0, 1, 0], [0, -1, 0], [1, 0, 0], [-1, 0, 0]])


def estimate_up(
    joints: FloatArray, cameras: Sequence[Camera], floor: FloatArray | None = None
) -> FloatArray:
    """Estimate the unit up vector of the world, shape (3,).

    A world axis that fits the evidence is returned exactly, so a level world is never tilted.

    Args:
        joints: One person's SMPL joints in metres, shape (frames, 24, 3). NaN frames are ignored.
        cameras: The rig's cameras.
        floor: A measured floor, as in `Rig.floor`. Its normal is used unless the person clearly
            contradicts it, as when it is the ceiling.
    """
    joints = _sample_frames(joints)
    if not len(joints):
        return _AXES[0] if floor is None else floor[:3]
    up, min_cost = _minimize_cost(joints, cameras)
    if floor is not None:
        normal = floor[:3]
        if _compute_costs(normal[None], joints, cameras)[0] < min_cost + _CALIBRATED_FLOOR_MARGIN:
            axis = _AXES[(_AXES @ normal).argmax()]
            return axis if axis @ normal > _MIN_AXIS_COSINE else normal
    if any(
        np.allclose(camera.camera_from_world[:3, :3], np.eye(3), atol=1e-3) for camera in cameras
    ):
        return up  # The world's axes are a camera's, so they are unrelated to gravity.
    if up[2] > _MIN_Z_UP_COSINE:
        return _AXES[0]
    z_margin = _Z_UP_TIE_MARGIN if up[2] < _MAX_TIE_COSINE else _Z_UP_MARGIN
    costs = _compute_costs(_AXES, joints, cameras) - [z_margin, *[_AXIS_UP_MARGIN] * 5]
    return _AXES[costs.argmin()] if costs.min() < min_cost else up


def select_floor_plane(
    planes: FloatArray, joints: FloatArray, cameras: Sequence[Camera]
) -> FloatArray | None:
    """Return the plane that the person rests on, or None if all are walls or the ceiling.

    Args:
        planes: Candidates in the format of `Rig.floor`, shape (planes, 4).
        joints: As for `estimate_up`.
        cameras: The rig's cameras.
    """
    joints = _sample_frames(joints)
    if not len(joints) or not len(planes):
        return None
    costs = _compute_costs(planes[:, :3], joints, cameras)
    is_level = costs < _minimize_cost(joints, cameras)[1] + _DEPTH_PLANE_MARGIN
    # Contact only ranks the planes, because the person may be on a bed or a treadmill.
    gaps_m = _compute_floor_levels_m(_compute_heights_m(planes[:, :3], joints)) + planes[:, 3]
    costs += np.minimum(np.abs(gaps_m) / _PLANE_GAP_SCALE_M, 1)
    return planes[is_level][costs[is_level].argmin()] if is_level.any() else None


def compute_camera_height_costs(heights_m: FloatArray) -> FloatArray:
    """Return the cost (...) of cameras at `heights_m` (..., cameras) above a candidate floor."""
    costs = _compute_robust_costs((heights_m - _CAMERA_HEIGHT_M) / _CAMERA_HEIGHT_SCALE_M)
    below_floor_costs = _compute_robust_costs(heights_m.clip(max=0) / _BELOW_FLOOR_SCALE_M)
    return costs.mean(axis=-1) + below_floor_costs.max(axis=-1)


def _sample_frames(joints: FloatArray) -> FloatArray:
    joints = joints[np.isfinite(joints).all(axis=(1, 2))]
    return joints[np.linspace(0, len(joints) - 1, min(len(joints), _MAX_FRAME_COUNT), dtype=int)]


@cache
def _build_sphere_directions() -> FloatArray:
    """Return a Fibonacci lattice of unit vectors, about 10 degrees apart."""
    indices = np.arange(_SPHERE_DIRECTION_COUNT)
    z, azimuths = 1 - (2 * indices + 1) / len(indices), indices * np.pi * (3 - np.sqrt(5))
    return np.c_[np.sqrt(1 - z**2) * np.cos(azimuths), np.sqrt(1 - z**2) * np.sin(azimuths), z]


def _minimize_cost(joints: FloatArray, cameras: Sequence[Camera]) -> tuple[FloatArray, float]:
    """Return the up vector of the lowest cost, and that cost, by a coarse-to-fine grid search."""
    ups = _build_sphere_directions()
    costs = _compute_costs(ups, joints, cameras)
    for step_deg in _REFINEMENT_STEPS_DEG:
        offsets = np.radians(step_deg) * np.mgrid[-2:3, -2:3, 0:1].reshape(3, -1).T
        world_from_local = Rotation.align_vectors(ups[costs.argmin()], _AXES[0])[0]
        ups = world_from_local.apply(normalize_vectors(offsets + _AXES[0]))
        costs = _compute_costs(ups, joints, cameras)
    return ups[costs.argmin()], float(costs.min())


def _compute_costs(ups: FloatArray, joints: FloatArray, cameras: Sequence[Camera]) -> FloatArray:
    """Return the cost of each of the unit vectors `ups`, shape (candidates, 3)."""
    heights_m = _compute_heights_m(ups, joints)
    floor_levels_m = _compute_floor_levels_m(heights_m)[:, None]
    lowest_m = heights_m.min(axis=2)
    contact_costs = _compute_robust_costs((lowest_m - floor_levels_m) / _CONTACT_SCALE_M)
    posture_costs = np.minimum(
        _compute_upright_costs(ups, joints),
        _compute_resting_costs(ups, joints, heights_m - lowest_m[..., None]),
    )
    positions = np.array([camera.position for camera in cameras])
    directions = normalize_vectors(positions - joints.mean(axis=(0, 1)))
    elevations_rad = np.arcsin((ups @ directions.T).clip(0, 1))
    elevation_costs = _compute_robust_costs((elevations_rad / _ELEVATION_SCALE_RAD - 1).clip(0))
    return (
        (contact_costs + posture_costs).mean(axis=1)
        + compute_camera_height_costs(ups @ positions.T - floor_levels_m)
        + elevation_costs.mean(axis=1)
    )


def _compute_heights_m(ups: FloatArray, joints: FloatArray) -> FloatArray:
    """Return the level of the bottom of each joint's sphere, shape (candidates, frames, 24)."""
    return np.tensordot(ups, joints, (1, 2)) - _RADII_M


def _compute_floor_levels_m(heights_m: FloatArray) -> FloatArray:
    return np.quantile(heights_m.min(axis=2), _FLOOR_QUANTILE, axis=1)


def _compute_upright_costs(ups: FloatArray, joints: FloatArray) -> FloatArray:
    """Return the costs (candidates, frames) of standing on either or both feet, or of sitting."""
    ankles, knees = joints[:, _ANKLES], joints[:, _KNEES]
    soles = (ankles + joints[:, _FEET]) / 2
    supports = np.concatenate([soles, soles.mean(axis=1, keepdims=True)], axis=1)
    standing_ups = normalize_vectors(_compute_mass_centers(joints)[:, None] - supports)
    # On a chair the center of mass is behind the feet, and the trunk and the shins are vertical.
    trunks = joints[:, SmplJoint.NECK] - joints[:, _HIPS].mean(axis=1)
    seated_ups = normalize_vectors(trunks + (knees - ankles).mean(axis=1))

    def compute_lean_costs(body_ups: FloatArray) -> FloatArray:
        angles_rad = np.arccos(np.tensordot(ups, body_ups, (1, -1)).clip(-1, 1))
        return _compute_robust_costs(angles_rad / _LEAN_SCALE_RAD)

    # The feet support the body from below, so a single foot counts only if it is the lower one.
    sole_heights_m = np.tensordot(ups, supports, (1, 2))
    lifts_m = sole_heights_m - sole_heights_m.min(axis=2, keepdims=True)
    standing_costs = compute_lean_costs(standing_ups) + lifts_m / _RESTING_HEIGHT_SCALE_M
    standing_costs[..., :2] += _ONE_FOOT_COST
    shins, thighs = normalize_vectors(knees - ankles), normalize_vectors(joints[:, _HIPS] - knees)
    standing_costs += _SQUAT_COST * (1 - (shins * thighs).sum(axis=2).max(axis=1).clip(0))[:, None]
    lean_costs = np.minimum(
        standing_costs.min(axis=2), compute_lean_costs(seated_ups) + _SEATED_COST
    )
    pitch_sines = np.tensordot(ups, normalize_vectors(ankles - joints[:, _FEET]), (1, 2))
    foot_costs = _compute_robust_costs((pitch_sines - _FOOT_PITCH_SINE) / _FOOT_PITCH_SCALE)
    return lean_costs + foot_costs.min(axis=2)


def _compute_resting_costs(
    ups: FloatArray, joints: FloatArray, clearances_m: FloatArray
) -> FloatArray:
    """Return the costs (candidates, frames) of lying, kneeling or sitting on the floor.

    The center of mass is then low, nearly still, and inside the base of support. `clearances_m` are
    the joints' heights above the lowest one, shape (candidates, frames, 24).
    """
    centers = _compute_mass_centers(joints)
    steps_m = np.linalg.norm(np.diff(centers, axis=0, prepend=centers[:1]), axis=1)
    offsets = joints - centers[:, None]
    first = normalize_vectors(np.cross(ups, np.eye(3)[np.abs(ups).argmin(axis=1)]))
    second = np.cross(ups, first)
    overhangs_m = np.zeros(clearances_m.shape[:2])
    penalties_m = _SUPPORT_SLOPE * clearances_m - _RADII_M
    for angle in np.arange(4) * np.pi / 4:
        projections_m = np.tensordot(
            np.cos(angle) * first + np.sin(angle) * second, offsets, (1, 2)
        )
        for sign in (1, -1):
            overhangs_m = np.maximum(overhangs_m, (penalties_m + sign * projections_m).min(axis=2))
    height_costs = clearances_m @ _MASSES / _MASSES.sum() / _RESTING_HEIGHT_SCALE_M
    balance_costs = _compute_robust_costs(overhangs_m / _CONTACT_SCALE_M)
    motion_costs = _compute_robust_costs(steps_m / _RESTING_STEP_SCALE_M)
    return _RESTING_COST + height_costs + balance_costs + motion_costs


def _compute_mass_centers(joints: FloatArray) -> FloatArray:
    return np.average(joints, axis=1, weights=_MASSES)


def _compute_robust_costs(residuals: FloatArray) -> FloatArray:
    """Return the Cauchy loss of residuals that are in units of their scale."""
    return np.log1p(residuals**2)
