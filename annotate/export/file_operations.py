"""File system operations for exports, which write a very large number of files.

`write_atomically` syncs and renames each file in turn, which would take a tenth of an export's
time. Bulk writes use `write_in_bulk` or `replace_directory` instead.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched
from pathlib import Path

from polarrig.phspd.writer import write_if_changed

_SYNC_THREAD_COUNT = 16
"""The file system commits concurrent syncs in one transaction."""
_FILES_PER_SYNC_JOB = 16


def write_unsynced(path: Path, data: bytes) -> None:
    """Create a file without syncing it. An existing file is replaced atomically instead.

    The caller must sync the file before recording that it is complete.
    """
    try:
        with path.open("xb") as file:
            file.write(data)
    except FileExistsError:
        write_if_changed(path, data)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


@contextmanager
def write_in_bulk() -> Iterator[Callable[[Path, bytes], None]]:
    """Yield a `write_unsynced` whose files are synced in the background, by the block's end."""
    paths: list[Path] = []
    futures: list[Future[None]] = []

    def write_file(path: Path, data: bytes) -> None:
        write_unsynced(path, data)
        paths.append(path)
        if len(paths) == _FILES_PER_SYNC_JOB:
            futures.append(executor.submit(_sync_files, paths.copy()))
            paths.clear()

    with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as executor:
        yield write_file
        _sync_files(paths)
    for future in futures:
        future.result()


def _sync_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb+", buffering=0) as file:
            os.fsync(file.fileno())
            # Otherwise the export would fill the page cache, and every write would need new pages.
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove_path(path: Path) -> None:
    """Delete a file, a symbolic link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


@contextmanager
def replace_directory(path: Path, staging_parent: Path) -> Iterator[Path]:
    """Yield an empty directory in `staging_parent`, which replaces `path` after the block."""
    staging_directory = staging_parent / "partial"
    remove_path(staging_directory)
    staging_directory.mkdir(parents=True)
    yield staging_directory
    paths = filter(Path.is_file, staging_directory.rglob("*"))
    with ThreadPoolExecutor(_SYNC_THREAD_COUNT) as executor:
        list(executor.map(_sync_files, batched(paths, _FILES_PER_SYNC_JOB, strict=False)))
    remove_path(path)
    staging_directory.rename(path)
