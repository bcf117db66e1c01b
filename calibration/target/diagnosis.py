"""Diagnosis of missing board detections and of a wrong board description."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np

from calibration.target.detection import find_board, find_markers, get_search_scales, match_markers
from calibration.target.images import get_board_stream, read_gray_image
from calibration.target.observations import BoardObservations
from polarrig.board import MAX_SQUARES_PER_SIDE, CalibrationBoard
from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.take import Take
from polarrig.utils.arrays import ImageArray, sample_evenly

logger = logging.getLogger(__name__)

MIN_VIEW_COUNT = 5

_SAMPLE_IMAGES_PER_TAKE = 16
_MIN_MARKERS_FOR_LAYOUT = 6
_MIN_MARKERS_FOR_SIZE = 8
_LARGEST_DICTIONARIES = (*(f"DICT_{n}X{n}_1000" for n in range(4, 8)), "DICT_ARUCO_ORIGINAL")
"""Each smaller ArUco dictionary is a prefix of the largest one of its family."""


def check_observations(observations: BoardObservations, takes: Sequence[Take]) -> None:
    """Check that every camera has enough views of the described board.

    Args:
        observations: The detections to check.
        takes: The takes that were searched. Some images are read again to find a cause.

    Raises:
        PolarrigError: If images are mirrored, the board is not the described one, or a camera
            has fewer than `MIN_VIEW_COUNT` views.
    """
    board = observations.board
    view_counts = observations.visible.sum(axis=0)
    insufficient = {
        camera.name: count
        for camera, count in zip(observations.cameras, view_counts, strict=True)
        if count < MIN_VIEW_COUNT
    }
    for name in insufficient:
        if _are_mirrored(list(_read_sample_images(takes, name)), board):
            raise PolarrigError(
                f"The images of {name} are mirrored: the board is detected only after flipping "
                "them. Turn off mirroring in the camera or its recorder, or flip the footage."
            )
    if len(insufficient) == len(view_counts) and (
        actual_board := _infer_other_board(takes, insufficient, board)
    ):
        size_unit = "squares" if board.dictionary else "inner corners"
        raise PolarrigError(
            f"The board is not {board}, but looks like {actual_board} (counting {size_unit}). "
            "Correct --board."
        )
    if insufficient:
        listing = ", ".join(f"{name} ({count})" for name, count in insufficient.items())
        raise PolarrigError(
            f"Too few views of the board {board} in {listing}: each camera needs at least "
            f"{MIN_VIEW_COUNT}, and 30 are recommended. Check --board, or record again with the "
            "board nearer, well lit and moving slowly."
        )
    if board.dictionary:
        largest = max(observations.cameras, key=lambda camera: camera.size)
        _check_marker_size(_read_sample_images(takes, largest.name), board)


def _read_sample_images(takes: Sequence[Take], camera_name: str) -> Iterator[ImageArray]:
    for view in (take.views[camera_name] for take in takes):
        indices = np.arange(len(get_board_stream(view).times_ns))
        for index in sample_evenly(indices, _SAMPLE_IMAGES_PER_TAKE):
            try:
                yield read_gray_image(view, index)
            except UnreadableImage:
                logger.debug("Skipping image %d of %s", index, camera_name, exc_info=True)


def _are_mirrored(images: list[ImageArray], board: CalibrationBoard) -> bool:
    original_count = sum(find_board(image, board) is not None for image in images)
    flipped_count = sum(find_board(cv2.flip(image, 1), board) is not None for image in images)
    return flipped_count > 2 * original_count


def _infer_other_board(
    takes: Sequence[Take], camera_names: Iterable[str], board: CalibrationBoard
) -> CalibrationBoard | None:
    """Return another board that a camera shows at least twice, and more often than `board`."""
    infer_board = _infer_charuco_board if board.dictionary else _infer_checkerboard
    for name in camera_names:
        votes = Counter(infer_board(image, board) for image in _read_sample_images(takes, name))
        for candidate, count in votes.most_common():
            if candidate not in (None, board) and count > max(1, votes[board]):
                return candidate
    return None


def _infer_charuco_board(image: ImageArray, board: CalibrationBoard) -> CalibrationBoard | None:
    for dictionary in (board.dictionary, *_LARGEST_DICTIONARIES):
        candidate = replace(board, dictionary=dictionary)
        marker_ids, marker_corners = find_markers(image, candidate, get_search_scales(image)[-1])
        if len(marker_ids) < _MIN_MARKERS_FOR_LAYOUT:
            continue
        for columns in range(3, MAX_SQUARES_PER_SIDE):
            rows = min(np.ceil(2 * (marker_ids.max() + 1) / columns), MAX_SQUARES_PER_SIDE)
            candidate = replace(candidate, columns=columns, rows=int(rows))
            # The correct layout has at least 80% inliers (3.2 of 4 corners per marker), so few
            # RANSAC iterations find it. A wrong layout never reaches that fraction.
            match = match_markers(candidate, marker_ids, marker_corners, max_iterations=25)
            if match is not None and len(match[0]) >= 3.2 * len(marker_ids):
                return candidate
    return None


def _infer_checkerboard(image: ImageArray, board: CalibrationBoard) -> CalibrationBoard | None:
    scale = get_search_scales(image)[0]
    resized = cv2.resize(image, None, fx=scale, fy=scale)
    resized = cv2.normalize(resized, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    found, _, cells = cv2.findChessboardCornersSBWithMeta(resized, (3, 3), cv2.CALIB_CB_LARGER)
    if not found:
        return None
    columns, rows = sorted(cells.shape, reverse=board.columns > board.rows)
    return replace(board, columns=columns + 1, rows=rows + 1)


def _check_marker_size(images: Iterable[ImageArray], board: CalibrationBoard) -> None:
    """Check the ratio of marker to square, the only stated dimension that images can verify."""
    ratios, side_lengths_px = [], []
    for image in images:
        match = match_markers(board, *find_markers(image, board, get_search_scales(image)[0]))
        if match is None or len(match[0]) < 4 * _MIN_MARKERS_FOR_SIZE:
            continue
        grid_points, image_points = (points.reshape(-1, 4, 2) for points in match)
        grid_from_image, _ = cv2.findHomography(image_points.mean(axis=1), grid_points.mean(axis=1))
        rectified = cv2.perspectiveTransform(image_points, grid_from_image)
        ratios.append(np.linalg.norm(np.diff(rectified, axis=1), axis=-1).mean())
        side_lengths_px.append(np.linalg.norm(np.diff(image_points, axis=1), axis=-1).mean())
    if not ratios:
        return
    measured, expected = np.median(ratios), board.marker_m / board.square_m
    # Glare and thresholding move a marker's contour by a pixel or two.
    tolerance = 0.04 + 3 / np.median(side_lengths_px)
    if abs(measured / expected - 1) > tolerance:
        raise PolarrigError(
            f"The board is not {board}: its markers are about {measured:.0%} of a square, not "
            f"{expected:.0%}. Measure both and correct --board."
        )
