"""Forwarding of log records from workers to the parent process's `logging` configuration."""

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from logging.handlers import QueueHandler
from queue import SimpleQueue

_FORWARDED_LOGGERS = ("annotate", "calibration", "fitting", "polarrig")
"""The packages that jobs run. Other libraries are excluded: numba's DEBUG output is very long."""


def get_log_levels() -> dict[str, int]:
    """Return the effective level of each forwarded logger in this process."""
    return {name: logging.getLogger(name).getEffectiveLevel() for name in _FORWARDED_LOGGERS}


@contextmanager
def capture_log_records(levels: Mapping[str, int]) -> Iterator[list[logging.LogRecord]]:
    """Collect the records that the current thread logs in a worker.

    Args:
        levels: The result of `get_log_levels` in the parent process.

    Yields:
        A list that is filled on exit. The records are picklable: their arguments and tracebacks
        are formatted into their messages.
    """
    records: list[logging.LogRecord] = []
    queue = SimpleQueue[logging.LogRecord]()
    handler = QueueHandler(queue)
    # A dask worker runs several jobs at once, each in its own thread.
    thread_id = threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread_id)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
        logging.getLogger(name).addHandler(handler)
    try:
        yield records
    finally:
        for name in levels:
            logging.getLogger(name).removeHandler(handler)
        while not queue.empty():
            records.append(queue.get())


def emit_log_records(records: Iterable[logging.LogRecord]) -> None:
    """Pass a worker's records to the loggers of the same names in this process."""
    for record in records:
        logger = logging.getLogger(record.name)
        if logger.isEnabledFor(record.levelno):
            logger.handle(record)
