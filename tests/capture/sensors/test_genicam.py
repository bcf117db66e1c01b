"""The GenICam drivers, on Basler's camera emulator and on the GenTL producer that genicam ships."""

from contextlib import contextmanager
from pathlib import Path

import cv2
import genicam
import numpy as np
import pytest
from pypylon import pylon

from capture.sensors import SensorError, open_hardware_sensor
from capture.sensors.basler import open_pylon_device
from capture.sensors.genicam_features import MONO_POLARIZATION_MODEL, GenicamPolarizationSensor
from capture.sensors.gentl import open_gentl_device
from capture.sensors.pixel_formats import decode_mosaic
from polarrig.geometry.transforms import normalize_vectors
from polarrig.polarization import compute_reflected_channels, quantize_image, sample_mosaic
from polarrig.settings.capture import BaslerNodeSettings, GenicamNodeSettings
from tests.capture.helpers import wait_until

WIDTH, HEIGHT = 96, 64


def render_sphere_mosaic(brightness):
    y, x = np.mgrid[-0.6 : 0.6 : HEIGHT // 2 * 1j, -0.7 : 0.7 : WIDTH // 2 * 1j]
    normals = normalize_vectors(np.dstack([x, y, -np.sqrt(1 - x**2 - y**2)]))
    rays = np.broadcast_to([0.0, 0, 1], normals.shape)
    channels = compute_reflected_channels(normals, rays, np.full(x.shape, brightness))
    return quantize_image(sample_mosaic(channels))


MOSAICS = [render_sphere_mosaic(brightness) for brightness in (0.3, 0.5, 0.7)]


@contextmanager
def open_emulator(directory, leftover_features=(), **changes):
    """Yield the device and the sensor of an emulated camera that replays `MOSAICS`."""
    for index, mosaic in enumerate(MOSAICS):
        cv2.imwrite(directory / f"{index}.png", mosaic)
    settings = BaslerNodeSettings(polarized=True, **changes)
    with open_pylon_device(settings) as device:
        features = {"Width": WIDTH, "Height": HEIGHT, "WidthMax": WIDTH, "HeightMax": HEIGHT}
        features |= {"TestImageSelector": "Off", "ImageFileMode": "On"}
        for name, value in {**features, "ImageFilename": str(directory)}.items():
            device.set_feature(name, value)
        for name, value in leftover_features:
            device.set_feature(name, value)
        yield device, GenicamPolarizationSensor(device, settings)


def send_trigger(device, sensor):
    """Trigger once the emulator is ready. Like a camera, it ignores an earlier trigger."""
    device._camera.WaitForFrameTriggerReady(10_000)
    sensor.trigger_exposure()


def expose_frame(device, sensor):
    send_trigger(device, sensor)
    return wait_until(sensor.read_frame, 10)


def test_emulator_delivers_exact_mosaics_whatever_the_last_program_set(tmp_path):
    leftover = [("Gamma", 0.5), ("ReverseX", True), ("BlackLevel", 9.0), ("GainAuto", "Continuous")]
    with open_emulator(tmp_path, leftover, exposure_ms=4) as (device, sensor):
        assert sensor.read_frame() is None  # It times out without a trigger.
        frames = [expose_frame(device, sensor) for _ in MOSAICS]
        assert [device.get_feature(name) for name, _ in leftover] == [1, False, 0, "Off"]
        assert sensor.get_details()["polarization"]["PixelFormat"] == "Mono8"
    assert sorted(frame.sample.tobytes() for frame in frames) == sorted(map(bytes, MOSAICS))
    assert {(frame.exposure_ns, frame.lost_count) for frame in frames} == {(4_000_000, 0)}
    assert np.diff([frame.device_ns for frame in frames]).min() > 0


def test_twelve_bit_samples_are_left_aligned(tmp_path):
    with open_emulator(tmp_path, bits=12) as (device, sensor):
        sample = expose_frame(device, sensor).sample
    assert sample.dtype == np.uint16
    assert any(np.array_equal(sample >> 8, mosaic) for mosaic in MOSAICS)


def test_failed_grabs_are_skipped_and_counted(tmp_path):
    with open_emulator(tmp_path) as (device, sensor):
        expose_frame(device, sensor)
        device.set_feature("ForceFailedBufferCount", 2)
        device._get_node("ForceFailedBuffer").Execute()
        for _ in range(2):
            send_trigger(device, sensor)
            assert device._camera.GetGrabResultWaitObject().Wait(10_000)
            assert sensor.read_frame() is None
        assert [expose_frame(device, sensor).lost_count for _ in range(2)] == [2, 0]


def test_camera_on_trigger_line_ignores_software_triggers(tmp_path):
    with open_emulator(tmp_path, trigger="Line1") as (device, sensor):
        sensor.trigger_exposure()
        assert sensor.read_frame() is None and device.get_feature("TriggerSource") == "Line1"


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({}, "is a Emulation, which has no polarized pixel format"),
        ({"serial": "7"}, "found: 0815-0000; expected serial 7"),
        ({"polarized": True, "trigger": "Line4"}, "no trigger source Line4"),
    ],
)
def test_unsuitable_camera_is_refused(changes, expected_message):
    with (
        pytest.raises(SensorError, match=expected_message),
        open_hardware_sensor(BaslerNodeSettings(**changes)),
    ):
        pass


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Blackfly S BFS-U3-51S5P", True),
        ("Blackfly S BFS-U3-51S5PC", False),
        ("Blackfly S BFS-U3-51S5M", False),
        ("TRI050S-P", True),
        ("PHX050S1-PC", True),
        ("PHX050S-Q", False),
        ("acA2440-75um", False),
    ],
)
def test_only_monochrome_polarization_models_are_recognized(model, expected):
    assert bool(MONO_POLARIZATION_MODEL.search(model)) == expected


@pytest.mark.parametrize(
    ("suffix", "pixel_type"),
    [("12p", pylon.PixelType_Mono12p), ("12Packed", pylon.PixelType_Mono12packed)],
)
def test_packed_formats_decode_as_pylon_decodes_them(suffix, pixel_type):
    width, height = 48, 150  # The height is not a whole number of blocks.
    data = bytearray(np.random.default_rng(0).bytes(width * height * 3 // 2))
    image, converter = pylon.PylonImage(), pylon.ImageFormatConverter()
    image.AttachMemoryView(memoryview(data), pixel_type, width, height, 0)
    converter.OutputPixelFormat = pylon.PixelType_Mono16
    converter.OutputBitAlignment.Value = "MsbAligned"
    expected = converter.Convert(image).GetArray()
    np.testing.assert_array_equal(decode_mosaic(data, suffix, (width, height)), expected)


@pytest.fixture
def software_producer(monkeypatch):
    """Three software cameras, with no trigger, exposure or timestamp, that use no network."""
    monkeypatch.setenv("GENICAM_GENTL64_PATH", str(Path(genicam.__path__[0])))


def test_gentl_device_sets_features_and_streams(software_producer):
    with open_gentl_device(GenicamNodeSettings(serial="1")) as device:
        assert (device.model, device.get_feature("Gamma")) == ("Viky", None)
        assert "Mono8" in device.get_entries("PixelFormat") and not device.is_writable("Gamma")
        device.set_feature("PixelFormat", "Mono8")
        device.start_acquisition()
        frame_ids = []
        while len(frame_ids) < 3:
            with device.grab_buffer() as buffer:
                if buffer:
                    frame_ids.append(buffer.frame_id)
                    assert decode_mosaic(buffer.data, "8", (400, 400)).std() > 0
    assert frame_ids == [1, 2, 3]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({}, "found: 0, 1, 2; expected exactly one"),
        ({"serial": "2"}, "no polarized pixel format"),
        ({"serial": "2", "polarized": True}, "lacks the standard feature ExposureTime"),
    ],
)
def test_unsuitable_gentl_camera_is_refused(software_producer, changes, expected_message):
    with (
        pytest.raises(SensorError, match=expected_message),
        open_hardware_sensor(GenicamNodeSettings(**changes)),
    ):
        pass
