"""One camera's board corners over a take, interpolated to the take's frame times."""

import logging

import numpy as np

from calibration.target.corner_depths import estimate_corner_depths
from calibration.target.detection import find_board
from calibration.target.images import get_board_stream, read_gray_image
from polarrig.board import CalibrationBoard
from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.geometry.camera import Camera
from polarrig.take import Take, estimate_period_ns
from polarrig.utils.arrays import FloatArray, ImageArray

logger = logging.getLogger(__name__)

TYPICAL_SPEED = 0.5
"""The speed of a hand-held board in m/s, assumed where it cannot be measured."""
TYPICAL_ACCELERATION = 1.0
"""The acceleration of a hand-held board in m/s², assumed where it cannot be measured."""
MAX_SPEED = 3.0
"""In m/s. A higher apparent speed indicates a cut in the footage, or separate photographs."""
MAX_INTERPOLATION_ERROR_M = 5e-4
"""Corners with a larger expected interpolation error are discarded."""

_MAX_DEPTH_SKEW_NS = 1e6
"""A depth image and an infrared image that are closer in time belong to one exposure."""


class CornerTrack:
    """The corners that one camera observes in a take. Each image is searched at most once.

    Args:
        camera: The camera.
        take: The take.
        board: The board to find.
        corner_cache: The corners by image index, which may be shared with an earlier track.
    """

    def __init__(
        self,
        camera: Camera,
        take: Take,
        board: CalibrationBoard,
        corner_cache: dict[int, FloatArray],
    ) -> None:
        self._camera, self._board, self._view = camera, board, take.views[camera.name]
        stream = get_board_stream(self._view)
        self._frame_times_ns, self._image_times_ns = take.times_ns, stream.times_ns
        self._nearest_images = take.find_nearest_samples(stream)
        self._max_interval_ns = 1.5 * estimate_period_ns(self._image_times_ns)
        self._no_corners = np.full((len(board.corner_grid), 3), np.nan)
        self._corner_cache = corner_cache

    def interpolate_corners(self, frame: int) -> FloatArray:
        """Interpolate the corners at a frame's time, with a parabola through three images.

        Returns:
            The corners and their rates per second, shape (2, corners, 3). The last axis holds x
            and y in pixels and the depth reading in metres. Unknown values are NaN.

        Raises:
            PolarrigError: If an image's size differs from the camera's.
        """
        index = int(self._nearest_images[frame])
        # Seeking backwards in a video is slow, so the previous image is read first.
        previous_image = self._read_uncached_image(index - 1)
        if np.isnan(corners := self._detect_corners(index)).all():
            return np.stack([corners, corners])
        self._detect_corners(index - 1, previous_image)
        rate_before, step_before_s = self._compute_finite_difference(index, -1)
        rate_after, step_after_s = self._compute_finite_difference(index, 1)
        quadratic = (rate_after - rate_before) / (step_after_s - step_before_s)
        rate = np.where(
            np.isnan(quadratic),
            np.fmax(rate_before, rate_after),
            rate_after - quadratic * step_after_s,
        )
        offset_s = (self._frame_times_ns[frame] - self._image_times_ns[index]) / 1e9
        interpolated = (
            corners + np.nan_to_num(rate) * offset_s + np.nan_to_num(quadratic) * offset_s**2
        )
        # With no neighboring image the speed is unknown, and with only one the acceleration.
        expected_error_m = abs(offset_s) * np.select(
            [np.isnan(rate), np.isnan(quadratic)],
            [TYPICAL_SPEED, TYPICAL_ACCELERATION * self._max_interval_ns / 3e9],
        )
        is_accurate = expected_error_m < MAX_INTERPOLATION_ERROR_M
        return np.stack([np.where(is_accurate, interpolated, np.nan), rate])

    def _compute_finite_difference(self, index: int, direction: int) -> tuple[FloatArray, float]:
        """Return the mean rate towards image `index + direction`, and the signed step in seconds.

        The rate is NaN if that image is absent, too distant in time, or implausibly different.
        """
        neighbor = index + direction
        if 0 <= neighbor < len(self._image_times_ns):
            step_ns = self._image_times_ns[neighbor] - self._image_times_ns[index]
            if 0 < abs(step_ns) <= self._max_interval_ns:
                step_s, corners = step_ns / 1e9, self._detect_corners(index)
                rate = (self._detect_corners(neighbor) - corners) / step_s
                visible = ~np.isnan(corners[:, 0])
                metres_per_pixel = (
                    self._board.corners[visible].std(0).max() / corners[visible].std(0)[:2].max()
                )
                if not (np.hypot(*rate.T[:2]) * metres_per_pixel > MAX_SPEED).any():
                    return rate, step_s
        return self._no_corners, direction

    def _read_uncached_image(self, index: int) -> ImageArray | None:
        """Read an image, or return None if it is absent, unreadable or already searched."""
        if index < 0 or index in self._corner_cache:
            return None
        try:
            gray = read_gray_image(self._view, index)
        except UnreadableImage:
            logger.debug("Skipping image %d of %s", index, self._camera.name, exc_info=True)
            return None
        if gray.shape[::-1] != self._camera.size:
            raise PolarrigError(
                f"The images of {self._camera.name} differ in size: image {index} is "
                f"{gray.shape[::-1]}; expected {self._camera.size}. Remove the images that were "
                "rotated or resized."
            )
        return gray

    def _detect_corners(self, index: int, gray: ImageArray | None = None) -> FloatArray:
        """Return the corners (corners, 3) of image `index`, which is `gray` if already read."""
        if index not in self._corner_cache:
            gray = self._read_uncached_image(index) if gray is None else gray
            pixels = None if gray is None else find_board(gray, self._board)
            self._corner_cache[index] = (
                self._no_corners
                if pixels is None
                else np.c_[pixels, self._read_corner_depths(index, pixels)]
            )
        return self._corner_cache[index]

    def _read_corner_depths(self, index: int, pixels: FloatArray) -> FloatArray:
        depth_stream = self._view.images
        if self._camera.kind == "depth":
            skews_ns = np.abs(depth_stream.times_ns - self._image_times_ns[index])
            simultaneous = np.flatnonzero(skews_ns < _MAX_DEPTH_SKEW_NS)
            try:
                return estimate_corner_depths(depth_stream.read(simultaneous[0]), pixels)
            except UnreadableImage, IndexError:
                logger.debug("No depth for image %d of %s", index, self._camera.name, exc_info=True)
        return np.full(len(pixels), np.nan)
