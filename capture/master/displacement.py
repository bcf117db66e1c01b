"""Detection of a camera that has moved since the board take from which it was calibrated.

Each color and polarization camera sends a small snapshot every second. Their median over a board
take shows the room without the board, and later snapshots are compared with it.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path

import cv2
import numpy as np

from capture.storage.take_log import TakeLog
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray, ImageArray

logger = logging.getLogger(__name__)

_MAX_SHIFT_PX = 1.2
"""In a snapshot 320 pixels wide: 0.3 degrees for a color camera, and less for a longer lens."""
_MIN_CORRELATION, _CERTAIN_CORRELATION = 0.3, 0.6
"""A person in front of the room lowers the correlation to between these."""
_MIN_MEAN_ENERGY = 0.03
"""A plainer room cannot show whether its camera has moved."""
_MIN_IMPROVED_TILE_FRACTION = 0.65
"""A camera's motion explains most of the textured tiles, and a moved object's only a few."""
_TILE_GRID = (8, 6)
_MAX_LOG_CONTRAST = 0.06
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-3)
_SHIFTED_SNAPSHOT_COUNT, _UNMATCHED_SNAPSHOT_COUNT = 2, 5
"""How many consecutive snapshots confirm a move. A person who passes the lens spoils a few."""
_BACKGROUND_SNAPSHOT_COUNT = 31


def _normalize_contrast(snapshot: ImageArray) -> FloatArray:
    """Return the log ratio to the local mean, which a change of lighting or exposure preserves.

    It is clipped, so that a person's strong edges do not outweigh the room's faint ones.
    """
    image = cv2.GaussianBlur(snapshot.astype(np.float32) + 4, (0, 0), 1)
    return np.tanh(np.log(image / cv2.blur(image, (11, 11))) / _MAX_LOG_CONTRAST)


def _average_tiles(image: FloatArray) -> FloatArray:
    return cv2.resize(image, _TILE_GRID, interpolation=cv2.INTER_AREA)


class CameraShiftDetector:
    """Compares snapshots with a camera's 8-bit grey `background`, shape (height, width)."""

    def __init__(self, background: ImageArray) -> None:
        self._image = _normalize_contrast(background)
        energies = _average_tiles(self._image**2)
        self._is_textured = energies.mean() >= _MIN_MEAN_ENERGY
        self._textured_tiles = energies >= np.median(energies)

    def measure_shift_px(self, snapshot: ImageArray) -> float | None:
        """Return how far the room has moved in `snapshot`.

        The result is infinite if the room is not found, and None if it cannot be compared.
        """
        if not self._is_textured or snapshot.shape != self._image.shape:
            return None
        image, (height, width) = _normalize_contrast(snapshot), snapshot.shape
        correlation, warp = self._align_image(image, (0, 0))
        if correlation < _CERTAIN_CORRELATION:  # The shift may exceed the alignment's range.
            offset_px, _ = cv2.phaseCorrelate(self._image.copy(), image.copy())
            fits = (correlation, warp), self._align_image(image, offset_px)
            correlation, warp = max(fits, key=lambda fit: fit[0])
        if correlation < _MIN_CORRELATION:
            return np.inf
        aligned = cv2.warpAffine(
            image, warp, (width, height), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        )
        before, after = (_average_tiles((other - self._image) ** 2) for other in (image, aligned))
        if (after < before)[self._textured_tiles].mean() < _MIN_IMPROVED_TILE_FRACTION:
            return 0.0
        points = np.array([[1, 3, 1, 3], [1, 1, 3, 3], [4, 4, 4, 4]]) * [[width], [height], [1]] / 4
        return float(np.linalg.norm(warp @ points - points[:2], axis=0).mean())

    def _align_image(
        self, image: FloatArray, offset_px: tuple[float, float]
    ) -> tuple[float, FloatArray]:
        """Return the correlation and the rigid warp, shape (2, 3). Divergence gives 0."""
        warp = np.c_[np.eye(2), offset_px].astype(np.float32)
        try:
            return cv2.findTransformECC(
                self._image, image, warp, cv2.MOTION_EUCLIDEAN, _ECC_CRITERIA, None, 3
            )
        except cv2.error:
            return 0.0, warp


class DisplacementMonitor:
    """Tracks which cameras have moved, and collects the backgrounds of a board take.

    Args:
        directory: The output of `save_backgrounds`, or None if there is nothing to compare with.
    """

    def __init__(self, directory: Path | None) -> None:
        self._references = {
            path.stem: CameraShiftDetector(background)
            for path in (directory.glob("*.png") if directory else ())
            if (background := _decode_gray(path.read_bytes())) is not None
        }
        self._shifts_px: dict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=_UNMATCHED_SNAPSHOT_COUNT)
        )
        self._last_jpegs: dict[str, bytes] = {}
        self._board_snapshots: dict[str, deque[ImageArray]] = defaultdict(
            lambda: deque(maxlen=_BACKGROUND_SNAPSHOT_COUNT)
        )

    def has_moved(self, camera: str) -> bool:
        """Return whether the latest snapshots of `camera` agree that it has moved."""
        moved_px = list(takewhile(lambda px: px > _MAX_SHIFT_PX, self._shifts_px[camera].copy()))
        shifted_count = np.isfinite(moved_px).sum()
        return (
            shifted_count >= _SHIFTED_SNAPSHOT_COUNT or len(moved_px) == _UNMATCHED_SNAPSHOT_COUNT
        )

    def add_snapshots(self, jpegs: Mapping[str, bytes], *, is_board_take: bool) -> None:
        """Process those of the latest snapshots, by camera name, that are new."""
        for camera, jpeg in jpegs.items():
            if jpeg is self._last_jpegs.get(camera):
                continue
            self._last_jpegs[camera], reference = jpeg, self._references.get(camera)
            if not (is_board_take or reference) or (snapshot := _decode_gray(jpeg)) is None:
                continue
            if is_board_take:
                self._board_snapshots[camera].append(snapshot)
            if reference and (shift_px := reference.measure_shift_px(snapshot)) is not None:
                logger.debug("%s has shifted by %.2f px", camera, shift_px)
                self._shifts_px[camera].appendleft(shift_px)

    def save_backgrounds(self, directory: Path) -> None:
        """Write the median of each camera's snapshots of the board take."""
        for camera, snapshots in self._board_snapshots.copy().items():
            shape = snapshots[-1].shape
            median = np.median([image for image in snapshots if image.shape == shape], axis=0)
            directory.mkdir(exist_ok=True)
            png = cv2.imencode(".png", median.astype(np.uint8))[1]
            (directory / f"{camera}.png").write_bytes(png)


def _decode_gray(data: bytes) -> ImageArray | None:
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE) if data else None


def get_background_directory(study: Study, take_name: str) -> Path:
    """Return the directory of a board take's backgrounds."""
    return study.get_take_directory(take_name) / "backgrounds"


def find_reference_directory(
    study: Study, logs: Iterable[TakeLog], calibration: str | None
) -> Path | None:
    """Return the backgrounds of the board take from which `calibration` was or will be made.

    That is the last board take to be recorded before the calibration existed. The result is None
    if there is none, or if the calibration was imported, and so has no report.
    """
    if calibration and not study.get_calibration_path(calibration).with_suffix(".txt").exists():
        return None
    names = [
        log.name
        for log in logs
        if log.purpose == "board"
        and not study.find_exclusion_reason(log.name)
        and (calibration is None or log.calibration != calibration)
    ]
    return get_background_directory(study, names[-1]) if names else None
