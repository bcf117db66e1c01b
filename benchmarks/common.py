"""Data access, resource measurement and output formatting for all benchmarks."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal
from unittest.mock import patch

CACHE_DIRECTORY = Path(os.environ.get("POLARRIG_BENCHMARK_DIR", "build/benchmarks"))
"""Simulated studies are kept here between runs. Delete it after changing the simulator."""


def get_real_data_directory() -> Path:
    """Return the directory of real test data, or exit if it is not configured."""
    if "POLARRIG_TEST_DATA" not in os.environ:
        sys.exit("Set POLARRIG_TEST_DATA to the directory of real data; see docs/benchmarks.md.")
    return Path(os.environ["POLARRIG_TEST_DATA"])


def list_cmu_motions(split: Literal["train", "test"]) -> list[Path]:
    """Return the CMU motion files of a split. The first call converts and caches them."""
    from tools.cmu import TEST_CLIPS, convert_clips

    cmu_directory, converted_directory = (
        get_real_data_directory() / "cmu",
        CACHE_DIRECTORY / "motions",
    )
    if not converted_directory.exists():
        convert_clips(cmu_directory / "joints30", CACHE_DIRECTORY / "converting")
        (CACHE_DIRECTORY / "converting").rename(converted_directory)
    paths = [*converted_directory.glob("*/*.npz"), *cmu_directory.glob("bvh/*.bvh")]
    is_test = split == "test"
    return sorted((path for path in paths if (path.stem in TEST_CLIPS) == is_test), key=str)


@contextmanager
def create_working_directory() -> Iterator[Path]:
    """Yield a temporary directory on the cache's file system, so that hard links work."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        yield Path(directory).resolve()


def link_directory(source: Path, destination: Path, ignore_pattern: str) -> None:
    """Copy a directory tree as hard links, except for the names that match `ignore_pattern`."""
    ignore = shutil.ignore_patterns(ignore_pattern)
    shutil.copytree(source, destination, copy_function=os.link, ignore=ignore)


def print_metric(name: str, value: str, target: str = "") -> None:
    """Print one row of a table of results."""
    print(f"{name:<62}{value:<28}{target}", flush=True)


def run_selected_parts(parts: Mapping[str, Callable[[], None]]) -> None:
    """Run the parts that the command line names, or all parts if it names none."""
    for name in sys.argv[1:] or parts:
        parts[name]()


@contextmanager
def record_cpu_times(cls: type, method_name: str) -> Iterator[list[float]]:
    """Yield a list that receives the CPU time, in seconds, of each call of a method."""
    cpu_times_s, method = [], getattr(cls, method_name)

    def call_with_timing(*args: Any, **kwargs: Any) -> Any:
        start_s = time.process_time()
        result = method(*args, **kwargs)
        cpu_times_s.append(time.process_time() - start_s)
        return result

    with patch.object(cls, method_name, call_with_timing):
        yield cpu_times_s


@dataclass(frozen=True)
class ResourceUsage:
    """The cost of one command.

    Attributes:
        wall_s: The elapsed time.
        cpu_s: The CPU time of the command and all its workers.
        peak_mb: The peak resident memory of its largest process.
    """

    wall_s: float
    cpu_s: float
    peak_mb: float


def run_polarrig(*arguments: object) -> ResourceUsage:
    """Run and measure a command through the installed `polarrig` executable."""
    return measure_command([Path(sys.executable).with_name("polarrig"), *arguments])


def measure_command(command: Sequence[object], until: str | None = None) -> ResourceUsage:
    """Run and measure a command, and exit if it fails.

    Args:
        command: The program and its arguments.
        until: If given, the command is terminated when it prints a line with this prefix.
    """
    # A child inherits its parent's peak memory, so a small intermediate process measures it.
    arguments = [str(argument) for argument in command]
    wrapper = [sys.executable, "-S", "-c", _MEASUREMENT_SCRIPT, until or "", *arguments]
    process = subprocess.run(wrapper, capture_output=True, text=True)
    if process.returncode:
        command_line = " ".join(arguments)[:300]
        sys.exit(f"{process.stderr}Command failed with status {process.returncode}: {command_line}")
    return ResourceUsage(*map(float, process.stdout.split()))


_MEASUREMENT_SCRIPT = """
import ctypes, os, resource, subprocess, sys, time
ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER, so that a fork server's workers count.
start_s, until, wall_s = time.perf_counter(), sys.argv[1].encode(), None
with subprocess.Popen(sys.argv[2:], stdout=subprocess.PIPE) as child:
    for line in child.stdout:
        if until and line.startswith(until):
            wall_s = time.perf_counter() - start_s
            child.terminate()
wall_s = wall_s or time.perf_counter() - start_s
try:
    while True:
        os.wait()
except ChildProcessError:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(wall_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(child.returncode)
"""
