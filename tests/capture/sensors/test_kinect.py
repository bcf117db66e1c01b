"""The Kinect driver, on a strict fake of pykinect2."""

import sys

import numpy as np
import pytest

from capture.sensors import SensorError
from capture.sensors.kinect import load_kinect_api, open_kinect
from polarrig.geometry.camera import Camera
from polarrig.skeleton import KinectJoint
from tests.capture.fakes import VENDOR_MODULE_DIRECTORY
from tests.capture.fakes.kinect import BODY_COUNT, E_FAIL, FakeKinectSdk


@pytest.fixture
def sdk(monkeypatch):
    """Install the fake, and afterwards check that the driver released everything."""
    sdk = FakeKinectSdk()
    monkeypatch.syspath_prepend(VENDOR_MODULE_DIRECTORY)
    monkeypatch.setitem(sys.modules, "fake_kinect_sdk", sdk.module)
    import comtypes

    original_version_check = comtypes._check_version
    load_kinect_api.cache_clear()
    yield sdk
    load_kinect_api.cache_clear()
    for name in ("comtypes", "pykinect2", "pykinect2.PyKinectV2"):
        sys.modules.pop(name, None)
    assert comtypes._check_version is original_version_check
    assert not sdk.is_open
    assert [body.reference_count for body in sdk.bodies] == [0] * BODY_COUNT


def read_next_frames(sdk, sensor):
    sdk.expose_frame()
    return {frame.kind: frame for frame in iter(sensor.read_frame, None)}


def test_each_stream_is_read_once_with_its_own_timestamp_and_buffer(sdk):
    with open_kinect() as sensor:
        assert sensor.read_frame() is None and sensor.get_details() == {}
        first, second = read_next_frames(sdk, sensor), read_next_frames(sdk, sensor)
    assert set(first) == {"color", "depth", "infrared", "body_index", "skeletons"}
    for kind in ("color", "depth", "infrared", "body_index"):
        assert (first[kind].sample.max(), second[kind].sample.max()) == (1, 2)
        assert second[kind].device_ns - first[kind].device_ns == 33_333_300
    assert first["color"].device_ns - first["depth"].device_ns == 6_250_000
    assert first["color"].exposure_ns == 10_000_000


def test_slow_reading_starves_no_stream(sdk):
    kinds = set()
    with open_kinect() as sensor:
        for _ in range(5):
            sdk.expose_frame()
            kinds.add(sensor.read_frame().kind)
    assert len(kinds) == 5


def test_skeletons_project_onto_unmirrored_images(sdk):
    with open_kinect() as sensor:
        frames, details = read_next_frames(sdk, sensor), sensor.get_details()
    (skeleton,) = frames["skeletons"].sample
    hand = skeleton[KinectJoint.RIGHT_HAND]
    assert hand == pytest.approx([-0.5, -0.3, 2.0, 2])
    for kind, calibration in details.items():
        camera_from_depth = np.array(calibration.get("color_from_depth", np.eye(4)))
        matrix, distortion = np.array(calibration["matrix"]), np.array(calibration["distortion"])
        camera = Camera(kind, kind, calibration["size"], matrix, camera_from_depth, distortion)
        row, column = np.argwhere(frames[kind].sample)[0, :2]
        assert camera.project(hand[:3]) == pytest.approx([column, row], abs=0.6)


@pytest.mark.parametrize("fault", [{"is_available": False}, {"copy_fails": True}])
def test_disconnected_kinect_is_closed_and_reported(sdk, fault):
    with pytest.raises(SensorError, match="USB cable"), open_kinect() as sensor:
        read_next_frames(sdk, sensor)
        sdk.expose_frame()
        vars(sdk).update(fault)
        list(iter(sensor.read_frame, None))


def test_transient_reader_error_drops_no_frame(sdk):
    with open_kinect() as sensor:
        sdk.no_frame_hresult = E_FAIL
        assert sensor.read_frame() is None
        assert len(read_next_frames(sdk, sensor)) == len(read_next_frames(sdk, sensor)) == 5


def test_missing_runtime_is_named(sdk, tmp_path, monkeypatch):
    (tmp_path / "pykinect2").mkdir()
    (tmp_path / "pykinect2/__init__.py").touch()
    (tmp_path / "pykinect2/PyKinectV2.py").write_text("raise FileNotFoundError('Kinect20')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SensorError, match="Kinect for Windows Runtime"):
        load_kinect_api()
