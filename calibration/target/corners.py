"""Subpixel corner refinement from the board's point symmetry about each inner corner.

A rotation by 180 degrees about an inner corner maps the nearby pattern onto itself. This holds
under blur, gamma, glare and inverted printing, all of which shift edges. The method follows Schöps
et al., "Why having 10,000 parameters in your camera model is better than twelve" (2020).

Grid coordinates are positions on the board in units of one square.
"""

from functools import cache

import cv2
import numpy as np

from polarrig.board import CalibrationBoard
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

MIN_CORNER_COUNT = 6
"""The number of corners below which a view of the board is not used."""
SAMPLE_RADIUS = 0.4
"""The distance from a corner, along the edges and in squares, over which symmetry is tested."""
MAX_ASYMMETRY = 0.2
"""As a fraction of the contrast. A finger or a shadow's edge over a corner exceeds it."""
MIN_SQUARE_PX = 5.0

_GROWTH_ROUNDS = 3
_REFINEMENT_ITERATIONS = 6
_MIN_GRID_VARIANCE = 0.2
"""The variance of the corners along their narrowest direction, in squares squared."""
_MIN_INSIDE_FRACTION = 0.7
"""The fraction of a corner's samples that must lie inside the image."""
_MAX_CORNER_SHIFT = 0.25
"""How far refinement may move a corner, in squares."""
_CONVERGED_STEP_PX = 0.05
_NEGLIGIBLE_STEP_PX = 0.01


def locate_corners(
    gray: ImageArray, board: CalibrationBoard, grid_points: FloatArray, image_points: FloatArray
) -> FloatArray:
    """Locate every visible inner corner from a few approximate correspondences.

    Args:
        gray: Single-channel image.
        board: The board in the image.
        grid_points: Grid coordinates, shape (points, 2).
        image_points: The approximate pixels of `grid_points`, shape (points, 2).

    Returns:
        Pixels, shape (corners, 2), with NaN for the corners that were not found.
    """
    corners = np.full(board.corner_grid.shape, np.nan)
    # Each round starts from the previous round's corners, and so extends further from the markers.
    for _ in range(_GROWTH_ROUNDS):
        image_from_grid, _ = cv2.findHomography(grid_points, image_points)
        if image_from_grid is None:
            break
        predicted = _predict_corners(board.corner_grid, image_from_grid, grid_points, image_points)
        refined, found = _refine_corners(gray, board, image_from_grid, predicted)
        previously_found = ~np.isnan(corners[:, 0])
        corners = np.where(found[:, None], refined, np.nan)
        is_complete = found.all() or (found == previously_found).all()
        if is_complete or not constrains_homography(board, found):
            break
        grid_points, image_points = board.corner_grid[found], corners[found]
    return corners


def constrains_homography(board: CalibrationBoard, found: BoolArray) -> bool:
    """Return whether the `found` corners are numerous enough and far from collinear."""
    return bool(
        found.sum() >= MIN_CORNER_COUNT
        and np.linalg.eigvalsh(np.cov(board.corner_grid[found].T))[0] > _MIN_GRID_VARIANCE
    )


def _apply_homography(image_from_grid: FloatArray, points: FloatArray) -> FloatArray:
    pixels = cv2.perspectiveTransform(points.reshape(-1, 1, 2).astype(float), image_from_grid)
    return pixels.reshape(points.shape)


def _predict_corners(
    corner_grid: FloatArray,
    image_from_grid: FloatArray,
    grid_points: FloatArray,
    image_points: FloatArray,
) -> FloatArray:
    """Apply the homography, and interpolate the lens distortion from the known points nearby."""
    weights = 1 / (np.square(corner_grid[:, None] - grid_points).sum(-1) + 1e-3) ** 2
    residuals = image_points - _apply_homography(image_from_grid, grid_points)
    distortion = weights @ residuals / weights.sum(1)[:, None]
    return _apply_homography(image_from_grid, corner_grid) + distortion


@cache
def _build_sample_offsets(board: CalibrationBoard) -> FloatArray:
    """Return offsets (samples, 2) from a corner, in squares, one for each symmetric pair.

    The offsets follow the edges of the squares, and so avoid the markers' codes.
    """
    width = 0.2 if board.dictionary is None else 0.2 * (1 - board.marker_m / board.square_m) + 0.1
    along, across = np.meshgrid(np.linspace(0.03, SAMPLE_RADIUS, 9), np.linspace(-width, width, 12))
    # The shear keeps the samples from aligning with the pixel grid.
    shear = np.linspace(0, 0.02, along.size).reshape(along.shape)
    offsets = np.stack([along, across + shear - 0.01], axis=-1).reshape(-1, 2)
    return np.concatenate([offsets, offsets[:, ::-1] * [-1, 1]])


def _refine_corners(
    gray: ImageArray, board: CalibrationBoard, image_from_grid: FloatArray, initial: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Move each corner to its center of symmetry. Return the pixels and a validity mask."""
    offsets = _build_sample_offsets(board)
    sample_pairs = board.corner_grid[:, None] + np.stack([offsets, -offsets])[:, None]
    centers = _apply_homography(image_from_grid, board.corner_grid)
    offsets_px = _apply_homography(image_from_grid, sample_pairs) - centers[:, None]
    square_px = np.linalg.norm(offsets_px[0], axis=-1) / np.linalg.norm(offsets, axis=-1)
    channels, origin = _compute_smoothed_gradients(gray, initial, float(np.median(square_px)))

    corners, offsets_px = initial - origin, offsets_px.astype(np.float32)
    # For each corner, the Jacobian's four columns and then the intensity differences. The last two
    # unknowns model an illumination gradient, which would otherwise be absorbed as a shift.
    system = np.empty((len(corners), 5, len(offsets)), np.float32)
    for _ in range(_REFINEMENT_ITERATIONS):
        positive, negative, inside = _sample_symmetric_pairs(channels, corners, offsets_px)
        intensity = (positive[:, 0] + negative[:, 0]) / 2
        system[:, [4, 0, 1]] = positive - negative
        system[:, 2:4] = intensity[:, None] * offsets.T.astype(np.float32)
        products = (system[:, :4] @ system.mT).astype(float)
        step = -np.linalg.solve(products[..., :4] + 1e-6 * np.eye(4), products[..., 4:])[..., 0]
        corners = corners + step[:, :2]
        if np.abs(step[:, :2]).max() < _NEGLIGIBLE_STEP_PX:
            break
    corners += origin

    contrast = _measure_contrast(board, offsets, intensity, inside)
    residuals = system[:, 4] + (step[:, None] @ system[:, :4])[:, 0]
    found = (
        (np.sqrt(np.square(residuals).mean(axis=1)) < MAX_ASYMMETRY * np.abs(contrast))
        & (inside.mean(axis=1) > _MIN_INSIDE_FRACTION)
        & (square_px.min(axis=1) > MIN_SQUARE_PX)
        & (np.linalg.norm(corners - initial, axis=1) < _MAX_CORNER_SHIFT * square_px.mean(axis=1))
        & (np.linalg.norm(step[:, :2], axis=1) < _CONVERGED_STEP_PX)
    )
    has_majority_polarity = contrast * np.sign(contrast[found]).sum() > 0
    return corners, found & has_majority_polarity


def _sample_symmetric_pairs(
    channels: FloatArray, corners: FloatArray, offsets_px: FloatArray
) -> tuple[FloatArray, FloatArray, BoolArray]:
    """Sample `channels` at `offsets_px`, shape (2, corners, samples, 2), from each corner.

    Returns:
        The values on either side, each of shape (corners, 3, samples), and whether both of a pair
        are inside the image, shape (corners, samples). The other pairs' values are 0.
    """
    # As complex numbers, the points are added in one long loop instead of many of length 2.
    centers = corners.astype(np.float32).view(np.complex64)
    pixels = (offsets_px.view(np.complex64)[..., 0] + centers).view(np.float32)
    pixels = pixels.reshape(2 * len(corners), -1, 2)
    samples = cv2.remap(channels, pixels, None, cv2.INTER_LINEAR, borderValue=(np.nan,) * 3)
    positive, negative = np.ascontiguousarray(samples.reshape(2, len(corners), -1, 3).mT)
    inside = ~np.isnan(positive[:, 0] + negative[:, 0])
    if not inside.all():
        positive, negative = (np.where(inside[:, None], side, 0) for side in (positive, negative))
    return positive, negative, inside


def _measure_contrast(
    board: CalibrationBoard, offsets: FloatArray, intensity: FloatArray, inside: BoolArray
) -> FloatArray:
    """Return the intensity difference (corners,) between each corner's two diagonals.

    Each diagonal has one color on both sides of a corner, which a plain edge does not. The sign
    is the same for all corners of a board.
    """
    outside_markers = np.abs(offsets).min(axis=1) < _get_marker_margin(board)
    diagonal = np.sign(offsets.prod(axis=1)) * outside_markers * inside
    sample_counts = np.abs(diagonal).sum(1)
    mean = (intensity * np.abs(diagonal)).sum(1) / np.maximum(sample_counts, 1)
    contrast = 2 * ((intensity - mean[:, None]) * diagonal).sum(1) / (sample_counts + 1e-9)
    return contrast * (-1) ** board.corner_grid.sum(axis=1)


def _get_marker_margin(board: CalibrationBoard) -> float:
    """Return the distance between a square's edge and its marker, in squares."""
    return max((1 - board.marker_m / board.square_m) / 2, 0.05)


def _compute_smoothed_gradients(
    gray: ImageArray, points: FloatArray, square_px: float
) -> tuple[FloatArray, FloatArray]:
    """Return the intensity and its x and y gradients around `points`, and that crop's origin."""
    size = np.array(gray.shape[::-1])
    start = np.clip(points.min(axis=0) - square_px, 0, size - 2).astype(int)
    stop = np.clip(points.max(axis=0) + square_px, start + 2, size).astype(int)
    crop = gray[start[1] : stop[1], start[0] : stop[0]].astype(np.float32)
    # The blur is wide enough that the sparse samples hit every edge, and that edges are not
    # aliased by the pixel grid.
    crop = cv2.GaussianBlur(crop, (0, 0), np.clip(0.022 * square_px, 0.6, 8))
    gradients = [cv2.Sobel(crop, -1, *order, ksize=1, scale=0.5) for order in ((1, 0), (0, 1))]
    return cv2.merge([crop, *gradients]), start
