"""The alignment of depth clouds with each other, and with the polarization image."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import KDTree

from annotate.reconstruction.body_cloud import BodyPointCloud
from annotate.reconstruction.cloud_alignment import SurfaceObservation, estimate_cloud_biases
from annotate.reconstruction.masks import render_silhouette
from annotate.reconstruction.registration import EdgeProfiles, register_surface
from fitting.model_files import load_body_model
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import make_rigid_transform
from tests.annotate.synthetic_keypoints import RIG


@pytest.fixture(scope="module")
def body():
    pose = np.zeros((24, 3))
    pose[0, 0] = np.pi / 2
    return load_body_model().with_shape(np.zeros(10)).with_pose(pose, np.array([0, 0, 1.2]))


def render_depth_m(camera, vertices, faces):
    hits = cast_rays(camera, vertices, faces, closed=True)
    return hits.pad_to_image(np.where(hits.mask, hits.depth, 0)[..., None])[..., 0]


def register_images(camera, images, vertices, body):
    silhouette = render_silhouette(camera, vertices, body.shaped.model)
    distance_m = np.linalg.norm(body.joints[0] - camera.position)
    channels = (np.dstack([image] * 4) for image in images)
    profiles = [EdgeProfiles.from_image(camera, each, silhouette, distance_m) for each in channels]
    return register_surface(camera, profiles)


@pytest.mark.parametrize("shrinkage_m", [0, 0.008])
def test_a_thin_and_shifted_surface_is_registered_to_the_image(body, shrinkage_m):
    camera, faces = RIG["polar"], body.shaped.model.faces
    clothed = body.vertices + 0.01 * compute_vertex_normals(body.vertices, faces)
    image = np.where(render_depth_m(camera, clothed, faces) > 0, 160, 60).astype(np.uint8)
    thin = clothed - shrinkage_m * compute_vertex_normals(body.vertices, faces)
    matrix = camera.matrix + np.outer((7, -4, 0), (0, 0, 1))
    registration = register_images(replace(camera, matrix=matrix), [image], thin, body)
    np.testing.assert_allclose(registration.camera.matrix, camera.matrix, atol=0.7)
    assert registration.inflation_m == pytest.approx(shrinkage_m, abs=0.002)


def test_an_image_without_edges_gives_no_registration_and_spoils_no_other(body):
    camera = RIG["polar"].without_distortion()
    is_body = render_depth_m(camera, body.vertices, body.shaped.model.faces) > 0
    image = np.where(is_body, 160, 60).astype(np.uint8)
    noise = np.random.default_rng(0).normal(60, 2, image.shape).astype(np.uint8)
    shifted = replace(camera, matrix=camera.matrix + np.outer((7, -4, 0), (0, 0, 1)))
    for featureless in (np.full_like(image, 60), noise):
        assert register_images(shifted, [featureless], body.vertices, body) is None
        registration = register_images(shifted, [featureless, image], body.vertices, body)
        np.testing.assert_allclose(registration.camera.matrix, camera.matrix, atol=0.7)


@pytest.mark.parametrize("thickness_m", [0, 0.03])
def test_depth_points_are_matched_to_their_nearest_vertices(body, thickness_m):
    camera, clothed = RIG["depth1"], body.vertices + thickness_m * body.vertex_normals
    depth_m = render_depth_m(camera, clothed, body.shaped.model.faces)
    matched = BodyPointCloud.from_depth_image(camera, depth_m, None, body, body)
    points = matched.cloud.points.T
    assert len(points) > 0.95 * (depth_m > 0).sum()
    distances_m = np.linalg.norm(points - body.vertices[matched.vertex_indices], axis=1)
    assert np.quantile(distances_m - KDTree(body.vertices).query(points)[0], 0.95) < 0.005


def test_a_body_out_of_view_has_no_points_and_no_silhouette(body):
    camera = RIG["depth1"]
    for offset_m in 2 * (camera.position - body.joints[0]), 20 * camera.world_from_camera[:3, 0]:
        moved = replace(body, joints=body.joints + offset_m)
        depth_m = np.full(camera.size[::-1], 2, np.float32)
        assert not BodyPointCloud.from_depth_image(
            camera, depth_m, None, moved, moved
        ).cloud.rows.size
        assert not render_silhouette(camera, moved.vertices, body.shaped.model).values.any()


def test_the_clouds_of_displaced_cameras_are_moved_back_onto_the_body(body):
    offsets_m, clouds = [(0.008, 0, -0.006), (0, 0.008, 0.006), (-0.008, -0.008, 0)], {}
    for camera, offset_m in zip(RIG.get_cameras_of_kind("depth"), offsets_m, strict=True):
        depth_m = render_depth_m(camera, body.vertices, body.shaped.model.faces)
        error = make_rigid_transform(np.zeros(3), np.array(offset_m))
        displaced = replace(camera, camera_from_world=camera.camera_from_world @ error)
        clouds[displaced] = BodyPointCloud.from_depth_image(displaced, depth_m, None, body, body)
    frame = SurfaceObservation(body, clouds, None)
    corrected = frame.correct_clouds(estimate_cloud_biases([frame] * 3))
    for before, after, offset_m in zip(clouds.values(), corrected, offsets_m, strict=True):
        corrections_m = after.cloud.points - before.cloud.points
        np.testing.assert_allclose(corrections_m.mean(axis=1), offset_m, atol=0.004)
