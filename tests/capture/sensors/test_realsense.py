"""The RealSense driver, on the SDK's software device and on its playback of a recording."""

from contextlib import ExitStack
from types import SimpleNamespace

import cv2
import numpy as np
import pyrealsense2 as rs
import pytest

from capture.sensors import SensorError, open_hardware_sensor, realsense
from capture.sensors.realsense import RealsenseSensor, create_context
from polarrig.geometry.transforms import transform_points
from polarrig.settings.capture import RealsenseNodeSettings
from tests.capture.fakes.realsense import SoftwareRealsense
from tests.capture.helpers import wait_until

SETTINGS = RealsenseNodeSettings(color_size=(64, 48), depth_size=(32, 24))
RNG = np.random.default_rng(0)
IMAGES = {
    "depth": 2 * RNG.integers(0, 5000, (24, 32), np.uint16),
    "infrared": RNG.integers(0, 256, (24, 32), np.uint8),
    "color": RNG.integers(0, 256, (48, 64, 3), np.uint8),
}
EXPECTED_SAMPLES = IMAGES | {
    "depth": IMAGES["depth"] // 2,
    "infrared": 256 * IMAGES["infrared"].astype(np.uint16),
}


@pytest.fixture
def camera(monkeypatch):
    """A software camera, which is the only one that the driver can find."""
    camera = SoftwareRealsense()
    context = SimpleNamespace(query_devices=lambda _mask: [camera.device])
    monkeypatch.setattr(realsense, "create_context", lambda _: context)
    return camera


def test_frames_have_millimetres_and_unwrapped_times_and_count_losses(camera):
    with open_hardware_sensor(SETTINGS.model_copy(update={"wired": "secondary"})) as sensor:
        assert sensor.read_frame() is None
        assert camera.stereo.get_option(rs.option.inter_cam_sync_mode) == 2
        for kind, image in IMAGES.items():
            frames = []
            for number in (1, 2, 5):
                camera.send_frame(kind, image, number, (number * 33_000 - 70_000) % 2**32)
                frames.append(wait_until(sensor.read_frame, 10))
                assert frames[-1].kind == kind
                np.testing.assert_array_equal(
                    frames[-1].sample, EXPECTED_SAMPLES[kind], strict=True
                )
            assert np.diff([frame.device_ns for frame in frames]).tolist() == [33e6, 99e6]
            assert [frame.lost_count for frame in frames] == [0, 0, 2]


def test_factory_calibration_projects_as_the_sdk_does(camera):
    with open_hardware_sensor(SETTINGS) as sensor:
        color = sensor.get_details()["color"]
    depth_profile, color_profile = map(camera.get_profile, ("depth", "color"))
    point = [1.0, -0.6, 2.0]
    moved = rs.rs2_transform_point_to_point(depth_profile.get_extrinsics_to(color_profile), point)
    expected = rs.rs2_project_point_to_pixel(color_profile.get_intrinsics(), moved)
    points = transform_points(np.array(color["color_from_depth"]), np.array([point]))
    lens = np.array(color["matrix"]), np.array(color["distortion"])
    pixel = cv2.projectPoints(points, np.zeros(3), np.zeros(3), *lens)[0]
    np.testing.assert_allclose(pixel.ravel(), expected, atol=0.005)


def test_unsupported_size_is_refused_with_the_supported_ones(camera):
    with (
        pytest.raises(SensorError, match="no color stream of 1280x720 at 30 fps, only 64x48"),
        open_hardware_sensor(RealsenseNodeSettings()),
    ):
        pass


def test_playback_of_sdk_recording_gives_the_recorded_frames(tmp_path):
    camera, path = SoftwareRealsense(), str(tmp_path / "take.db3")
    with ExitStack() as stack:
        sensor = RealsenseSensor(rs, rs.recorder(path, camera.device), SETTINGS, stack)
        for number in range(1, 6):
            for kind, image in IMAGES.items():
                camera.send_frame(kind, image, number, number * 33_000)
                wait_until(sensor.read_frame, 10)
        expected_details = sensor.get_details()
    del sensor  # The recorder finishes its file when it is released.

    context = create_context(rs)
    playback = context.load_device(path)
    playback.set_real_time(False)
    with ExitStack() as stack:
        sensor = RealsenseSensor(rs, playback, SETTINGS, stack)
        frames = {}
        while len(frames) < len(IMAGES):
            frame = wait_until(sensor.read_frame, 10)
            frames[frame.kind] = frame
        details = sensor.get_details()
    for kind, frame in frames.items():
        np.testing.assert_array_equal(frame.sample, EXPECTED_SAMPLES[kind])
        assert frame.device_ns % 33_000_000 == 0
    for key in ("matrix", "distortion", "color_from_depth"):
        np.testing.assert_allclose(details["color"][key], expected_details["color"][key], atol=1e-4)
