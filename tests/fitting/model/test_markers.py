"""Estimation of shift vectors."""

import numpy as np

from fitting.model.markers import KEYPOINT_MARKERS, estimate_shifts
from tests.fitting.synthetic import make_body, make_motion, observe_joints, pose_body


def test_shifts_are_recovered_from_a_rotating_body_with_outliers():
    body, truth = make_body(), make_motion(300)
    expected = np.random.default_rng(6).normal(0, 0.02, (25, 3))
    observations = observe_joints(body, truth, 0.01, KEYPOINT_MARKERS.with_shifts(expected))
    positions = observations.joint_tracks[0].positions
    positions[::10] += 0.4
    residuals = KEYPOINT_MARKERS.compute_local_residuals(pose_body(body, truth), positions)
    assert np.abs(estimate_shifts(residuals) - expected).mean() < 0.002
