"""Sensors that replay a rendered loop in real time, with the timing errors of real hardware.

True time is the host's monotonic clock, which all processes on a machine share. Each simulated PC
and each sensor has its own drifting clock, and frames arrive with latency and jitter.

Like real sensors, they lose frames if their node is late. Buffered ones deliver every frame, and
expose exactly when the loop was rendered, with no trigger. A rehearsal, in which all nodes share
one PC, then does not depend on that PC's load.
"""

import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from capture.sensors import Sensor, SensorError, SensorFrame
from capture.sync.clock import read_host_clock_ns
from capture.sync.phase import FREE_RUNNING_PERIOD_NS
from polarrig.geometry.camera import CameraKind
from polarrig.io.codecs import StreamKind
from polarrig.recording import RecordedStream, open_recorded_streams
from polarrig.settings.capture import FREE_RUNNING_FPS, NodeSettings, PolarizationCameraSettings
from polarrig.take import RecordedSource
from polarrig.utils.arrays import ImageArray

MAX_CLOCK_DRIFT = 50e-6

_LATENCY_RANGES_MS: dict[CameraKind, tuple[int, int]] = {
    "depth": (55, 70),
    "color": (70, 90),
    "polarization": (13, 15),
}
_MEAN_DELIVERY_JITTER_NS = 2e6
_TRIGGER_DELAY_RANGE_NS = (2_200_000, 3_200_000)
_COLOR_EXPOSURE_NS = 10_000_000
_READ_TIMEOUT_S = 0.1
_POLARIZATION_BUFFER_FRAMES = 30


@dataclass(frozen=True)
class DriftingClock:
    """A clock with a constant rate error. Calling it returns its current reading.

    Attributes:
        origin_ns: The true time at which the clock read `start_ns`.
        start_ns: The reading at `origin_ns`.
        drift: The relative rate error. It is positive if the clock runs fast.
    """

    origin_ns: int
    start_ns: int
    drift: float

    def __call__(self) -> int:
        return self.to_reading_ns(read_host_clock_ns())

    def to_reading_ns(self, true_ns: int) -> int:
        """Convert a true time to this clock's reading."""
        return self.start_ns + round((true_ns - self.origin_ns) * (1 + self.drift))

    def to_true_ns(self, reading_ns: int) -> int:
        """Convert a reading of this clock to true time."""
        return self.origin_ns + round((reading_ns - self.start_ns) / (1 + self.drift))


@dataclass(frozen=True)
class SimulatedNodeTiming:
    """The true timing of one node, which the capture software has to estimate.

    Attributes:
        pc_clock: The clock of the node's computer.
        device_clock: The clock of its sensor.
        latency_ns: The minimum time from the end of an exposure to the arrival of its frame.
    """

    pc_clock: DriftingClock
    device_clock: DriftingClock
    latency_ns: dict[CameraKind, int]

    @classmethod
    def from_seed(cls, node: str, origin_ns: int, seed: int) -> Self:
        """Sample a timing. The same arguments give the same result in every process."""
        rng = np.random.default_rng([seed, *node.encode()])
        pc_drift = float(rng.choice([-MAX_CLOCK_DRIFT, MAX_CLOCK_DRIFT]))
        device_drift = rng.uniform(-MAX_CLOCK_DRIFT, MAX_CLOCK_DRIFT)
        pc_clock, device_clock = (
            DriftingClock(origin_ns, int(rng.integers(10**12, 10**14)), drift)
            for drift in (pc_drift, device_drift)
        )
        latency_ns = {
            kind: round(rng.uniform(*range_ms) * 1e6)
            for kind, range_ms in _LATENCY_RANGES_MS.items()
        }
        return cls(pc_clock, device_clock, latency_ns)


class _DecodedLoop:
    """One camera's streams, decoded into memory and indexed cyclically."""

    def __init__(self, kind: CameraKind, streams: dict[str, RecordedStream]) -> None:
        self.first_time_ns = int(streams[kind].times_ns[0])
        self._samples: dict[Any, list[ImageArray]] = {
            name: [stream.read(index) for index in range(len(stream.times_ns))]
            for name, stream in streams.items()
        }

    def get_nearest_samples(self, time_ns: int) -> dict[StreamKind, ImageArray]:
        """Return each stream's sample nearest to `time_ns`, measured from the loop's start."""
        index = round((time_ns - self.first_time_ns) / FREE_RUNNING_PERIOD_NS)
        return {name: samples[index % len(samples)] for name, samples in self._samples.items()}


class ReplayDevice:
    """The simulated hardware of one node, which persists while its sensor is reopened.

    Args:
        node: The node's name.
        loop_directory: The output of `render_loop`.
        timing: The node's clocks and latencies.
        disconnect_flag_path: The device is disconnected while this file exists.
        buffered_fps: The polarization camera's rate, to buffer all frames. With 0, none is.
    """

    def __init__(
        self,
        node: str,
        loop_directory: Path,
        timing: SimulatedNodeTiming,
        disconnect_flag_path: Path,
        buffered_fps: float = 0,
    ) -> None:
        self._node, self._disconnect_flag_path = node, disconnect_flag_path
        self._streams = open_recorded_streams(loop_directory, RecordedSource())
        self._camera_names: dict[CameraKind, str] = {}
        self._loop_lock = threading.Lock()
        self.timing, self.buffered_fps = timing, buffered_fps
        self.loops: dict[CameraKind, _DecodedLoop] = {}
        self.rng = np.random.default_rng(timing.device_clock.start_ns)

    @contextmanager
    def open_sensor(self, settings: NodeSettings) -> Iterator[Sensor]:
        """Open the sensor that `settings` describe, as a hardware driver would."""
        self.require_connected()
        with self._loop_lock:
            self._camera_names = settings.get_camera_names(self._node)
            self.loops = self.loops or self._decode_loops()
        if not isinstance(settings, PolarizationCameraSettings):
            yield _FreeRunningCamera(self, {"color": _COLOR_EXPOSURE_NS, "depth": 0})
        elif self.buffered_fps:
            exposures_ns: dict[CameraKind, int] = {
                "polarization": round(settings.exposure_ms * 1e6)
            }
            yield _FreeRunningCamera(
                self, exposures_ns, round(FREE_RUNNING_FPS / self.buffered_fps)
            )
        else:
            yield _TriggeredCamera(self, round(settings.exposure_ms * 1e6))

    def replace_loop(self, loop_directory: Path) -> None:
        """Decode another output of `render_loop`, and then replay it without a gap."""
        with self._loop_lock:
            self._streams = open_recorded_streams(loop_directory, RecordedSource())
            self.loops = self._decode_loops()

    def _decode_loops(self) -> dict[CameraKind, _DecodedLoop]:
        return {
            kind: _DecodedLoop(kind, self._streams[camera])
            for kind, camera in self._camera_names.items()
        }

    def require_connected(self) -> None:
        """Raise `SensorError` if the device is disconnected or has no loop to replay."""
        if self._disconnect_flag_path.exists() or not self._streams:
            raise SensorError("The sensor has disconnected. Check its power and USB cable.")

    def sample_arrival_time_ns(self, kind: CameraKind, midpoint_ns: int, exposure_ns: int) -> int:
        """Sample the true arrival time of a frame whose exposure is centered on `midpoint_ns`."""
        jitter_ns = round(self.rng.exponential(_MEAN_DELIVERY_JITTER_NS))
        return midpoint_ns + exposure_ns // 2 + self.timing.latency_ns[kind] + jitter_ns

    def create_frames(
        self, kind: CameraKind, midpoint_ns: int, exposure_ns: int
    ) -> list[SensorFrame]:
        """Create one frame per stream, timestamped at the end of the exposure like a real one."""
        clock = self.timing.device_clock
        device_ns = clock.to_reading_ns(midpoint_ns + exposure_ns // 2)
        samples = self.loops[kind].get_nearest_samples(midpoint_ns - clock.origin_ns)
        return [
            SensorFrame(stream_kind, sample, device_ns, exposure_ns)
            for stream_kind, sample in samples.items()
        ]


def _sleep_until(true_ns: int) -> None:
    time.sleep(max(0, true_ns - read_host_clock_ns()) / 1e9)


class _ScheduledFrame(NamedTuple):
    arrival_ns: int
    frame_number: int


class _FreeRunningCamera:
    """A camera at the loop's phase, which exposes one of every `stride` frames."""

    def __init__(
        self, device: ReplayDevice, exposures_ns: dict[CameraKind, int], stride: int = 1
    ) -> None:
        self._device, self._exposures_ns, self._stride = device, exposures_ns, stride
        clock = device.timing.device_clock
        self._exposure_clock = replace(clock, drift=0) if device.buffered_fps else clock
        self._ready_frames: list[SensorFrame] = []
        self._next_frames = {
            kind: self._schedule_frame(kind, self._compute_latest_frame_number(kind) + 1)
            for kind in device.loops
        }

    def _compute_midpoint_ns(self, kind: CameraKind, frame_number: int) -> int:
        """Return the true time of the middle of a frame's exposure."""
        clock = self._exposure_clock
        elapsed_ns = self._device.loops[kind].first_time_ns + round(
            frame_number * FREE_RUNNING_PERIOD_NS
        )
        return clock.to_true_ns(clock.start_ns + elapsed_ns)

    def _compute_latest_frame_number(self, kind: CameraKind) -> int:
        """Return the number of the latest frame that can have arrived by now."""
        timing, clock = self._device.timing, self._exposure_clock
        delay_ns = timing.latency_ns[kind] + self._exposures_ns[kind] // 2
        elapsed_ns = clock.to_reading_ns(read_host_clock_ns() - delay_ns) - clock.start_ns
        return int((elapsed_ns - self._device.loops[kind].first_time_ns) // FREE_RUNNING_PERIOD_NS)

    def _schedule_frame(self, kind: CameraKind, frame_number: int) -> _ScheduledFrame:
        arrival_ns = self._device.sample_arrival_time_ns(
            kind, self._compute_midpoint_ns(kind, frame_number), self._exposures_ns[kind]
        )
        return _ScheduledFrame(arrival_ns, frame_number)

    def read_frame(self) -> SensorFrame | None:
        if not self._ready_frames:
            kind = min(self._next_frames, key=self._next_frames.__getitem__)
            arrival_ns, frame_number = self._next_frames[kind]
            _sleep_until(arrival_ns)
            self._device.require_connected()
            if not self._device.buffered_fps:  # Like an SDK, drop the older frames.
                frame_number = max(frame_number, self._compute_latest_frame_number(kind))
            self._next_frames[kind] = self._schedule_frame(kind, frame_number + self._stride)
            self._ready_frames = self._device.create_frames(
                kind, self._compute_midpoint_ns(kind, frame_number), self._exposures_ns[kind]
            )
            self._ready_frames.sort(key=lambda frame: frame.kind != kind)  # Main stream first.
        return self._ready_frames.pop(0)

    def get_details(self) -> dict[CameraKind, dict[str, Any]]:
        return {kind: {"simulated": True} for kind in self._device.loops}


class _TriggeredCamera:
    """A camera that exposes shortly after each trigger, unless it is busy, and buffers frames."""

    def __init__(self, device: ReplayDevice, exposure_ns: int) -> None:
        self._device, self._exposure_ns = device, exposure_ns
        self._midpoints_ns: queue.Queue[int] = queue.Queue(_POLARIZATION_BUFFER_FRAMES)
        self._busy_until_ns = 0

    def trigger_exposure(self) -> None:
        start_ns = read_host_clock_ns() + int(self._device.rng.integers(*_TRIGGER_DELAY_RANGE_NS))
        if start_ns > self._busy_until_ns and not self._midpoints_ns.full():
            self._busy_until_ns = start_ns + self._exposure_ns
            self._midpoints_ns.put(start_ns + self._exposure_ns // 2)

    def read_frame(self) -> SensorFrame | None:
        device, exposure_ns = self._device, self._exposure_ns
        device.require_connected()
        try:
            midpoint_ns = self._midpoints_ns.get(timeout=_READ_TIMEOUT_S)
        except queue.Empty:
            return None
        _sleep_until(device.sample_arrival_time_ns("polarization", midpoint_ns, exposure_ns))
        return device.create_frames("polarization", midpoint_ns, exposure_ns)[0]

    def get_details(self) -> dict[CameraKind, dict[str, Any]]:
        return {"polarization": {"simulated": True}}
