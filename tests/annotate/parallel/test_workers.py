"""The worker pool isolates failures, forwards log records, and leaves no process behind."""

import logging
import os
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from annotate.parallel import workers
from annotate.parallel.workers import WorkerPool
from polarrig import PolarrigError, import_videos


def test_a_job_that_kills_its_workers_fails_alone():
    signals = [signal.SIGWINCH, signal.SIGKILL, signal.SIGWINCH, signal.SIGWINCH]
    with WorkerPool(2) as pool:
        outcomes = list(pool.run_jobs("", signal.raise_signal, signals))
    assert sorted(outcome.job for outcome in outcomes) == sorted(signals)
    (failure,) = (outcome for outcome in outcomes if outcome.error)
    assert failure.job == signal.SIGKILL and "killed every worker" in failure.error


SCHEDULING_SCRIPT = """
import os, sys
from pathlib import Path
from annotate.parallel.workers import WorkerPool

def get_process_id(job):
    return os.getpid()

with WorkerPool(2) as pool:
    outcomes = pool.run_jobs("", get_process_id, range(16))
    process_ids = {outcome.job: outcome.result for outcome in outcomes}
    assert len({process_ids[job] for job in range(4)} - {os.getpid()}) == 1
    with pool.run_in_background(Path.mkdir, [Path(sys.argv[1], "started")]):
        pass
    with pool.run_in_background(Path.mkdir, [Path(sys.argv[1], name) for name in "ab"]):
        pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems spawn their workers.")
def test_forked_workers_take_consecutive_jobs_and_background_jobs_only_if_idle(tmp_path):
    """A spawned worker could not import the script's function."""
    subprocess.run([sys.executable, "-c", SCHEDULING_SCRIPT, tmp_path], check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["started"]


OPEN_VIDEO_SCRIPT = """
import sys, zlib
from annotate.parallel.workers import WorkerPool
from annotate.storage.takes import TakeHandle
from polarrig import Study

study = Study.open(sys.argv[1])
handle = TakeHandle.from_study(study, study.take_names()[0])

def read_frame(frame):
    return id(handle.loaded.views), zlib.crc32(handle.loaded.image("cam_03", frame).pixels)

with WorkerPool(2) as pool:
    list(pool.run_jobs("", read_frame, [0]))
    take, frames = handle.loaded, [4, 8, 12, 16]
    results = {outcome.job: outcome.result for outcome in pool.run_jobs("", read_frame, frames)}
    for frame in frames:
        assert results[frame][0] != id(take.views) and results[frame][1] == read_frame(frame)[1]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems spawn their workers.")
def test_forked_workers_do_not_share_a_video_that_their_parent_has_open(real_data, tmp_path):
    calibration = real_data / "pose2sim/calibration/Calib_qualisys.toml"
    import_videos(tmp_path / "study", [real_data / "pose2sim/balancing/videos"], calibration)
    subprocess.run([sys.executable, "-c", OPEN_VIDEO_SCRIPT, tmp_path / "study"], check=True)


def test_the_death_of_the_last_dask_worker_is_reported(scheduler_address, monkeypatch, caplog):
    monkeypatch.setattr(workers, "_WORKER_RESTART_TIMEOUT_S", 0.1)
    with (
        WorkerPool(scheduler=scheduler_address) as pool,
        pytest.raises(PolarrigError, match=r"The last worker at .* died"),
    ):
        assert [outcome.result for outcome in pool.run_jobs("", abs, [-1])] == [1]
        list(pool.run_jobs("", signal.raise_signal, [signal.SIGKILL]))
    assert "has no workers" in caplog.text


@pytest.fixture(params=["this process", "local processes", "dask"])
def pool(request):
    if request.param == "dask":
        pool = WorkerPool(scheduler=request.getfixturevalue("scheduler_address"))
    else:
        pool = WorkerPool(1 if request.param == "this process" else 2)
    with pool:
        yield pool


def test_log_records_and_tracebacks_reach_the_parent_at_its_level(pool, caplog):
    def run_jobs(level, function, jobs):
        """Return the outcomes, and the records that the jobs logged."""
        caplog.clear()
        with caplog.at_level(level, logger="annotate"):
            outcomes = list(pool.run_jobs("", function, jobs))
        # The pool itself logs its jobs, and any wait for the first worker.
        records = [record for record in caplog.records if record.funcName != "run_jobs"]
        return outcomes, [record for record in records if "has no workers" not in record.message]

    log_level = partial(logging.getLogger("annotate.job").log, msg="from a job")
    _, records = run_jobs(logging.INFO, log_level, [logging.DEBUG, logging.INFO])
    assert [(record.name, record.levelname, record.getMessage()) for record in records] == [
        ("annotate.job", "INFO", "from a job")
    ]

    outcomes, records = run_jobs(logging.INFO, int, ["1", "one"])
    assert {outcome.job: outcome.result for outcome in outcomes} == {"1": 1, "one": None}
    (error,) = (outcome.error for outcome in outcomes if outcome.error)
    assert "ValueError" in error and "--debug" in error and not records

    _, (record,) = run_jobs(logging.DEBUG, int, ["1", "one"])
    assert record.levelname == "DEBUG"
    assert "Traceback" in caplog.text and "ValueError: invalid literal" in caplog.text


SLEEPING_WORKERS_SCRIPT = """
import time
from annotate.parallel.workers import WorkerPool

try:
    with WorkerPool(2) as pool:
        list(pool.run_jobs("", time.sleep, [0.5, 0.5]))
        for _ in pool.run_jobs("", time.sleep, [0, 600, 600, 600]):
            print(flush=True)
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_busy_workers_open_no_port_and_exit_with_their_parent(signal_name):
    with subprocess.Popen(
        [sys.executable, "-c", SLEEPING_WORKERS_SCRIPT],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as script:
        script.stdout.readline()
        processes = [parent := psutil.Process(script.pid), *parent.children()]
        connections = [each for process in processes for each in process.net_connections()]
        if signal_name == "SIGKILL":
            script.kill()
        else:
            os.killpg(script.pid, signal.SIGINT)  # As Ctrl-C does.
        # The workers inherit these pipes, so this returns only when they have exited too.
        _, stderr = script.communicate(timeout=60)
    assert len(processes) >= 3 and not connections
    assert b"Traceback" not in stderr
