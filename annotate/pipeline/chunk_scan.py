"""Locating everybody in one chunk: in all of its frames, or in a sparse sample of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from annotate.detection.appearance import COLOR_COUNT, measure_colors
from annotate.detection.association import PersonDetection
from annotate.detection.multi_view import MultiViewDetector
from annotate.detection.people_tracking import PeopleTracker
from annotate.storage.takes import FrameChunk, LoadedTake
from polarrig.utils.arrays import FloatArray

_SCAN_INTERVALS_S = (1.7, 0.4)
"""The second interval is for a chunk that seems empty, which a runner may still cross."""
_SEARCH_INTERVAL_S = 0.5
"""In a dense scan, whole images are searched and colors are measured this often."""


class ScannedFrame(NamedTuple):
    """Everybody in one frame."""

    people: list[PersonDetection]
    view_count: int
    """The number of views that show anybody."""
    colors: FloatArray
    """Shape (people, COLOR_COUNT), NaN where not measured."""


def scan_densely(
    chunk: FrameChunk, detector: MultiViewDetector, uses_colors: bool
) -> dict[int, ScannedFrame]:
    """Track everybody through all frames, and return the results by frame."""
    take, frames = chunk.handle.loaded, chunk.frames
    is_searched = (frames - chunk.start) % max(round(_SEARCH_INTERVAL_S * take.fps), 1) == 0
    is_searched[-1] = True
    tracker = PeopleTracker(detector, frames, take.get_times_s(frames))
    return {
        frame: ScannedFrame(
            people, view_count, _measure_frame_colors(take, frame, people, searched and uses_colors)
        )
        for frame, searched, people, view_count in zip(
            frames.tolist(), is_searched, *tracker.track_people(is_searched), strict=True
        )
    }


def scan_sparsely(
    chunk: FrameChunk, detector: MultiViewDetector, uses_colors: bool
) -> dict[int, ScannedFrame]:
    """Search a sample of frames that includes the first, and return the results by frame.

    Every second sample is omitted if the samples beside it show exactly one person. A short take
    keeps both of its samples, because one search may miss the subject.
    """
    scanned: dict[int, ScannedFrame] = {}

    def count_people(frame: int) -> int:
        if frame not in scanned:
            people, view_count = detector.detect_people(frame)
            # Measured at once, because a video would have to seek and decode again to return here.
            colors = _measure_frame_colors(chunk.handle.loaded, frame, people, uses_colors)
            scanned[frame] = ScannedFrame(people, view_count, colors)
        return len(scanned[frame].people)

    for interval_s in _SCAN_INTERVALS_S:
        frames = _list_sample_frames(chunk, interval_s)
        is_short = len(frames) == 2 and len(chunk.frames) == len(chunk.handle.loaded)
        for index, frame in enumerate(frames):
            neighbours = frames[index - 1 : index + 2 : 2]
            if index % 2 == 0 or is_short or any(count_people(other) != 1 for other in neighbours):
                count_people(frame)
        if chunk.stop == len(chunk.handle.loaded) and not scanned[max(scanned)].people:
            count_people(chunk.stop - 1)  # The subject may return before the take ends.
        if any(sample.people for sample in scanned.values()):
            break
    return dict(sorted(scanned.items()))


def _list_sample_frames(chunk: FrameChunk, interval_s: float) -> list[int]:
    """Return evenly spaced frames from the chunk's first one, and the take's last if it is far."""
    take, times_s = chunk.handle.loaded, chunk.handle.loaded.get_times_s(chunk.frames)
    count = max(int(np.ptp(times_s) / interval_s + 1), 2 if len(times_s) == len(take) else 1)
    rows = sorted({index * len(times_s) // count for index in range(count)})
    if chunk.stop == len(take) and times_s[-1] - times_s[rows[-1]] > interval_s / 2:
        rows.append(len(times_s) - 1)
    return [chunk.start + row for row in rows]


def _measure_frame_colors(
    take: LoadedTake, frame: int, people: Sequence[PersonDetection], is_measured: bool
) -> FloatArray:
    if not (is_measured and people):
        return np.full((len(people), COLOR_COUNT), np.nan)
    cameras = take.get_cameras("color")
    images = (take.image(camera.name, frame) for camera in cameras)
    return measure_colors(people, cameras, [image.pixels if image else None for image in images])
