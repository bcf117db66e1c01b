"""The depth cameras' errors and the subject's measurements, as parts of the shape solver."""

from copy import replace

import numpy as np
import pytest

from fitting.fitter import BodyFitter
from fitting.model.clothed_body import ClothedBody
from fitting.optimization.depth_bias import DepthBiases
from fitting.optimization.measurements import BodyMeasurements, compute_mass_kg
from fitting.optimization.shape import solve_shape_and_biases
from polarrig.geometry.transforms import normalize_vectors
from tests.fitting.synthetic import make_body, make_motion, observe_clouds, observe_joints

BODY, TRUTH = make_body(), make_motion(30)[::6]
FLOOR = np.array([0, 1, 0, 1.15])


@pytest.mark.parametrize("severity", [0, 1])
def test_camera_offsets_and_multipath_are_removed(severity):
    true_clouds = [replace(cloud, floor=FLOOR) for cloud in observe_clouds(BODY, TRUTH)]
    camera_offsets_m = np.array([[0.01, 0, 0.005], [-0.01, 0.008, 0], [0, -0.008, -0.005]])
    clouds = []
    for cloud, offset_m in zip(true_clouds, camera_offsets_m, strict=True):
        excess_m = 0.025 * np.exp(-(cloud.points[..., 1:2] + FLOOR[3]) / 0.25)
        errors_m = offset_m + excess_m * normalize_vectors(cloud.points - cloud.origin)
        clouds.append(replace(cloud, points=cloud.points + severity * errors_m))
    observations = replace(observe_joints(BODY, TRUTH), clouds=tuple(clouds))
    biases = BodyFitter(BODY).estimate_depth_biases(observations, TRUTH)
    for cloud, true_cloud in zip(clouds, true_clouds, strict=True):
        errors_m = biases.correct_cloud(cloud).points - true_cloud.points
        assert np.linalg.norm(errors_m, axis=-1).mean() < (0.004 if severity else 0.001)


def test_height_and_mass_constrain_the_shape():
    measurements = BodyMeasurements(BODY.stature_m + 0.03, 1.2 * compute_mass_kg(BODY.shaped_body))
    fitter = BodyFitter(ClothedBody.from_mean_shape(BODY.model))
    problem = fitter.build_problem(fitter.build_joint_terms(observe_joints(BODY, TRUTH)))
    body, _, _ = solve_shape_and_biases(
        [problem],
        [TRUTH],
        DepthBiases.from_clouds(()),
        3,
        optimize_betas=True,
        optimize_clothing=False,
        measurements=measurements,
    )
    assert body.stature_m == pytest.approx(measurements.height_m, abs=0.005)
    assert compute_mass_kg(body.shaped_body) == pytest.approx(measurements.mass_kg, rel=0.01)


def test_only_implausible_measurements_are_contradictions():
    height_m, mass_kg = BODY.stature_m, compute_mass_kg(BODY.shaped_body)
    assert BodyMeasurements(1.04 * height_m, 1.4 * mass_kg).find_contradiction(BODY) is None
    assert "height_m" in BodyMeasurements(height_m=0.9 * height_m).find_contradiction(BODY)
    assert "mass_kg" in BodyMeasurements(mass_kg=2.2 * mass_kg).find_contradiction(BODY)
