"""Frame timing and phase locking, in simulated time."""

import numpy as np
import pytest

from capture.network.messages import FrameTiming
from capture.sync.phase import (
    FREE_RUNNING_PERIOD_NS,
    PhaseLock,
    compute_phase_error_ns,
    estimate_frame_timing,
    select_reference_node,
)
from tests.capture.helpers import EPOCH_NS, MILLISECOND_NS, SECOND_NS


def test_reference_node_has_median_phase_across_wraparound():
    timings = {
        phase_ms: FrameTiming(
            time_ns=EPOCH_NS + phase_ms * MILLISECOND_NS, period_ns=FREE_RUNNING_PERIOD_NS
        )
        for phase_ms in (1, 31, 59)
    }
    assert select_reference_node(timings) == select_reference_node(timings, current=59) == 31
    tied_timings = {phase_ms: timings[phase_ms] for phase_ms in (1, 31)}
    assert [select_reference_node(tied_timings, current) for current in tied_timings] == [1, 31]


def test_period_is_estimated_despite_dropped_frames():
    times_ns = [EPOCH_NS + round(index * 1e9 / 29.97) for index in range(200) if index % 7]
    assert estimate_frame_timing(times_ns).period_ns == pytest.approx(1e9 / 29.97, abs=10)


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_triggers_lock_to_kinect_phase_for_any_camera_delay(stride):
    rng = np.random.default_rng(stride)
    for delay_ms in (3, 17, 45):
        start_ns = EPOCH_NS + int(rng.integers(SECOND_NS))
        kinect_timing = FrameTiming(time_ns=start_ns, period_ns=FREE_RUNNING_PERIOD_NS * 1.0001)
        timing = FrameTiming(time_ns=start_ns, period_ns=kinect_timing.period_ns * stride)
        phase_lock, now_ns, exposures_ns = PhaseLock(), EPOCH_NS, []
        for _ in range(200):
            now_ns = max(now_ns, phase_lock.schedule_trigger_ns(now_ns, timing))
            exposures_ns.append(now_ns + round((delay_ms + rng.uniform(0, 1)) * MILLISECOND_NS))
            if len(exposures_ns) > 2:  # A frame arrives two triggers later.
                phase_lock.observe_exposure(exposures_ns[-3], timing)
        errors_ns = [compute_phase_error_ns(time_ns, kinect_timing) for time_ns in exposures_ns]
        assert np.abs(errors_ns[80:]).max() < MILLISECOND_NS
        assert np.abs(np.diff(exposures_ns[1:]) - timing.period_ns).max() < 2 * MILLISECOND_NS
