"""Local worker processes that communicate through pipes and exit when their parent does."""

import logging
import multiprocessing
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import LifoQueue
from typing import Any

from threadpoolctl import threadpool_info

from polarrig.utils.processes import exit_with_parent

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 3
_MAX_BATCH_SIZE = 8


class ProcessPool:
    """A process pool in which the death of a process affects only the job that it was running.

    Where it is safe, the processes are forked at once, which saves each one importing the program.
    Otherwise, and after its death, a process is spawned when it gets a job.
    """

    def __init__(self, process_count: int) -> None:
        self._workers = [_WorkerProcess() for _ in range(process_count)]
        # Reusing the latest worker spawns the fewest, and finds its caches warm.
        self._idle_workers = LifoQueue[_WorkerProcess]()
        can_fork = _is_fork_safe()
        for worker in self._workers:
            if can_fork:
                worker.start(multiprocessing.get_context("fork"))
            self._idle_workers.put(worker)
        self._dispatch_threads = ThreadPoolExecutor(process_count)

    def __len__(self) -> int:
        return len(self._workers)

    def submit_calls[Result](self, calls: Sequence[Callable[[], Result]]) -> list[Future[Result]]:
        """Schedule picklable `calls`, which must not raise.

        While many remain, a process gets several consecutive calls, so that it continues in the
        take and at the video position that it has open.

        Returns:
            For each call a future, which raises `BrokenExecutor` if every attempt killed a process.
        """
        jobs, start = [(call, Future[Result]()) for call in calls], 0
        while start < len(jobs):
            size = min(max((len(jobs) - start) // (2 * len(self)), 1), _MAX_BATCH_SIZE)
            self._dispatch_threads.submit(self._run_batch, jobs[start : start + size])
            start += size
        return [future for _, future in jobs]

    def close(self) -> None:
        """Stop the processes, and abandon any unfinished jobs."""
        self._dispatch_threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.disable()
        self._dispatch_threads.shutdown()
        for worker in self._workers:
            worker.stop()

    def _run_batch[Result](self, jobs: list[tuple[Callable[[], Result], Future[Result]]]) -> None:
        worker = self._idle_workers.get()
        for call, future in jobs:
            try:
                future.set_result(worker.execute_call(call))
            except Exception as error:
                future.set_exception(error)
        self._idle_workers.put(worker)


class _WorkerProcess:
    """A process that can be restarted. Only `disable` may be called during `execute_call`."""

    def __init__(self) -> None:
        self._process: multiprocessing.process.BaseProcess | None = None
        self._lock, self._is_disabled = threading.Lock(), False

    def start(self, context: Any) -> None:
        with self._lock:
            if self._is_disabled:
                raise BrokenExecutor("The process pool is closed.")
            self._connection, child_connection = context.Pipe()
            with child_connection:
                process = context.Process(target=_serve_calls, args=(child_connection,))
                process.start()
            self._process = process

    def execute_call[Result](self, call: Callable[[], Result]) -> Result:
        """Return the result of `call`, and try again in a new process if the process dies."""
        for _ in range(_MAX_ATTEMPTS):
            if self._process is None:
                self.start(multiprocessing.get_context("spawn"))
            try:
                self._connection.send(call)
                return self._connection.recv()
            except EOFError, ConnectionError:
                logger.info("A worker process died during a job")
                self.stop()
        raise BrokenExecutor(f"A worker process died in each of {_MAX_ATTEMPTS} attempts.")

    def disable(self) -> None:
        """Kill the process, which interrupts any call, and prevent a restart."""
        with self._lock:
            self._is_disabled = True
            if self._process:
                self._process.kill()

    def stop(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
                self._process.join()
                self._connection.close()
                self._process = None


def _is_fork_safe() -> bool:
    """Return whether no other thread can hold a lock, and no CUDA context can exist.

    OpenBLAS's threads do not count, because it stops them before a fork.
    """
    if sys.platform != "linux" or threading.active_count() > 1 or "torch" in sys.modules:
        return False
    openblas_thread_count = sum(
        library["num_threads"] - 1
        for library in threadpool_info()
        if library["internal_api"] == "openblas"
    )
    return len(list(Path("/proc/self/task").iterdir())) <= 1 + openblas_thread_count


def _serve_calls(connection: Connection) -> None:
    """Execute the parent's calls. Leave SIGINT and the output of log records to the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    for name in (None, *logging.root.manager.loggerDict):
        logging.getLogger(name).handlers.clear()
    with suppress(EOFError, ConnectionError):
        while True:
            call = connection.recv()
            connection.send(call())
