"""Closest points on a mesh, computed with open3d, which polarrig does not need at run time."""

import numpy as np
import open3d as o3d
from scipy import sparse

from polarrig.utils.arrays import FloatArray, IntArray


def build_closest_point_matrix(
    vertices: FloatArray, faces: IntArray, points: FloatArray
) -> sparse.csr_array:
    """Build the matrix that interpolates per-vertex values at the closest point to each query.

    Args:
        vertices: The mesh's positions, shape (vertices, 3).
        faces: Its vertex indices, shape (triangles, 3).
        points: The queries, shape (points, 3).

    Returns:
        Barycentric weights, shape (points, vertices).
    """
    scene = o3d.t.geometry.RaycastingScene()
    scene.add_triangles(vertices.astype(np.float32), faces.astype(np.uint32))
    closest = scene.compute_closest_points(points.astype(np.float32))
    uv = closest["primitive_uvs"].numpy().astype(float)
    weights = np.column_stack([1 - uv.sum(1), uv]).ravel()
    rows = np.arange(len(points)).repeat(3)
    columns = faces[closest["primitive_ids"].numpy()].ravel()
    return sparse.csr_array((weights, (rows, columns)), shape=(len(points), len(vertices)))
