"""The outlines, faces and hands of people whose keypoints are known."""

import numpy as np

from annotate.detection.detectors import Detector
from annotate.detection.detectors.extremities import EXTREMITY_AXES
from annotate.detection.detectors.mediapipe import MediaPipeDetector
from annotate.storage.takes import FrameChunk
from polarrig.utils.arrays import FloatArray

_OUTLINE_POINT_COUNT = 80
_EXTREMITY_INTERVAL_S = 0.12
"""Between two runs of the face and hand networks."""


class ChunkDetails:
    """Collects the details that the settings enable, frame by frame, in any order.

    In the methods, `row` is an index into the chunk's frames, and `keypoints` has the shape
    (people, views, 25, 3).

    Args:
        chunk: The frames.
        detector: The detector of the keypoints. If it is MediaPipe, its decoded images are reused.
        person_count: The number of labelled people.

    Attributes:
        shape: The numbers of frames, people and views, which are the arrays' leading axes.
        outlines: For `SubjectDetections.outlines`.
        extremity_axes: For `SubjectDetections.extremity_axes`.
    """

    def __init__(self, chunk: FrameChunk, detector: Detector, person_count: int) -> None:
        take, settings = chunk.handle.loaded, chunk.handle.study.settings.annotate
        self._frames, self._times_s = chunk.frames, take.get_times_s(chunk.frames)
        self._cameras = take.get_cameras("color")
        self._detector = (
            detector if isinstance(detector, MediaPipeDetector) else MediaPipeDetector(take)
        )
        has_depth = settings.surface != "none" and bool(take.get_cameras("depth"))
        self._needs_extremities = settings.face_and_hands and not (
            has_depth or detector.is_precomputed
        )
        self._extremity_rows: list[int] = []
        self.shape = len(chunk.frames), person_count, len(self._cameras)
        point_count = _OUTLINE_POINT_COUNT if settings.silhouettes else 0
        self.outlines = np.full((*self.shape, point_count, 2, 2), np.nan)
        self.extremity_axes = np.full((*self.shape, *EXTREMITY_AXES.shape), np.nan, np.float32)

    def detect_outlines(self, row: int, keypoints: FloatArray) -> None:
        """Fill in one row of `outlines`, if the setting `silhouettes` is on."""
        for person, view in np.ndindex(self.shape[1:]) if self.outlines.size else ():
            self.outlines[row, person, view] = self._detector.detect_outline(
                self._cameras[view].name,
                self._frames[row],
                keypoints[person, view],
                _OUTLINE_POINT_COUNT,
            )

    def detect_extremities(self, row: int, keypoints: FloatArray) -> None:
        """Fill in one row of `extremity_axes`, unless a nearby row or depth shows those parts."""
        gaps_s = np.abs(self._times_s[self._extremity_rows] - self._times_s[row])
        is_due = (gaps_s > _EXTREMITY_INTERVAL_S).all() or row == len(self._frames) - 1
        if not (self._needs_extremities and is_due):
            return
        self._extremity_rows.append(row)
        for person, view in np.ndindex(self.shape[1:]):
            self.extremity_axes[row, person, view] = self._detector.detect_extremity_axes(
                self._cameras[view], self._frames[row], keypoints[person, view]
            )
