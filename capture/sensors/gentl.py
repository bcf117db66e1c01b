"""The driver of any polarization camera with a GenTL producer, such as FLIR's and Lucid's.

It uses harvesters. A producer is a shared library, so only the node's own environment selects
one, and never a setting from the master.
"""

import logging
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from capture.sensors.genicam_features import (
    READ_TIMEOUT_MS,
    STREAM_BUFFER_COUNT,
    GrabbedBuffer,
    create_genicam_driver,
)
from capture.sensors.interface import SensorError, find_camera_index, import_vendor_module
from polarrig.settings.capture import GenicamNodeSettings

logger = logging.getLogger(__name__)

_PRODUCER_VARIABLE = "GENICAM_GENTL64_PATH"
_POLL_INTERVAL_S = 0.003
"""A fetch holds the interpreter lock, so the driver waits between fetches and not inside them."""
_MIN_FRAME_INTERVAL_S = 0.025
"""No camera runs above 30 fps, so polling pauses for this long after each frame."""


class GentlDevice:
    """The `GenicamDevice` of a harvesters `ImageAcquirer`."""

    def __init__(self, genapi: ModuleType, gentl: ModuleType, acquirer: Any, info: Any) -> None:
        self._genapi, self._gentl, self._acquirer = genapi, gentl, acquirer
        self._node_map = acquirer.remote_device.node_map
        self.model: str = info.model
        self.serial: str = info.serial_number
        self._next_poll_s = 0.0

    def _find_readable_node(self, name: str) -> Any:
        node = getattr(self._node_map, name, None)
        return node if node is not None and self._genapi.is_readable(node) else None

    def get_feature(self, name: str) -> Any:
        node = self._find_readable_node(name)
        return None if node is None else node.value

    def get_entries(self, name: str) -> Collection[str]:
        node = self._find_readable_node(name)
        return () if node is None else node.symbolics

    def get_range(self, name: str) -> tuple[Any, Any]:
        if (node := self._find_readable_node(name)) is None:
            raise SensorError(
                f"The {self.model} lacks the standard feature {name}. Update its firmware."
            )
        return node.min, node.max

    def is_writable(self, name: str) -> bool:
        node = getattr(self._node_map, name, None)
        return node is not None and self._genapi.is_writable(node)

    def set_feature(self, name: str, value: object) -> None:
        getattr(self._node_map, name).value = value

    def start_acquisition(self) -> None:
        self._acquirer.num_buffers = STREAM_BUFFER_COUNT
        self._acquirer.timeout_period_on_update_event_data_call = 0
        self._acquirer.start()

    def send_trigger(self) -> None:
        try:
            self._node_map.TriggerSoftware.execute()
        except (self._genapi.GenericException, self._gentl.GenericException):
            logger.debug("The camera rejected a trigger", exc_info=True)

    @contextmanager
    def grab_buffer(self) -> Iterator[GrabbedBuffer | None]:
        deadline_s = time.monotonic() + READ_TIMEOUT_MS / 1000
        # harvesters discards incomplete buffers, and takes a timeout of 0 to mean none.
        while not (buffer := self._acquirer.try_fetch(timeout=2e-5, is_raw=True)):
            if (now_s := time.monotonic()) > deadline_s:
                yield None
                return
            time.sleep(max(_POLL_INTERVAL_S, self._next_poll_s - now_s))
        self._next_poll_s = time.monotonic() + _MIN_FRAME_INTERVAL_S
        try:
            timestamp_ticks = 0
            with suppress(self._gentl.GenericException):  # A producer need not provide it.
                timestamp_ticks = buffer.timestamp
            yield GrabbedBuffer(buffer.raw_buffer, buffer.frame_id, timestamp_ticks)
        finally:
            buffer.parent.queue_buffer(buffer)


def _list_producers() -> list[Path]:
    directories = filter(None, os.environ.get(_PRODUCER_VARIABLE, "").split(os.pathsep))
    producers = sorted({path for name in directories for path in Path(name).glob("*.cti")})
    if not producers:
        raise SensorError(
            f"{_PRODUCER_VARIABLE} lists no directory with a GenTL producer (*.cti). Install the "
            "camera's SDK: Spinnaker for FLIR, or Arena for Lucid."
        )
    return producers


@contextmanager
def open_gentl_device(settings: GenicamNodeSettings) -> Iterator[GentlDevice]:
    """Open the camera that `settings` selects, without configuring it.

    Raises:
        SensorError: If a library or the camera is missing, or fails here or in the `with` block.
    """
    harvesters, genapi, gentl = (
        import_vendor_module(name, "genicam")
        for name in ("harvesters.core", "genicam.genapi", "genicam.gentl")
    )
    try:
        with harvesters.Harvester() as harvester:
            for path in _list_producers():
                harvester.add_file(str(path))
            harvester.update()
            # Several producers may each list the same camera.
            infos = {info.serial_number: info for info in reversed(harvester.device_info_list)}
            serials = sorted(infos)
            info = infos[serials[find_camera_index(serials, settings.serial, "GenTL cameras")]]
            with harvester.create(info) as acquirer:
                yield GentlDevice(genapi, gentl, acquirer, info)
    except (genapi.GenericException, gentl.GenericException) as error:
        raise SensorError(
            f"The polarization camera failed ({error}). Check its cable, and close the vendor's "
            "viewer."
        ) from error


GENTL_DRIVER = create_genicam_driver(
    "GenICam camera", GenicamNodeSettings(), open_gentl_device, always_searches_network=True
)
