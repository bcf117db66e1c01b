"""The driver of the Azure Kinect, through pyk4a and Microsoft's Sensor SDK."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any

import cv2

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
from polarrig.settings.capture import AzureKinectNodeSettings

_COLOR_SIZE = (1920, 1080)
_DEPTH_SIZE = (640, 576)
_READ_TIMEOUT_MS = 200
_SYNC_MODES = {None: "STANDALONE", "primary": "MASTER", "secondary": "SUBORDINATE"}


class AzureKinectSensor:
    """A started `pyk4a.PyK4A`. Its timestamps mark the middle of each exposure."""

    def __init__(self, api: ModuleType, device: Any) -> None:
        self._api, self._device = api, device
        self._pending_frames: deque[SensorFrame] = deque()

    def read_frame(self) -> SensorFrame | None:
        """Return the next frame of any stream, or None after a timeout."""
        if not self._pending_frames:
            with suppress(self._api.K4ATimeoutException):
                self._pending_frames += _convert_capture(self._device.get_capture(_READ_TIMEOUT_MS))
        return self._pending_frames.popleft() if self._pending_frames else None

    def get_details(self) -> Mapping[CameraKind, Mapping[str, Any]]:
        """Return the serial number and the factory calibration."""
        calibration, cameras = self._device.calibration, self._api.CalibrationType

        def read_lens(camera: Any, size: tuple[int, int]) -> FactoryLens:
            (fx, _, cx), (_, fy, cy), _ = calibration.get_camera_matrix(camera)
            distortion = calibration.get_distortion_coefficients(camera)
            return FactoryLens(size, (fx, fy), (cx, cy), distortion)

        extrinsics = calibration.get_extrinsic_parameters(cameras.DEPTH, cameras.COLOR)
        return build_rgbd_details(
            {"model": "Azure Kinect", "serial": self._device.serial},
            read_lens(cameras.COLOR, _COLOR_SIZE),
            read_lens(cameras.DEPTH, _DEPTH_SIZE),
            make_rigid_transform(*extrinsics),
        )


def _convert_capture(capture: Any) -> Iterator[SensorFrame]:
    """Yield copies of the images that `capture` has, so that the SDK gets its buffers back."""
    if capture.depth is not None:
        yield SensorFrame("depth", capture.depth.copy(), 1000 * capture.depth_timestamp_usec)
    if capture.ir is not None:
        yield SensorFrame("infrared", capture.ir.copy(), 1000 * capture.ir_timestamp_usec)
    if capture.color is not None:
        image = cv2.cvtColor(capture.color, cv2.COLOR_BGRA2BGR)
        yield SensorFrame("color", image, 1000 * capture.color_timestamp_usec)


def _build_config(api: ModuleType, settings: AzureKinectNodeSettings) -> Any:
    return api.Config(
        color_resolution=api.ColorResolution.RES_1080P,
        color_format=api.ImageFormat.COLOR_BGRA32,
        depth_mode=api.DepthMode.NFOV_UNBINNED,
        camera_fps=api.FPS.FPS_30,
        synchronized_images_only=False,
        depth_delay_off_color_usec=settings.depth_delay_us or 0,
        wired_sync_mode=api.WiredSyncMode[_SYNC_MODES[settings.wired]],
    )


def _read_serial(api: ModuleType, index: int) -> str:
    device = api.PyK4A(device_id=index)
    try:
        device.open()
    except api.K4AException:
        return "one in use"
    try:
        return device.serial
    finally:
        device.close()


def _require_sync_cable(device: Any, wired: str | None) -> None:
    has_input, has_output = device.sync_jack_status
    if wired and not (has_output if wired == "primary" else has_input):
        raise SensorError(
            f'The Azure Kinect has wired = "{wired}", but no cable in its Sync '
            f"{'Out' if wired == 'primary' else 'In'} jack. Connect it, or remove `wired`."
        )


def _close_device(api: ModuleType, device: Any) -> None:
    with suppress(api.K4AException):  # The camera has disconnected, or never opened.
        (device.stop if device.is_running else device.close)()


@contextmanager
def open_azure_kinect(settings: AzureKinectNodeSettings) -> Iterator[AzureKinectSensor]:
    """Open the camera that `settings` selects.

    Raises:
        SensorError: If the library, the camera or its sync cable is missing, or if the camera
            fails here or inside the `with` block.
    """
    api = import_vendor_module("pyk4a", "azure-kinect")
    serials = [_read_serial(api, index) for index in range(api.connected_device_count())]
    index = find_camera_index(serials, settings.serial, "Azure Kinects")
    try:
        with ExitStack() as stack:
            device = api.PyK4A(_build_config(api, settings), index)
            stack.callback(_close_device, api, device)
            device.open()
            _require_sync_cable(device, settings.wired)
            device.start()
            yield AzureKinectSensor(api, device)
    except api.K4AException as error:
        raise SensorError(
            "The Azure Kinect failed. Check its power and USB cable, and close Azure Kinect Viewer."
        ) from error


AZURE_KINECT_DRIVER = SensorDriver(
    display_name="Azure Kinect",
    default_settings=AzureKinectNodeSettings(),
    open_sensor=open_azure_kinect,
    stream_kinds=("depth", "infrared", "color"),
    required_stream_kinds=("color", "depth"),
    triggered=False,
    required_disk_mb_s=50,
    low_fps_remedy="Depth also needs a graphics card with OpenGL 4.4 or DirectX 11.",
)
