"""The recording rig, with real node processes and simulated sensors.

    python -m benchmarks.capture [PART]...

This runs the named `PARTS`, by default all. They run in real time and need an otherwise idle
machine, and `throughput` needs 14 GB of disk.
"""

import resource
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import (
    create_working_directory,
    link_directory,
    print_metric,
    run_selected_parts,
)
from capture.master.collection import collect_take
from capture.master.plan import PlannedTake
from capture.master.session import CaptureSession
from capture.master.workflows import open_session, record_take
from capture.network.messages import Pong
from capture.setup import init_study
from capture.storage.take_log import TakeLog, load_take_statistics
from capture.sync.clock import RigClock
from capture.sync.latency import measure_latency_ns
from polarrig.recording import RecordedStream, RecordingWriter, open_recorded_views
from polarrig.study import Study
from polarrig.take import RecordedSource, Take
from polarrig.utils.arrays import FloatArray, IntArray
from simulation import takes as simulated_takes
from simulation.conditions import Conditions
from simulation.live.devices import MAX_CLOCK_DRIFT, DriftingClock
from simulation.live.loops import create_subject_replay, render_loop
from simulation.live.nodes import LOOPBACK, SimulatedNodeCluster, find_free_port
from simulation.live.proxy import FaultInjectionProxy
from simulation.live.replay import ALL_STREAMS
from simulation.live.rig import build_rehearsal_rig
from simulation.motion.actions import generate_action_sequence
from simulation.motion.placement import place_clip_on_stage
from simulation.scene import Scene
from simulation.scene.room import build_room
from simulation.scene.subject import generate_subject

NS_PER_MS = 1e6
NETWORK_JITTER_S = 0.002
READY_TIMEOUT_S = 120
# The purpose is "board", because a subject take would raise an alarm on blank images.
PLANNED_TAKE = PlannedTake("take", "someone", "board")

type LoopWriter = Callable[[Path], None]


@contextmanager
def start_simulated_rig(
    write_loop: LoopWriter, seed: int = 0, jitter_s: float | None = None
) -> Iterator[tuple[Study, SimulatedNodeCluster, dict[str, FaultInjectionProxy]]]:
    """Yield a new study, its running nodes and, if `jitter_s` is given, a proxy for each node."""
    with create_working_directory() as directory, ExitStack() as stack:
        loop_directory = directory / "loop"
        write_loop(loop_directory)
        with Study.open_or_create(directory).editing() as settings:
            settings["capture"] = {"listen": LOOPBACK, "port": find_free_port(), "low_disk_gb": 0}
        study = init_study(directory, LOOPBACK)
        nodes, proxies = study.settings.capture.nodes, {}
        if jitter_s is not None:
            for node in nodes:
                proxies[node] = stack.enter_context(FaultInjectionProxy(directory, node, jitter_s))
        cluster = stack.enter_context(SimulatedNodeCluster(directory, nodes, loop_directory, seed))
        with study.editing() as settings:
            settings["capture"]["latency_ms"] = {
                camera: latency_ns / NS_PER_MS for camera, latency_ns in cluster.latency_ns.items()
            }
        yield study, cluster, proxies


def write_blank_loop(directory: Path, seed: int = 0) -> None:
    """Write one tiny image per camera, with each Kinect at a random phase."""
    phases_ns = np.random.default_rng(seed).uniform(0, 1e9 / 30, 3)
    depth, color = np.zeros((8, 8), np.uint16), np.zeros((8, 8, 3), np.uint8)
    with RecordingWriter(directory / "loop.mcap") as writer:
        writer.write_sample("polar", "polarization", 0, np.zeros((8, 8), np.uint8))
        for number, phase_ns in enumerate(phases_ns, 1):
            writer.write_sample(f"depth{number}", "depth", phase_ns, depth)
            writer.write_sample(f"color{number}", "color", phase_ns + 6.25e6, color)


def create_subject_loop_writer(**conditions: object) -> LoopWriter:
    replay = create_subject_replay(conditions=ALL_STREAMS.model_copy(update=conditions))
    return partial(render_loop, replay)


def monitor_take(
    session: CaptureSession, cluster: SimulatedNodeCluster, duration_s: float
) -> tuple[FloatArray, float]:
    """Start a take, and monitor the master and the nodes until it expires.

    Returns:
        Memory in MB, shape (seconds, processes) with the master first, and the mean busy cores.
    """
    processes = [psutil.Process(), *(psutil.Process(p.pid) for p in cluster.processes.values())]

    def read_total_cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    session.wait_until_ready(READY_TIMEOUT_S)
    session.start_take(PLANNED_TAKE, duration_s)
    assert session.active_take is not None
    stop_ns = session.active_take.interval.stop_ns
    assert stop_ns is not None
    start_cpu_s, memory_mb = read_total_cpu_s(), []
    while not session.take_expired:
        # Mapped files are excluded, because the kernel can evict them at any time.
        memory_infos = (process.memory_info() for process in processes)
        memory_mb.append([(info.rss - info.shared) / 1e6 for info in memory_infos])
        time.sleep(min(1, max(0, stop_ns - session.master.read_time_ns()) / 1e9))
    return np.array(memory_mb), (read_total_cpu_s() - start_cpu_s) / duration_s


def call_with_timing[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the function's result and its wall time in seconds."""
    start_s = time.perf_counter()
    return function(), time.perf_counter() - start_s


def record_and_collect(study: Study, duration_s: float) -> tuple[Take, TakeLog]:
    with open_session(study) as session:
        log = record_take(session, PLANNED_TAKE, duration_s, ready_timeout_s=READY_TIMEOUT_S)
        log = collect_take(session, log.name)
    return study.take(log.name), log


def compute_true_times_ns(cluster: SimulatedNodeCluster, take: Take) -> dict[str, IntArray]:
    """Return the true exposure times of a take's images, by camera."""
    times_ns = {}
    for camera, view in take.views.items():
        assert isinstance(view.images, RecordedStream)
        times_ns[camera] = cluster.compute_exposure_times_ns(camera, view.images)
    return times_ns


def benchmark_throughput() -> None:
    with (
        start_simulated_rig(create_subject_loop_writer(shot_noise=True)) as (study, cluster, _),
        open_session(study) as session,
    ):
        memory_mb, busy_cores = monitor_take(session, cluster, 60)
        log, stop_s = call_with_timing(session.stop_take)
        statistics = log.statistics
        assert statistics is not None
        print_metric("Frames in 60 s at full size", f"{statistics.frames}", "1800; paper 600-900")
        print_metric("Dropped, over seven cameras", f"{statistics.dropped}", "0")
        print_metric("Cores in use: master and four nodes", f"{busy_cores:.2f}", "at most 2")
        print_metric("Largest node, with its loop", f"{memory_mb[:, 1:].max():.0f} MB")
        print_metric("From the stop to the take's report", f"{stop_s:.1f} s", "10 s")

        _, collect_s = call_with_timing(lambda: collect_take(session, log.name))
        take_directory = study.get_take_directory(log.name)
        size_mb = sum(path.stat().st_size for path in take_directory.iterdir()) / 1e6
        collect_rate = f"{size_mb / collect_s:.0f} MB/s"
        print_metric("Written", f"{size_mb / 60:.0f} MB/s")
        print_metric("Collected, encrypted and verified", collect_rate, "1 Gb: 118")
        _, open_s = call_with_timing(lambda: study.take(log.name))
        print_metric("Opening the take", f"{open_s * 1e3:.0f} ms")

        names = [str(number) for number in range(156)]
        for name in names:
            link_directory(take_directory, study.get_take_directory(name), "take.json")
        for name in names:  # `collect` memoizes the checksums that it has verified.
            integrity = study.open_integrity(name)
            for filename, checksum in integrity.checksums.items():
                integrity.cache.add_checksum(integrity.directory / filename, checksum)
        _, load_s = call_with_timing(lambda: [load_take_statistics(study, name) for name in names])
        print_metric(f"Statistics of {len(names)} takes", f"{load_s:.2f} s", "3 s")


def benchmark_memory() -> None:
    with (
        start_simulated_rig(create_subject_loop_writer(scale=0.125)) as (study, cluster, _),
        open_session(study) as session,
    ):
        memory_mb, _ = monitor_take(session, cluster, 600)
    start_mb, end_mb = np.median(memory_mb[30:60], axis=0), np.median(memory_mb[-30:], axis=0)
    index = (end_mb - start_mb).argmax()
    value = f"{start_mb[index]:.0f} to {end_mb[index]:.0f} MB"
    print_metric("The process that grew most, from minute 1 to minute 10", value, "flat")


def benchmark_clock() -> None:
    with start_simulated_rig(write_blank_loop, jitter_s=NETWORK_JITTER_S) as (study, cluster, _):
        take, log = record_and_collect(study, 60)
        errors_ns = [
            take.views[camera].images.times_ns - log.epoch_ns - true_ns
            for camera, true_ns in compute_true_times_ns(cluster, take).items()
        ]
    value = f"{np.percentile(np.abs(np.concatenate(errors_ns)), 99) / NS_PER_MS:.2f} ms"
    print_metric("Frame time against true exposure over TCP, 99th percentile", value, "0.5 ms")
    for method, method_errors_ns in simulate_clock_errors_ns().items():
        value = f"{np.percentile(method_errors_ns, 99) / NS_PER_MS:.2f} ms"
        print_metric(f"The same link in simulated time: {method}", value)


def simulate_clock_errors_ns() -> dict[str, list[int]]:
    """Return the errors of `RigClock` and of two common estimators, from the same probes."""
    pc_clock, rng = DriftingClock(0, 10**13, MAX_CLOCK_DRIFT), np.random.default_rng(0)
    rig_clock, round_trips_and_offsets_ns = RigClock(pc_clock), []
    errors_ns = defaultdict(list)
    for true_ns in range(0, 600 * 10**9, 50 * 10**6):
        request_ns, reply_ns = rng.exponential(NETWORK_JITTER_S * 1e9, 2).astype(int).tolist()
        sent_ns, master_ns = pc_clock.to_reading_ns(true_ns), true_ns + request_ns
        received_ns = pc_clock.to_reading_ns(master_ns + reply_ns)
        rig_clock.add_probe(Pong(sent_ns=sent_ns, rig_ns=master_ns, epoch_ns=0), received_ns)
        latest_offset_ns = master_ns - (sent_ns + received_ns) // 2
        round_trips_and_offsets_ns.append((received_ns - sent_ns, latest_offset_ns))
        if rig_clock.synchronized:
            estimates_ns = {
                "ours": rig_clock.rig_from_host(sent_ns),
                "fastest of 8": sent_ns + min(round_trips_and_offsets_ns[-8:])[1],
                "last exchange": sent_ns + latest_offset_ns,
            }
            for method, estimate_ns in estimates_ns.items():
                errors_ns[method].append(abs(estimate_ns - true_ns))
    return errors_ns


def measure_true_skews_ms(seed: int) -> list[float]:
    """Return the mean skew between polarization and depth, for "nearest" and "latest" sync."""
    skews_ms = []
    with start_simulated_rig(partial(write_blank_loop, seed=seed), seed) as (study, cluster, _):
        for method in ("nearest", "latest"):
            with study.editing() as settings:
                settings["capture"]["sync"] = method
            take, log = record_and_collect(study, 1)
            true_ns = compute_true_times_ns(cluster, take)
            if method == "latest":  # Remove the constant latencies, which this method ignores.
                for camera, latency_ns in cluster.latency_ns.items():
                    true_ns[camera] += latency_ns
                true_ns["polar"] -= np.min(true_ns["polar"] + log.epoch_ns - take.times_ns)
            skews_ns = [
                (true_ns[camera][indices] - true_ns["polar"])[indices >= 0]
                for camera, indices in take.image_indices.items()
                if camera.startswith("depth")
            ]
            skews_ms.append(float(np.abs(np.concatenate(skews_ns)).mean()) / NS_PER_MS)
    return skews_ms


def benchmark_sync() -> None:
    nearest_ms, latest_ms = np.mean([measure_true_skews_ms(seed) for seed in range(20)], axis=0)
    print_metric("Depth from polarization, mean of 20 phases", f"{nearest_ms:.1f} ms", "6 ms")
    print_metric("The same by the paper's latest frame", f"{latest_ms:.1f} ms", "about 17 ms")


def measure_latency_errors_ms(seed: int) -> list[float]:
    """Add known latencies to a take of jumping, and return the errors of their estimates."""
    rng, conditions = np.random.default_rng(seed), Conditions(scale=0.25, infrared=True)
    subject = generate_subject(seed)
    clip = generate_action_sequence(["jumping", "waiting"], 10.3, rng)
    motion = place_clip_on_stage(clip, subject.body, 10.2, rng)
    scene = Scene(build_room(), lambda time_s: [subject.build_surface_at(motion, time_s)])
    rig = build_rehearsal_rig(conditions)
    true_ns = {camera.name: int(rng.uniform(0, 100 * NS_PER_MS)) for camera in rig}
    with create_working_directory() as directory:
        simulated_takes.record_take(directory, rig, scene, 300, conditions, rng)
        source = RecordedSource(latency_ns={camera: -ns for camera, ns in true_ns.items()})
        measured_ns = measure_latency_ns(open_recorded_views(directory, source))
    return [
        abs(latency_ns - true_ns[camera] + true_ns["polar"]) / NS_PER_MS
        for camera, latency_ns in measured_ns.items()
        if camera != "polar"
    ]


def benchmark_latency() -> None:
    errors_ms = [error for seed in range(3) for error in measure_latency_errors_ms(seed)]
    value = f"{np.mean(errors_ms):.1f} ms, at worst {max(errors_ms):.1f}"
    print_metric("Error of latency measured from 10 s of jumping", value, "by eye: a frame, 33 ms")


def benchmark_alarms() -> None:
    with (
        start_simulated_rig(write_blank_loop, jitter_s=0) as (study, cluster, proxies),
        open_session(study) as session,
    ):

        def disconnect_network() -> None:
            proxies["kinect2"].connected = False

        def disconnect_sensor() -> None:
            cluster.set_sensor_connected("kinect3", connected=False)

        def simulate_full_disk() -> None:
            resource.prlimit(cluster.processes["polar"].pid, resource.RLIMIT_FSIZE, (0, 0))

        session.wait_until_ready(READY_TIMEOUT_S)
        session.start_take(PLANNED_TAKE)
        time.sleep(2)
        for node, name, inject_fault in (
            ("kinect1", "killed node", cluster.processes["kinect1"].kill),
            ("kinect2", "disconnected network", disconnect_network),
            ("kinect3", "unplugged sensor", disconnect_sensor),
            ("polar", "full disk", simulate_full_disk),
        ):
            start_s = time.perf_counter()
            inject_fault()
            while not any(
                alarm.node == node and alarm.level == "blocks" for alarm in session.poll_alarms()
            ):
                time.sleep(0.2)  # This is the console's refresh interval.
            elapsed_s = time.perf_counter() - start_s
            print_metric(f"Time to the alarm: {name}", f"{elapsed_s:.1f} s", "2 s")


PARTS = {
    "throughput": benchmark_throughput,
    "clock": benchmark_clock,
    "sync": benchmark_sync,
    "latency": benchmark_latency,
    "alarms": benchmark_alarms,
    "memory": benchmark_memory,
}

if __name__ == "__main__":
    run_selected_parts(PARTS)
