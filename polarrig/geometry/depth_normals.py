"""Surface normals estimated from a depth image.

Normals are estimated per depth image and merged afterwards. Merging the points first would turn
the sensors' depth biases of a few millimetres into steps in the surface.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import float32, njit

from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import transform_points
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_PLANE_SIGMA_M = 0.008
"""Gaussian scale of the plane fit. Smaller values fit sensor noise; larger ones flatten folds."""
_PLANE_SIGMA_RANGE_PX = (0.7, 4)
_MAX_NEIGHBOR_DISTANCE_M = 0.04
"""Nearby pixels whose points are further apart belong to different surfaces."""


@dataclass(frozen=True, eq=False)
class OrientedPointCloud:
    """Points and normals from one depth image, with one entry per selected pixel.

    The vectors are float32 with the points along the last axis, so that loops over them vectorize.

    Attributes:
        rows: Pixel rows in row-major order of the pixels, shape (points,).
        columns: Pixel columns, shape (points,).
        points: World coordinates in metres, shape (3, points).
        normals: Outward unit normals in the world frame, shape (3, points).
        weights: Confidence of each normal, shape (points,). It is 1 in the interior of a surface
            that faces the camera, and 0 where no plane could be fitted.
        point_spacing_m: Distance between adjacent points on such a surface.
    """

    rows: IntArray
    columns: IntArray
    points: FloatArray
    normals: FloatArray
    weights: FloatArray
    point_spacing_m: float

    @classmethod
    def from_depth(cls, camera: Camera, depth_m: FloatArray, mask: BoolArray) -> Self:
        """Unproject the pixels in `mask` that have a depth reading, and estimate their normals."""
        rows, columns, points = unproject_masked_pixels(camera, depth_m, mask & (depth_m > 0))
        points_world = transform_points(camera.world_from_camera, points)
        return cls.from_points(camera, rows, columns, points_world.T)

    @classmethod
    def from_points(
        cls, camera: Camera, rows: IntArray, columns: IntArray, points: FloatArray
    ) -> Self:
        """Estimate normals by fitting a plane to each pixel's neighborhood.

        Args:
            camera: The depth camera.
            rows: Pixel rows in row-major order of the pixels, shape (points,).
            columns: Pixel columns, shape (points,).
            points: World coordinates in metres, shape (3, points). They need not lie on their
                pixels' rays, so they may be corrected or warped beforehand.
        """
        points = np.ascontiguousarray(points, np.float32)
        offsets_m = points - camera.position[:, None].astype(np.float32)
        distance_m = float(np.linalg.norm(offsets_m[:, ::16].mean(axis=1))) if len(rows) else 1.0
        point_spacing_m = distance_m / camera.focal_px
        sigma_px = np.clip(_PLANE_SIGMA_M / point_spacing_m, *_PLANE_SIGMA_RANGE_PX)
        radius_px = int(1.5 * sigma_px + 0.5)
        kernel = np.exp(-0.5 * (np.arange(-radius_px, radius_px + 1) / sigma_px) ** 2)
        line_stride = max(camera.size) + radius_px
        normals, weights = _fit_local_planes(
            offsets_m,
            (rows * line_stride + columns).astype(np.int32),
            (columns * line_stride + rows).astype(np.int32),
            np.argsort(columns.astype(np.uint16), kind="stable"),
            (kernel / kernel.sum()).astype(np.float32),
            max(_MAX_NEIGHBOR_DISTANCE_M, 4 * point_spacing_m),
        )
        return cls(rows, columns, points, normals, weights, point_spacing_m)


def unproject_masked_pixels(
    camera: Camera, depth_m: FloatArray, mask: BoolArray
) -> tuple[IntArray, IntArray, FloatArray]:
    """Convert the pixels of `depth_m` that `mask` selects to 3D points.

    Returns:
        The pixels' rows and columns, and their points in the camera frame, shape (points, 3).
    """
    flat_indices = np.flatnonzero(mask)
    rays = camera.pixel_rays.reshape(-1, 3).take(flat_indices, 0)
    return *np.divmod(flat_indices, camera.size[0]), rays * depth_m.take(flat_indices)[:, None]


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _fit_local_planes(
    points: FloatArray,
    row_major_keys: IntArray,
    column_major_keys: IntArray,
    column_order: IntArray,
    kernel: FloatArray,
    max_distance_m: float,
) -> tuple[FloatArray, FloatArray]:
    """Return the normals and confidences of `points`, which are relative to the camera's position.

    Lines are fitted along the rows, and then along the columns. Their slopes span the plane.
    """
    mean_filter, slope_filter, row_coverages = _build_line_filters(
        points, row_major_keys, kernel, max_distance_m
    )
    means = _permute_points(_apply_filter(mean_filter, points), column_order)
    row_slopes = _permute_points(_apply_filter(slope_filter, points), column_order)
    row_coverages = _permute_points(row_coverages, column_order)
    mean_filter, slope_filter, coverages = _build_line_filters(
        means, column_major_keys[column_order], kernel, max_distance_m
    )
    coverages *= _apply_filter(mean_filter, row_coverages)
    u, v = _apply_filter(mean_filter, row_slopes), _apply_filter(slope_filter, means)
    planes = np.empty((4, points.shape[1]), np.float32)
    for p in range(points.shape[1]):
        x, y = v[1, p] * u[2, p] - v[2, p] * u[1, p], v[2, p] * u[0, p] - v[0, p] * u[2, p]
        z = v[0, p] * u[1, p] - v[1, p] * u[0, p]
        scale = float32(coverages[0, p] > 1e-3) / np.sqrt(x * x + y * y + z * z + float32(1e-30))
        distance_m = np.sqrt(means[0, p] ** 2 + means[1, p] ** 2 + means[2, p] ** 2)
        view_cosine = -(x * means[0, p] + y * means[1, p] + z * means[2, p]) * scale / distance_m
        index = np.uint32(column_order[p])
        planes[0, index], planes[1, index], planes[2, index] = x * scale, y * scale, z * scale
        planes[3, index] = max(view_cosine, float32(0)) * coverages[0, p]
    return planes[:3], planes[3]


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _build_line_filters(
    points: FloatArray, keys: IntArray, kernel: FloatArray, max_distance_m: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the weights with which each point's neighbors on its own surface regress a line.

    Args:
        points: Shape (3, points), in ascending order of `keys`.
        keys: Pixel numbers that are consecutive along an image line, and not between lines.
        kernel: The weights of a complete neighborhood, shape (taps,), with a sum of 1.
        max_distance_m: A neighbor that is further away has no weight.

    Returns:
        The filters for the mean and for the unnormalized slope, each of shape (taps, points), and
        the neighbors' scatter relative to a complete neighborhood, shape (1, points).
    """
    radius, count = len(kernel) // 2, points.shape[1]
    weights = np.zeros((len(kernel), count), np.float32)
    weights[radius] = kernel[radius]
    for offset in range(1, radius + 1):
        forward, backward = weights[radius + offset], weights[radius - offset, offset:]
        for p in range(count - offset):
            q = np.uint64(p + offset)
            x, y = points[0, q] - points[0, p], points[1, q] - points[1, p]
            is_near = x * x + y * y + (points[2, q] - points[2, p]) ** 2 < float32(
                max_distance_m**2
            )
            forward[p] = kernel[radius + offset] * (is_near & (keys[q] - keys[p] == offset))
        for p in range(count - offset):
            backward[p] = forward[p]
    totals, moments = np.zeros(count, np.float32), np.zeros(count, np.float32)
    for tap in range(len(kernel)):
        for p in range(count):
            totals[p] += weights[tap, p]
            moments[p] += weights[tap, p] * float32(tap - radius)
    slopes, coverages = np.empty_like(weights), np.zeros((1, count), np.float32)
    scale = float32(1 / (kernel * np.arange(-radius, radius + 1) ** 2).sum())
    for tap in range(len(kernel)):
        for p in range(count):
            inverse_total = float32(1) / totals[p]
            deviation = float32(tap - radius) - moments[p] * inverse_total
            slopes[tap, p] = weights[tap, p] * deviation
            coverages[0, p] += slopes[tap, p] * deviation * scale
            weights[tap, p] *= inverse_total
    return weights, slopes, coverages


@njit(cache=True, nogil=True, fastmath=True)
def _apply_filter(weights: FloatArray, values: FloatArray) -> FloatArray:
    """Correlate each row of `values` with a kernel for each point, shape (taps, points)."""
    filtered, count = np.zeros_like(values), values.shape[1]
    for row in range(len(values)):
        for tap in range(len(weights)):
            offset = tap - len(weights) // 2
            for p in range(np.uint64(max(-offset, 0)), np.uint64(max(count - max(offset, 0), 0))):
                filtered[row, p] += weights[tap, p] * values[row, p + np.uint64(offset)]
    return filtered


@njit(cache=True, nogil=True)
def _permute_points(values: FloatArray, order: IntArray) -> FloatArray:
    """Return `values[:, order]`, without its negative-index checks."""
    permuted = np.empty_like(values)
    for row in range(len(values)):
        for p in range(len(order)):
            permuted[row, p] = values[row, np.uint64(order[p])]
    return permuted
