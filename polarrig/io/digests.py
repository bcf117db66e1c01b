"""Digests of the complete contents of files, memoized so that unchanged files are not reread.

A digest depends on contents alone, so copying a file preserves it. It is reused for as long as the
stat signature is the same: the size, inode, modification time and change time of each file. A tool
that restores a file's modification time still advances its change time.
"""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

import xxhash

from polarrig.utils.files import write_text

logger = logging.getLogger(__name__)

DigestAlgorithm = Literal["sha256", "xxh3"]
"""SHA-256 is for comparison with stored checksums. XXH3 is ten times as fast."""

_HASH_CONSTRUCTORS: dict[DigestAlgorithm, Callable[[], Any]] = {
    "sha256": hashlib.sha256,
    "xxh3": xxhash.xxh3_128,
}
_FINE_TIMESTAMP_RESOLUTION_NS = 20_000_000
_COARSE_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
"""For file systems that store whole seconds, such as FAT."""


class DigestCache:
    """The memoized digests of one take's files, by name.

    Args:
        path: The JSON file that stores them. It may be missing, damaged or read-only.
        refresh: Whether to read every file again, which detects decay of the storage medium.
    """

    def __init__(self, path: Path, *, refresh: bool = False) -> None:
        self._path, self._refresh = path, refresh
        self._entries: dict[str, tuple[str, str]] = {}
        try:
            stored = json.loads(path.read_bytes()).items()
            self._entries = {name: (signature, digest) for name, (signature, digest) in stored}
        except (OSError, ValueError, TypeError, AttributeError):
            logger.debug("There are no memoized digests in %s", path)

    def compute_digest(
        self, name: str, paths: Sequence[str], algorithm: DigestAlgorithm = "xxh3"
    ) -> str:
        """Return the digest of one file's bytes, or of several files' base names and bytes.

        Args:
            name: The key under which the digest is memoized.
            paths: The files, in a reproducible order.
            algorithm: The hash function.

        Raises:
            OSError: A file cannot be read.
        """
        signature, is_settled = _compute_stat_signature(paths, algorithm)
        stored_signature, digest = self._entries.get(name, ("", ""))
        if self._refresh or signature != stored_signature:
            logger.debug("Computing the digest of %s from %d files", name, len(paths))
            digest = _hash_files(paths, algorithm)
            self._store_entry(name, signature if is_settled else "", digest)
        return digest

    def add_checksum(self, path: Path, checksum: str) -> None:
        """Memoize, under its base name, the SHA-256 of a file that has just been verified."""
        self._store_entry(path.name, _compute_stat_signature([str(path)], "sha256")[0], checksum)

    def get_last_digest(self, name: str) -> str:
        """Return the digest that was last computed for `name`, or "" if there is none."""
        return self._entries.get(name, ("", ""))[1]

    def _store_entry(self, name: str, signature: str, digest: str) -> None:
        if self._entries.get(name) == (signature, digest):
            return
        self._entries[name] = signature, digest
        try:
            write_text(self._path, json.dumps(self._entries))
        except OSError:
            logger.debug("Cannot store the digests in %s", self._path, exc_info=True)


def _compute_stat_signature(paths: Sequence[str], algorithm: DigestAlgorithm) -> tuple[str, bool]:
    """Return the signature, and whether any further write to the files would change it.

    A write within the timestamp resolution of the previous one leaves the timestamps unchanged.
    """
    signature, changed_ns = xxhash.xxh3_128(algorithm.encode()), 0
    for path in paths:  # Strings, because `Path` objects would triple the time per file.
        status = os.stat(path)  # noqa: PTH116
        values = (path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        signature.update(ascii(values).encode())
        changed_ns = max(changed_ns, status.st_ctime_ns)
    has_fraction = changed_ns % 10**9 > 0
    margin_ns = _FINE_TIMESTAMP_RESOLUTION_NS if has_fraction else _COARSE_TIMESTAMP_RESOLUTION_NS
    return signature.hexdigest(), abs(time.time_ns() - changed_ns) > margin_ns


def _hash_files(paths: Sequence[str], algorithm: DigestAlgorithm) -> str:
    create_hash = _HASH_CONSTRUCTORS[algorithm]
    combined = create_hash()
    for path in map(Path, paths):
        with path.open("rb", buffering=0) as file:
            digest = hashlib.file_digest(file, create_hash).hexdigest()
        if len(paths) == 1:
            return digest
        combined.update(os.fsencode(f"{path.name}/{digest}"))
    return combined.hexdigest()
