"""The calibration board: its specification string, corner positions and printed pattern."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import cv2
import numpy as np

from polarrig.errors import PolarrigError
from polarrig.utils.arrays import BoolArray, FloatArray

DEFAULT_BOARD = "charuco:7x5:150:112.5:DICT_4X4_50"
"""Fits A0 paper. A Kinect's infrared camera cannot resolve much smaller markers across a room."""
MAX_SQUARES_PER_SIDE = 40
ARUCO_DICTIONARIES = {
    name.upper(): getattr(cv2.aruco, name) for name in dir(cv2.aruco) if name.startswith("DICT_")
}

_MIN_SQUARES_PER_SIDE = 4
_MIN_SQUARE_M = 0.005
_MIN_MARKER_FRACTION = 0.3

_COUNTS = r":(\d{1,4})x(\d{1,4})"
_LENGTH_MM = r":(\d{1,4}(?:\.\d+)?)"
_CHARUCO_PATTERN = re.compile(rf"charuco{_COUNTS}{_LENGTH_MM}{_LENGTH_MM}:(\w+)", re.IGNORECASE)
_CHECKERBOARD_PATTERN = re.compile(rf"che(?:cker|ss)board{_COUNTS}{_LENGTH_MM}", re.IGNORECASE)


@dataclass(frozen=True)
class CalibrationBoard:
    """A ChArUco board, or a plain checkerboard if `dictionary` is None.

    The board frame has its origin at the pattern's top left: x right, y down, z into the board.

    Attributes:
        columns: Number of squares along x.
        rows: Number of squares along y.
        square_m: Side length of a square.
        marker_m: Side length of an ArUco marker.
        dictionary: A key of `ARUCO_DICTIONARIES`.
        legacy: Whether the first square is white, as OpenCV before 4.6 drew boards with an even
            number of rows.
    """

    columns: int
    rows: int
    square_m: float
    marker_m: float = 0.0
    dictionary: str | None = None
    legacy: bool = False

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Parse a specification such as `charuco:4x5:54:40.5:DICT_4X4_1000`.

        ChArUco specifications count squares. Checkerboard specifications, such as
        `checkerboard:4x7:60`, count inner corners. Lengths are in millimetres.

        Raises:
            PolarrigError: `text` is malformed, or its dimensions are invalid.
        """
        if match := _CHARUCO_PATTERN.fullmatch(text.strip()):
            square_m, marker_m = float(match[3]) / 1000, float(match[4]) / 1000
            board = cls(int(match[1]), int(match[2]), square_m, marker_m, match[5].upper())
        elif match := _CHECKERBOARD_PATTERN.fullmatch(text.strip()):
            board = cls(int(match[1]) + 1, int(match[2]) + 1, float(match[3]) / 1000)
        else:
            raise PolarrigError(
                f"{text!r} does not describe a board. Write charuco:COLUMNSxROWS:SQUARE_MM:"
                f"MARKER_MM:DICTIONARY, counting squares, as in {DEFAULT_BOARD}; or checkerboard:"
                "COLUMNSxROWS:SQUARE_MM, counting inner corners, as in checkerboard:4x7:60."
            )
        if problem := board._find_validation_problem():
            raise PolarrigError(f"The board {text!r} is invalid: {problem}.")
        return board

    def _find_validation_problem(self) -> str | None:
        """Describe the first invalid dimension, or return None if the board is valid."""
        shorter_side, longer_side = sorted((self.columns, self.rows))
        if shorter_side < _MIN_SQUARES_PER_SIDE or longer_side > MAX_SQUARES_PER_SIDE:
            return (
                f"it has {self.columns}x{self.rows} squares; expected {_MIN_SQUARES_PER_SIDE} to "
                f"{MAX_SQUARES_PER_SIDE} squares each way"
            )
        if self.square_m < _MIN_SQUARE_M:
            return (
                f"its squares are {self.square_m * 1000:g} mm; expected at least "
                f"{_MIN_SQUARE_M * 1000:g} mm. Give lengths in millimetres"
            )
        if self.dictionary is None:
            return None
        if not _MIN_MARKER_FRACTION * self.square_m <= self.marker_m < self.square_m:
            return (
                f"a marker is {self.marker_m / self.square_m:.0%} of a square; expected "
                f"{_MIN_MARKER_FRACTION * 100:g} to 99%. Give the square's size first"
            )
        if self.dictionary not in ARUCO_DICTIONARIES:
            return f"its dictionary must be one of {', '.join(ARUCO_DICTIONARIES)}"
        available_count = len(self.aruco_dictionary.bytesList)
        required_count = self.columns * self.rows // 2
        if available_count < required_count:
            return (
                f"{self.dictionary} has too few markers ({available_count}; the board needs "
                f"{required_count}). Use a larger dictionary"
            )
        return None

    def __str__(self) -> str:
        """Return the specification in the format that `from_string` parses."""
        if self.dictionary is None:
            return f"checkerboard:{self.columns - 1}x{self.rows - 1}:{self.square_m * 1000:g}"
        sizes_mm = f"{self.square_m * 1000:g}:{self.marker_m * 1000:g}"
        return f"charuco:{self.columns}x{self.rows}:{sizes_mm}:{self.dictionary}"

    @property
    def size_m(self) -> FloatArray:
        """Width and height of the pattern."""
        return np.array([self.columns, self.rows]) * self.square_m

    @cached_property
    def corner_grid(self) -> FloatArray:
        """Inner corners in units of squares, shape (corners, 2), in OpenCV's row-major order."""
        return np.mgrid[1 : self.columns, 1 : self.rows].T.reshape(-1, 2).astype(float)

    @cached_property
    def corners(self) -> FloatArray:
        """Inner corners in the board frame, in metres, shape (corners, 3)."""
        return np.pad(self.corner_grid * self.square_m, ((0, 0), (0, 1)))

    @property
    def aruco_dictionary(self) -> Any:
        """The `cv2.aruco.Dictionary` that `dictionary` names."""
        return cv2.aruco.getPredefinedDictionary(ARUCO_DICTIONARIES[str(self.dictionary)])

    @cached_property
    def white_squares(self) -> BoolArray:
        """Mask of the white squares, shape (rows, columns)."""
        return (np.indices((self.rows, self.columns)).sum(0) + self.legacy) % 2 == 1

    @cached_property
    def marker_corners(self) -> FloatArray:
        """Marker corners in units of squares, shape (markers, 4, 2).

        Markers are in order of their ID, and corners run clockwise from the top left.
        """
        centers = np.argwhere(self.white_squares)[:, None, ::-1] + 0.5
        corner_signs = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
        return centers + corner_signs * self.marker_m / self.square_m / 2

    def compute_black_cells(self) -> FloatArray:
        """Decompose the pattern, including its markers, into black squares.

        Returns:
            Left, top and side length of each square in metres, shape (cells, 3).
        """
        cells = [(x, y, 1.0) for y, x in np.argwhere(~self.white_squares)]
        if self.dictionary is not None:
            dictionary = self.aruco_dictionary
            bits_per_side = dictionary.markerSize + 2  # Includes the black border.
            bit_size = self.marker_m / self.square_m / bits_per_side
            for marker_id, (left, top) in enumerate(self.marker_corners[:, 0]):
                marker_image = dictionary.generateImageMarker(marker_id, bits_per_side)
                cells += [
                    (left + x * bit_size, top + y * bit_size, bit_size)
                    for y, x in np.argwhere(marker_image == 0)
                ]
        return np.array(cells) * self.square_m
