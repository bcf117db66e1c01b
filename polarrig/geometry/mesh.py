"""Operations on triangle meshes.

Vertices have shape (vertices, 3). Faces have shape (faces, 3), and list their vertex indices
counter-clockwise when viewed from outside.
"""

import numpy as np
from numba import njit
from scipy import sparse

from polarrig.utils.arrays import FloatArray, IntArray


def compute_vertex_normals(vertices: FloatArray, faces: IntArray) -> FloatArray:
    """Return outward unit normals, shape (vertices, 3), as area-weighted means of face normals."""
    return _accumulate_face_normals(
        np.ascontiguousarray(vertices, float), np.asarray(faces, np.int32)
    )


@njit(cache=True, nogil=True, error_model="numpy")
def _accumulate_face_normals(vertices: FloatArray, faces: IntArray) -> FloatArray:
    normals = np.zeros((len(vertices), 3))
    for face in range(len(faces)):
        a, b, c = np.uint32(faces[face, 0]), np.uint32(faces[face, 1]), np.uint32(faces[face, 2])
        x, y, z = vertices[a, 0], vertices[a, 1], vertices[a, 2]
        ux, uy, uz = vertices[b, 0] - x, vertices[b, 1] - y, vertices[b, 2] - z
        vx, vy, vz = vertices[c, 0] - x, vertices[c, 1] - y, vertices[c, 2] - z
        for vertex in (a, b, c):
            normals[vertex, 0] += uy * vz - uz * vy
            normals[vertex, 1] += uz * vx - ux * vz
            normals[vertex, 2] += ux * vy - uy * vx
    for row in range(len(normals)):
        squared_length = normals[row, 0] ** 2 + normals[row, 1] ** 2 + normals[row, 2] ** 2
        scale = 1 / np.sqrt(squared_length + 1e-60)
        for axis in range(3):
            normals[row, axis] *= scale
    return normals


def build_adjacency_matrix(faces: IntArray) -> sparse.csr_array:
    """Return the symmetric (vertices, vertices) matrix with 1 for each edge of `faces`."""
    starts, ends = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    edges = sparse.csr_array((np.ones(len(starts)), (starts, ends)), shape=(faces.max() + 1,) * 2)
    return (edges + edges.T).sign()


def build_laplacian_matrix(faces: IntArray) -> sparse.csr_array:
    """Return the graph Laplacian, degree minus adjacency, shape (vertices, vertices)."""
    adjacency = build_adjacency_matrix(faces)
    return (sparse.diags_array(adjacency.sum(axis=1)) - adjacency).tocsr()


def subdivide_faces(faces: IntArray) -> tuple[IntArray, sparse.csr_array]:
    """Split each face into four at its edge midpoints.

    Returns:
        The new faces, shape (4 * faces, 3), and the matrix that interpolates per-vertex values
        onto the new mesh, shape (new vertices, vertices). The original vertices keep their
        indices.
    """
    vertex_count = faces.max() + 1
    face_edges = np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), axis=1)
    edge_keys, edge_indices = np.unique(
        face_edges[:, 0].astype(int) * vertex_count + face_edges[:, 1], return_inverse=True
    )
    corners_and_midpoints = np.hstack([faces, vertex_count + edge_indices.reshape(-1, 3)])
    new_faces = corners_and_midpoints[:, [0, 3, 5, 1, 4, 3, 2, 5, 4, 3, 4, 5]].reshape(-1, 3)
    identity = sparse.eye_array(vertex_count, format="csr")
    midpoints = (identity[edge_keys // vertex_count] + identity[edge_keys % vertex_count]) / 2
    return new_faces, sparse.vstack([identity, midpoints], "csr")
