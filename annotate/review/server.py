"""A viser server that accepts only clients that know its secret URL."""

import io
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress

import viser
from viser._messages import RunJavascriptMessage
from viser.infra import WebsockClientConnection
from websockets import CloseCode, ConnectionClosed

from polarrig.errors import PolarrigError

_HOST = "127.0.0.1"
_REFUSAL_REASON = "This address has expired. Open the new address that polarrig review printed"


@contextmanager
def start_private_server(port: int) -> Iterator[tuple[viser.ViserServer, str]]:
    """Run a server on the loopback interface, and yield it with the URL to open.

    viser does not check the origin, and browsers let any page open a WebSocket to loopback. The
    WebSocket's path is therefore a secret token, which also excludes the machine's other users.

    Args:
        port: The TCP port, or 0 for any free one.

    Raises:
        PolarrigError: If `port` is not available.
    """
    _require_free_port(port)
    secret_path = f"/{secrets.token_urlsafe(16)}"
    with redirect_stdout(io.StringIO()):
        server = viser.ViserServer(_HOST, port, verbose=False)
    # viser has no public handshake hook. It awaits this private one before it reads or sends.
    websocket_server = server._websock_server

    async def authenticate_client(client: WebsockClientConnection) -> None:
        connection = websocket_server._live_connections[client.client_id]
        request = connection.request
        if request and secrets.compare_digest(request.path.encode(), secret_path.encode()):
            return
        # A browser sends an origin, and viser's page displays the reason of a protocol error only.
        is_browser = request is not None and "Origin" in request.headers
        close_code = CloseCode.PROTOCOL_ERROR if is_browser else CloseCode.POLICY_VIOLATION
        await connection.close(close_code, _REFUSAL_REASON)
        with suppress(ConnectionClosed):
            while True:  # Drain the buffered messages, or viser would process them.
                await connection.recv()

    websocket_server.on_client_connect(authenticate_client)
    websocket_server.disconnect_all_clients()  # These connected before the hook was installed.
    host = f"{_HOST}:{server.get_port()}"
    try:
        yield server, f"http://{host}/?websocket=ws://{host}{secret_path}"
    finally:
        with redirect_stdout(io.StringIO()):
            server.stop()


def add_client_script(server: viser.ViserServer, source: str) -> None:
    """Run JavaScript in each tab when it connects. viser has no public function for this."""
    server._websock_server.queue_message(RunJavascriptMessage(source))


def _require_free_port(port: int) -> None:
    """Test the port, because viser would silently listen on the next free one."""
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise PolarrigError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Stop the program "
            "that uses it, or pass another --port."
        ) from error
