"""`annotate` on simulated Kinect takes: accuracy against ground truth, and failure handling."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import cv2
import numpy as np
import psutil
import pytest

from annotate.detection.detectors.weights import DIRECTORY_VARIABLE, get_model_directory
from annotate.labels import DiscardReason, load_labels
from annotate.pipeline.stages.body_shape import StoredShape, get_shape_paths
from annotate.review.session import reviewing
from annotate.run import annotate
from annotate.storage.decisions import get_decisions_path
from annotate.storage.results import lock_results
from benchmarks.second_model import build_second_model
from fitting.model_files import save_smpl_npz
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import format_calibration_toml
from polarrig.recording import RecordingWriter
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.sensors.rig import build_phspd_rig
from simulation.simulate import simulate
from simulation.truth import load_truth

TAKE = "subject01_group1_time1"
SMALL_RIG = {"scale": 0.5, "polarization": False}
JPEG_HEADER = b"\xff\xd8\xff\xe0"


@pytest.fixture(scope="module")
def recorded_root(tmp_path_factory):
    """Return a study whose take has two chunks, a chair and a bystander."""
    root = tmp_path_factory.mktemp("recorded")
    conditions = Conditions(chair=True, bystander=True, **SMALL_RIG)
    simulate(root, frames=104, seed=5, conditions=conditions)
    return root


@pytest.fixture(scope="module")
def annotated_root(recorded_root, tmp_path_factory):
    root = copy_study(recorded_root, tmp_path_factory.mktemp("annotated"))
    assert annotate(root, workers=1).labelled == [TAKE]
    return root


@pytest.fixture(scope="module")
def short_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("short")
    simulate(root, frames=16, seed=6, conditions=Conditions(**SMALL_RIG))
    return root


@pytest.fixture
def short_copy(short_root, tmp_path):
    return copy_study(short_root, tmp_path)


@pytest.fixture(scope="module")
def labelled_root(short_root, tmp_path_factory):
    """Return an annotated copy of `short_root`."""
    root = copy_study(short_root, tmp_path_factory.mktemp("labelled"))
    assert annotate(root, workers=1).labelled == [TAKE]
    return root


@pytest.fixture
def labelled_copy(labelled_root, tmp_path):
    return copy_study(labelled_root, tmp_path)


def copy_study(root, parent_directory):
    return shutil.copytree(root, parent_directory / "étude 1")


def read_labels(root, take=TAKE):
    return load_labels(Study.open(root), take)


def compute_errors_mm(root):
    """Return each joint's distance from the ground truth, shape (frames, 24)."""
    true_joints = load_truth(root, TAKE).body().joints
    return 1000 * np.linalg.norm(read_labels(root).joints - true_joints, axis=-1)


def evaluate_settings(root, **settings):
    """Annotate with these settings, and return the mean joint error in millimetres."""
    with Study.open(root).editing() as document:
        document["annotate"] = settings
    assert annotate(root, workers=1).labelled == [TAKE]
    return compute_errors_mm(root).mean()


def rewrite_recording(root, transform=lambda _camera, _index, image: image, delay_ns=0):
    """Rewrite the take's images, without skeletons. `transform` returns None to drop an image."""
    study, path = Study.open(root), root / "new.mcap"
    with RecordingWriter(path) as writer:
        for camera, view in study.take(TAKE).views.items():
            for index, time_ns in enumerate(view.images.times_ns):
                if (image := transform(camera, index, view.images.read(index))) is not None:
                    writer.write_sample(camera, view.kind, int(time_ns) + delay_ns, image)
    for old_path in study.get_take_directory(TAKE).glob("*.mcap"):
        old_path.unlink()
    return path.rename(study.get_take_directory(TAKE) / "all.mcap")


def get_modification_times(root, pattern):
    return {path: path.stat().st_mtime_ns for path in root.rglob(pattern)}


def test_every_frame_is_labelled_to_about_a_centimetre(annotated_root):
    errors_mm = compute_errors_mm(annotated_root)
    assert errors_mm.mean() < 12
    assert errors_mm.mean(axis=1).max() < 25
    steps_mm = np.linalg.norm(np.diff(errors_mm, axis=0), axis=1)
    assert steps_mm[99] < 25, "a discontinuity between the chunks"


def test_the_zou2020_recipe_has_twice_the_error(labelled_copy):
    default_mm = compute_errors_mm(labelled_copy).mean()
    assert 2 * default_mm < evaluate_settings(labelled_copy, recipe="zou2020") < 80


def test_color_only_fits_are_accurate_with_and_without_reprojection_and_silhouettes(labelled_copy):
    color_only = {"kinect_joints": False, "surface": "none"}
    baseline_mm = evaluate_settings(
        labelled_copy, **color_only, shift_vectors=False, bone_orientations=False, shape=False
    )
    assert evaluate_settings(labelled_copy, **color_only) < min(baseline_mm, 35)
    assert evaluate_settings(labelled_copy, **color_only, reprojection=True, silhouettes=True) < 35


@pytest.mark.parametrize(
    ("conditions", "max_error_mm"),
    [
        ({"skeletons": False, "dropout": True}, 16),
        ({"kinects": 1}, 22),
        ({"kinects": 1, "skeletons": False}, 30),
    ],
)
def test_reduced_rigs_stay_within_their_error_bounds(tmp_path, conditions, max_error_mm):
    simulate(tmp_path, frames=16, seed=6, conditions=Conditions(**conditions, **SMALL_RIG))
    annotate(tmp_path, workers=1)
    assert compute_errors_mm(tmp_path).mean() < max_error_mm


def test_a_custom_body_model_is_fitted_and_saved_in_the_settings(run_cli, tmp_path):
    root, model_path = tmp_path / "study", tmp_path / "model.npz"
    save_smpl_npz(build_second_model(), model_path)
    simulate(root, frames=16, seed=6, body_model=model_path, conditions=Conditions(**SMALL_RIG))
    (tmp_path / "notes.pkl").write_text("not a model")
    original_settings = (root / "study.toml").read_text()
    run_cli("annotate", root, "--body-model", tmp_path / "notes.pkl", status=1)
    assert (root / "study.toml").read_text() == original_settings
    run_cli("annotate", root, "--body-model", model_path, "--workers", 1)
    assert compute_errors_mm(root).mean() < 15
    assert annotate(root).unchanged == [TAKE]


def test_a_corrupt_or_missing_image_affects_no_other_image(run_cli, short_copy):
    path = rewrite_recording(
        short_copy, lambda camera, index, image: None if (camera, index) == ("depth2", 8) else image
    )
    data, offset = bytearray(path.read_bytes()), -1
    for _ in range(5):
        offset = data.index(JPEG_HEADER, offset + 1)
    data[offset + 900 : offset + 950] = bytes(50)
    path.write_bytes(data)
    assert "missing or corrupt" in run_cli("annotate", short_copy, "--workers", 1).output
    assert read_labels(short_copy).evidence["missing_images"][1:-1].sum() == 2
    assert compute_errors_mm(short_copy).mean() < 15


def test_an_image_of_another_size_counts_as_corrupt(run_cli, short_root, tmp_path):
    study = Study.open(short_root)
    take, cameras = (
        study.take(TAKE),
        study.rig(study.read_take_info(TAKE)).get_cameras_of_kind("color"),
    )
    (tmp_path / "rig.toml").write_text(format_calibration_toml(Rig(cameras)))
    directories = [tmp_path / camera.name for camera in cameras]
    for directory in directories:
        directory.mkdir()
        for frame in range(1, 8):
            scale = 0.96 if frame == 4 and directory != directories[0] else 1
            image = cv2.resize(take.image(directory.name, frame).pixels, None, fx=scale, fy=scale)
            cv2.imwrite(str(directory / f"{frame}.jpg"), image)
    options = "--calibration", tmp_path / "rig.toml", "--take", "walk"
    run_cli("import", "videos", root := tmp_path / "study", *directories, *options)
    output = run_cli("annotate", root, "--workers", 1).output
    assert read_labels(root, "walk").labelled.tolist() == [True] * 3 + [False] + [True] * 3
    assert "2 images were missing or corrupt" in output


@pytest.mark.parametrize("cropped_camera", ["color2", "depth2"])
def test_a_camera_calibrated_at_another_size_is_named(short_copy, cropped_camera):
    rewrite_recording(
        short_copy, lambda camera, _, image: image[8:].copy() if camera == cropped_camera else image
    )
    assert f"{cropped_camera} was calibrated at" in annotate(short_copy, workers=1).failed[TAKE]


def test_a_new_body_model_outdates_the_shift_vectors_of_a_deleted_take(
    labelled_copy, tmp_path, monkeypatch
):
    study = Study.open(labelled_copy)
    info = study.read_take_info(TAKE)
    (study.get_take_directory(TAKE) / "take.json").unlink()
    study.get_take_directory(TAKE).rename(study.get_take_directory("later"))
    study.add_take(info.model_copy(update={"name": "later"}))
    save_smpl_npz(build_second_model(), tmp_path / "model.npz")
    # The detector's networks are cached under the real home directory.
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(get_model_directory()))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert annotate(study, body_model="~/model.npz", workers=1).labelled == ["later"]
    shape_path, _ = get_shape_paths(study, info.subject)
    assert list(StoredShape.load(shape_path).sources.keys) == ["later"]


def test_a_damaged_or_missing_chunk_names_the_directory_to_delete(labelled_copy):
    study = Study.open(labelled_copy)
    (chunk_path,) = study.root.rglob("fits/*.npz")
    expected_message = re.escape(f"Delete {study.get_results_directory(TAKE)} and run")
    for damage_chunk in (lambda: chunk_path.write_bytes(b"PK"), chunk_path.unlink):
        damage_chunk()
        with pytest.raises(PolarrigError, match=expected_message), reviewing(study):
            pass


def test_frames_without_observations_are_discarded_with_a_reason(short_copy):
    rewrite_recording(short_copy, lambda _, index, image: 0 * image if 5 <= index < 11 else image)
    counts = annotate(short_copy, workers=1).counts[TAKE]
    labels = read_labels(short_copy)
    assert set(labels.discards[6:10]) == {DiscardReason.NO_SUBJECT}
    assert np.isnan(labels.joints[6:10]).all()
    assert compute_errors_mm(short_copy)[[1, 2, 13, 14]].mean() < 20
    assert counts.discard_counts[DiscardReason.NO_SUBJECT] >= 4
    assert counts.labelled_count + sum(counts.discard_counts.values()) == counts.frame_count == 16


def test_decisions_are_not_applied_to_another_recording_of_the_same_length(labelled_copy):
    study = Study.open(labelled_copy)
    with reviewing(study) as review:
        review.reject()
    rewrite_recording(study.root, delay_ns=10**12)
    assert "another recording" in annotate(study, workers=1).failed[TAKE]
    path = get_decisions_path(study, TAKE)
    path.write_text(re.sub(r'.*"recording".*', "", path.read_text()))
    assert annotate(study, workers=1).labelled == [TAKE]
    assert read_labels(study.root).labelled.sum() == 15


def test_a_failed_take_stops_no_other_and_a_new_subject_changes_no_label(
    run_cli, labelled_root, tmp_path
):
    root, rig = copy_study(labelled_root, tmp_path), build_phspd_rig(scale=0.25, color_only=True)
    (tmp_path / "rig.toml").write_text(format_calibration_toml(rig))
    for camera in rig:
        (tmp_path / camera.name).mkdir()
        blank_image = np.full((*camera.size[::-1], 3), 120, np.uint8)
        for frame in range(3):
            cv2.imwrite(str(tmp_path / camera.name / f"{frame}.png"), blank_image)
    directories = [tmp_path / camera.name for camera in rig]
    options = "--calibration", tmp_path / "rig.toml", "--take", "<b>empty</b>", "--fps", 30
    run_cli("import", "videos", root, *directories, *options)
    study = Study.open(root)
    shutil.copytree(study.get_take_directory(TAKE), study.get_take_directory("copy"))
    (study.get_take_directory("copy") / "take.json").unlink()
    study.add_take(
        study.read_take_info(TAKE).model_copy(update={"name": "copy", "subject": "twin"})
    )

    output = run_cli("annotate", root, "--workers", 1, status=1).output
    assert "<b>empty</b>: Nobody is in view" in output
    assert "copy: 16 of 16" in output and "up to date: 1" in output
    expected_joints = read_labels(labelled_root).joints
    np.testing.assert_array_equal(read_labels(root, "copy").joints, expected_joints)
    takes = json.loads(run_cli("status", root, "--json").output)["takes"]
    states = {take["name"]: (take["state"], take["frames"]) for take in takes}
    assert states["<b>empty</b>"] == ("not annotated", 3) and states[TAKE] == ("labelled", 16)


def test_a_changed_fit_setting_recomputes_the_fit_and_not_the_detections(
    run_cli, annotated_root, tmp_path
):
    root = copy_study(annotated_root, tmp_path)
    modification_times = get_modification_times(root, "detections/*")
    with Study.open(root).editing() as settings:
        settings["annotate"] = {"kinect_joints": False}
    assert "outdated" in run_cli("status", root).output
    assert annotate(root, workers=1).labelled == [TAKE]
    assert get_modification_times(root, "detections/*") == modification_times
    assert compute_errors_mm(root).mean() < 12


def test_user_errors_name_their_cause(run_cli, short_copy, tmp_path):
    def get_error(*arguments):
        return run_cli("annotate", *arguments, status=1).output

    settings_path = short_copy / "study.toml"
    assert "not a study" in get_error(tmp_path)
    assert "no take 'tkae'" in get_error(short_copy, "tkae")
    rewrite_recording(short_copy)  # Removes the Kinects' skeletons.
    settings_path.write_text('[annotate]\nrecipe = "zou2020"')
    assert "triangulated_joints" in get_error(short_copy, "--workers", 1)
    settings_path.write_text("[subjects.subject01]\nwithdrawn = true")
    assert "withdrawn" in get_error(short_copy, TAKE)
    with lock_results(Study.open(short_copy)):
        assert "Another" in get_error(short_copy)
    settings_path.write_bytes(b"\xef\xbb\xbf[annotate]\r\nsmothing = false\r\n")
    assert "the nearest is 'smoothing'" in get_error(short_copy)


def test_killing_a_worker_and_then_the_run_changes_no_label(
    recorded_root, annotated_root, tmp_path, wait_until
):
    root = copy_study(recorded_root, tmp_path)
    command = [sys.executable, "-m", "polarrig_cli", "annotate", root, "--workers", "2"]
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            wait_until(lambda: list(root.rglob("sightings/[!.]*.npz")))
            children = psutil.Process(process.pid).children()
            max(children, key=lambda child: child.memory_info().rss).kill()
            wait_until(lambda: list(root.rglob("fits/[!.]*.npz")))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    completed_files = get_modification_times(root, "results/**/[!.]*.npz")
    assert not annotate(root, workers=1).failed
    assert completed_files.items() <= get_modification_times(root, "results/**/[!.]*.npz").items()
    expected_joints = read_labels(annotated_root).joints
    np.testing.assert_allclose(read_labels(root).joints, expected_joints, atol=1e-5)


def test_a_separately_started_cluster_gives_the_same_labels(
    run_cli, labelled_root, tmp_path, scheduler_address
):
    root = copy_study(labelled_root, tmp_path)
    shutil.rmtree(root / "results")
    run_cli("annotate", root, "--scheduler", scheduler_address)
    expected_joints = read_labels(labelled_root).joints
    np.testing.assert_allclose(read_labels(root).joints, expected_joints, atol=1e-5)
