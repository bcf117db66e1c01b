"""The studies and ground truth that `polarrig simulate` writes."""

import numpy as np
import pytest

from benchmarks.second_model import build_second_model
from fitting.model_files import save_smpl_npz
from polarrig.geometry.raycast import cast_rays
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth

SMALL_TAKE_OPTIONS = ("--frames", 4, "--scale", 0.2)
FIRST_TAKE = "subject01_group1_time1"


def read_directory_contents(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }


@pytest.fixture(scope="module")
def study(run_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulated") / "étude 1"
    run_cli("simulate", directory, "--subjects", 2, "--takes", 2, *SMALL_TAKE_OPTIONS)
    return Study.open(directory)


def test_study_has_named_takes_of_seven_free_running_cameras(study):
    names = [f"subject0{subject}_group{group}_time1" for subject in (1, 2) for group in (1, 2)]
    assert study.take_names() == names
    assert [study.get_subject(f"subject0{number}").gender for number in (1, 2)] == [
        "female",
        "male",
    ]
    take = study.take(FIRST_TAKE)
    assert (len(take), len(take.views)) == (4, 7)
    assert take.fps == pytest.approx(30)
    assert len({view.images.times_ns[0] for view in take.views.values()}) == 7
    assert all(indices.tolist() == [0, 1, 2, 3] for indices in take.image_indices.values())
    assert take.views["depth1"].skeletons.read(0).shape == (1, 25, 4)
    assert take.info.actions[0].start_s == 0
    betas, same_subject_betas, other_subject_betas = (
        load_truth(study, name).betas for name in names[:3]
    )
    assert (betas == same_subject_betas).all() and (betas != other_subject_betas).any()


def test_ground_truth_matches_each_depth_image_at_its_exposure_time(tmp_path):
    simulate(tmp_path, frames=3, conditions=Conditions(scale=0.3, depth_noise=0, fps=5))
    take, truth = Study.open(tmp_path).take(FIRST_TAKE), load_truth(tmp_path, FIRST_TAKE)
    assert truth.body().joints.shape == (3, 24, 3)
    for camera in truth.rig.get_cameras_of_kind("depth"):
        image = take.image(camera.name, 2)
        time_s = take.views[camera.name].images.times_ns[take.image_indices[camera.name][2]] / 1e9
        surface = truth.surface(time_s)
        hits = cast_rays(camera, surface.vertices, surface.faces)
        errors_m = (camera.depth_m(image.pixels)[hits.slices] - hits.depth)[hits.mask]
        assert np.percentile(np.abs(errors_m), 70) < 0.00051
        np.testing.assert_allclose(truth.body(time_s).joints[0], surface.body.joints)


def test_same_seed_gives_the_same_recording_with_any_core_count(
    run_cli, study, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.cpu_count", lambda: 11)
    run_cli("simulate", tmp_path / "same", *SMALL_TAKE_OPTIONS)
    run_cli("simulate", tmp_path / "other", "--seed", 1, *SMALL_TAKE_OPTIONS)
    expected = read_directory_contents(study.get_take_directory(FIRST_TAKE))
    assert read_directory_contents(tmp_path / "same" / "takes" / FIRST_TAKE) == expected
    assert read_directory_contents(tmp_path / "other" / "takes" / FIRST_TAKE) != expected


def test_options_select_the_cameras_and_the_scene_content(run_cli, tmp_path):
    options = ("--kinects", 4, "--dropout", "--no-polarization", "--bystander", "--chair")
    run_cli("simulate", tmp_path / "busy", "--takes", 2, *options, *SMALL_TAKE_OPTIONS)
    take = Study.open(tmp_path / "busy").take("subject01_group2_time1")
    assert len(take.views) == 8
    assert take.image("depth4", 0) and not take.image("depth4", 3)
    assert len(take.views["depth1"].skeletons.read(0)) == 2
    run_cli("simulate", tmp_path / "color", "--color-only", *SMALL_TAKE_OPTIONS)
    assert set(Study.open(tmp_path / "color").take(FIRST_TAKE).views) == {
        "color1",
        "color2",
        "color3",
    }


def test_subjects_use_the_given_body_model_and_motion_file(run_cli, tmp_path):
    model, motion = build_second_model(vertex_count=1500), tmp_path / "still.npz"
    save_smpl_npz(model, tmp_path / "model.npz")
    np.savez(motion, poses=np.zeros((2, 156)), trans=np.zeros((2, 3)), mocap_framerate=60)
    file_options = ("--body-model", tmp_path / "model.npz", "--motion", motion)
    run_cli("simulate", tmp_path / "study", *file_options, "--no-skeletons", *SMALL_TAKE_OPTIONS)
    take, truth = (
        Study.open(tmp_path / "study").take(FIRST_TAKE),
        load_truth(tmp_path / "study", FIRST_TAKE),
    )
    assert truth.subject.body.model.digest == model.digest
    assert np.abs(truth.motion.poses[:, 1:]).max() < 1e-9
    assert [action.name for action in take.info.actions] == ["still"]
    assert take.views["depth1"].skeletons is None


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("--frames", 0), "1 to 18000 frames"),
        (("--frames", 10**9), "1 to 18000 frames"),
        (("--seed", -1), "seed of 0 or more"),
        (("--motion", "absent.bvh"), "no motion file"),
        (("--body-model", "absent.pkl"), "no body model"),
    ],
)
def test_invalid_input_creates_no_study(run_cli, arguments, expected_message, tmp_path):
    assert expected_message in run_cli("simulate", tmp_path / "study", *arguments, status=1).output
    assert not (tmp_path / "study").exists()


def test_takes_are_never_overwritten(run_cli, study):
    original_contents = read_directory_contents(study.root)
    result = run_cli("simulate", study.root, "--seed", 5, *SMALL_TAKE_OPTIONS, status=1)
    assert "already has takes of subject01" in result.output
    assert read_directory_contents(study.root) == original_contents
