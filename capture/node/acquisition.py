"""A node's acquisition loop: it opens and triggers the sensor, and timestamps its frames."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from capture.network.messages import FrameTiming, NodeCommand, sanitize_text
from capture.node.recorder import TimestampedFrame
from capture.sensors import Sensor, SensorError, SensorFrame, SensorOpener, TriggeredSensor
from capture.sync.clock import DeviceClock, RigClock
from capture.sync.phase import PhaseLock, estimate_frame_timing
from capture.threads import run_in_background
from polarrig.geometry.camera import CameraKind
from polarrig.io.codecs import StreamKind
from polarrig.settings.capture import NodeSettings

logger = logging.getLogger(__name__)

_STALL_TIMEOUT_S = 1.0
_REOPEN_TIMEOUT_S = 8.0
"""Allows for a Kinect, which can take 5 s to start."""
_RETRY_DELAY_S = 0.5
_LOSS_REPORT_DURATION_S = 3.0
_COMMAND_POLL_INTERVAL_S = 0.02
_TRIGGER_WAIT_TIMEOUT_S = 0.1
_MIN_CLOCK_FRAME_COUNT = 20
"""After this many frames, a device clock is estimated well enough to timestamp them."""
_HISTORY_FRAME_COUNT = 300
_FPS_WINDOW_FRAME_COUNT = 31


class SensorAcquisition:
    """Streams the sensor that the current command names, and reopens it after any failure.

    Args:
        node: The node's name, from which the camera names are derived.
        open_sensor: Opens a hardware or simulated sensor.
        clock: The initial value of `clock`.
        on_frame: Called on the acquisition thread with each timestamped frame. It must not block.

    Attributes:
        clock: The estimate of the rig clock. The node replaces it if the master's epoch changes.
        command: The master's latest command. The sensor stays closed until there is one.
        latest_frames: The newest frame of each stream.
    """

    def __init__(
        self,
        node: str,
        open_sensor: SensorOpener,
        clock: RigClock,
        on_frame: Callable[[TimestampedFrame], None],
    ) -> None:
        self.clock = clock
        self.command: NodeCommand | None = None
        self._node = node
        self._open_sensor = open_sensor
        self._on_frame = on_frame
        self._error_message: str | None = None
        self._trigger_requested = threading.Event()
        self._reset_stream_state()

    def _reset_stream_state(self) -> None:
        self.latest_frames: dict[StreamKind, TimestampedFrame] = {}
        self._device_clocks: dict[CameraKind, DeviceClock] = defaultdict(DeviceClock)
        # The history is on the host clock, because the rig clock can jump.
        self._host_times_ns: dict[CameraKind, deque[int]] = defaultdict(
            lambda: deque(maxlen=_HISTORY_FRAME_COUNT)
        )
        self._last_arrival_s: dict[CameraKind, float] = {}
        self._details: Mapping[CameraKind, Mapping[str, Any]] = {}
        self._last_loss_s = -float("inf")
        self._phase_lock = PhaseLock()

    @property
    def camera_names(self) -> dict[CameraKind, str]:
        """The names of the sensor's cameras. It is empty until the first command arrives."""
        return self.command.sensor.get_camera_names(self._node) if self.command else {}

    @property
    def fault(self) -> str | None:
        """The message of the last sensor error or of a stalled camera, if there is one."""
        stalled_cameras = [
            camera
            for kind, camera in self.camera_names.items()
            if self._get_frame_age_s(kind) > _STALL_TIMEOUT_S
        ]
        if stalled_cameras and not self._error_message:
            names = " or ".join(stalled_cameras)
            return f"No frames from {names}. Check the sensor's power and cable."
        return self._error_message

    @property
    def ready(self) -> bool:
        """Whether every camera delivers timestamped frames, without a fault."""
        has_all_frames = all(kind in self.latest_frames for kind in self.camera_names)
        return bool(self.camera_names) and has_all_frames and not self.fault

    @property
    def has_transfer_losses(self) -> bool:
        """Whether the driver has recently reported frames that the camera exposed in vain."""
        return time.monotonic() - self._last_loss_s < _LOSS_REPORT_DURATION_S

    @property
    def fps(self) -> dict[str, float]:
        """The recent frame rate by camera name. It is 0 for a stalled camera."""
        rates = dict.fromkeys(self.camera_names.values(), 0.0)
        for kind, camera in self.camera_names.items():
            times_ns = list(self._host_times_ns[kind])[-_FPS_WINDOW_FRAME_COUNT:]
            span_ns = times_ns[-1] - times_ns[0] if times_ns else 0
            if span_ns > 0 and self._get_frame_age_s(kind) < _STALL_TIMEOUT_S:
                rates[camera] = (len(times_ns) - 1) * 1e9 / span_ns
        return rates

    @property
    def frame_timing(self) -> FrameTiming | None:
        """The exposure timing of the depth camera, or otherwise of the polarization camera."""
        kind: CameraKind = "depth" if "depth" in self.camera_names else "polarization"
        if not (host_times_ns := list(self._host_times_ns[kind])):
            return None
        latency_ns = self.get_latency_ns(self.camera_names.get(kind, ""))
        return estimate_frame_timing(
            [self.clock.rig_from_host(host_ns) - latency_ns for host_ns in host_times_ns]
        )

    def get_latency_ns(self, camera: str) -> int:
        """Return the constant latency of `camera`, or 0 if it is unknown."""
        return self.command.latency_ns.get(camera, 0) if self.command else 0

    def _get_frame_age_s(self, kind: CameraKind) -> float:
        """Return the time since the camera's last frame, or 0 while the sensor is starting."""
        now_s = time.monotonic()
        return now_s - self._last_arrival_s.get(kind, now_s)

    def request_trigger(self) -> None:
        """Trigger the sensor now. This has an effect only with `sync = "latest"`."""
        self._trigger_requested.set()

    def run(self, stop_event: threading.Event) -> None:
        """Acquire frames until `stop_event` is set. Errors are reported through `fault`."""
        while not stop_event.is_set():
            try:
                if self.command:
                    self._stream_frames(self.command.sensor, stop_event)
            except SensorError as error:
                logger.debug("The sensor failed", exc_info=True)
                self._error_message = sanitize_text(error)
            except Exception as error:  # The node must survive any error of a vendor library.
                logger.debug("The sensor's driver failed", exc_info=True)
                self._error_message = sanitize_text(
                    f"The sensor's driver failed: {error!r}. Reconnect the sensor."
                )
            self._reset_stream_state()
            stop_event.wait(_RETRY_DELAY_S if self._error_message else _COMMAND_POLL_INTERVAL_S)

    def _stream_frames(self, settings: NodeSettings, stop_event: threading.Event) -> None:
        """Open the sensor, and read it until a command has other settings than `settings`."""
        with self._open_sensor(settings) as sensor, ExitStack() as threads:
            logger.info("Opened the sensor: %r", settings)
            if isinstance(sensor, TriggeredSensor):
                threads.enter_context(run_in_background(partial(self._send_triggers, sensor)))
            opened_s = time.monotonic()
            while not stop_event.is_set() and self.command and self.command.sensor == settings:
                if frame := sensor.read_frame():
                    self._handle_frame(sensor, frame, self.clock.read_host_ns())
                oldest_arrival_s = min(
                    self._last_arrival_s.get(kind, opened_s) for kind in self.camera_names
                )
                if time.monotonic() - oldest_arrival_s > _REOPEN_TIMEOUT_S:
                    raise SensorError(
                        f"The sensor delivered no frames for {_REOPEN_TIMEOUT_S:g} s. "
                        f"Check its power and {_describe_cables(settings)}."
                    )

    def _handle_frame(self, sensor: Sensor, frame: SensorFrame, arrival_ns: int) -> None:
        kind = frame.camera_kind
        camera, device_clock = self.camera_names[kind], self._device_clocks[kind]
        if frame.lost_count:
            logger.debug("%s lost %d %s frames in transfer", camera, frame.lost_count, frame.kind)
            self._last_loss_s = time.monotonic()
        if frame.is_primary:
            device_clock.add_frame(frame.device_ns, arrival_ns)
            self._last_arrival_s[kind] = time.monotonic()
            self._error_message = None
        if device_clock.frame_count < _MIN_CLOCK_FRAME_COUNT or not self.clock.synchronized:
            return
        self._details = self._details or sensor.get_details()
        # The latency is constant from the end of the exposure, and timestamps refer to its middle.
        host_ns = device_clock.host_from_device(frame.device_ns) - frame.exposure_ns // 2
        time_ns = self.clock.rig_from_host(host_ns)
        if frame.is_primary:
            self._host_times_ns[kind].append(host_ns)
        if kind == "polarization" and self.command and (timing := self.command.trigger_timing):
            self._phase_lock.observe_exposure(time_ns - self.get_latency_ns(camera), timing)
        timestamped = TimestampedFrame(camera, time_ns, frame, self._details.get(kind, {}))
        self.latest_frames[frame.kind] = timestamped
        self._on_frame(timestamped)

    def _send_triggers(self, sensor: TriggeredSensor, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            if timing := self.command and self.command.trigger_timing:
                trigger_ns = self._phase_lock.schedule_trigger_ns(self.clock.read_time_ns(), timing)
                delay_ns = max(0, trigger_ns - self.clock.read_time_ns())
                # On Windows, `sleep` has a high-resolution timer and `Event.wait` does not.
                time.sleep(min(delay_ns, 2 * timing.period_ns) / 1e9)
                sensor.trigger_exposure()
            elif self._trigger_requested.wait(_TRIGGER_WAIT_TIMEOUT_S):
                self._trigger_requested.clear()
                sensor.trigger_exposure()


def _describe_cables(settings: NodeSettings) -> str:
    """Return what to check if the sensor in `settings` delivers no frames."""
    is_secondary = getattr(settings, "wired", None) == "secondary"
    if is_secondary or getattr(settings, "trigger", "Software") != "Software":
        return "cable, its sync cable, and that the primary camera runs"
    return "cable"
