"""Find the depth points on a fitted body, and the vertex to which each belongs."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numba import float32, njit

from annotate.reconstruction.cloud import FLOOR_CLEARANCE_M, MAX_DEPTH_SLOPE
from fitting.model.body import PosedBody
from polarrig.geometry.camera import Camera
from polarrig.geometry.depth_normals import OrientedPointCloud
from polarrig.geometry.projection import find_bounds, project_vertices
from polarrig.utils.arrays import FloatArray, IntArray

_MAX_CLOTHING_DISTANCE_M = 0.07
"""The furthest that clothing and hair may be from the body."""
_SEED_HEIGHTS_M = (0.0, 0.02, 0.045)
"""A vertex is first compared with the points that are seen at these heights along its normal."""
_MAX_BACKFACE_COSINE = 0.2
"""A vertex faces away if the cosine between its normal and the camera's ray exceeds this."""
# A match is one integer: a squared distance in fixed point, followed by a vertex index.
_STEPS_PER_M2, _VERTEX_BITS = 2**26, 24
_VERTEX_MASK, _NO_MATCH = 2**_VERTEX_BITS - 1, 2**62


@dataclass(frozen=True, eq=False)
class BodyPointCloud:
    """One depth image's points on the subject, motion-compensated to the time of the label."""

    cloud: OrientedPointCloud
    vertex_indices: IntArray
    """The body vertex nearest to each point, shape (points,)."""

    @classmethod
    def from_depth_image(
        cls,
        camera: Camera,
        depth_m: FloatArray,
        floor: FloatArray | None,
        body_at_exposure: PosedBody,
        body_at_label: PosedBody,
    ) -> Self:
        """Extract the points near the body, and move each with its nearest vertex.

        Args:
            camera: The depth camera.
            depth_m: Its image, shape (height, width), 0 where invalid.
            floor: The floor plane's coefficients in the world, shape (4,), or None if unknown.
            body_at_exposure: The body when the image was exposed.
            body_at_label: The body at the time of the label.
        """
        vertices, pixels = project_vertices(camera, body_at_exposure.vertices)
        rows, columns, points = _unproject_near_body(camera, depth_m, floor, vertices, pixels)
        normals = body_at_label.vertex_normals @ camera.camera_from_world[:3, :3].T
        nearest = _find_nearest_vertices(camera, rows, columns, points, vertices, normals, pixels)
        (matched,) = np.nonzero(nearest >= 0)
        nearest = nearest[matched]
        motions_m = body_at_label.vertices - body_at_exposure.vertices
        points = _move_points(points, matched, camera.world_from_camera, nearest, motions_m)
        cloud = OrientedPointCloud.from_points(camera, rows[matched], columns[matched], points)
        return cls(cloud, nearest)

    def displace_points(self, offsets_m: FloatArray) -> Self:
        """Return a copy whose points are moved by `offsets_m`, shape (3, points)."""
        points = np.add(self.cloud.points, offsets_m, dtype=np.float32)
        return replace(self, cloud=replace(self.cloud, points=points))


def _unproject_near_body(
    camera: Camera,
    depth_m: FloatArray,
    floor: FloatArray | None,
    vertices: FloatArray,
    vertex_pixels: FloatArray,
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return `_select_candidate_pixels` of the box around `vertices`, in the camera's frame."""
    # The compiled kernels do not check bounds, and read the pixels next to the window.
    assert depth_m.shape[::-1] == camera.size, (
        f"depth_m has shape {depth_m.shape}; expected {camera.size[::-1]}"
    )
    margins_m = np.array([[-_MAX_CLOTHING_DISTANCE_M], [_MAX_CLOTHING_DISTANCE_M]])
    bounds = find_bounds(vertices) + margins_m
    window = find_bounds(vertex_pixels) + margins_m * camera.focal_px / max(bounds[0, 2], 0.1)
    window = window.clip(1, np.subtract(camera.size, 1)).astype(int)
    plane = np.array([0.0, 0, 0, 1]) if floor is None else floor @ camera.world_from_camera
    max_relative_jump = MAX_DEPTH_SLOPE / camera.focal_px
    rays = camera.pixel_rays
    return _select_candidate_pixels(depth_m, rays, window, bounds, plane, max_relative_jump)


def _find_nearest_vertices(
    camera: Camera,
    rows: IntArray,
    columns: IntArray,
    points: FloatArray,
    vertices: FloatArray,
    normals: FloatArray,
    vertex_pixels: FloatArray,
) -> IntArray:
    """Return each point's nearest camera-facing vertex within the clothing distance, or -1.

    Each vertex is offered to the points over it, and then spreads to adjacent pixels in two
    sweeps, as in a distance transform. All coordinates are in the camera's frame.
    """
    flat_pixels, vertices = rows * camera.size[0] + columns, vertices.astype(np.float32)
    index_image = np.full(camera.size[::-1], len(points), np.int32)
    index_image.reshape(-1)[flat_pixels] = np.arange(len(points))
    matches = _seed_matches(index_image, points, vertices, normals, vertex_pixels, camera.focal_px)
    for direction in (1, -1):
        _spread_matches(matches, index_image, flat_pixels, points, vertices, direction)
    is_near = matches >> _VERTEX_BITS < int(_MAX_CLOTHING_DISTANCE_M**2 * _STEPS_PER_M2)
    return np.where(is_near, matches & _VERTEX_MASK, -1)[:-1]


@njit(cache=True, nogil=True, fastmath=True)
def _select_candidate_pixels(
    depth_m: FloatArray,
    rays: FloatArray,
    window: IntArray,
    bounds: FloatArray,
    floor: FloatArray,
    max_relative_jump: float,
) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the rows, columns and points of the pixels that may show the body.

    They are in the `window` of the image, in `bounds`, above the `floor`, and not flying pixels.
    The points, the bounds and the floor are in the camera's frame.
    """
    (left, top), (right, bottom) = window
    (min_x, min_y, min_z), (max_x, max_y, max_z) = bounds
    a, b, c, d = floor
    capacity, count = max(right - left, 0) * max(bottom - top, 0), np.uint64(0)
    rows, columns = np.empty(capacity, np.int32), np.empty(capacity, np.int32)
    points, one = np.empty((capacity, 3), np.float32), np.uint32(1)
    for row in range(np.uint32(top), np.uint32(bottom)):
        for column in range(np.uint32(left), np.uint32(right)):
            z = depth_m[row, column]
            if not max(min_z, 0) < z < max_z:
                continue
            x, y = rays[row, column, 0] * z, rays[row, column, 1] * z
            if a * x + b * y + c * z + d < FLOOR_CLEARANCE_M:
                continue
            # A flying pixel is far from both of its neighbors along an axis.
            jump_m = max(
                min(abs(depth_m[row, column - one] - z), abs(depth_m[row, column + one] - z)),
                min(abs(depth_m[row - one, column] - z), abs(depth_m[row + one, column] - z)),
            )
            if min_x < x < max_x and min_y < y < max_y and jump_m < max_relative_jump * z:
                rows[count], columns[count] = row, column
                points[count, 0], points[count, 1], points[count, 2] = x, y, z
                count += one
    return rows[:count], columns[:count], points[:count]


@njit(cache=True, nogil=True, error_model="numpy")
def _seed_matches(
    index_image: IntArray,
    points: FloatArray,
    vertices: FloatArray,
    normals: FloatArray,
    vertex_pixels: FloatArray,
    focal_px: float,
) -> IntArray:
    """Return each point's match with the nearest camera-facing vertex that is seeded at its pixel.

    `index_image` holds each pixel's point index. A pixel without a point has the index of an extra
    match, which stays `_NO_MATCH`.
    """
    (height, width), count = index_image.shape, len(points)
    matches = np.full(count + 1, _NO_MATCH)
    for vertex in range(len(vertices)):
        x, y, z = vertices[vertex, 0], vertices[vertex, 1], vertices[vertex, 2]
        nx, ny, nz = normals[vertex, 0], normals[vertex, 1], normals[vertex, 2]
        if x * nx + y * ny + z * nz > _MAX_BACKFACE_COSINE * np.sqrt(x * x + y * y + z * z):
            continue
        u_per_m, v_per_m = focal_px * (nx * z - x * nz) / z**2, focal_px * (ny * z - y * nz) / z**2
        for height_m in _SEED_HEIGHTS_M:
            u = vertex_pixels[vertex, 0] + 0.5 + height_m * u_per_m
            v = vertex_pixels[vertex, 1] + 0.5 + height_m * v_per_m
            if 0 <= u < width and 0 <= v < height:
                p = np.uint32(index_image[np.uint32(v), np.uint32(u)])
                if p < count:
                    matches[p] = min(matches[p], _match_vertex(points, p, vertices, vertex))
    return matches


@njit(cache=True, nogil=True)
def _spread_matches(
    matches: IntArray,
    index_image: IntArray,
    flat_pixels: IntArray,
    points: FloatArray,
    vertices: FloatArray,
    direction: int,
) -> None:
    """Offer each point the vertices of the neighbors that precede it in `direction`, 1 or -1."""
    indices, width = index_image.reshape(-1), index_image.shape[1]
    offsets = direction * (width - 1), direction * width, direction
    for step in range(len(points)):
        p = np.uint64(step if direction > 0 else len(points) - 1 - step)
        for offset in offsets:
            neighbor = np.uint32(indices[np.uint64(flat_pixels[p] - offset)])
            vertex = matches[neighbor] & _VERTEX_MASK
            matches[p] = min(matches[p], _match_vertex(points, p, vertices, vertex))


@njit(cache=True, forceinline=True)
def _match_vertex(points: FloatArray, p: int, vertices: FloatArray, vertex: int) -> int:
    """Return the match of a point and a vertex. Of two matches, the nearer is the smaller."""
    i, j = np.uint64(p), np.uint64(vertex)
    x, y = points[i, 0] - vertices[j, 0], points[i, 1] - vertices[j, 1]
    distance_m2 = x * x + y * y + (points[i, 2] - vertices[j, 2]) ** 2
    return int(distance_m2 * float32(_STEPS_PER_M2)) << _VERTEX_BITS | vertex


@njit(cache=True, nogil=True, fastmath=True)
def _move_points(
    points: FloatArray,
    indices: IntArray,
    world_from_camera: FloatArray,
    vertex_indices: IntArray,
    motions_m: FloatArray,
) -> FloatArray:
    """Return `points[indices]` in the world, moved with their vertices, shape (3, indices)."""
    moved = np.empty((3, len(indices)), np.float32)
    for axis in range(3):
        a, b, c, d = world_from_camera[axis]
        for index in range(len(indices)):
            p, vertex = np.uint64(indices[index]), np.uint64(vertex_indices[index])
            position = a * points[p, 0] + b * points[p, 1] + c * points[p, 2] + d
            moved[axis, index] = position + motions_m[vertex, axis]
    return moved
