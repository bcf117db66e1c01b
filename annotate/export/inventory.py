"""Detect any change to a take's exported files, without reading those that are unchanged."""

import hashlib
import logging
import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from annotate.export.state import ExportState
from polarrig.utils.files import compute_checksum, compute_fingerprint

logger = logging.getLogger(__name__)

_RECORD_NAME = "files"


def record_files(
    state: ExportState, paths: Sequence[Path], checksums: Mapping[str, str] | None = None
) -> None:
    """Record the present contents of a take's files.

    Args:
        state: The take's state.
        paths: The take's files and directories.
        checksums: The SHA-256 of every file under `paths`, by POSIX path relative to the output
            directory. By default, the files are read.
    """
    signature = _compute_stat_signature(paths)
    contents = compute_fingerprint(checksums or _compute_checksums(state.output_directory, paths))
    state.write_record(_RECORD_NAME, (), signature=signature, contents=contents)


def are_files_intact(state: ExportState, paths: Sequence[Path]) -> bool:
    """Return whether `paths` hold exactly what `record_files` recorded.

    The files are read only if their stat signature has changed, which copying them also causes.
    """
    if (record := state.read_record(_RECORD_NAME, ())) is None:
        return False
    try:
        if (signature := _compute_stat_signature(paths)) == record["signature"]:
            return True
        logger.info("Comparing the files of %s with their checksums", state.take_name)
        contents = compute_fingerprint(_compute_checksums(state.output_directory, paths))
    except OSError:
        logger.debug("Cannot read the files of %s", state.take_name, exc_info=True)
        return False
    if is_intact := contents == record["contents"]:
        state.write_record(_RECORD_NAME, (), signature=signature, contents=contents)
    return is_intact


def _compute_stat_signature(paths: Sequence[Path]) -> str:
    """Digest each file's name, size, modification time and change time.

    A tool that restores a file's modification time still advances its change time.
    """
    signature = hashlib.sha256()
    for path in sorted(paths):
        names, values = [], array("q")
        for file in _list_files(path):
            status = file.stat()
            names.append(file.name)
            values.extend((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        signature.update(os.fsencode("/".join([path.parent.name, *names])) + values.tobytes())
    return signature.hexdigest()


def _compute_checksums(root: Path, paths: Sequence[Path]) -> dict[str, str]:
    files = [Path(file) for path in paths for file in _list_files(path)]
    names = (file.relative_to(root).as_posix() for file in files)
    with ThreadPoolExecutor() as executor:
        return dict(zip(names, executor.map(compute_checksum, files), strict=True))


def _list_files(path: Path | os.DirEntry[str]) -> Iterator[Path | os.DirEntry[str]]:
    """Yield `path`, or the files under it. A `DirEntry` is several times faster than a `Path`."""
    if not path.is_dir():
        yield path
        return
    for entry in os.scandir(path):
        if entry.is_dir(follow_symlinks=False):
            yield from _list_files(entry)
        else:
            yield entry
