"""Clock estimation in simulated time, checked against the true clocks."""

import numpy as np
import pytest

from capture.network.messages import Pong
from capture.sync.clock import DeviceClock, RigClock
from capture.sync.phase import FREE_RUNNING_PERIOD_NS
from simulation.live.devices import DriftingClock
from tests.capture.helpers import EPOCH_NS, MILLISECOND_NS, SECOND_NS


def simulate_probes(host_clock, rng, duration_s):
    """Yield the true time and the `RigClock` after each probe, with 2 ms of network jitter."""
    clock = RigClock(host_clock)
    for true_ns in range(EPOCH_NS, EPOCH_NS + duration_s * SECOND_NS, 50 * MILLISECOND_NS):
        delays_ns = 100_000 + rng.exponential(2 * MILLISECOND_NS, 2)
        outbound_ns, inbound_ns = delays_ns.astype(int).tolist()
        sent_ns = host_clock.to_reading_ns(true_ns)
        pong = Pong(sent_ns=sent_ns, rig_ns=true_ns + outbound_ns, epoch_ns=0)
        clock.add_probe(pong, host_clock.to_reading_ns(true_ns + outbound_ns + inbound_ns))
        yield true_ns, clock


@pytest.mark.parametrize("drift", [-50e-6, 50e-6])
def test_rig_clock_stays_within_half_a_millisecond_even_without_master(drift):
    host_clock, errors_ns = DriftingClock(EPOCH_NS, 12345, drift), []
    for true_ns, clock in simulate_probes(host_clock, np.random.default_rng(1), 100):
        if clock.synchronized:
            errors_ns.append(clock.rig_from_host(host_clock.to_reading_ns(true_ns)) - true_ns)
    assert np.percentile(np.abs(errors_ns), 99) < 0.2 * MILLISECOND_NS
    later_ns = true_ns + 120 * SECOND_NS  # By then the drift alone amounts to 6 ms.
    error_ns = clock.rig_from_host(host_clock.to_reading_ns(later_ns)) - later_ns
    assert abs(error_ns) < 0.5 * MILLISECOND_NS


def test_device_clock_tolerates_jitter_stalls_and_reset():
    rng, clock, errors_ns = np.random.default_rng(2), DeviceClock(), []
    latency_ns = 60 * MILLISECOND_NS
    for frame_index in range(1200):
        true_clock = DriftingClock(0, 10**15 if frame_index < 900 else 0, 40e-6)
        true_ns = round(frame_index * FREE_RUNNING_PERIOD_NS)
        device_ns = true_clock.to_reading_ns(true_ns)
        stall_ns = 80 * MILLISECOND_NS * (frame_index % 100 < 10)
        delay_ns = latency_ns + rng.exponential(3 * MILLISECOND_NS) + stall_ns
        clock.add_frame(device_ns, true_ns + round(delay_ns))
        if clock.frame_count >= 30:
            errors_ns.append(clock.host_from_device(device_ns) - latency_ns - true_ns)
    assert len(errors_ns) == 1200 - 2 * 29 and np.abs(errors_ns).max() < 0.6 * MILLISECOND_NS
