"""Fixtures for the calibration tests."""

import cv2
import numpy as np
import pytest

from polarrig.geometry.transforms import transform_points

SQUARE_PX, MARGIN_PX = 48, 40


@pytest.fixture(scope="session")
def render_board():
    """Render a pinhole image of a board. OpenCV draws the pattern, which checks our conventions."""

    def render(board, camera, world_from_board):
        shape = (board.columns, board.rows)
        if board.dictionary:
            opencv_board = cv2.aruco.CharucoBoard(
                shape, board.square_m, board.marker_m, board.aruco_dictionary
            )
            opencv_board.setLegacyPattern(board.legacy)
            size_px = (SQUARE_PX * board.columns, SQUARE_PX * board.rows)
            pattern = opencv_board.generateImage(size_px)
        else:
            square = np.full((SQUARE_PX, SQUARE_PX), 255)
            pattern = np.kron(board.white_squares, square).astype(np.uint8)
        page = np.pad(pattern, MARGIN_PX, constant_values=255) // 5 * 3 + 40
        outline = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * shape
        corners = transform_points(world_from_board, np.c_[outline * board.square_m, np.zeros(4)])
        supersampled = camera.with_scale(2)
        image_from_page, _ = cv2.findHomography(
            outline * SQUARE_PX + MARGIN_PX - 0.5, supersampled.project(corners)
        )
        image = cv2.warpPerspective(
            cv2.blur(page, (3, 3)), image_from_page, supersampled.size, borderValue=110
        )
        image = cv2.resize(image, camera.size, interpolation=cv2.INTER_AREA)
        return image + np.random.default_rng(0).integers(0, 6, image.shape, np.uint8)

    return render
