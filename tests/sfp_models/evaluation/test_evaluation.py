"""Tests of the evaluation metrics and tables."""

import json

import numpy as np
import pytest

from fitting.model_files import load_body_model
from polarrig.geometry.transforms import make_rigid_transform, transform_points
from sfp_models.datasets.frames import load_labelled_frames
from sfp_models.evaluation import evaluate
from sfp_models.evaluation.metrics import compute_surface_error_mm
from sfp_models.inference.estimates import BodyEstimate
from sfp_models.inference.predictor import Predictor


def test_evaluate_prints_the_four_tables(run_cli, trained_run, sfp_set):
    arguments = "sfp", "evaluate", trained_run, sfp_set, "--frames", 1
    (scores,) = json.loads(run_cli(*arguments, "--json").output)
    output = run_cli(*arguments).output
    titles = "1. Normals", "2. Joints", "3. Joints", "4. Surface"
    for label in (*titles, "linear method", "mean pose", "20 joints / 24 joints", "Evaluating"):
        assert label in output
    for name in ("normals_deg", "linear_deg", "naked_surface_mm", "clothed_surface_mm"):
        assert f"{scores['figures'][name]:.2f}" in output


def test_joint_errors_separate_translation_from_pose(trained_run, sfp_set, monkeypatch):
    bodies = load_labelled_frames(sfp_set)[-1].bodies
    pose = bodies.poses[0].copy()
    pose[20] += 1  # Rotating a wrist moves only its hand, which the 20-joint metric excludes.
    translation = bodies.translations[0] + np.array([0, 0, 0.25])

    def estimate_perturbed_body(predictor, _estimate, gender):
        model = predictor.get_body_model(gender)
        return BodyEstimate(model, gender, bodies.betas[0], pose, translation)

    monkeypatch.setattr(Predictor, "estimate_body", estimate_perturbed_body)
    metrics = evaluate(trained_run, sfp_set, frames=1).figures
    assert metrics["true_translation_20_mm"] == pytest.approx(0, abs=0.01)
    assert 1 < metrics["true_translation_24_mm"] < 10
    assert metrics["predicted_translation_20_mm"] == pytest.approx(250, abs=0.01)


def test_surface_error_ignores_a_similarity_transform_but_not_shape():
    camera_from_model = make_rigid_transform(np.array([np.pi, 0, 0]), np.array([0.4, 0, 4]))
    vertices = transform_points(camera_from_model, load_body_model().template)
    motion = make_rigid_transform(np.array([0.05, 0.1, 0]), np.array([1, 0, 2]))
    assert compute_surface_error_mm(1.1 * transform_points(motion, vertices), vertices) < 3
    random_points = vertices.mean(0) + np.random.default_rng(0).normal(0, 0.3, (3000, 3))
    assert compute_surface_error_mm(random_points, vertices) > 100
