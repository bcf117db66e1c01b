"""Diagnostics of this machine's libraries, sensors and disk, each with its remedy.

The module must load where libraries are missing or broken, so each check imports its own.
"""

import logging
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import get_args

from polarrig.errors import PolarrigError, format_os_error
from polarrig.utils.installation import require_full_python

logger = logging.getLogger(__name__)

_NODE_MODULES = ("cv2", "mcap", "numpy", "pydantic", "zmq", "zstandard")


@dataclass(frozen=True)
class DiagnosticResult:
    """The outcome of one check."""

    name: str
    passed: bool
    message: str
    """What was found if the check passed, and otherwise the remedy."""
    required: bool
    """Whether a failure is fatal. Recording checks are required only on a capture PC."""


def doctor(
    body_model: Path | None = None,
    capture_pc: bool = False,
    folder: Path | None = None,
    network: bool = False,
) -> Iterator[DiagnosticResult]:
    """Yield the result of each check as it finishes.

    Args:
        body_model: An SMPL file or directory to check instead of the bundled model.
        capture_pc: Whether to check only what a capture node needs.
        folder: The recording directory whose disk is measured. The default is a node's default.
        network: Whether to search the network for cameras too.
    """
    library_result = _run_check(
        "Libraries", lambda: _format_versions(*_NODE_MODULES), required=True
    )
    yield library_result
    if not library_result.passed:
        return
    software_checks: dict[str, Callable[[], str]] = {
        "Videos": lambda: _format_versions("av"),
        "Pose detector": _check_detector,
        "Solver": lambda: _format_versions("numba", "scipy"),
        "Body model": lambda: _check_body_model(body_model),
        "Export": lambda: _format_versions("isal"),
        "Workers": lambda: _format_versions("distributed"),
        "Review": lambda: _format_versions("viser"),
        "Training": _check_training,
    }
    if not capture_pc:
        yield (python_result := _run_check("Python", _check_python, required=True))
        for name, check in software_checks.items() if python_result.passed else ():
            yield _run_check(name, check, required=True)
    yield from _check_recording(folder, required=capture_pc, network=network)


def _check_recording(
    directory: Path | None, required: bool, network: bool
) -> Iterator[DiagnosticResult]:
    """Check the network, sensors and disk. One sensor suffices, and sets the disk rate needed."""
    from capture.node.diagnostics import check_disk, check_driver, check_network
    from capture.sensors import SENSOR_DRIVERS
    from polarrig.settings.capture import DEFAULT_RECORDINGS_DIRECTORY

    yield _run_check("Encrypted network", check_network, required)
    drivers = {driver.display_name: driver for driver in SENSOR_DRIVERS.values()}
    results = [
        _run_check(name, partial(check_driver, driver, network=network), required)
        for name, driver in drivers.items()
    ]
    working_sensors = [drivers[result.name].default_settings for result in results if result.passed]
    yield from (replace(result, required=required and not working_sensors) for result in results)
    directory = Path(directory or DEFAULT_RECORDINGS_DIRECTORY).expanduser()
    yield _run_check("Recording disk", partial(check_disk, directory, working_sensors), required)


def _run_check(name: str, check: Callable[[], str], required: bool) -> DiagnosticResult:
    try:
        return DiagnosticResult(name, True, check(), required)
    except (PolarrigError, ImportError, OSError) as error:
        logger.debug("The check %r failed.", name, exc_info=True)
        return DiagnosticResult(name, False, _format_remedy(error), required)


def _format_remedy(error: Exception) -> str:
    match error:
        case ImportError():
            return (
                f"{error}. Run `pip install .` in the source directory, in a new environment. A "
                "capture PC needs only requirements-node.txt: check it with --capture-pc."
            )
        case OSError():
            return format_os_error(error)
        case _:
            return str(error)


def _format_versions(*modules: str) -> str:
    return ", ".join(f"{name} {import_module(name).__version__}" for name in modules)


def _check_python() -> str:
    require_full_python("Every command but `node`")
    return platform.python_version()


def _check_detector() -> str:
    import numpy as np

    from annotate.detection.detectors.blazepose import find_people
    from annotate.detection.detectors.weights import ensure_models

    directory = ensure_models()
    find_people(np.zeros((64, 64, 3), np.uint8))
    return f"MediaPipe's networks load and run from {directory}"


def _check_body_model(path: Path | None) -> str:
    from fitting.model_files import load_body_model
    from polarrig.settings import Gender

    names, errors = set(), []
    for gender in get_args(Gender):
        try:
            names.add(load_body_model(path, gender).name)
        except PolarrigError as error:
            errors.append(str(error))
    if not names:
        raise PolarrigError(errors[0])
    return ". ".join([", ".join(sorted(names)), *errors])


def _check_training() -> str:
    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    return f"torch {torch.__version__} on {device}"
