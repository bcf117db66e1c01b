"""A parallel map for CPU-bound Python code, which threads would limit to one core."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from multiprocessing.context import BaseContext
from types import ModuleType
from typing import Any

import cv2
from threadpoolctl import threadpool_limits

from polarrig.errors import PolarrigError

_SLOW_IMPORTS = ("numba", "scipy.spatial", "torch")

_worker_function: Callable[[Any], Any]
"""Set in each worker process by `_initialize_worker`."""


@contextmanager
def open_worker_context(*preloaded_modules: str) -> Iterator[BaseContext]:
    """Provide a context for starting workers that do not import the caller's script.

    Forking this process could copy a lock that one of its threads holds, so on Linux the workers
    are forked from a server. A script needs no `__main__` guard, but cannot pass its own functions
    or classes to a worker.

    Args:
        *preloaded_modules: Modules for the server to import once, if it has not started yet.
    """
    context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    slow_imports = [name for name in _SLOW_IMPORTS if name in sys.modules]
    context.set_forkserver_preload([__name__, *slow_imports, *preloaded_modules])
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")  # Workers import the file that this names.
    try:
        yield context
    finally:
        sys.modules["__main__"] = main_module


@contextmanager
def map_in_processes[T, R](
    function: Callable[[T], R], items: Sequence[T], max_worker_count: int
) -> Iterator[Iterator[R]]:
    """Apply `function` to `items` on all cores, and provide an iterator over the ordered results.

    On exit, items that have not started are cancelled.

    Args:
        function: Pickled once for each worker, so it may hold large data.
        items: The arguments, which are also pickled.
        max_worker_count: The number of workers that repay their start-up, which takes seconds.
            Below 2, the items are processed in this process.

    Raises:
        PolarrigError: If a worker process is killed.
    """
    worker_count = min(max_worker_count, len(items), os.cpu_count() or 1)
    if worker_count < 2:
        with threadpool_limits(1):  # As in a worker, so that BLAS sums in the same order.
            yield map(function, items)
        return
    module_name = getattr(function, "func", function).__module__  # `func` unwraps a partial.
    with ExitStack() as stack:
        try:
            with open_worker_context(module_name) as context:
                pool = ProcessPoolExecutor(worker_count, context, _initialize_worker, (function,))
                stack.callback(pool.shutdown, cancel_futures=True)
                results = pool.map(_run_in_worker, items)
            yield results
        except BrokenProcessPool as error:
            raise PolarrigError(
                f"One of {worker_count} worker processes was killed, usually for lack of memory. "
                "Close other programs, and repeat the command."
            ) from error


def _initialize_worker(function: Callable[[Any], Any]) -> None:
    global _worker_function
    _worker_function = function
    cv2.setNumThreads(1)
    threadpool_limits(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    """End this worker when its parent is killed, so that it releases its file locks."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_in_worker(item: Any) -> Any:
    return _worker_function(item)
