"""Resumable, checksum-verified download of recording files from the nodes."""

import logging
import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from capture.master.server import MasterServer, NodeError, PendingReply
from capture.network.messages import StorageRequest
from capture.storage.node_storage import CHUNK_BYTES, format_part_filename
from capture.storage.take_log import TakeLog
from polarrig.utils.files import compute_checksum
from polarrig.utils.progress import show_progress_bar

logger = logging.getLogger(__name__)

_MAX_PARALLEL_FILES = 4
_MAX_PENDING_CHUNKS = 4
_DOWNLOAD_ATTEMPTS = 2


@dataclass(frozen=True)
class RemoteFile:
    """One part of a recording on a node's disk."""

    master: MasterServer
    node: str
    recording_id: str
    part: int
    size_bytes: int

    @property
    def name(self) -> str:
        return format_part_filename(self.node, self.part)

    @property
    def chunk_count(self) -> int:
        return len(range(0, self.size_bytes, CHUNK_BYTES))

    def fetch_checksum(self) -> str:
        """Return the SHA-256 that the node computes for the file."""
        reply, _ = self._send_request(action="checksum")()
        return reply.checksum

    def request_chunk(self, offset: int) -> PendingReply:
        """Request the chunk at the byte `offset`, without waiting for it."""
        return self._send_request(action="read", offset=offset)

    def delete(self, checksum: str) -> None:
        """Delete the file from its node, or raise `NodeError` if it does not match `checksum`."""
        self._send_request(action="delete", checksum=checksum)()

    def _send_request(self, **fields: object) -> PendingReply:
        fields = {"recording": self.recording_id, "part": self.part, **fields}
        return self.master.send_request(self.node, StorageRequest.model_validate(fields))


def download_files(files: Sequence[RemoteFile], directory: Path, log: TakeLog) -> dict[str, str]:
    """Download `files` in parallel, resuming partial downloads and keeping valid copies.

    Args:
        files: The files to download.
        directory: The take's directory in the study.
        log: The take's log. Its checksums take precedence over those that the nodes report, so
            that a file that was corrupted on its node never replaces a valid copy.

    Returns:
        The verified checksums by file name.

    Raises:
        NodeError: If a node disconnects or fails, or a file repeatedly fails verification.
    """
    chunk_count = sum(file.chunk_count for file in files)
    cancelled = Event()
    with (
        show_progress_bar(f"{log.name} (MB)", chunk_count) as advance,
        ThreadPoolExecutor(_MAX_PARALLEL_FILES) as executor,
    ):

        def download_and_verify(file: RemoteFile) -> tuple[str, str]:
            checksum = log.checksums.get(file.name) or file.fetch_checksum()
            _download_file(file, checksum, directory, advance, cancelled)
            return file.name, checksum

        try:
            return dict(executor.map(download_and_verify, files))
        except KeyboardInterrupt:
            cancelled.set()
            raise


def _download_file(
    file: RemoteFile,
    expected_checksum: str,
    directory: Path,
    advance: Callable[[int], None],
    cancelled: Event,
) -> None:
    path, partial_path = directory / file.name, directory / f".{file.name}.partial"
    # The file may have been downloaded before, or copied by hand.
    if path.exists() and compute_checksum(path) == expected_checksum:
        advance(file.chunk_count)
        return
    logger.info("Downloading %s (%d bytes) from %s", file.name, file.size_bytes, file.node)
    for _attempt in range(_DOWNLOAD_ATTEMPTS):
        _append_missing_chunks(file, partial_path, advance, cancelled)
        if compute_checksum(partial_path) == expected_checksum:
            partial_path.replace(path)
            return
        partial_path.unlink()
    raise NodeError(
        f"{file.name} failed its checksum in {_DOWNLOAD_ATTEMPTS} downloads. "
        "Check the disks and memory of both PCs."
    )


def _append_missing_chunks(
    file: RemoteFile, path: Path, advance: Callable[[int], None], cancelled: Event
) -> None:
    with path.open("ab") as output:
        advance(output.tell() // CHUNK_BYTES)
        offsets = deque(range(output.tell(), file.size_bytes, CHUNK_BYTES))
        pending_replies: deque[PendingReply] = deque()
        while offsets or pending_replies:
            if cancelled.is_set():
                raise NodeError(f"The download of {file.name} was interrupted.")
            while offsets and len(pending_replies) < _MAX_PENDING_CHUNKS:
                pending_replies.append(file.request_chunk(offsets.popleft()))
            _, chunk = pending_replies.popleft()()
            output.write(chunk)
            advance(1)
        output.flush()
        os.fsync(output.fileno())
