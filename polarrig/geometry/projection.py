"""Compiled projection of a mesh's vertices, for code that renders every frame."""

import numpy as np
from numba import njit

from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray


def project_vertices(camera: Camera, vertices_world: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the vertices in the camera frame, shape (vertices, 3), and their `Camera.project`."""
    points, pixels = _transform_and_project(
        np.ascontiguousarray(vertices_world, float),
        np.array(camera.camera_from_world, float),
        np.array(camera.matrix, float),
        np.zeros(5) if camera.wide_angle_lens else np.array(camera.distortion, float),
    )
    return points, camera.project(vertices_world) if camera.wide_angle_lens else pixels


@njit(cache=True, nogil=True)
def find_bounds(points: FloatArray) -> FloatArray:
    """Return the minimum and maximum of `points` (points, axes), shape (2, axes), ignoring NaN.

    An axis without a number gives infinity and minus infinity.
    """
    bounds = np.empty((2, points.shape[1]))
    for axis in range(points.shape[1]):
        low, high = np.inf, -np.inf
        for value in points[:, axis]:
            low, high = value if value < low else low, value if value > high else high
        bounds[0, axis], bounds[1, axis] = low, high
    return bounds


@njit(cache=True, nogil=True, error_model="numpy")
def _transform_and_project(
    vertices: FloatArray, camera_from_world: FloatArray, matrix: FloatArray, distortion: FloatArray
) -> tuple[FloatArray, FloatArray]:
    points, pixels = np.empty((len(vertices), 3)), np.empty((len(vertices), 2))
    k1, k2, p1, p2, k3 = distortion
    (fx, _, cx), (_, fy, cy) = matrix[0], matrix[1]
    (xx, xy, xz, tx), (yx, yy, yz, ty), (zx, zy, zz, tz), _ = camera_from_world
    for vertex in range(len(vertices)):
        a, b, c = vertices[vertex, 0], vertices[vertex, 1], vertices[vertex, 2]
        x, y = xx * a + xy * b + xz * c + tx, yx * a + yy * b + yz * c + ty
        z = zx * a + zy * b + zz * c + tz
        points[vertex, 0], points[vertex, 1], points[vertex, 2] = x, y, z
        scale = 1 / z if z > 1e-6 else np.nan
        x, y = x * scale, y * scale
        r2 = x * x + y * y
        radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        pixels[vertex, 0] = fx * (x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)) + cx
        pixels[vertex, 1] = fy * (y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)) + cy
    return points, pixels
