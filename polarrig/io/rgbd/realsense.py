"""The recordings of a RealSense D400: ROS 1 `.bag` files, and the ROS 2 `.db3` of newer SDKs.

Both have the same topics. In a `.db3` file, most values are strings of `key=value;` pairs.
"""

import logging
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import zstandard
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation

from polarrig.errors import PolarrigError, UnreadableImage, make_unavailable_input_error
from polarrig.geometry.camera import Camera, CameraKind
from polarrig.geometry.transforms import invert_transform, make_rigid_transform
from polarrig.io.codecs import StreamKind
from polarrig.io.rgbd.interface import RgbdDevice, StreamIndex, VendorModel
from polarrig.io.video import validate_frame_count
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray

logger = logging.getLogger(__name__)

_SENSOR_TOPIC = r"/device_0/sensor_\d+/"
_STREAM_NAMES: dict[StreamKind, str] = {
    "color": "Color_0",
    "depth": "Depth_0",
    "infrared": "Infrared_1",  # The depth image has the left imager's viewpoint.
}
_BGR_CONVERSIONS = {
    "rgb8": cv2.COLOR_RGB2BGR,
    "rgba8": cv2.COLOR_RGBA2BGR,
    "bgra8": cv2.COLOR_BGRA2BGR,
    "yuyv": cv2.COLOR_YUV2BGR_YUYV,
    "yuv422_yuy2": cv2.COLOR_YUV2BGR_YUYV,
    "yuv422": cv2.COLOR_YUV2BGR_UYVY,
    "uyvy": cv2.COLOR_YUV2BGR_UYVY,
}
_16_BIT_ENCODINGS = ("mono16", "16uc1")
_COMPRESSED_DEPTH_HEADER_BYTES = 12
_MAX_CLOCK_STEP_NS = 600 * 10**9
"""A larger step between timestamps is a wrap of the camera's clock, or a change of clock."""


class _FactoryLens(VendorModel):
    width: int
    height: int
    fx: float
    fy: float
    ppx: float
    ppy: float
    coeffs: tuple[float, float, float, float, float]


class RealsenseRecording:
    """An `RgbdFile`. A row of its index is an image's timestamp and its message's log time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_ros1 = path.suffix.lower() == ".bag"

    def read_device(self) -> RgbdDevice:
        """Read the serial number and the factory calibration."""
        with self._translate_errors():
            if not (self._find_connections("color") and self._find_connections("depth")):
                raise PolarrigError(
                    f"{self._path} lacks a RealSense's color or depth stream. Give a recording "
                    "from RealSense Viewer or its SDK, with both streams enabled."
                )
            depth_from_color = self._read_pose("depth") @ invert_transform(self._read_pose("color"))
            values: dict[str, str] = {}
            for _, message in self._iterate_messages(self._match_topics("/device_0/info")):
                values |= {message.key: message.value} if self._is_ros1 else _parse_pairs(message)
            return RgbdDevice(
                values.get("Serial Number", ""),
                self._read_camera("color", np.eye(4)),
                self._read_camera("depth", depth_from_color),
            )

    def build_index(self) -> StreamIndex:
        """List the images with their timestamps, or their arrival times if the clock jumps."""
        with self._translate_errors():
            index = {kind: self._index_stream(kind) for kind in _STREAM_NAMES}
        index = {kind: rows for kind, rows in index.items() if len(rows)}
        times_ns = np.sort(np.concatenate([[], *(rows[:, 0] for rows in index.values())]))
        if (np.diff(times_ns) > _MAX_CLOCK_STEP_NS).any():
            logger.warning("The clock in %s jumps, so its arrival times are used", self._path)
            return {kind: rows[:, [1, 1]] for kind, rows in index.items()}
        return index

    def read_image(self, kind: StreamKind, rows: IntArray, index: int) -> ImageArray:
        """Decode one image. Depth is converted to millimetres, and infrared to 16 bits."""
        log_time_ns = int(rows[index, 1])
        with self._translate_errors():
            connections, unit_mm = self._find_connections(kind), self._depth_unit_mm
        with self._translate_errors(f"Image {index} of the {kind} stream"):
            _, message = next(self._iterate_messages(connections, log_time_ns, log_time_ns + 1))
            pixels = self._decode_image(kind, message)
        if kind == "depth":
            return cv2.multiply(pixels, unit_mm)
        if kind == "infrared" and pixels.dtype == np.uint8:
            gray = pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)
            return np.left_shift(gray, 8, dtype=np.uint16)
        return pixels

    @contextmanager
    def _translate_errors(self, image: str = "") -> Iterator[None]:
        """Report a failure as that of the file, or as damage to the described `image`."""
        try:
            yield
        except PolarrigError:
            raise
        except Exception as error:  # rosbags passes on whatever its parsers and SQLite raise.
            if isinstance(error, OSError) and error.errno:
                raise make_unavailable_input_error(self._path, error) from error
            cause = str(error).partition("\n")[0] or type(error).__name__
            if image:
                raise UnreadableImage(f"{image} of {self._path} is damaged ({cause}).") from error
            raise PolarrigError(
                f"{self._path} is not a complete RealSense recording ({cause}). Copy it again "
                "from the capture PC."
            ) from error

    @cached_property
    def _reader(self) -> Any:
        self._path.open("rb").close()  # rosbags would report an `OSError` as a damaged file.
        reader = (rosbag1 if self._is_ros1 else rosbag2).Reader(self._path)
        reader.open()
        weakref.finalize(self, reader.close)
        return reader

    @cached_property
    def _typestore(self) -> Any:
        return get_typestore(Stores.ROS1_NOETIC if self._is_ros1 else Stores.ROS2_HUMBLE)

    def _match_topics(self, pattern: str) -> list[Any]:
        return [c for c in self._reader.connections if re.fullmatch(pattern, c.topic)]

    def _find_connections(self, kind: StreamKind, topic: str = r"image/data(/\w+)?") -> list[Any]:
        """Return the connections of a stream's images, or of another of its topics."""
        return self._match_topics(f"{_SENSOR_TOPIC}{_STREAM_NAMES[kind]}/{topic}")

    def _iterate_messages(
        self, connections: list[Any], start_ns: int | None = None, stop_ns: int | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Yield the log time and the contents of each message."""
        if not connections:  # rosbags would select all of them.
            return
        store = self._typestore
        for connection, log_time_ns, data in self._reader.messages(connections, start_ns, stop_ns):
            if self._is_ros1:
                # `store.deserialize_ros1` rejects the field that the SDK appends to its images.
                definition = store.get_msgdef(connection.msgtype)
                yield log_time_ns, definition.deserialize_ros1(data, 0, definition.cls, store)[0]
            else:
                is_compressed = data.startswith(zstandard.FRAME_HEADER)
                payload = zstandard.decompress(data) if is_compressed else data
                yield log_time_ns, store.deserialize_cdr(payload, connection.msgtype)

    def _read_stream_property(self, kind: StreamKind, topic: str) -> Any:
        for _, message in self._iterate_messages(self._find_connections(kind, topic)):
            return message
        raise ValueError(f"the factory calibration of its {kind} stream is missing")

    def _read_lens(self, kind: StreamKind) -> _FactoryLens:
        message = self._read_stream_property(kind, "(info/)?camera_info")
        if self._is_ros1:
            fx, _, ppx, _, fy, ppy = message.K[:6]
            values = {"width": message.width, "height": message.height, "coeffs": list(message.D)}
            return _FactoryLens(fx=fx, fy=fy, ppx=ppx, ppy=ppy, **values)
        pairs = _parse_pairs(message)
        return _FactoryLens.model_validate({**pairs, "coeffs": pairs["coeffs"].split(",")})

    def _read_camera(self, kind: CameraKind, pose: FloatArray) -> Camera:
        lens = self._read_lens(kind)
        matrix = np.array([[lens.fx, 0, lens.ppx], [0, lens.fy, lens.ppy], [0, 0, 1]])
        # The SDK projects with all its Brown-Conrady variants as OpenCV does, to first order.
        return Camera(kind, kind, (lens.width, lens.height), matrix, pose, np.array(lens.coeffs))

    def _read_pose(self, kind: StreamKind) -> FloatArray:
        """Return the transform from the device's reference frame to a camera's, shape (4, 4)."""
        message = self._read_stream_property(kind, r"tf/\w+")
        if self._is_ros1:
            rotation = Rotation.from_quat([getattr(message.rotation, axis) for axis in "xyzw"])
            translation = np.array([getattr(message.translation, axis) for axis in "xyz"])
        else:
            pairs = _parse_pairs(message)
            columns = np.array(pairs["rotation"].split(","), float).reshape(3, 3)
            rotation = Rotation.from_matrix(columns.T)
            translation = np.array(pairs["translation"].split(","), float)
        return make_rigid_transform(rotation.as_matrix(), translation)

    @cached_property
    def _depth_unit_mm(self) -> float:
        connections = self._match_topics(f"{_SENSOR_TOPIC}option/Depth[ _]Units/value")
        for _, message in islice(self._iterate_messages(connections), 1):
            return round(1000 * float(message.data), 6)
        return 1.0

    def _index_stream(self, kind: StreamKind) -> IntArray:
        if not (connections := self._find_connections(kind)):
            return np.zeros((0, 2), np.int64)
        validate_frame_count(sum(connection.msgcount for connection in connections), self._path)
        if self._is_ros1:
            rows = [
                (image.header.stamp.sec * 10**9 + image.header.stamp.nanosec, log_time_ns)
                for log_time_ns, image in self._iterate_messages(connections)
            ]
        else:
            metadata = self._iterate_messages(self._find_connections(kind, "image/metadata"))
            rows = [
                (round(1e6 * float(_parse_pairs(message)["timestamp"])), log_time_ns)
                for log_time_ns, message in metadata
            ]
        return np.array(rows, np.int64).reshape(-1, 2)

    def _decode_image(self, kind: StreamKind, message: Any) -> ImageArray:
        """Return BGR, or one channel with the stored bit depth."""
        if not hasattr(message, "format"):
            encoding, data = message.encoding.lower(), message.data
            width, height = message.width, message.height
        elif "zstd" in message.format:
            encoding = message.format.partition(";")[0].lower()
            data = np.frombuffer(zstandard.decompress(message.data), np.uint8)
            lens = self._read_lens(kind)
            width, height = lens.width, lens.height
        else:
            start = _COMPRESSED_DEPTH_HEADER_BYTES if "compressedDepth" in message.format else 0
            flags = cv2.IMREAD_COLOR if kind == "color" else cv2.IMREAD_UNCHANGED
            if (pixels := cv2.imdecode(message.data[start:], flags)) is None:
                raise ValueError("its PNG data is invalid")
            return pixels
        if encoding in _16_BIT_ENCODINGS and kind != "color":
            return np.frombuffer(data.tobytes(), "<u2").reshape(height, width).copy()
        pixels = data.reshape(height, width, -1)
        if encoding in _BGR_CONVERSIONS:
            return cv2.cvtColor(pixels, _BGR_CONVERSIONS[encoding])
        if (encoding, kind) == ("bgr8", "color"):
            return pixels.copy()
        if kind == "infrared" and pixels.shape[2] == 1:
            return pixels[..., 0]
        raise PolarrigError(
            f"The {kind} stream of {self._path} has the format {encoding}. Record color as RGB8, "
            "BGR8 or YUYV, depth as Z16, and infrared as Y8."
        )


def _parse_pairs(message: Any) -> dict[str, str]:
    """Parse a string message of `key=value;` pairs."""
    return dict(pair.partition("=")[::2] for pair in message.data.split(";"))
