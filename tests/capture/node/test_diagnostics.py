"""The frame rates that `polarrig doctor` measures."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from capture.node import diagnostics
from capture.sensors import SENSOR_DRIVERS, SensorError, SensorFrame


class SlowStartingKinect:
    """Runs in simulated time. It starts after 2 s, and half a second later pauses for 2 s."""

    def __init__(self, strides):
        self.time_s = 0.0
        self._frames = self._generate_frames(strides)

    def _generate_frames(self, strides):
        for frame_index in [*range(60, 75), *range(135, 600)]:
            self.time_s = frame_index / 30
            for kind, stride in strides.items():
                yield None if frame_index % stride else SensorFrame(kind, np.zeros(0), 0)

    def read_frame(self):
        return next(self._frames)


@pytest.mark.parametrize(
    ("strides", "expected_status", "expected_text"),
    [
        ({"depth": 1, "color": 1, "skeletons": 1}, 0, "color at 30 fps"),
        ({"depth": 1, "color": 2, "skeletons": 1}, 1, "color at 15 fps"),
        ({"depth": 1, "color": 1}, 1, "skeletons at 0 fps"),
    ],
)
def test_kinect_frame_rate_is_measured_after_startup(
    run_cli, monkeypatch, strides, expected_status, expected_text
):
    kinect = SlowStartingKinect(strides)

    def open_sensor(settings):
        if settings.sensor != "kinect":
            raise SensorError("The sensor is not connected.")
        return nullcontext(kinect)

    for name, driver in list(SENSOR_DRIVERS.items()):
        monkeypatch.setitem(SENSOR_DRIVERS, name, replace(driver, open_sensor=open_sensor))
    monkeypatch.setattr(diagnostics, "time", SimpleNamespace(perf_counter=lambda: kinect.time_s))
    monkeypatch.setattr(diagnostics, "check_disk", lambda *_: "not measured")
    assert expected_text in run_cli("doctor", "--capture-pc", status=expected_status).output
