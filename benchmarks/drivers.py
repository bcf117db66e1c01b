"""The camera drivers, large rigs, and a rehearsed day.

    python -m benchmarks.drivers [PART]...

This runs the named `PARTS`, by default all. `scaling` runs in real time, and needs an
otherwise idle machine. `overhead` needs `make test` to have built `.venv-node`.
"""

import os
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import cv2
import genicam
import numpy as np
import pyrealsense2

from benchmarks.common import create_working_directory, print_metric, run_selected_parts
from calibration.workflows import calibrate_study
from capture.master.plan import PlannedTake
from capture.master.workflows import record_take
from capture.sensors import Sensor
from capture.sensors.azure_kinect import AzureKinectSensor
from capture.sensors.basler import open_pylon_device
from capture.sensors.genicam_features import GenicamPolarizationSensor
from capture.sensors.gentl import open_gentl_device
from capture.sensors.pixel_formats import decode_mosaic
from capture.sensors.realsense import RealsenseSensor
from capture.setup import init_study
from polarrig.settings.capture import BaslerNodeSettings, GenicamNodeSettings, RealsenseNodeSettings
from polarrig.study import Study
from polarrig_cli.rig import record
from simulation.live.loops import create_take_replay
from simulation.live.replay import ALL_STREAMS
from simulation.live.session import RehearsalScenes, open_simulated_session
from tests.capture.fakes.realsense import SoftwareRealsense

MOSAIC_SIZE = (2448, 2048)
REPEAT_COUNT = 40
SCALING_IMAGE_SCALE = 0.25
SCALING_DURATION_S = 20

_ORBBEC_PROGRAM = """
import contextlib, time, cv2
from tests.capture.sensors.sdk_checks.orbbec import open_mock_sensor
cv2.setNumThreads(1)
sensor, *_ = open_mock_sensor(stack := contextlib.ExitStack())
start_s = time.thread_time()
for _ in range(3 * 100):
    sensor.read_frame()
print(10 * (time.thread_time() - start_s))
"""


def measure_cpu_ms(step: Callable[[], object], prepare: Callable[[], object] = int) -> float:
    """Return the median CPU time of `step` on this thread. `prepare` runs before each, untimed."""
    times_s = []
    for _ in range(REPEAT_COUNT):
        prepare()
        start_s = time.thread_time()
        step()
        times_s.append(time.thread_time() - start_s)
    return 1000 * float(np.median(times_s))


def read_frames(sensor: Sensor, count: int) -> None:
    while count:
        count -= sensor.read_frame() is not None


def measure_basler_ms(bits: int) -> float:
    os.environ["PYLON_CAMEMU"] = "1"
    settings = BaslerNodeSettings.model_validate({"polarized": True, "bits": bits})
    with open_pylon_device(settings) as device:
        for name, side in zip(("Width", "Height"), MOSAIC_SIZE, strict=True):
            device.set_feature(name, side)
            device.set_feature(f"{name}Max", side)
        sensor = GenicamPolarizationSensor(device, settings)

        def expose_frame() -> None:
            sensor.trigger_exposure()
            while sensor.read_frame() is None:
                sensor.trigger_exposure()

        return measure_cpu_ms(expose_frame)


def measure_gentl_ms() -> float:
    """Poll the software producer, whose buffers have 10 MB, and decode an 8-bit mosaic."""
    os.environ["GENICAM_GENTL64_PATH"] = genicam.__path__[0]
    with open_gentl_device(GenicamNodeSettings(serial="0")) as device:
        device.start_acquisition()

        def grab_frame() -> None:
            with device.grab_buffer() as buffer:
                if buffer:
                    decode_mosaic(buffer.data, "8", MOSAIC_SIZE)

        return measure_cpu_ms(grab_frame)


def measure_realsense_ms() -> float:
    settings = RealsenseNodeSettings()
    camera = SoftwareRealsense(settings.color_size, settings.depth_size)
    images = {
        "color": np.ones((*settings.color_size[::-1], 3), np.uint8),
        "depth": np.ones(settings.depth_size[::-1], np.uint16),
        "infrared": np.ones(settings.depth_size[::-1], np.uint8),
    }
    with ExitStack() as stack:
        sensor = RealsenseSensor(pyrealsense2, camera.device, settings, stack)
        return measure_cpu_ms(
            partial(read_frames, sensor, len(images)),
            lambda: [camera.send_frame(kind, image, 1, 1) for kind, image in images.items()],
        )


def measure_azure_kinect_ms() -> float:
    depth = np.ones((576, 640), np.uint16)
    timestamps = {f"{name}_timestamp_usec": 1 for name in ("color", "depth", "ir")}
    color = np.ones((1080, 1920, 4), np.uint8)
    capture = SimpleNamespace(color=color, depth=depth, ir=depth, **timestamps)
    api = SimpleNamespace(K4ATimeoutException=TimeoutError)
    sensor = AzureKinectSensor(api, SimpleNamespace(get_capture=lambda _: capture))
    return measure_cpu_ms(partial(read_frames, sensor, 3))


def benchmark_overhead() -> None:
    cv2.setNumThreads(1)
    data = np.random.default_rng(0).bytes(2 * MOSAIC_SIZE[0] * MOSAIC_SIZE[1])
    orbbec_output = subprocess.check_output([".venv-node/bin/python", "-c", _ORBBEC_PROGRAM])
    times_ms = {
        "Basler emulator, 8 bits": measure_basler_ms(8),
        "Basler emulator, 12 bits in 16": measure_basler_ms(12),
        **{
            f"Decoding {suffix}": measure_cpu_ms(partial(decode_mosaic, data, suffix, MOSAIC_SIZE))
            for suffix in ("12p", "12Packed")
        },
        "GenTL software producer, 8 bits": measure_gentl_ms(),
        "RealSense, three streams": measure_realsense_ms(),
        "Orbbec, three streams": float(orbbec_output.split()[-1]),
        "Azure Kinect, three streams": measure_azure_kinect_ms(),
    }
    for name, time_ms in times_ms.items():
        print_metric(f"CPU a frame: {name}", f"{time_ms:.1f} ms", "3 ms")


def benchmark_scaling() -> None:
    conditions = ALL_STREAMS.model_copy(update={"scale": SCALING_IMAGE_SCALE})
    board_take, subject_take = PlannedTake("board", "rig", "board"), PlannedTake("take", "someone")
    for count in (2, 4, 8):
        with create_working_directory() as directory:
            study = Study.open_or_create(directory)
            nodes = {f"rgbd{number + 1}": {"sensor": "realsense"} for number in range(count)}
            with study.editing() as settings:
                nodes["polar"] = {"sensor": "genicam"}
                settings["capture"] = {"low_disk_gb": 0, "nodes": nodes}
            create_replay = partial(
                create_take_replay, conditions=conditions, nodes=study.settings.capture.nodes
            )
            with open_simulated_session(
                study, RehearsalScenes(create_replay, board_take), buffered=False
            ) as session:
                # As before the first calibration, so that the master checks for moved cameras.
                assert session.simulated_rig is not None
                session.simulated_rig = replace(session.simulated_rig, calibration=None)
                record_take(session, board_take, 4, ready_timeout_s=120)
                session.prepare_take(subject_take)
                start_s = time.process_time()
                log = record_take(session, subject_take, SCALING_DURATION_S, ready_timeout_s=120)
                cpu_fraction = (time.process_time() - start_s) / SCALING_DURATION_S
        assert log.statistics is not None
        print_metric(f"{count} + 1 nodes: dropped", f"{log.statistics.dropped}", "0")
        per_node = f"{cpu_fraction:.3f} cores, {cpu_fraction / (count + 1):.3f} a node"
        print_metric(f"{count} + 1 nodes: the master", per_node, "linear")


def benchmark_day() -> None:
    with create_working_directory() as directory:
        init_study(directory, rig="femto")
        print(record(directory, "sync", 10, purpose="sync", simulate=True).report())
        print(record(directory, "board", 4, purpose="board", simulate=True).report())
        print(f"Calibrated: {calibrate_study(Study.open(directory)).path.name}")
        print(record(directory, "take", 10, simulate=True).report())


PARTS = {"overhead": benchmark_overhead, "scaling": benchmark_scaling, "day": benchmark_day}

if __name__ == "__main__":
    run_selected_parts(PARTS)
