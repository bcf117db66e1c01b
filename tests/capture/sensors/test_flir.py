"""The FLIR polarization driver, on a strict fake of PySpin."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from capture.sensors import SensorError
from capture.sensors.flir import open_polarization_camera
from polarrig.settings.capture import PolarizationNodeSettings
from tests.capture.fakes.spinnaker import SENSOR_HEIGHT, SENSOR_WIDTH, FakeFlirDevice, FakePySpin


@pytest.fixture
def pyspin(monkeypatch):
    """Install the fake, and afterwards check that the driver released everything."""
    monkeypatch.setitem(sys.modules, "PySpin", fake := FakePySpin(FakeFlirDevice("111")))
    yield fake
    assert fake.instance_count == 0 and not any(device.initialized for device in fake.devices)


def open_camera(**settings):
    return open_polarization_camera(PolarizationNodeSettings(**settings))


def capture_frame(sensor):
    sensor.trigger_exposure()
    return sensor.read_frame()


@pytest.mark.parametrize("bits", [8, 16])
def test_frames_are_full_size_raw_mosaics_copied_from_buffers(pyspin, bits):
    (device,) = pyspin.devices
    with open_camera(exposure_ms=4, gain_db=2, bits=bits) as sensor:
        assert sensor.read_frame() is None
        frames = [capture_frame(sensor), capture_frame(sensor)]
        expected_features = {
            **{"GammaEnable": False, "ExposureAuto": "Off", "GainAuto": "Off", "Gain": 2},
            **{"ReverseX": False, "PixelFormat": f"Polarized{bits}", "TriggerOverlap": "ReadOut"},
            **{"BlackLevel": 0, "AdcBitDepth": "Bit12", "AcquisitionMode": "Continuous"},
            "StreamBufferHandlingMode": "OldestFirst",
        }
        assert expected_features.items() <= device.features.items()
    for number, frame in enumerate(frames, 3):  # Opening the camera used two triggers.
        assert frame.sample.dtype == f"uint{bits}"
        assert np.array_equal(frame.sample, np.full((SENSOR_HEIGHT, SENSOR_WIDTH), number))
        assert (frame.device_ns, frame.exposure_ns) == (number * 10**9, 4_000_000)
    assert device.features["TriggerMode"] == "Off"


def test_model_with_fewer_features_works_and_incomplete_images_are_dropped(pyspin):
    (device,) = pyspin.devices
    device.unavailable_names = {"Polarized8", "IspEnable", "TriggerOverlap"}
    device.incomplete_image_numbers = {3}
    with open_camera() as sensor:
        assert capture_frame(sensor) is None and capture_frame(sensor) is not None
    assert device.features["PixelFormat"] == "Mono8"


@pytest.mark.parametrize(
    "model", ["BFS-U3-51S5M", "BFS-PGE-51S5C", "BFS-U3-51S5PC", "CM3-U3-13Y3M"]
)
def test_camera_without_monochrome_polarization_sensor_is_rejected(pyspin, model):
    pyspin.devices[0].features["DeviceModelName"] = model
    pyspin.devices[0].unavailable_names = {"Polarized8"}
    with pytest.raises(SensorError, match=f"is a {model}, which has no"), open_camera():
        pass


def test_model_and_pixel_format_are_stored(pyspin):
    with open_camera() as sensor:
        details = sensor.get_details()["polarization"]
    assert (details["model"], details["PixelFormat"]) == ("Blackfly S BFS-U3-51S5P", "Polarized8")


def test_camera_left_streaming_by_crashed_process_can_be_opened(pyspin):
    pyspin.devices[0].streaming_to_dead_process = True
    with open_camera() as sensor:
        assert capture_frame(sensor).sample.shape == (SENSOR_HEIGHT, SENSOR_WIDTH)


def test_disconnected_camera_is_released_and_reported(pyspin):
    with pytest.raises(SensorError, match="cable"), open_camera() as sensor:
        pyspin.devices[0].disconnected = True
        capture_frame(sensor)


@pytest.mark.parametrize(
    ("read_only_feature", "expected_message"), [("GammaEnable", "gamma"), ("GainAuto", "-2006")]
)
def test_camera_that_would_alter_mosaic_is_rejected(pyspin, read_only_feature, expected_message):
    pyspin.devices[0].unavailable_names = {read_only_feature}
    with pytest.raises(SensorError, match=expected_message), open_camera():
        pass


def test_serial_number_selects_among_several_cameras(pyspin):
    pyspin.devices.append(FakeFlirDevice("222"))
    with pytest.raises(SensorError, match="111, 222"), open_camera():
        pass
    with open_camera(serial="222") as sensor:
        assert sensor.get_details()["polarization"]["serial"] == "222"


def test_unrelated_pyspin_package_is_detected(monkeypatch):
    monkeypatch.setitem(sys.modules, "PySpin", SimpleNamespace())
    with pytest.raises(SensorError, match="Spinnaker SDK"), open_camera():
        pass
