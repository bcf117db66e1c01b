"""Estimation of the offset and drift between clocks, from samples with a random delay.

There are three kinds of clock. A device clock runs inside a sensor, a host clock is the monotonic
clock of one PC, and the rig clock is the master's host clock shifted to Unix time.

A delay is never negative, so the true offset lies on the lower envelope of the samples and not at
their mean. The envelope is fitted as a line, whose slope is the drift.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from capture.network.messages import Pong

type ClockFunction = Callable[[], int]
"""Returns a clock's current time in nanoseconds."""

read_host_clock_ns: ClockFunction = time.perf_counter_ns
"""Shared by all processes of a PC. `time.monotonic` steps by 16 ms on Windows before 3.13."""

_BUCKET_NS = 500_000_000
_BUCKET_COUNT = 120
"""One minute of history, which is short enough to track an oscillator as it warms up."""
_CANDIDATE_DRIFTS = np.linspace(-300e-6, 300e-6, 601)
_DRIFT_SHRINKAGE_SPAN_NS = 4e9
"""Over a shorter span the slope is mostly noise, so it is shrunk towards zero."""


@dataclass(frozen=True)
class _LinearOffset:
    origin_ns: int
    offset_ns: int
    """The offset at `origin_ns`."""
    drift: float


class LowerEnvelope:
    """The line that lies below all recent (time, offset) samples and is closest on average."""

    def __init__(self) -> None:
        self.sample_count = 0
        self._bucket_minima: deque[tuple[int, int]] = deque(maxlen=_BUCKET_COUNT)
        self._line = _LinearOffset(0, 0, 0.0)

    def predict_offset_ns(self, time_ns: int) -> int:
        """Return the line's value at `time_ns`, or 0 if there are no samples."""
        line = self._line
        return line.offset_ns + round(line.drift * (time_ns - line.origin_ns))

    def add_sample(self, time_ns: int, offset_ns: int) -> None:
        """Add the offset measured at `time_ns`, and refit if it is the lowest of its bucket."""
        self.sample_count += 1
        minima = self._bucket_minima
        if minima and minima[-1][0] // _BUCKET_NS == time_ns // _BUCKET_NS:
            if offset_ns >= minima[-1][1]:
                return
            minima.pop()
        minima.append((time_ns, offset_ns))
        # Subtract as integers, because float64 cannot represent Unix time in nanoseconds.
        times, offsets = (np.array(minima) - (time_ns, offset_ns)).T.astype(float)
        intercepts = (offsets - np.outer(_CANDIDATE_DRIFTS, times - times.mean())).min(axis=1)
        span = np.ptp(times)
        best_drift = _CANDIDATE_DRIFTS[intercepts.argmax()]
        drift = best_drift * span**2 / (span**2 + _DRIFT_SHRINKAGE_SPAN_NS**2)
        intercept_ns = round((offsets - drift * times).min())
        self._line = _LinearOffset(time_ns, offset_ns + intercept_ns, drift)


class RigClock:
    """A node's estimate of the rig clock, from the fastest probes in each direction.

    Attributes:
        read_host_ns: Reads the node's host clock.
        epoch_ns: The epoch of the master's clock that this estimate belongs to.
    """

    MIN_PROBE_COUNT = 20

    def __init__(self, read_host_ns: ClockFunction, epoch_ns: int | None = None) -> None:
        self.read_host_ns = read_host_ns
        self.epoch_ns = epoch_ns
        self._outbound = LowerEnvelope()
        self._inbound = LowerEnvelope()

    def add_probe(self, pong: Pong, received_ns: int) -> None:
        """Add a round trip whose reply arrived at `received_ns` on the host clock."""
        self._outbound.add_sample(pong.sent_ns, pong.rig_ns - pong.sent_ns)
        self._inbound.add_sample(received_ns, received_ns - pong.rig_ns)

    @property
    def synchronized(self) -> bool:
        return self._inbound.sample_count >= self.MIN_PROBE_COUNT

    def rig_from_host(self, host_ns: int) -> int:
        """Convert a time from the host clock to the rig clock."""
        outbound_ns, inbound_ns = self._predict_offsets_ns(host_ns)
        return host_ns + (outbound_ns - inbound_ns) // 2

    def read_time_ns(self) -> int:
        """Return the current time on the rig clock."""
        return self.rig_from_host(self.read_host_ns())

    @property
    def error_bound_ms(self) -> float:
        """Half the fastest round trip: the error if all of its delay were in one direction."""
        return abs(sum(self._predict_offsets_ns(self.read_host_ns()))) / 2e6

    def _predict_offsets_ns(self, host_ns: int) -> tuple[int, int]:
        return self._outbound.predict_offset_ns(host_ns), self._inbound.predict_offset_ns(host_ns)


class DeviceClock:
    """Maps a camera's clock to the host clock. The result includes its constant latency."""

    def __init__(self) -> None:
        self._envelope = LowerEnvelope()
        self._last_device_ns = 0

    def add_frame(self, device_ns: int, arrival_ns: int) -> None:
        """Add a frame's timestamp on the device clock and its arrival on the host clock."""
        if device_ns < self._last_device_ns:  # The sensor has reset its clock.
            self._envelope = LowerEnvelope()
        self._last_device_ns = device_ns
        self._envelope.add_sample(device_ns, arrival_ns - device_ns)

    def host_from_device(self, device_ns: int) -> int:
        """Return the earliest host time at which a frame with this timestamp can arrive."""
        return device_ns + self._envelope.predict_offset_ns(device_ns)

    @property
    def frame_count(self) -> int:
        """The number of frames since the device clock was last reset."""
        return self._envelope.sample_count
