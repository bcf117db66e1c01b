"""The node service. It executes the master's last command, even while the master is unreachable."""

import logging
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from capture.network.connection import ReceivedMessage, ZmqConnection, connect_to_master
from capture.network.keys import NodeCredentials
from capture.network.messages import (
    PEER_TIMEOUT_S,
    Heartbeat,
    NodeCommand,
    Ping,
    Pong,
    StorageReply,
    StorageRequest,
    TriggerTick,
)
from capture.node.acquisition import SensorAcquisition
from capture.node.frame_checks import (
    estimate_dolp_noise,
    estimate_saturated_fraction,
    is_subject_in_view,
)
from capture.node.monitor import FrameMonitor
from capture.node.recorder import TakeRecorder, TimestampedFrame
from capture.sensors import SensorOpener, get_sensor_driver, open_hardware_sensor
from capture.storage.node_storage import NodeStorage
from capture.sync.clock import ClockFunction, RigClock, read_host_clock_ns
from capture.sync.phase import FREE_RUNNING_PERIOD_NS
from capture.threads import run_in_background

logger = logging.getLogger(__name__)

_PROBE_INTERVAL_S = 0.05
_HEARTBEAT_INTERVAL_S = 0.2
_STATUS_POLL_INTERVAL_S = 0.1
_RECONNECT_TIMEOUT_S = 3.0
"""A silent connection is replaced, because TCP backs off for minutes after a network outage."""
_LATE_FRAME_TIMEOUT_NS = 600_000_000
"""How long after the end of a take its last frames can still arrive."""
_MAX_CAMERA_LATENCY_NS = 200_000_000
_MAX_FRAME_AGE_NS = 500_000_000
"""If the newest frame is older than this, the sensor has stalled."""
_TICK_HISTORY_LENGTH = 8


def install_stop_signal_handlers() -> threading.Event:
    """Return an event that SIGINT and SIGTERM set, so that neither interrupts a file write."""
    stop_event = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    return stop_event


@contextmanager
def _log_errors(message: str) -> Iterator[None]:
    """Log and suppress any error, because a fault in monitoring must not end a recording."""
    try:
        yield
    except Exception as error:
        _log_error_once(message, repr(error))
        logger.debug(message, exc_info=True)


@lru_cache(maxsize=16)
def _log_error_once(message: str, error: str) -> None:
    logger.error("%s: %s. The node continues.", message, error)


class Node:
    """Records one sensor to the local disk, and serves the recordings to the master.

    Args:
        credentials: The node's key file. All other settings come from the master.
        recording_directory: Recordings are stored under `recording_directory / <node name>`.
        open_sensor: Opens the sensor. The default uses the drivers in `SENSOR_DRIVERS`.
        clock: Reads the host clock in nanoseconds.
        bounded_queue: Whether to drop frames that wait too long for the disk, to limit the memory.
    """

    def __init__(
        self,
        credentials: NodeCredentials,
        recording_directory: Path,
        open_sensor: SensorOpener = open_hardware_sensor,
        clock: ClockFunction = read_host_clock_ns,
        *,
        bounded_queue: bool = True,
    ) -> None:
        self._credentials, self._bounded_queue = credentials, bounded_queue
        self._storage = NodeStorage(recording_directory, credentials.node)
        self._acquisition = SensorAcquisition(
            credentials.node, open_sensor, RigClock(clock), self._handle_frame
        )
        # The last is the current take's. The others are still writing their queued frames.
        self._recorders: list[TakeRecorder] = []
        self._tick_times_ns: deque[int] = deque(maxlen=_TICK_HISTORY_LENGTH)
        self._last_received_s = -float("inf")
        self._monitor = FrameMonitor(self._acquisition)

    def run(self, stop: threading.Event, on_status: Callable[[str], None] = lambda _: None) -> None:
        """Serve the master until `stop` is set, and then finish all open files.

        Args:
            stop: Set it from another thread or a signal handler to shut the node down.
            on_status: Called from a background thread with a message whenever the state changes.
        """
        try:
            with (
                ThreadPoolExecutor(1) as self._request_executor,
                run_in_background(self._acquisition.run),
                run_in_background(partial(self._report_status_changes, on_status)),
            ):
                while not stop.is_set():
                    with _log_errors("The connection to the master failed"):
                        self._serve_connection(stop)
                    stop.wait(_HEARTBEAT_INTERVAL_S)
        finally:
            for recorder in self._recorders:
                recorder.close(wait=True)

    def _serve_connection(self, stop_event: threading.Event) -> None:
        """Connect to the master, and send heartbeats until it times out or the node stops."""
        logger.debug("Connecting to the master at %s", self._credentials.master)
        # Clock probes have their own connection, so that no large message delays them.
        with (
            connect_to_master(self._credentials) as control_connection,
            connect_to_master(self._credentials) as probe_connection,
            control_connection.receive_in_background(
                partial(self._handle_message, control_connection)
            ),
            probe_connection.receive_in_background(self._handle_pong),
            run_in_background(partial(self._send_probes, probe_connection)),
        ):
            connected_s = time.monotonic()
            while not stop_event.is_set():
                idle_s = time.monotonic() - max(connected_s, self._last_received_s)
                if idle_s >= _RECONNECT_TIMEOUT_S:
                    return
                with _log_errors("Cannot send a heartbeat"):
                    self._close_finished_take()
                    control_connection.send_message(self.build_heartbeat())
                with _log_errors("Cannot check or preview the frames"):
                    self._monitor.process_frames(control_connection)
                # On Windows, Ctrl-C interrupts `sleep` but not `Event.wait`.
                time.sleep(_HEARTBEAT_INTERVAL_S)

    def _send_probes(self, connection: ZmqConnection, stop_event: threading.Event) -> None:
        while not stop_event.wait(_PROBE_INTERVAL_S):
            connection.send_message(Ping(sent_ns=self._acquisition.clock.read_host_ns()))

    def _handle_pong(self, received: ReceivedMessage) -> None:
        clock, pong = self._acquisition.clock, received.message
        received_ns = clock.read_host_ns()
        if not isinstance(pong, Pong):
            return
        if pong.epoch_ns != clock.epoch_ns:
            clock = self._acquisition.clock = RigClock(clock.read_host_ns, pong.epoch_ns)
        clock.add_probe(pong, received_ns)

    def _handle_message(self, connection: ZmqConnection, received: ReceivedMessage) -> None:
        self._last_received_s = time.monotonic()
        match message := received.message:
            case NodeCommand():
                previous = self._acquisition.command
                interval_changed = not previous or previous.interval != message.interval
                if interval_changed:
                    self._apply_interval(message)
                self._acquisition.command = message
                if interval_changed:
                    connection.send_message(self.build_heartbeat())
            case TriggerTick():
                self._handle_tick(message.time_ns)
            case StorageRequest():
                self._request_executor.submit(self._handle_request, connection, message)

    def _apply_interval(self, command: NodeCommand) -> None:
        """Switch to the command's interval. A take whose file was closed resumes in a new file."""
        interval, recorder = command.interval, self._current_recorder
        if recorder and not recorder.closed and interval and recorder.interval.id == interval.id:
            recorder.interval = interval
            return
        if recorder:
            recorder.close()
        if interval:
            stream_count = len(get_sensor_driver(command.sensor.sensor).stream_kinds)
            self._recorders = [
                *(previous for previous in self._recorders if previous.writing),
                TakeRecorder(
                    self._storage,
                    interval,
                    stream_count,
                    1e9 / command.fps,
                    bounded=self._bounded_queue,
                ),
            ]

    @property
    def _current_recorder(self) -> TakeRecorder | None:
        return next(reversed(self._recorders), None)

    @property
    def _writing(self) -> bool:
        return any(recorder.writing for recorder in self._recorders)

    @property
    def _fault(self) -> str | None:
        return self._acquisition.fault or (self._recorders[-1].fault if self._writing else None)

    def _close_finished_take(self) -> None:
        clock, recorder = self._acquisition.clock, self._current_recorder
        if (
            recorder
            and clock.synchronized
            and clock.read_time_ns() > recorder.interval.stop_ns + _LATE_FRAME_TIMEOUT_NS
        ):
            recorder.close()

    def _handle_frame(self, timestamped: TimestampedFrame) -> None:
        command, camera = self._acquisition.command, timestamped.camera
        exposure_time_ns = timestamped.time_ns - self._acquisition.get_latency_ns(camera)
        is_triggered = timestamped.frame.kind == "polarization"
        if command and command.trigger_timing:
            # Free-running cameras record one more frame at each end of the take, so that every
            # polarization frame has its nearest neighbour.
            uncertainty_ns = 0 if camera in command.latency_ns else _MAX_CAMERA_LATENCY_NS
            margin_ns = 0 if is_triggered else round(FREE_RUNNING_PERIOD_NS) + uncertainty_ns
            self._record_frame(timestamped, exposure_time_ns, margin_ns)
        elif is_triggered:
            # With `sync = "latest"`, the frame gets the time of the tick that triggered it.
            ticks_ns = [tick for tick in list(self._tick_times_ns) if tick <= exposure_time_ns]
            if ticks_ns:
                self._record_frame(replace(timestamped, time_ns=ticks_ns[-1]), ticks_ns[-1])

    def _handle_tick(self, time_ns: int) -> None:
        """Trigger an exposure, and record the newest free-running frames with the tick's time."""
        self._tick_times_ns.append(time_ns)
        self._acquisition.request_trigger()
        for timestamped in list(self._acquisition.latest_frames.values()):
            is_recent = time_ns - timestamped.time_ns <= _MAX_FRAME_AGE_NS
            if timestamped.frame.kind != "polarization" and is_recent:
                self._record_frame(replace(timestamped, time_ns=time_ns), time_ns)

    def _record_frame(
        self, timestamped: TimestampedFrame, exposure_time_ns: int, margin_ns: int = 0
    ) -> None:
        """Record the frame if it was exposed within `margin_ns` of the current take."""
        if recorder := self._current_recorder:
            interval = recorder.interval
            if interval.start_ns - margin_ns <= exposure_time_ns < interval.stop_ns + margin_ns:
                recorder.enqueue_frame(timestamped)

    def _handle_request(self, connection: ZmqConnection, request: StorageRequest) -> None:
        if any(
            recorder.writing and recorder.interval.id == request.recording
            for recorder in self._recorders
        ):
            error = f"recording {request.recording} is still being written"
            reply, blob = StorageReply(error=error), b""
        else:
            reply, blob = self._storage.handle_request(request)
        connection.send_message(reply.model_copy(update={"request_id": request.request_id}), blob)

    def build_heartbeat(self) -> Heartbeat:
        """Return the node's current state, as it is sent to the master."""
        acquisition, clock = self._acquisition, self._acquisition.clock
        command, latest_frames = acquisition.command, acquisition.latest_frames
        recorder = self._current_recorder if command and command.interval else None
        mosaic, skeletons = latest_frames.get("polarization"), latest_frames.get("skeletons")
        return Heartbeat(
            interval=command.interval if command else None,
            writing=self._writing,
            ready=acquisition.ready and clock.synchronized,
            epoch_ns=clock.epoch_ns,
            fault=self._fault,
            fps=acquisition.fps,
            clock_error_ms=clock.error_bound_ms if clock.synchronized else None,
            dropped=recorder.dropped_count if recorder else 0,
            queue_fill_fraction=recorder.queue_fill_fraction if recorder else 0,
            cpu_bound=recorder is not None and not recorder.disk_bound,
            transfer_losses=acquisition.has_transfer_losses,
            free_bytes=self._storage.free_bytes,
            frame_timing=acquisition.frame_timing if clock.synchronized else None,
            saturated_fraction=estimate_saturated_fraction(mosaic.frame.sample) if mosaic else 0,
            dolp_noise=estimate_dolp_noise(mosaic.frame.sample) if mosaic else 0,
            depth_disturbed=self._monitor.is_depth_disturbed,
            subject_in_view=is_subject_in_view(skeletons.frame.sample) if skeletons else None,
        )

    def _report_status_changes(
        self, on_status: Callable[[str], None], stop_event: threading.Event
    ) -> None:
        previous_status = None
        while not stop_event.wait(_STATUS_POLL_INTERVAL_S):
            if (status := self._format_status()) != previous_status:
                on_status(status)
                previous_status = status

    def _format_status(self) -> str:
        if time.monotonic() - self._last_received_s > PEER_TIMEOUT_S:
            if self._writing:
                return "The master is not responding. Still recording."
            return (
                f"Waiting for the master at {self._credentials.master}. If it is running, check "
                "the network, its firewall, and that this key file is from its study."
            )
        if fault := self._fault:
            return fault
        if self._writing:
            return "Recording."
        return "Ready." if self._acquisition.ready else "Starting the sensor."
