"""`annotate` repairs the calibration of a camera that has moved."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

from annotate.labels import load_labels
from annotate.pipeline.finished_takes import find_finished_takes
from annotate.run import annotate
from benchmarks.calibration import perturb_cameras
from calibration.moved import measure_pose_change
from polarrig import status
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth


@pytest.fixture(scope="module")
def miscalibrated_directory(tmp_path_factory):
    """Return a study whose one take has a calibration, v2, with a wrong pose for Kinect 2."""
    directory = tmp_path_factory.mktemp("miscalibrated")
    conditions = Conditions(scale=0.5, fps=15, polarization=False)
    (take,) = simulate(directory, frames=6, seed=4, conditions=conditions)
    study = Study.open(directory)
    rig = study.rig(study.read_take_info(take))
    wrong_rig = perturb_cameras(rig, ["depth2", "color2"], np.random.default_rng(0))
    with study.editing() as settings:
        settings["take_calibrations"] = {take: study.add_calibration(wrong_rig, make_default=False)}
    return directory


@pytest.fixture
def study(miscalibrated_directory, tmp_path):
    return Study.open(shutil.copytree(miscalibrated_directory, tmp_path / "study"))


def copy_take(study, take, name):
    shutil.copytree(
        study.get_take_directory(take),
        study.get_take_directory(name),
        ignore=shutil.ignore_patterns("take.json"),
    )
    study.add_take(study.read_take_info(take).model_copy(update={"name": name}))


def test_a_moved_kinect_is_repaired_once(run_cli, study):
    (take,) = study.take_names()
    info, truth = study.read_take_info(take), load_truth(study, take)

    output = run_cli("annotate", study.root, "--workers", 1).output
    assert "color2 and depth2 moved" in output and "now uses v3" in output
    study = Study.open(study.root)
    assert measure_pose_change(truth.rig, study.rig(info), "depth2")[0] < 0.2
    assert study.settings.calibration == "v1"
    errors_m = np.linalg.norm(load_labels(study, take).joints - truth.body().joints, axis=-1)
    assert errors_m.mean() < 0.03
    assert run_cli("annotate", study.root).output == "Already up to date: 1 of the takes.\n"

    with study.editing() as settings:
        settings["take_calibrations"] = {take.upper(): "v3"}
    with pytest.raises(PolarrigError, match=f"no take '{take.upper()}'; the nearest is '{take}'"):
        annotate(study)


def test_a_repair_that_changes_the_shape_outdates_the_subjects_other_takes(study, run_cli):
    (take,) = study.take_names()
    copy_take(study, take, "valid")
    with study.editing() as settings:
        settings["annotate"] = {"moved_cameras": "report"}
    notes = annotate(study, workers=1).notes
    assert notes and set(notes) <= set(run_cli("status", study.root).output.splitlines())
    with study.editing() as settings:
        settings["annotate"] = {"moved_cameras": "repair"}
    # The shape needs both takes, so the unrequested one is repaired too.
    assert annotate(study, ["valid"], workers=1).labelled == ["valid"]
    result = annotate(study, workers=1)
    assert (result.labelled, result.unchanged) == ([take], ["valid"])


def test_a_repair_is_used_by_all_workers_and_leaves_no_take_out_of_date(study):
    (take,) = study.take_names()
    copy_take(study, take, "valid")
    result = annotate(study, workers=2)
    assert sorted(result.labelled) == [take, "valid"] and "now uses v3" in result.notes[0]
    assert sorted(find_finished_takes(Study.open(study.root))[0]) == [take, "valid"]


def test_swapped_cameras_are_refused_on_every_run(study):
    (take,) = study.take_names()
    rig = load_truth(study, take).rig
    names = {"color1": "color2", "color2": "color1"}
    cameras = rig.get_cameras_of_kind("color")
    swapped = Rig(tuple(replace(c, name=names.get(c.name, c.name)) for c in cameras))
    with study.editing() as settings:
        settings["take_calibrations"] = {take: study.add_calibration(swapped, make_default=False)}
    for _ in range(2):
        assert "color1 has the view of color2" in annotate(study, workers=1).failed[take]
    assert "color1 has the view of color2" in status(study)[0].error
