"""The Matroska files that k4arecorder writes for an Azure Kinect or an Orbbec Femto."""

import io
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import numpy as np
from pydantic import Field, ValidationError

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, CameraKind
from polarrig.geometry.transforms import invert_transform
from polarrig.io.codecs import StreamKind
from polarrig.io.rgbd.interface import RgbdDevice, StreamIndex, VendorModel
from polarrig.io.video import (
    VideoIndex,
    VideoStream,
    iterate_packets,
    open_container,
    validate_frame_count,
)
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray

_TRACK_NAMES: dict[StreamKind, str] = {"color": "COLOR", "depth": "DEPTH", "infrared": "IR"}
_DEPTH_PIXEL_FORMATS = ("gray16be", "gray16le")
_LOCATIONS = {"color": "CALIBRATION_CameraLocationPV0", "depth": "CALIBRATION_CameraLocationD0"}
_NARROW_DEPTH_MODES = {(640, 576): (1024, 192, 180), (320, 288): (512, 96, 90)}
"""By image size: the side of the binned sensor, and the left and top of the crop, in pixels."""
_EBML_ID, _SEGMENT_ID = bytes.fromhex("1a45dfa3"), bytes.fromhex("18538067")
_PositiveInt = Annotated[int, Field(gt=0)]


class _FactoryIntrinsics(VendorModel):
    ModelParameters: list[float] = Field(min_length=14)


class _FactoryPose(VendorModel):
    Rotation: list[float] = Field(min_length=9, max_length=9)
    Translation: tuple[float, float, float]

    def to_transform(self) -> FloatArray:
        """Return the transform from the depth camera's frame, shape (4, 4), in metres."""
        return np.r_[np.c_[np.reshape(self.Rotation, (3, 3)), self.Translation], [[0, 0, 0, 1]]]


class _FactoryCamera(VendorModel):
    Location: str
    Intrinsics: _FactoryIntrinsics
    Rt: _FactoryPose
    SensorWidth: _PositiveInt
    SensorHeight: _PositiveInt

    def to_camera(self, kind: CameraKind, size: tuple[int, int], pose: FloatArray) -> Camera:
        """Convert the lens, which is in fractions of the sensor, to that of images of `size`."""
        if kind == "depth" and size in _NARROW_DEPTH_MODES:
            side, left, top = _NARROW_DEPTH_MODES[size]
            width, height = float(side), float(side)
        else:  # Every other mode has the sensor's full width, and is cropped about its middle.
            width, height = size[0], size[0] * self.SensorHeight / self.SensorWidth
            left, top = 0, round((height - size[1]) / 2)
        cx, cy, fx, fy, k1, k2, k3, k4, k5, k6, _, _, p2, p1 = self.Intrinsics.ModelParameters[:14]
        matrix = [
            [fx * width, 0, cx * width - left - 0.5],
            [0, fy * height, cy * height - top - 0.5],
            [0, 0, 1],
        ]
        distortion = np.array([k1, k2, p1, p2, k3, k4, k5, k6])
        return Camera(kind, kind, size, np.array(matrix), pose, distortion)


class _FactoryCameras(VendorModel):
    Cameras: list[_FactoryCamera]


class _FactoryCalibration(VendorModel):
    CalibrationInformation: _FactoryCameras


class MatroskaRecording:
    """An `RgbdFile`. A row of its index is a time, a presentation timestamp and a keyframe flag."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._videos: dict[StreamKind, VideoStream] = {}

    def read_device(self) -> RgbdDevice:
        """Read the tags, and the calibration for the recorded image sizes."""
        with open_container(self._path) as container:
            _require_complete_file(self._path)
            tracks, factory = self._find_tracks(container), self._read_calibration(container)
            decoders = {kind: track.codec_context for kind, track in tracks.items()}
            sizes = {kind: (decoder.width, decoder.height) for kind, decoder in decoders.items()}
            tags = container.metadata
        with np.errstate(all="ignore"):  # `validate_calibration` rejects a degenerate transform.
            color_from_depth = factory["color"].Rt.to_transform() @ invert_transform(
                factory["depth"].Rt.to_transform()
            )
        return RgbdDevice(
            tags.get("K4A_DEVICE_SERIAL_NUMBER", "").strip(),
            factory["color"].to_camera("color", sizes["color"], np.eye(4)),
            factory["depth"].to_camera("depth", sizes["depth"], invert_transform(color_from_depth)),
            tags.get("K4A_WIRED_SYNC_MODE") in ("MASTER", "SUBORDINATE"),
        )

    def build_index(self) -> StreamIndex:
        """List the packets of all tracks in one pass, without decoding."""
        rows: dict[StreamKind, list[tuple[int, int, bool]]] = defaultdict(list)
        with open_container(self._path) as container:
            _require_complete_file(self._path)
            tracks = self._find_tracks(container)
            kinds = {track.index: kind for kind, track in tracks.items()}
            # The file's times are the device's, less this offset.
            offset = container.metadata.get("K4A_START_OFFSET_NS", "")
            offset_ns = int(offset) % 2**62 if offset.isdecimal() else 0
            for packet in iterate_packets(container, list(tracks.values())):
                if packet.size and packet.pts is not None:
                    time_ns = offset_ns + round(packet.pts * packet.time_base * 10**9) % 2**62
                    stream_rows = rows[kinds[packet.stream.index]]
                    stream_rows.append((time_ns, packet.pts, packet.is_keyframe))
                    validate_frame_count(len(stream_rows), self._path)
        return {kind: np.array(stream_rows, np.int64) for kind, stream_rows in rows.items()}

    def read_image(self, kind: StreamKind, rows: IntArray, index: int) -> ImageArray:
        """Decode one image. Sequential reads need no seek."""
        if kind not in self._videos:
            with open_container(self._path) as container:
                track = self._find_tracks(container)[kind]
                track_number = container.streams.video.index(track)
                tick_ns = float(track.time_base) * 1e9
            timestamps, is_keyframe = rows[:, 1], (rows[:, 2] > 0) | (np.arange(len(rows)) == 0)
            video = VideoStream(
                self._path,
                track=track_number,
                pixel_format="bgr24" if kind == "color" else "gray16le",
            )
            video.index = VideoIndex(timestamps, timestamps[is_keyframe], tick_ns, 0.0, 0.0)
            self._videos[kind] = video
        return self._videos[kind].read(index)

    def _find_tracks(self, container: Any) -> dict[StreamKind, Any]:
        """Return the video streams by kind. Only infrared is optional."""
        tracks = {
            kind: stream
            for stream in container.streams.video[::-1]
            for kind, name in _TRACK_NAMES.items()
            if stream.codec_context is not None
            and (stream.metadata.get("title") == name or f"K4A_{name}_TRACK" in stream.metadata)
        }
        if missing := [_TRACK_NAMES[kind] for kind in ("color", "depth") if kind not in tracks]:
            raise PolarrigError(
                f"{self._path} has no {' or '.join(missing)} track. Give a k4arecorder file with "
                "both color and depth, or use `polarrig import videos` for color alone."
            )
        depth_format = getattr(tracks["depth"].codec_context.format, "name", "unknown")
        if depth_format not in _DEPTH_PIXEL_FORMATS:
            raise PolarrigError(
                f"The DEPTH track of {self._path} has the pixel format {depth_format}; expected 16 "
                "bits of gray. Give the original recording, not a converted one."
            )
        return tracks

    def _read_calibration(self, container: Any) -> dict[str, _FactoryCamera]:
        """Return the entries of the attached calibration, by camera kind."""
        attachments = {stream.name: stream for stream in container.streams.attachments}
        if "calibration.json" not in attachments:
            raise PolarrigError(
                f"{self._path} has no attachment calibration.json, which holds the factory "
                "calibration. Give the original recording, not a converted one."
            )
        try:
            text = attachments["calibration.json"].data.rstrip(b"\0")
            cameras = _FactoryCalibration.model_validate_json(text).CalibrationInformation.Cameras
            by_location = {camera.Location: camera for camera in cameras}
            return {kind: by_location[location] for kind, location in _LOCATIONS.items()}
        except ValidationError as error:
            details = error.errors()[0]
            cause = f"{'.'.join(map(str, details['loc'])) or 'its text'}: {details['msg']}"
        except KeyError as error:
            cause = f"it has no camera at {error}"
        raise PolarrigError(
            f"The calibration.json in {self._path} is malformed ({cause}). Copy the file again."
        )


def _require_complete_file(path: Path) -> None:
    """Raise `PolarrigError` if the file is shorter than its header states.

    The header's duration does not show this, because the IMU track can outlast the images.
    """
    with path.open("rb") as file:
        if file.read(4) != _EBML_ID:
            return
        file.seek(_read_element_size(file), io.SEEK_CUR)
        if file.read(4) != _SEGMENT_ID:
            return
        expected_size = _read_element_size(file) + file.tell()
    if (size := path.stat().st_size) < expected_size:
        raise PolarrigError(
            f"{path} is truncated: it has {size:,} bytes; expected {expected_size:,}. Copy it "
            "again from the capture PC."
        )


def _read_element_size(file: BinaryIO) -> int:
    """Read an EBML size. It is 0 if it is unknown, as it is after the recorder was killed."""
    first = file.read(1)
    length = 9 - int.from_bytes(first).bit_length()
    unknown = 2 ** (7 * length) - 1
    return (int.from_bytes(first + file.read(length - 1)) & unknown) % unknown
