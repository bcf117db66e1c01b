"""The solver and its validation, on corners that are projected rather than detected."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.calibration import compute_camera_errors
from calibration.solve import solve_rig
from calibration.solver.bundle import (
    PARAMETERS_PER_CAMERA,
    BundleSolution,
    _apply_step,
    compute_jacobian,
)
from calibration.solver.lens import compute_round_trip_error_px
from calibration.target.observations import BoardObservations
from polarrig.board import DEFAULT_BOARD, CalibrationBoard
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors, transform_points
from simulation.board import generate_board_trajectory
from simulation.sensors.rig import build_phspd_rig

BOARD = CalibrationBoard.from_string(DEFAULT_BOARD)
TIMES_S = np.arange(0, 60, 1.0)
RIG = Rig(tuple(replace(c, depth_offset_m=-0.013 * (c.kind == "depth")) for c in build_phspd_rig()))
PAIR = Rig((RIG["color1"], RIG["color2"]))


def make_trajectory(rig):
    return generate_board_trajectory(rig, BOARD, 60, np.random.default_rng(0))


def simulate_observations(rig, trajectory=None, lags_s=None, noise_px=0.08):
    trajectory, rng = trajectory or make_trajectory(rig), np.random.default_rng(1)

    def project_corners(camera, time_s):
        pose = trajectory(time_s + (lags_s or {}).get(camera.name, 0))
        points = transform_points(pose, BOARD.corners)
        pixels, depths = (
            camera.project(points),
            transform_points(camera.camera_from_world, points)[:, 2],
        )
        visible = camera.contains_pixels(pixels) & (
            normalize_vectors(points - camera.position) @ pose[:3, 2] > 0.4
        )
        readings = depths - camera.depth_offset_m if camera.kind == "depth" else depths * np.nan
        return np.where(visible[:, None] & (visible.sum() >= 12), np.c_[pixels, readings], np.nan)

    corners, later_corners = (
        np.array([[project_corners(c, t + step) for c in rig] for t in TIMES_S])
        for step in (0, 1e-4)
    )
    rates = (later_corners - corners) / 1e-4
    corners += rng.normal(0, (noise_px, noise_px, 5e-4), corners.shape)
    uncalibrated = (
        replace(c, matrix=np.eye(3), camera_from_world=np.eye(4), depth_offset_m=0) for c in rig
    )
    return BoardObservations(
        BOARD, tuple(uncalibrated), np.arange(len(TIMES_S)), corners, rates
    ).select_cameras(range(len(rig.cameras)))


def test_given_rational_and_fisheye_lenses_are_kept():
    rational = np.array([0.33, -2.49, 0, 0, 1.45, 0.21, -2.3, 1.375])
    first = replace(PAIR["color1"], distortion=rational)
    second = replace(PAIR["color2"], distortion=np.array([0.05, -0.02, 0.004, 0]), fisheye=True)
    rig = Rig((first, second))
    solved = solve_rig(simulate_observations(rig), rig)
    assert not solved.report.failures
    assert solved.rig["color1"].distortion.tolist() == rational.tolist()
    assert solved.rig["color2"].fisheye
    expected_position = transform_points(first.camera_from_world, second.position)
    assert solved.rig["color2"].position == pytest.approx(expected_position, abs=0.002)


def test_the_jacobian_matches_finite_differences():
    observations = simulate_observations(PAIR).select_frames(slice(3))
    poses = np.array([make_trajectory(PAIR)(time_s) for time_s in TIMES_S[observations.frames]])
    solution = BundleSolution(PAIR.cameras, poses, np.zeros(2), np.array([0.002, -0.001]))
    analytic = compute_jacobian(solution, observations, 1)
    for column, step in enumerate(1e-6 * np.eye(analytic.shape[-1])):
        steps = np.r_[np.zeros(PARAMETERS_PER_CAMERA), step[6:]], np.tile(step[:6], (3, 1))
        difference = _apply_step(solution, *steps).compute_residuals_px(
            observations
        ) - solution.compute_residuals_px(observations)
        observed = np.isfinite(difference[:, 1])
        assert observed.any()
        np.testing.assert_allclose(
            analytic[..., column][observed], difference[:, 1][observed] / 1e-6, atol=0.01
        )


def test_seven_cameras_with_outliers_a_clock_lag_and_pairs_without_shared_views():
    observations = simulate_observations(RIG, lags_s={"color2": 0.015})
    names = np.array([camera.name for camera in RIG])
    first, third = (np.isin(names, [f"color{n}", f"depth{n}"]) for n in (1, 3))
    observations.corners[np.ix_(observations.visible[:, third].any(axis=1), first)] = np.nan
    observations.corners[
        np.random.default_rng(2).random(observations.corners.shape[:3]) < 0.02, :2
    ] += 1.5

    result = solve_rig(observations)
    position_mm, direction_deg, depth_direction_deg, offset_mm, *_ = compute_camera_errors(
        RIG, result.rig
    ).values()
    assert position_mm < 3 and direction_deg < 0.1 and depth_direction_deg < 0.2 and offset_mm < 2
    assert result.report.failures == ()
    assert "color2 exposes about 15 ms later than its timestamps." in result.report.notes
    assert result.rig.find_paired_camera(result.rig["depth2"]).name == "color2"


def test_the_result_is_deterministic():
    a, b = (
        solve_rig(simulate_observations(PAIR), PAIR).rig["color2"].camera_from_world
        for _ in range(2)
    )
    assert (a == b).all()


def test_distortion_stays_invertible_with_only_central_coverage():
    non_invertible = replace(
        RIG["color1"], distortion=np.array([0, 0.32, 0, 0, -0.89])
    )  # From PHSPD.
    observations = simulate_observations(Rig((non_invertible,)))
    central = np.abs(observations.corners[..., :2] - (960, 540)).max(axis=-1) < 400
    observations.corners[~central] = np.nan
    assert not compute_round_trip_error_px(non_invertible) < 10
    result = solve_rig(observations.select_frames(central.sum(axis=(1, 2)) >= 12))
    assert compute_round_trip_error_px(result.rig["color1"]) < 0.01
    assert result.report.cameras[0].rms_error_px < 0.3


def test_a_camera_that_rotates_during_the_recording_fails_validation():
    rotation = make_rigid_transform(np.radians([1, 0, 0]), np.zeros(3))
    rotated = replace(RIG["color2"], camera_from_world=rotation @ RIG["color2"].camera_from_world)
    observations, perturbed = (
        simulate_observations(PAIR),
        simulate_observations(Rig((RIG["color1"], rotated)), make_trajectory(PAIR)),
    )
    last_frames = np.intersect1d(observations.frames, perturbed.frames)[-20:]
    observations.corners[np.isin(observations.frames, last_frames)] = perturbed.corners[
        np.isin(perturbed.frames, last_frames)
    ]
    assert "has a reprojection error" in solve_rig(observations).report.failures[0]


def test_one_mistimed_image_is_excluded_and_validation_passes():
    observations = simulate_observations(PAIR)
    observations.corners[np.flatnonzero(observations.visible.all(axis=1))[9], 1, :, :2] += 40
    report = solve_rig(observations, PAIR).report
    assert report.failures == () and "mistimed or misdetected: 1 of" in report.notes[-1]


def test_depth_detects_a_wrong_board_size():
    observations = simulate_observations(Rig((RIG["color1"], RIG["depth1"])))
    with pytest.raises(PolarrigError, match=r"squares as 15[01] mm, not 156"):
        solve_rig(replace(observations, board=replace(BOARD, square_m=0.156)))


def test_a_board_in_one_plane_is_rejected():
    def slide_in_plane(time_s):
        position = [np.sin(time_s) * 0.6 - 0.5, 0, 1.4 + 0.3 * np.cos(time_s * 1.7)]
        return make_rigid_transform(np.radians([-90, 0, 0]), position)

    with pytest.raises(PolarrigError, match="one plane only"):
        solve_rig(simulate_observations(PAIR, slide_in_plane))


def test_a_camera_without_shared_views_is_named():
    observations = simulate_observations(Rig((*PAIR, RIG["color3"])))
    observations.corners[observations.visible[:, 2], :2] = np.nan
    with pytest.raises(PolarrigError, match="Nothing links color3 to color1, color2"):
        solve_rig(observations)
