"""Writing and reading a take's MCAP files, including files that were truncated by a crash.

Each message is an uncompressed chunk of its own, so it is recoverable as soon as it is written,
can be read without its neighbours, and has its own checksum. Version 1 had no chunks or schemas.
"""

import json
import logging
import os
import struct
import threading
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast, get_args

import cv2
import numpy as np
from mcap.records import Channel

from polarrig.errors import PolarrigError, UnreadableImage, make_unavailable_input_error
from polarrig.geometry.camera import CameraKind
from polarrig.io import foxglove
from polarrig.io.codecs import CODECS, StreamKind, decode_jpeg
from polarrig.io.mcap_index import MESSAGE_HEADER, read_index
from polarrig.io.mcap_writer import McapWriter
from polarrig.take import CameraView, RecordedSource
from polarrig.utils.arrays import ImageArray, IntArray

logger = logging.getLogger(__name__)

VERSION = "2"

_VERSION_1_TRAILER = struct.Struct("<qI")
"""Follows each sample: its exposure in nanoseconds, and a CRC-32 of time, exposure and sample."""
_DUPLICATE_TOLERANCE_NS = 2_000_000
"""Samples from different files that are closer in time than this are the same exposure."""


def _decode_version_1_message(message: memoryview, time_ns: int) -> tuple[memoryview, int]:
    """Return the encoded sample and its exposure in nanoseconds, or raise `ValueError`."""
    data = message[: -_VERSION_1_TRAILER.size]
    if len(message) >= _VERSION_1_TRAILER.size:
        exposure_ns, checksum = _VERSION_1_TRAILER.unpack(message[len(data) :])
        if checksum == zlib.crc32(data, zlib.crc32(struct.pack("<qq", time_ns, exposure_ns))):
            return data, exposure_ns
    raise ValueError("The message does not match its checksum.")


_MESSAGE_DECODERS = {"1": _decode_version_1_message, VERSION: foxglove.decode_sample_message}


class RecordingWriter:
    """A writer of one node's MCAP file. Several threads may write samples concurrently.

    Args:
        path: The file to create. Missing parent directories are created too.

    Raises:
        FileExistsError: `path` exists. A recording is never overwritten.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("xb")
        self._mcap_writer = McapWriter(self._file)
        self._lock = threading.Lock()
        self._sensor_details: dict[str, dict[str, Any]] = defaultdict(dict)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def set_sensor_details(self, camera: str, details: Mapping[str, Any]) -> None:
        """Store JSON-serializable `details` that a sensor reports, such as its intrinsics.

        Call this before writing the first sample of `camera`. A lens (`size`, `matrix` and
        `distortion`) and `color_from_depth` are also written as Foxglove's messages.
        """
        self._sensor_details[camera] = dict(details)

    def write_sample(
        self,
        camera: str,
        kind: StreamKind,
        time_ns: int,
        sample: ImageArray,
        *,
        exposure_ns: int = 0,
        device_time_ns: int = 0,
        sequence: int = 0,
    ) -> None:
        """Encode a sample, append it and flush the file.

        Args:
            camera: The camera name.
            kind: The stream, which selects the codec.
            time_ns: The middle of the exposure, on the rig clock.
            sample: The data, in the format that `CameraView` specifies for `kind`.
            exposure_ns: The exposure duration, or 0 if unknown.
            device_time_ns: The timestamp on the sensor's own clock.
            sequence: The MCAP sequence number.
        """
        time_ns, topic = int(time_ns), f"{camera}/{kind}"
        data = CODECS[kind].encode(sample)
        message = foxglove.encode_sample_message(camera, kind, time_ns, exposure_ns, data)
        with self._lock:
            if topic not in self._mcap_writer.channels:
                details_json = json.dumps(self._sensor_details[camera])
                self._add_channel(topic, foxglove.get_schema_name(kind), sensor=details_json)
                self._write_calibration(camera, time_ns)
            self._mcap_writer.write_message(topic, time_ns, message, int(device_time_ns), sequence)

    def _add_channel(self, topic: str, schema: str, **metadata: str) -> None:
        metadata = {"version": VERSION, **metadata}
        self._mcap_writer.add_channel(topic, schema, foxglove.read_schema(schema), metadata)

    def _write_calibration(self, camera: str, time_ns: int) -> None:
        """Write the lens of `camera`, and its device's transform once both cameras are known."""
        messages = {}
        if (details := self._sensor_details[camera]).keys() >= {"size", "matrix", "distortion"}:
            message = foxglove.encode_calibration(camera, time_ns, details)
            messages[f"{camera}/calibration"] = foxglove.CALIBRATION_SCHEMA, message
        cameras_by_kind = dict(topic.rsplit("/", 1)[::-1] for topic in self._mcap_writer.channels)
        color, depth = cameras_by_kind.get("color"), cameras_by_kind.get("depth")
        if color and depth and "color_from_depth" in self._sensor_details[color]:
            transform = np.array(self._sensor_details[color]["color_from_depth"], float)
            message = foxglove.encode_transform(color, depth, time_ns, transform)
            messages[f"{color}/transform"] = foxglove.TRANSFORM_SCHEMA, message
        for topic, (schema, message) in messages.items():
            if topic not in self._mcap_writer.channels:
                self._add_channel(topic, schema)
                self._mcap_writer.write_message(topic, time_ns, message)

    def sync_to_disk(self) -> None:
        """Make the written samples durable with fsync, without blocking other writing threads."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Write the index and the MCAP summary, then sync and close the file."""
        with self._lock, self._file:
            self._mcap_writer.finish()
            self.sync_to_disk()


@dataclass(frozen=True)
class _StreamSegment:
    """The samples of one stream in one file. `index` has the dtype `INDEX_DTYPE`."""

    path: Path
    channel: Channel
    index: IntArray


class RecordedStream:
    """A `SampleStream` over a node's files for one take. A node that restarted has several.

    Attributes:
        times_ns: The middle of each exposure on the rig clock, corrected for latency.
    """

    def __init__(self, kind: StreamKind, segments: list[_StreamSegment], latency_ns: int) -> None:
        self._kind = kind
        self._segments = segments
        index = np.concatenate([segment.index for segment in segments])
        sample_counts = [len(segment.index) for segment in segments]
        segment_indices = np.repeat(range(len(segments)), sample_counts)
        order = np.argsort(index["time_ns"], kind="stable")
        # A copied file, or a node that was started twice, would duplicate every exposure.
        is_same_time = np.diff(index["time_ns"][order]) < _DUPLICATE_TOLERANCE_NS
        is_same_file = np.diff(segment_indices[order]) == 0
        order = order[np.r_[True, ~is_same_time | is_same_file]]
        self._index = index[order]
        self._segment_indices = segment_indices[order]
        self.times_ns: IntArray = self._index["time_ns"] - latency_ns

    @cached_property
    def sensor_details(self) -> dict[str, Any]:
        """The details that were passed to `RecordingWriter.set_sensor_details`."""
        return json.loads(self._segments[0].channel.metadata["sensor"])

    def read(self, index: int) -> ImageArray:
        """Verify and decode sample `index`, or raise `UnreadableImage`."""
        return CODECS[self._kind].decode(self._read_verified_sample(index)[0])

    @property
    def is_reducible(self) -> bool:
        return self._kind == "color"

    def read_half_size(self, index: int) -> ImageArray:
        """Implement `ReducibleStream` for a color stream."""
        return decode_jpeg(self._read_verified_sample(index)[0], cv2.IMREAD_REDUCED_COLOR_2)

    def is_intact(self, index: int) -> bool:
        """Return whether sample `index` matches its checksum, without decoding it."""
        try:
            self._read_verified_sample(index)
        except UnreadableImage:
            logger.debug("Sample %d failed verification", index, exc_info=True)
            return False
        return True

    def read_exposure_ns(self, index: int) -> int:
        """Return the exposure duration of sample `index`, or 0 if the sensor reported none.

        Raises:
            UnreadableImage: The sample is damaged.
        """
        return self._read_verified_sample(index)[1]

    def read_device_time_ns(self, index: int) -> int:
        """Return the timestamp of sample `index` on the sensor's own clock."""
        with self._get_segment(index).path.open("rb", buffering=0) as file:
            file.seek(self._index["offset"][index] - MESSAGE_HEADER.size)
            return MESSAGE_HEADER.unpack(file.read(MESSAGE_HEADER.size))[3]

    def _get_segment(self, index: int) -> _StreamSegment:
        return self._segments[self._segment_indices[index]]

    def _read_verified_sample(self, index: int) -> tuple[memoryview, int]:
        """Return the encoded sample and its exposure in nanoseconds, or raise `UnreadableImage`."""
        _, time_ns, offset, size = self._index[index].item()
        segment = self._get_segment(index)
        try:
            with segment.path.open("rb", buffering=0) as file:
                file.seek(offset)
                message = memoryview(file.read(size))
            return _MESSAGE_DECODERS[segment.channel.metadata["version"]](message, time_ns)
        except OSError as error:
            raise make_unavailable_input_error(segment.path, error) from error
        except ValueError as error:
            raise UnreadableImage(
                f"Sample {index} of {segment.channel.topic} in {segment.path} is damaged. "
                "Restore the file from its node or from a backup."
            ) from error


def list_recording_paths(directory: Path) -> list[Path]:
    """Return the sorted paths of the MCAP files in a take's `directory`."""
    return sorted(directory.glob("[!.]*.mcap"))


def open_recorded_streams(
    directory: Path, source: RecordedSource
) -> dict[str, dict[str, RecordedStream]]:
    """Index all MCAP files of a take.

    Args:
        directory: The take's directory.
        source: The take's source, whose latencies are subtracted from the timestamps.

    Returns:
        The streams by camera name, and then by `StreamKind`.

    Raises:
        PolarrigError: A file has an unsupported format version.
    """
    segments_by_topic: dict[str, list[_StreamSegment]] = defaultdict(list)
    for path in list_recording_paths(directory):
        for segment in _read_segments(path):
            segments_by_topic[segment.channel.topic].append(segment)
    streams: dict[str, dict[str, RecordedStream]] = defaultdict(dict)
    for topic in sorted(segments_by_topic):
        camera, _, kind = topic.rpartition("/")
        if kind in CODECS:
            streams[camera][kind] = RecordedStream(
                cast(StreamKind, kind), segments_by_topic[topic], source.latency_ns.get(camera, 0)
            )
    return dict(streams)


def open_recorded_views(directory: Path, source: RecordedSource) -> dict[str, CameraView]:
    """Group the result of `open_recorded_streams` into one view per camera name.

    Raises:
        PolarrigError: `directory` contains no images, or a file of an unsupported version.
    """
    views = {
        camera: CameraView(
            kind,
            images=streams[kind],
            infrared=streams.get("infrared"),
            body_index=streams.get("body_index"),
            skeletons=streams.get("skeletons"),
        )
        for camera, streams in open_recorded_streams(directory, source).items()
        for kind in get_args(CameraKind)
        if kind in streams
    }
    if not views:
        raise PolarrigError(
            f"{directory} contains no recorded images. Run `polarrig collect`, or restore its "
            ".mcap files from a backup."
        )
    return views


def _read_segments(path: Path) -> list[_StreamSegment]:
    """Return one segment for each stream that has samples in the file."""
    try:
        with path.open("rb") as file:
            channels, index = read_index(file)
    except OSError as error:
        raise make_unavailable_input_error(path, error) from error
    for channel in channels:
        if (version := channel.metadata.get("version")) not in _MESSAGE_DECODERS:
            raise PolarrigError(
                f"{path} has recording format version {version!r}; expected at most {VERSION}. "
                "Move it out of the take, or upgrade polarrig if a newer release wrote it."
            )
    segments = (
        _StreamSegment(path, channel, index[index["channel"] == channel.id]) for channel in channels
    )
    return [segment for segment in segments if len(segment.index)]
