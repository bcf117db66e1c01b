"""Gating and fusion of Kinect joints, on exact geometry."""

import numpy as np
import pytest

from annotate.reconstruction.gating import (
    MAIN_KINECT_JOINTS,
    fuse_kinect_joints,
    gate_kinect_joints,
)
from fitting.model.markers import KINECT_MARKERS
from polarrig.geometry.transforms import transform_points
from polarrig.skeleton import KinectJoint, KinectTrackingState, get_mirror_permutation
from tests.annotate.synthetic_keypoints import CAMERAS, RIG, make_joints, project_keypoints


def make_kinect_body(joints):
    joints_in_camera = transform_points(RIG["depth1"].camera_from_world, joints)
    return np.column_stack([joints_in_camera, np.full(25, KinectTrackingState.TRACKED)])


def gate_bodies(bodies, image_scale=1.0):
    keypoints = project_keypoints(make_joints())[0] * (image_scale, image_scale, 1)
    color = CAMERAS[0].with_scale(image_scale)
    return gate_kinect_joints(
        np.array(bodies), RIG["depth1"], color, keypoints, gate_px=50, repair=True
    )


@pytest.mark.parametrize("image_scale", [1.0, 0.25])
def test_gate_rejects_an_outlier_wrist_with_its_hand_and_ignores_a_bystander(image_scale):
    joints = make_joints(markers=KINECT_MARKERS)
    joints[KinectJoint.LEFT_WRIST, 2] += 0.25
    joints[KinectJoint.RIGHT_KNEE, 2] += 0.05
    bystander = make_kinect_body(make_joints(1, 0.5, KINECT_MARKERS))
    gated = gate_bodies([bystander, make_kinect_body(joints)], image_scale)
    rejected = {joint.name for joint in KinectJoint if np.isnan(gated.positions[joint, 0])}
    assert rejected == {"LEFT_WRIST", "LEFT_HAND", "LEFT_HAND_TIP", "LEFT_THUMB"}
    assert gate_bodies([bystander], image_scale) is None


def test_gate_repairs_a_left_right_swapped_body():
    joints = make_joints(markers=KINECT_MARKERS)
    gated = gate_bodies([make_kinect_body(joints)[get_mirror_permutation(KinectJoint)]])
    np.testing.assert_allclose(
        gated.positions[MAIN_KINECT_JOINTS], joints[MAIN_KINECT_JOINTS], atol=1e-9
    )


def test_fusion_rejects_an_error_along_the_ray_only_with_triangulated_joints():
    joints = make_joints(markers=KINECT_MARKERS)
    positions = np.array([joints, joints])[:, None]
    positions[0, 0, KinectJoint.LEFT_KNEE, 1] += 0.3
    sigmas_m = np.full((2, 1, 25), 0.02)
    checked, _ = fuse_kinect_joints(positions, sigmas_m, make_joints()[None])
    np.testing.assert_allclose(checked[0], joints, atol=1e-9)
    unchecked, _ = fuse_kinect_joints(positions, sigmas_m, None)
    assert np.abs(unchecked[0] - joints).max() == pytest.approx(0.15)
