"""Complete fits of synthetic observations, compared with the true motion."""

from copy import replace

import numpy as np
import pytest

from fitting.fitter import BodyFitter
from fitting.observations import RayObservations
from polarrig.geometry.transforms import normalize_vectors
from polarrig.settings.annotate import AnnotateSettings
from polarrig.skeleton import Keypoint, SmplJoint
from tests.fitting.synthetic import (
    CAMERA_ORIGINS,
    compute_joint_errors_mm,
    make_body,
    make_motion,
    observe_clouds,
    observe_joints,
    pose_body,
)


@pytest.mark.parametrize("root_rotation", [(0, 0, 0), (0, 3.14, 0), (3.0, 0, 0), (1.57, 0.3, -1)])
def test_joint_fit_converges_for_any_root_rotation(root_rotation):
    body, truth = make_body(), make_motion()
    truth.poses[:, 0] = root_rotation
    fitted = BodyFitter(body).fit_joints(observe_joints(body, truth))
    assert compute_joint_errors_mm(body, fitted, truth).mean() < 10


def test_ray_observations_replace_noisy_joint_positions():
    body, truth = make_body(), make_motion(10)
    positions = observe_joints(body, truth).joint_tracks[0].positions
    sigmas_m, lag_s = np.full(positions.shape[:2], 0.01), np.zeros(10)
    views = tuple(
        RayObservations("openpose", origin, normalize_vectors(positions - origin), sigmas_m, lag_s)
        for origin in CAMERA_ORIGINS
    )
    observations = replace(observe_joints(body, truth, noise_m=0.06), ray_observations=views)
    fitted = BodyFitter(body).fit_joints(observations)
    assert compute_joint_errors_mm(body, fitted, truth).mean() < 12


def test_joint_fit_is_robust_to_an_outlier_and_missing_joints():
    body, truth = make_body(), make_motion()
    observations = observe_joints(body, truth)
    positions = observations.joint_tracks[0].positions
    positions[12, Keypoint.LEFT_KNEE] += 0.5
    positions[20:23, [Keypoint.LEFT_HIP, Keypoint.RIGHT_HIP]] = np.nan
    fitted = BodyFitter(body).fit_joints(observations)
    assert compute_joint_errors_mm(body, fitted, truth).mean(axis=1).max() < 15


def test_joint_limits_prevent_knee_hyperextension():
    body, truth = make_body(), make_motion(5)
    truth.poses[:, SmplJoint.LEFT_KNEE] = -0.7, 0, 0
    observations, min_flexion_rad = observe_joints(body, truth), {}
    for joint_limits in (True, False):
        fitter = BodyFitter(body, settings=AnnotateSettings(joint_limits=joint_limits))
        poses = fitter.fit_joints(observations).poses
        min_flexion_rad[joint_limits] = poses[:, SmplJoint.LEFT_KNEE, 0].min()
    assert min_flexion_rad[False] < -0.4 < -0.25 < min_flexion_rad[True]


def test_smoothing_removes_jitter_and_preserves_a_fast_elbow_extension():
    body, truth = make_body(), make_motion(40)
    pulse = np.exp(-(((np.arange(40) - 20) / 3) ** 2))
    truth.poses[:, SmplJoint.LEFT_ELBOW] = 0
    truth.poses[:, SmplJoint.LEFT_ELBOW, 1] = -2.0 + 1.9 * pulse
    observations, errors_mm = observe_joints(body, truth, noise_m=0.015), {}
    for smoothing in (True, False):
        fitter = BodyFitter(body, settings=AnnotateSettings(smoothing=smoothing))
        errors_mm[smoothing] = compute_joint_errors_mm(body, fitter.fit_joints(observations), truth)
    assert errors_mm[True].mean() < 0.8 * errors_mm[False].mean()
    assert errors_mm[True][17:24, SmplJoint.LEFT_WRIST].mean() < 30


def test_surface_fit_compensates_for_exposure_lag():
    body, truth = make_body(clothing_m=0.01), make_motion(20)
    truth = replace(truth, translations=np.outer(truth.times_s - 0.3, [1.5, 0, 0]))
    clouds = observe_clouds(body, truth, lag_s=0.015)
    observations, errors_mm = replace(observe_joints(body, truth, 0.03), clouds=clouds), {}
    for exposure_times in (True, False):
        fitter = BodyFitter(body, settings=AnnotateSettings(exposure_times=exposure_times))
        fitted = fitter.fit_surface(observations, fitter.fit_joints(observations))
        errors_mm[exposure_times] = compute_joint_errors_mm(body, fitted, truth)[:-2].mean()
    assert errors_mm[True] < 4 < 15 < errors_mm[False]


def test_a_held_box_does_not_drag_the_hand():
    body, truth = make_body(), make_motion(6)
    posed, rng, clouds = pose_body(body, truth), np.random.default_rng(0), []
    hand, rotations = posed.joints[:, SmplJoint.RIGHT_HAND], posed.world_from_joint[:, -1]
    for cloud in observe_clouds(body, truth):
        local_m = rng.uniform((-0.2, -0.12, -0.1), (-0.02, -0.02, 0.1), (len(truth), 90, 3))
        box = hand[:, None] + local_m @ rotations.mT
        points = np.hstack([cloud.points, box])
        normals = np.hstack([cloud.normals, normalize_vectors(cloud.origin - box)])
        order = rng.permutation(points.shape[1])
        clouds.append(replace(cloud, points=points[:, order], normals=normals[:, order]))
    observations = replace(observe_joints(body, truth), clouds=tuple(clouds))
    fitter = BodyFitter(body)
    motion = fitter.fit_surface(observations, fitter.fit_joints(observations))
    assert compute_joint_errors_mm(body, motion, truth)[:, SmplJoint.RIGHT_HAND].mean() < 15
