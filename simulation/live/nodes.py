"""Real capture nodes as local processes, each with a simulated sensor and clock.

Each node process runs this module as a script.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self, cast

import numpy as np

from capture.network.keys import NodeCredentials, get_credentials_path
from capture.node.service import Node, install_stop_signal_handlers
from capture.sync.clock import read_host_clock_ns
from polarrig.recording import RecordedStream
from polarrig.settings.capture import NodeSettings
from polarrig.utils.arrays import IntArray
from simulation.live.devices import ReplayDevice, SimulatedNodeTiming

logger = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"

_MAX_PATH_BYTES = 4096


def find_free_port() -> int:
    """Return a TCP port that is currently unused on the loopback interface."""
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


class SimulatedNodeCluster:
    """A context manager that runs one process per node.

    Args:
        directory: Holds the nodes' credentials, and their recordings under `disks`.
        nodes: The settings of each node, by name.
        loop_directory: The output of `render_loop`. Without it, the sensors are disconnected.
        seed: The random seed of the clocks and latencies.
        buffered_fps: As for `ReplayDevice`. Unless it is 0, the nodes drop no frames either.

    Attributes:
        processes: The latest process of each node, by name.
        timings: The true clocks and latencies of each node, by name.
    """

    def __init__(
        self,
        directory: Path,
        nodes: Mapping[str, NodeSettings],
        loop_directory: Path,
        seed: int = 0,
        buffered_fps: float = 0,
    ) -> None:
        self.directory = directory
        self._node_settings, self._loop_directory, self._seed = nodes, loop_directory, seed
        self._origin_ns, self._buffered_fps = read_host_clock_ns(), buffered_fps
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.timings = {
            node: SimulatedNodeTiming.from_seed(node, self._origin_ns, seed) for node in nodes
        }

    @property
    def latency_ns(self) -> dict[str, int]:
        """The true latency of each camera, by name."""
        return {
            camera: self.timings[node].latency_ns[kind]
            for node, settings in self._node_settings.items()
            for kind, camera in settings.get_camera_names(node).items()
        }

    def compute_exposure_times_ns(self, camera: str, stream: RecordedStream) -> IntArray:
        """Return the true midpoint of each exposure in `stream`, on the host's monotonic clock."""
        clock = next(
            self.timings[node].device_clock
            for node, settings in self._node_settings.items()
            if camera in settings.get_camera_names(node).values()
        )
        return np.array(
            [
                clock.to_true_ns(stream.read_device_time_ns(index))
                - stream.read_exposure_ns(index) // 2
                for index in range(len(stream.times_ns))
            ]
        )

    def __enter__(self) -> Self:
        for node in self._node_settings:
            self.start_node(node)
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            if process.stdin:
                with suppress(BrokenPipeError):  # The node has exited already.
                    process.stdin.close()
        for process in self.processes.values():
            process.wait()
            if process.stdout:
                process.stdout.close()

    def start_node(self, node: str) -> None:
        """Start a process for `node`, which stops when its standard input is closed."""
        logger.info("Starting simulated node %s", node)
        arguments = (self.directory, node, self._loop_directory, self._origin_ns, self._seed)
        self.processes[node] = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *map(str, arguments), str(self._buffered_fps)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Like a real node, the process must not receive Ctrl-C from the master's terminal.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )

    def replace_loop(self, loop_directory: Path) -> None:
        """Make every running node replay `loop_directory`, and wait until all of them do."""
        if loop_directory == self._loop_directory:
            return
        self._loop_directory = loop_directory
        for process in self.processes.values():
            with suppress(OSError):  # The master reports a node that has exited.
                os.write(cast(BinaryIO, process.stdin).fileno(), os.fsencode(loop_directory))
        for process in self.processes.values():
            os.read(cast(BinaryIO, process.stdout).fileno(), 1)

    def set_sensor_connected(self, node: str, *, connected: bool) -> None:
        """Simulate connecting or disconnecting the sensor of `node`."""
        flag_path = _get_disconnect_flag_path(self.directory, node)
        if connected:
            flag_path.unlink(missing_ok=True)
        else:
            flag_path.touch()


def _get_disconnect_flag_path(directory: Path, node: str) -> Path:
    return directory / f"{node}.unplugged"


def _run_node(
    directory: Path, node: str, loop_directory: Path, origin_ns: int, seed: int, buffered_fps: float
) -> None:
    timing = SimulatedNodeTiming.from_seed(node, origin_ns, seed)
    flag_path = _get_disconnect_flag_path(directory, node)
    device = ReplayDevice(node, loop_directory, timing, flag_path, buffered_fps)
    stop_event = install_stop_signal_handlers()

    def serve_parent() -> None:
        """Acknowledge each loop directory, until the parent closes the pipe or exits."""
        try:
            while path := os.read(sys.stdin.fileno(), _MAX_PATH_BYTES):
                device.replace_loop(Path(os.fsdecode(path)))
                os.write(sys.stdout.fileno(), b".")
        finally:
            stop_event.set()

    threading.Thread(target=serve_parent, daemon=True).start()
    credentials = NodeCredentials.load(get_credentials_path(directory, node))
    # A queued frame takes no memory, because it refers to an image of the loop.
    Node(
        credentials,
        directory / "disks",
        device.open_sensor,
        timing.pc_clock,
        bounded_queue=not buffered_fps,
    ).run(stop_event)


if __name__ == "__main__":
    _directory, _node, _loop_directory, _origin_ns, _seed, _fps = sys.argv[1:]
    _run_node(
        Path(_directory), _node, Path(_loop_directory), int(_origin_ns), int(_seed), float(_fps)
    )
