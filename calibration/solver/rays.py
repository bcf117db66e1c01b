"""Triangulation of points from the rays of several cameras."""

from collections.abc import Sequence

import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray

MIN_PARALLAX_DEG = 10.0
"""Rays that are closer to parallel, as from one Kinect's two lenses, do not determine the range."""
MAX_ERROR_M = 0.15
"""A joint's error is truncated here, which limits the influence of outliers."""


def compute_world_rays(cameras: Sequence[Camera], pixels: FloatArray) -> FloatArray:
    """Return unit directions in the world, shape (frames, cameras, points, 3).

    Args:
        cameras: Calibrated cameras.
        pixels: Shape (frames, cameras, points, 2). A NaN pixel gives a NaN direction.
    """
    rays = [
        camera.compute_world_rays(np.nan_to_num(pixels[:, index]))
        for index, camera in enumerate(cameras)
    ]
    return np.where(np.isnan(pixels[..., :1]), np.nan, np.stack(rays, axis=1))


def intersect_rays(origins: FloatArray, rays: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the points with the least weighted squared distance to the rays.

    Args:
        origins: Camera positions, shape (cameras, 3).
        rays: Unit directions, shape (frames, cameras, points, 3), NaN where unobserved.
        weights: Broadcastable to (frames, cameras, points).

    Returns:
        Shape (frames, points, 3), with NaN where the parallax is below `MIN_PARALLAX_DEG`.
    """
    weights = np.where(np.isnan(rays[..., 0]), 0, weights)
    weights = weights / (weights.sum(axis=1, keepdims=True) + 1e-300)
    rays = np.where(weights[..., None] > 0, rays, 0).swapaxes(1, 2)
    weights = weights.swapaxes(1, 2)
    weighted_rays = (rays * weights[..., None]).swapaxes(2, 3)
    normal_matrices = (1 + 1e-12) * np.eye(3) - weighted_rays @ rays
    origin_ranges = np.einsum("fpci,ci->fpc", rays, origins)[..., None]
    right_side = (weights @ origins)[..., None] - weighted_rays @ origin_ranges
    points = np.linalg.solve(normal_matrices, right_side)[..., 0]
    is_pair = (weights[..., None] > 0) & (weights[..., None, :] > 0)
    cosines = np.abs(rays @ rays.swapaxes(2, 3)).min(axis=(2, 3), where=is_pair, initial=1)
    return np.where(cosines[..., None] < np.cos(np.radians(MIN_PARALLAX_DEG)), points, np.nan)


def compute_ray_residuals(origins: FloatArray, rays: FloatArray) -> FloatArray:
    """Return the vector in metres from each ray to its triangulated joint.

    Args:
        origins: Camera positions, shape (views, 3).
        rays: Shape (frames, views, joints, 3), NaN where undetected.

    Returns:
        The shape of `rays`, with NaN where the joint is undetected or not triangulated.
    """
    offsets = intersect_rays(origins, rays, np.ones(1))[:, None] - origins[:, None]
    ranges_m = np.einsum("fvjk,fvjk->fvj", offsets, rays).clip(min=0)
    return offsets - ranges_m[..., None] * rays


def compute_joint_errors_m(origins: FloatArray, rays: FloatArray) -> FloatArray:
    """Estimate the rays' standard deviation at each joint, shape (frames, joints), or NaN.

    It does not depend on the number of views, and is truncated at `MAX_ERROR_M`.
    """
    squares_m2 = np.square(compute_ray_residuals(origins, rays)).sum(axis=-1)
    degrees_of_freedom = 2.0 * np.isfinite(squares_m2).sum(axis=1) - 3
    degrees_of_freedom[degrees_of_freedom < 1] = np.nan
    return np.minimum(np.sqrt(np.nansum(squares_m2, axis=1) / degrees_of_freedom), MAX_ERROR_M)
