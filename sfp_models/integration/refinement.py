"""Refinement of an unclothed body into a clothed mesh by estimated normals (Nehab et al. 2005).

Vertices are in metres in the camera's frame, with shape (n, 3).
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import cg

from fitting.model.body import BodyModel
from polarrig.geometry.camera import Camera
from polarrig.geometry.mesh import build_laplacian_matrix, compute_vertex_normals, subdivide_faces
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray
from sfp_models.integration.banded import BandedMatrix
from sfp_models.integration.grid import build_difference_matrix, find_neighbor_pairs

# The weights of Zou et al. 2020.
_NORMAL_WEIGHT = 1.0
_DEPTH_WEIGHT = 0.06
_SMOOTHNESS_WEIGHT = 0.55

_SILHOUETTE_ITERATION_COUNT = 3
_SILHOUETTE_STIFFNESS = 3.0
_MAX_SILHOUETTE_DISTANCE_M = 0.08
_MIN_SILHOUETTE_COSINE = 0.8
_MAX_DEPTH_SLOPE = 5.0
"""A steeper slope between two pixels is an occlusion boundary, such as one limb before another."""
_VISIBILITY_TOLERANCE_M = 0.02
_RELATIVE_TOLERANCE = 3e-3
"""Of the linear systems' residuals. Offsets are a few centimetres, so this is ample."""
_ANCHOR_WEIGHT = 0.01
"""The weight that holds a vertex without a target in position. A vertex's target has weight 1."""


@dataclass(frozen=True, eq=False)
class BodyMesh:
    """A triangle mesh of a body, clothed or not."""

    vertices: FloatArray
    faces: IntArray


class _Subdivision(NamedTuple):
    faces: IntArray
    fine_from_coarse: sparse.csr_array
    laplacian: sparse.csr_array
    coarse_stiffness: BandedMatrix


def upsample_mesh(model: BodyModel, vertices: FloatArray) -> BodyMesh:
    """Subdivide each face of `model`, posed at `vertices`, into four."""
    subdivision = _get_subdivision(model)
    return BodyMesh(subdivision.fine_from_coarse @ vertices, subdivision.faces)


def deform_to_silhouette(
    model: BodyModel, vertices: FloatArray, mask: BoolArray, camera: Camera
) -> FloatArray:
    """Move vertices parallel to the image plane until the body fills the person's silhouette.

    Normals determine only relative depth. This step recovers the width of the clothing, and aligns
    the body with the pixels whose normals will deform it.

    Args:
        model: The body model, which supplies the faces.
        vertices: The posed body's vertices.
        mask: The person's pixels, shape (height, width).
        camera: The camera of `mask`.

    Returns:
        The moved vertices.
    """
    signed_distance_px = _compute_signed_distance_px(mask)
    gradient_images = np.gradient(cv2.GaussianBlur(signed_distance_px, None, 1.0))[::-1]
    stiffness = _get_subdivision(model).coarse_stiffness
    for _ in range(_SILHOUETTE_ITERATION_COUNT):
        hits = cast_rays(camera, vertices, model.faces)
        body_signed_distance_px = _compute_signed_distance_px(hits.pad_to_image(hits.mask))
        coordinates = np.nan_to_num(camera.project(vertices), nan=-1).T[::-1]
        body_distance_px, distance_px, *gradient = (
            ndimage.map_coordinates(image, coordinates, order=1, cval=np.nan)
            for image in (body_signed_distance_px, signed_distance_px, *gradient_images)
        )
        outward = normalize_vectors(np.transpose(gradient))
        distance_m = distance_px * vertices[:, 2] / camera.focal_px
        normals = compute_vertex_normals(vertices, model.faces)
        # A vertex has a target if it is on the body's own silhouette, and near a part of the
        # person's silhouette that faces the same direction.
        has_target = (
            (body_distance_px > -1)
            & ((normals[:, :2] * outward).sum(1) > _MIN_SILHOUETTE_COSINE)
            & (np.abs(distance_m) < _MAX_SILHOUETTE_DISTANCE_M)
        )
        targets = np.where(has_target[:, None], -distance_m[:, None] * outward, 0)
        offsets_xy = stiffness.solve_with_diagonal(np.where(has_target, 1, _ANCHOR_WEIGHT), targets)
        vertices = vertices + offsets_xy @ np.eye(2, 3)
    return vertices


def deform_to_normals(
    model: BodyModel, vertices: FloatArray, normals: FloatArray, camera: Camera
) -> BodyMesh:
    """Upsample a body, and move its vertices along their rays to match a normal map.

    Args:
        model: The body model, which supplies the faces.
        vertices: The posed body's vertices.
        normals: Camera-frame normals, shape (height, width, 3), which are 0 outside the person.
        camera: The camera of `normals`.
    """
    hits = cast_rays(camera, vertices, model.faces)
    base_depth, mesh = hits.pad_to_image(hits.depth), upsample_mesh(model, vertices)
    depth_change = refine_depth(base_depth, normals, camera) - base_depth
    pixels = np.nan_to_num(camera.project(mesh.vertices), nan=-1)
    columns, rows = np.rint(pixels.clip(0, np.array(camera.size) - 1)).astype(int).T
    depths = mesh.vertices[:, 2]
    is_frontmost = np.abs(depths - base_depth[rows, columns]) < _VISIBILITY_TOLERANCE_M
    visible = camera.contains_pixels(pixels) & is_frontmost
    # Smoothing the offsets preserves the mesh's own detail, and fades them out on the hidden side.
    weights = sparse.diags_array(np.where(visible, 1, _ANCHOR_WEIGHT))
    system = _get_subdivision(model).laplacian + weights
    offsets = _solve_system(system, visible * depth_change[rows, columns])
    return BodyMesh(mesh.vertices * (1 + offsets / depths)[:, None], mesh.faces)


def refine_depth(base_depth: FloatArray, normals: FloatArray, camera: Camera) -> FloatArray:
    """Compute the depth image that minimizes equation 5 of the paper's supplement.

    Args:
        base_depth: Depth in metres, shape (height, width). Pixels that are 0 stay 0.
        normals: Camera-frame normals, shape (height, width, 3).
        camera: The camera of both images.
    """
    mask = base_depth > 0
    depths, rays, normals = base_depth[mask].astype(float), camera.pixel_rays[mask], normals[mask]
    start, end = np.hstack([find_neighbor_pairs(mask, axis) for axis in (0, 1)])
    max_step_m = _MAX_DEPTH_SLOPE * depths[start] / camera.focal_px
    is_continuous = np.abs(depths[end] - depths[start]) < max_step_m
    start, end = start[is_continuous], end[is_continuous]
    # Equations 7 and 8 are the tangent between two adjacent points, each its depth times its ray.
    edge_normals = (normals[start] + normals[end]) / 2
    ray_projections = ((edge_normals * rays[pixels]).sum(1) for pixels in (start, end))
    tangent_errors = build_difference_matrix(len(depths), start, end, *ray_projections)
    differences = build_difference_matrix(len(depths), start, end)
    normal_term = _NORMAL_WEIGHT * tangent_errors.T @ tangent_errors
    depth_term = _DEPTH_WEIGHT * sparse.diags_array(np.square(rays).sum(1) ** 2)
    # Smoothness applies to the change in depth. Applied to the depth itself, as the supplement
    # prints it, it flattens every limb.
    system = normal_term + depth_term + _SMOOTHNESS_WEIGHT * differences.T @ differences
    refined = np.zeros_like(base_depth)
    refined[mask] = depths + _solve_system(system, -normal_term @ depths)
    return refined


@lru_cache(maxsize=4)
def _get_subdivision(model: BodyModel) -> _Subdivision:
    faces, fine_from_coarse = subdivide_faces(model.faces)
    stiffness = BandedMatrix(_SILHOUETTE_STIFFNESS * build_laplacian_matrix(model.faces))
    return _Subdivision(faces, fine_from_coarse, build_laplacian_matrix(faces), stiffness)


def _compute_signed_distance_px(mask: BoolArray) -> FloatArray:
    """Return each pixel's distance from the boundary of `mask`, which is negative inside."""
    inside, outside = (
        cv2.distanceTransform(region.view(np.uint8), cv2.DIST_L2, 5) for region in (mask, ~mask)
    )
    return np.where(mask, 0.5 - inside, outside - 0.5).clip(-1e3, 1e3)


def _solve_system(system: sparse.csr_array, right_hand_side: FloatArray) -> FloatArray:
    matrix, vector = system.tocsr().astype(np.float32), right_hand_side.astype(np.float32)
    return cg(matrix, vector, rtol=_RELATIVE_TOLERANCE, maxiter=300)[0]
