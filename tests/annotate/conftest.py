"""Fixtures for tests that run jobs in other processes."""

import json
import os
import subprocess
import sys
import time

import pytest


@pytest.fixture(scope="session")
def wait_until():
    """Return a function that polls `condition` and returns its first truthy result."""

    def poll_condition(condition, timeout_s=300):
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            assert time.monotonic() < deadline, f"the condition was false for {timeout_s} s"
            time.sleep(0.02)
        return result

    return poll_condition


@pytest.fixture
def scheduler_address(tmp_path, wait_until):
    """Start a dask scheduler and one worker with two threads, and return the address."""
    scheduler_file = tmp_path / "scheduler.json"
    options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    options += ["--scheduler-file", scheduler_file]
    # Unlike this process, the worker must limit its libraries' threads itself.
    environment = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *command, *options],
            stderr=subprocess.DEVNULL,
            env=environment,
        )
        for command in (["scheduler", "--port", "0"], ["worker", "--nthreads", "2", "--no-nanny"])
    ]
    try:
        text = wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text())
        yield json.loads(text)["address"]
    finally:
        for process in processes:
            process.kill()
            process.wait()
