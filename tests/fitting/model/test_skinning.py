"""Pose increments."""

import numpy as np

from fitting.model.skinning import apply_pose_increments, compute_pose_increments


def test_increments_round_trip_when_the_root_rotation_wraps_at_pi():
    poses = np.random.default_rng(5).normal(size=(2, 24, 3)) * 0.3
    poses[:, 0] = [0, 3.1, 0], [0, -3.1, 0]
    translations = np.array([[0.0, 0, 0], [1, 2, 3]])
    increments = compute_pose_increments(poses, translations)
    assert np.linalg.norm(increments[0, 3:6]) < 0.1
    new_poses, _ = apply_pose_increments(poses[:1], translations[:1], increments)
    np.testing.assert_allclose(new_poses, poses[1:], atol=1e-9)
