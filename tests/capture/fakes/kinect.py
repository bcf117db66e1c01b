"""A fake of pykinect2's COM interfaces, which fails an assertion on any misuse."""

import ctypes
import time
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np

from polarrig.skeleton import KinectJoint

E_FAIL, E_PENDING = 0x80004005, 0x8000000A
HAND_POSITION = (0.5, 0.3, 2.0)
"""The only point in the scene. In the SDK's camera space, X is to the sensor's left and Y is up."""
FRAME_PERIOD_TICKS = 333_333
COLOR_DELAY_TICKS = 62_500
BODY_COUNT = 6


def define_structure(name, **fields):
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


SdkPoint = define_structure("SdkPoint", x=ctypes.c_float, y=ctypes.c_float, z=ctypes.c_float)
SdkPixel = define_structure("SdkPixel", x=ctypes.c_float, y=ctypes.c_float)
SdkJoint = define_structure(
    "SdkJoint", JointType=ctypes.c_int, Position=SdkPoint, TrackingState=ctypes.c_int
)


class COMError(Exception):
    def __init__(self, hresult):
        self.hresult = ctypes.c_int32(hresult).value


def project_mirrored(point, focal_length, center, baseline=0.0):
    x, y, z = point
    return center[0] + focal_length * (x + baseline) / z, center[1] - focal_length * y / z


def project_to_depth(point):
    return project_mirrored(point, 365.0, (250.0, 205.0))


def project_to_color(point):
    return project_mirrored(point, 1050.0, (965.0, 545.0), 0.052)


class FakeKinectFrame:
    """An image that is black except at the hand, whose value is the frame number."""

    def __init__(self, sdk, source, number):
        self._sdk, self._source, self._pixel_value = sdk, source, number % 256
        delay_ticks = COLOR_DELAY_TICKS if source == "Color" else 0
        self.RelativeTime = 10**9 + number * FRAME_PERIOD_TICKS + delay_ticks
        self.ColorCameraSettings = SimpleNamespace(ExposureTime=100_000)

    def CopyFrameDataToArray(self, capacity, pointer):
        assert capacity == 512 * 424, "the capacity must count elements, not bytes"
        if self._sdk.copy_fails:
            raise COMError(E_FAIL)
        expected_type = ctypes.c_ubyte if self._source == "BodyIndex" else ctypes.c_ushort
        assert pointer._type_ is expected_type
        image = np.ctypeslib.as_array(pointer, (424, 512))
        image[:] = 0
        column, row = map(round, project_to_depth(HAND_POSITION))
        image[row, column] = self._pixel_value

    def CopyConvertedFrameDataToArray(self, capacity, pointer, image_format):
        assert (capacity, image_format, pointer._type_) == (1920 * 1080 * 4, 3, ctypes.c_ubyte)
        image = np.ctypeslib.as_array(pointer, (1080, 1920, 4))
        image.view("<u4")[:] = 0xFF000000  # Opaque black.
        column, row = map(round, project_to_color(HAND_POSITION))
        image[row, column, 0] = self._pixel_value

    def GetAndRefreshBodyData(self, capacity, bodies):
        assert capacity == len(bodies) == BODY_COUNT
        addresses = ctypes.cast(bodies, ctypes.POINTER(ctypes.c_size_t))
        assert not any(addresses[:BODY_COUNT]), "the array holds stale bodies"
        for index, body in enumerate(self._sdk.bodies):
            addresses[index] = ctypes.addressof(body)
            body.reference_count += 1


class FakeKinectReader:
    def __init__(self, sdk, source):
        assert sdk.is_open, "a reader was opened on a closed sensor"
        self._sdk, self._source, self._frame_number = sdk, source, sdk.frame_count
        self._get_held_frame = lambda: None
        sdk.readers.add(self)

    def AcquireLatestFrame(self):
        assert self._get_held_frame() is None, "the previous frame was not released"
        if self._frame_number == self._sdk.frame_count:
            raise COMError(self._sdk.no_frame_hresult)
        self._frame_number = self._sdk.frame_count
        frame = FakeKinectFrame(self._sdk, self._source, self._frame_number)
        self._get_held_frame = weakref.ref(frame)
        return frame


class FakeKinectSdk:
    """The state of the sensor, and its coordinate mapper. `module` has the names of `PyKinectV2`.

    Like comtypes, it attaches an interface's methods to the interface's pointer type.
    """

    def __init__(self):
        self.is_open = self.is_available = self.copy_fails = False
        self.no_frame_hresult = E_PENDING
        self.frame_count = 0
        self.readers = weakref.WeakSet()
        body_type = self._define_body_interface()
        self.bodies = [body_type(index == 4, 0) for index in range(BODY_COUNT)]
        self.module = ModuleType("fake_kinect_sdk")
        vars(self.module).update(
            IBody=body_type,
            IKinectSensor=self._define_sensor_interface(),
            COMError=COMError,
            ColorImageFormat_Bgra=3,
            DefaultKinectSensor=SimpleNamespace(_GetDefaultKinectSensorProto=lambda _: 0),
            _Joint=SdkJoint,
            _CameraSpacePoint=SdkPoint,
            _ColorSpacePoint=SdkPixel,
        )
        self.module.__all__ = [name for name in vars(self.module) if not name.startswith("__")]

    def expose_frame(self):
        self.frame_count += 1
        self.is_available = True

    def expose_in_real_time(self):
        start_s = time.perf_counter()
        while True:
            due_s = start_s + self.frame_count * FRAME_PERIOD_TICKS * 1e-7
            time.sleep(max(0, due_s - time.perf_counter()))
            self.expose_frame()

    def _define_body_interface(self):
        body_type = define_structure("IBody", tracked=ctypes.c_bool, reference_count=ctypes.c_int)
        pointer_type = ctypes.POINTER(body_type)
        pointer_type.IsTracked = property(lambda body: body.contents.tracked)
        pointer_type.GetJoints = self._get_joints
        pointer_type.__del__ = lambda body: self._release_body(body)
        return body_type

    def _define_sensor_interface(self):
        sensor_type = define_structure("IKinectSensor")
        pointer_type = ctypes.POINTER(sensor_type)
        pointer_type.Open, pointer_type.Close = self._open_sensor, self._close_sensor
        pointer_type.CoordinateMapper = self
        pointer_type.IsAvailable = property(lambda _: self.is_available)
        for name in ("Color", "Depth", "Infrared", "BodyIndex", "Body"):
            source = SimpleNamespace(OpenReader=lambda name=name: FakeKinectReader(self, name))
            setattr(pointer_type, f"{name}FrameSource", source)
        return sensor_type

    def _open_sensor(self):
        self.is_open = True

    def _close_sensor(self):
        assert not self.readers, "the sensor was closed before its readers were released"
        self.is_open = False

    def _release_body(self, body):
        if body:
            body.contents.reference_count -= 1

    def _get_joints(self, capacity, joints):
        assert capacity == 25
        hand = KinectJoint.RIGHT_HAND
        joints[hand] = SdkJoint(hand, SdkPoint(*HAND_POSITION), 2)

    def GetDepthCameraIntrinsics(self):
        values = np.array([365, 365, 250, 205, 0, 0, 0]) * (self.frame_count > 0)
        names = ["FocalLengthX", "FocalLengthY", "PrincipalPointX", "PrincipalPointY"]
        names += [f"RadialDistortion{order}Order" for order in ("Second", "Fourth", "Sixth")]
        return SimpleNamespace(**dict(zip(names, values.tolist(), strict=True)))

    def MapCameraPointsToColorSpace(self, point_count, points, pixel_count, pixels):
        assert (point_count, points._type_, pixels._type_) == (pixel_count, SdkPoint, SdkPixel)
        for index, point in enumerate(points[:point_count]):
            pixels[index] = SdkPixel(*project_to_color((point.x, point.y, point.z)))
