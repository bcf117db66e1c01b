"""Triangulation and left/right repair, on exact geometry."""

import numpy as np
import pytest

from annotate.reconstruction.triangulation import KeypointRays, repair_left_right_swaps
from polarrig.skeleton import Keypoint, get_mirror_permutation
from tests.annotate.synthetic_keypoints import CAMERAS, make_joints, project_keypoints


def triangulate_keypoints(keypoints):
    return KeypointRays.from_keypoints(CAMERAS, keypoints).triangulate()


@pytest.mark.parametrize("seed", range(5))
def test_points_are_recovered_despite_lens_distortion(seed):
    points = np.random.default_rng(seed).uniform(-0.7, 0.7, (25, 3)) + np.array([0, 0, 1])
    triangulated = triangulate_keypoints(project_keypoints(points))
    np.testing.assert_allclose(triangulated.positions, points, atol=1e-5)


def test_outlier_view_is_rejected_for_that_joint_only():
    keypoints = project_keypoints(joints := make_joints())
    keypoints[1, Keypoint.LEFT_WRIST, 1] += 120
    triangulated = triangulate_keypoints(keypoints)
    np.testing.assert_allclose(triangulated.positions, joints, atol=1e-4)
    assert np.argwhere(~triangulated.inliers).tolist() == [[1, Keypoint.LEFT_WRIST]]


def test_low_confidence_view_has_less_weight():
    keypoints, errors_m = project_keypoints(joints := make_joints()), []
    keypoints[0, :, 1] += 10
    for confidence in (1.0, 0.1):
        keypoints[0, :, 2] = confidence
        errors_m.append(np.abs(triangulate_keypoints(keypoints).positions - joints).max())
    assert errors_m[1] < errors_m[0] / 3


def test_joint_in_a_single_view_is_nan():
    keypoints = project_keypoints(make_joints())
    keypoints[1:, Keypoint.NOSE] = 0
    assert np.isnan(triangulate_keypoints(keypoints).positions[Keypoint.NOSE]).all()


@pytest.mark.parametrize("parts", [("",), ("KNEE", "ANKLE", "TOE", "HEEL"), ("ELBOW", "WRIST")])
@pytest.mark.parametrize("view", range(3))
def test_left_right_swap_is_repaired(view, parts):
    expected = project_keypoints(make_joints())
    swapped, joints = (
        expected.copy(),
        [joint for joint in Keypoint if joint.name.endswith(parts)],
    )
    swapped[view, joints] = expected[view, get_mirror_permutation(Keypoint)[joints]]
    np.testing.assert_array_equal(repair_left_right_swaps(CAMERAS, swapped)[0], expected)


@pytest.mark.parametrize("view", range(2))
def test_face_and_feet_identify_which_of_two_views_is_swapped(view):
    expected = project_keypoints(make_joints())[:2]
    swapped = expected.copy()
    swapped[view] = expected[view, get_mirror_permutation(Keypoint)]
    np.testing.assert_array_equal(repair_left_right_swaps(CAMERAS[:2], swapped)[0], expected)
