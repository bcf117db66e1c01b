"""Gate a Kinect's joints by the detector's keypoints, and fuse the rest (Zou et al. 2020)."""

from dataclasses import dataclass

import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import transform_points
from polarrig.skeleton import Keypoint, KinectJoint, KinectTrackingState, get_mirror_permutation
from polarrig.utils.arrays import BoolArray, FloatArray

_SIDES = ("LEFT", "RIGHT")
_LIMB_PARTS = ("SHOULDER", "ELBOW", "WRIST", "HIP", "KNEE", "ANKLE")
_LIMB_NAMES = [f"{side}_{part}" for side in _SIDES for part in _LIMB_PARTS]
MAIN_KINECT_JOINTS = np.array(
    [KinectJoint[name] for name in (*_LIMB_NAMES, "SPINE_SHOULDER", "HEAD")]
)
MAIN_KEYPOINTS = np.array([Keypoint[name] for name in (*_LIMB_NAMES, "NECK", "NOSE")])
"""The same 14 main joints, in the same order, in each skeleton."""

# The other Kinect joints have no keypoint, so each is accepted or rejected with a main joint.
_PROXY_JOINT_NAMES = {
    "SPINE_BASE": "LEFT_HIP",
    "SPINE_MID": "SPINE_SHOULDER",
    "NECK": "SPINE_SHOULDER",
} | {
    f"{side}_{part}": f"{side}_{main_part}"
    for side in _SIDES
    for part, main_part in (
        ("HAND", "WRIST"),
        ("HAND_TIP", "WRIST"),
        ("THUMB", "WRIST"),
        ("FOOT", "ANKLE"),
    )
}
_PROXY_INDICES = [
    list(MAIN_KINECT_JOINTS).index(KinectJoint[_PROXY_JOINT_NAMES.get(joint.name, joint.name)])
    for joint in KinectJoint
]
"""For each Kinect joint, the index among the main joints of the one that decides for it."""
_TRACKED_SIGMA_M, _INFERRED_SIGMA_M = 0.025, 0.07
_REFERENCE_IMAGE_SIZE_PX = 1080
_MIN_MATCHING_JOINT_COUNT = 5
_MAX_DISAGREEMENT_M = 0.15
_NOSE_TO_HEAD_M = 0.1
"""The last main joint is the nose in BODY_25, but the centre of the head for the Kinect."""


@dataclass(frozen=True, eq=False)
class GatedJoints:
    """The subject's joints from one Kinect in one frame, indexed by `KinectJoint`."""

    positions: FloatArray
    """World positions, shape (25, 3), NaN where rejected."""
    sigmas_m: FloatArray
    """Standard deviations, shape (25,)."""


def gate_kinect_joints(
    bodies: FloatArray,
    depth: Camera,
    color: Camera,
    keypoints: FloatArray,
    gate_px: float,
    repair: bool,
) -> GatedJoints | None:
    """Select the subject's Kinect body, and keep its joints that project near the keypoints.

    Args:
        bodies: Positions in the depth camera's frame and tracking states, shape (bodies, 25, 4).
        depth: The Kinect's depth camera.
        color: The Kinect's colour camera.
        keypoints: The subject's BODY_25 keypoints in `color`, shape (25, 3).
        gate_px: The maximum reprojection error at 1080 rows. It scales with the image size.
        repair: Whether to also try each body with left and right exchanged, because the Kinect
            assumes that people face it, and to give inferred joints a larger sigma.

    Returns:
        The joints, or None if no body matches the keypoints.
    """
    if repair:
        bodies = np.concatenate([bodies, bodies[:, get_mirror_permutation(KinectJoint)]])
    positions = transform_points(depth.world_from_camera, bodies[..., :3].astype(float))
    main_keypoints = keypoints[MAIN_KEYPOINTS]
    pixels = color.project(positions[:, MAIN_KINECT_JOINTS])
    errors_px = np.linalg.norm(pixels - main_keypoints[:, :2], axis=-1)
    limit_px = gate_px * min(color.size) / _REFERENCE_IMAGE_SIZE_PX
    is_tracked = bodies[..., 3] != KinectTrackingState.NOT_TRACKED
    is_matching: BoolArray = (
        (errors_px <= limit_px) & (main_keypoints[:, 2] > 0) & is_tracked[:, MAIN_KINECT_JOINTS]
    )
    if is_matching.sum(axis=1).max(initial=0) < _MIN_MATCHING_JOINT_COUNT:
        return None
    best_body = np.where(is_matching, errors_px, limit_px).sum(axis=1).argmin()
    is_accepted = is_matching[best_body, _PROXY_INDICES] & is_tracked[best_body]
    is_inferred = bodies[best_body, :, 3] == KinectTrackingState.INFERRED
    return GatedJoints(
        np.where(is_accepted[:, None], positions[best_body], np.nan),
        np.where(is_inferred & repair, _INFERRED_SIGMA_M, _TRACKED_SIGMA_M),
    )


def fuse_kinect_joints(
    positions: FloatArray, sigmas_m: FloatArray, triangulated: FloatArray | None
) -> tuple[FloatArray, FloatArray]:
    """Average the gated joints of several Kinects, weighted by inverse variance.

    Args:
        positions: World positions, shape (kinects, frames, 25, 3), NaN where rejected.
        sigmas_m: Standard deviations, shape (kinects, frames, 25).
        triangulated: BODY_25 joints, shape (frames, 25, 3). If given, Kinect joints far from them
            are rejected. This catches errors along the ray, which the gate cannot detect.

    Returns:
        Positions, shape (frames, 25, 3), and their standard deviations, shape (frames, 25). Both
        are NaN where no Kinect has the joint.
    """
    weights = np.where(np.isfinite(positions[..., 0]), sigmas_m**-2.0, 0)
    if triangulated is not None:
        distances_m = np.linalg.norm(
            positions[:, :, MAIN_KINECT_JOINTS] - triangulated[:, MAIN_KEYPOINTS], axis=-1
        )
        distances_m[..., -1] -= _NOSE_TO_HEAD_M
        weights *= ~(distances_m > _MAX_DISAGREEMENT_M)[..., _PROXY_INDICES]
    weight_sums = weights.sum(axis=0)
    weight_sums[weight_sums == 0] = np.nan
    means = (weights[..., None] * np.nan_to_num(positions)).sum(axis=0) / weight_sums[..., None]
    return means, weight_sums**-0.5
