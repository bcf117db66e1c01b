"""The driver of a FLIR Blackfly S polarization camera, software-triggered through PySpin.

The camera keeps the settings of the last program that used it, so the driver sets every feature
that could alter the raw mosaic.
"""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

from capture.sensors.genicam_features import (
    MONO_POLARIZATION_MODEL,
    RAW_MOSAIC_FEATURES,
    READ_TIMEOUT_MS,
    STREAM_BUFFER_COUNT,
    create_polarization_driver,
)
from capture.sensors.interface import SensorError, SensorFrame, find_camera_index
from polarrig.geometry.camera import CameraKind
from polarrig.settings.capture import PolarizationNodeSettings

logger = logging.getLogger(__name__)

_SPINNAKER_TIMEOUT_CODE = -1011
_MAX_WARMUP_TRIGGERS = 10


class FlirPolarizationSensor:
    """A FLIR camera that delivers raw polarization mosaics. Use `open_polarization_camera`."""

    def __init__(self, api: ModuleType) -> None:
        self._api = api
        self._system = api.System.GetInstance()
        self._camera_list: Any = None
        self._camera: Any = None
        self._details: dict[str, Any] = {}

    def open(self, settings: PolarizationNodeSettings) -> None:
        """Find the camera, configure it from `settings` and start the acquisition."""
        self._camera_list = self._list_cameras(network=settings.network)
        self._camera = self._camera_list.GetByIndex(self._find_camera_index(settings.serial))
        self._details["model"] = self._camera.TLDevice.DeviceModelName.GetValue()
        self._camera.Init()
        if not self._api.IsWritable(self._camera.Width):
            # A crashed program left it streaming. A process can end only a stream that it began.
            self._camera.BeginAcquisition()
            self._camera.EndAcquisition()
        self._configure_image_format(settings.bits)
        self._configure_exposure(settings)
        self._configure_stream_and_trigger()
        self._camera.BeginAcquisition()
        self._wait_for_first_image()

    def _list_cameras(self, *, network: bool) -> Any:
        if network:
            return self._system.GetCameras()
        node = self._system.GetTLNodeMap().GetNode("EnumerateGEVInterfaces")
        network_switch = self._api.CBooleanPtr(node)
        was_enabled = network_switch.GetValue()
        network_switch.SetValue(False)
        try:
            return self._system.GetCameras()
        finally:
            network_switch.SetValue(was_enabled)  # Spinnaker saves it for other programs.

    def _find_camera_index(self, serial: str | None) -> int:
        serials = [
            self._camera_list.GetByIndex(index).TLDevice.DeviceSerialNumber.GetValue()
            for index in range(self._camera_list.GetSize())
        ]
        index = find_camera_index(serials, serial, "FLIR cameras")
        self._details["serial"] = serials[index]
        return index

    def _set_feature(self, name: str, value: object, node_map: Any = None) -> None:
        """Set a GenICam feature. A string `value` names an entry of the feature's enumeration."""
        if isinstance(value, str):
            value = getattr(self._api, f"{name}_{value}")
        getattr(node_map or self._camera, name).SetValue(value)

    def _set_feature_if_writable(self, name: str, value: object) -> None:
        if self._api.IsWritable(getattr(self._camera, name)):
            self._set_feature(name, value)

    def _configure_image_format(self, bit_depth: int) -> None:
        self._set_feature("TriggerMode", "Off")
        self._set_feature("AcquisitionMode", "Continuous")
        for name, value in RAW_MOSAIC_FEATURES.items():
            self._set_feature_if_writable(name, value)
        self._configure_pixel_format(bit_depth)
        self._set_feature("OffsetX", 0)
        self._set_feature("OffsetY", 0)
        self._set_feature("Width", self._camera.Width.GetMax())
        self._set_feature("Height", self._camera.Height.GetMax())
        self._dtype = np.dtype(f"<u{bit_depth // 8}")

    def _configure_pixel_format(self, bit_depth: int) -> None:
        """Select a format that holds the raw mosaic. Only a polarization sensor has one."""
        model, pixel_format = self._details["model"], f"Polarized{bit_depth}"
        try:
            self._set_feature("PixelFormat", pixel_format)
            self._details["PixelFormat"] = pixel_format
            return
        except self._api.SpinnakerException as error:
            _log_spinnaker_error(f"Cannot select the pixel format {pixel_format}", error)
        # This is outside the handler, whose exception would keep the camera referenced.
        if not MONO_POLARIZATION_MODEL.search(model):
            raise SensorError(
                f"The FLIR camera {self._details['serial']} is a {model}, which has no pixel "
                f"format {pixel_format}; expected a monochrome polarization camera such as the "
                "BFS-U3-51S5P. Connect one, or set its `serial` in study.toml."
            )
        self._set_feature("PixelFormat", f"Mono{bit_depth}")
        self._details["PixelFormat"] = f"Mono{bit_depth}"

    def _configure_exposure(self, settings: PolarizationNodeSettings) -> None:
        self._set_feature("ExposureMode", "Timed")
        self._set_feature("ExposureAuto", "Off")
        self._set_feature("ExposureTime", settings.exposure_ms * 1000)
        self._set_feature("GainAuto", "Off")
        self._set_feature("Gain", settings.gain_db)
        self._set_feature_if_writable("GammaEnable", False)
        if self._api.IsReadable(self._camera.GammaEnable) and self._camera.GammaEnable.GetValue():
            raise SensorError(
                "The camera's gamma correction is on, and GammaEnable is read-only. "
                "Turn it off in SpinView."
            )
        for name in ("Width", "Height", "ExposureTime", "Gain"):
            self._details[name] = getattr(self._camera, name).GetValue()

    def _configure_stream_and_trigger(self) -> None:
        self._set_feature("ChunkModeActive", True)
        for chunk in ("Timestamp", "ExposureTime"):
            self._set_feature("ChunkSelector", chunk)
            self._set_feature_if_writable("ChunkEnable", True)
        self._set_feature("StreamBufferCountMode", "Manual", self._camera.TLStream)
        self._set_feature("StreamBufferCountManual", STREAM_BUFFER_COUNT, self._camera.TLStream)
        self._set_feature("StreamBufferHandlingMode", "OldestFirst", self._camera.TLStream)
        self._set_feature("TriggerSelector", "FrameStart")
        self._set_feature("TriggerSource", "Software")
        # Without overlap the camera ignores triggers during readout, which halves the frame rate.
        self._set_feature_if_writable("TriggerOverlap", "ReadOut")
        self._set_feature("TriggerMode", "On")

    def _wait_for_first_image(self) -> None:
        """Trigger until an image arrives, because the camera often misses the first trigger."""
        for _ in range(_MAX_WARMUP_TRIGGERS):
            self.trigger_exposure()
            if self.read_frame():
                return
        raise SensorError(
            f"The polarization camera delivered no complete image after {_MAX_WARMUP_TRIGGERS} "
            "triggers. Close SpinView, and use a USB 3 port."
        )

    def trigger_exposure(self) -> None:
        """Start one exposure.

        This never raises: a rejected trigger is a dropped frame, and `read_frame` reports a
        disconnected camera.
        """
        try:
            self._camera.TriggerSoftware.Execute()
        except self._api.SpinnakerException as error:
            _log_spinnaker_error("The camera rejected a trigger", error)

    def read_frame(self) -> SensorFrame | None:
        """Return the next mosaic, or None on a timeout or an incomplete image."""
        try:
            image = self._camera.GetNextImage(READ_TIMEOUT_MS)
        except self._api.SpinnakerException as error:
            if error.errorcode == _SPINNAKER_TIMEOUT_CODE:
                return None
            raise
        try:
            if image.IsIncomplete():
                return None
            height, width = image.GetHeight(), image.GetWidth()
            # Copy, because the buffer is reused after release. Chunk data may follow the pixels.
            pixels = np.frombuffer(image.GetData(), self._dtype, height * width).copy()
            chunk_data = image.GetChunkData()
            exposure_ns = round(chunk_data.GetExposureTime() * 1000)
            mosaic = pixels.reshape(height, width)
            return SensorFrame("polarization", mosaic, chunk_data.GetTimestamp(), exposure_ns)
        finally:
            image.Release()

    def get_details(self) -> dict[CameraKind, dict[str, Any]]:
        """Return the model, the serial number, and the format, size, exposure and gain in use."""
        return {"polarization": self._details}

    def close(self) -> None:
        """Release the camera and Spinnaker, even if it is disconnected or only partly open."""
        if self._camera is not None:
            for step in (
                lambda: self._camera.EndAcquisition(),
                lambda: self._set_feature("TriggerMode", "Off"),
                lambda: self._camera.DeInit(),
            ):
                try:
                    step()
                except self._api.SpinnakerException as error:
                    _log_spinnaker_error("A step of closing the camera failed", error)
        self._camera = None
        if self._camera_list is not None:
            self._camera_list.Clear()
        self._system.ReleaseInstance()


def _log_spinnaker_error(message: str, error: BaseException) -> None:
    # Log only the text: a log handler could keep a traceback, and with it the camera, alive.
    logger.debug("%s: %s", message, str(error))


def load_spinnaker_api() -> ModuleType:
    """Import FLIR's `PySpin`.

    Raises:
        SensorError: If it is not installed, or another package has its name.
    """
    try:
        import PySpin

        _ = PySpin.System  # The package `pyspin` on PyPI is an unrelated terminal spinner.
    except (ImportError, AttributeError) as error:
        raise SensorError(
            f"Cannot import PySpin ({error}). Install FLIR's Spinnaker SDK and the "
            "spinnaker_python wheel of the same version; `pyspin` on PyPI is unrelated."
        ) from error
    return PySpin


@contextmanager
def open_polarization_camera(
    settings: PolarizationNodeSettings,
) -> Iterator[FlirPolarizationSensor]:
    """Open and configure the FLIR camera that `settings` selects.

    Raises:
        SensorError: If PySpin or the camera is missing, or fails here or inside the `with` block.
    """
    api = load_spinnaker_api()
    sensor = FlirPolarizationSensor(api)
    try:
        sensor.open(settings)
        yield sensor
    except BaseException as error:
        # The traceback references the camera, and Spinnaker aborts the process if the system is
        # released while a camera is still referenced.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, api.SpinnakerException):
            raise SensorError(
                f"The polarization camera failed ({error}). Check its cable, and close SpinView."
            ) from error
        raise
    finally:
        sensor.close()


FLIR_POLARIZATION_DRIVER = create_polarization_driver(
    "Polarization camera", PolarizationNodeSettings(network=False), open_polarization_camera
)
