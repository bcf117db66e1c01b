"""The face and hand networks, and the fusion of their views."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from annotate.detection.detectors.extremities import (
    EXTREMITY_AXES,
    EXTREMITY_JOINTS,
    detect_extremity_axes,
)
from annotate.reconstruction.orientations import fuse_extremity_orientations
from fitting.model.markers import KEYPOINT_MARKERS
from polarrig.skeleton import Keypoint, SmplJoint
from simulation.conditions import DEFAULT_CONDITIONS
from simulation.scene.room import build_room
from simulation.scene.subject import generate_subject
from simulation.sensors.cameras import sensor
from tests.annotate.synthetic_keypoints import CAMERAS, make_joints, project_keypoints


def compute_angles_deg(matrices, expected):
    return np.degrees(Rotation.from_matrix(matrices @ expected.mT).magnitude())


def test_a_turned_head_and_turned_hands_are_measured_in_rendered_images():
    subject, pose, rng = generate_subject(3), np.zeros((24, 3)), np.random.default_rng(0)
    pose[SmplJoint.PELVIS] = np.pi / 2, 0, 0
    pose[[SmplJoint.NECK, SmplJoint.HEAD], 1] = -0.4
    pose[[SmplJoint.LEFT_SHOULDER, SmplJoint.RIGHT_SHOULDER], 2] = -0.9, 0.9
    pose[[SmplJoint.LEFT_WRIST, SmplJoint.RIGHT_WRIST], 0] = 1.0, -1.0
    translation = np.array([0, 0, 1.0]) - subject.body.joints[SmplJoint.PELVIS]
    surface = subject.build_surface(pose, translation)
    posed = subject.body.with_pose(pose[None], translation[None])
    joints = KEYPOINT_MARKERS.skinned_points.compute_positions(posed)
    joints[0, Keypoint.NECK] = joints[0, [Keypoint.LEFT_SHOULDER, Keypoint.RIGHT_SHOULDER]].mean(0)
    axes = [
        detect_extremity_axes(camera, camera_sensor.expose([surface])["color"], keypoints)
        for camera, keypoints in zip(CAMERAS, project_keypoints(joints[0]), strict=True)
        for camera_sensor in [sensor(camera, build_room(), DEFAULT_CONDITIONS, rng)]
    ]
    measured = fuse_extremity_orientations(CAMERAS, np.array([axes]), joints, np.zeros(1))
    errors_deg = compute_angles_deg(
        measured.world_from_joint[0, list(EXTREMITY_JOINTS)],
        posed.world_from_joint[0, list(EXTREMITY_JOINTS)],
    )
    assert (errors_deg < (10, 20, 20)).all()


def test_an_empty_image_shows_no_extremity():
    image = np.full((*CAMERAS[0].size[::-1], 3), 128, np.uint8)
    axes = detect_extremity_axes(CAMERAS[0], image, project_keypoints(make_joints())[0])
    assert np.isnan(axes).all()


@pytest.mark.parametrize(("last_frame", "is_interpolated"), [(4, True), (15, False)])
def test_orientations_are_interpolated_across_short_gaps_only(last_frame, is_interpolated):
    times_s, joints = np.arange(last_frame + 2) / 30, make_joints()
    expected = Rotation.from_rotvec(np.outer(times_s, (1.0, 2, 3))).as_matrix()
    axes = np.full((len(times_s), len(CAMERAS), *EXTREMITY_AXES.shape), np.nan)
    ranges_m = [np.linalg.norm(joints[Keypoint.LEFT_WRIST] - view.position) for view in CAMERAS]
    for frame in (0, last_frame):
        vectors_m = 0.08 * EXTREMITY_AXES[1] @ expected[frame].T
        axes[frame, :, 1] = [vectors_m / range_m for range_m in ranges_m]
    keypoints = np.tile(joints, (len(times_s), 1, 1))
    measured = fuse_extremity_orientations(CAMERAS, axes, keypoints, times_s)
    is_observed = measured.is_observed[:, SmplJoint.LEFT_WRIST]
    assert is_observed.tolist() == [True, *[is_interpolated] * (last_frame - 1), True, False]
    assert measured.is_observed.sum() == is_observed.sum()
    matrices = measured.world_from_joint[is_observed, SmplJoint.LEFT_WRIST]
    assert compute_angles_deg(matrices, expected[is_observed]).max() < 0.01
