"""Detection of a displaced camera from keypoints."""

import numpy as np
import pytest

from benchmarks.calibration import perturb_cameras
from calibration.moved import find_move, measure_pose_change
from polarrig.geometry.camera import Rig
from simulation.sensors.rig import add_calibration_errors, build_phspd_rig

RIG = build_phspd_rig(kinects=5, color_only=True)


def simulate_keypoints(rig, rng):
    """Project joints with a constant bias per joint and view, noise, and 3% outliers."""
    joints = rng.uniform((-0.3, -0.3, 0.1), (0.3, 0.3, 1.7), (25, 3))
    joints = joints + rng.uniform(-0.5, 0.5, (24, 1, 3)) * (1, 1, 0)
    keypoints = {}
    for camera in rig:
        pixels = camera.project(joints) + rng.normal(0, 4, (25, 2)) + rng.normal(0, 3, (24, 25, 2))
        pixels += (rng.random((24, 25, 1)) < 0.03) * rng.normal(0, 100, (24, 25, 2))
        keypoints[camera.name] = np.dstack([pixels, np.ones((24, 25))])
    return keypoints


@pytest.mark.parametrize("seed", range(6))
def test_normal_calibration_errors_are_not_reported(seed):
    rng = np.random.default_rng(seed)
    assert find_move(add_calibration_errors(RIG, rng), simulate_keypoints(RIG, rng)) is None


def test_a_rotated_camera_is_identified_and_mostly_corrected():
    rng = np.random.default_rng(0)
    perturbed = perturb_cameras(RIG, ["color2"], rng, degrees=2)
    displacement = find_move(perturbed, simulate_keypoints(RIG, rng))
    assert displacement.cameras == ("color2",) and displacement.is_certain
    rotation_deg, shift_m = measure_pose_change(RIG, displacement.rig, "color2")
    assert rotation_deg < 0.6 and shift_m < 0.012


def test_a_displacement_is_ambiguous_with_two_cameras():
    rng, pair = np.random.default_rng(0), Rig(RIG.cameras[:2])
    perturbed = perturb_cameras(pair, ["color2"], rng, degrees=4)
    displacement = find_move(perturbed, simulate_keypoints(pair, rng))
    assert displacement.alternative_hypotheses and not displacement.is_certain


def test_a_rotated_camera_is_identified_among_more_cameras_than_one_group_has():
    rng, rig = np.random.default_rng(0), build_phspd_rig(kinects=12, color_only=True)
    keypoints = simulate_keypoints(rig, rng)
    assert find_move(add_calibration_errors(rig, rng), keypoints) is None
    displacement = find_move(perturb_cameras(rig, ["color12"], rng, degrees=2), keypoints)
    assert displacement.cameras == ("color12",) and displacement.is_certain
