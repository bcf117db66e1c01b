"""The error model of the Kinect's body tracker."""

import numpy as np

from fitting.model.body import PosedBody
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.skeleton import KinectJoint, KinectTrackingState, SmplJoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray
from simulation.conditions import Conditions

# For each central and left Kinect joint: the SMPL joint that it is attached to, and its offset from
# that joint in millimetres (left, up and forward in the T-pose). Joints with the same name in both
# skeletons are 20 to 40 mm apart. The values are our own choice, not measurements of a Kinect.
_JOINT_DEFINITIONS = {
    "SPINE_BASE": (SmplJoint.PELVIS, (0, -28, 20)),
    "SPINE_MID": (SmplJoint.SPINE2, (0, 15, 32)),
    "SPINE_SHOULDER": (SmplJoint.NECK, (0, -38, 5)),
    "NECK": (SmplJoint.NECK, (0, 27, 12)),
    "HEAD": (SmplJoint.HEAD, (0, 36, 14)),
    "LEFT_SHOULDER": (SmplJoint.LEFT_SHOULDER, (-14, -18, 16)),
    "LEFT_ELBOW": (SmplJoint.LEFT_ELBOW, (-20, 8, 12)),
    "LEFT_WRIST": (SmplJoint.LEFT_WRIST, (-18, 10, 6)),
    "LEFT_HAND": (SmplJoint.LEFT_HAND, (-24, -6, 8)),
    "LEFT_HAND_TIP": (SmplJoint.LEFT_HAND, (70, -10, 0)),
    "LEFT_THUMB": (SmplJoint.LEFT_WRIST, (75, -20, 55)),
    "LEFT_HIP": (SmplJoint.LEFT_HIP, (-14, 26, 24)),
    "LEFT_KNEE": (SmplJoint.LEFT_KNEE, (-6, 22, 20)),
    "LEFT_ANKLE": (SmplJoint.LEFT_ANKLE, (4, 24, -12)),
    "LEFT_FOOT": (SmplJoint.LEFT_FOOT, (0, 14, -22)),
}
_OCCLUSION_DEPTH_M = 0.22
"""A joint this far behind the visible surface is occluded: none is so deep under its own skin."""
_INFERRED_JOINT_STD_M = 0.05
_OUTLIER_RANGE_M = (0.1, 0.4)
_SIDE_SWAP_COSINE_RANGE = (-0.35, -0.05)


def _get_joint_definition(joint: KinectJoint) -> tuple[int, FloatArray]:
    """Return the SMPL joint that `joint` is attached to, and its offset in metres."""
    parent, offset_mm = _JOINT_DEFINITIONS[joint.name.replace("RIGHT", "LEFT")]
    if "RIGHT" in joint.name:
        return get_mirror_permutation(SmplJoint)[parent], np.multiply(offset_mm, (-1, 1, 1)) / 1000
    return parent, np.divide(offset_mm, 1000)


_PARENT_JOINTS, _OFFSETS_M = map(
    np.array, zip(*map(_get_joint_definition, KinectJoint), strict=True)
)
_MIRROR_PERMUTATION = get_mirror_permutation(KinectJoint)
_DRIFT_COEFFICIENTS = np.random.default_rng(0).normal(size=(len(KinectJoint), 3, 3, 3)) / 1.5
"""For each joint, a linear map from its local rotation matrix to a change in its offset."""


def compute_kinect_joints(body: PosedBody, drift_m: float = 0.0) -> FloatArray:
    """Return the Kinect joints of one posed body, with no error, in the world: shape (25, 3).

    With `drift_m`, each joint's offset varies by about that much as the joint bends.
    """
    bends = body.parent_from_joint[np.maximum(_PARENT_JOINTS, 1)] - np.eye(3)
    drifts_m = drift_m * np.tanh(np.einsum("jxab,jab->jx", _DRIFT_COEFFICIENTS, bends))
    offsets_m = np.einsum(
        "jab,jb->ja", body.world_from_joint[_PARENT_JOINTS], _OFFSETS_M + drifts_m
    )
    return body.joints[_PARENT_JOINTS] + offsets_m


def simulate_kinect_skeleton(
    body: PosedBody,
    camera: Camera,
    depth: FloatArray,
    conditions: Conditions,
    rng: np.random.Generator,
) -> FloatArray:
    """Simulate the skeleton that a Kinect reports, with jitter, outliers and swapped sides.

    Args:
        body: The person, in one pose.
        camera: The Kinect's depth camera.
        depth: The true z in metres, shape (height, width), which determines occlusion.
        conditions: The jitter and the fraction of outliers.
        rng: The source of the errors.

    Returns:
        Each joint's position in the camera's frame and its `KinectTrackingState`, shape (25, 4).
    """
    world_joints = compute_kinect_joints(body, conditions.joint_drift_m)
    joints = transform_points(camera.camera_from_world, world_joints)
    pixels = camera.project(world_joints)
    visible = camera.contains_pixels(pixels)
    columns, rows = np.rint(pixels[visible]).astype(int).T
    visible[visible] = joints[visible, 2] - depth[rows, columns] < _OCCLUSION_DEPTH_M

    joint_count = len(KinectJoint)
    std_m = np.where(visible, conditions.joint_jitter_m, _INFERRED_JOINT_STD_M)
    joints += std_m[:, None] * rng.normal(size=(joint_count, 3))
    is_outlier = rng.random(joint_count) < conditions.gross_joint_errors
    outlier_distances_m = is_outlier * rng.uniform(*_OUTLIER_RANGE_M, joint_count)
    joints += outlier_distances_m[:, None] * normalize_vectors(rng.normal(size=(joint_count, 3)))
    states = np.where(visible, KinectTrackingState.TRACKED, KinectTrackingState.INFERRED)
    skeleton = np.column_stack([joints, states])

    # The tracker assumes that a person faces it, so it swaps left and right from behind. The
    # threshold is random because the tracker is unreliable for a person seen from the side.
    chest_forward = body.world_from_joint[SmplJoint.SPINE3, :, 2]
    facing_cosine = chest_forward @ normalize_vectors(camera.position - body.joints[0])
    is_swapped = facing_cosine < rng.uniform(*_SIDE_SWAP_COSINE_RANGE)
    return skeleton[_MIRROR_PERMUTATION] if is_swapped else skeleton
