"""Time offsets and calibration from people, on the real take with its supplied keypoints."""

import shutil

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from annotate.parallel.workers import WorkerPool
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.stages.alignment import ALIGNMENT
from annotate.storage.takes import TakeHandle
from polarrig import PolarrigError, Study, import_videos
from polarrig.io.calibration_files import read_calibration

CUT_FRAME_COUNTS = (0, 25, 0, 7)


@pytest.fixture
def data_directory(real_data):
    return real_data / "pose2sim"


@pytest.fixture
def study(data_directory, tmp_path):
    """Return a study whose take has the keypoints of cameras that started late."""
    directories = sorted(data_directory.glob("balancing/pose/*"))
    for directory, count in zip(directories, CUT_FRAME_COUNTS, strict=True):
        (tmp_path / "pose" / directory.name).mkdir(parents=True)
        for frame, path in enumerate(sorted(directory.iterdir())[count:]):
            shutil.copy(path, tmp_path / "pose" / directory.name / f"{frame}.json")
    calibration = data_directory / "calibration/Calib_qualisys.toml"
    videos = [data_directory / "balancing/videos"]
    import_videos(tmp_path / "study", videos, calibration, keypoints=tmp_path / "pose")
    return Study.open(tmp_path / "study")


def align_take(study):
    with WorkerPool(1) as pool:
        ALIGNMENT.process_takes(AnnotationRun(study, (), pool))
    return TakeHandle.from_study(Study.open(study.root), "balancing")


def test_frames_are_grouped_by_the_estimated_offsets_in_any_order_of_commands(study):
    handle = align_take(study)
    assert [50 - indices[50] for indices in handle.loaded.image_indices.values()] == [0, 25, 0, 7]
    shutil.rmtree(study.root / "results")
    assert align_take(study).digest == handle.digest


def test_offsets_in_the_settings_replace_the_estimate(study):
    with study.editing() as settings:
        settings["takes"] = {"balancing": {"time_offsets_s": {"cam_01": -0.1}}}
    take = TakeHandle.from_study(study, "balancing").loaded
    assert [indices[50] for indices in take.image_indices.values()] == [50, 44, 44, 44]
    assert take.times_ns[0] == 0
    with study.editing() as settings:
        settings["takes"] = {"balancing": {"time_offsets_s": {"cam1": 0.1}}}
    with pytest.raises(PolarrigError, match="'cam1' has a time offset"):
        TakeHandle.from_study(study, "balancing")


def test_calibration_from_a_person_agrees_with_qualisys(run_cli, data_directory, tmp_path):
    reference_path = data_directory / "calibration/Calib_qualisys.toml"
    arguments = ["calibrate", "people", data_directory / "balancing/videos"]
    arguments += ["--keypoints", data_directory / "balancing/pose", "--intrinsics", reference_path]
    arguments += ["--out", tmp_path / "rig.toml", "--height"]
    assert "Give it in metres" in run_cli(*arguments, 172, status=1).output
    assert "Passed" in run_cli(*arguments, 1.72).output
    actual, expected = (
        np.array([camera.position for camera in read_calibration(path)])
        for path in (tmp_path / "rig.toml", reference_path)
    )
    np.testing.assert_allclose(pdist(actual), pdist(expected), rtol=0.05)
    np.testing.assert_allclose(actual[:, 2], expected[:, 2], atol=0.35)
