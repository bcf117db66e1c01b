"""Selection of the subject among people who move along the X axis."""

import numpy as np
import pytest

from tests.annotate.synthetic_keypoints import estimate_subject_trajectory


def assert_subject_is_selected(bystander_xs, subject_xs):
    """Each list has one X coordinate a second, or None where the person is not detected."""
    people = [
        np.array([[x, 0, 0] for x in xs if x is not None]).reshape(-1, 3)
        for xs in zip(bystander_xs, subject_xs, strict=True)
    ]
    times_s = np.arange(len(people), dtype=float)
    trajectory = estimate_subject_trajectory(times_s, people, center=np.zeros(3))
    np.testing.assert_array_equal(trajectory.positions[:, 0], np.array(subject_xs, float))


def test_subject_is_kept_while_a_bystander_is_closer_to_the_center():
    assert_subject_is_selected([1.0] * 10, [0, 0, -0.5, -1.1, -1.5, -1.5, -1.0, -0.4, 0, 0])


def test_bystander_does_not_replace_a_subject_who_left():
    assert_subject_is_selected([1.0] * 13, [0] * 8 + [None] * 5)


def test_fast_subject_is_tracked_across_a_long_room():
    assert_subject_is_selected([2.6] * 9, [-4.5, -2.2, 0, 2.2, 4.5, 2.2, 0.1, -0.2, 0])


@pytest.mark.parametrize(
    ("bystander_xs", "subject_xs"),
    [
        ([3] * 9 + [None] + [3] * 8, [0] * 10 + [None] * 8),
        ([3] * 20, [None] * 16 + [0] * 4),
        ([None] * 9, [-2.2, 0, 2.2, -2.2, 0, None, -2.2, 0, 2.2]),
        ([None] * 4 + [0] + [None] * 5, [0.7] * 10),
    ],
    ids=[
        "bystander undetected as the subject leaves",
        "subject enters late",
        "no bystander",
        "bystander in one sample",
    ],
)
def test_subject_is_selected_despite_missing_detections(bystander_xs, subject_xs):
    assert_subject_is_selected(bystander_xs, subject_xs)
