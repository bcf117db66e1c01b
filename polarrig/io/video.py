"""Frame-accurate random access to video files. Sequential reads run at the decoder's speed."""

import logging
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np

from polarrig.errors import (
    PolarrigError,
    UnreadableImage,
    make_missing_footage_error,
    make_unavailable_input_error,
)
from polarrig.io.jpeg import decode_checked_jpeg
from polarrig.take import MAX_FRAMES
from polarrig.utils.arrays import ImageArray, IntArray

logger = logging.getLogger(__name__)

MAX_SIDE_PX = 16_384

_ALLOWED_CONTAINERS = "mov,avi,matroska,mpegts,asf,mxf"
"""FFmpeg also opens playlists and scripts, which could reference other files and hosts."""
_START_CODE_CODECS = frozenset({"h264", "hevc", "mpeg4", "mpeg2video"})
"""Their bitstreams avoid runs of zeros, which would emulate a start code."""
_ZEROED_BLOCK = re.compile(rb"\x00" * 32 + rb"[^\x00\x01]")
"""Zeros that end a packet or precede a start code are padding."""
_MAX_RETAINED_FRAME_COUNT = 7
"""A read that skips at most this many frames keeps them, so that stepping back needs no seek."""


@dataclass(frozen=True, eq=False)
class VideoIndex:
    """A video's timing, from one pass over its packets without decoding.

    Attributes:
        timestamps: Sorted presentation timestamps of the frames, in ticks.
        keyframe_timestamps: Sorted presentation timestamps of the keyframes, in ticks.
        tick_ns: The duration of one tick, which is the stream's time base.
        fps: The frame rate according to the header.
        missing_duration_s: How much the header's duration exceeds the actual one. It is 0 unless
            the file is truncated.
    """

    timestamps: IntArray
    keyframe_timestamps: IntArray
    tick_ns: float
    fps: float
    missing_duration_s: float


class VideoStream:
    """A `SampleStream` of a video's frames, rotated and flipped as its metadata specifies.

    Args:
        path: The video file.
        times_ns: The frame times, if known. The file is then not opened until a frame is read.
        track: The index among the file's video streams. For any but the first, assign `index`.
        pixel_format: FFmpeg's name for the format of the decoded frames.
    """

    def __init__(
        self,
        path: Path,
        times_ns: IntArray | None = None,
        *,
        track: int = 0,
        pixel_format: str = "bgr24",
    ) -> None:
        self.path = path
        self._track, self._pixel_format = track, pixel_format
        self._known_times_ns = times_ns
        self._frame_iterator: Iterator[Any] = iter(())
        self._current_frame: Any = None
        self._skipped_frames: deque[list[Any]] = deque(maxlen=2)  # By the last two reads.
        self._damaged_timestamps: set[int] = set()

    @cached_property
    def index(self) -> VideoIndex:
        """The packet index. Raises `PolarrigError` if the file is missing or not a valid video."""
        if not self.path.is_file():
            raise make_missing_footage_error(self.path)
        status = self.path.stat()
        return _build_index(self.path, status.st_size, status.st_mtime_ns)

    @cached_property
    def times_ns(self) -> IntArray:
        """Each frame's time since the first frame."""
        if self._known_times_ns is not None:
            return self._known_times_ns
        timestamps = self._timestamps
        return np.rint((timestamps - timestamps[0]) * self.index.tick_ns).astype(int)

    def read(self, index: int) -> ImageArray:
        """Decode frame `index` in `pixel_format`: by default 8-bit BGR, shape (height, width, 3).

        Raises:
            UnreadableImage: The frame is damaged, is predicted from a damaged frame, or is beyond
                the end of the file.
            PolarrigError: The file is missing, is not a valid video, or has lost frames.
        """
        if (frame := self._find_intact_frame(index)) is None:
            raise UnreadableImage(f"Frame {index} of {self.path} is damaged. Copy the video again.")
        pixels = self._reformatter.reformat(
            frame, format=self._pixel_format, threads=1
        ).to_ndarray()
        return np.ascontiguousarray(_apply_display_matrix(pixels, frame))

    def is_plausible(self, index: int) -> bool:
        """Implement `ScreenableStream`. It decodes the frame, but does not convert its pixels."""
        return self._find_intact_frame(index) is not None

    def _find_intact_frame(self, index: int) -> Any:
        """Return the `av.VideoFrame` at `index`, or None if it cannot be decoded."""
        try:
            return self._decode_frame(index) if index < len(self._timestamps) else None
        except av.FFmpegError:
            logger.debug("Cannot decode frame %d of %s", index, self.path, exc_info=True)
            self._current_frame = None
            return None

    @cached_property
    def _timestamps(self) -> IntArray:
        """The timestamps of a complete video. A lost packet would shift all later frames."""
        timestamps, known_times_ns = self.index.timestamps, self._known_times_ns
        if missing_s := self.index.missing_duration_s:
            raise PolarrigError(
                f"{self.path} is truncated: its last {missing_s:.2f} s are missing. Copy it again "
                "from the camera."
            )
        if known_times_ns is not None and len(timestamps) != len(known_times_ns):
            raise PolarrigError(
                f"{self.path} has {len(timestamps)} frames; expected {len(known_times_ns)}, as "
                "when it was imported. Restore it, or import it as a new take."
            )
        return timestamps

    @cached_property
    def _container(self) -> Any:
        return open_container(self.path)

    @cached_property
    def _reformatter(self) -> Any:
        return av.video.reformatter.VideoReformatter()

    @cached_property
    def _max_frame_ticks(self) -> int:
        return int(np.diff(self.index.timestamps).max(initial=0))

    def _decode_frame(self, index: int) -> Any:
        """Return the `av.VideoFrame` at `index`, or None if it is missing or corrupt."""
        if (timestamp := self._timestamps[index]) in self._damaged_timestamps:
            return None
        retained = (each for each in chain(*self._skipped_frames) if each.pts == timestamp)
        frame = next(retained, None) or self._advance_decoder(timestamp)
        is_intact = frame and not frame.is_corrupt and timestamp not in self._damaged_timestamps
        return frame if is_intact and frame.pts == timestamp else None

    def _advance_decoder(self, timestamp: int) -> Any:
        """Return the first frame at or after `timestamp`, or None if there is none."""
        keyframes = self.index.keyframe_timestamps
        keyframe_index = max(int(np.searchsorted(keyframes, timestamp, side="right")) - 1, 0)
        # No seek is needed from the frame before the keyframe up to the requested frame.
        min_timestamp = keyframes[keyframe_index] - self._max_frame_ticks
        if self._current_frame is None or not min_timestamp <= self._current_frame.pts <= timestamp:
            self._seek_to_keyframe(keyframe_index)
        frames, max_ticks = [], (_MAX_RETAINED_FRAME_COUNT + 1) * self._max_frame_ticks
        is_near = self._current_frame and timestamp - self._current_frame.pts <= max_ticks
        while self._current_frame is not None and self._current_frame.pts < timestamp:
            self._current_frame = next(self._frame_iterator, None)
            frames += [self._current_frame] if is_near else []
        self._skipped_frames.append(frames[:-1])
        return self._current_frame

    def _seek_to_keyframe(self, keyframe_index: int) -> None:
        """Seek to a keyframe, and retry with earlier targets if the container overshoots it."""
        keyframes = self.index.keyframe_timestamps
        nearest_keyframes = keyframes[max(keyframe_index - 2, 0) : keyframe_index + 1][::-1]
        for target in [*nearest_keyframes, min(keyframes[0], 0)]:
            streams = self._container.streams.video
            self._container.seek(int(target), stream=streams[0])  # Only it is sure to have cues.
            frame = self._restart_decoding()
            if frame is not None and frame.pts <= keyframes[keyframe_index]:
                return
        if self._track:  # No seek reaches the frames that precede those of the first stream.
            self._container.close()
            del self._container
            self._restart_decoding()

    def _restart_decoding(self) -> Any:
        """Decode and return the frame at the container's position, or None if there is none."""
        stream = self._container.streams.video[self._track]
        self._frame_iterator = _iterate_frames(stream, self._damaged_timestamps)
        self._current_frame = next(self._frame_iterator, None)
        return self._current_frame


def open_container(path: Path) -> Any:
    """Open a video file with PyAV, or raise `PolarrigError` if it is invalid or too large."""
    try:
        container = av.open(
            str(path.resolve()), container_options={"format_whitelist": _ALLOWED_CONTAINERS}
        )
    except av.FFmpegError as error:
        if isinstance(error, FileNotFoundError | PermissionError):
            raise make_unavailable_input_error(path, error) from error
        raise PolarrigError(
            f"Cannot open {path}: there is no video of a supported format in it, or it was cut "
            "short. Copy it again from the camera, as MP4, MOV, AVI, MKV or MTS."
        ) from error
    with ExitStack() as cleanup:
        cleanup.callback(container.close)
        _configure_decoder(container, path)
        cleanup.pop_all()
    return container


def _configure_decoder(container: Any, path: Path) -> None:
    """Prepare the video decoders, or raise `PolarrigError` if there is no acceptable one."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise PolarrigError(f"{path} contains no decodable video stream. Check the path.")
    for decoder in filter(None, (stream.codec_context for stream in container.streams.video)):
        if max(decoder.width, decoder.height) > MAX_SIDE_PX:
            raise PolarrigError(
                f"{path} is {decoder.width}x{decoder.height}, which is over {MAX_SIDE_PX} pixels "
                "on a side. Scale it down."
            )
        decoder.thread_count = 1  # Callers parallelize over processes instead.
        decoder.options = {"err_detect": "crccheck+explode"}  # By default, errors are concealed.


def _apply_display_matrix(pixels: ImageArray, frame: Any) -> ImageArray:
    """Rotate by a multiple of 90 degrees and flip `pixels`, as a player would show `frame`."""
    if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # The matrix maps row vectors (x, y) from stored to displayed coordinates.
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2]
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        pixels, matrix = pixels.swapaxes(0, 1), matrix[::-1]
    x_step, y_step = np.where(matrix.diagonal() < 0, -1, 1)
    return pixels[::y_step, ::x_step]


def iterate_packets(container: Any, streams: Sequence[Any]) -> Iterator[Any]:
    """Yield the packets of `streams` until the end of the file or the first demuxing error."""
    # A cached reader's generator is closed at exit, when the module's globals are already cleared.
    demuxing_errors = av.FFmpegError, IndexError
    try:
        yield from container.demux(streams)
    except demuxing_errors:
        logger.debug("Demuxing stopped before the end of the file", exc_info=True)


def _iterate_frames(stream: Any, damaged_timestamps: set[int]) -> Iterator[Any]:
    """Yield frames from the container's current position, skipping undecodable packets.

    Args:
        stream: A video stream of an open container.
        damaged_timestamps: Receives the timestamp of each damaged packet, and of the packets that
            follow it up to the next keyframe, since they may be predicted from it.
    """
    keyframe_timestamp, is_damaged, was_damaged = None, False, False
    for packet in iterate_packets(stream.container, [stream]):
        frames, is_intact = _decode_packet(packet)
        if packet.pts is not None:
            if packet.is_keyframe:
                keyframe_timestamp, is_damaged, was_damaged = packet.pts, False, is_damaged
            # After a seek, frames that precede the keyframe fail for lack of their references.
            is_leading = keyframe_timestamp is None or packet.pts < keyframe_timestamp
            is_damaged |= not is_intact and not is_leading
            if is_damaged or (is_leading and (was_damaged or (frames and not is_intact))):
                damaged_timestamps.add(packet.pts)
        yield from (frame for frame in frames if frame.pts is not None)


def _decode_packet(packet: Any) -> tuple[list[Any], bool]:
    """Return the frames that the decoder outputs after `packet`, and whether it is intact."""
    codec = packet.stream.codec_context.name
    try:
        frames = packet.decode()
    except av.FFmpegError:
        logger.debug("Skipping the undecodable packet at pts %s", packet.pts, exc_info=True)
        return [], False
    # Zeros often decode as valid symbols, so the decoder alone misses many zeroed blocks.
    if codec == "mjpeg" and packet.size:
        try:
            decode_checked_jpeg(bytes(packet), reduction=8)
        except ValueError:
            return frames, False
    is_zeroed = codec in _START_CODE_CODECS and packet.size and _ZEROED_BLOCK.search(bytes(packet))
    return frames, not (packet.is_corrupt or is_zeroed)


@lru_cache(maxsize=64)
def _build_index(path: Path, _size_bytes: int, _mtime_ns: int) -> VideoIndex:
    """Index the video at `path`. The other parameters only serve to invalidate the cache."""
    with open_container(path) as container:
        stream = container.streams.video[0]
        validate_frame_count(stream.frames, path)
        packets = [
            (packet.pts, packet.is_keyframe, packet.is_discard, packet.is_corrupt)
            for packet in islice(iterate_packets(container, [stream]), MAX_FRAMES + 1)
            if packet.size and packet.pts is not None
        ]
        validate_frame_count(len(packets), path)  # Not every header has a frame count.
        # A corrupt last packet was truncated. Any other keeps its index, or later ones would shift.
        if packets and packets[-1][-1]:
            packets.pop()
        # A trimmed MP4 keeps the packets back to the previous keyframe, flagged as discarded.
        timestamps = np.unique([pts for pts, _, is_discarded, _ in packets if not is_discarded])
        keyframes = np.unique([pts for pts, is_keyframe, *_ in packets if is_keyframe])
        if not len(timestamps) or not len(keyframes):
            raise PolarrigError(f"{path} contains no frames. Copy it again from the camera.")
        tick_s, fps = float(stream.time_base), float(stream.guessed_rate or 30)
        missing_s = _get_declared_end_s(container, stream) - (timestamps[-1] * tick_s + 1 / fps)
        tolerance_s = max(1.5 / fps, np.diff(timestamps).max(initial=0) * tick_s)
        return VideoIndex(
            timestamps, keyframes, tick_s * 1e9, fps, missing_s if missing_s > tolerance_s else 0.0
        )


def validate_frame_count(frame_count: int, path: Path) -> None:
    """Raise `PolarrigError` if the file at `path` has more than `MAX_FRAMES` frames."""
    if frame_count > MAX_FRAMES:
        raise PolarrigError(f"{path} has over {MAX_FRAMES:,} frames. Split it into several takes.")


def _get_declared_end_s(container: Any, stream: Any) -> float:
    """Return the end time of the video stream according to the header."""
    # For a truncated AVI, FFmpeg scales the duration to the file size but keeps the frame count.
    duration_ticks = stream.frames if container.format.name == "avi" else stream.duration
    if duration_ticks:
        return float((duration_ticks + (stream.start_time or 0)) * stream.time_base)
    # The container's duration includes the audio, which may end after the video.
    audio_margin_s = 1.0 if container.streams.audio else 0.0
    return (container.duration or 0) / av.time_base - audio_margin_s
