"""The search for the board in takes, at frame times that all cameras share."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event

import cv2
import numpy as np

from calibration.target.corner_track import CornerTrack
from calibration.target.images import get_board_stream, read_gray_image
from calibration.target.observations import BoardObservations
from polarrig.board import CalibrationBoard
from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.geometry.camera import Camera
from polarrig.take import CameraView, Take
from polarrig.utils.arrays import FloatArray, IntArray, sample_evenly
from polarrig.utils.progress import show_progress_bar

logger = logging.getLogger(__name__)


MAX_FRAME_COUNT = 150
"""The frames of a take that one pass searches. More frames cost time and add little accuracy."""


class BoardSearch:
    """Searches takes for a board, and keeps each image's corners for a search at other times."""

    def __init__(self, board: CalibrationBoard) -> None:
        self._board = board
        self._corner_caches: dict[tuple[str, str], dict[int, FloatArray]] = defaultdict(dict)

    def find_observations(
        self, takes: Sequence[Take], max_frame_count: int = MAX_FRAME_COUNT
    ) -> BoardObservations:
        """Sample up to `max_frame_count` frames of each take, and omit those without the board.

        Raises:
            PolarrigError: If the takes differ in their cameras or image sizes, or a camera has no
                image that could show the board.
        """
        cameras, board = _create_uncalibrated_cameras(takes[0]), self._board
        expected_sizes = {camera.name: camera.size for camera in cameras}
        results = []
        for take in takes:
            name = take.info.name
            sizes = {camera.name: camera.size for camera in _create_uncalibrated_cameras(take)}
            if sizes != expected_sizes:
                raise PolarrigError(
                    f"{name} and {takes[0].info.name} differ in their cameras or image sizes: "
                    f"{sizes} and {expected_sizes}. Calibrate from takes of one rig."
                )
            logger.info("Searching take %s for the board %s", name, board)
            results.append(_search_take(take, self._create_tracks(take, cameras), max_frame_count))
        frames, samples = map(np.concatenate, zip(*results, strict=True))
        observations = BoardObservations(board, cameras, frames, samples[:, :, 0], samples[:, :, 1])
        return observations.drop_empty_frames()

    def resample_observations(self, take: Take, previous: BoardObservations) -> BoardObservations:
        """Sample the frames of `previous` again, in `take` with slightly different clocks."""
        tracks = self._create_tracks(take, previous.cameras)
        samples = _sample_tracks(tracks, previous.frames, "Tracking the board")
        return replace(
            previous, corners=samples[:, :, 0], rates=samples[:, :, 1]
        ).drop_empty_frames()

    def _create_tracks(self, take: Take, cameras: Sequence[Camera]) -> list[CornerTrack]:
        return [
            CornerTrack(camera, take, self._board, self._corner_caches[take.info.name, camera.name])
            for camera in cameras
        ]


def _create_uncalibrated_cameras(take: Take) -> tuple[Camera, ...]:
    return tuple(
        Camera(name, view.kind, _read_image_size(name, view), np.eye(3), np.eye(4))
        for name, view in take.views.items()
    )


def _read_image_size(camera_name: str, view: CameraView) -> tuple[int, int]:
    """Return the width and height of the first readable image."""
    if view.kind == "depth" and view.infrared is None:
        raise PolarrigError(
            f"The take has no infrared images of {camera_name}, and depth images do not show the "
            "board. Record it again as a board take."
        )
    for index in range(len(get_board_stream(view).times_ns)):
        try:
            height, width = read_gray_image(view, index).shape
        except UnreadableImage:
            logger.debug("Skipping image %d of %s", index, camera_name, exc_info=True)
            continue
        return width, height
    raise PolarrigError(f"{camera_name} has no readable image. Copy its footage again.")


def _search_take(
    take: Take, tracks: list[CornerTrack], max_frame_count: int
) -> tuple[IntArray, FloatArray]:
    """Return the searched frames and their samples, shape (frames, cameras, 2, corners, 3).

    If the board appears in under half of a long take, a second pass samples that part densely.
    """
    all_frames = np.arange(len(take))
    frames = sample_evenly(all_frames, max_frame_count)
    samples = _sample_tracks(tracks, frames, "Finding the board")
    has_board = np.isfinite(samples).any(axis=(1, 2, 3, 4))
    if len(frames) < len(take) and 0 < has_board.mean() < 0.5:
        near_board = np.interp(all_frames, frames, has_board) > 0
        frames = sample_evenly(np.flatnonzero(near_board), max_frame_count)
        samples = _sample_tracks(tracks, frames, "Tracking the board")
    return frames, samples


def _sample_tracks(tracks: list[CornerTrack], frames: IntArray, description: str) -> FloatArray:
    """Interpolate all tracks at `frames`, in one thread per track."""
    cancelled = Event()
    with (
        show_progress_bar(description, len(frames) * len(tracks)) as advance,
        ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool,
    ):

        def sample_track(track: CornerTrack) -> list[FloatArray]:
            samples = []
            for frame in frames:
                if cancelled.is_set():
                    break
                samples.append(track.interpolate_corners(frame))
                advance(1)
            return samples

        try:
            return np.stack(list(pool.map(sample_track, tracks)), axis=1)
        finally:
            cancelled.set()  # Otherwise Ctrl-C would wait until every thread has finished.
