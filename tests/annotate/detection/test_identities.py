"""Association and identities on synthetic keypoints, and on the real Shelf sequence."""

from dataclasses import replace

import numpy as np
import pytest

from annotate.detection.appearance import COLOR_COUNT, PROPORTION_COUNT, measure_colors
from annotate.detection.association import PersonDetection
from annotate.detection.identities import link_identities, rank_identities, select_people
from annotate.quality.proximity import measure_proximity_m
from annotate.run import annotate
from benchmarks import shelf
from benchmarks.keypoint_scenes import (
    build_camera_ring,
    build_walking_joints,
    project_people,
    track_keypoints,
)
from polarrig.skeleton import Keypoint

CAMERAS = build_camera_ring(5)


def make_person(frame_count, visits, scale=1.0):
    """Each visit is (first frame, stop frame, first position, last position)."""
    path = np.full((frame_count, 2), np.nan)
    for start, stop, first, last in visits:
        path[start:stop] = np.linspace(first, last, stop - start)
    return build_walking_joints(path, scale)


def track_people(joints, cameras=CAMERAS):
    return track_keypoints(cameras, project_people(cameras, joints, np.random.default_rng(0)))


def assert_identities_match(scan, joints):
    """Each true person, in order of arrival, has one identity in nearly all their frames."""
    people = select_people(scan, link_identities(scan), None, CAMERAS[0])
    assert len(people) == len(joints)
    for person, true_joints in zip(people, joints, strict=True):
        errors = scan.joints[person.rows] - true_joints[scan.samples[person.rows]]
        assert np.nanmedian(np.linalg.norm(errors, axis=-1), axis=1).max() < 0.04
        assert len(person.rows) >= 0.97 * np.isfinite(true_joints[:, 0, 0]).sum()


@pytest.mark.parametrize("camera_count", [3, 20])
def test_people_who_brush_past_each_other_keep_their_identities(camera_count):
    first = make_person(30, [(0, 30, (0, -0.8), (0, 0.8))])
    second = make_person(30, [(0, 30, (0.3, 0.8), (0.3, -0.8))])
    joints = np.array([first, second])
    assert_identities_match(track_people(joints, build_camera_ring(camera_count)), joints)


def make_returning_people(scales):
    """Two people leave, and each returns where the other one was. Then a third arrives."""
    left, right = ((0, -1), (0.5, -1)), ((0, 1), (0.5, 1))
    visits = (
        [(0, 20, *left), (55, 75, *right)],
        [(0, 20, *right), (55, 75, *left)],
        [(110, 130, *left)],
    )
    return np.array([make_person(130, *pair) for pair in zip(visits, scales, strict=True)])


def test_bone_lengths_recognize_who_returns_and_who_is_new():
    joints = make_returning_people((0.92, 1.0, 1.09))
    assert_identities_match(track_people(joints), joints)


def test_colors_recognize_people_of_equal_size():
    joints = make_returning_people((1.0, 1.0, 1.0))
    scan = track_people(joints)
    offsets = joints[:, scan.samples, Keypoint.MID_HIP] - scan.positions
    true_people = np.nanargmin(np.linalg.norm(offsets, axis=-1), axis=0)
    features = scan.features.copy()
    colors = np.array([(50, 30, 0), (50, -10, 20), (25, 0, -20)])
    features[:, PROPORTION_COUNT:] = np.tile(colors[true_people], COLOR_COUNT // 3)
    assert_identities_match(replace(scan, features=features), joints)


def test_colors_are_not_measured_behind_another_person_or_in_a_blank_image():
    camera, image = CAMERAS[0], np.zeros((1080, 1920, 3), np.uint8)
    people = []
    for position in (0.3 * camera.position[:2], np.zeros(2)):
        (joints,) = build_walking_joints(position[None])
        keypoints = np.column_stack([camera.project(joints), np.ones(len(joints))])
        people.append(PersonDetection(keypoints[None], joints, joints[Keypoint.MID_HIP]))
    assert np.isnan(measure_colors(people, [camera], [image])).all()
    image[:, 500:1400, 2] = 255
    front, back = measure_colors(people, [camera], [image]).reshape(2, -1, 3)
    np.testing.assert_allclose(front[0], (53, 80, 67), atol=1)
    assert np.isnan(back).any()


def test_a_point_selects_whoever_comes_late_to_it():
    bystander = make_person(100, [(0, 100, (0.8, 0), (0.8, 0))])
    subject = make_person(100, [(85, 100, (0, -0.3), (0, 0.1))])
    scan = track_people(np.array([bystander, subject]))
    first, *_ = rank_identities(scan, link_identities(scan), np.array([0, 0, 1]), True)
    assert scan.samples[first.rows].tolist() == list(range(85, 100))


def test_somebody_who_disappears_in_an_embrace_still_counts_as_close():
    approaching = make_person(20, [(0, 10, (1.3, 0), (0.4, 0))])
    distant = make_person(20, [(0, 10, (0, 2), (0, 2))])
    people = np.array([make_person(20, [(0, 20, (0, 0), (0, 0))]), approaching, distant])
    pixels = np.stack([camera.project(people) for camera in CAMERAS], axis=2)
    own, *others = np.concatenate([np.nan_to_num(pixels), np.isfinite(pixels[..., :1])], axis=-1)
    expected_m = np.clip(0.1 * np.arange(20) - 0.3, 0, 0.6)
    proximity_m = measure_proximity_m(CAMERAS, own, np.array(others))
    np.testing.assert_allclose(proximity_m, expected_m, atol=0.005)


def test_all_four_actors_of_shelf_are_labelled_without_a_switch(real_data, tmp_path):
    study, truth = shelf.import_shelf(tmp_path, real_data / "shelf", slice(246, 276))
    assert not annotate(study, people="all", workers=1).failed
    joints = shelf.load_joints(study)
    people, switch_count = shelf.match_actors(joints, truth)
    assert (len(joints), switch_count) == (4, 0)
    assert (
        np.vstack([*map(shelf.find_correct_limbs, joints[people], truth, strict=True)]).mean()
        > 0.95
    )
