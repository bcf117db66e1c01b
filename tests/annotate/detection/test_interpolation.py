"""Keypoints and their uncertainty between two runs of the detector."""

import numpy as np

from annotate.detection.interpolation import estimate_interpolation_sigmas_m, refine_interpolation


def test_cubic_motion_is_recovered_wherever_a_keypoint_has_four_detections():
    times_s = np.arange(13) / 15
    truth = np.ones((13, 2, 3))
    truth[..., 0] = 500 * times_s[:, None] ** 3
    is_detected = np.arange(13) % 3 == 0
    keypoints = truth + ~is_detected[:, None, None] * (5.0, 0, 0)
    keypoints[0, 1] = 0
    errors_px = (refine_interpolation(keypoints, times_s, is_detected) - truth)[1:, :, 0]
    np.testing.assert_allclose(errors_px[:, 0], [5, 5, 0, 0, 0, 0, 0, 0, 0, 5, 5, 0], atol=1e-9)
    np.testing.assert_allclose(errors_px[:, 1], [5, 5, 0, 5, 5, 0, 0, 0, 0, 5, 5, 0], atol=1e-9)


def test_only_acceleration_makes_an_interpolated_joint_uncertain():
    times_s, joints = np.array([0, 0.2, 0.4]), np.zeros((3, 3, 3))
    joints[:, 0, 0], joints[:, 1, 2], joints[0, 2] = 3 * times_s, 5 * times_s**2, np.nan
    sigmas_m = estimate_interpolation_sigmas_m(joints, times_s, 0.1)
    np.testing.assert_allclose(sigmas_m, [0, 0.1, 0], atol=1e-9)
