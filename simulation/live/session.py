"""A capture session with the real master, and with local nodes that have simulated sensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree

import numpy as np
from scipy.spatial.distance import pdist

from capture.master.plan import PlannedTake
from capture.master.session import CaptureSession, SimulatedRigConfig
from capture.master.workflows import lock_rig, open_session
from capture.network.keys import generate_keys
from capture.storage.take_log import load_all_take_logs
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import read_calibration
from polarrig.settings.capture import NodeSettings
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.live.loops import render_loop
from simulation.live.nodes import LOOPBACK, SimulatedNodeCluster, find_free_port
from simulation.live.replay import Replay
from simulation.live.rig import build_rehearsal_rig
from simulation.sensors.rig import add_calibration_errors

_BASELINE_TOLERANCE_M = 0.05


@dataclass(frozen=True)
class RehearsalScenes:
    """What the simulated sensors show.

    Attributes:
        create_replay: Returns the loop for a take's purpose and subject.
        first_take: The take whose loop plays when the session opens.
    """

    create_replay: Callable[[PlannedTake], Replay]
    first_take: PlannedTake


class _LoopCache:
    """Renders the loop of each purpose and subject once, under `directory`."""

    def __init__(self, directory: Path, nodes: Mapping[str, NodeSettings]) -> None:
        self._directory, self._nodes = directory, nodes
        self._loop_directories: dict[tuple[str, str], Path] = {}

    def render_once(
        self, take: PlannedTake, create_replay: Callable[[PlannedTake], Replay]
    ) -> Path:
        """Return the directory of the loop for `take`."""
        key, loop_count = (take.purpose, take.subject), len(self._loop_directories)
        if key not in self._loop_directories:
            directory = self._directory / str(loop_count)
            rmtree(directory, ignore_errors=True)  # An earlier attempt may have failed.
            # Later loops are rendered while the console owns the terminal.
            render_loop(create_replay(take), directory, self._nodes, show_progress=not loop_count)
            self._loop_directories[key] = directory
        return self._loop_directories[key]


@contextmanager
def open_simulated_session(
    study: Study, scenes: RehearsalScenes | None, *, buffered: bool = True
) -> Iterator[CaptureSession]:
    """Open a capture session in which the study's nodes are processes on this machine.

    Args:
        study: The study to record into. The nodes keep their files in its `rehearsal` directory.
        scenes: What the sensors replay. With None the nodes have no sensors, and only serve the
            recordings that they already hold.
        buffered: Whether frames wait for a node that is late. Otherwise they are lost, as in a real
            rig. With `sync = "latest"` they always are, because each tick takes the newest frame.
    """
    directory = study.root / "rehearsal"
    nodes = dict(study.settings.capture.nodes)
    # The rig may have changed since a rehearsal whose files are still to be collected.
    for log in load_all_take_logs(study) if scenes is None else ():
        nodes |= log.settings.nodes if log.simulated else {}
    settings = study.settings.capture.model_copy(
        update={"listen": LOOPBACK, "port": find_free_port(), "latency_ms": None, "nodes": nodes}
    )
    with lock_rig(study), ExitStack() as stack:
        generate_keys(directory, nodes, settings.port, LOOPBACK)
        loop_directory, calibration = directory / "loop", None
        rmtree(loop_directory, ignore_errors=True)
        stack.callback(rmtree, loop_directory, ignore_errors=True)
        loops = _LoopCache(loop_directory, nodes)
        if scenes:
            replay = scenes.create_replay(scenes.first_take)
            loop_directory = loops.render_once(scenes.first_take, lambda _: replay)
            calibration = _find_or_add_calibration(study, replay.conditions)
        buffered_fps = settings.fps if buffered and settings.sync == "nearest" else 0
        cluster = stack.enter_context(
            SimulatedNodeCluster(directory, nodes, loop_directory, buffered_fps=buffered_fps)
        )

        def show_scene(take: PlannedTake) -> None:
            if scenes:
                cluster.replace_loop(loops.render_once(take, scenes.create_replay))

        # Like those of a sync take, the latencies are relative to the polarization camera's.
        min_latency_ns = min(cluster.latency_ns.values())
        latency_ns = {camera: ns - min_latency_ns for camera, ns in cluster.latency_ns.items()}
        config = SimulatedRigConfig(
            directory, settings, calibration, latency_ns, show_scene, not buffered_fps
        )
        yield stack.enter_context(open_session(study, config))


def _find_or_add_calibration(study: Study, conditions: Conditions) -> str:
    """Return the name of the study's default calibration if it fits the simulated rig.

    Otherwise add a simulated one. That does not become the default, which real takes would use.
    """
    rig = build_rehearsal_rig(conditions, study.settings.capture.nodes)
    name = study.settings.calibration
    if name and _is_same_rig(read_calibration(study.get_calibration_path(name)), rig):
        return name
    calibrated_rig = add_calibration_errors(rig, np.random.default_rng(0), conditions)
    return study.add_calibration(calibrated_rig, make_default=False)


def _is_same_rig(calibrated_rig: Rig, true_rig: Rig) -> bool:
    """Compare the cameras' names, image sizes and baselines, which no world frame affects."""
    rigs = calibrated_rig, true_rig
    sizes, true_sizes = ({camera.name: camera.size for camera in rig} for rig in rigs)
    if sizes != true_sizes:
        return False
    baselines_m, true_baselines_m = (
        pdist([rig[name].position for name in true_sizes]) for rig in rigs
    )
    return np.allclose(baselines_m, true_baselines_m, atol=_BASELINE_TOLERANCE_M)
