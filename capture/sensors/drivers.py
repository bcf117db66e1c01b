"""The table of sensor drivers.

To support another sensor, add a module that defines a `SensorDriver`, and a row to the table. Its
`[capture.nodes.NAME]` settings must be a member of `polarrig.settings.capture.NodeSettings`.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from capture.sensors.azure_kinect import AZURE_KINECT_DRIVER
from capture.sensors.basler import BASLER_DRIVER
from capture.sensors.flir import FLIR_POLARIZATION_DRIVER
from capture.sensors.gentl import GENTL_DRIVER
from capture.sensors.interface import Sensor, SensorDriver, SensorError
from capture.sensors.kinect import KINECT_DRIVER
from capture.sensors.orbbec import ORBBEC_DRIVER
from capture.sensors.realsense import REALSENSE_DRIVER
from polarrig.settings.capture import NodeSettings

SENSOR_DRIVERS: Mapping[str, SensorDriver[Any]] = {
    "kinect": KINECT_DRIVER,
    "polarization": FLIR_POLARIZATION_DRIVER,
    "genicam": GENTL_DRIVER,
    "basler": BASLER_DRIVER,
    "realsense": REALSENSE_DRIVER,
    "orbbec": ORBBEC_DRIVER,
    "azure_kinect": AZURE_KINECT_DRIVER,
}
"""Drivers by the value of `sensor` in a node's settings."""


def get_sensor_driver(sensor_name: str) -> SensorDriver[Any]:
    """Return the driver for a node's `sensor` setting.

    Raises:
        SensorError: If `sensor_name` is not a key of `SENSOR_DRIVERS`.
    """
    if sensor_name not in SENSOR_DRIVERS:
        raise SensorError(
            f"Unknown sensor {sensor_name!r}; expected one of {', '.join(SENSOR_DRIVERS)}. "
            "Correct `sensor` under [capture.nodes] in study.toml."
        )
    return SENSOR_DRIVERS[sensor_name]


def open_hardware_sensor(settings: NodeSettings) -> AbstractContextManager[Sensor]:
    """Return a context manager that opens the sensor in `settings` with its driver.

    Raises:
        SensorError: If the sensor is unknown, is not connected, or lacks its vendor library.
    """
    return get_sensor_driver(settings.sensor).open_sensor(settings)
