"""Each tutorial's commands, run in order in an empty directory."""

import json
import shlex
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from polarrig import Dataset, Study, load_labels
from tests.docs.pages import DOCS, find_command_lines, run_python_blocks

SIZE_OPTIONS = {
    "simulate sample": "--frames 10 --scale 0.3",
    "record study --simulate --scale 0.5 --take sync": "--scale 0.125",
    "simulate set": "--frames 1",
    "sfp train": "--minutes 0.005",
    "sfp evaluate": "--frames 1",
    "annotate": "--workers 1",
    "export": "--workers 1",
    "report": "--workers 1",
    "verify": "--workers 1",
}
"""Options that make a command cheaper, by the start of its line. They override earlier ones."""


@pytest.fixture
def run_tutorial(run_cli, tmp_path, monkeypatch):
    """Return a function that runs a tutorial's commands, and returns their output."""
    monkeypatch.chdir(tmp_path)

    def run_line(line):
        options = (options for start, options in SIZE_OPTIONS.items() if line.startswith(start))
        return run_cli(*shlex.split(line, comments=True), *next(options, "").split()).output

    return lambda name: "".join(map(run_line, find_command_lines(DOCS / "tutorials" / name)))


def test_videos_are_calibrated_labelled_and_exported(run_tutorial, run_cli):
    assert "take1: 10 of 10 frames labelled" in run_tutorial("videos.md")

    joints = run_python_blocks(DOCS / "tutorials/videos.md")["motion"]["joints"]
    assert joints.shape == (10, 24, 3)
    thigh_lengths_m = np.linalg.norm(joints[:, 1] - joints[:, 4], axis=-1)
    assert thigh_lengths_m == pytest.approx(0.42, abs=0.07)  # The board gave the true scale.
    with av.open("results/take1.mp4") as video:
        assert video.streams.video[0].frames == 10
    assert Path("results/take1.glb").exists() and Path("study/report/index.html").exists()
    assert "not empty" in run_cli("simulate", "sample", "--videos", status=1).output


def test_a_capture_day_ends_in_a_verified_dataset(run_tutorial):
    output = run_tutorial("capture-day.md")
    assert "Passed. Adopted calibration" in output and "OK: " in output

    labelled = load_labels(Study.open("study"), "boxing").labelled
    assert labelled.mean() > 0.9
    (take,) = Dataset.open("dataset").split("train")
    assert len(take.bodies.frames) > 0.8 * len(labelled)
    assert Path("dataset/DATA_CARD.md").exists()
    assert cv2.imread("frame.png").std() > 10


def test_sfp_predicts_before_and_after_fine_tuning(run_tutorial):
    output = run_tutorial("sfp.md")
    assert "tuned" in output and "frames of the test split" in output

    for directory in (Path("results/polar_0"), Path("results-tuned/polar_0")):
        assert json.loads((directory / "body.json").read_text())["confidence"] > 0.5
        assert cv2.imread(directory / "picture.png").std() > 10
