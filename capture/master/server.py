"""The master's network server: it provides the rig clock, commands the nodes and tracks them."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Self

from capture.network.connection import ReceivedMessage, ZmqConnection, listen_for_nodes
from capture.network.keys import MasterKeys
from capture.network.messages import (
    PEER_TIMEOUT_S,
    FrameTiming,
    Heartbeat,
    NodeCommand,
    Ping,
    Pong,
    PreviewImage,
    RecordingInterval,
    StorageReply,
    StorageRequest,
    TriggerTick,
)
from capture.sensors import get_sensor_driver
from capture.sync.clock import read_host_clock_ns
from capture.sync.phase import FREE_RUNNING_PERIOD_NS, compute_phase_error_ns, select_reference_node
from capture.threads import run_in_background
from polarrig.errors import PolarrigError
from polarrig.settings.capture import FREE_RUNNING_FPS, CaptureSettings

_PREVIEW_TIMEOUT_S = 3.0
_REQUEST_PEER_TIMEOUT_S = 4 * PEER_TIMEOUT_S
"""A request fails once its node has sent no heartbeat for this long."""
_REPLY_POLL_INTERVAL_S = 0.2
_REFERENCE_UPDATE_INTERVAL_S = 0.15
_MAX_PHASE_ERROR_NS = 1.5e6
_MAX_TRIGGER_PERIOD_NS = 1e9
_MAX_EPOCH_DIFFERENCE_NS = 10**9
"""Epochs that differ by more than this belong to different boots of the master's PC."""

type PendingReply = Callable[[], tuple[StorageReply, bytes]]
"""Blocks until a node replies, and returns the reply and its blob, or raises `NodeError`."""


class NodeError(PolarrigError):
    """A node is unreachable, or has failed to execute a request."""


@dataclass(frozen=True)
class ReceivedPreview:
    """A node's preview message, its image, and its arrival on the monotonic clock."""

    message: PreviewImage
    jpeg: bytes
    received_s: float


@dataclass(frozen=True)
class _NodeState:
    routing_id: bytes
    heartbeat: Heartbeat
    received_s: float
    previous_routing_id: bytes = b""
    duplicate_detected_s: float = -float("inf")

    def with_heartbeat(self, routing_id: bytes, heartbeat: Heartbeat) -> Self:
        """Return the state after `heartbeat` arrived on the connection `routing_id`.

        A node that reconnects never returns to its previous connection. If heartbeats do, two
        processes are using the same key.
        """
        now_s = time.monotonic()
        state = replace(self, routing_id=routing_id, heartbeat=heartbeat, received_s=now_s)
        if routing_id != self.routing_id:
            state = replace(state, previous_routing_id=self.routing_id)
        if routing_id == self.previous_routing_id:
            state = replace(state, duplicate_detected_s=now_s)
        return state


def compute_rig_epoch_ns(previous_ns: int | None = None) -> int:
    """Return the offset from the master's host clock to Unix time.

    Args:
        previous_ns: The epoch of a take that is still running. It is returned unless the PC has
            rebooted, so that the rig clock does not jump when the master restarts during a take.
    """
    epoch_ns = time.time_ns() - read_host_clock_ns()
    if previous_ns is not None and abs(epoch_ns - previous_ns) < _MAX_EPOCH_DIFFERENCE_NS:
        return previous_ns
    return epoch_ns


class MasterServer:
    """Answers the nodes' clock probes and heartbeats, and sends them requests.

    Attributes:
        settings: The rig's settings.
        epoch_ns: The rig clock minus this PC's host clock.
        interval: The interval of the current or most recent take, sent with every command.
        latency_ns: The known latencies by camera name, sent with every command.
    """

    def __init__(self, settings: CaptureSettings, epoch_ns: int) -> None:
        self.settings = settings
        self.epoch_ns = epoch_ns
        self.interval: RecordingInterval | None = None
        self.latency_ns: Mapping[str, int] = {}
        self._node_settings = {
            node: settings.resolve_node_settings(node) for node in settings.nodes
        }
        self._connection: ZmqConnection
        self._node_states: dict[str, _NodeState] = {}
        self._previews: dict[tuple[str, str], ReceivedPreview] = {}
        self._preview_deadline_s = 0.0
        self._reference_node: str | None = None
        self._reference_timing = FrameTiming(
            time_ns=self.read_time_ns(), period_ns=FREE_RUNNING_PERIOD_NS
        )
        self._reference_updated_s = -float("inf")
        self._request_ids = itertools.count(1)
        self._pending_replies: dict[tuple[str, int], Future[tuple[StorageReply, bytes]]] = {}

    @contextmanager
    def serve_nodes(self, keys: MasterKeys) -> Iterator[None]:
        """Serve the nodes in `keys` from background threads for the duration of the block.

        Raises:
            PolarrigError: If the address in the settings cannot be bound.
        """
        with ExitStack() as stack:
            self._connection = stack.enter_context(
                listen_for_nodes(keys, self.settings.listen, self.settings.port)
            )
            stack.enter_context(self._connection.receive_in_background(self._handle_message))
            if self.settings.sync == "latest":
                stack.enter_context(run_in_background(self._send_ticks))
            yield

    def read_time_ns(self) -> int:
        """Return the current time on the rig clock."""
        return read_host_clock_ns() + self.epoch_ns

    def get_heartbeats(self) -> dict[str, Heartbeat | None]:
        """Return each node's latest heartbeat, or None for a node that has timed out."""
        cutoff_s = time.monotonic() - PEER_TIMEOUT_S
        states = {node: self._node_states.get(node) for node in self.settings.nodes}
        return {
            node: state.heartbeat if state and state.received_s > cutoff_s else None
            for node, state in states.items()
        }

    def get_malformed_count(self, node: str) -> int:
        """Return the number of malformed messages that `node` has sent."""
        return self._connection.malformed_counts[node]

    def has_duplicate_node(self, node: str) -> bool:
        """Return whether two processes are currently using the key of `node`."""
        state = self._node_states.get(node)
        return state is not None and time.monotonic() - state.duplicate_detected_s < PEER_TIMEOUT_S

    @property
    def in_phase(self) -> bool:
        """Whether all triggers are locked to the reference timing, which takes up to a second."""
        return self.settings.sync == "latest" or all(
            abs(compute_phase_error_ns(timing.time_ns, self._reference_timing))
            < _MAX_PHASE_ERROR_NS
            for timing in self._get_frame_timings(triggered=True).values()
        )

    def broadcast_interval(self, interval: RecordingInterval) -> None:
        """Command all nodes to record `interval`. The reply to every heartbeat repeats it."""
        self.interval = interval
        for node, state in list(self._node_states.items()):
            self._connection.send_message(self._build_command(node), routing_id=state.routing_id)

    def get_preview(self, camera: str, view: str = "image") -> ReceivedPreview | None:
        """Return the latest preview of `camera`, or None if there is no recent one.

        Nodes send previews only for 3 s after each call.
        """
        self._preview_deadline_s = time.monotonic() + _PREVIEW_TIMEOUT_S
        preview = self._previews.get((camera, view))
        is_recent = preview and time.monotonic() - preview.received_s < PEER_TIMEOUT_S
        return preview if is_recent else None

    def get_snapshots(self) -> dict[str, bytes]:
        """Return the JPEG of the latest snapshot of each camera that has sent one."""
        previews = self._previews.copy().items()
        return {camera: preview.jpeg for (camera, view), preview in previews if view == "snapshot"}

    def send_request(self, node: str, request: StorageRequest) -> PendingReply:
        """Send `request` to `node`, and return a function that waits for the reply.

        The wait has no timeout while the node stays connected, because a checksum can take minutes.

        Raises:
            NodeError: If the node is not connected.
        """
        request_id, routing_id = next(self._request_ids), self._get_routing_id(node)
        future = self._pending_replies[node, request_id] = Future()
        request = request.model_copy(update={"request_id": request_id})
        self._connection.send_message(request, routing_id=routing_id)

        def wait_for_reply() -> tuple[StorageReply, bytes]:
            try:
                while self._get_routing_id(node) == routing_id:
                    try:
                        reply, blob = future.result(timeout=_REPLY_POLL_INTERVAL_S)
                    except TimeoutError:
                        continue
                    if reply.error:
                        raise NodeError(f"{node} failed: {reply.error}.")
                    return reply, blob
                raise NodeError(f"{node} lost its connection.")
            finally:
                del self._pending_replies[node, request_id]

        return wait_for_reply

    def _get_routing_id(self, node: str) -> bytes:
        state = self._node_states.get(node)
        if state is None or time.monotonic() - state.received_s > _REQUEST_PEER_TIMEOUT_S:
            raise NodeError(f"{node} is not connected.")
        return state.routing_id

    def _handle_message(self, received: ReceivedMessage) -> None:
        node, routing_id = received.node, received.routing_id
        if node not in self.settings.nodes:
            return
        match message := received.message:
            case Ping():
                rig_ns = self.read_time_ns()
                pong = Pong(sent_ns=message.sent_ns, rig_ns=rig_ns, epoch_ns=self.epoch_ns)
                self._connection.send_message(pong, routing_id=routing_id)
            case Heartbeat():
                self._handle_heartbeat(node, routing_id, message)
            case PreviewImage():
                if message.camera in self.settings.nodes[node].get_camera_names(node).values():
                    preview = ReceivedPreview(message, received.blob, time.monotonic())
                    self._previews[message.camera, message.view] = preview
            case StorageReply():
                future = self._pending_replies.get((node, message.request_id))
                if future and not future.done():
                    future.set_result((message, received.blob))

    def _handle_heartbeat(self, node: str, routing_id: bytes, heartbeat: Heartbeat) -> None:
        if heartbeat.epoch_ns != self.epoch_ns:
            # The node still uses the previous master's clock, and is about to resynchronize.
            heartbeat = heartbeat.model_copy(update={"ready": False, "frame_timing": None})
        state = self._node_states.get(node) or _NodeState(routing_id, heartbeat, 0)
        self._node_states[node] = state.with_heartbeat(routing_id, heartbeat)
        # Selecting the reference among n nodes costs n * n, so it is not done for each heartbeat.
        if time.monotonic() - self._reference_updated_s >= _REFERENCE_UPDATE_INTERVAL_S:
            self._update_reference_timing()
        self._connection.send_message(self._build_command(node), routing_id=routing_id)

    def _get_frame_timings(self, *, triggered: bool) -> dict[str, FrameTiming]:
        """Return the known timings of the triggered or of the free-running nodes, by node name."""
        return {
            node: heartbeat.frame_timing
            for node, heartbeat in self.get_heartbeats().items()
            if heartbeat
            and heartbeat.frame_timing
            and get_sensor_driver(self.settings.nodes[node].sensor).triggered == triggered
        }

    def _update_reference_timing(self) -> None:
        self._reference_updated_s = time.monotonic()
        if timings := self._get_frame_timings(triggered=False):
            self._reference_node = select_reference_node(timings, self._reference_node)
            self._reference_timing = timings[self._reference_node]

    def _build_command(self, node: str) -> NodeCommand:
        settings, reference = self.settings, self._reference_timing
        period_ns = min(
            reference.period_ns * FREE_RUNNING_FPS / settings.fps, _MAX_TRIGGER_PERIOD_NS
        )
        trigger_timing = FrameTiming(time_ns=reference.time_ns, period_ns=period_ns)
        return NodeCommand(
            sensor=self._node_settings[node],
            fps=settings.get_recorded_fps(node),
            latency_ns=dict(self.latency_ns),
            interval=self.interval,
            trigger_timing=trigger_timing if settings.sync == "nearest" else None,
            preview=time.monotonic() < self._preview_deadline_s,
        )

    def _send_ticks(self, stop_event: threading.Event) -> None:
        period_ns = round(1e9 / self.settings.fps)
        while not stop_event.is_set():
            time.sleep(-self.read_time_ns() % period_ns / 1e9)
            tick = TriggerTick(time_ns=self.read_time_ns())
            for state in list(self._node_states.values()):
                self._connection.send_message(tick, routing_id=state.routing_id)
