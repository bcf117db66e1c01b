"""What the command line adds to the functions that it calls."""

import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from polarrig_cli import rig


def test_a_library_that_cannot_load_points_to_the_doctor(run_cli, monkeypatch, tmp_path):
    def raise_import_error(*_):
        raise ImportError("libGL.so.1: cannot open shared object file")

    monkeypatch.setattr("polarrig_cli.main.import_module", raise_import_error)
    assert "polarrig doctor" in run_cli("status", tmp_path, status=1).output


@pytest.mark.parametrize("arguments", [("--debug", "status"), ("status", "--debug")])
def test_only_debug_shows_a_traceback(run_cli, tmp_path, arguments):
    assert "Traceback" in run_cli(*arguments, tmp_path, status=1).stderr
    assert "Traceback" not in run_cli("status", tmp_path, status=1).stderr


def test_opencv_does_not_log_a_damaged_image(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    (tmp_path / "0.png").write_bytes(cv2.imencode(".png", noise)[1].tobytes()[:2000])
    arguments = (
        "calibrate",
        "videos",
        tmp_path,
        "--board",
        "checkerboard:4x7:60",
        "--out",
        "rig.toml",
    )
    result = subprocess.run(
        [sys.executable, "-m", "polarrig_cli", *arguments],
        capture_output=True,
        text=True,
        env={name: value for name, value in os.environ.items() if name != "OPENCV_LOG_LEVEL"},
        check=False,
    )
    assert result.stderr.startswith("Error: ") and "no readable image" in result.stderr


def test_a_rehearsal_is_recorded_under_the_requested_subject(monkeypatch, tmp_path):
    session = SimpleNamespace(latency_ns={}, logs={})
    monkeypatch.setattr(rig, "_open_rig_session", lambda *_: nullcontext(session))
    monkeypatch.setattr(rig, "record_take", lambda _, take, *__: session.logs.setdefault("a", take))
    assert rig.record(tmp_path, "a", 1, subject="s01", simulate=True).subject == "s01"
