"""Reading imported videos and image sequences in place, as the camera views of a take."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np

from polarrig.errors import (
    PolarrigError,
    UnreadableImage,
    make_missing_footage_error,
    make_unavailable_input_error,
)
from polarrig.io.images import IMAGE_SUFFIXES, estimate_bit_depth, read_image
from polarrig.io.timestamps import (
    find_timestamp_table,
    parse_name_times_ns,
    read_timestamp_table,
    subtract_start_time,
)
from polarrig.take import MAX_FRAMES, CameraView, FootageSource, SampleStream, estimate_period_ns
from polarrig.utils.arrays import ImageArray, IntArray
from polarrig.utils.files import list_visible_names, make_natural_sort_key, require_utf8

_MIN_FPS, _MAX_FPS = 0.1, 10_000
_BIT_DEPTH_SAMPLE_COUNT = 5
_FPS_TOLERANCE = 0.1


@dataclass(frozen=True, eq=False)
class ImageFileStream:
    """A `SampleStream` with one image file per sample."""

    paths: Sequence[Path]
    times_ns: IntArray

    def read(self, index: int) -> ImageArray:
        """Decode image `index` as 8-bit BGR. 16-bit files are scaled by their true bit depth.

        Raises:
            UnreadableImage: The file is corrupt.
            InputUnavailable: The file cannot be read, or has disappeared since it was listed.
        """
        pixels = self._read_at_stored_depth(index)
        if pixels.dtype == np.uint16:
            bit_depth = max(self._bit_depth, estimate_bit_depth(pixels))
            return (pixels >> (bit_depth - 8)).astype(np.uint8)
        return pixels if pixels.dtype == np.uint8 else read_image(self.paths[index])

    @cached_property
    def _bit_depth(self) -> int:
        """The sensor's bit depth, from several images so that a dark one stays dark."""
        bit_depths = [8]
        for index in np.linspace(0, len(self.paths) - 1, _BIT_DEPTH_SAMPLE_COUNT, dtype=int):
            with suppress(UnreadableImage):
                if (pixels := self._read_at_stored_depth(index)).dtype == np.uint16:
                    bit_depths.append(estimate_bit_depth(pixels))
        return max(bit_depths)

    def _read_at_stored_depth(self, index: int) -> ImageArray:
        try:
            return read_image(self.paths[index], cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
        except UnreadableImage as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise make_unavailable_input_error(self.paths[index], error.__cause__) from error
            raise


@dataclass(frozen=True, eq=False)
class FileSequence:
    """The files of one directory, in natural order.

    Attributes:
        paths: The files.
        numbers: For each file, the rightmost number in its name that increases over the whole
            sequence. If there is no such number, the file's index.
    """

    paths: Sequence[Path]
    numbers: IntArray

    @cached_property
    def frame_numbers(self) -> IntArray:
        """`numbers` if they are a frame counter, and otherwise the files' indices.

        With a frame counter, a missing image does not shift the images after it.
        """
        # Timestamps, or the numbers of every second frame, never differ by 1.
        is_frame_counter = 1 in np.diff(self.numbers)
        return self.numbers if is_frame_counter else np.arange(len(self.paths))

    @cached_property
    def name_times_ns(self) -> IntArray | None:
        """The times that the files' names give, or None if the names are not timestamps."""
        return parse_name_times_ns(self.paths)


def create_footage_source(paths: Mapping[str, Path], fps: float | None = None) -> FootageSource:
    """Describe videos or image directories, by camera name, with any timestamps that they have.

    Args:
        paths: The footage.
        fps: A constant rate that the user gave. Timestamps are ignored unless they have this rate.

    Raises:
        PolarrigError: An image directory is not a valid sequence, or the table is malformed.
    """
    source = FootageSource(paths={camera: require_utf8(path) for camera, path in paths.items()})
    sequences = _list_image_sequences(paths).values()
    if table := find_timestamp_table(paths):
        _require_row_per_frame(table, paths)
    timestamped = source.model_copy(
        update={
            "timestamp_table": table and require_utf8(table),
            "timestamped_names": bool(sequences)
            and all(sequence.name_times_ns is not None for sequence in sequences),
        }
    )
    if fps and timestamped != source:
        views = open_footage_views(timestamped).values()
        rates = np.array([1e9 / estimate_period_ns(view.images.times_ns) for view in views])
        if np.abs(rates / fps - 1).min() > _FPS_TOLERANCE:
            return source
    return timestamped


def _require_row_per_frame(table: Path, videos: Mapping[str, Path]) -> None:
    from polarrig.io.video import VideoStream

    for camera, times_ns in read_timestamp_table(table, videos).items():
        if (frame_count := len(VideoStream(videos[camera]).times_ns)) != len(times_ns):
            raise PolarrigError(
                f"{table} has {len(times_ns)} rows for {videos[camera].name}, which has "
                f"{frame_count} frames. If the video was trimmed, move the table away."
            )


def _list_image_sequences(paths: Mapping[str, Path]) -> dict[str, FileSequence]:
    return {
        camera: list_file_sequence(path, IMAGE_SUFFIXES)
        for camera, path in paths.items()
        if path.is_dir()
    }


def _open_timestamped_images(sequences: Mapping[str, FileSequence]) -> dict[str, ImageFileStream]:
    """Order each sequence by the times in its names, which need not sort naturally."""
    paths, times_ns = {}, {}
    for camera, sequence in sequences.items():
        if (name_times_ns := sequence.name_times_ns) is None:
            raise PolarrigError(
                f"The names in {sequence.paths[0].parent} are not all timestamps, as they were "
                "when it was imported. Remove the files that were added, or restore the names."
            )
        order = np.argsort(name_times_ns)
        paths[camera], times_ns[camera] = [sequence.paths[i] for i in order], name_times_ns[order]
    return {
        camera: ImageFileStream(paths[camera], camera_times_ns)
        for camera, camera_times_ns in subtract_start_time(times_ns).items()
    }


def open_footage_views(source: FootageSource) -> dict[str, CameraView]:
    """Open the videos and image directories of `source`, and return their views by camera name.

    Raises:
        PolarrigError: An image directory is not a valid sequence. Videos are opened lazily.
    """
    paths = {camera: Path(path) for camera, path in source.paths.items()}
    sequences, table = _list_image_sequences(paths), source.timestamp_table
    timestamped_images = _open_timestamped_images(sequences) if source.timestamped_names else {}
    video_times_ns = (read_timestamp_table(Path(table), paths) if table else {}) | {
        camera: compute_frame_times_ns(np.arange(frame_count), fps)
        for camera, (frame_count, fps) in source.constant_rate_videos.items()
    }
    streams: dict[str, SampleStream[ImageArray]] = {}
    for camera, path in paths.items():
        if camera in timestamped_images:
            streams[camera] = timestamped_images[camera]
        elif sequence := sequences.get(camera):
            # Sequences with the same last number share a counter, even if one starts later.
            first_frame = min(
                other.frame_numbers[0]
                for other in sequences.values()
                if other.frame_numbers[-1] == sequence.frame_numbers[-1]
            )
            times_ns = compute_frame_times_ns(sequence.frame_numbers - first_frame, source.fps)
            streams[camera] = ImageFileStream(sequence.paths, times_ns)
        elif camera not in source.constant_rate_videos and not path.is_file():
            raise make_missing_footage_error(path)
        else:
            # Imported here because capture PCs open studies but do not have PyAV installed.
            from polarrig.io.video import VideoStream

            streams[camera] = VideoStream(path, video_times_ns.get(camera))
    return {camera: CameraView("color", stream) for camera, stream in streams.items()}


def validate_fps(fps: float) -> None:
    """Raise `PolarrigError` unless `fps` is a plausible frame rate."""
    if not _MIN_FPS <= fps <= _MAX_FPS:
        raise PolarrigError(
            f"Invalid frame rate {fps}; expected {_MIN_FPS} to {_MAX_FPS:,}. Give --fps in frames "
            "per second, such as 30."
        )


def compute_frame_times_ns(frames: IntArray, fps: float) -> IntArray:
    """Return the int64 times of the frame numbers `frames` at a constant rate, from 0."""
    return np.rint(frames * (1e9 / fps)).astype(np.int64)


def list_visible_paths(directory: Path) -> list[Path]:
    """List the entries of `directory` in natural order, without hidden files.

    Raises:
        PolarrigError: There are more than `MAX_FRAMES` entries.
    """
    if len(names := list_visible_names(directory)) > MAX_FRAMES:
        raise PolarrigError(
            f"{directory} contains over {MAX_FRAMES:,} files ({len(names):,}). Split it into "
            "several takes."
        )
    return [directory / name for name in sorted(names, key=make_natural_sort_key)]


def contains_file_type(directory: Path, suffixes: frozenset[str]) -> bool:
    """Return whether `directory` exists and has an entry with one of the lower-case `suffixes`."""
    names = list_visible_names(directory) if directory.is_dir() else []
    return any(name.lower().endswith(tuple(suffixes)) for name in names)


def list_file_sequence(directory: Path, suffixes: frozenset[str]) -> FileSequence:
    """List and number the files in `directory` that have one of the lower-case `suffixes`.

    Raises:
        PolarrigError: The directory is missing, has no such files, or has a file that does not
            follow the naming pattern of the others.
    """
    if not directory.is_dir():
        raise make_missing_footage_error(directory)
    return _scan_file_sequence(directory, suffixes, directory.stat().st_mtime_ns)


@lru_cache(maxsize=64)  # Each chunk of a long take reopens the directory.
def _scan_file_sequence(directory: Path, suffixes: frozenset[str], _mtime_ns: int) -> FileSequence:
    """Scan `directory`. `_mtime_ns` only serves to invalidate the cache."""
    paths = [path for path in list_visible_paths(directory) if path.suffix.lower() in suffixes]
    if not paths:
        raise PolarrigError(
            f"{directory} contains no {', '.join(sorted(suffixes))} files. Give the directory of "
            "one camera."
        )
    numbers_from_right = (re.findall(r"\d+", path.stem)[::-1] for path in paths)
    for digit_strings in zip(*numbers_from_right, strict=False):
        numbers = np.array(digit_strings, float)
        if numbers[-1] < 2**31 and (np.diff(numbers) > 0).all():
            return FileSequence(paths, numbers.astype(np.int64))
    _validate_name_pattern(paths)
    return FileSequence(paths, np.arange(len(paths)))


def _validate_name_pattern(paths: Sequence[Path]) -> None:
    """Reject a file, such as a copy or thumbnail, that would shift all later frames."""
    patterns = [re.sub(r"\d+", "N", path.name.lower()) for path in paths]
    ((common_pattern, count),) = Counter(patterns).most_common(1)
    if max(len(paths) / 2, 2) <= count < len(paths):
        outlier = next(
            path for path, pattern in zip(paths, patterns, strict=True) if pattern != common_pattern
        )
        raise PolarrigError(
            f"{outlier} does not fit the naming pattern of the other files, such as "
            f"{paths[patterns.index(common_pattern)].name}. Move it elsewhere, or rename it."
        )
