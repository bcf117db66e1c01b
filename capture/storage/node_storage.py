"""The recordings on a node's disk, and the master's requests for them.

The layout is `<root>/<node>/<recording ID>/<node>-<part>.mcap`. A recording gets a new part when
the node restarts, or resumes after a write error.
"""

import logging
import shutil
from functools import lru_cache
from pathlib import Path

from capture.network.messages import StorageReply, StorageRequest, sanitize_text
from polarrig.errors import PolarrigError
from polarrig.recording import open_recorded_streams
from polarrig.take import RecordedSource
from polarrig.utils.files import compute_checksum

logger = logging.getLogger(__name__)

CHUNK_BYTES = 2**20
"""The size of the reply to one `read` request."""

type StreamTimes = dict[str, dict[str, list[int]]]
"""Frame timestamps in nanoseconds, by camera name and stream kind."""


def format_part_filename(node: str, part: int) -> str:
    """Return a part's file name.

    It is the same on the node and in the study, so that files can also be copied by hand.
    """
    return f"{node}-{part}.mcap"


def read_stream_times(directory: Path, source: RecordedSource) -> StreamTimes:
    """Read the timestamps of all frames in `directory`, corrected by the latencies in `source`."""
    return {
        camera: {kind: stream.times_ns.tolist() for kind, stream in streams.items()}
        for camera, streams in open_recorded_streams(directory, source).items()
    }


class NodeStorage:
    """The directory `root / node`, which holds all the recordings of one node."""

    def __init__(self, root: Path, node: str) -> None:
        self._node = node
        self._directory = root / node
        self._directory.mkdir(parents=True, exist_ok=True)

    @property
    def free_bytes(self) -> int:
        """The free disk space, or 0 if the disk has been disconnected."""
        try:
            return shutil.disk_usage(self._directory).free
        except OSError:
            logger.debug("Cannot read the free space of %s", self._directory, exc_info=True)
            return 0

    def allocate_part_path(self, recording_id: str) -> Path:
        """Return the path of the recording's next part, without creating the file."""
        last_part = max(self._read_part_sizes(recording_id), default=0)
        return self._get_part_path(recording_id, last_part + 1)

    def handle_request(self, request: StorageRequest) -> tuple[StorageReply, bytes]:
        """Execute `request`, and return the reply and its blob. A failure sets `reply.error`."""
        try:
            return self._execute_request(request)
        except (OSError, ValueError, PolarrigError) as error:
            logger.debug("Request failed: %r", request, exc_info=True)
            return StorageReply(error=sanitize_text(error)), b""

    def _execute_request(self, request: StorageRequest) -> tuple[StorageReply, bytes]:
        path = self._get_part_path(request.recording, request.part)
        match request.action:
            case "times":
                return StorageReply(times_ns=read_stream_times(path.parent, RecordedSource())), b""
            case "sizes":
                return StorageReply(sizes=self._read_part_sizes(request.recording)), b""
            case "checksum":
                return StorageReply(checksum=_get_checksum(path)), b""
            case "read":
                with path.open("rb") as file:
                    file.seek(request.offset)
                    return StorageReply(), file.read(CHUNK_BYTES)
            case "delete":
                _delete_verified_part(path, request.checksum)
                return StorageReply(), b""

    def _get_part_path(self, recording_id: str, part: int) -> Path:
        return self._directory / recording_id / format_part_filename(self._node, part)

    def _read_part_sizes(self, recording_id: str) -> dict[int, int]:
        """Return file sizes in bytes by part number."""
        return {
            int(part): path.stat().st_size
            for path in (self._directory / recording_id).glob(f"{self._node}-*.mcap")
            if (part := path.stem.rpartition("-")[2]).isdecimal()
        }


def _delete_verified_part(path: Path, expected_checksum: str) -> None:
    if (checksum := _get_checksum(path)) != expected_checksum:
        raise PolarrigError(
            f"{path.name} differs from the master's copy: its SHA-256 starts with "
            f"{checksum[:12]}; expected {expected_checksum[:12]}"
        )
    path.unlink()
    logger.info("Deleted %s", path)
    if not any(path.parent.iterdir()):
        path.parent.rmdir()


def _get_checksum(path: Path) -> str:
    return _compute_cached_checksum(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=16)
def _compute_cached_checksum(path: Path, _modified_ns: int) -> str:
    """Compute the checksum of `path`. The modification time is only part of the cache key."""
    return compute_checksum(path)
