"""A loopback TCP proxy between a node and its master, which injects delay and data loss."""

import random
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from capture.network.keys import NodeCredentials, get_credentials_path
from simulation.live.nodes import LOOPBACK


class FaultInjectionProxy:
    """Forwards one node's connections to the master while it is open as a context manager.

    The constructor redirects the node's credentials to the proxy. Call it before the node starts.

    Args:
        directory: The directory that holds the node's credentials.
        node: The node's name.
        mean_delay_s: The mean of the exponential delay of each packet, in each direction.

    Attributes:
        connected: While this is False, data is dropped and neither end is notified, as with an
            unplugged network cable.
    """

    def __init__(self, directory: Path, node: str, mean_delay_s: float = 0.0) -> None:
        self.connected = True
        self._mean_delay_s = mean_delay_s
        self._random = random.Random(node)
        self._server = socket.create_server((LOOPBACK, 0))
        self._server.settimeout(0.2)
        credentials_path = get_credentials_path(directory, node)
        credentials = NodeCredentials.load(credentials_path)
        self._master_port = int(credentials.master.rpartition(":")[2])
        proxy_address = f"{LOOPBACK}:{self._server.getsockname()[1]}"
        credentials.copy_with(master=proxy_address).save(credentials_path)

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    def _accept_connections(self) -> None:
        while self._server.fileno() >= 0:
            with suppress(OSError):  # The timeout lets the loop notice that the server is closed.
                connection, _ = self._server.accept()
                threading.Thread(
                    target=self._serve_connection, args=(connection,), daemon=True
                ).start()

    def _serve_connection(self, node_socket: socket.socket) -> None:
        with (
            node_socket,
            suppress(OSError),
            socket.create_connection((LOOPBACK, self._master_port)) as master_socket,
        ):
            reverse_thread = threading.Thread(
                target=self._forward_data, args=(master_socket, node_socket), daemon=True
            )
            reverse_thread.start()
            self._forward_data(node_socket, master_socket)
            reverse_thread.join()

    def _forward_data(self, source: socket.socket, destination: socket.socket) -> None:
        has_lost_data = False
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := source.recv(2**20):
                time.sleep(self._mean_delay_s * self._random.expovariate(1))
                # This models the worst case: a connection that has lost data never recovers.
                has_lost_data = has_lost_data or not self.connected
                if not has_lost_data:
                    destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
