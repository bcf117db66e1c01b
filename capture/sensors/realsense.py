"""The driver of the RealSense D400 series, through pyrealsense2.

The sensors feed one queue directly. A pipeline would pair their frames, and so delay the faster
stream and drop frames that lack a partner.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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
from polarrig.settings.capture import FREE_RUNNING_FPS, RealsenseNodeSettings

_READ_TIMEOUT_MS = 200
_QUEUE_FRAME_COUNT = 45
_CLOCK_WRAP_US = 2**32
"""The camera's clock wraps every 72 minutes."""
_SYNC_MODES = {None: 0, "primary": 1, "secondary": 2}
"""The values of `inter_cam_sync_mode`, which synchronizes depth but not color."""
_LEFT_IMAGER_INDEX = 1
"""The depth image has this imager's viewpoint."""


class RealsenseSensor:
    """Configures and starts a `pyrealsense2.device`. Closing `stack` stops it.

    Raises:
        SensorError: If the camera does not support `settings`.
    """

    def __init__(
        self, api: ModuleType, device: Any, settings: RealsenseNodeSettings, stack: ExitStack
    ) -> None:
        self._api, self._device = api, device
        self._model = device.get_info(api.camera_info.name)
        self._queue = api.frame_queue(_QUEUE_FRAME_COUNT, keep_frames=True)
        self._kinds: dict[Any, StreamKind] = {
            api.stream.color: "color",
            api.stream.depth: "depth",
            api.stream.infrared: "infrared",
        }
        self._last_times_us: dict[StreamKind, int] = {}
        self._last_numbers: dict[StreamKind, int] = {}
        sensors = device.query_sensors()
        selected = {
            "color": self._find_profile(sensors, "color", "bgr8", settings.color_size),
            "depth": self._find_profile(sensors, "depth", "z16", settings.depth_size),
            "infrared": self._find_profile(sensors, "infrared", "y8", settings.depth_size),
        }
        self._profiles = {kind: profile for kind, (_, profile) in selected.items()}
        for index, sensor in enumerate(sensors):
            if profiles := [profile for owner, profile in selected.values() if owner == index]:
                self._configure_sensor(sensor, settings, is_depth=index == selected["depth"][0])
                sensor.open(profiles)
                stack.callback(_stop_sensor, sensor)
                sensor.start(self._queue)

    def _find_profile(
        self, sensors: list[Any], kind: StreamKind, pixel_format: str, size: tuple[int, int]
    ) -> tuple[int, Any]:
        """Return the index of the sensor that has the stream, and its profile."""
        matches = {}
        for index, sensor in enumerate(sensors):
            for profile in sensor.get_stream_profiles():
                if (
                    self._kinds.get(profile.stream_type()) == kind
                    and profile.format() == getattr(self._api.format, pixel_format)
                    and profile.fps() == FREE_RUNNING_FPS
                    and (kind != "infrared" or profile.stream_index() == _LEFT_IMAGER_INDEX)
                ):
                    video = profile.as_video_stream_profile()
                    matches[video.width(), video.height()] = index, video
        if size not in matches:
            sizes = ", ".join(f"{width}x{height}" for width, height in sorted(matches))
            raise SensorError(
                f"The {self._model} has no {kind} stream of {size[0]}x{size[1]} at "
                f"{FREE_RUNNING_FPS} fps, only {sizes or 'none'}. Use a USB 3 port, or change "
                f"`{'color' if kind == 'color' else 'depth'}_size` in study.toml."
            )
        return matches[size]

    def _configure_sensor(
        self, sensor: Any, settings: RealsenseNodeSettings, *, is_depth: bool
    ) -> None:
        options = {
            "global_time_enabled": 0,  # The node fits the camera's clock itself.
            "auto_exposure_priority": 0,  # Otherwise dim light lowers the frame rate.
        }
        if is_depth:
            options["emitter_enabled"] = int(settings.projector)
            options["inter_cam_sync_mode"] = _SYNC_MODES[settings.wired]
        for name, value in options.items():
            option = getattr(self._api.option, name)
            if sensor.supports(option) and not sensor.is_option_read_only(option):
                sensor.set_option(option, value)
            elif name == "inter_cam_sync_mode" and value:
                raise SensorError(
                    f"The {self._model} has no hardware sync. Remove `wired` from study.toml."
                )

    def read_frame(self) -> SensorFrame | None:
        """Return the next frame of any stream, or None after a timeout."""
        has_frame, frame = self._queue.try_wait_for_frame(_READ_TIMEOUT_MS)
        if not has_frame:
            return None
        kind, pixels = self._kinds[frame.profile.stream_type()], np.asanyarray(frame.get_data())
        if kind == "depth":
            millimetres_per_unit = round(1000 * frame.as_depth_frame().get_units(), 6)
            sample = cv2.multiply(pixels, millimetres_per_unit)
        else:
            sample = pixels.copy() if kind == "color" else np.left_shift(pixels, 8, dtype=np.uint16)
        number = frame.get_frame_number()
        lost_count = max(0, number - self._last_numbers.get(kind, number) - 1)
        self._last_numbers[kind] = number
        return SensorFrame(kind, sample, 1000 * self._read_time_us(kind, frame), 0, lost_count)

    def _read_time_us(self, kind: StreamKind, frame: Any) -> int:
        """Return the middle of the exposure if the metadata has it, with the wrapping removed."""
        midpoint = self._api.frame_metadata_value.sensor_timestamp
        if frame.supports_frame_metadata(midpoint):
            time_us = frame.get_frame_metadata(midpoint)
        else:
            time_us = round(1000 * frame.get_timestamp())
        # Depth and infrared share a history, so that they have wrapped equally often.
        clock: StreamKind = "color" if kind == "color" else "depth"
        previous_us = self._last_times_us.get(clock, time_us)
        time_us += round((previous_us - time_us) / _CLOCK_WRAP_US) * _CLOCK_WRAP_US
        self._last_times_us[clock] = time_us
        return time_us

    def get_details(self) -> Mapping[CameraKind, Mapping[str, Any]]:
        """Return the model, the serial number and the factory calibration."""
        color, depth = self._profiles["color"], self._profiles["depth"]
        extrinsics = depth.get_extrinsics_to(color)
        rotation = np.reshape(extrinsics.rotation, (3, 3)).T  # The SDK's is column-major.
        serial = self._device.get_info(self._api.camera_info.serial_number)
        return build_rgbd_details(
            {"model": self._model, "serial": serial},
            _convert_lens(color.get_intrinsics()),
            _convert_lens(depth.get_intrinsics()),
            make_rigid_transform(rotation, extrinsics.translation),
        )


def _convert_lens(lens: Any) -> FactoryLens:
    # The SDK projects with all its Brown-Conrady variants as OpenCV does, to first order.
    return FactoryLens(
        (lens.width, lens.height), (lens.fx, lens.fy), (lens.ppx, lens.ppy), lens.coeffs
    )


def _stop_sensor(sensor: Any) -> None:
    for step in (sensor.stop, sensor.close):
        with suppress(RuntimeError):  # The camera has disconnected, or never started.
            step()


def create_context(api: ModuleType) -> Any:
    """Return a context that does not search the network for cameras."""
    return api.context({"dds": {"enabled": False}})


@contextmanager
def open_realsense(settings: RealsenseNodeSettings) -> Iterator[RealsenseSensor]:
    """Open the camera that `settings` selects.

    Raises:
        SensorError: If the library or the camera is missing, or fails here or in the `with` block.
    """
    api = import_vendor_module("pyrealsense2", "realsense")
    try:
        with ExitStack() as stack:
            context = create_context(api)
            # The default mask would include every webcam.
            mask = int(api.product_line.any_intel)
            devices = list(context.query_devices(mask))
            serials = [device.get_info(api.camera_info.serial_number) for device in devices]
            device = devices[find_camera_index(serials, settings.serial, "RealSense cameras")]
            yield RealsenseSensor(api, device, settings, stack)
    except RuntimeError as error:
        raise SensorError(
            f"The RealSense failed ({error}). Check its cable, and close RealSense Viewer."
        ) from error


REALSENSE_DRIVER = SensorDriver(
    display_name="RealSense",
    default_settings=RealsenseNodeSettings(),
    open_sensor=open_realsense,
    stream_kinds=("depth", "color", "infrared"),
    required_stream_kinds=("color", "depth"),
    triggered=False,
    required_disk_mb_s=40,
    low_fps_remedy="Use a short USB 3 cable.",
)
