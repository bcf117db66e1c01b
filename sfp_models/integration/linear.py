"""The linear baseline: height from one polarization image, without learning (Smith et al. 2016).

It assumes one distant light, uniform albedo and parallel rays, and it needs the person's mask.
"""

import cv2
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from polarrig import polarization
from polarrig.geometry.transforms import normalize_vectors
from polarrig.utils.arrays import BoolArray, FloatArray
from sfp_models.integration.grid import build_difference_matrix, find_neighbor_pairs

_SMOOTHNESS_WEIGHT = 0.3
_CONVEXITY_DECAY_PX = 2.0
"""The distance from the silhouette over which the convexity prior falls by a factor of e."""
_LIGHT_ITERATION_COUNT = 5


def estimate_normals_linearly(channels: FloatArray, mask: BoolArray) -> FloatArray:
    """Estimate normals by solving one sparse linear system for the surface's height.

    Args:
        channels: Calibrated polarization channels, shape (height, width, 4).
        mask: The person's pixels, shape (height, width).

    Returns:
        Unit normals towards the camera, shape (height, width, 3), which are 0 outside `mask`.
    """
    stokes = polarization.stokes(channels[mask])
    candidates = np.stack(polarization.compute_upward_normal(stokes), -1)
    intensity = stokes[:, 0] / 2
    distance_px = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5)
    outward = -np.stack(
        [cv2.Sobel(distance_px, -1, 1, 0)[mask], cv2.Sobel(distance_px, -1, 0, 1)[mask]], -1
    )
    convex_normals = candidates.copy()
    convex_normals[(convex_normals[:, :2] * outward).sum(1) < 0, :2] *= -1
    light = _estimate_light(convex_normals, intensity)
    light, shading = normalize_vectors(light), intensity / (np.linalg.norm(light) + 1e-6)

    dy, dyy = _build_derivative_matrices(mask, 0)
    dx, dxx = _build_derivative_matrices(mask, 1)
    # A normal is (dx, dy, -1) times the cosine of its zenith, which keeps every row bounded.
    x, y, cos_zenith = candidates[:, 0], candidates[:, 1], -candidates[:, 2]
    convexity_weight = np.exp(-distance_px[mask] / _CONVEXITY_DECAY_PX)
    diagonal = sparse.diags_array
    equations = [
        # The gradient is parallel to the direction of polarization.
        (diagonal(y) @ dx - diagonal(x) @ dy, 0),
        # The shading is Lambertian.
        (diagonal(cos_zenith) @ (light[0] * dx + light[1] * dy), shading + cos_zenith * light[2]),
        # The surface is convex near the silhouette.
        (diagonal(convexity_weight * cos_zenith) @ dx, convexity_weight * convex_normals[:, 0]),
        (diagonal(convexity_weight * cos_zenith) @ dy, convexity_weight * convex_normals[:, 1]),
        (_SMOOTHNESS_WEIGHT * (dxx + dyy), 0),
    ]
    pixel_count = len(x)
    matrix = sparse.vstack([block for block, _ in equations])
    targets = np.concatenate([np.broadcast_to(values, pixel_count) for _, values in equations])
    system = matrix.T @ matrix + 1e-8 * sparse.eye_array(pixel_count)
    heights = spsolve(system.tocsc(), matrix.T @ targets)
    normals = np.zeros((*mask.shape, 3), np.float32)
    normals[mask] = normalize_vectors(
        np.stack([dx @ heights, dy @ heights, -np.ones(pixel_count)], -1)
    )
    return normals


def _estimate_light(normals: FloatArray, intensity: FloatArray) -> FloatArray:
    """Estimate the light vector times the albedo, alternating with each pixel's candidate."""
    for _ in range(_LIGHT_ITERATION_COUNT):
        light = np.linalg.lstsq(normals, intensity)[0]
        flipped = normals * [-1, -1, 1]
        should_flip = np.abs(flipped @ light - intensity) < np.abs(normals @ light - intensity)
        normals = np.where(should_flip[:, None], flipped, normals)
    return light


def _build_derivative_matrices(
    mask: BoolArray, axis: int
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the first derivative, one-sided at the silhouette, and the second, zero there."""
    differences = build_difference_matrix(int(mask.sum()), *find_neighbor_pairs(mask, axis))
    neighbor_counts = abs(differences).sum(0)
    averaging = sparse.diags_array(1 / np.maximum(neighbor_counts, 1)) @ abs(differences).T
    interior = sparse.diags_array(1.0 * (neighbor_counts == 2))
    return averaging @ differences, interior @ differences.T @ differences
