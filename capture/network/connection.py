"""Encrypted, thread-safe ZeroMQ connections that deliver only validated messages."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import zmq
from zmq.utils import z85

from capture.network.keys import MasterKeys, NodeCredentials, derive_public_key
from capture.network.messages import (
    MAX_MESSAGE_BYTES,
    Message,
    deserialize_message,
    serialize_message,
)
from capture.threads import run_in_background
from polarrig.errors import PolarrigError

logger = logging.getLogger(__name__)

_MAX_QUEUED_MESSAGES = 64
_POLL_TIMEOUT_MS = 50
_KEEPALIVE_INTERVAL_MS = 10_000


@dataclass(frozen=True)
class ReceivedMessage:
    """A validated message, with its blob and its sender."""

    message: Message
    blob: bytes
    node: str = ""
    """On the master: the name of the sender, as authenticated by its key."""
    routing_id: bytes = b""
    """On the master: the ZeroMQ routing ID of the connection to reply on."""


type MessageHandler = Callable[[ReceivedMessage], None]


class ZmqConnection:
    """An encrypted ZeroMQ socket and the thread that serves it.

    Attributes:
        malformed_counts: The number of malformed messages received, by node name.
    """

    def __init__(self, context: zmq.Context, socket_type: int, secret_key: str) -> None:
        self.socket = context.socket(socket_type)
        self.socket.maxmsgsize = MAX_MESSAGE_BYTES
        self.socket.set_hwm(_MAX_QUEUED_MESSAGES)
        self.socket.curve_secretkey = secret_key.encode()
        self.socket.curve_publickey = derive_public_key(secret_key).encode()
        self.malformed_counts: Counter[str] = Counter()
        # A ZeroMQ socket is not thread-safe, so other threads send through an in-process queue.
        self._queue_reader = context.socket(zmq.PULL)
        self._queue_writer = context.socket(zmq.PUSH)
        self._queue_reader.bind(f"inproc://{id(self)}")
        self._queue_writer.connect(f"inproc://{id(self)}")
        self._queue_lock = threading.Lock()

    def send_message(self, message: Message, blob: bytes = b"", routing_id: bytes = b"") -> None:
        """Send `message` and `blob` from any thread, without blocking.

        A message that cannot be sent immediately is dropped, because commands and heartbeats are
        repeated. On the master, `routing_id` selects the node's connection.
        """
        frames = serialize_message(message, blob)
        if routing_id:
            frames.insert(0, routing_id)
        with self._queue_lock, suppress(zmq.Again):
            if not self._queue_writer.closed:
                self._queue_writer.send_multipart(frames, zmq.NOBLOCK)

    @contextmanager
    def receive_in_background(self, on_message: MessageHandler) -> Iterator[None]:
        """Serve the socket in a thread, which calls `on_message` with each valid message."""
        try:
            with run_in_background(partial(self._serve_socket, on_message)):
                yield
        finally:
            with self._queue_lock:
                self._queue_writer.close()

    def _serve_socket(self, on_message: MessageHandler, stop_event: threading.Event) -> None:
        poller = zmq.Poller()
        poller.register(self.socket, zmq.POLLIN)
        poller.register(self._queue_reader, zmq.POLLIN)
        while not stop_event.is_set():
            for socket, _ in poller.poll(_POLL_TIMEOUT_MS):
                if socket is self._queue_reader:
                    with suppress(zmq.Again):
                        self.socket.send_multipart(socket.recv_multipart(), zmq.NOBLOCK)
                elif received := self._read_message():
                    on_message(received)

    def _read_message(self) -> ReceivedMessage | None:
        frames = self.socket.recv_multipart(copy=False)
        node, routing_id = "", b""
        if self.socket.type == zmq.ROUTER:
            node, routing_id = str(frames[-1].get("User-Id")), frames.pop(0).bytes
        try:
            message, blob = deserialize_message([frame.bytes for frame in frames])
        except ValueError:
            logger.debug("Malformed message from %s", node or "the master", exc_info=True)
            self.malformed_counts[node] += 1
            return None
        return ReceivedMessage(message, blob, node, routing_id)


@contextmanager
def _open_context() -> Iterator[zmq.Context]:
    context = zmq.Context()
    try:
        yield context
    finally:
        context.destroy(linger=0)


@contextmanager
def connect_to_master(credentials: NodeCredentials) -> Iterator[ZmqConnection]:
    """Open a node's connection to the master in `credentials`, which need not be running yet."""
    with _open_context() as context:
        connection = ZmqConnection(context, zmq.DEALER, credentials.secret_key)
        connection.socket.curve_serverkey = credentials.master_public_key.encode()
        connection.socket.immediate = True  # Do not queue stale heartbeats while disconnected.
        connection.socket.connect(f"tcp://{credentials.master}")
        yield connection


@contextmanager
def listen_for_nodes(keys: MasterKeys, interface: str, port: int) -> Iterator[ZmqConnection]:
    """Open the master's socket, which accepts only the nodes in `keys`.

    Raises:
        PolarrigError: If the socket cannot be bound to `interface` and `port`.
    """
    nodes_by_key = {z85.decode(key): node for node, key in keys.nodes.items()}
    with _open_context() as context:
        zap_socket = context.socket(zmq.REP)
        zap_socket.bind("inproc://zeromq.zap.01")
        connection = ZmqConnection(context, zmq.ROUTER, keys.secret_key)
        connection.socket.curve_server = True
        connection.socket.zap_domain = b"polarrig"
        # The keepalive closes the connections of PCs that lost power.
        connection.socket.heartbeat_ivl = _KEEPALIVE_INTERVAL_MS
        try:
            connection.socket.bind(f"tcp://{interface}:{port}")
        except zmq.ZMQError as error:
            raise PolarrigError(
                f"Cannot listen on {interface}:{port}: {zmq.strerror(error.errno or 0)}. Close any "
                "other `polarrig record` or `collect`, or change `listen` or `port` in [capture]."
            ) from error
        logger.info("Listening for nodes on %s:%d", interface, port)
        with run_in_background(partial(_authenticate_peers, zap_socket, nodes_by_key)):
            yield connection


def _authenticate_peers(
    zap_socket: zmq.Socket, nodes_by_key: Mapping[bytes, str], stop_event: threading.Event
) -> None:
    """Serve the ZeroMQ Authentication Protocol (ZAP, ZeroMQ RFC 27).

    pyzmq's own authenticator needs an event loop that Windows does not provide by default.
    """
    while not stop_event.is_set():
        if zap_socket.poll(_POLL_TIMEOUT_MS):
            version, request_id, *_, public_key = zap_socket.recv_multipart()
            node = nodes_by_key.get(public_key, "")
            status = b"200" if node else b"400"
            zap_socket.send_multipart([version, request_id, status, b"", node.encode(), b""])
