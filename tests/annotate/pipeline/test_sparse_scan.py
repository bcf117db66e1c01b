"""Which frames the sparse scan searches."""

from types import SimpleNamespace

import pytest

from annotate.pipeline.chunk_scan import scan_sparsely
from annotate.storage.takes import FrameChunk


class SteadyTake:
    def __init__(self, frame_count, fps):
        self.frame_count, self.fps = frame_count, fps

    def __len__(self):
        return self.frame_count

    def get_times_s(self, frames):
        return frames / self.fps


@pytest.mark.parametrize(
    ("frame_count", "fps", "counts", "expected_frames"),
    [
        (200, 15, {}, [0, 50]),
        (200, 15, {50: 2}, [0, 25, 50, 75]),
        (200, 15, {0: 0}, [0, 25, 50]),
        (100, 15, {}, [0, 50, 99]),
        (200, 60, {}, [0]),
        (100, 60, {}, [0, 50]),
        (100, 60, {50: 0}, [0, 50, 99]),
        (200, 60, dict.fromkeys(range(100), 0), [0, 20, 40, 60, 80]),
    ],
    ids=[
        "alone",
        "bystander",
        "absent",
        "last chunk",
        "60 fps",
        "short take",
        "late return",
        "empty",
    ],
)
def test_samples_are_omitted_only_beside_a_single_person(frame_count, fps, counts, expected_frames):
    def detect_people(frame):
        searched_frames.append(frame)
        return [None] * counts.get(frame, 1), 3

    searched_frames, handle = [], SimpleNamespace(loaded=SteadyTake(frame_count, fps))
    detector = SimpleNamespace(detect_people=detect_people)
    scanned = scan_sparsely(FrameChunk(handle, 0, 100), detector, uses_colors=False)
    assert list(scanned) == sorted(searched_frames) == expected_frames
