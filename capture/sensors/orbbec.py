"""The driver of the Orbbec Femto Bolt and Femto Mega, through pyorbbecsdk2."""

import ctypes
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import cv2
import numpy as np

from capture.sensors.factory_calibration import FactoryLens, build_rgbd_details
from capture.sensors.interface import (
    SensorDriver,
    SensorError,
    SensorFrame,
    find_camera_index,
    import_vendor_module,
)
from polarrig.geometry.camera import CameraKind
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io.codecs import StreamKind
from polarrig.settings.capture import FREE_RUNNING_FPS, OrbbecNodeSettings
from polarrig.utils.arrays import ImageArray

_READ_TIMEOUT_MS = 200
_STREAMS: Mapping[StreamKind, tuple[str, tuple[int, int], str]] = {
    "depth": ("DEPTH", (640, 576), "Y16"),
    "infrared": ("IR", (640, 576), "Y16"),
    "color": ("COLOR", (1920, 1080), "RGB"),
}
"""The SDK's name, the size and the pixel format of each stream."""
_SDK_CONFIGURATION = """<?xml version="1.0" encoding="UTF-8"?>
<Config>
    <Log><FileLogLevel>5</FileLogLevel><ConsoleLogLevel>3</ConsoleLogLevel></Log>
    <Device><EnumerateNetDevice>{network}</EnumerateNetDevice></Device>
</Config>
"""
"""It overrides the SDK's defaults, which search the network and write a log directory."""
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class OrbbecSensor:
    """Configures and starts a `pyorbbecsdk.Device`. Closing `stack` stops it.

    Raises:
        SensorError: If the camera is not a Femto.
    """

    def __init__(
        self, api: ModuleType, device: Any, settings: OrbbecNodeSettings, stack: ExitStack
    ) -> None:
        self._api, info = api, device.get_device_info()
        self._identity = {"model": info.get_name(), "serial": info.get_serial_number()}
        if "femto" not in info.get_name().lower():
            raise SensorError(
                f"The camera {info.get_serial_number()} is an {info.get_name()}; expected a Femto "
                "Bolt or Femto Mega. Connect one, or set its `serial` in study.toml."
            )
        self._pending_frames: deque[SensorFrame] = deque()
        self._pipeline, config, self._profiles = api.Pipeline(device), api.Config(), {}
        for kind, (name, size, pixel_format) in _STREAMS.items():
            self._disable_mirroring(device, name)
            sensor_type = getattr(api.OBSensorType, f"{name}_SENSOR")
            profiles = self._pipeline.get_stream_profile_list(sensor_type)
            self._profiles[kind] = profiles.get_video_stream_profile(
                *size, getattr(api.OBFormat, pixel_format), FREE_RUNNING_FPS
            )
            config.enable_stream(self._profiles[kind])
        self._configure_sync(device, settings)
        # A frame is delivered even if the other streams have lost theirs.
        config.set_frame_aggregate_output_mode(api.OBFrameAggregateOutputMode.ANY_SITUATION)
        self._pipeline.start(config)
        stack.callback(self._stop_pipeline)

    def _disable_mirroring(self, device: Any, stream_name: str) -> None:
        for operation in ("MIRROR", "FLIP"):
            property_id = getattr(self._api.OBPropertyID, f"OB_PROP_{stream_name}_{operation}_BOOL")
            if device.is_property_supported(
                property_id, self._api.OBPermissionType.PERMISSION_WRITE
            ):
                device.set_bool_property(property_id, False)

    def _configure_sync(self, device: Any, settings: OrbbecNodeSettings) -> None:
        modes, config = self._api.OBMultiDeviceSyncMode, self._api.OBMultiDeviceSyncConfig()
        config.mode = getattr(modes, (settings.wired or "standalone").upper())
        # Depending on the model, the SDK takes the depth delay from one or the other.
        config.depth_delay_us = config.trigger_to_image_delay_us = settings.depth_delay_us or 0
        config.color_delay_us = config.trigger_out_delay_us = 0
        config.trigger_out_enable = settings.wired is not None  # For a daisy chain.
        config.frames_per_trigger = 1
        device.set_multi_device_sync_config(config)

    def _stop_pipeline(self) -> None:
        with suppress(self._api.OBError):  # The camera has disconnected.
            self._pipeline.stop()

    def read_frame(self) -> SensorFrame | None:
        """Return the next frame of any stream, or None after a timeout."""
        if not self._pending_frames:
            frames = self._pipeline.wait_for_frames(_READ_TIMEOUT_MS)
            for kind, (name, _, _) in _STREAMS.items() if frames is not None else ():
                if (frame := getattr(frames, f"get_{name.lower()}_frame")()) is not None:
                    self._pending_frames.append(_convert_frame(kind, frame))
        return self._pending_frames.popleft() if self._pending_frames else None

    def get_details(self) -> Mapping[CameraKind, Mapping[str, Any]]:
        """Return the model, the serial number and the factory calibration."""
        color, depth = self._profiles["color"], self._profiles["depth"]
        extrinsic = depth.get_extrinsic_to(color)
        color_from_depth = make_rigid_transform(
            np.reshape(extrinsic.rot, (3, 3)), np.asarray(extrinsic.transform) / 1000
        )
        return build_rgbd_details(
            self._identity, _convert_lens(color), _convert_lens(depth), color_from_depth
        )


def _view_pixels(frame: Any) -> ImageArray:
    """Return the frame's bytes, shape (height, -1), without the copy that `get_data` makes.

    The array is valid only while `frame` is referenced.
    """
    address = _get_capsule_pointer(frame.get_data_pointer(), b"frame_data_pointer")
    buffer = (ctypes.c_uint8 * frame.get_data_size()).from_address(address)
    return np.frombuffer(buffer, np.uint8).reshape(frame.get_height(), -1)


def _convert_frame(kind: StreamKind, frame: Any) -> SensorFrame:
    pixels = _view_pixels(frame)
    if kind == "color":
        sample = cv2.cvtColor(pixels.reshape(len(pixels), -1, 3), cv2.COLOR_RGB2BGR)
    elif kind == "depth":
        sample = cv2.multiply(pixels.view("<u2"), frame.get_depth_scale())
    else:
        sample = pixels.view("<u2").copy()
    return SensorFrame(kind, sample, 1000 * frame.get_timestamp_us())


def _convert_lens(profile: Any) -> FactoryLens:
    lens, distortion = profile.get_intrinsic(), profile.get_distortion()
    names = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
    coefficients = [getattr(distortion, name) for name in names]
    return FactoryLens(
        (lens.width, lens.height), (lens.fx, lens.fy), (lens.cx, lens.cy), coefficients
    )


def create_context(api: ModuleType, *, network: bool) -> Any:
    """Return a context. It starts its search at once, so only a file can disable the network.

    Without a live context, any other object of the SDK logs to `Log` in the working directory.
    """
    with TemporaryDirectory() as directory:
        path = Path(directory, "OrbbecSDKConfig.xml")
        path.write_text(_SDK_CONFIGURATION.format(network=str(network).lower()))
        return api.Context(str(path))


@contextmanager
def open_orbbec(settings: OrbbecNodeSettings) -> Iterator[OrbbecSensor]:
    """Open the camera that `settings` selects.

    Raises:
        SensorError: If the library or the camera is missing, or fails here or in the `with` block.
    """
    api = import_vendor_module("pyorbbecsdk", "orbbec")
    try:
        with ExitStack() as stack:
            context = create_context(api, network=settings.network)
            devices = context.query_devices()
            serials = [*map(devices.get_device_serial_number_by_index, range(devices.get_count()))]
            index = find_camera_index(serials, settings.serial, "Orbbec cameras")
            yield OrbbecSensor(api, devices.get_device_by_index(index), settings, stack)
    except api.OBError as error:
        raise SensorError(
            f"The Orbbec camera failed ({error}). Check its power and its USB 3 cable, and close "
            "Orbbec Viewer."
        ) from error


ORBBEC_DRIVER = SensorDriver(
    display_name="Orbbec Femto",
    default_settings=OrbbecNodeSettings(),
    open_sensor=open_orbbec,
    stream_kinds=tuple(_STREAMS),
    required_stream_kinds=("color", "depth"),
    triggered=False,
    required_disk_mb_s=50,
    low_fps_remedy="A Femto Bolt also needs its power supply, and a graphics card for depth.",
)
