"""Clocks, refined poses and calibration from synthetic keypoints of people who move."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from annotate.consistency.matching import LIMB_COUNT, TrackedView, match_people
from annotate.consistency.synchronization import synchronize_views
from annotate.consistency.time_offsets import POSE_PRIOR
from annotate.consistency.tracks import TRACKED_JOINTS, KeypointTrack
from annotate.self_calibration.poses import solve_relative_poses
from calibration.moved import measure_pose_change
from calibration.people.refinement import refine_poses
from calibration.people.report import cross_validate_poses
from polarrig.errors import AmbiguousTimeOffset
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.take import ClockCorrection
from tests.annotate.synthetic_keypoints import CAMERAS, make_joints

JOINTS, BYSTANDER_JOINTS = make_joints(), make_joints(0.9, 0.6)
FREQUENCIES, PHASES = np.random.default_rng(0).uniform(0.5, 4, (2, 26, 3))
SYNCHRONIZED = [ClockCorrection()] * 3


def make_tracker(clocks, duration_s, frequencies=FREQUENCIES, has_bystander=False):
    """Return a `TrackPeople` function for `CAMERAS`, whose detector has bias and noise."""

    def track_people(camera, start_s, end_s):
        view = [each.name for each in CAMERAS].index(camera.name)
        times_s = np.arange(max(start_s, 0), min(end_s, duration_s), 1 / 15)
        waves = np.sin(clocks[view].correct_times_s(times_s)[:, None, None] * frequencies + PHASES)
        people = [JOINTS + 0.06 * waves[:, 1:] + 0.25 * waves[:, :1]]
        people += [BYSTANDER_JOINTS + 0 * waves[:, 1:]] * (has_bystander and view > 0)
        rng, tracks = np.random.default_rng(view), []
        for joints in people[::-1] if len(times_s) else ():
            pixels = CAMERAS[view].project(joints)
            pixels += rng.normal(0, 2, pixels.shape[1:]) + rng.normal(0, 2, pixels.shape)
            keypoints = np.dstack([pixels, np.ones(pixels.shape[:2])])
            tracks.append(KeypointTrack.from_keypoints(camera, times_s, keypoints, TRACKED_JOINTS))
        return tracks

    return track_people


def test_large_offsets_and_a_drift_are_found_beside_a_bystander():
    clocks = [ClockCorrection(), ClockCorrection(9.81), ClockCorrection(-4.2, 2e-3)]
    result = synchronize_views(make_tracker(clocks, 70, has_bystander=True), CAMERAS, 70)
    times_s = np.array([0, 70])
    for camera, expected in zip(CAMERAS[1:], clocks[1:], strict=True):
        actual_s = result.clocks[camera.name].correct_times_s(times_s)
        np.testing.assert_allclose(actual_s, expected.correct_times_s(times_s), atol=0.01)
    assert result.clocks["color2"].drift == 0


@pytest.mark.parametrize("frequencies", [FREQUENCIES, 0, 2 * np.pi])
def test_synchronized_views_get_no_correction_whatever_the_motion(frequencies):
    assert synchronize_views(make_tracker(SYNCHRONIZED, 5, frequencies), CAMERAS, 5).clocks == {}


def test_an_offset_in_periodic_motion_is_refused():
    clocks = [ClockCorrection(), ClockCorrection(0.4), ClockCorrection()]
    with pytest.raises(AmbiguousTimeOffset, match=r"color2 may start \+0.40 s or"):
        synchronize_views(make_tracker(clocks, 8, 2 * np.pi), CAMERAS, 8)


def track_views(cameras, clocks=SYNCHRONIZED, **options):
    track_people = make_tracker(clocks, 4, **options)
    return [TrackedView(camera, track_people(camera, 0, 4)) for camera in cameras]


def test_poses_are_refined_only_if_they_are_wrong():
    def refine_cameras(cameras):
        observations = match_people(track_views(cameras)).select_joints(slice(LIMB_COUNT))
        return refine_poses(Rig(tuple(cameras)), observations, cameras, POSE_PRIOR)

    assert refine_cameras(CAMERAS) is None
    tilt = make_rigid_transform(np.radians([1.0, 0, 0]), np.zeros(3))
    tilted = replace(CAMERAS[1], camera_from_world=tilt @ CAMERAS[1].camera_from_world)
    refinement = refine_cameras([CAMERAS[0], tilted, CAMERAS[2]])
    assert refinement.held_out_error_m < refinement.initial_error_m / 2
    assert measure_pose_change(Rig(CAMERAS), refinement.rig, "color2")[1] < 0.025


def validate_poses_from_people(views):
    fit = solve_relative_poses(views)
    limbs = fit.observations.select_joints(slice(LIMB_COUNT))
    return fit, cross_validate_poses(limbs, fit.cameras, np.zeros(len(views)))


def test_poses_and_offsets_are_solved_from_lenses_alone():
    lenses = [replace(camera, camera_from_world=np.eye(4)) for camera in CAMERAS]
    clocks = [ClockCorrection(), ClockCorrection(0.7), ClockCorrection()]
    fit, report = validate_poses_from_people(track_views(lenses, clocks, has_bystander=True))
    assert fit.views[1].clock.offset_s - fit.views[0].clock.offset_s == pytest.approx(0.7, abs=0.01)
    actual, expected = (pdist([c.position for c in each]) for each in (fit.cameras, CAMERAS))
    np.testing.assert_allclose(actual / actual.sum(), expected / expected.sum(), rtol=0.02)
    assert not report.failures


def test_two_views_of_a_motionless_person_do_not_determine_the_poses():
    _, report = validate_poses_from_people(track_views(CAMERAS[:2], frequencies=0))
    assert "does not determine the poses" in report.failures[-1]
