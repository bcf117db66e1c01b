"""Sensor drivers: one interface (`interface`), one table (`drivers`) and one module a driver."""

from capture.sensors.drivers import SENSOR_DRIVERS, get_sensor_driver, open_hardware_sensor
from capture.sensors.interface import (
    Sensor,
    SensorDriver,
    SensorError,
    SensorFrame,
    SensorOpener,
    TriggeredSensor,
)

__all__ = [
    "SENSOR_DRIVERS",
    "Sensor",
    "SensorDriver",
    "SensorError",
    "SensorFrame",
    "SensorOpener",
    "TriggeredSensor",
    "get_sensor_driver",
    "open_hardware_sensor",
]
