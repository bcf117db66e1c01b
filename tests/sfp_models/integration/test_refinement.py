"""Tests of depth refinement and of the deformation of a body to normals and silhouettes."""

import numpy as np
import pytest

from fitting.model_files import load_body_model
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors, transform_points
from sfp_models.integration.refinement import (
    deform_to_normals,
    deform_to_silhouette,
    refine_depth,
    upsample_mesh,
)
from simulation.sfp_samples import build_sample_camera

MODEL = load_body_model()
STANDING_VERTICES = transform_points(
    make_rigid_transform(np.array([np.pi, 0, 0]), np.array([0.4, 0, 4])), MODEL.template
)


def compute_depth_normals(depth, camera):
    down, right = np.gradient(depth[..., None] * camera.pixel_rays, axis=(0, 1))
    return normalize_vectors(np.cross(down, right))


def render_mask(vertices, camera):
    hits = cast_rays(camera, vertices, MODEL.faces)
    return hits.pad_to_image(hits.mask)


def test_normals_add_folds_to_a_slanted_plane_far_off_axis():
    camera = build_sample_camera(256).with_crop(200, 10, 48, 48)
    plane = 4 / (camera.pixel_rays @ [0.5, 0.3, 1])
    unchanged = refine_depth(plane, compute_depth_normals(plane, camera), camera)
    assert unchanged == pytest.approx(plane, abs=2e-4)
    folds = 0.004 * np.sin(np.arange(48) * 2 * np.pi / 10)[:, None]
    refined = refine_depth(plane, compute_depth_normals(plane + folds, camera), camera)
    assert np.std(refined - plane - folds) < 0.6 * np.std(folds)


def test_true_normals_reduce_the_error_to_the_clothed_mesh():
    camera, unclothed = build_sample_camera(256), upsample_mesh(MODEL, STANDING_VERTICES)
    outward = compute_vertex_normals(unclothed.vertices, unclothed.faces)
    folds = 0.004 * np.sin(unclothed.vertices[:, 1:2] * 2 * np.pi / 0.09)
    true_vertices = unclothed.vertices + folds * outward
    hits = cast_rays(camera, true_vertices, unclothed.faces)
    normals = hits.interpolate_image(compute_vertex_normals(true_vertices, unclothed.faces))
    normals = hits.pad_to_image(normalize_vectors(normals))
    clothed = deform_to_normals(MODEL, STANDING_VERTICES, normals, camera)
    front, back = outward[:, 2] < -0.8, outward[:, 2] > 0.8
    error_before, error_after = (
        (mesh.vertices - true_vertices)[front, 2].std() for mesh in (unclothed, clothed)
    )
    assert error_after < 0.8 * error_before
    assert np.median(np.abs(clothed.vertices - unclothed.vertices)[back]) < 2e-4


def test_thin_and_offset_body_is_deformed_to_the_silhouette():
    camera = build_sample_camera(256)
    inflated = STANDING_VERTICES + 0.015 * compute_vertex_normals(STANDING_VERTICES, MODEL.faces)
    true_mask = render_mask(inflated + np.array([0.02, 0, 0]), camera)
    deformed = deform_to_silhouette(MODEL, STANDING_VERTICES, true_mask, camera)
    error_before, error_after = (
        (render_mask(vertices, camera) ^ true_mask).sum()
        for vertices in (STANDING_VERTICES, deformed)
    )
    assert error_after < 0.35 * error_before


def test_body_outside_the_image_is_unchanged():
    camera, vertices = build_sample_camera(64), STANDING_VERTICES + np.array([9, 0, 0])
    vertices = deform_to_silhouette(MODEL, vertices, np.zeros((64, 64), bool), camera)
    clothed = deform_to_normals(MODEL, vertices, np.zeros((64, 64, 3)), camera)
    assert np.array_equal(clothed.vertices, upsample_mesh(MODEL, vertices).vertices)
