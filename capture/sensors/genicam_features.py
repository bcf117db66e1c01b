"""A polarization camera that is configured by GenICam's standard feature names.

The drivers `basler` and `gentl` each supply a `GenicamDevice`. A camera keeps the settings of the
last program that used it, so every feature that could alter the raw mosaic is set.
"""

import logging
import re
import time
from collections.abc import Buffer, Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from capture.sensors.interface import Sensor, SensorDriver, SensorError, SensorFrame
from capture.sensors.pixel_formats import FORMAT_SUFFIXES, POLARIZED_PREFIXES, decode_mosaic
from polarrig.geometry.camera import CameraKind
from polarrig.settings.capture import (
    BaslerNodeSettings,
    GenicamFeatureSettings,
    GenicamNodeSettings,
    NodeSettings,
)

logger = logging.getLogger(__name__)

READ_TIMEOUT_MS = 200
STREAM_BUFFER_COUNT = 30
RAW_MOSAIC_FEATURES = {
    **dict.fromkeys(("BinningHorizontal", "BinningVertical"), 1),
    **dict.fromkeys(("DecimationHorizontal", "DecimationVertical"), 1),
    **dict.fromkeys(("ReverseX", "ReverseY", "IspEnable", "LUTEnable"), False),
    **dict.fromkeys(("SharpeningEnable", "AcquisitionFrameRateEnable"), False),
    "BlackLevel": 0.0,  # The calibrated dark level is valid for only one value.
    "AdcBitDepth": "Bit12",  # The pixel format does not set it.
}
"""Each feature is absent or read-only in some models and states, and then has no effect."""
MONO_POLARIZATION_MODEL = re.compile(r"\bBFS-\w+-\d+S\d+P\b|\b[A-Z]{3}\d{3}S\d?-PC?\b|m\w*POL\b")
"""The model numbers of FLIR, Lucid and Basler. FLIR's color models end in PC, and Lucid's in Q."""

_OPTIONAL_FEATURES = {
    "AcquisitionMode": "Continuous",
    **RAW_MOSAIC_FEATURES,
    "DigitalShift": 0,
    "ImageCompressionMode": "Off",
    "ChunkModeActive": False,
    "Gamma": 1.0,
    "GammaEnable": False,
    "ExposureMode": "Timed",
    **dict.fromkeys(("ExposureAuto", "GainAuto"), "Off"),
    **dict.fromkeys(("OffsetX", "OffsetY"), 0),
}
_MAX_FRAME_ID_GAP = 1000
"""A larger or negative step means that the counter has wrapped."""


@dataclass(frozen=True)
class GrabbedBuffer:
    """A complete image, whose `data` is valid only inside `GenicamDevice.grab_buffer`."""

    data: Buffer
    frame_id: int
    timestamp_ticks: int
    """0 if the camera sends none."""


class GenicamDevice(Protocol):
    """An open camera, as a vendor library presents it. Library errors propagate."""

    model: str
    serial: str

    def get_feature(self, name: str) -> Any:
        """Return a feature's value, or None if it is absent or unreadable."""

    def get_entries(self, name: str) -> Collection[str]:
        """Return the values that an enumeration can take. It is empty for an absent feature."""

    def get_range(self, name: str) -> tuple[Any, Any]:
        """Return the minimum and maximum of a numeric feature."""

    def is_writable(self, name: str) -> bool:
        """Return whether a feature exists and can be set now."""

    def set_feature(self, name: str, value: object) -> None:
        """Set a feature. A string names an entry of an enumeration."""

    def start_acquisition(self) -> None:
        """Start streaming into `STREAM_BUFFER_COUNT` buffers, which are read oldest first."""

    def send_trigger(self) -> None:
        """Execute `TriggerSoftware`. A rejection is not an error, but a dropped frame."""

    def grab_buffer(self) -> AbstractContextManager[GrabbedBuffer | None]:
        """Lend the next image, or None if it is incomplete or after `READ_TIMEOUT_MS`."""


class GenicamPolarizationSensor:
    """Configures `device` from `settings`, starts it, and delivers its raw mosaics.

    Raises:
        SensorError: If the camera is not polarized, or does not support `settings`.
    """

    def __init__(self, device: GenicamDevice, settings: GenicamFeatureSettings) -> None:
        self._device, self._settings = device, settings
        self._last_frame_id: int | None = None
        # The format is chosen first, so that a camera that is refused keeps its settings.
        prefix, self._format_suffix = self._select_pixel_format()
        self._configure_image(prefix + self._format_suffix)
        self._configure_trigger()
        self._size = device.get_feature("Width"), device.get_feature("Height")
        self._exposure_ns = round(1000 * (device.get_feature("ExposureTime") or 0))
        self._ticks_per_s = device.get_feature("GevTimestampTickFrequency") or 10**9
        self._details = {"model": device.model, "serial": device.serial} | {
            name: device.get_feature(name)
            for name in ("PixelFormat", "Width", "Height", "ExposureTime", "Gain", "TriggerSource")
        }
        device.start_acquisition()

    def _select_pixel_format(self) -> tuple[str, str]:
        """Return the prefix and the suffix of the format's name."""
        device, bit_depth = self._device, self._settings.bits
        formats = device.get_entries("PixelFormat")
        is_polarized = (
            self._settings.polarized
            or MONO_POLARIZATION_MODEL.search(device.model)
            or any(f"{prefix}8" in formats for prefix in POLARIZED_PREFIXES)
        )
        if not is_polarized:
            raise SensorError(
                f"The camera {device.serial} is a {device.model}, which has no polarized pixel "
                "format; expected a monochrome polarization camera. Connect one, or set its "
                "`serial` in study.toml. If this one has Sony's polarized sensor, set "
                "`polarized = true`."
            )
        for prefix in (*POLARIZED_PREFIXES, "Mono"):
            for suffix in FORMAT_SUFFIXES[bit_depth]:
                if prefix + suffix in formats:
                    return prefix, suffix
        raise SensorError(
            f"The {device.model} has no raw format of {bit_depth} bits, only "
            f"{', '.join(formats)}. Change `bits` in study.toml."
        )

    def _set_if_supported(self, name: str, value: object) -> None:
        device = self._device
        if device.is_writable(name) and (
            not isinstance(value, str) or value in device.get_entries(name)
        ):
            device.set_feature(name, value)
        else:
            logger.debug("The camera cannot set %s to %r", name, value)

    def _set_from_setting(self, name: str, value: float, setting: str) -> None:
        minimum, maximum = self._device.get_range(name)
        if not minimum <= value <= maximum:
            raise SensorError(
                f"The {self._device.model} cannot set {name} to {value:g}; expected {minimum:g} "
                f"to {maximum:g}. Change `{setting}` in study.toml."
            )
        self._device.set_feature(name, value)

    def _configure_image(self, pixel_format: str) -> None:
        device = self._device
        for selector in device.get_entries("TriggerSelector"):
            device.set_feature("TriggerSelector", selector)
            self._set_if_supported("TriggerMode", "Off")
        for name, value in _OPTIONAL_FEATURES.items():
            self._set_if_supported(name, value)
        device.set_feature("PixelFormat", pixel_format)
        for name in ("Width", "Height"):
            device.set_feature(name, device.get_range(name)[1])
        gamma = device.get_feature("Gamma")
        if device.get_feature("GammaEnable") is not False and gamma not in (None, 1):
            raise SensorError(
                f"The camera's Gamma is {gamma:g} and read-only; expected 1. Turn gamma correction "
                "off in the vendor's viewer."
            )
        self._set_from_setting("ExposureTime", 1000 * self._settings.exposure_ms, "exposure_ms")
        self._set_from_setting("Gain", self._settings.gain_db, "gain_db")

    def _configure_trigger(self) -> None:
        device, source = self._device, self._settings.trigger
        self._set_if_supported("TriggerSelector", "FrameStart")
        if source not in (sources := device.get_entries("TriggerSource")):
            raise SensorError(
                f"The {device.model} has no trigger source {source}, only "
                f"{', '.join(sources) or 'none'}. Change `trigger` in study.toml."
            )
        device.set_feature("TriggerSource", source)
        self._set_if_supported("TriggerActivation", "RisingEdge")
        # Without overlap a camera ignores triggers during readout, which halves the frame rate.
        for overlap in ("PreviousFrame", "ReadOut"):
            self._set_if_supported("TriggerOverlap", overlap)
        device.set_feature("TriggerMode", "On")

    def trigger_exposure(self) -> None:
        """Start one exposure, unless a cable triggers the camera."""
        if self._settings.trigger == "Software":
            self._device.send_trigger()

    def read_frame(self) -> SensorFrame | None:
        """Return the next mosaic, or None on a timeout or an incomplete image."""
        with self._device.grab_buffer() as buffer:
            if buffer is None:
                return None
            # A camera without timestamps gets the arrival time, with its jitter.
            device_ns = buffer.timestamp_ticks * 10**9 // self._ticks_per_s
            device_ns = device_ns or time.perf_counter_ns()
            mosaic = decode_mosaic(buffer.data, self._format_suffix, self._size)
        gap = 0 if self._last_frame_id is None else buffer.frame_id - self._last_frame_id - 1
        self._last_frame_id = buffer.frame_id
        lost_count = gap if 0 < gap < _MAX_FRAME_ID_GAP else 0
        return SensorFrame("polarization", mosaic, device_ns, self._exposure_ns, lost_count)

    def get_details(self) -> dict[CameraKind, dict[str, Any]]:
        """Return the model, the serial number, and the format, size, exposure and gain in use."""
        return {"polarization": self._details}


def create_genicam_driver[SettingsT: (BaslerNodeSettings, GenicamNodeSettings)](
    display_name: str,
    default_settings: SettingsT,
    open_device: Callable[[SettingsT], AbstractContextManager[GenicamDevice]],
    *,
    always_searches_network: bool = False,
) -> SensorDriver[SettingsT]:
    """Create the driver of the cameras that `open_device` opens. See `SensorDriver`."""

    @contextmanager
    def open_sensor(settings: SettingsT) -> Iterator[GenicamPolarizationSensor]:
        with open_device(settings) as device:
            yield GenicamPolarizationSensor(device, settings)

    return create_polarization_driver(
        display_name, default_settings, open_sensor, always_searches_network=always_searches_network
    )


def create_polarization_driver[SettingsT: NodeSettings](
    display_name: str,
    default_settings: SettingsT,
    open_sensor: Callable[[SettingsT], AbstractContextManager[Sensor]],
    *,
    always_searches_network: bool = False,
) -> SensorDriver[SettingsT]:
    """Create the driver of a triggered polarization camera. See `SensorDriver`."""
    return SensorDriver(
        display_name=display_name,
        default_settings=default_settings,
        always_searches_network=always_searches_network,
        open_sensor=open_sensor,
        stream_kinds=("polarization",),
        required_stream_kinds=("polarization",),
        triggered=True,
        required_disk_mb_s=150,
        low_fps_remedy="A GigE model needs `fps = 15` in [capture].",
    )
