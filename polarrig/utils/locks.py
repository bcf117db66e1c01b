"""Inter-process file locks that keep two commands from using one directory at the same time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from polarrig.errors import PolarrigError


@contextmanager
def acquire_lock(path: Path, error_message: str, *, reentrant: bool = False) -> Iterator[None]:
    """Hold an exclusive file lock for the duration of the block, without waiting for it.

    The operating system releases the lock when the process ends, so it is never stale.

    Args:
        path: The lock file.
        error_message: Message of the error to raise if the lock is already held.
        reentrant: Whether the holder may acquire the same lock again.

    Raises:
        PolarrigError: The lock is already held.
    """
    lock = FileLock(path, is_singleton=reentrant)
    try:
        acquired_lock = lock.acquire(blocking=False)
    except Timeout as error:
        raise PolarrigError(error_message) from error
    with acquired_lock:
        yield
