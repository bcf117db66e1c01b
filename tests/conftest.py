"""Fixtures that the tests of all packages share."""

import os
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from polarrig_cli.main import main

TESTS = Path(__file__).parent
GROUPS = (
    "annotate/pipeline/test_pipeline.py",
    "capture",
    "sfp_models",
    "docs",
    "annotate/review",
    "annotate/export",
    "annotate/pipeline",
    "calibration",
)
"""The tests under each path share a worker, which builds their fixtures once. They start in this
order, before all other files, so that the workers finish together. The first compiles numba's
kernels, while the next two need few of them."""

# No test may search for real cameras. These leave only pylon's emulator, and no GenTL producer.
os.environ["PYLON_CAMEMU"] = "1"
os.environ.pop("GENICAM_GENTL64_PATH", None)
# The workers already occupy all cores, and these libraries' threads spin while they wait.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Order the tests by `GROUPS`, and assign each of them to its group or else to its file."""

    def find_group(item):
        path = item.path.relative_to(TESTS)
        groups = (group for group in GROUPS if path.is_relative_to(group))
        return next(groups, path.as_posix())

    def compute_rank(item):
        group = find_group(item)
        # The simulated nodes use the CPU from their first test until the end of their package.
        needs_nodes = group == "capture" and "rig" in item.fixturenames
        return (*GROUPS, group).index(group), needs_nodes

    items.sort(key=compute_rank)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(find_group(item)))


@pytest.fixture(scope="session")
def real_data():
    """Return the directory of third-party real data, which the project does not ship."""
    if "POLARRIG_TEST_DATA" not in os.environ:
        pytest.skip("POLARRIG_TEST_DATA is not set, so there are no real files to test on")
    return Path(os.environ["POLARRIG_TEST_DATA"])


@pytest.fixture(scope="session")
def run_cli():
    """Return a function that runs a command line and asserts its exit status."""

    def run_command(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_command


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
