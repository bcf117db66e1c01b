"""The checks that `polarrig doctor` runs on a capture PC.

Each check returns a description of what it measured, or raises a `PolarrigError` with the remedy.
"""

import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import zmq

from capture.node.frame_checks import estimate_saturated_fraction
from capture.sensors import Sensor, SensorDriver, TriggeredSensor, get_sensor_driver
from capture.threads import run_in_background
from polarrig.errors import PolarrigError
from polarrig.io.codecs import StreamKind
from polarrig.settings.capture import FREE_RUNNING_FPS, NodeSettings
from polarrig.utils.arrays import ImageArray

_DISK_TEST_SIZE_MB = 128
_MIN_FPS = 27
_FPS_WINDOW_S = 2.0
_SENSOR_TIMEOUT_S = 10.0
"""A Kinect takes up to 3 s to start, and then often pauses for another 2 s."""


def check_network() -> str:
    """Check that ZeroMQ supports encryption."""
    if not zmq.has("curve"):
        raise PolarrigError("This pyzmq was built without CURVE. Install its wheel from PyPI.")
    return f"ZeroMQ {zmq.zmq_version()} with CURVE"


def check_driver(driver: SensorDriver[Any], *, network: bool) -> str:
    """Run `check_sensor` with the driver's defaults. Only `network` allows a network search."""
    settings = driver.default_settings
    if driver.always_searches_network and not network:
        raise PolarrigError("Not checked, because its SDK searches the network. Add --network.")
    if hasattr(settings, "network"):
        settings = settings.model_copy(update={"network": network})
    return check_sensor(settings)


def check_sensor(settings: NodeSettings) -> str:
    """Open the sensor in `settings`, and check the frame rate of each required stream.

    This takes up to 10 s, but fails immediately if the vendor library is missing.
    """
    driver = get_sensor_driver(settings.sensor)
    with driver.open_sensor(settings) as sensor, ExitStack() as threads:
        if isinstance(sensor, TriggeredSensor):
            threads.enter_context(run_in_background(partial(_send_triggers, sensor)))
        rates, mosaic = _measure_frame_rates(sensor, driver.required_stream_kinds)
    if not any(rates.values()):
        raise PolarrigError(
            f"No frames arrived within {_SENSOR_TIMEOUT_S:g} s. Check the sensor's power, and "
            "that it is on a USB 3 port."
        )
    description = ", ".join(f"{kind} at {rate:.0f} fps" for kind, rate in rates.items())
    if min(rates.values()) < _MIN_FPS:
        raise PolarrigError(
            f"Measured {description}; expected at least {_MIN_FPS} fps. Give the sensor its own "
            f"USB 3 controller. {driver.low_fps_remedy}"
        )
    if mosaic is None:
        return description
    return f"{description}, {estimate_saturated_fraction(mosaic):.1%} saturated"


def _send_triggers(sensor: TriggeredSensor, stop_event: threading.Event) -> None:
    while not stop_event.is_set():
        time.sleep(-time.perf_counter() % (1 / FREE_RUNNING_FPS))
        sensor.trigger_exposure()


def _measure_frame_rates(
    sensor: Sensor, stream_kinds: Iterable[StreamKind]
) -> tuple[dict[StreamKind, float], ImageArray | None]:
    """Read frames until all streams reach the target rate, or until the timeout.

    Returns:
        The frame rate of each stream, and the last polarization mosaic if there was one.
    """
    arrival_times_s = {kind: deque[float]() for kind in stream_kinds}
    deadline_s = time.perf_counter() + _SENSOR_TIMEOUT_S
    mosaic = None
    while True:
        frame, now_s = sensor.read_frame(), time.perf_counter()
        if frame and frame.kind in arrival_times_s:
            arrival_times_s[frame.kind].append(now_s)
            if frame.kind == "polarization":
                mosaic = frame.sample
        for times_s in arrival_times_s.values():
            while times_s and times_s[0] < now_s - _FPS_WINDOW_S:
                times_s.popleft()
        rates = {kind: len(times_s) / _FPS_WINDOW_S for kind, times_s in arrival_times_s.items()}
        if min(rates.values()) >= FREE_RUNNING_FPS or now_s > deadline_s:
            return rates, mosaic


def check_disk(directory: Path, sensors: Iterable[NodeSettings]) -> str:
    """Check that the disk of `directory`, which need not exist, is fast enough for `sensors`."""
    # On a missing drive no parent exists, and the error below then names `directory` itself.
    candidates = (directory, *directory.resolve().parents)
    test_directory = next((path for path in candidates if path.is_dir()), directory)
    try:
        rate_mb_s = _measure_write_rate_mb_s(test_directory)
    except OSError as error:
        raise PolarrigError(
            f"Cannot write in {test_directory}: {error.strerror}. Choose another --folder."
        ) from error
    description = f"{test_directory} writes at {rate_mb_s:.0f} MB/s"
    required_mb_s = sum(
        get_sensor_driver(settings.sensor).required_disk_mb_s for settings in sensors
    )
    if rate_mb_s < required_mb_s:
        raise PolarrigError(
            f"{description}; expected at least {required_mb_s} MB/s. Choose a --folder on an SSD."
        )
    return description


def _measure_write_rate_mb_s(directory: Path) -> float:
    block = os.urandom(2**20)  # Random, because some disks compress their data.
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        start_s = time.perf_counter()
        for _ in range(_DISK_TEST_SIZE_MB):
            file.write(block)
        os.fsync(file.fileno())
        return _DISK_TEST_SIZE_MB / (time.perf_counter() - start_s)
