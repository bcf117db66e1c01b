"""Latency measurement on synthetic sync takes."""

import numpy as np
import pytest

from capture.master.collection import format_sync_failure
from capture.storage.statistics import CameraStatistics, CaptureStatistics
from capture.sync.latency import measure_latency_ns
from polarrig.errors import PolarrigError
from polarrig.recording import RecordingWriter, open_recorded_views
from polarrig.take import RecordedSource
from tests.capture.helpers import EPOCH_NS, MILLISECOND_NS

JUMP_TIMES_S = (0.9, 1.7, 3.1, 4.0)


def write_sync_take(directory, latencies_ms, moving=True, quarter_turns=(0, 0, 0, 0)):
    """Return views that differ in position, contrast, noise and phase. `lossy` drops frames."""
    rng = np.random.default_rng(3)
    y, x = np.mgrid[:60, :80]
    with RecordingWriter(directory / "all.mcap") as writer:
        for index, (camera, latency_ms) in enumerate(latencies_ms.items()):
            kind = "polarization" if camera == "polar" else "depth"
            for time_s in np.arange(rng.uniform(0, 1 / 30), 5, 1 / 30):
                if camera == "lossy" and rng.random() < 0.02:
                    continue
                jump = sum(np.exp(-(((time_s - peak_s) / 0.15) ** 2)) for peak_s in JUMP_TIMES_S)
                distance = np.hypot(x - 25 - 9 * index, y - 45 + (14 + 4 * index) * jump * moving)
                image = 60 + (120 - 25 * index) * np.clip(7 + index - distance, 0, 1)
                image = np.rot90(image, quarter_turns[index])
                time_ns = EPOCH_NS + round(time_s * 1e9) + latency_ms * MILLISECOND_NS
                writer.write_sample(camera, kind, time_ns, rng.normal(image, 2).astype(np.uint8))
    return open_recorded_views(directory, RecordedSource())


@pytest.mark.parametrize("quarter_turns", [(0, 0, 0, 0), (1, 0, 2, 3)])
def test_latency_is_accurate_to_a_tenth_of_a_frame(tmp_path, quarter_turns):
    latencies_ms = {"polar": 14, "early": 0, "late": 95, "lossy": 60}
    views = write_sync_take(tmp_path, latencies_ms, quarter_turns=quarter_turns)
    measured_ns = measure_latency_ns(views)
    for camera, latency_ms in latencies_ms.items():
        expected_ms = latency_ms - latencies_ms["polar"]
        assert measured_ns[camera] / MILLISECOND_NS == pytest.approx(expected_ms, abs=3.3)


def test_sync_take_without_motion_is_rejected(tmp_path):
    with pytest.raises(PolarrigError, match="did not see the same motion"):
        measure_latency_ns(write_sync_take(tmp_path, {"polar": 0, "depth1": 50}, moving=False))


@pytest.mark.parametrize(
    ("dropped", "expected_text"), [(6, "no motion"), (180, "dropped: depth1 has 120 of 300")]
)
def test_failed_sync_take_names_dropped_frames_only_if_they_are_many(dropped, expected_text):
    cameras = {"depth1": CameraStatistics(frames=300 - dropped, dropped=dropped)}
    statistics = CaptureStatistics(frames=300, dropped=dropped, skew_ms=None, cameras=cameras)
    assert expected_text in format_sync_failure(statistics, PolarrigError("no motion"))
