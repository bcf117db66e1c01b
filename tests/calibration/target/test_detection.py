"""Board detection in rendered images."""

from dataclasses import replace

import numpy as np
import pytest

from calibration.target.detection import find_board
from polarrig.board import CalibrationBoard
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import make_rigid_transform, transform_points

CHARUCO = CalibrationBoard.from_string("charuco:7x6:50:37.5:DICT_4X4_50")
CHECKERBOARD = CalibrationBoard.from_string("checkerboard:7x4:50")
CAMERA = Camera(
    "c", "color", (640, 480), np.array([[600, 0, 320], [0, 600, 240], [0, 0, 1.0]]), np.eye(4)
)
APPEARANCES = {
    "plain": lambda image: image,
    "white on black": lambda image: 255 - image,
    "infrared": lambda image: (image * np.linspace(4, 16, 640) ** 2).astype(np.uint16),
}


def make_board_pose(board, roll_rad):
    """Center the board 0.9 m from the camera, tilted, and rotated in its own plane."""
    tilt = make_rigid_transform(np.array([0.4, -0.3, 0]), [0, 0, 0.9])
    roll = make_rigid_transform(np.array([0, 0, roll_rad]), [0, 0, 0])
    return tilt @ roll @ make_rigid_transform(np.eye(3), np.r_[-board.size_m / 2, 0])


def compute_errors_px(corners, board, pose):
    return np.linalg.norm(corners - CAMERA.project(transform_points(pose, board.corners)), axis=1)


@pytest.mark.parametrize("roll_rad", [0.2, 1.7, 3.3])
@pytest.mark.parametrize(
    ("board", "appearance"),
    [
        *((CHARUCO, appearance) for appearance in APPEARANCES),
        (replace(CHARUCO, legacy=True), "plain"),
        (CHECKERBOARD, "plain"),
        (CHECKERBOARD, "infrared"),
    ],
)
def test_all_corners_are_found_in_order(render_board, board, appearance, roll_rad):
    pose = make_board_pose(board, roll_rad)
    image = APPEARANCES[appearance](render_board(board, CAMERA, pose))
    corners = find_board(image, replace(board, legacy=False))
    assert compute_errors_px(corners, board, pose).max() < 0.15


def test_occluded_corners_are_nan(render_board):
    pose = make_board_pose(CHARUCO, 0.2)
    image = render_board(CHARUCO, CAMERA, pose)
    image[:, :290] = 120
    errors_px = compute_errors_px(find_board(image, CHARUCO), CHARUCO, pose)
    assert 12 <= np.isfinite(errors_px).sum() <= 22
    assert np.nanmax(errors_px) < 0.3


@pytest.mark.parametrize(
    "description", ["checkerboard:6x4:50", "checkerboard:7x3:50", str(CHARUCO)]
)
def test_a_different_board_is_not_detected(render_board, description):
    image = render_board(CHECKERBOARD, CAMERA, make_board_pose(CHECKERBOARD, 0.2))
    assert find_board(image, CalibrationBoard.from_string(description)) is None


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("charuco:4x5:54", "does not describe"),
        ("charuco:4x5:40:54:DICT_4X4_50", "square's size first"),
        ("charuco:4x5:0.054:0.04:DICT_4X4_50", "millimetres"),
        ("charuco:4x5:54:40:DICT_9X9_50", "dictionary must be"),
        ("charuco:20x20:54:40:DICT_4X4_50", "too few markers"),
        ("checkerboard:900x4:50", "squares each way"),
    ],
)
def test_invalid_board_descriptions_are_rejected(description, message):
    with pytest.raises(PolarrigError, match=message):
        CalibrationBoard.from_string(description)
