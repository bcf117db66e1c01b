"""The shape solver, on synthetic point clouds."""

from copy import replace

import numpy as np
import pytest

from fitting.fitter import BodyFitter
from fitting.model.clothed_body import ClothedBody
from fitting.model.relief import RELIEF_PARAMETER_COUNT
from fitting.model_files import load_body_model
from fitting.optimization.shape import solve_shape
from fitting.optimization.shape_limits import MAX_BETA_DEVIATION, compute_shape_distance
from tests.fitting.synthetic import (
    make_body,
    make_motion,
    observe_clouds,
    observe_joints,
    pose_body,
)


def test_clothing_is_not_fitted_as_body_shape():
    body, truth = make_body(seed=7, clothing_m=0.012), make_motion(60)[::4]
    observations = replace(observe_joints(body, truth, 0.01), clouds=observe_clouds(body, truth))
    errors_mm = {}
    for optimize_clothing in (True, False):
        fitter = BodyFitter(ClothedBody.from_mean_shape(body.model))
        motion = fitter.fit_joints(observations)
        for kernel_scale_m in (0.06, 0.03):
            terms = fitter.build_joint_terms(observations)
            terms += fitter.build_surface_terms(observations, 1.0, kernel_scale_m)
            fitted_body, (motion,) = solve_shape(
                [fitter.build_problem(terms)], [motion], 4, optimize_clothing=optimize_clothing
            )
            fitter = replace(fitter, clothed_body=fitted_body)
        differences = pose_body(fitted_body, motion).vertices - pose_body(body, truth).vertices
        errors_mm[optimize_clothing] = 1000 * np.linalg.norm(differences, axis=-1).mean()
    assert errors_mm[True] < 6 < 10 < errors_mm[False]


def fit_shape(body):
    """Return the betas that are fitted, from the mean shape, to the joints and clouds of `body`."""
    truth = make_motion(60)[::12]
    observations = replace(observe_joints(body, truth), clouds=observe_clouds(body, truth))
    fitter = BodyFitter(ClothedBody.from_mean_shape(load_body_model()))
    terms = fitter.build_joint_terms(observations)
    terms += fitter.build_surface_terms(observations, 1.0, 0.06)
    motion = fitter.fit_joints(observations)
    return solve_shape([fitter.build_problem(terms)], [motion], 6, optimize_clothing=False)[0].betas


def test_betas_stay_in_bounds_against_the_data_and_are_then_implausible():
    model, betas = load_body_model(), np.array([0, 0, 7, 0, 0, 0, 7, -6, 0, -6.0])
    fitted_betas = fit_shape(ClothedBody(model, betas, np.zeros(24)))
    assert np.abs(fitted_betas).max() == pytest.approx(MAX_BETA_DEVIATION, abs=0.01)
    assert compute_shape_distance(model, fitted_betas) > 6


def test_a_child_is_fitted_beyond_the_adult_bounds_and_is_plausible():
    model = load_body_model()
    child_model = replace(model, template=0.65 * model.template)
    betas = fit_shape(ClothedBody.from_mean_shape(child_model))
    height_m = np.ptp(model.with_shape(betas).vertices[:, 1])
    assert height_m == pytest.approx(np.ptp(child_model.template[:, 1]), abs=0.06)
    assert compute_shape_distance(model, betas) < 6


def test_the_end_of_a_sleeve_is_fitted_as_relief():
    body, truth = make_body(seed=7, clothing_m=0.012), make_motion(60)[::10]
    relief = np.zeros(RELIEF_PARAMETER_COUNT)
    relief[:3] = 2
    body = replace(body, relief=relief)
    observations = replace(observe_joints(body, truth), clouds=observe_clouds(body, truth))
    fitter = BodyFitter(ClothedBody(body.model, body.betas, body.clothing_m))
    terms = fitter.build_joint_terms(observations)
    terms += fitter.build_surface_terms(observations, 1.0, 0.03)
    fitted_body, _ = solve_shape([fitter.build_problem(terms)], [truth], 3, optimize_clothing=True)
    is_sleeve = body.thickness_m > 0.02
    assert is_sleeve.sum() > 100
    assert np.abs(fitted_body.thickness_m - body.thickness_m)[is_sleeve].mean() < 0.002
