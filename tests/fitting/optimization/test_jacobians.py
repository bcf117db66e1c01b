"""The analytic pose and shape Jacobians, compared with finite differences."""

import numpy as np
import pytest

from fitting.model.clothed_body import ClothedBody, PosedClothedBody
from fitting.model.markers import KEYPOINT_MARKERS
from fitting.model.skinning import POSE_PARAMETER_COUNT, SkinnedPoints, apply_pose_increments
from fitting.optimization.shape import ShapeJacobian
from fitting.optimization.solver import build_augmented_jacobian
from fitting.terms.base import ResidualBlock
from tests.fitting.synthetic import make_body, make_motion, pose_body


def select_vertex_subset(body):
    return SkinnedPoints(*(array[::7].copy() for array in vars(body.surface_points).values()))


POINT_FACTORIES = {
    "vertices": lambda body: body.surface_points,
    "vertex_subset": select_vertex_subset,
    "markers": lambda body: KEYPOINT_MARKERS.skinned_points,
    "bones": lambda body: KEYPOINT_MARKERS.skinned_points.build_difference_vectors(
        *KEYPOINT_MARKERS.segments.T
    ),
}


def make_random_block(points, rng):
    indices = rng.integers(len(points.bones), size=(1, 60))
    directions = rng.normal(size=(1, 60, 3))
    return ResidualBlock(points, indices, directions, np.zeros((1, 60)), np.zeros(1))


def project_on_directions(block, points, posed):
    positions = points.compute_positions(posed)[0, block.point_indices[0]]
    return (positions * block.directions[0]).sum(axis=1)


@pytest.mark.parametrize("kind", ["vertices", "markers", "bones"])
@pytest.mark.parametrize("pose_sigma_rad", [0.0, 0.8])
def test_pose_jacobian_matches_finite_differences(kind, pose_sigma_rad):
    rng, body = np.random.default_rng(3), make_body()
    pose = rng.normal(size=(1, 24, 3)) * pose_sigma_rad, rng.normal(size=(1, 3))
    block = make_random_block(POINT_FACTORIES[kind](body), rng)
    analytic = build_augmented_jacobian([(PosedClothedBody(body, np.arange(1), *pose), block)], 0)
    for column, step in enumerate(np.eye(POSE_PARAMETER_COUNT)[:, None] * 1e-6):
        forward, backward = (
            project_on_directions(
                block,
                block.points,
                body.shaped_body.with_pose(*apply_pose_increments(*pose, increment)),
            )
            for increment in (step, -step)
        )
        np.testing.assert_allclose(analytic[:, column], (forward - backward) / 2e-6, atol=1e-5)


@pytest.mark.parametrize("kind", ["vertices", "vertex_subset", "markers"])
def test_shape_jacobian_matches_finite_differences(kind):
    rng, body, motion = np.random.default_rng(4), make_body(), make_motion(1)
    build_points = POINT_FACTORIES[kind]
    block = make_random_block(build_points(body), rng)
    posed = PosedClothedBody(body, np.arange(1), motion.poses, motion.translations)
    analytic = ShapeJacobian(posed).compute_rows(block, 0)
    baseline = project_on_directions(block, block.points, posed.posed_body)
    for column, step in enumerate(np.eye(analytic.shape[1]) * 1e-4):
        perturbed = ClothedBody(body.model, body.betas + step[:10], step[10:34], step[34:])
        values = project_on_directions(block, build_points(perturbed), pose_body(perturbed, motion))
        np.testing.assert_allclose(analytic[:, column], (values - baseline) / 1e-4, atol=1e-4)
