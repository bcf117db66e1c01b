"""The PDF that `polarrig calibrate board` writes."""

import re
import zlib

import cv2
import numpy as np

from polarrig.board import CalibrationBoard

BOARD = CalibrationBoard.from_string("charuco:7x6:50:37.5:DICT_4X4_50")
MM_PER_POINT = 25.4 / 72


def test_the_pdf_matches_the_opencv_pattern_at_true_size(run_cli, tmp_path):
    result = run_cli("calibrate", "board", tmp_path / "b.pdf", "--board", BOARD)
    assert "A2" in result.output
    pdf = (tmp_path / "b.pdf").read_bytes()
    page_pt = [float(n) for n in re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+)", pdf).groups()]
    np.testing.assert_allclose(np.multiply(page_pt, MM_PER_POINT), (594, 420))

    drawing = zlib.decompress(re.search(rb"stream\n(.*?)endstream", pdf, re.DOTALL)[1])
    points_mm = np.array(re.findall(rb"([\d.]+) ([\d.]+) [ml]\s", drawing), float) * MM_PER_POINT
    squares = points_mm[4:].reshape(-1, 4, 2) * (1, -1)  # The first rectangle is the page.
    np.testing.assert_allclose(np.ptp(squares, axis=(0, 1)), (350, 300), atol=0.01)
    actual = np.full((6 * 48, 7 * 48), 255)
    for square in np.rint((squares - squares.min(axis=(0, 1))) * 48 / 50).astype(int):
        (left, top), (right, bottom) = square.min(axis=0), square.max(axis=0)
        actual[top:bottom, left:right] = 0
    opencv_board = cv2.aruco.CharucoBoard((7, 6), 48, 36, BOARD.aruco_dictionary)
    assert (actual == opencv_board.generateImage((7 * 48, 6 * 48))).all()


def test_a_symmetric_board_is_written_with_a_warning(run_cli, tmp_path):
    arguments = "calibrate", "board", tmp_path / "b.pdf", "--board"
    assert "upside down" in run_cli(*arguments, "checkerboard:6x4:30").output
    assert "upside down" not in run_cli(*arguments, "checkerboard:7x4:30").output
