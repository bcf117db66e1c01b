"""Ray casting of a triangle mesh from every pixel of a camera.

Each triangle is tested against the rays of the pixels that it may cover. Lens distortion
therefore curves its edges correctly, and time and memory depend only on the mesh's bounding box
in the image.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numba import njit

from polarrig.geometry.camera import Camera
from polarrig.geometry.projection import project_vertices
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray, IntArray

_NEAR_PLANE_M = 0.01
_NEAR_PLANE_OUTCODE = 16
_GRID_CELLS_PER_FOCAL_LENGTH = 64
"""Rays are undistorted on a grid of this density, and interpolated between its nodes."""
_WIDE_FACE_CELL_COUNT = 8
"""For wider faces, it is faster to find and skip the grid cells that they do not cover."""
_DISTORTION_VALID_MARGIN = 0.05
"""How far outside the image the distortion model is trusted, as a fraction of the view."""


@dataclass(frozen=True, eq=False)
class RayHits:
    """The nearest surface at each pixel in a mesh's bounding box in the image.

    Attributes:
        camera: The camera whose rays were cast.
        faces: The mesh's faces, shape (faces, 3).
        box: Left, top, width and height in pixels. All are 0 if the mesh is out of view.
        depth: The z coordinate in metres, float32, shape (height, width). 0 where the ray misses.
        face_map: Indices into `faces`, shape (height, width). -1 where the ray misses.
        pixel_indices: Unordered indices into the flattened box of the pixels whose rays hit the
            mesh, shape (hits,).
        hit_faces: The face index at each of `pixel_indices`, shape (hits,).
        barycentrics: Barycentric coordinates at each of `pixel_indices`, shape (hits, 3).
    """

    camera: Camera
    faces: IntArray
    box: tuple[int, int, int, int]
    depth: FloatArray
    face_map: IntArray
    pixel_indices: IntArray
    hit_faces: IntArray
    barycentrics: FloatArray

    @cached_property
    def mask(self) -> BoolArray:
        """Mask of the pixels whose rays hit the mesh, shape (height, width)."""
        return self.face_map >= 0

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that select the box from the camera's images."""
        left, top, width, height = self.box
        return slice(top, top + height), slice(left, left + width)

    def interpolate_image(self, vertex_values: FloatArray) -> FloatArray:
        """Interpolate `vertex_values`, shape (vertices, channels), at every pixel of the box.

        Returns:
            A float32 image of shape (height, width, channels), 0 where the ray misses.
        """
        image = np.zeros((self.depth.size, vertex_values.shape[1]), np.float32)
        _scatter_channels(self.interpolate_at_hits(vertex_values).T, self.pixel_indices, image)
        return image.reshape(*self.depth.shape, image.shape[1])

    def interpolate_at_hits(self, vertex_values: FloatArray) -> FloatArray:
        """Interpolate `vertex_values`, shape (vertices, channels), at `pixel_indices`.

        Returns:
            A float32 array of shape (hits, channels), in column-major order for speed.
        """
        channels = np.ascontiguousarray(vertex_values.T, np.float32)
        return _interpolate_channels(channels, self.faces, self.hit_faces, self.barycentrics).T

    def gather_at_hits(self, box_image: ImageArray) -> ImageArray:
        """Return the values of a box-sized image at `pixel_indices`, shape (hits, ...)."""
        flat_image = box_image.reshape(self.depth.size, *box_image.shape[2:])
        return flat_image.take(self.pixel_indices, axis=0)

    def pad_to_image(self, box_image: ImageArray) -> ImageArray:
        """Pad a box-sized image, such as `mask` or `depth`, with zeros to the camera's size."""
        image = np.zeros((*self.camera.size[::-1], *box_image.shape[2:]), box_image.dtype)
        image[self.slices] = box_image
        return image


def cast_rays(
    camera: Camera, vertices_world: FloatArray, faces: IntArray, *, closed: bool = False
) -> RayHits:
    """Find the nearest intersection of each pixel's ray with a mesh.

    Args:
        camera: The camera. Its lens distortion is modelled.
        vertices_world: World coordinates in metres, shape (vertices, 3).
        faces: Vertex indices, counter-clockwise from outside, shape (faces, 3).
        closed: Whether the mesh is closed, which enables back-face culling.
    """
    faces = np.ascontiguousarray(faces, np.int32)
    points, pixels = project_vertices(camera, vertices_world)
    edge_curvature = 1 / (4 * camera.focal_px) if camera.is_distorted else 0.0
    face_bounds, box = _compute_face_bounds(
        points, pixels, faces, _compute_frustum(camera), camera.size, edge_curvature, closed
    )
    left, top, width, height = box
    cell_size = max(1, round(camera.focal_px / _GRID_CELLS_PER_FOCAL_LENGTH))
    columns, rows = (np.arange(0, length + cell_size, cell_size) for length in (width, height))
    ray_grid = camera.compute_rays(np.stack(np.meshgrid(left + columns, top + rows), axis=-1))
    rays = _interpolate_rays(ray_grid, cell_size, height)
    hit_arrays = _rasterize_faces(points, faces, face_bounds, box, rays, cell_size)
    return RayHits(camera, faces, box, *hit_arrays)


@lru_cache(maxsize=32)
def _compute_frustum(camera: Camera) -> FloatArray:
    """Return [[min x, min y], [max x, max y]] of the camera's rays at z = 1."""
    pixel_grid = np.meshgrid(*(np.linspace(-1, length, 9) for length in camera.size))
    rays = camera.compute_rays(np.stack(pixel_grid, axis=-1))[..., :2].reshape(-1, 2)
    return np.array([rays.min(0), rays.max(0)])


@njit(cache=True, nogil=True, inline="always")
def _get_face_vertices(faces: IntArray, face: int) -> tuple[Any, Any, Any]:
    """Return the vertex indices as unsigned, so that Numba omits its negative-index check."""
    return np.uint32(faces[face, 0]), np.uint32(faces[face, 1]), np.uint32(faces[face, 2])


@njit(cache=True, nogil=True, inline="always")
def _compute_cross_product(points: FloatArray, a: int, b: int) -> tuple[float, float, float]:
    return (
        points[a, 1] * points[b, 2] - points[a, 2] * points[b, 1],
        points[a, 2] * points[b, 0] - points[a, 0] * points[b, 2],
        points[a, 0] * points[b, 1] - points[a, 1] * points[b, 0],
    )


@njit(cache=True, nogil=True)
def _compute_outcodes(points: FloatArray, frustum: FloatArray, margin_fraction: float) -> IntArray:
    """Return a bit mask per point, with a bit for each plane of the frustum that it is outside.

    The frustum is first widened by `margin_fraction` on each side. NaN is outside all planes.
    """
    outcodes = np.zeros(len(points), np.uint8)
    for vertex in range(len(points)):
        z = points[vertex, 2]
        bits = 0 if z > _NEAR_PLANE_M else _NEAR_PLANE_OUTCODE
        for axis in range(2):
            margin = margin_fraction * (frustum[1, axis] - frustum[0, axis])
            bits |= (not points[vertex, axis] >= (frustum[0, axis] - margin) * z) << axis
            bits |= (not points[vertex, axis] <= (frustum[1, axis] + margin) * z) << (2 + axis)
        outcodes[vertex] = bits
    return outcodes


@njit(cache=True, nogil=True)
def _compute_face_bounds(
    points: FloatArray,
    pixels: FloatArray,
    faces: IntArray,
    frustum: FloatArray,
    size: tuple[int, int],
    edge_curvature: float,
    closed: bool,
) -> tuple[IntArray, tuple[int, int, int, int]]:
    """Cull the faces, and bound the remaining ones in the image.

    Distortion is assumed to displace an edge of length L pixels by at most `edge_curvature * L**2`.

    Returns:
        Rows of (face, left, top, right, bottom), and their union as (left, top, width, height).
    """
    outcodes = _compute_outcodes(points, frustum, 0.0)
    margin_outcodes = _compute_outcodes(points, frustum, _DISTORTION_VALID_MARGIN)
    bounds, count = np.empty((len(faces), 5), np.int32), 0
    for face in range(len(faces)):
        a, b, c = _get_face_vertices(faces, face)
        x, y, z = _compute_cross_product(points, b, c)
        volume = x * points[a, 0] + y * points[a, 1] + z * points[a, 2]  # Negative if front-facing.
        if outcodes[a] & outcodes[b] & outcodes[c] or not (
            volume < 0 or (volume > 0 and not closed)
        ):
            continue
        left, top, right, bottom = 0, 0, size[0], size[1]
        # Far outside the image the distortion polynomial is not monotonic, so it gives no bound.
        if not margin_outcodes[a] | margin_outcodes[b] | margin_outcodes[c]:
            xs, ys = (
                (pixels[a, 0], pixels[b, 0], pixels[c, 0]),
                (pixels[a, 1], pixels[b, 1], pixels[c, 1]),
            )
            padding = 0.01 + edge_curvature * max(max(xs) - min(xs), max(ys) - min(ys)) ** 2
            left = max(left, int(min(xs) - padding + 1))
            right = min(right, int(max(xs) + padding + 1))
            top = max(top, int(min(ys) - padding + 1))
            bottom = min(bottom, int(max(ys) + padding + 1))
        if left < right and top < bottom:
            bounds[count, 0], bounds[count, 1], bounds[count, 2] = face, left, top
            bounds[count, 3], bounds[count, 4] = right, bottom
            count += 1
    bounds = bounds[:count]
    if count == 0:
        return bounds, (0, 0, 0, 0)
    left, top = int(bounds[:, 1].min()), int(bounds[:, 2].min())
    right, bottom = int(bounds[:, 3].max()), int(bounds[:, 4].max())
    return bounds, (left, top, right - left, bottom - top)


@njit(cache=True, nogil=True)
def _interpolate_rays(ray_grid: FloatArray, cell_size: int, height: int) -> FloatArray:
    """Upsample `ray_grid` bilinearly by `cell_size` to ray x and y, shape (height, width, 2)."""
    dense_rows = np.empty((len(ray_grid), (ray_grid.shape[1] - 1) * cell_size * 2))
    for grid_row in range(len(ray_grid)):
        for cell in range(ray_grid.shape[1] - 1):
            for axis in range(2):
                start = ray_grid[grid_row, cell, axis]
                slope = (ray_grid[grid_row, cell + 1, axis] - start) / cell_size
                for offset in range(cell_size):
                    column = cell * cell_size + offset
                    dense_rows[grid_row, 2 * column + axis] = start + slope * offset
    rays = np.empty((height, dense_rows.shape[1]), np.float32)
    for row in range(height):
        above, below = dense_rows[row // cell_size], dense_rows[row // cell_size + 1]
        fraction = row % cell_size / cell_size
        for index in range(len(above)):
            rays[row, index] = (1 - fraction) * above[index] + fraction * below[index]
    return rays.reshape(height, dense_rows.shape[1] // 2, 2)


@njit(cache=True, nogil=True, inline="always")
def _compute_edge_planes(
    points: FloatArray, faces: IntArray, face: int
) -> tuple[Any, Any, Any, float]:
    """Return the normals of the planes through the optical center and each edge of a face.

    The fourth value is the triple product of the face's vertices. Adjacent faces get exactly
    opposite normals for their shared edge, so the intersection test is watertight.
    """
    a, b, c = _get_face_vertices(faces, face)
    bc = _compute_cross_product(points, b, c)
    ca = _compute_cross_product(points, c, a)
    ab = _compute_cross_product(points, a, b)
    return bc, ca, ab, bc[0] * points[a, 0] + bc[1] * points[a, 1] + bc[2] * points[a, 2]


@njit(cache=True, nogil=True, inline="always")
def _compute_barycentrics(edge_planes: Any, x: float, y: float) -> tuple[float, float, float]:
    """Return unnormalized barycentrics of the ray (x, y, 1). One is negative if it misses."""
    bc, ca, ab, volume = edge_planes
    return (
        (bc[0] * x + bc[1] * y + bc[2]) * volume,
        (ca[0] * x + ca[1] * y + ca[2]) * volume,
        (ab[0] * x + ab[1] * y + ab[2]) * volume,
    )


@njit(cache=True, nogil=True, error_model="numpy")
def _narrow_column_range(
    edge_planes: Any, rays: FloatArray, row: int, start: int, stop: int, cell_size: int
) -> tuple[int, int]:
    """Shrink [start, stop) by the grid cells at each end that are entirely outside an edge."""
    new_start, new_stop = stop, start
    for left in range(start - start % cell_size, stop, cell_size):
        right = left + cell_size - 1
        u0, v0, w0 = _compute_barycentrics(edge_planes, rays[row, left, 0], rays[row, left, 1])
        u1, v1, w1 = _compute_barycentrics(edge_planes, rays[row, right, 0], rays[row, right, 1])
        if min(max(u0, u1), max(v0, v1), max(w0, w1)) >= 0:
            new_start, new_stop = min(new_start, left), left + cell_size
    return max(new_start, start), min(new_stop, stop)


@njit(cache=True, nogil=True, error_model="numpy")
def _rasterize_faces(
    points: FloatArray,
    faces: IntArray,
    face_bounds: IntArray,
    box: tuple[int, int, int, int],
    rays: FloatArray,
    cell_size: int,
) -> tuple[FloatArray, IntArray, IntArray, IntArray, FloatArray]:
    """Return the fields of `RayHits` from `depth` to `barycentrics`."""
    left, top, width, height = box
    depth, face_map = np.zeros(height * width, np.float32), np.full(height * width, -1, np.int32)
    # For small faces, a branch on the hit test would often be mispredicted. Every candidate is
    # therefore written to a buffer whose count advances only on a hit, and depth-tested later.
    flush_count, count = 2 * height * width, np.uint32(0)
    capacity = flush_count + width
    pixel_indices, hit_faces = np.empty(capacity, np.uint32), np.empty(capacity, np.int32)
    barycentrics, hit_depths = np.empty((capacity, 3), np.float32), np.empty(capacity)
    for index in range(len(face_bounds)):
        face = face_bounds[index, 0]
        edge_planes = _compute_edge_planes(points, faces, face)
        start, stop = face_bounds[index, 1] - left, face_bounds[index, 3] - left
        is_wide = stop - start > _WIDE_FACE_CELL_COUNT * cell_size
        for row in range(
            np.uint32(face_bounds[index, 2] - top), np.uint32(face_bounds[index, 4] - top)
        ):
            column_start, column_stop = (
                _narrow_column_range(edge_planes, rays, row, start, stop, cell_size)
                if is_wide
                else (start, stop)
            )
            for column in range(np.uint32(column_start), np.uint32(column_stop)):
                u, v, w = _compute_barycentrics(
                    edge_planes, rays[row, column, 0], rays[row, column, 1]
                )
                scale = 1 / (u + v + w)
                pixel_indices[count], hit_faces[count] = row * width + column, face
                barycentrics[count, 0], barycentrics[count, 1], barycentrics[count, 2] = (
                    u * scale,
                    v * scale,
                    w * scale,
                )
                hit_depths[count] = edge_planes[3] * edge_planes[3] * scale
                count = np.uint32(count + (min(u, v, w) >= 0))
            if count > flush_count:
                count = _apply_depth_test(
                    pixel_indices, hit_faces, barycentrics, hit_depths, count, depth, face_map
                )
    count = _apply_depth_test(
        pixel_indices, hit_faces, barycentrics, hit_depths, count, depth, face_map
    )
    shape = height, width
    return (
        depth.reshape(shape),
        face_map.reshape(shape),
        pixel_indices[:count],
        hit_faces[:count],
        barycentrics[:count],
    )


@njit(cache=True, nogil=True)
def _apply_depth_test(
    pixel_indices: IntArray,
    hit_faces: IntArray,
    barycentrics: FloatArray,
    hit_depths: FloatArray,
    count: int,
    depth: FloatArray,
    face_map: IntArray,
) -> Any:
    """Write the first `count` buffered hits to `depth` and `face_map`, and drop the occluded ones.

    Returns:
        The number of visible hits, which are compacted to the start of the buffers.
    """
    for hit in range(count):
        pixel, z = pixel_indices[hit], hit_depths[hit]
        if z > _NEAR_PLANE_M and (face_map[pixel] < 0 or z < depth[pixel]):
            depth[pixel], face_map[pixel] = z, hit_faces[hit]
    visible_count = np.uint32(0)
    for hit in range(count):
        pixel, face = pixel_indices[hit], hit_faces[hit]
        pixel_indices[visible_count], hit_faces[visible_count] = pixel, face
        hit_depths[visible_count] = np.inf  # Prevents a later call from writing the hit again.
        for corner in range(3):
            barycentrics[visible_count, corner] = barycentrics[hit, corner]
        visible_count = np.uint32(visible_count + (face_map[pixel] == face))
    return visible_count


@njit(cache=True, nogil=True)
def _interpolate_channels(
    channels: FloatArray, faces: IntArray, hit_faces: IntArray, barycentrics: FloatArray
) -> FloatArray:
    """Interpolate `channels`, shape (channels, vertices), to shape (channels, hits)."""
    interpolated = np.empty((len(channels), len(hit_faces)), np.float32)
    for channel in range(len(channels)):
        values = channels[channel]
        for hit in range(len(hit_faces)):
            a, b, c = _get_face_vertices(faces, np.uint32(hit_faces[hit]))
            u, v, w = barycentrics[hit, 0], barycentrics[hit, 1], barycentrics[hit, 2]
            interpolated[channel, hit] = u * values[a] + v * values[b] + w * values[c]
    return interpolated


@njit(cache=True, nogil=True)
def _scatter_channels(channels: FloatArray, pixel_indices: IntArray, image: FloatArray) -> None:
    """Write `channels`, shape (channels, hits), into `image`, shape (pixels, channels)."""
    for channel in range(len(channels)):
        for hit in range(len(pixel_indices)):
            image[pixel_indices[hit], channel] = channels[channel, hit]
