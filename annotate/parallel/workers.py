"""A pool that runs independent jobs in this process, in local processes or on a dask cluster."""

import logging
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Self

import cv2
from threadpoolctl import threadpool_limits

from annotate.parallel.allocator import retain_freed_memory
from annotate.parallel.log_forwarding import capture_log_records, emit_log_records, get_log_levels
from annotate.parallel.processes import ProcessPool
from polarrig.errors import PolarrigError, format_os_error
from polarrig.utils.progress import show_progress_bar

if TYPE_CHECKING:
    from distributed import Client, Future

logger = logging.getLogger(__name__)

_SCHEDULER_TIMEOUT_S = 10
_WORKER_POLL_INTERVAL_S = 1.0
_WORKER_RESTART_TIMEOUT_S = 30.0
_WORKERS_KILLED_MESSAGE = (
    "The job killed every worker that ran it. Check the available memory, and in a script, that "
    'the call is under `if __name__ == "__main__":`.'
)


@dataclass(frozen=True)
class JobOutcome[Job, Result]:
    """A job with either its result or its error message."""

    job: Job
    """The object that was submitted, not a worker's copy of it."""
    result: Result | None = None
    error: str | None = None
    """The cause and the remedy, if the job failed. The traceback is logged at DEBUG."""


@dataclass(frozen=True)
class _WorkerResponse[Result]:
    """What a worker sends to the parent process after a job."""

    result: Result | None
    error: str | None
    log_records: list[logging.LogRecord]


class WorkerPool:
    """A context manager that runs jobs. Processes start only when there are several jobs.

    A worker's log records, including the tracebacks of failed jobs, are emitted in the parent
    process when their job finishes.

    Args:
        worker_count: The number of local workers; by default one for each core.
        scheduler: The address of a dask scheduler to use instead. Its workers must see the study
            at the same path.

    Raises:
        PolarrigError: Both arguments are given.
    """

    def __init__(self, worker_count: int | None = None, scheduler: str | None = None) -> None:
        if worker_count is not None and scheduler is not None:
            raise PolarrigError(
                f"Received both workers={worker_count} and scheduler={scheduler!r}, but a "
                "scheduler has its own workers. Leave out --workers."
            )
        self._worker_count, self._scheduler = worker_count, scheduler
        self._process_pool: ProcessPool | None = None
        self._client: Client | None = None
        self._has_had_workers = False
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def run_jobs[Job, Result](
        self, description: str, function: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> Iterator[JobOutcome[Job, Result]]:
        """Call `function` on each job, and yield the outcomes in order of completion.

        A failed job stops no other job. A job runs again if its worker dies.

        Args:
            description: The label of the progress bar.
            function: A picklable, idempotent function.
            jobs: Its picklable arguments.

        Raises:
            PolarrigError: The dask cluster is unreachable or cannot run the jobs.
        """
        if not jobs:
            return
        logger.info("%s: %d jobs", description, len(jobs))
        if self._scheduler:
            outcomes = self._run_on_cluster(function, jobs)
        elif self._worker_count == 1 or (len(jobs) == 1 and self._process_pool is None):
            outcomes = (_execute_job(function, job) for job in jobs)
        else:
            # The pool starts first, because the progress bar's thread would prevent forking.
            outcomes = _run_in_processes(self._get_process_pool(), function, jobs)
        with show_progress_bar(description, len(jobs)) as advance_progress:
            for outcome in outcomes:
                advance_progress(1)
                yield outcome

    @contextmanager
    def run_in_background[Job](
        self, function: Callable[[Job], object], jobs: Sequence[Job]
    ) -> Iterator[None]:
        """Run optional jobs during the block, if that leaves one of the started processes free.

        Their results, errors and log records are discarded, so they are useful only to fill a
        cache. Leaving the block waits for them.
        """
        pool, submitted = self._process_pool, []
        if pool and len(jobs) < len(pool):
            submitted = _submit_jobs(pool, function, jobs)
        yield
        futures.wait(submitted)

    def _run_on_cluster[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job]
    ) -> Iterator[JobOutcome[Job, Result]]:
        from distributed import KilledWorker

        client, log_levels = self._get_client(), get_log_levels()
        # With equal priorities jobs run in any order, and no take would finish before the end.
        pending = {
            client.submit(
                _execute_in_worker, function, job, log_levels, pure=False, priority=-index
            ): job
            for index, job in enumerate(jobs)
        }
        for future in self._iterate_completed(list(pending)):
            job = pending.pop(future)
            try:
                yield _unpack_response(job, future.result())
            except KilledWorker:
                logger.debug("A job killed its dask workers", exc_info=True)
                yield JobOutcome(job, error=_WORKERS_KILLED_MESSAGE)
            except Exception as error:  # A cluster failure: a job's own error is in its response.
                raise PolarrigError(
                    f"The workers failed ({error!r}). Check that the scheduler is running and that "
                    "each worker has this version of polarrig. Run the command again to resume."
                ) from error

    def _iterate_completed(self, dask_futures: Collection[Future]) -> Iterator[Future]:
        """Yield futures as they finish. Dask itself would wait forever without workers."""
        completed: SimpleQueue[Future] = SimpleQueue()
        self._wait_for_workers()
        for future in dask_futures:
            future.add_done_callback(completed.put)
        remaining_count = len(dask_futures)
        while remaining_count:
            try:
                yield completed.get(timeout=_WORKER_POLL_INTERVAL_S)
                remaining_count -= 1
            except Empty:
                self._wait_for_workers()

    def _wait_for_workers(self) -> None:
        """Return once the cluster has a worker. The first has no timeout: it may be queued.

        Raises:
            PolarrigError: The last worker has died and none replaces it, or the scheduler is gone.
        """
        if not self._count_workers():
            logger.warning("The scheduler at %s has no workers. Waiting for one.", self._scheduler)
            deadline_s = time.monotonic() + _WORKER_RESTART_TIMEOUT_S
            while not self._count_workers():
                if self._has_had_workers and time.monotonic() > deadline_s:
                    raise PolarrigError(
                        f"The last worker at {self._scheduler} died, and none joined within "
                        f"{_WORKER_RESTART_TIMEOUT_S:g} s. Check the workers' logs and memory, "
                        "start them again, and run the command again to resume."
                    )
                time.sleep(_WORKER_POLL_INTERVAL_S)
        self._has_had_workers = True

    def _count_workers(self) -> int:
        try:
            return len(self._get_client().nthreads())
        except (
            OSError,
            RuntimeError,
            AttributeError,
        ) as error:
            raise PolarrigError(
                f"The scheduler at {self._scheduler} no longer answers. Start it again, and run "
                "the command again to resume."
            ) from error

    def _get_process_pool(self) -> ProcessPool:
        if self._process_pool is None:
            from dask.system import CPU_COUNT  # Unlike `os.cpu_count`, it obeys container limits.

            pool = ProcessPool(self._worker_count or CPU_COUNT)
            self._process_pool = self._resources.enter_context(closing(pool))
        return self._process_pool

    def _get_client(self) -> Client:
        from distributed import Client

        if self._client is None:
            try:
                client = Client(self._scheduler, timeout=_SCHEDULER_TIMEOUT_S)
            except (OSError, ValueError) as error:
                raise PolarrigError(
                    f"No scheduler answers at {self._scheduler}. Start one with `dask scheduler` "
                    "and pass the address that it prints."
                ) from error
            self._client = self._resources.enter_context(client)
        return self._client


def _submit_jobs[Job, Result](
    pool: ProcessPool, function: Callable[[Job], Result], jobs: Sequence[Job]
) -> list[futures.Future[_WorkerResponse[Result]]]:
    levels = get_log_levels()
    return pool.submit_calls([partial(_execute_in_worker, function, job, levels) for job in jobs])


def _run_in_processes[Job, Result](
    pool: ProcessPool, function: Callable[[Job], Result], jobs: Sequence[Job]
) -> Iterator[JobOutcome[Job, Result]]:
    pending = dict(zip(_submit_jobs(pool, function, jobs), jobs, strict=True))
    for future in futures.as_completed(pending):
        job = pending.pop(future)
        try:
            yield _unpack_response(job, future.result())
        except futures.BrokenExecutor:
            logger.debug("A job killed its worker processes", exc_info=True)
            yield JobOutcome(job, error=_WORKERS_KILLED_MESSAGE)


def _execute_job[Job, Result](
    function: Callable[[Job], Result], job: Job
) -> JobOutcome[Job, Result]:
    retain_freed_memory()
    # One thread for each job: the jobs already occupy the cores, and floating-point sums then
    # round identically on every worker.
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        try:
            return JobOutcome(job, function(job))
        except Exception as error:
            logger.debug("A job failed", exc_info=True)
            return JobOutcome(job, error=_format_job_error(error))


def _format_job_error(error: Exception) -> str:
    if isinstance(error, PolarrigError):
        return str(error)
    if isinstance(error, OSError):
        return format_os_error(error)
    stack_frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"{error!r} in {Path(stack_frame.filename).name}, line {stack_frame.lineno}. This is a bug "
        "in polarrig: please report it, with the traceback that --debug shows."
    )


def _execute_in_worker[Job, Result](
    function: Callable[[Job], Result], job: Job, log_levels: Mapping[str, int]
) -> _WorkerResponse[Result]:
    with capture_log_records(log_levels) as log_records:
        outcome = _execute_job(function, job)
    return _WorkerResponse(outcome.result, outcome.error, log_records)


def _unpack_response[Job, Result](
    job: Job, response: _WorkerResponse[Result]
) -> JobOutcome[Job, Result]:
    emit_log_records(response.log_records)
    return JobOutcome(job, response.result, response.error)
