"""The camera views of imported RGB-D recordings, with a cache of each file's index."""

import logging
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from polarrig.errors import PolarrigError, make_missing_footage_error
from polarrig.io.codecs import StreamKind
from polarrig.io.npz import read_npz
from polarrig.io.rgbd.interface import RgbdFile, StreamIndex
from polarrig.take import CameraView, RgbdSource
from polarrig.utils.arrays import ImageArray, IntArray
from polarrig.utils.files import escape_path_component, write_atomically

logger = logging.getLogger(__name__)

RGBD_SUFFIXES = (".mkv", ".bag", ".db3")

_STREAM_KINDS: tuple[StreamKind, ...] = ("color", "depth", "infrared")


@dataclass(frozen=True, eq=False)
class RgbdStream:
    """A `SampleStream` of one kind of image. `rows` is its entry in the file's `StreamIndex`."""

    path: Path
    file: RgbdFile
    kind: StreamKind
    rows: IntArray
    times_ns: IntArray

    def read(self, index: int) -> ImageArray:
        """Decode image `index`, as `SampleStream.read` does."""
        if not self.path.is_file():
            raise make_missing_footage_error(self.path)
        return self.file.read_image(self.kind, self.rows, index)


def open_rgbd_file(path: Path) -> RgbdFile:
    """Return the reader for the suffix of `path`, or raise `PolarrigError` if there is none."""
    # Imported here because capture PCs open studies but have neither PyAV nor rosbags.
    if path.suffix.lower() == ".mkv":
        from polarrig.io.rgbd.matroska import MatroskaRecording

        return MatroskaRecording(path)
    if path.suffix.lower() in RGBD_SUFFIXES:
        from polarrig.io.rgbd.realsense import RealsenseRecording

        return RealsenseRecording(path)
    raise PolarrigError(
        f"{path} is not an RGB-D recording. Give an Azure Kinect's or Orbbec's .mkv file, or a "
        "RealSense's .bag or .db3 file."
    )


def open_rgbd_views(source: RgbdSource, cache_directory: Path | None) -> dict[str, CameraView]:
    """Return the color and the depth view of each recording in `source`, by camera name.

    Args:
        source: The recordings.
        cache_directory: Where their indices are kept between processes, if anywhere.

    Raises:
        PolarrigError: A file is invalid, or is missing and has no cached index.
    """
    views = {}
    for name, recording in source.recordings.items():
        path = Path(recording.path)
        cache_path = cache_directory and cache_directory / f"{escape_path_component(name)}.npz"
        file = open_rgbd_file(path)
        streams = {
            kind: RgbdStream(path, file, kind, rows, rows[:, 0] - recording.start_ns)
            for kind, rows in load_stream_index(path, cache_path).items()
        }
        views[name] = CameraView("color", streams["color"])
        views[recording.depth_camera] = CameraView(
            "depth", streams["depth"], infrared=streams.get("infrared")
        )
    return views


def load_stream_index(path: Path, cache_path: Path | None = None) -> StreamIndex:
    """Return a recording's index, from `cache_path` if the file is unchanged or offline.

    Raises:
        PolarrigError: The file is missing or invalid, or has no color or no depth images.
    """
    signature = None
    if path.is_file():
        status = path.stat()
        signature = status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if cache_path and (index := _read_cached_index(cache_path, signature)):
        return index
    if signature is None:
        raise make_missing_footage_error(path)
    index = _build_stream_index(path, signature)
    if cache_path:
        try:
            with write_atomically(cache_path) as temporary_path:
                arrays = {"signature": np.array(signature)} | index
                np.savez(temporary_path, allow_pickle=False, **arrays)
        except OSError:
            logger.debug("Cannot store the index in %s", cache_path, exc_info=True)
    return index


def _read_cached_index(cache_path: Path, signature: tuple[int, ...] | None) -> StreamIndex:
    """Return the stored index, which is empty if it is missing, damaged or outdated."""
    try:
        arrays = read_npz(cache_path, ("signature", *_STREAM_KINDS))
    except (OSError, ValueError):
        logger.debug("There is no valid index in %s", cache_path)
        return {}
    is_current = signature in (None, tuple(arrays.get("signature", ())))
    return {kind: arrays[kind] for kind in _STREAM_KINDS if is_current and kind in arrays}


@lru_cache(maxsize=64)
def _build_stream_index(path: Path, _signature: tuple[int, ...]) -> StreamIndex:
    """Index the file, without repeated images. `_signature` only invalidates the cache."""
    logger.info("Indexing %s", path)
    index = open_rgbd_file(path).build_index()
    if missing := [kind for kind in _STREAM_KINDS[:2] if kind not in index]:
        raise PolarrigError(
            f"{path} contains no {' or '.join(missing)} images. Copy it again from the capture PC, "
            "or record with both streams enabled."
        )
    return {kind: rows[np.unique(rows[:, 0], return_index=True)[1]] for kind, rows in index.items()}
