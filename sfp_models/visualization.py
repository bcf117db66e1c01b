"""Rendering of predicted meshes, as 8-bit BGR images."""

import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors, transform_points
from polarrig.polarization import quantize_image
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray

_LIGHT_DIRECTION = normalize_vectors(np.array([-0.4, -0.5, -0.8]))
_AMBIENT_LIGHT = 0.25
_MESH_COLOR = np.array([0.72, 0.82, 0.95])


def render_mesh_overlay(
    background: ImageArray,
    camera: Camera,
    vertices: FloatArray,
    faces: IntArray,
    yaw_deg: float = 0,
) -> ImageArray:
    """Render a shaded mesh over a copy of an image.

    Args:
        background: A BGR image of `camera.size`.
        camera: The camera to render with.
        vertices: Positions in metres, shape (n, 3).
        faces: Vertex indices, shape (m, 3).
        yaw_deg: A rotation of the mesh about the vertical axis through its centroid.
    """
    centroid = vertices.mean(0)
    transform = make_rigid_transform(np.radians([0, yaw_deg, 0]), centroid)
    vertices = transform_points(transform, vertices - centroid)
    hits = cast_rays(camera, vertices, faces, closed=True)
    normals = normalize_vectors(hits.interpolate_at_hits(compute_vertex_normals(vertices, faces)))
    diffuse = (normals @ _LIGHT_DIRECTION).clip(0)
    shading = _AMBIENT_LIGHT + (1 - _AMBIENT_LIGHT) * diffuse
    rows, columns = np.divmod(hits.pixel_indices, max(hits.box[2], 1))
    image = background.copy()
    image[hits.slices][rows, columns] = quantize_image(np.outer(shading, _MESH_COLOR))
    return image
