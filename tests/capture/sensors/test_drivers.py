"""The table of sensor drivers."""

from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

from capture.sensors import SENSOR_DRIVERS, SensorError, open_hardware_sensor
from polarrig.errors import PolarrigError
from polarrig.settings.capture import CaptureSettings, NodeSettings


def test_every_sensor_setting_has_exactly_one_driver():
    sensor_names = TypeAdapter(NodeSettings).json_schema()["discriminator"]["mapping"]
    assert set(sensor_names) == set(SENSOR_DRIVERS)


@pytest.mark.parametrize("name", SENSOR_DRIVERS)
def test_driver_is_consistent_with_its_settings(name):
    driver = SENSOR_DRIVERS[name]
    assert driver.default_settings.sensor == name
    camera_kinds = set(driver.default_settings.get_camera_names("node"))
    assert camera_kinds <= set(driver.required_stream_kinds) <= set(driver.stream_kinds)


def test_unknown_sensor_is_rejected_by_name():
    with pytest.raises(SensorError, match="'velodyne'; expected one of kinect, polarization"):
        open_hardware_sensor(SimpleNamespace(sensor="velodyne"))


@pytest.mark.parametrize("driver", SENSOR_DRIVERS.values(), ids=SENSOR_DRIVERS)
def test_default_settings_search_no_network(driver):
    assert not getattr(driver.default_settings, "network", False)


def test_wired_time_of_flight_cameras_of_mixed_rig_are_staggered():
    nodes = {
        "rgbd1": {"sensor": "orbbec", "wired": "secondary"},
        "rgbd2": {"sensor": "azure_kinect", "wired": "primary"},
        "rgbd3": {"sensor": "azure_kinect", "wired": "secondary"},
        "rgbd4": {"sensor": "orbbec"},
        "rgbd5": {"sensor": "realsense", "wired": "primary"},
        "kinect6": {"sensor": "kinect"},
    }
    settings = CaptureSettings.from_dict({"nodes": nodes}, "study.toml")
    delays_us = [settings.resolve_node_settings(f"rgbd{n}").depth_delay_us for n in (1, 2, 3, 4)]
    assert delays_us == [160, 0, 320, None]
    assert settings.camera_names[-4:] == ["color5", "depth5", "color6", "depth6"]


@pytest.mark.parametrize(
    ("nodes", "expected_message"),
    [
        ([{"wired": "secondary"}], 'none has wired = "primary"'),
        ([{"wired": "primary"}] * 2, "expected one"),
        ([{"wired": "primary"}, {"wired": "secondary", "depth_delay_us": 100}], "would interfere"),
        ([{"wired": "primary"}, *[{"wired": "secondary"}] * 10], "at most 10"),
    ],
)
def test_invalid_wiring_is_rejected(nodes, expected_message):
    tables = {f"rgbd{index}": {"sensor": "orbbec"} | node for index, node in enumerate(nodes)}
    with pytest.raises(PolarrigError, match=expected_message):
        CaptureSettings.from_dict({"nodes": tables}, "study.toml")
