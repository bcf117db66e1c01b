"""The depth readings at a board's corners."""

import cv2
import numpy as np

from polarrig.utils.arrays import FloatArray, ImageArray

_MIN_DEPTH_PIXEL_COUNT = 100
_MIN_DEPTH_FRACTION = 0.3


def estimate_corner_depths(depth_mm: ImageArray, corners: FloatArray) -> FloatArray:
    """Estimate the depth reading at each corner from a smooth surface fitted to the whole board.

    Single pixels are noisy, most of all at the corners, where black meets white.

    Args:
        depth_mm: Depth image, with 0 for invalid pixels.
        corners: Pixels, shape (corners, 2), with NaN for hidden corners.

    Returns:
        Readings in metres, shape (corners,). All are NaN if too little of the board has depth.
    """
    visible_corners = corners[~np.isnan(corners[:, 0])]
    board_mask = np.zeros(depth_mm.shape, np.uint8)
    cv2.fillConvexPoly(board_mask, cv2.convexHull(visible_corners.round().astype(np.int32)), 1)
    rows, columns = np.nonzero(board_mask & (depth_mm > 0))
    if len(rows) < max(_MIN_DEPTH_PIXEL_COUNT, _MIN_DEPTH_FRACTION * board_mask.sum()):
        return np.full(len(corners), np.nan)

    def build_design_matrix(pixels: FloatArray) -> FloatArray:
        x, y = ((pixels - visible_corners.mean(axis=0)) / visible_corners.std(axis=0).max()).T
        return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=1)

    # Inverse depth is linear across a plane. The quadratic terms absorb the lens distortion and
    # the board's bow.
    design = build_design_matrix(np.c_[columns, rows])
    inverse_depths = 1000 / depth_mm[rows, columns]
    inliers = np.ones(len(rows), bool)
    for _ in range(3):
        coefficients = np.linalg.lstsq(design[inliers], inverse_depths[inliers])[0]
        errors = np.abs(design @ coefficients - inverse_depths)
        inliers = errors <= 4 * np.median(errors) + 1e-9
    return 1 / (build_design_matrix(corners) @ coefficients)
