"""A small real rig: node processes over TCP, whose sensors replay a jumping disc."""

import shutil
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from capture.master.workflows import open_session
from capture.setup import init_study
from polarrig.recording import RecordingWriter
from polarrig.study import Study
from simulation.live.nodes import LOOPBACK, SimulatedNodeCluster, find_free_port
from simulation.live.proxy import FaultInjectionProxy

pytest.register_assert_rewrite("tests.capture.helpers")

LOOP_FRAME_COUNT = 45
PHASES_MS = {"polar": 9, "depth1": 9, "color1": 15, "depth2": 2, "color2": 8}
JUMPS = [(0.4, 9), (1, 16)]
"""The time in seconds and the height in pixels of each jump in the loop."""


def render_disc(time_s, seed):
    """Render a disc that jumps twice per loop. `seed` selects its position, size and noise."""
    height = sum(peak * np.exp(-(((time_s - peak_s) / 0.1) ** 2)) for peak_s, peak in JUMPS)
    y, x = np.mgrid[:48, :64]
    coverage = np.clip(7 + seed % 3 - np.hypot(x - 20 - 5 * seed, y - 34 + height), 0, 1)
    noise = np.random.default_rng([seed, round(time_s * 1e3)]).normal(0, 1, x.shape)
    return 40 + 150 * coverage + noise


@pytest.fixture(scope="session")
def loop_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("loop")
    skeletons = np.tile([0.0, 0.0, 3.0, 2.0], (1, 25, 1))
    with RecordingWriter(directory / "loop.mcap") as writer:
        for seed, (camera, phase_ms) in enumerate(PHASES_MS.items()):
            for frame_index in range(LOOP_FRAME_COUNT):
                time_s = frame_index / 30 + phase_ms / 1000
                image, time_ns = render_disc(time_s, seed), round(time_s * 1e9)
                if camera == "polar":
                    writer.write_sample(camera, "polarization", time_ns, image.astype(np.uint8))
                elif camera.startswith("color"):
                    color = np.dstack([image.astype(np.uint8)] * 3)
                    writer.write_sample(camera, "color", time_ns, color)
                else:
                    depth_mm = (4000 - 10 * image).astype(np.uint16)
                    writer.write_sample(camera, "depth", time_ns, depth_mm)
                    writer.write_sample(camera, "skeletons", time_ns, skeletons)
    return directory


@dataclass
class RunningRig:
    root: Path
    nodes: SimulatedNodeCluster
    kinect2_proxy: FaultInjectionProxy

    @property
    def study(self):
        return Study.open(self.root)

    def get_recording_directory(self, node, log):
        """Return the directory of the take in `log` on the disk of `node`."""
        return self.root / "disks" / node / log.interval.id

    def copy_study(self, directory, **capture_settings):
        """Create an empty study on the same nodes. A setting that is None is removed."""
        shutil.copytree(self.root / "keys", directory / "keys")
        shutil.copy(self.root / "study.toml", directory)
        with Study.open(directory).editing() as settings:
            for key, value in capture_settings.items():
                if value is None:
                    settings["capture"].pop(key)
                else:
                    settings["capture"].add(key, value)
        return Study.open(directory)


@pytest.fixture(scope="package")
def rig(tmp_path_factory, loop_directory):
    """Nodes that keep running through all tests, as in real use, while each starts a new master."""
    # A shell starts background jobs with SIGINT ignored, and child processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    root = tmp_path_factory.mktemp("rig") / "my étude"
    with Study.open_or_create(root).editing() as settings:
        settings["capture"] = {
            "listen": LOOPBACK,
            "port": find_free_port(),
            "low_disk_gb": 0,
            "max_dropped": 0.3,  # The machine that runs the tests may be busy.
            "nodes": {
                "polar": {"sensor": "polarization"},
                "kinect1": {"sensor": "kinect"},
                "kinect2": {"sensor": "kinect"},
            },
        }
    study = init_study(root, LOOPBACK)
    with (
        FaultInjectionProxy(root, "kinect2") as proxy,
        SimulatedNodeCluster(root, study.settings.capture.nodes, loop_directory) as nodes,
    ):
        latency_ms = {camera: ns / 1e6 for camera, ns in nodes.latency_ns.items()}
        with study.editing() as settings:
            settings["capture"]["latency_ms"] = latency_ms
        yield RunningRig(root, nodes, proxy)


@pytest.fixture
def session(rig):
    """An open session on the rig's study, whose nodes are ready."""
    with open_session(rig.study) as session:
        session.wait_until_ready(60)
        yield session


@pytest.fixture(scope="session")
def node_python(pytestconfig):
    """The interpreter of a capture PC."""
    path = pytestconfig.rootpath / ".venv-node/bin/python"
    if not path.exists():
        pytest.fail(
            f"{path} does not exist. Run `make test`, which builds this Python 3.12 environment "
            "from requirements-node.txt.",
            pytrace=False,
        )
    return path


@pytest.fixture(scope="session")
def run_on_capture_pc(node_python, pytestconfig):
    """Return a function that runs Python on a capture PC, and asserts that it does not crash."""

    def run_python(*arguments, environment=None):
        result = subprocess.run(
            [node_python, *map(str, arguments)],
            cwd=pytestconfig.rootpath,
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_python
