"""Render the normals of several depth images' point clouds into another camera.

The normals are averaged on a grid that is only as fine as the clouds, and then interpolated at the
camera's own pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numba import float32, njit

from polarrig.geometry.camera import Camera
from polarrig.geometry.depth_normals import OrientedPointCloud
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.patch import ImagePatch
from polarrig.geometry.raycast import cast_rays
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_CELLS_PER_POINT_SPACING = 1.25
_SPLAT_RADIUS_CELLS = 1.5
"""A splat then fits in 3 by 3 cells."""
_BORDER_CELLS = 2
_GUIDE_WEIGHT = 1.0
"""Weight of the guide's normal. A depth camera with a good view contributes about 2."""
_MIN_COVERED_WEIGHT = 0.04
"""Without a guide, a cell with less weight is only touched by splats from beside it."""
_MIN_MEAN_NORMAL_LENGTH = 0.8
"""A shorter mean indicates conflicting normals, as between fingers. Such pixels get no label."""
_OCCLUSION_DISTANCE_M = 0.03
"""Points whose depth differs by more than this from the nearest surface are occluded."""


@dataclass(frozen=True, eq=False)
class GuideMesh:
    """A closed mesh near the surface, which resolves occlusion and fills unobserved regions.

    Attributes:
        vertices: World coordinates in metres, shape (vertices, 3).
        faces: Vertex indices, shape (faces, 3).
        silhouette: The mask of the mesh in the target camera, which selects the pixels to label.
    """

    vertices: FloatArray
    faces: IntArray
    silhouette: ImagePatch


def render_normal_map(
    camera: Camera, clouds: Sequence[OrientedPointCloud], guide: GuideMesh | None = None
) -> ImagePatch:
    """Splat the normals of point clouds into a camera.

    Args:
        camera: The target camera. The clouds are projected without its lens distortion.
        clouds: One point cloud per depth camera.
        guide: Without one, the clouds' own depth resolves occlusion.

    Returns:
        Unit normals in the camera frame, shape (height, width, 3), and 0 for unlabelled pixels.
        The patch is empty if the clouds are.
    """
    if not (clouds := [cloud for cloud in clouds if cloud.weights.any()]):
        return ImagePatch(np.zeros((0, 0, 3), np.float32))
    scale = _choose_grid_scale(camera, clouds)
    grid_camera = camera.with_scale(scale)
    projections = [_project_cloud(grid_camera, cloud) for cloud in clouds]
    if guide:
        sums, depth = _render_guide(grid_camera, guide)
    else:
        depth = _render_cloud_depth(grid_camera, projections)
        sums = np.zeros((*depth.values.shape, 4), np.float32)
    for projection in projections:
        _splat_normals(sums, depth.values, depth.left, depth.top, projection)
    mask = guide.silhouette if guide else _upsample_coverage(camera, scale, depth, sums)
    left, right, top, bottom = mask.bounds
    columns = (np.arange(left, right) + 0.5) * scale - 0.5 - depth.left
    rows = (np.arange(top, bottom) + 0.5) * scale - 0.5 - depth.top
    return replace(mask, values=_interpolate_normals(sums, rows, columns, mask.values))


def _choose_grid_scale(camera: Camera, clouds: Sequence[OrientedPointCloud]) -> float:
    """Return the grid's resolution relative to the camera's, which is at most 1."""
    spacing_m = np.average(
        [cloud.point_spacing_m for cloud in clouds], weights=[len(cloud.rows) for cloud in clouds]
    )
    distance_m = np.linalg.norm(clouds[0].points[:, ::16].mean(axis=1) - camera.position)
    spacing_px = spacing_m * camera.focal_px / distance_m
    return float(np.clip(_CELLS_PER_POINT_SPACING / spacing_px, 0.1, 1))


def _project_cloud(camera: Camera, cloud: OrientedPointCloud) -> FloatArray:
    """Return a row for each point that faces the camera: x, y, depth, weight and the normal."""
    rotation = camera.camera_from_world[:3, :3].astype(np.float32)
    points = rotation @ (cloud.points - camera.position[:, None].astype(np.float32))
    matrix = camera.matrix.astype(np.float32)
    return _select_front_points(matrix, points, rotation @ cloud.normals, cloud.weights)


def _render_guide(camera: Camera, guide: GuideMesh) -> tuple[FloatArray, ImagePatch]:
    """Return the guide's weighted normals with their weights, and its depth, both with a border."""
    hits = cast_rays(camera, guide.vertices, guide.faces, closed=True)
    normals = compute_vertex_normals(guide.vertices, guide.faces)
    values = np.column_stack([normals @ camera.camera_from_world[:3, :3].T, np.ones(len(normals))])
    box = hits.box + _BORDER_CELLS * np.array([-1, -1, 2, 2])
    sums, depth_m = (
        ImagePatch(image, *hits.box[:2]).extract_region(*box)
        for image in (hits.interpolate_image(_GUIDE_WEIGHT * values), hits.depth)
    )
    return sums, ImagePatch(depth_m, *box[:2].tolist())


def _render_cloud_depth(camera: Camera, projections: Sequence[FloatArray]) -> ImagePatch:
    """Return the depth of the nearest point around each cell, with a border of zeros."""
    x, y, depths_m = np.vstack(projections)[:, :3].T
    is_inside = camera.contains_pixels(np.column_stack([x, y]))
    cells = tuple((values[is_inside] + 0.5).astype(int) for values in (y, x))
    depth_m = np.full(camera.size[::-1], np.inf, np.float32)
    np.minimum.at(depth_m, cells, depths_m[is_inside])
    depth_m = np.nan_to_num(cv2.erode(depth_m, None), posinf=0)
    depth = ImagePatch(depth_m).crop_to_content(camera.size)
    values = np.pad(depth.values, _BORDER_CELLS)
    return ImagePatch(values, depth.left - _BORDER_CELLS, depth.top - _BORDER_CELLS)


def _upsample_coverage(
    camera: Camera, scale: float, grid: ImagePatch, sums: FloatArray
) -> ImagePatch:
    """Return the mask of the camera's pixels whose cell of `grid` has enough weight in `sums`."""
    is_covered = replace(grid, values=(sums[..., 3] > _MIN_COVERED_WEIGHT).view(np.uint8))
    cells = is_covered.full(camera.with_scale(scale).size)
    mask = cv2.resize(cells, camera.size, interpolation=cv2.INTER_NEAREST_EXACT)
    return ImagePatch(mask.view(bool)).crop_to_content(camera.size)


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _select_front_points(
    matrix: FloatArray, points: FloatArray, normals: FloatArray, weights: FloatArray
) -> FloatArray:
    projection, count = np.empty((len(weights), 7), np.float32), np.uint64(0)
    for p in range(len(weights)):
        x, y, z = points[0, p], points[1, p], points[2, p]
        projection[count, 0] = matrix[0, 0] * x / z + matrix[0, 2]
        projection[count, 1] = matrix[1, 1] * y / z + matrix[1, 2]
        projection[count, 2], projection[count, 3] = z, weights[p]
        for axis in range(3):
            projection[count, 4 + axis] = normals[axis, p]
        is_front = x * normals[0, p] + y * normals[1, p] + z * normals[2, p] < 0
        count += np.uint64(is_front & (z > 0.1) & (weights[p] > 0))
    return projection[:count]


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _splat_normals(
    sums: FloatArray, depth_m: FloatArray, left: int, top: int, projection: FloatArray
) -> None:
    """Add each visible point's weighted normal, and its weight, to `sums` around its cell."""
    height, width = depth_m.shape
    flat_sums, flat_depth_m = sums.reshape(-1, 4), depth_m.reshape(-1)
    for p in range(len(projection)):
        x, y = projection[p, 0] - float32(left), projection[p, 1] - float32(top)
        if not (1 <= x < width - 2 and 1 <= y < height - 2):
            continue
        first_column, first_row = int(x - float32(0.5)), int(y - float32(0.5))
        x, y = x - float32(first_column), y - float32(first_row)
        z, scale = projection[p, 2], projection[p, 3] * float32(_SPLAT_RADIUS_CELLS**-2)
        increment = projection[p, 4], projection[p, 5], projection[p, 6], float32(1)
        for row in range(3):
            half_chord_squared = float32(_SPLAT_RADIUS_CELLS**2) - (float32(row) - y) ** 2
            for column in range(3):
                cell = np.uint64((first_row + row) * width + first_column + column)
                is_visible = abs(z - flat_depth_m[cell]) < float32(_OCCLUSION_DISTANCE_M)
                weight = max(half_chord_squared - (float32(column) - x) ** 2, float32(0))
                weight *= scale * float32(is_visible)
                for channel in range(4):
                    flat_sums[cell, channel] += weight * increment[channel]


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _interpolate_normals(
    sums: FloatArray, rows: FloatArray, columns: FloatArray, mask: BoolArray
) -> FloatArray:
    """Return unit normals where `mask` is set, at the grid's fractional `rows` and `columns`."""
    normals = np.zeros((len(rows), len(columns), 3), np.float32)
    rows, columns = rows.clip(0, len(sums) - 1.001), columns.clip(0, sums.shape[1] - 1.001)
    starts, fractions = 4 * columns.astype(np.uint32), (columns % 1).astype(np.float32)
    lines, line = sums.reshape(len(sums), -1), np.empty(4 * sums.shape[1], np.float32)
    for row in range(len(rows)):
        above, below, t = lines[int(rows[row])], lines[int(rows[row]) + 1], float32(rows[row] % 1)
        for index in range(len(line)):
            line[index] = above[index] + t * (below[index] - above[index])
        for column in range(len(columns)):
            if not mask[row, column]:
                continue
            i, t = np.uint32(starts[column]), fractions[column]
            x = line[i] + t * (line[i + 4] - line[i])
            y = line[i + 1] + t * (line[i + 5] - line[i + 1])
            z = line[i + 2] + t * (line[i + 6] - line[i + 2])
            weight = line[i + 3] + t * (line[i + 7] - line[i + 3])
            length = np.sqrt(x * x + y * y + z * z)
            if length > float32(_MIN_MEAN_NORMAL_LENGTH) * weight:
                normals[row, column, 0], normals[row, column, 1] = x / length, y / length
                normals[row, column, 2] = z / length
    return normals
