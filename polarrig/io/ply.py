"""Writing meshes and point clouds as PLY files."""

from pathlib import Path

import numpy as np

from polarrig.utils.arrays import FloatArray, ImageArray, IntArray
from polarrig.utils.files import write_atomically


def write_ply(
    path: Path,
    vertices: FloatArray,
    faces: IntArray | None = None,
    colors_bgr: ImageArray | None = None,
) -> None:
    """Write a mesh or a point cloud atomically, as binary little-endian PLY.

    Args:
        path: Output file.
        vertices: Positions, shape (vertices, 3).
        faces: Vertex indices, shape (faces, 3), or None for a point cloud.
        colors_bgr: Optional 8-bit vertex colors, shape (vertices, 3).
    """
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property float {axis}" for axis in "xyz"]
    elements = [np.ascontiguousarray(vertices, "<f4").view(np.uint8)]
    if colors_bgr is not None:
        header += [f"property uchar {color}" for color in ("red", "green", "blue")]
        elements = [np.hstack([elements[0], colors_bgr[:, ::-1].astype(np.uint8)])]
    if faces is not None:
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        face_bytes = np.ascontiguousarray(faces, "<i4").view(np.uint8)
        elements.append(np.insert(face_bytes, 0, 3, axis=1))  # Each row starts with its length.
    header_bytes = "\n".join([*header, "end_header\n"]).encode()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(header_bytes + b"".join(part.tobytes() for part in elements))
