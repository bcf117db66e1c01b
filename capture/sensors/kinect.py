"""The driver of the Kinect V2, which uses pykinect2's COM interfaces directly.

pykinect2's runtime class is not used, because it gives no timestamps and does not import on current
Python. Each stream has its own reader, because a shared reader slows depth to 15 fps whenever dim
light slows the color camera. The readers are polled, because waiting on their events disconnects
the sensor on some CPUs.
"""

import ctypes
import importlib.util
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2
import numpy as np

from capture.sensors.interface import SensorDriver, SensorError, SensorFrame
from polarrig.geometry.camera import CameraKind
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io.codecs import StreamKind
from polarrig.settings.capture import KinectNodeSettings
from polarrig.skeleton import KinectJoint
from polarrig.utils.arrays import FloatArray, ImageArray

COLOR_SIZE = (1920, 1080)
DEPTH_SIZE = (512, 424)

_FRAME_SOURCES: dict[StreamKind, str] = {
    "depth": "DepthFrameSource",
    "color": "ColorFrameSource",
    "infrared": "InfraredFrameSource",
    "body_index": "BodyIndexFrameSource",
    "skeletons": "BodyFrameSource",
}
_BODY_COUNT = 6
_NS_PER_SDK_TICK = 100
_POLL_INTERVAL_S = 0.002
_OPENCV_FROM_KINECT = np.array([-1.0, -1.0, 1.0])
"""The SDK's camera space has X to the sensor's left and Y up. Only its images are mirrored."""
_INSTALL_MESSAGE = (
    "The Kinect needs Windows and pykinect2. On its PC, run `pip install -r requirements-node.txt`."
)


class KinectSensor:
    """An open Kinect V2. Its images are unmirrored, and its joints use OpenCV's camera axes."""

    def __init__(self, api: ModuleType, device: Any, readers: Mapping[StreamKind, Any]) -> None:
        self._api = api
        self._device = device
        self._readers = readers
        self._was_available = False
        self._poll_order = deque(readers)
        self._bgra_buffer = np.empty((*COLOR_SIZE[::-1], 4), np.uint8)

    def read_frame(self) -> SensorFrame | None:
        """Return a new frame of any stream, or None if there is none yet.

        Raises:
            SensorError: If the Kinect has disconnected.
        """
        # Poll round-robin. On an overloaded PC, a fixed order would starve the last streams.
        for _ in self._readers:
            self._poll_order.rotate(-1)
            if frame := self._poll_stream(self._poll_order[-1]):
                self._was_available = True
                return frame
        # The sensor takes seconds to become available, so only losing it again is an error.
        if self._was_available and not self._device.IsAvailable:
            raise SensorError("The Kinect has disconnected. Check its power and USB cable.")
        time.sleep(_POLL_INTERVAL_S)
        return None

    def _poll_stream(self, kind: StreamKind) -> SensorFrame | None:
        # The SDK's frame must not outlive this call: its reader gives no other while it is held.
        try:
            sdk_frame = self._readers[kind].AcquireLatestFrame()
        except self._api.COMError:
            # This is usually E_PENDING. Microsoft's samples ignore every code here, and reopening
            # the sensor takes seconds. It is not logged, because most polls end here.
            return None
        device_ns = sdk_frame.RelativeTime * _NS_PER_SDK_TICK
        if kind == "skeletons":
            return SensorFrame(kind, self._copy_skeletons(sdk_frame), device_ns)
        if kind == "color":
            exposure_ns = sdk_frame.ColorCameraSettings.ExposureTime * _NS_PER_SDK_TICK
            return SensorFrame(kind, self._copy_color_image(sdk_frame), device_ns, exposure_ns)
        image = np.empty(DEPTH_SIZE[::-1], np.uint8 if kind == "body_index" else np.uint16)
        sdk_frame.CopyFrameDataToArray(image.size, _get_pointer(image))
        return SensorFrame(kind, cv2.flip(image, 1), device_ns)

    def _copy_color_image(self, sdk_frame: Any) -> ImageArray:
        bgra = self._bgra_buffer
        sdk_frame.CopyConvertedFrameDataToArray(
            bgra.size, _get_pointer(bgra), self._api.ColorImageFormat_Bgra
        )
        return cv2.cvtColor(cv2.flip(bgra, 1, bgra), cv2.COLOR_BGRA2BGR)

    def _copy_skeletons(self, sdk_frame: Any) -> FloatArray:
        """Return x, y, z in metres and the tracking state, shape (people, 25, 4)."""
        bodies = (ctypes.POINTER(self._api.IBody) * _BODY_COUNT)()
        sdk_frame.GetAndRefreshBodyData(_BODY_COUNT, bodies)
        skeletons = []
        # comtypes releases a body on every access to its array element, so access each only once.
        for body in bodies:
            if body and body.IsTracked:
                joints = (self._api._Joint * len(KinectJoint))()
                body.GetJoints(len(KinectJoint), joints)
                skeletons.append(
                    [
                        (joint.Position.x, joint.Position.y, joint.Position.z, joint.TrackingState)
                        for joint in joints
                    ]
                )
        return np.reshape(skeletons, (-1, len(KinectJoint), 4)) * (*_OPENCV_FROM_KINECT, 1)

    def get_details(self) -> dict[CameraKind, dict[str, Any]]:
        """Return the factory calibration for unmirrored images, or {} until it is available."""
        mapper = self._device.CoordinateMapper
        intrinsics = mapper.GetDepthCameraIntrinsics()
        if not intrinsics.FocalLengthX:  # It is zero until the sensor has sent its calibration.
            return {}
        matrix = [
            [intrinsics.FocalLengthX, 0, DEPTH_SIZE[0] - 1 - intrinsics.PrincipalPointX],
            [0, intrinsics.FocalLengthY, intrinsics.PrincipalPointY],
            [0, 0, 1],
        ]
        k1, k2 = intrinsics.RadialDistortionSecondOrder, intrinsics.RadialDistortionFourthOrder
        distortion = [k1, k2, 0, 0, intrinsics.RadialDistortionSixthOrder]
        return {
            "depth": {"size": DEPTH_SIZE, "matrix": matrix, "distortion": distortion},
            "color": {"size": COLOR_SIZE, **self._fit_color_calibration(mapper)},
        }

    def _fit_color_calibration(self, mapper: Any) -> dict[str, Any]:
        """Fit the color camera to the SDK's projection of a grid. The SDK does not expose it."""
        x, y, z = np.meshgrid(np.linspace(-0.6, 0.6, 7), np.linspace(-0.4, 0.4, 5), (1, 2, 4))
        points = np.stack([x * z, y * z, z], axis=-1).reshape(-1, 3).astype(np.float32)
        pixels = np.empty((len(points), 2), np.float32)
        sdk_points = (points * _OPENCV_FROM_KINECT).astype(np.float32)
        mapper.MapCameraPointsToColorSpace(
            len(points),
            _get_pointer(sdk_points, self._api._CameraSpacePoint),
            len(points),
            _get_pointer(pixels, self._api._ColorSpacePoint),
        )
        if not np.isfinite(pixels).all():
            return {}
        pixels[:, 0] = COLOR_SIZE[0] - 1 - pixels[:, 0]
        nominal_matrix = np.array([[1060.0, 0, 960], [0, 1060, 540], [0, 0, 1]])
        _, matrix, distortion, (rotation,), (translation,) = cv2.calibrateCamera(
            [points],
            [pixels],
            COLOR_SIZE,
            nominal_matrix,
            None,
            flags=cv2.CALIB_USE_INTRINSIC_GUESS,
        )
        return {
            "matrix": matrix.tolist(),
            "distortion": distortion.ravel().tolist(),
            "color_from_depth": make_rigid_transform(rotation, translation).tolist(),
        }


def _get_pointer(array: ImageArray, element_type: Any = None) -> Any:
    element_type = element_type or np.ctypeslib.as_ctypes_type(array.dtype)
    return array.ctypes.data_as(ctypes.POINTER(element_type))


@cache
def load_kinect_api() -> ModuleType:
    """Import `pykinect2.PyKinectV2`, working around its two bugs without modifying its files.

    Raises:
        SensorError: If pykinect2, comtypes or Microsoft's runtime is not installed.
    """
    try:
        import comtypes

        spec = importlib.util.find_spec("pykinect2.PyKinectV2")
    except ImportError as error:
        raise SensorError(_INSTALL_MESSAGE) from error
    if spec is None or spec.origin is None:
        raise SensorError(_INSTALL_MESSAGE)
    from unittest.mock import patch  # Imported late, because it loads asyncio.

    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # The module asserts the sizes of 32-bit structures, which `optimize=1` removes. It also
    # requires a comtypes version that no release has.
    code = compile(Path(spec.origin).read_bytes(), spec.origin, "exec", optimize=1)
    try:
        with patch.object(comtypes, "_check_version", lambda *_: None):
            exec(code, module.__dict__)
    except OSError as error:
        raise SensorError(
            "Kinect20.dll is missing. Install Microsoft's Kinect for Windows Runtime 2.2."
        ) from error
    return module


@contextmanager
def open_kinect() -> Iterator[KinectSensor]:
    """Open this PC's Kinect with all its streams.

    Raises:
        SensorError: If the vendor library is missing, or fails here or inside the `with` block.
    """
    api = load_kinect_api()
    device = ctypes.POINTER(api.IKinectSensor)()
    readers: dict[StreamKind, Any] = {}
    try:
        api.DefaultKinectSensor._GetDefaultKinectSensorProto(ctypes.byref(device))
        device.Open()
        for kind, source in _FRAME_SOURCES.items():
            readers[kind] = getattr(device, source).OpenReader()
        yield KinectSensor(api, device, readers)
    except (api.COMError, OSError) as error:
        traceback.clear_frames(error.__traceback__)  # It references a reader or an SDK frame.
        raise SensorError(f"The Kinect failed ({error}). Check its power and USB cable.") from error
    finally:
        readers.clear()  # comtypes releases a reader when its last reference is dropped.
        with suppress(api.COMError, ValueError):  # ValueError means that `device` is null.
            device.Close()


KINECT_DRIVER = SensorDriver(
    display_name="Kinect V2",
    default_settings=KinectNodeSettings(),
    open_sensor=lambda _settings: open_kinect(),
    stream_kinds=tuple(_FRAME_SOURCES),
    required_stream_kinds=("color", "depth", "skeletons"),
    triggered=False,
    required_disk_mb_s=50,
    low_fps_remedy="Color also needs bright light, and skeletons need DirectX 11 graphics.",
)
