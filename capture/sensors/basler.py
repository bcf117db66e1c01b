"""The driver of Basler's polarization cameras, through pypylon, which opens no other vendor's."""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from capture.sensors.genicam_features import (
    READ_TIMEOUT_MS,
    STREAM_BUFFER_COUNT,
    GrabbedBuffer,
    create_genicam_driver,
)
from capture.sensors.interface import SensorError, find_camera_index, import_vendor_module
from polarrig.settings.capture import BaslerNodeSettings

logger = logging.getLogger(__name__)


class PylonDevice:
    """The `GenicamDevice` of an open `pylon.InstantCamera`."""

    def __init__(self, api: ModuleType, camera: Any) -> None:
        self._api, self._camera = api, camera
        self._get_node = camera.GetNodeMap().GetNode
        self.model: str = camera.GetDeviceInfo().GetModelName()
        self.serial: str = camera.GetDeviceInfo().GetSerialNumber()

    def get_feature(self, name: str) -> Any:
        node = self._get_node(name)
        return node.GetValue() if node.IsReadable() else None

    def get_entries(self, name: str) -> Collection[str]:
        node = self._get_node(name)
        return node.GetSymbolics() if node.IsReadable() else ()

    def get_range(self, name: str) -> tuple[Any, Any]:
        return self._get_node(name).GetMin(), self._get_node(name).GetMax()

    def is_writable(self, name: str) -> bool:
        return self._get_node(name).IsWritable()

    def set_feature(self, name: str, value: object) -> None:
        self._get_node(name).SetValue(value)

    def start_acquisition(self) -> None:
        self._camera.MaxNumBuffer.SetValue(STREAM_BUFFER_COUNT)
        self._camera.StartGrabbing(self._api.GrabStrategy_OneByOne)

    def send_trigger(self) -> None:
        try:
            self._camera.ExecuteSoftwareTrigger()
        except self._api.GenericException:
            logger.debug("The camera rejected a trigger", exc_info=True)

    @contextmanager
    def grab_buffer(self) -> Iterator[GrabbedBuffer | None]:
        if self._camera.IsCameraDeviceRemoved():
            raise SensorError("The Basler camera has disconnected. Check its cable.")
        result = self._camera.RetrieveResult(READ_TIMEOUT_MS, self._api.TimeoutHandling_Return)
        try:
            if result.IsValid() and result.GrabSucceeded():
                with result.GetImageMemoryView() as data:
                    yield GrabbedBuffer(data, result.GetBlockID(), result.GetTimeStamp())
            else:
                yield None
        finally:
            result.Release()


@contextmanager
def open_pylon_device(settings: BaslerNodeSettings) -> Iterator[PylonDevice]:
    """Open the camera that `settings` selects, without configuring it.

    While the variable PYLON_CAMEMU is set, only pylon's emulated cameras are enumerated.

    Raises:
        SensorError: If pypylon or the camera is missing, or fails here or inside the `with` block.
    """
    api = import_vendor_module("pypylon.pylon", "basler")
    if os.environ.get("PYLON_CAMEMU", "0") != "0":
        device_classes = [api.BaslerCamEmuDeviceClass]
    else:
        device_classes = [api.BaslerUsbDeviceClass] + [api.BaslerGigEDeviceClass] * settings.network
    try:
        with ExitStack() as stack:
            # The factory's own enumeration would broadcast on every network interface.
            factory, candidates = api.TlFactory.GetInstance(), []
            for layer in filter(None, map(factory.CreateTl, device_classes)):
                stack.callback(factory.ReleaseTl, layer)
                candidates += [(layer, info) for info in layer.EnumerateDevices()]
            serials = [info.GetSerialNumber() for _, info in candidates]
            description = f"Basler cameras ({', '.join(device_classes)})"
            layer, info = candidates[find_camera_index(serials, settings.serial, description)]
            camera = api.InstantCamera(layer.CreateDevice(info))
            stack.callback(camera.DestroyDevice)
            camera.Open()
            yield PylonDevice(api, camera)
    except api.GenericException as error:
        raise SensorError(
            f"The Basler camera failed ({error}). Check its cable, and close pylon Viewer."
        ) from error


BASLER_DRIVER = create_genicam_driver("Basler camera", BaslerNodeSettings(), open_pylon_device)
