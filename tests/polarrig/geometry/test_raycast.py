"""Tests of the ray caster, with Open3D as the reference."""

from dataclasses import replace

import numpy as np
import open3d as o3d
import pytest

from fitting.model_files import load_body_model
from polarrig.geometry.camera import Camera
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import make_rigid_transform, transform_points

CAMERA = Camera(
    "test",
    "color",
    (320, 240),
    np.array([[260.0, 0, 155], [0, 262, 124], [0, 0, 1]]),
    make_rigid_transform(np.array([np.pi, 0.1, 0]), np.array([0, -0.3, 2.5])),
    np.array([-0.2, 0.06, 0.002, -0.001, 0]),
)


def render_open3d_depth(camera, vertices, faces):
    scene = o3d.t.geometry.RaycastingScene(nthreads=1)
    points = transform_points(camera.camera_from_world, vertices)
    scene.add_triangles(points.astype(np.float32), faces.astype(np.uint32))
    rays = np.dstack([np.zeros_like(camera.pixel_rays), camera.pixel_rays])
    return np.nan_to_num(scene.cast_rays(rays, nthreads=1)["t_hit"].numpy(), posinf=0)


@pytest.mark.parametrize("translation", [(0, 0, 0), (1.4, 0.6, 0), (0, 0.1, 2.1)])
def test_body_depth_matches_open3d_at_image_center_border_and_close_range(translation):
    model = load_body_model()
    hits = cast_rays(CAMERA, model.template + translation, model.faces, closed=True)
    expected = render_open3d_depth(CAMERA, model.template + translation, model.faces)
    assert hits.mask.sum() > 500
    assert (np.abs(hits.pad_to_image(hits.depth) - expected) > 2e-3).sum() < 0.002 * hits.mask.sum()


@pytest.mark.parametrize("seed", range(10))
def test_triangles_that_extend_behind_the_camera_match_open3d(seed):
    vertices = np.random.default_rng(seed).normal(0, 0.5 + seed / 3, (30, 3))
    faces = np.arange(30).reshape(-1, 3)
    hits = cast_rays(CAMERA, vertices, faces)
    expected = render_open3d_depth(CAMERA, vertices, faces)
    assert (~np.isclose(hits.pad_to_image(hits.depth), expected, rtol=2e-3)).mean() < 1e-3


def test_interpolated_points_project_back_to_their_pixels():
    model = load_body_model()
    hits = cast_rays(CAMERA, model.template, model.faces)
    pixels = CAMERA.project(hits.interpolate_image(model.template)[hits.mask])
    np.testing.assert_allclose(
        pixels, np.argwhere(hits.pad_to_image(hits.mask))[:, ::-1], atol=0.02
    )
    assert hits.depth.size < 0.5 * 320 * 240


def test_depth_test_keeps_only_the_nearest_of_many_layers():
    camera = replace(CAMERA, camera_from_world=np.eye(4))
    layer_depths = np.array([5, 3, 6, 2, 7, 4])
    vertices = np.concatenate(
        [z * np.array([[-9, -9, 1], [9, -9, 1], [0, 9, 1]]) for z in layer_depths]
    )
    hits = cast_rays(camera, vertices, np.arange(len(vertices)).reshape(-1, 3))
    assert (hits.face_map == layer_depths.argmin()).all()
    assert sorted(hits.pixel_indices) == list(range(320 * 240))
    np.testing.assert_allclose(
        hits.interpolate_at_hits(vertices), 2 * hits.gather_at_hits(camera.pixel_rays), atol=1e-3
    )


def test_shared_edges_are_watertight():
    camera = replace(CAMERA, camera_from_world=np.eye(4), distortion=np.zeros(5))
    square = np.array([[-9, -9, 1], [9, -9, 1], [0, 0, 1], [9, 9, 1], [-9, 9, 1]])
    hits = cast_rays(camera, square, np.array([[0, 1, 2], [1, 3, 2], [3, 4, 2], [4, 0, 2]]))
    np.testing.assert_allclose(hits.pad_to_image(hits.depth), 1)


@pytest.mark.parametrize("translation", [(0, 0, 5), (30, 0, 0), (np.nan, 0, 0)])
def test_mesh_outside_the_frustum_gives_an_empty_box(translation):
    model = load_body_model()
    hits = cast_rays(CAMERA, model.template + translation, model.faces)
    assert hits.box == (0, 0, 0, 0)
    assert not hits.pad_to_image(hits.interpolate_image(model.template)).any()
