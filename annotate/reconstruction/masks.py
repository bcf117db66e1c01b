"""Render a body's silhouette from its contour edges, which is much faster than ray casting."""

from functools import lru_cache

import numba
import numpy as np

from fitting.model.body import BodyModel
from polarrig.geometry.camera import Camera
from polarrig.geometry.patch import ImagePatch
from polarrig.geometry.projection import find_bounds, project_vertices
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray


def render_silhouette(camera: Camera, vertices: FloatArray, model: BodyModel) -> ImagePatch:
    """Return the mask of the pixels whose centres a body's mesh covers.

    Args:
        camera: A pinhole camera.
        vertices: World positions, shape (vertices, 3).
        model: The body model, which provides the faces.
    """
    pixels = project_vertices(camera, vertices)[1]
    start, end = np.ceil(find_bounds(pixels)).clip(0, camera.size).astype(int)
    mask = _rasterize_contours(
        *np.subtract(pixels.T, start[:, None], order="C"),
        *_get_mesh_edges(model),
        *np.maximum(end - start, 0),
    )
    return ImagePatch(mask, *start.tolist())


@lru_cache(maxsize=4)
def _get_mesh_edges(model: BodyModel) -> tuple[IntArray, IntArray, IntArray]:
    """Return each edge's sorted vertex indices, and the edge that leaves each face corner."""
    vertex_count, starts, ends = len(model.template), model.faces, np.roll(model.faces, -1, axis=1)
    keys = np.minimum(starts, ends).astype(int) * vertex_count + np.maximum(starts, ends)
    keys, face_edges = np.unique(keys, return_inverse=True)
    return model.faces, np.column_stack(np.divmod(keys, vertex_count)), face_edges


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _rasterize_contours(
    x: FloatArray,
    y: FloatArray,
    faces: IntArray,
    edges: IntArray,
    face_edges: IntArray,
    width: int,
    height: int,
) -> BoolArray:
    """Fill the front-facing faces by accumulating winding numbers down each column."""
    edge_windings = np.zeros(len(edges), np.int8)
    for face in range(len(faces)):
        a, b, c = np.uint32(faces[face, 0]), np.uint32(faces[face, 1]), np.uint32(faces[face, 2])
        # A vertex behind the camera is NaN, which also makes this comparison false.
        is_front_facing = (x[b] - x[a]) * (y[c] - y[a]) < (y[b] - y[a]) * (x[c] - x[a])
        for corner, is_ascending in enumerate((a < b, b < c, c < a)):
            winding = is_front_facing * (2 * is_ascending - 1)
            edge_windings[np.uint32(face_edges[face, corner])] += winding
    crossings = np.zeros((height + 1, width), np.int8)
    for edge in range(len(edges)):
        if edge_windings[edge] == 0:
            continue  # The edge's two faces cancel, so it is not on a contour.
        a, b, sign = edges[edge, 0], edges[edge, 1], -edge_windings[edge]
        if x[a] > x[b]:
            a, b, sign = b, a, -sign
        slope = (y[b] - y[a]) / (x[b] - x[a])
        for column in range(max(int(np.ceil(x[a])), 0), min(int(np.ceil(x[b])), width)):
            first_row = min(max(int(np.ceil(y[a] + slope * (column - x[a]))), 0), height)
            crossings[first_row, column] += sign
    mask, winding_numbers = np.empty((height, width), np.bool_), np.zeros(width, np.int8)
    for row in range(height):
        for column in range(width):
            winding_numbers[column] += crossings[row, column]
            mask[row, column] = winding_numbers[column] > 0
    return mask
