"""Detection of a ChArUco board or a checkerboard in one image."""

from dataclasses import replace

import cv2
import numpy as np

from calibration.target.corners import constrains_homography, locate_corners
from polarrig.board import CalibrationBoard
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray

SEARCH_PIXEL_COUNT = 600_000
"""Images are first searched at about this size, which shrinks color and enlarges infrared."""

_RANSAC_THRESHOLD = 0.15
"""In squares."""
_NORMALIZATION_KERNEL_PX = 61


def find_board(gray: ImageArray, board: CalibrationBoard) -> FloatArray | None:
    """Find the board's inner corners.

    Args:
        gray: Single-channel image: 8-bit, or infrared of any range.
        board: The board to find. A ChArUco board may be printed white on black.

    Returns:
        Pixels, shape (corners, 2), with NaN for hidden corners; or None if there is no board.
    """
    find_corners = _find_charuco_corners if board.dictionary else _find_checkerboard_corners
    for scale in get_search_scales(gray):
        corners = find_corners(gray, board, scale)
        if corners is not None and constrains_homography(board, ~np.isnan(corners[:, 0])):
            return corners
    return None


def has_half_turn_symmetry(board: CalibrationBoard) -> bool:
    """Return whether a 180 degree rotation maps the board onto itself.

    Different cameras cannot number the corners of such a board consistently.
    """
    return board.dictionary is None and (board.columns + board.rows) % 2 == 0


def get_search_scales(gray: ImageArray) -> tuple[float, ...]:
    """Return the scale factors at which to search the image, smallest first."""
    scale = float(np.sqrt(SEARCH_PIXEL_COUNT / gray.size))
    return (scale, 2 * scale) if scale < 0.7 else (scale,)


def find_markers(
    gray: ImageArray, board: CalibrationBoard, scale: float
) -> tuple[IntArray, FloatArray]:
    """Detect all markers of the board's dictionary in the image resized by `scale`.

    Returns:
        The marker IDs, and their corners in pixels of `gray`, shape (markers, 4, 2).
    """
    parameters = cv2.aruco.DetectorParameters()
    parameters.detectInvertedMarker = True
    parameters.adaptiveThreshWinSizeMin = parameters.adaptiveThreshWinSizeMax = 15
    # A marker's contour is close to that of its square, and must not be merged with it.
    parameters.minMarkerDistanceRate = 0.02
    parameters.perspectiveRemoveIgnoredMarginPerCell = 0.25
    parameters.polygonalApproxAccuracyRate = 0.05
    detector = cv2.aruco.ArucoDetector(board.aruco_dictionary, parameters)
    marker_corners, marker_ids, _ = detector.detectMarkers(_prepare_search_image(gray, scale))
    if len(marker_corners) == 0:
        return np.zeros(0, int), np.zeros((0, 4, 2))
    return marker_ids.ravel(), _unscale_pixels(np.concatenate(marker_corners), scale)


def match_markers(
    board: CalibrationBoard,
    marker_ids: IntArray,
    marker_corners: FloatArray,
    max_iterations: int = 2000,
) -> tuple[FloatArray, FloatArray] | None:
    """Match detected markers to the board's layout with RANSAC.

    Args:
        board: The expected board. With an even row count, OpenCV's legacy layout is tried too.
        marker_ids: As `find_markers` returns them.
        marker_corners: As `find_markers` returns them.
        max_iterations: The iteration limit of RANSAC.

    Returns:
        The inlier markers' corners in squares and in pixels, each of shape (points, 2); or None
        unless at least two markers, and more than half of them, are inliers.
    """
    on_board = marker_ids < board.columns * board.rows // 2
    if on_board.sum() < 2:
        return None
    image_points = marker_corners[on_board].reshape(-1, 2)
    best_match, count_to_exceed = None, max(7, len(image_points) / 2)
    for layout in [board] if board.rows % 2 else [board, replace(board, legacy=True)]:
        grid_points = layout.marker_corners[marker_ids[on_board]].reshape(-1, 2)
        _, inliers = cv2.findHomography(
            image_points, grid_points, cv2.RANSAC, _RANSAC_THRESHOLD, maxIters=max_iterations
        )
        inliers = inliers.reshape(-1, 4).all(axis=1).repeat(4)
        if inliers.sum() > count_to_exceed:
            best_match = grid_points[inliers], image_points[inliers]
            count_to_exceed = inliers.sum()
    return best_match


def _prepare_search_image(gray: ImageArray, scale: float) -> ImageArray:
    """Resize the image and convert it to 8 bits."""
    method = cv2.INTER_CUBIC if scale > 1 else cv2.INTER_LINEAR if scale > 0.45 else cv2.INTER_AREA
    image = cv2.resize(gray, None, fx=scale, fy=scale, interpolation=method)
    if image.dtype == np.uint8:
        return image
    # Infrared intensity falls with the square of the range, so only local contrast is meaningful.
    image = image.astype(np.float32)
    local_mean = cv2.blur(image, (_NORMALIZATION_KERNEL_PX, _NORMALIZATION_KERNEL_PX))
    return cv2.convertScaleAbs(np.maximum(image, 0) / (local_mean + 1e-9), alpha=100)


def _unscale_pixels(pixels: FloatArray, scale: float) -> FloatArray:
    return (pixels.astype(float) + 0.5) / scale - 0.5


def _find_charuco_corners(
    gray: ImageArray, board: CalibrationBoard, scale: float
) -> FloatArray | None:
    match = match_markers(board, *find_markers(gray, board, scale))
    return None if match is None else locate_corners(gray, board, *match)


def _find_checkerboard_corners(
    gray: ImageArray, board: CalibrationBoard, scale: float
) -> FloatArray | None:
    image, pattern_size = _prepare_search_image(gray, scale), (board.columns - 1, board.rows - 1)
    flags = cv2.CALIB_CB_ADAPTIVE_THRESH | cv2.CALIB_CB_FAST_CHECK
    found, approximate = cv2.findChessboardCorners(image, pattern_size, flags=flags)
    if not found:  # Each of OpenCV's two detectors finds boards that the other does not.
        found, approximate = cv2.findChessboardCornersSB(image, pattern_size)
    if not found:
        return None
    approximate = _unscale_pixels(_order_corners(image, board, approximate), scale)
    # OpenCV also reports part of a larger board as a match, so test one more square on each side.
    padded = replace(board, columns=board.columns + 2, rows=board.rows + 2)
    corners = locate_corners(gray, padded, board.corner_grid + 1, approximate)
    grid = padded.corner_grid
    inner = ((grid > 1) & (grid <= [board.columns, board.rows])).all(axis=1)
    return corners[inner] if np.isfinite(corners[~inner, 0]).sum() < 2 else None


def _order_corners(image: ImageArray, board: CalibrationBoard, corners: FloatArray) -> FloatArray:
    """Order a checkerboard's corners from its black corner square, as seen from the front."""
    corners = corners.reshape(board.rows - 1, board.columns - 1, 2)
    if np.linalg.det([corners[0, -1] - corners[0, 0], corners[-1, 0] - corners[0, 0]]) < 0:
        corners = corners[:, ::-1]
    square_centers = (corners[1:, 1:] + corners[:-1, :-1]) / 2
    intensities = cv2.remap(image, square_centers, None, cv2.INTER_LINEAR)
    white = board.white_squares[1:-1, 1:-1]
    is_rotated = intensities[white].mean() < intensities[~white].mean()
    return (corners[::-1, ::-1] if is_rotated else corners).reshape(-1, 2)
