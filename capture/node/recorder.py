"""The recording of one take on one node: a bounded queue, and threads that write it to disk."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from capture.network.messages import RecordingInterval, sanitize_text
from capture.sensors import SensorFrame
from capture.storage.node_storage import NodeStorage
from capture.threads import run_in_background
from polarrig.recording import RecordingWriter

logger = logging.getLogger(__name__)

_QUEUED_FRAMES_PER_STREAM = 60
"""Two seconds, which is 440 MB for a Kinect."""
_QUEUE_POLL_TIMEOUT_S = 0.05
_DISK_SYNC_INTERVAL_S = 0.5
_SLOW_DISK_SYNC_S = 1.0
_RETRY_DELAY_NS = 10**9
_RETRY_MIN_FREE_BYTES = 200 * 2**20


@dataclass(frozen=True)
class TimestampedFrame:
    """A sensor frame with its camera name and its time on the rig clock."""

    camera: str
    time_ns: int
    """The middle of the exposure plus the camera's constant latency."""
    frame: SensorFrame
    details: Mapping[str, Any]
    """The camera's entry in `Sensor.get_details`."""


class TakeRecorder:
    """Writes one take's frames in a background thread, and never blocks the sensor.

    Args:
        storage: Where to write the take's files.
        interval: The initial value of `interval`.
        stream_count: The number of the sensor's streams, which sizes the queue.
        period_ns: The expected time between a camera's frames, for counting dropped ones.
        bounded: Whether to drop the frames that exceed the queue's size.

    Attributes:
        interval: The take's interval. The node updates it when the master stops the take.
        fault: The message of the last write error, until writing succeeds again.
    """

    def __init__(
        self,
        storage: NodeStorage,
        interval: RecordingInterval,
        stream_count: int,
        period_ns: float,
        *,
        bounded: bool = True,
    ) -> None:
        self.interval = interval
        self.fault: str | None = None
        self._storage = storage
        self._period_ns = period_ns
        self._queue_size = _QUEUED_FRAMES_PER_STREAM * stream_count
        self._queue = queue.Queue[TimestampedFrame](self._queue_size if bounded else 0)
        self._last_times_ns: dict[str, int] = {}
        self._undelivered_counts: Counter[str] = Counter()
        self._unwritten_counts: Counter[str] = Counter()
        self._sync_started_s: float | None = None
        self._last_sync_duration_s = 0.0
        self._close_requested = threading.Event()
        # Keeps the writer from finishing between `enqueue_frame`'s test of `closed` and its put.
        self._enqueue_lock = threading.Lock()
        self._writer_thread = threading.Thread(target=self._write_parts)
        self._writer_thread.start()

    @property
    def queue_fill_fraction(self) -> float:
        return min(self._queue.qsize() / self._queue_size, 1)

    @property
    def disk_bound(self) -> bool:
        """Whether the disk lags behind the writer. If not, a growing queue is due to the CPU.

        Writes go to the system's cache, so a slow disk shows in how long it takes to sync that.
        """
        started_s = self._sync_started_s
        current_s = 0 if started_s is None else time.monotonic() - started_s
        return max(current_s, self._last_sync_duration_s) > _SLOW_DISK_SYNC_S

    @property
    def dropped_count(self) -> int:
        """A live estimate. The final count of a take is computed from its files."""
        return max(0, self._undelivered_counts.total()) + self._unwritten_counts.total()

    @property
    def writing(self) -> bool:
        """True until the recorder is closed and all queued frames are written."""
        return self._writer_thread.is_alive()

    @property
    def closed(self) -> bool:
        return self._close_requested.is_set()

    def enqueue_frame(self, timestamped: TimestampedFrame) -> None:
        """Queue a frame for writing. If the queue is full, drop the frame and count it."""
        with self._enqueue_lock:
            if not self.closed:
                self._enqueue_accepted_frame(timestamped)

    def _enqueue_accepted_frame(self, timestamped: TimestampedFrame) -> None:
        if timestamped.frame.is_primary:
            camera, time_ns = timestamped.camera, timestamped.time_ns
            if camera in self._last_times_ns:
                period_count = round((time_ns - self._last_times_ns[camera]) / self._period_ns)
                self._undelivered_counts[camera] += period_count - 1
            self._last_times_ns[camera] = time_ns
        try:
            self._queue.put_nowait(timestamped)
        except queue.Full:
            self._count_unwritten_frame(timestamped)

    def close(self, *, wait: bool = False) -> None:
        """Accept no more frames. With `wait`, block until the queued ones are in the file."""
        self._close_requested.set()
        if wait:
            self._writer_thread.join()

    def _count_unwritten_frame(self, timestamped: TimestampedFrame) -> None:
        self._unwritten_counts[timestamped.camera] += timestamped.frame.is_primary

    def _dequeue_frame(self) -> TimestampedFrame | None:
        """Wait for the next frame. Return None once the queue is closed and empty."""
        while not self.closed:
            with suppress(queue.Empty):
                return self._queue.get(timeout=_QUEUE_POLL_TIMEOUT_S)
        with self._enqueue_lock, suppress(queue.Empty):
            return self._queue.get_nowait()
        return None

    def _write_parts(self) -> None:
        """Write all frames. After a write error, resume in a new file once there is space."""
        retry_time_ns = None
        while timestamped := self._dequeue_frame():
            if retry_time_ns is not None and (
                timestamped.time_ns < retry_time_ns
                or self._storage.free_bytes < _RETRY_MIN_FREE_BYTES
            ):
                self._count_unwritten_frame(timestamped)
                continue
            try:
                self._write_part(timestamped)
            except Exception as error:  # Every kind of error must reach the operator.
                self._report_write_error(error)
                newest_ns = max(self._last_times_ns.values(), default=timestamped.time_ns)
                retry_time_ns = newest_ns + _RETRY_DELAY_NS

    def _write_part(self, first_frame: TimestampedFrame) -> None:
        path = self._storage.allocate_part_path(self.interval.id)
        logger.info("Writing %s", path)
        with (
            RecordingWriter(path) as writer,
            run_in_background(partial(self._sync_periodically, writer)),
        ):
            written_cameras: set[str] = set()
            timestamped: TimestampedFrame | None = first_frame
            while timestamped:
                camera, frame = timestamped.camera, timestamped.frame
                if camera not in written_cameras:
                    writer.set_sensor_details(camera, timestamped.details)
                writer.write_sample(
                    camera,
                    frame.kind,
                    timestamped.time_ns,
                    frame.sample,
                    exposure_ns=frame.exposure_ns,
                    device_time_ns=frame.device_ns,
                )
                if not written_cameras:
                    self.fault = None  # The first write to the new file succeeded.
                written_cameras.add(camera)
                timestamped = self._dequeue_frame()

    def _sync_periodically(self, writer: RecordingWriter, stop_event: threading.Event) -> None:
        while not stop_event.wait(_DISK_SYNC_INTERVAL_S):
            started_s = self._sync_started_s = time.monotonic()
            try:
                writer.sync_to_disk()
            except OSError as error:
                self._report_write_error(error)
            self._last_sync_duration_s, self._sync_started_s = time.monotonic() - started_s, None

    def _report_write_error(self, error: Exception) -> None:
        logger.debug("Cannot write recording %s", self.interval.id, exc_info=error)
        self.fault = sanitize_text(f"Cannot write to the node's disk ({error}). Free some space.")
