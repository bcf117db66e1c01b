"""`polarrig demo` runs every stage on the simulated rig."""

from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import av
import cv2
import pytest

from polarrig import Conditions, Dataset, PolarrigError, Study, demo, load_labels, simulate
from polarrig_cli import demo as demo_module


@pytest.fixture
def mock_recording(monkeypatch):
    """Replace recording and calibration, which the capture day tutorial's test runs."""

    def simulate_take(study, name, seconds, *, purpose="subject", **_):
        Study.open_or_create(study)
        if purpose == "subject":
            (name,) = simulate(study, frames=3, conditions=Conditions(scale=0.3))
        return SimpleNamespace(name=name, report=lambda: f"{name}: KEEP.")

    for name in ("calibrate_study", "format_calibration_report", "record"):
        mock = create_autospec(getattr(demo_module, name), return_value=MagicMock())
        monkeypatch.setattr(demo_module, name, mock)
    demo_module.record.side_effect = simulate_take


def test_the_demo_labels_exports_and_predicts(run_cli, tmp_path, mock_recording):
    run_cli("demo", tmp_path)

    study = Study.open(tmp_path / "study")
    labelled = load_labels(study, *study.take_names()).labelled
    assert labelled.mean() > 0.9
    (take,) = Dataset.open(tmp_path / "dataset").split("train")
    assert len(take.bodies.frames) > 0.8 * len(labelled)
    with av.open(tmp_path / "overlay.mp4") as video:
        assert video.streams.video[0].frames == len(labelled)
    (visualization_path,) = tmp_path.glob("sfp/predictions/*/picture.png")
    assert cv2.imread(visualization_path).std() > 10
    assert visualization_path.with_name("body.json").exists()


def test_the_demo_does_not_delete_other_files(tmp_path):
    (tmp_path / "study").mkdir()
    with pytest.raises(PolarrigError, match="not the demo's"):
        demo(tmp_path)
    assert (tmp_path / "study").exists()
