"""Everybody's tracks in intervals of one view, independent of the other cameras' clocks."""

from dataclasses import replace
from functools import cache

import numpy as np

from annotate.consistency.tracks import TRACKED_JOINTS, KeypointTrack
from annotate.detection.detectors import create_detector
from annotate.detection.single_view import track_all_people
from polarrig.geometry.camera import Camera
from polarrig.take import Take
from polarrig.utils.arrays import FloatArray

_DETECTION_RATE_HZ = 15
_MIN_SAMPLE_COUNT = 32
"""A short interval is sampled at a higher rate, to get this many images."""
_MIN_TRACK_LENGTH = 3


class ViewTracker:
    """Tracks the people in single views of a take, and remembers each result."""

    def __init__(self, take: Take) -> None:
        self._take = take
        self._track_interval = cache(self._detect_tracks)

    def track_people(self, camera: Camera, start_s: float, end_s: float) -> list[KeypointTrack]:
        """Return the tracks of `TRACKED_JOINTS` between two of the camera's own timestamps."""
        times_s = self._take.views[camera.name].images.times_ns / 1e9
        start, stop = np.searchsorted(times_s, [start_s, end_s]).tolist()
        tracks = (
            KeypointTrack.from_keypoints(camera, times_s[images], keypoints, TRACKED_JOINTS)
            for images, keypoints in self._track_interval(camera.name, start, stop)
        )
        return [track for track in tracks if len(track.times_s) >= _MIN_TRACK_LENGTH]

    def _detect_tracks(
        self, camera: str, start: int, stop: int
    ) -> list[tuple[FloatArray, FloatArray]]:
        """Return the image indices and BODY_25 keypoints of each track in a range of images."""
        view = replace(self._take, views={camera: self._take.views[camera]})
        stride = min(round(view.fps / _DETECTION_RATE_HZ), (stop - start) // _MIN_SAMPLE_COUNT)
        images = np.arange(start, stop, max(stride, 1))
        tracks = track_all_people(create_detector(view), camera, images)
        return [(images[track.rows], np.array(track.keypoints)) for track in tracks]
