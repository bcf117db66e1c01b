"""The search for the point on the clothed body that is closest to each depth point."""

from dataclasses import dataclass
from typing import NamedTuple

import numba
import numpy as np

from fitting.model.clothed_body import PosedClothedBody
from fitting.model.topology import BONES_PER_VERTEX, get_mesh_topology
from fitting.observations import CloudObservations
from polarrig.utils.arrays import FloatArray, IntArray

_NORMAL_WEIGHT_M = 0.03
"""In the search, a unit difference between normals counts as this distance."""
_TANGENT_RADIUS_M = 0.012
"""The radius within which a vertex's tangent plane approximates the mesh."""
_MIN_VISIBLE_COSINE = -0.2
"""A vertex is invisible if the cosine between its normal and the camera's direction is lower."""
_DESCENT_COUNT = 2
"""Near a bent joint, a descent in the rest pose stops short of the nearest posed vertex."""
_INDEX_MASK = 1023
"""The low bits of a float32 that are replaced by the index of a candidate vertex."""

type _Vector = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class SurfaceCorrespondences:
    """For each point of a cloud, the closest point on the clothed body."""

    vertex_indices: IntArray
    """The nearest vertex, shape (frames, points)."""
    directions: FloatArray
    """Unit vectors, shape (frames, points, 3): the outward normal for a point over its vertex."""
    distances_m: FloatArray
    """Signed distance along `directions` from the point to the surface. NaN for padding."""
    normal_cosines: FloatArray
    """The cosine between the point's normal and the vertex's, shape (frames, points)."""


class _RestMesh(NamedTuple):
    """The clothed body at rest, with its `MeshTopology`, in a form that numba accepts."""

    vertices: FloatArray
    normals: FloatArray
    bones: IntArray
    weights: FloatArray
    coarse_vertices: IntArray
    neighbour_starts: IntArray
    neighbours: IntArray


def find_correspondences(
    cloud: CloudObservations, body: PosedClothedBody
) -> SurfaceCorrespondences:
    """Match the points of `cloud` in the frames `body.frames` to the surface facing the camera."""
    clothed_body, posed = body.clothed_body, body.posed_body
    mesh = _RestMesh(
        clothed_body.vertices, clothed_body.normals, **vars(get_mesh_topology(clothed_body.model))
    )
    # Each bone's 3x4 transform from the rest pose to world axes with the camera at the origin.
    rest_joints = clothed_body.shaped_body.joints
    rotated_joints = np.einsum("fjab,jb->fja", posed.world_from_joint, rest_joints)
    translations = (posed.joints - rotated_joints - cloud.origin)[..., None]
    transforms = np.concatenate([posed.world_from_joint, translations], axis=-1)
    pose_offsets = posed.pose_offsets
    if pose_offsets is None:
        pose_offsets = np.zeros((len(transforms), 0, 3), np.float32)
    points, normals = cloud.points[body.frames] - cloud.origin, cloud.normals[body.frames]
    point_counts = np.isfinite(points[..., 0]).sum(axis=1)
    return SurfaceCorrespondences(
        *_match_points(mesh, transforms, pose_offsets, points, normals, point_counts)
    )


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _match_points(
    mesh: _RestMesh,
    transforms: FloatArray,
    pose_offsets: FloatArray,
    points: FloatArray,
    normals: FloatArray,
    point_counts: IntArray,
) -> tuple[IntArray, FloatArray, FloatArray, FloatArray]:
    """Return the fields of `SurfaceCorrespondences`, for the first `point_counts` of `points`."""
    shape = points.shape[:2]
    vertex_indices, directions = np.zeros(shape, np.int64), np.zeros(points.shape)
    distances_m, normal_cosines = np.full(shape, np.nan), np.zeros(shape)
    for frame, point_count in enumerate(point_counts):
        frame_points, frame_normals = points[frame, :point_count], normals[frame, :point_count]
        pose = transforms[frame], pose_offsets[frame]
        coarse_positions, coarse_normals = _skin_vertices(mesh, mesh.coarse_vertices, *pose)
        nearest = _search_candidates(coarse_positions, coarse_normals, frame_points, frame_normals)
        vertices, positions = mesh.coarse_vertices[nearest], coarse_positions[nearest]
        for _ in range(_DESCENT_COUNT):
            vertices = _descend_mesh(mesh, transforms[frame], vertices, frame_points - positions)
            positions, vertex_normals = _skin_vertices(mesh, vertices, *pose)
        vertex_indices[frame, :point_count] = vertices
        for index in range(point_count):
            normal = _get_vector(vertex_normals, index)
            offset = _add_scaled(
                _get_vector(positions, index), -1, _get_vector(frame_points, index)
            )
            distances_m[frame, index], direction = _measure_surface_distance(offset, normal)
            normal_cosines[frame, index] = _dot(normal, _get_vector(frame_normals, index))
            for axis in range(3):
                directions[frame, index, axis] = direction[axis]
    return vertex_indices, directions, distances_m, normal_cosines


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _skin_vertices(
    mesh: _RestMesh, vertices: IntArray, transforms: FloatArray, pose_offsets: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the posed positions and unit normals of `vertices`, each of shape (vertices, 3)."""
    positions, normals = np.empty((len(vertices), 3)), np.empty((len(vertices), 3))
    rest_vertices, rest_normals, bones, weights, _, _, _ = mesh
    for index, vertex in enumerate(vertices):
        point = _get_vector(rest_vertices, vertex)
        if len(pose_offsets):
            point = _add_scaled(point, 1, _get_vector(pose_offsets, vertex))
        position = _blend_transforms(transforms, bones, weights, vertex, point, 1)
        normal = _get_vector(rest_normals, vertex)
        direction = _blend_transforms(transforms, bones, weights, vertex, normal, 0)
        scale = 1 / (np.sqrt(_dot(direction, direction)) + 1e-9)
        for axis in range(3):
            positions[index, axis], normals[index, axis] = position[axis], scale * direction[axis]
    return positions, normals


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _search_candidates(
    positions: FloatArray, vertex_normals: FloatArray, points: FloatArray, normals: FloatArray
) -> IntArray:
    """Return for each of `points` the index of the closest vertex that faces the origin.

    For a few hundred vertices, a vectorized exhaustive search is faster than a tree.
    """
    candidates = np.empty((6, len(positions)), np.float32)
    indices, count = np.zeros(len(positions), np.int64), 0
    for index in range(len(positions)):
        position, normal = _get_vector(positions, index), _get_vector(vertex_normals, index)
        for axis in range(3):
            candidates[axis, count] = position[axis]
            candidates[3 + axis, count] = _NORMAL_WEIGHT_M * normal[axis]
        indices[count] = index
        count += -_dot(position, normal) > _MIN_VISIBLE_COSINE * np.sqrt(_dot(position, position))
    nearest, query = np.empty(len(points), np.int64), np.empty(6, np.float32)
    for index in range(len(points)):
        for axis in range(3):
            query[axis] = points[index, axis]
            query[3 + axis] = _NORMAL_WEIGHT_M * normals[index, axis]
        # Positive floats have the same order as their bit patterns, and a minimum vectorizes
        # whereas an argmin does not. So the candidate's index is packed into the lowest bits.
        min_key = np.int32(0x7FFFFFFF & ~_INDEX_MASK)
        for candidate in range(count):
            cost = np.float32(0)
            for component in range(6):
                cost += (candidates[component, candidate] - query[component]) ** 2
            key = np.float32(cost).view(np.int32) & ~_INDEX_MASK | candidate
            min_key = min(min_key, np.int32(key))
        nearest[index] = indices[min_key & _INDEX_MASK]
    return nearest


@numba.njit(cache=True, fastmath=True)
def _descend_mesh(
    mesh: _RestMesh, transforms: FloatArray, start_vertices: IntArray, offsets: FloatArray
) -> IntArray:
    """Descend greedily to the vertex nearest to each point, at `offsets` from `start_vertices`.

    The point is moved into the rest pose, so that the visited vertices need no skinning.
    """
    vertices, t = np.empty_like(start_vertices), transforms
    rest_vertices, _, bones, weights, _, neighbour_starts, neighbours = mesh
    for index, vertex in enumerate(start_vertices):
        point = start = _get_vector(rest_vertices, vertex)
        for column in range(BONES_PER_VERTEX):
            b, weight = bones[vertex, column], weights[vertex, column]
            for axis in range(3):
                row = t[b, axis, 0], t[b, axis, 1], t[b, axis, 2]
                point = _add_scaled(point, weight * offsets[index, axis], row)
        offset = _add_scaled(point, -1, start)
        min_distance_m2, previous = _dot(offset, offset), -1
        while vertex != previous:
            previous = vertex
            for edge in range(neighbour_starts[previous], neighbour_starts[previous + 1]):
                offset = _add_scaled(point, -1, _get_vector(rest_vertices, neighbours[edge]))
                distance_m2 = _dot(offset, offset)
                if distance_m2 < min_distance_m2:
                    min_distance_m2, vertex = distance_m2, neighbours[edge]
        vertices[index] = vertex
    return vertices


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _measure_surface_distance(offset: _Vector, normal: _Vector) -> tuple[float, _Vector]:
    """Return the signed distance and its direction, for an `offset` from a point to its vertex.

    Within the tangent radius, the distance is point-to-plane. Beyond it, as past a fingertip, the
    excess tangential offset counts too.
    """
    height_m = _dot(offset, normal)
    tangential = _add_scaled(offset, -height_m, normal)
    tangential_m = max(np.sqrt(_dot(tangential, tangential)), _TANGENT_RADIUS_M)
    offset = _add_scaled(offset, -_TANGENT_RADIUS_M / tangential_m, tangential)
    # A point that lies exactly on the surface must still get the normal as its direction.
    x, y, z = offset = _add_scaled(offset, np.copysign(1e-9, height_m), normal)
    distance_m = np.copysign(np.sqrt(_dot(offset, offset)) + 1e-18, height_m)
    return distance_m, (x / distance_m, y / distance_m, z / distance_m)


@numba.njit(cache=True, fastmath=True, forceinline=True)
def _blend_transforms(
    transforms: FloatArray,
    bones: IntArray,
    weights: FloatArray,
    vertex: int,
    vector: _Vector,
    w: int,
) -> _Vector:
    """Skin a point (`w` is 1) or a direction (`w` is 0) with the bones and weights of `vertex`."""
    (x, y, z), total, t = vector, (0.0, 0.0, 0.0), transforms
    for column in range(BONES_PER_VERTEX):
        b, weight = bones[vertex, column], weights[vertex, column]
        if weight == 0:
            break
        moved = (
            t[b, 0, 0] * x + t[b, 0, 1] * y + t[b, 0, 2] * z + t[b, 0, 3] * w,
            t[b, 1, 0] * x + t[b, 1, 1] * y + t[b, 1, 2] * z + t[b, 1, 3] * w,
            t[b, 2, 0] * x + t[b, 2, 1] * y + t[b, 2, 2] * z + t[b, 2, 3] * w,
        )
        total = _add_scaled(total, weight, moved)
    return total


@numba.njit(cache=True, forceinline=True)
def _get_vector(vectors: FloatArray, index: int) -> _Vector:
    return vectors[index, 0], vectors[index, 1], vectors[index, 2]


@numba.njit(cache=True, fastmath=True, forceinline=True)
def _add_scaled(base: _Vector, factor: float, vector: _Vector) -> _Vector:
    return base[0] + factor * vector[0], base[1] + factor * vector[1], base[2] + factor * vector[2]


@numba.njit(cache=True, fastmath=True, forceinline=True)
def _dot(first: _Vector, second: _Vector) -> float:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]
