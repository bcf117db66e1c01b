"""The simulated rig's geometry and calibration errors."""

import cv2
import numpy as np
import pytest

from polarrig.geometry.transforms import transform_points
from polarrig.io.pickles import load_pickle
from simulation.sensors.rig import add_calibration_errors, add_floor_and_depth_bias, build_phspd_rig

RIG = build_phspd_rig(kinects=5)


def test_camera_poses_match_the_published_phspd_calibration(real_data):
    published = load_pickle(real_data / "phspd/CamParams0906.pkl")
    for number in "123":
        camera = RIG[f"depth{number}"]
        expected_m = published[f"d{number}p"].ravel()[4:] / 1000  # A quaternion precedes it.
        polar_position = transform_points(camera.camera_from_world, RIG["polar"].position)
        np.testing.assert_allclose(polar_position, expected_m, atol=0.003)


def test_lens_distortion_is_invertible_at_the_image_corners():
    for camera in RIG:
        corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * camera.size
        points = transform_points(camera.world_from_camera, camera.compute_rays(corners))
        np.testing.assert_allclose(camera.project(points), corners, atol=0.01)


def test_calibration_has_the_default_errors_and_omits_floor_and_depth_bias():
    true_rig = add_floor_and_depth_bias(RIG, np.random.default_rng(0))
    calibrated_rig = add_calibration_errors(true_rig, np.random.default_rng(1))
    assert calibrated_rig.floor is None
    for true_camera, camera in zip(true_rig, calibrated_rig, strict=True):
        error = camera.camera_from_world @ true_camera.world_from_camera
        assert np.linalg.norm(true_camera.position - camera.position) == pytest.approx(0.003)
        assert np.degrees(np.linalg.norm(cv2.Rodrigues(error[:3, :3])[0])) == pytest.approx(0.05)
        assert abs(true_camera.depth_offset_m) == 0.004 * (true_camera.kind == "depth")
        assert camera.depth_offset_m == 0
