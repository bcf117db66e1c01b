"""Tests of the PLY writer against Open3D's reader."""

import numpy as np
import open3d as o3d

from polarrig.io.ply import write_ply


def test_open3d_reads_written_mesh_and_point_cloud(tmp_path):
    sphere = o3d.geometry.TriangleMesh.create_sphere(1.0, 20)
    vertices, faces = np.asarray(sphere.vertices), np.asarray(sphere.triangles)
    colors_bgr = np.random.default_rng(0).integers(0, 256, vertices.shape)
    write_ply(tmp_path / "mesh.ply", vertices, faces, colors_bgr)
    mesh = o3d.io.read_triangle_mesh(tmp_path / "mesh.ply")
    np.testing.assert_allclose(mesh.vertices, vertices, atol=1e-6)
    np.testing.assert_array_equal(mesh.triangles, faces)
    np.testing.assert_allclose(mesh.vertex_colors, colors_bgr[:, ::-1] / 255)
    write_ply(tmp_path / "cloud.ply", vertices)
    assert len(o3d.io.read_point_cloud(tmp_path / "cloud.ply").points) == len(vertices)
