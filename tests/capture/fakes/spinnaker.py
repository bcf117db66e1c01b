"""A fake of FLIR's PySpin, which fails an assertion on any misuse."""

import queue
import time
import weakref
from types import SimpleNamespace

import numpy as np

SENSOR_WIDTH, SENSOR_HEIGHT = 16, 12
NOT_INITIALIZED, IO_ERROR, TIMEOUT, ACCESS_DENIED = -1002, -1010, -1011, -2006

LOCKING_FEATURES = {
    **dict.fromkeys(("TriggerSource", "TriggerSelector", "TriggerOverlap"), "TriggerMode"),
    "ExposureTime": "ExposureAuto",
    "Gain": "GainAuto",
}
"""Each key is writable only while the feature that it maps to is Off."""


class SpinnakerException(Exception):
    def __init__(self, errorcode):
        super().__init__(f"Spinnaker error {errorcode}")
        self.errorcode = errorcode


class FakeFlirDevice:
    """The persistent state of a camera, initially with unsuitable settings from another program.

    The pixels of an image equal its trigger's number. With `real_time`, its timestamp is the time
    of the trigger, and reads block. Otherwise the timestamp in seconds is also that number.
    """

    def __init__(self, serial, real_time=False):
        self.real_time = real_time
        self.initialized = self.streaming = self.disconnected = False
        self.streaming_to_dead_process = False
        self.unavailable_names = set()
        self.incomplete_image_numbers = set()
        self.enabled_chunks = set()
        self.pending_images = queue.SimpleQueue()
        self.unreleased_image_count = self.trigger_count = 0
        self.features = {
            **{"DeviceSerialNumber": serial, "TriggerMode": "On", "TriggerSource": "Line0"},
            **{"ExposureAuto": "Continuous", "GainAuto": "Continuous", "GammaEnable": True},
            **{"OffsetX": 3, "OffsetY": 1, "Width": 4, "Height": 4, "ReverseX": True},
            **{"PixelFormat": "Mono12p", "StreamBufferHandlingMode": "NewestOnly"},
            **{"BlackLevel": 5.0, "AdcBitDepth": "Bit8"},
            "DeviceModelName": "Blackfly S BFS-U3-51S5P",
        }

    def is_writable(self, name):
        return (
            self.initialized
            and not self.disconnected
            and name not in self.unavailable_names
            and (not (self.streaming or self.streaming_to_dead_process) or name == "TriggerMode")
            and (name not in LOCKING_FEATURES or self.features[LOCKING_FEATURES[name]] == "Off")
            and (name != "ChunkEnable" or self.features.get("ChunkModeActive"))
            and (name != "StreamBufferCountManual" or "StreamBufferCountMode" in self.features)
        )


class FakeFeatureNode:
    def __init__(self, camera, name):
        # As in PySpin, a node keeps its camera alive.
        self._camera, self.device, self.name = camera, camera.device, name

    def SetValue(self, value):
        device = self.device
        if isinstance(value, tuple):
            enumeration, value = value
            assert enumeration == self.name, "the entry belongs to another enumeration"
        if not device.is_writable(self.name) or value in device.unavailable_names:
            raise SpinnakerException(ACCESS_DENIED)
        if self.name == "ChunkEnable":
            device.enabled_chunks.add(device.features["ChunkSelector"])
        device.features[self.name] = value

    def GetValue(self):
        return self.device.features[self.name]

    def GetMax(self):
        features = self.device.features
        return {
            "Width": SENSOR_WIDTH - features["OffsetX"],
            "Height": SENSOR_HEIGHT - features["OffsetY"],
        }[self.name]

    def Execute(self):
        device, features = self.device, self.device.features
        if device.disconnected or not device.streaming:
            raise SpinnakerException(NOT_INITIALIZED)
        assert (features["TriggerMode"], features["TriggerSource"]) == ("On", "Software")
        device.trigger_count += 1
        if (number := device.trigger_count) > 1:  # The camera misses the first trigger.
            timestamp_ns = time.perf_counter_ns() if device.real_time else number * 10**9
            device.pending_images.put((number, timestamp_ns))


class FakeFlirImage:
    def __init__(self, camera, number, timestamp_ns):
        # As in PySpin, an image keeps its camera alive.
        self._camera, self._device = camera, camera.device
        self._number, self._timestamp_ns = number, timestamp_ns
        dtype = "<u2" if self._device.features["PixelFormat"].endswith("16") else "u1"
        self._buffer = np.full(self.GetHeight() * self.GetWidth(), number % 200, dtype).view("u1")
        self._device.unreleased_image_count += 1

    def GetHeight(self):
        return self._device.features["Height"]

    def GetWidth(self):
        return self._device.features["Width"]

    def IsIncomplete(self):
        return self._number in self._device.incomplete_image_numbers

    def GetData(self):
        return self._buffer

    def GetChunkData(self):
        assert {"Timestamp", "ExposureTime"} <= self._device.enabled_chunks
        exposure_us = self._device.features["ExposureTime"]
        return SimpleNamespace(
            GetTimestamp=lambda: self._timestamp_ns, GetExposureTime=lambda: exposure_us
        )

    def Release(self):
        self._buffer[:] = 0xEE
        self._device.unreleased_image_count -= 1


class FakeFlirCamera:
    def __init__(self, device):
        self.device = device

    def __getattr__(self, name):
        return self if name in ("TLDevice", "TLStream") else FakeFeatureNode(self, name)

    def Init(self):
        self.device.initialized = True

    def DeInit(self):
        assert not self.device.streaming, "DeInit was called while streaming"
        self.device.initialized = False

    def BeginAcquisition(self):
        assert self.device.initialized
        self.device.streaming, self.device.streaming_to_dead_process = True, False

    def EndAcquisition(self):
        assert not self.device.unreleased_image_count, "an image was not released"
        was_streaming, self.device.streaming = self.device.streaming, False
        if self.device.disconnected or not was_streaming:
            raise SpinnakerException(NOT_INITIALIZED)

    def GetNextImage(self, timeout_ms):
        device = self.device
        assert not device.unreleased_image_count, "an image was not released"
        if device.disconnected or not device.streaming:
            raise SpinnakerException(IO_ERROR)
        try:
            number, timestamp_ns = device.pending_images.get(device.real_time, timeout_ms / 1000)
        except queue.Empty:
            raise SpinnakerException(TIMEOUT) from None
        return FakeFlirImage(self, number, timestamp_ns)


class FakePySpin:
    """Acts as the module, its system and its camera list."""

    SpinnakerException = SpinnakerException

    def __init__(self, device):
        self.System = self
        self.devices = [device]
        self.instance_count = 0
        self.enumerates_gige, self.has_searched_network = True, False
        self._cameras = weakref.WeakSet()
        self._has_camera_list = False

    def __getattr__(self, name):
        """Return an enumeration entry such as `TriggerMode_Off` as ("TriggerMode", "Off")."""
        if name.startswith("_"):
            raise AttributeError(name)
        return tuple(name.split("_"))

    def GetInstance(self):
        self.instance_count += 1
        return self

    def GetTLNodeMap(self):
        return SimpleNamespace(GetNode={"EnumerateGEVInterfaces": self}.__getitem__)

    def CBooleanPtr(self, _node):
        return SimpleNamespace(
            GetValue=lambda: self.enumerates_gige,
            SetValue=lambda value: setattr(self, "enumerates_gige", value),
        )

    def GetCameras(self):
        self.has_searched_network |= self.enumerates_gige
        self._has_camera_list = True
        return self

    def GetSize(self):
        return len(self.devices)

    def GetByIndex(self, index):
        self._cameras.add(camera := FakeFlirCamera(self.devices[index]))
        return camera

    def Clear(self):
        self._has_camera_list = False

    def ReleaseInstance(self):
        assert not self._has_camera_list and not self._cameras, "a camera outlived the system"
        self.instance_count -= 1

    def IsWritable(self, node):
        return node.device.is_writable(node.name)

    def IsReadable(self, node):
        return node.name in node.device.features
