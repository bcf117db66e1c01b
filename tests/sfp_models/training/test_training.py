"""Tests of `train`: learning, resuming, reusing weights, distributed training and errors."""

import json
import re
import shutil
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.second_model import build_second_model
from fitting.model_files import save_smpl_npz
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.geometry.patch import ImagePatch
from polarrig.phspd.dataset import DatasetTake
from polarrig.phspd.layout import TakeFiles
from polarrig.phspd.writer import TakeWriter
from polarrig.polarization import apply_sensor_response, quantize_image
from sfp_models.checkpoints import TrainingRun, load_checkpoint
from sfp_models.datasets.frames import (
    list_subjects,
    load_labelled_frames,
    split_training_and_validation,
)
from sfp_models.evaluation import evaluate
from sfp_models.inference.predictor import Predictor
from sfp_models.networks.guided_net import GuidedNet
from sfp_models.training import Options, train
from sfp_models.training.trainer import Trainer
from simulation.sfp_set import simulate_sfp_set

NORMALS_ONLY = Options(stages=["normals"], every=2)


def ignore_status(_line):
    pass


def load_flat_weights(path):
    return torch.cat([tensor.flatten() for tensor in load_checkpoint(path)["weights"].values()])


def copy_with_splits(dataset, destination, *splits):
    """Copy a dataset, and assign its subjects to `splits` in order."""
    shutil.copytree(dataset, destination)
    manifest_path = destination / "manifest.json"
    manifest = json.loads(manifest_path.read_text())
    for subject, split in zip(manifest["subjects"].values(), splits, strict=True):
        subject["split"] = split
    manifest_path.write_text(json.dumps(manifest))
    return destination


def test_training_generalizes_to_the_normals_of_a_test_subject(trained_run, sfp_set):
    scores = evaluate(trained_run, sfp_set, frames=4)
    assert scores.independent
    assert scores.figures["normals_deg"] < 16  # A constant normal towards the camera scores 43.
    assert not evaluate(trained_run, sfp_set, "train", frames=1).independent


def test_scalars_and_images_are_logged_to_tensorboard(trained_run):
    events = EventAccumulator(str(trained_run / "tensorboard")).Reload()
    errors = [event.value for event in events.Scalars("normals/validation_degrees")]
    best_error = load_checkpoint(trained_run / "normals.pt")["progress"]["best_error"]
    assert best_error == pytest.approx(min(errors))
    assert set(events.Tags()["images"]) == {"normals/validation", "body/validation"}
    assert not (trained_run / "cache").exists()


def test_interrupted_run_resumes_to_the_same_weights(sfp_set, small_recipe, tmp_path):
    def interrupt_at_half(line):
        if "50%" in line:
            raise KeyboardInterrupt

    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    train(sfp_set, uninterrupted, small_recipe, NORMALS_ONLY, ignore_status)
    with pytest.raises(KeyboardInterrupt):
        train(sfp_set, resumed, small_recipe, NORMALS_ONLY, interrupt_at_half)
    train(sfp_set, resumed, small_recipe, NORMALS_ONLY, (lines := []).append)
    assert len(lines) == 3
    assert torch.equal(
        load_flat_weights(resumed / "normals.last.pt"),
        load_flat_weights(uninterrupted / "normals.last.pt"),
    )
    with pytest.raises(PolarrigError, match=r"different --seed \(stored 0, requested 1\)"):
        train(sfp_set, resumed, small_recipe, Options(seed=1, every=2), ignore_status)
    with pytest.raises(PolarrigError, match=r"normals\.width: stored 4, requested 2"):
        train(sfp_set, resumed, small_recipe.changed({"normals.width": 2}), NORMALS_ONLY)


def test_minutes_override_the_epochs(sfp_set, small_recipe, tmp_path):
    options = Options(minutes=1, stages=["normals"], every=8, clock=count(step=10).__next__)
    progress = train(sfp_set, tmp_path, small_recipe, options, ignore_status)["normals"]
    assert (progress.seconds, progress.samples) == (60, 12)


def test_nan_loss_stops_training_and_keeps_finite_weights(
    sfp_set, small_recipe, tmp_path, monkeypatch
):
    compute_loss, steps = GuidedNet.compute_loss, count()

    def diverge_at_third_step(*arguments):
        return compute_loss(*arguments) * (1 if next(steps) < 2 else torch.nan)

    monkeypatch.setattr(GuidedNet, "compute_loss", diverge_at_third_step)
    with pytest.raises(PolarrigError, match=r"became NaN.*normals\.pt keeps"):
        train(sfp_set, tmp_path, small_recipe, NORMALS_ONLY, ignore_status)
    assert all(load_flat_weights(path).isfinite().all() for path in tmp_path.glob("*.pt"))


def test_stage_2_leaves_stage_1_unchanged(sfp_set, trained_run, small_recipe, tmp_path):
    recipe = small_recipe.changed({"normals.width": 8})
    options = Options(normals_from=trained_run, every=4, mixed_precision=True)
    assert list(train(sfp_set, tmp_path, recipe, options, ignore_status)) == ["body"]
    assert torch.equal(
        load_flat_weights(tmp_path / "normals.pt"), load_flat_weights(trained_run / "normals.pt")
    )


def test_normals_from_rejects_an_existing_stage_1_and_a_different_crop(
    sfp_set, trained_run, small_recipe, tmp_path
):
    recipe, existing_run = small_recipe.changed({"normals.width": 8}), tmp_path / "existing"
    options = Options(normals_from=trained_run, every=2)
    train(sfp_set, existing_run, recipe, NORMALS_ONLY, ignore_status)
    expected_weights = load_flat_weights(existing_run / "normals.pt")
    with pytest.raises(PolarrigError, match="its own trained stage 1"):
        train(sfp_set, existing_run, recipe, options, ignore_status)
    assert torch.equal(load_flat_weights(existing_run / "normals.pt"), expected_weights)
    with pytest.raises(PolarrigError, match="different crop"):
        train(sfp_set, tmp_path / "new", recipe.changed({"crop": False}), options, ignore_status)


def test_training_subjects_of_initial_weights_are_not_independent(
    sfp_set, trained_run, small_recipe, tmp_path
):
    dataset = copy_with_splits(sfp_set, tmp_path / "set", *["test"] * 4, "train", "validation")
    recipe = small_recipe.changed({"normals.width": 8})
    options = Options(stages=["normals"], start_from=trained_run, every=8)
    train(dataset, tmp_path / "run", recipe, options, ignore_status)
    assert not evaluate(tmp_path / "run", dataset, frames=1).independent


@pytest.mark.parametrize(("error_step", "best_name"), [(1, "initial"), (-1, "last")])
def test_fine_tuning_keeps_the_initial_weights_unless_the_error_falls(
    sfp_set, small_recipe, tmp_path, monkeypatch, error_step, best_name
):
    initial_run, run = tmp_path / "initial", tmp_path / "run"
    errors = count(50, error_step)
    monkeypatch.setattr(Trainer, "_validate_and_log", lambda *_: next(errors))
    train(sfp_set, initial_run, small_recipe, Options(stages=["normals"], every=8), ignore_status)
    errors = count(20, error_step)
    options = Options(stages=["normals"], start_from=initial_run, every=8)
    train(sfp_set, run, small_recipe, options, (lines := []).append)
    assert re.fullmatch(r"normals +starting weights  validation  20.0 degrees  best", lines[1])
    weights = {
        "initial": load_flat_weights(initial_run / "normals.pt"),
        "last": load_flat_weights(run / "normals.last.pt"),
    }
    assert not torch.equal(*weights.values())
    assert torch.equal(load_flat_weights(run / "normals.pt"), weights[best_name])


def test_dataset_without_normal_labels_is_rejected(sfp_set, small_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(DatasetTake, "normals", lambda *_: ImagePatch(np.zeros((0, 0, 3))))
    with pytest.raises(PolarrigError, match="no normal labels"):
        train(sfp_set, tmp_path, small_recipe, NORMALS_ONLY, ignore_status)


def test_out_of_memory_error_names_the_remedy(sfp_set, small_recipe, tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(GuidedNet, "compute_loss", raise_out_of_memory)
    with pytest.raises(PolarrigError, match=r"out of memory.*normals\.batch"):
        train(sfp_set, tmp_path, small_recipe, NORMALS_ONLY, ignore_status)


def test_more_processes_than_gpus_are_rejected(sfp_set, small_recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("sfp_models.training.run.get_gpu_memory_bytes", lambda: 2**34)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(PolarrigError, match="--nproc-per-node 2"):
        train(sfp_set, tmp_path, small_recipe, NORMALS_ONLY, ignore_status)


def test_two_processes_share_the_schedule(sfp_set, tmp_path):
    command = [
        *(sys.executable, "-m", "torch.distributed.run"),
        *("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
        *("-m", "polarrig_cli", "sfp", "train", sfp_set, "--out", tmp_path),
        *("--every=8", "--workers=1", "--set=normals.width=4"),
        *("--set=normals.batch=2", "--set=normals.epochs=1"),
        *("--set=body.batch=2", "--set=body.epochs=1"),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("on 2 CPU processes") == 1
    sample_counts = re.findall(r"(\d+) samples  loss", result.stdout)
    assert sample_counts == ["4", "8", "4", "8"]


def test_single_subject_trains_and_reports_dependent_validation(small_recipe, tmp_path):
    simulate_sfp_set(tmp_path / "set", subjects=1, frames=10, size=64)
    train(tmp_path / "set", tmp_path / "run", small_recipe, NORMALS_ONLY, (lines := []).append)
    assert "not independent" in lines[0]
    with pytest.raises(PolarrigError, match="test split has no labelled frames"):
        evaluate(tmp_path / "run", tmp_path / "set")


def test_splits_never_share_a_subject(sfp_set, tmp_path):
    dataset = copy_with_splits(sfp_set, tmp_path / "no_validation", *["train"] * 3, *["test"] * 3)
    training, validation = split_training_and_validation(load_labelled_frames(dataset))
    assert list_subjects(training) == ["person0001", "person0002"]
    assert list_subjects(validation) == ["person0003"]
    with pytest.raises(PolarrigError, match="train split has no labelled frames"):
        train(copy_with_splits(sfp_set, tmp_path / "only_test", *["test"] * 6), tmp_path / "run")


def test_error_names_a_missing_label_file(sfp_set, small_recipe, tmp_path):
    dataset = shutil.copytree(sfp_set, tmp_path / "set")
    TakeFiles(dataset, "person0002_shots").get_normals_path(4).unlink()
    with pytest.raises(PolarrigError, match=r"normal_4\.pkl"):
        train(dataset, tmp_path / "run", small_recipe, NORMALS_ONLY, ignore_status)


def test_directory_with_unrelated_files_is_not_modified(sfp_set, small_recipe, tmp_path):
    (tmp_path / "cache").mkdir()
    with pytest.raises(PolarrigError, match="is not empty"):
        train(sfp_set, tmp_path, small_recipe, NORMALS_ONLY, ignore_status)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


def test_different_body_model_is_rejected(sfp_set, trained_run, tmp_path):
    dataset, run, model_path = tmp_path / "set", tmp_path / "run", tmp_path / "other.npz"
    save_smpl_npz(build_second_model(), model_path)
    simulate_sfp_set(dataset, subjects=2, frames=2, size=64, body_model=model_path)
    for operation in (
        lambda: Predictor(trained_run, model_path),
        lambda: evaluate(trained_run, dataset),
        lambda: train(dataset, run),
        lambda: train(dataset, run, options=Options(body_model=model_path, start_from=trained_run)),
    ):
        with pytest.raises(PolarrigError, match="different body model"):
            operation()


def test_moved_body_model_file_serves_every_gender(small_recipe, tmp_path):
    dataset, run, model_path = tmp_path / "set", tmp_path / "run", tmp_path / "model.npz"
    save_smpl_npz(build_second_model(), model_path)
    simulate_sfp_set(dataset, subjects=1, frames=4, size=64, body_model=model_path)
    options = Options(stages=["normals"], body_model=model_path)
    train(dataset, run, small_recipe, options, ignore_status)
    new_path = model_path.rename(tmp_path / "moved.npz")
    with pytest.raises(PolarrigError, match="current path as --body-model"):
        Predictor(run)
    predictor = Predictor(run, new_path)
    assert predictor.get_body_model("female") is predictor.get_body_model("male")


def test_original_phspd_layout_trains_with_the_paper_split(sfp_set, small_recipe, tmp_path):
    """The layout has JPEG pairs, fixed names, no manifest, and possibly other polarizer angles."""
    dataset, polarimetry = tmp_path / "phspd", Polarimetry(angle_zero_deg=90, angle_sign=-1)
    for subject, frames in zip((1, 4, 7), load_labelled_frames(sfp_set), strict=False):
        take = frames.take
        writer = TakeWriter(TakeFiles(dataset, f"subject{subject:02}_group1_time1"), take.rig)
        for frame in range(4):
            channels = apply_sensor_response(take.polar(frame), polarimetry)
            writer.write_polarization(frame, quantize_image(channels))
            writer.write_normals(frame, take.normals(frame))
            writer.write_mask("polar", frame, take.read_mask(frame))
        writer.write_bodies(frames[:4].bodies)
    shutil.rmtree(dataset / "polarization_lossless")
    for name in ("CamParams0906.pkl", "CamParams0909.pkl"):
        shutil.copy(sfp_set / name, dataset)
    train(dataset, tmp_path / "run", small_recipe, NORMALS_ONLY, ignore_status)
    info = TrainingRun.open(tmp_path / "run").info
    assert [subject_id.split()[0] for subject_id in info.trained_on] == ["subject01"]
    assert info.camera.polarimetry.angle_sign == -1
