"""Tests of the parallel map."""

import os
import subprocess
import sys

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from polarrig.errors import PolarrigError
from polarrig.utils.processes import map_in_processes


@pytest.fixture(autouse=True)
def use_two_workers(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)


def test_script_without_a_guard_gets_ordered_results_from_other_processes(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import functools, operator, os\n"
        "from polarrig.utils.processes import map_in_processes\n"
        "os.cpu_count = lambda: 2\n"
        "with map_in_processes(functools.partial(operator.add, 10), range(5), 2) as results:\n"
        "    print(*results)\n"
        "with map_in_processes(operator.call, [os.getpid] * 2, 2) as results:\n"
        "    print(os.getpid() in results)\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert output == "10 11 12 13 14\nFalse\n"


def test_small_job_runs_in_this_process():
    with map_in_processes(lambda _: os.getpid(), range(3), max_worker_count=1) as results:
        assert list(results) == [os.getpid()] * 3


def test_worker_that_exits_raises_an_error_with_the_remedy():
    with (
        pytest.raises(PolarrigError, match="lack of memory"),
        map_in_processes(os._exit, [1, 1], max_worker_count=2) as results,
    ):
        list(results)


def test_small_job_has_one_blas_thread_like_a_worker():
    with threadpool_limits(2), map_in_processes(lambda _: threadpool_info(), [0], 1) as results:
        assert {library["num_threads"] for library in next(results)} == {1}
