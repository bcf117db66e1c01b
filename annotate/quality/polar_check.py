"""Validation of a label against the polarization image, which no fit uses.

The angle of polarization of reflected light follows the surface normal. The fitted body therefore
predicts a pattern in that image, independent of the clothes' colors. Each body part's pattern is
searched for near its predicted position, on a grid of cells that are coarser than the pixels.
"""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numba
import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.polarization import (
    calibrated,
    compute_reflected_channels,
    demosaic_image,
    split_mosaic,
    stokes,
)
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray

_CELL_SIZE_M = 0.016
_SEARCH_RADIUS_CELLS = 8
_MIN_CELLS_PER_PART = 25
_SATURATION_DOLP = 0.03
"""Much higher degrees of polarization have equal weight, so the silhouette does not dominate."""
_MIN_CALIBRATION_GAIN = 0.05
_SHIFT_PENALTY_PER_M = 2.0
"""Subtracted from the correlation. It regularizes shifts along a limb, and faint patterns."""


class PolarizationAlignment(NamedTuple):
    """How well a body matches a polarization image. The fields are stored as `polar_*` measures."""

    miss_m: float
    """The mean lateral offset at which the visible parts' patterns are found."""
    gain: float
    """The mean increase in correlation at those offsets. Noise causes an offset, but no gain."""
    agreement: float
    """The correlation of the whole predicted pattern with the measured one, from -1 to 1."""


class _PatternMatch(NamedTuple):
    correlations: FloatArray
    """Of each visible part, shape (parts, row shifts, column shifts)."""
    cell_px: int
    cell_size_m: float
    agreement: float


def measure_polarization_alignment(
    camera: Camera, image: ImageArray, vertices: FloatArray, faces: IntArray, parts: IntArray
) -> PolarizationAlignment | None:
    """Compare a mesh with a polarization image.

    Args:
        camera: The polarization camera.
        image: A raw mosaic, or four channels.
        vertices: World positions in metres, shape (vertices, 3).
        faces: Vertex indices, shape (faces, 3).
        parts: Each vertex's body part index, shape (vertices,).

    Returns:
        The alignment, or None if too little of the mesh is in view.
    """
    if (match := _match_pattern(camera, image, vertices, faces, parts)) is None:
        return None
    shifts_m = np.arange(-_SEARCH_RADIUS_CELLS, _SEARCH_RADIUS_CELLS + 1) * match.cell_size_m
    distances_m = np.hypot.outer(shifts_m, shifts_m).ravel()
    correlations = match.correlations.reshape(-1, len(distances_m))
    best = (correlations - _SHIFT_PENALTY_PER_M * distances_m).argmax(axis=1)
    gains = correlations[np.arange(len(best)), best] - correlations[:, distances_m.argmin()]
    return PolarizationAlignment(distances_m[best].mean(), gains.mean(), match.agreement)


def estimate_calibration_shift_px(
    camera: Camera,
    samples: Iterable[tuple[ImageArray, FloatArray]],
    faces: IntArray,
    parts: IntArray,
) -> FloatArray:
    """Return the offset (x, y) of up to one cell that all parts have in all `samples`.

    A rough calibration causes such an offset, and a wrong pose does not. Each sample is an image
    and the vertices, as for `measure_polarization_alignment`.
    """
    matches = [
        match for sample in samples if (match := _match_pattern(camera, *sample, faces, parts))
    ]
    if not matches:
        return np.zeros(2)
    near = slice(_SEARCH_RADIUS_CELLS - 1, _SEARCH_RADIUS_CELLS + 2)
    means = np.concatenate([match.correlations[:, near, near] for match in matches]).mean(axis=0)
    row, column = np.unravel_index(means.argmax(), means.shape)
    is_distinct = means.max() - means[1, 1] > _MIN_CALIBRATION_GAIN
    return np.array([column - 1.0, row - 1.0]) * matches[0].cell_px * is_distinct


def _match_pattern(
    camera: Camera, image: ImageArray, vertices: FloatArray, faces: IntArray, parts: IntArray
) -> _PatternMatch | None:
    range_m = transform_points(camera.camera_from_world, vertices[0])[2]
    cell_px = max(2, round(_CELL_SIZE_M * camera.focal_px / max(range_m, 0.5)))
    width, height = (side // cell_px * cell_px for side in camera.size)
    cell_camera = camera.with_crop(0, 0, width, height).with_scale(1 / cell_px)
    hits = cast_rays(cell_camera, vertices, faces, closed=True)
    part_count = parts.max() + 1
    if hits.mask.sum() < _MIN_CELLS_PER_PART * part_count:
        return None
    world_normals = hits.interpolate_image(compute_vertex_normals(vertices, faces))[hits.mask]
    normals = normalize_vectors(world_normals) @ camera.camera_from_world[:3, :3].T
    rays = transform_points(camera.camera_from_world, hits.interpolate_image(vertices)[hits.mask])
    predicted = _encode_pattern(compute_reflected_channels(normals, rays, np.ones(len(rays))))
    measured = _extract_measured_pattern(camera, image, cell_px, hits.box)

    cells, cell_parts = np.argwhere(hits.mask), parts[faces[hits.face_map[hits.mask], 0]]
    correlations = _correlate_parts(measured, predicted, cells, cell_parts, part_count)
    visible = np.bincount(cell_parts, minlength=len(correlations)) >= _MIN_CELLS_PER_PART
    unshifted = measured[tuple((cells + _SEARCH_RADIUS_CELLS).T)]
    agreement = float(normalize_vectors(unshifted.ravel()) @ normalize_vectors(predicted.ravel()))
    cell_size_m = cell_px * range_m / camera.focal_px
    return _PatternMatch(correlations[visible], cell_px, cell_size_m, agreement)


def _extract_measured_pattern(
    camera: Camera, image: ImageArray, cell_px: int, box: tuple[int, int, int, int]
) -> FloatArray:
    """Return the pattern in a box of cells padded by the search radius, and 0 outside the image."""
    corner, size = np.reshape(box, (2, 2))
    padded_box = np.array([corner - _SEARCH_RADIUS_CELLS, corner + size + _SEARCH_RADIUS_CELLS])
    clipped_box = padded_box.clip(0, np.array(camera.size) // cell_px)
    (left, top), (right, bottom) = clipped_box
    is_mosaic = image.ndim == 2
    stride = cell_px * (2 if is_mosaic else 1)
    crop = image[top * stride : bottom * stride, left * stride : right * stride]
    if is_mosaic:
        pooled = _pool_mosaic_rows(_pool_mosaic_rows(crop, cell_px).T, cell_px).T
        channels = split_mosaic(pooled / np.iinfo(image.dtype).max)
    else:
        grid_size = right - left, bottom - top
        channels = cv2.resize(demosaic_image(crop), grid_size, interpolation=cv2.INTER_AREA)
    pattern = _encode_pattern(calibrated(channels, camera.polarimetry))
    return np.pad(pattern, [*np.abs(padded_box - clipped_box).T[::-1], (0, 0)])


def _pool_mosaic_rows(mosaic: ImageArray, pair_count: int) -> FloatArray:
    """Average every `pair_count` pairs of rows into one pair, at a tenth of demosaicing's cost.

    The last odd row of each block is omitted. The even and odd means then have the same center,
    so that intensity edges do not appear polarized.
    """
    blocks = mosaic.reshape(-1, 2 * pair_count, mosaic.shape[1])
    means = [blocks[:, rows].mean(1, np.float32) for rows in (np.s_[::2], np.s_[1:-1:2])]
    return np.stack(means, axis=1).reshape(-1, mosaic.shape[1])


def _encode_pattern(channels: FloatArray) -> FloatArray:
    """Return vectors (..., 2) at four times the angle of polarization, with lengths up to 1.

    The factor of four makes them invariant to specular reflection, which rotates the angle by 90
    degrees at unknown locations on the clothes.
    """
    s0, s1, s2 = np.moveaxis(stokes(channels), -1, 0)
    squared_norm = s1**2 + s2**2
    scale = np.sqrt(squared_norm * (squared_norm + (_SATURATION_DOLP * s0) ** 2)) + 1e-12
    pattern = np.stack([s1**2 - s2**2, 2 * s1 * s2], axis=-1) / scale[..., None]
    return pattern.astype(np.float32)


@numba.njit(cache=True, fastmath=True)
def _correlate_parts(
    measured: FloatArray,
    predicted: FloatArray,
    cells: IntArray,
    cell_parts: IntArray,
    part_count: int,
) -> FloatArray:
    """Return correlations, shape (parts, row shifts, column shifts). A perfect match gives 1."""
    shift_count = 2 * _SEARCH_RADIUS_CELLS + 1
    sums = np.zeros((part_count, shift_count, shift_count), np.float32)
    energies = np.full(part_count, 1e-6)
    for cell in range(len(cells)):
        part, x, y = cell_parts[cell], predicted[cell, 0], predicted[cell, 1]
        energies[part] += x * x + y * y
        for dy in range(shift_count):
            row = measured[cells[cell, 0] + dy, cells[cell, 1] :]
            for dx in range(shift_count):
                sums[part, dy, dx] += x * row[dx, 0] + y * row[dx, 1]
    return sums / energies.reshape(-1, 1, 1)
