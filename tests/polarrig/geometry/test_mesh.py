"""Tests of triangle mesh operations."""

import numpy as np
import open3d as o3d

from polarrig.geometry.mesh import compute_vertex_normals, subdivide_faces
from tools.closest_points import build_closest_point_matrix

SPHERE = o3d.geometry.TriangleMesh.create_sphere(1.0, 20)
VERTICES, FACES = np.asarray(SPHERE.vertices), np.asarray(SPHERE.triangles)


def test_sphere_vertex_normals_are_radial():
    assert (compute_vertex_normals(VERTICES, FACES) * VERTICES).sum(1).min() > np.cos(np.radians(3))


def test_subdivision_preserves_topology_and_volume():
    def compute_volume(vertices, faces):
        return np.linalg.det(vertices[faces]).sum() / 6

    faces, interpolation = subdivide_faces(FACES)
    assert len(faces) == 4 * len(FACES) == 2 * interpolation.shape[0] - 4
    assert np.isclose(
        compute_volume(interpolation @ VERTICES, faces), compute_volume(VERTICES, FACES)
    )


def test_points_offset_along_a_face_normal_project_onto_that_face():
    corners = VERTICES[FACES]
    expected_points = np.array([0.5, 0.3, 0.2]) @ corners
    face_normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    closest_points = (
        build_closest_point_matrix(VERTICES, FACES, expected_points + face_normals) @ VERTICES
    )
    np.testing.assert_allclose(closest_points, expected_points, atol=1e-5)
