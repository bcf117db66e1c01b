"""Files as version 1 stored them, which every later release must open.

`v1/` is a two-frame rehearsal at a tenth of the image size, annotated, reviewed, exported and
imported again, with its absolute paths made relative. It also has a trained run with one of its
predictions, and a run that was interrupted halfway through stage 1 on `sfp_set`.

Never regenerate these files: fix the reader, and store a new version's files in a new directory.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from annotate.labels import DiscardReason, load_labels
from annotate.pipeline.stages.body_shape import StoredShape
from annotate.quality.scoring import scores
from annotate.storage.decisions import ReviewDecisions
from annotate.verify.run import verify
from capture.storage.take_log import TakeLog, load_all_take_logs
from fitting.model_files import load_body_model
from polarrig.geometry.transforms import transform_points
from polarrig.phspd.dataset import Dataset
from polarrig.phspd.manifest import Manifest
from polarrig.recording import open_recorded_streams
from polarrig.skeleton import KinectJoint, KinectTrackingState, SmplJoint
from polarrig.study import Study
from polarrig.take import TakeInfo
from polarrig.utils.files import compute_checksum
from sfp_models.checkpoints import TrainingRun
from sfp_models.prediction import predict
from sfp_models.training.run import Options, train

FRAME_TIMES_NS = [1798905843112314993, 1798905843143734335]
LEFT_WRIST_M = [-0.0224, -0.5231, 1.2666]


@pytest.fixture(autouse=True)
def work_in_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1"))


@pytest.fixture
def study():
    return Study.open("study")


def test_settings(study):
    settings = study.settings
    assert (study.get_subject("simulated").gender, settings.annotate.gate_px) == ("female", 60)
    assert list(settings.capture.nodes) == ["polar", "kinect1", "kinect2", "kinect3"]
    assert settings.capture.plan["group1"].repeats == 4


def test_calibration(study):
    rig = study.rig(study.read_take_info("walk"))
    camera = rig["color2"]
    assert (camera.size, rig.find_paired_camera(rig["depth2"]).name) == ((192, 108), "color2")
    assert camera.matrix[0] == approx([105.92, 0, 97.37], abs=0.01)
    assert camera.distortion == approx([0.03, -0.025, 0.0004, -0.0003, 0.004])
    assert camera.position == approx([-1.1076, -2.6223, 1.3382], abs=1e-4)


def test_recording(study):
    take = study.take("walk")
    assert take.times_ns.tolist() == FRAME_TIMES_NS
    assert take.image_indices["depth2"].tolist() == [1, 2]
    assert take.image("polar", 0).pixels.sum() == 6228310
    assert take.image("depth1", 0).pixels[20, 25] == 2826
    assert take.image("color1", 0).pixels.mean((0, 1)) == approx([115.8, 124.9, 130.4], abs=0.5)

    depth = take.views["depth1"]
    assert (depth.infrared.read(0).sum(), depth.body_index.read(0).sum()) == (2265865, 518925)
    spine = depth.skeletons.read(0)[0, KinectJoint.SPINE_BASE]
    assert spine == approx([0.1098, -0.0232, 2.2333, KinectTrackingState.TRACKED], abs=1e-4)
    streams = open_recorded_streams(study.get_take_directory("walk"), take.info.source)
    assert streams["polar"]["polarization"].read_exposure_ns(0) == 8_000_000


def test_recording_log(study):
    (log,) = load_all_take_logs(study)
    assert (log.name, log.verdict, log.statistics.frames) == ("walk", "keep", 2)
    assert log.offsets_ns["color1"] == 77236370
    assert log.checksums == {
        p.name: compute_checksum(p) for p in study.get_take_directory("walk").glob("*.mcap")
    }


def test_imported_takes(study):
    recorded, imported = study.take("walk"), Study.open("imported")
    assert imported.take_names() == ["clip 2?", "walk"]
    footage, phspd = map(imported.take, imported.take_names())
    assert footage.times_ns.tolist() == [0, 40_000_000]
    assert np.diff(phspd.times_ns) == np.diff(FRAME_TIMES_NS)
    for take in (footage, phspd):
        ours, original = (t.image("color1", 1).pixels.astype(int) for t in (take, recorded))
        assert np.abs(ours - original).mean() < 3


def test_labels_keep_their_meaning_in_the_bundled_model(study):
    labels, model = load_labels(study, "walk"), load_body_model()
    assert labels.times_ns.tolist() == FRAME_TIMES_NS
    assert labels.discards.tolist() == ["", DiscardReason.REJECTED]
    assert labels.joints[0, SmplJoint.LEFT_WRIST] == approx(LEFT_WRIST_M, abs=1e-4)
    assert labels.evidence["cloud_miss_m"][0] == approx(0.00489, abs=1e-5)
    assert np.isfinite(scores(labels.evidence)[0])
    assert labels.body_model_digest == model.digest
    posed = model.with_shape(labels.betas).with_pose(labels.poses[0], labels.translations[0])
    assert posed.joints == approx(labels.joints[0], abs=1e-6)


def test_shape_and_shifts(study):
    shape = StoredShape.load(*study.root.glob("results/subjects/simulated/*.npz"))
    assert list(shape.sources.keys) == ["walk"]
    assert shape.estimate.betas == approx(load_labels(study, "walk").betas)
    assert shape.estimate.clothing_m.mean() == approx(0.01232, abs=1e-5)
    assert shape.estimate.shifts["kinect"][KinectJoint.RIGHT_THUMB, 2] == approx(0.04118, abs=1e-5)


def test_review_decisions(study):
    decisions = ReviewDecisions.load(study, "walk")
    assert decisions.get_verdicts(2).tolist() == ["accept", "reject"]
    mute, move = decisions.edits
    assert (mute.camera, move.joint, move.frame, move.camera) == (
        "color3",
        "LEFT_WRIST",
        1,
        "color1",
    )
    assert move.position_m == approx((-0.130, -0.357, 1.906), abs=1e-3)


def test_dataset(study):
    assert not verify("dataset", workers=1).problems
    (take,) = Dataset.open("dataset").split("train")
    assert (take.subject_entry.gender, take.entry.discarded) == (
        "female",
        {1: DiscardReason.REJECTED},
    )
    polar_from_world = study.rig(study.read_take_info("walk"))["polar"].camera_from_world
    wrist = transform_points(polar_from_world, np.array(LEFT_WRIST_M))
    assert take.bodies.joints[0, SmplJoint.LEFT_WRIST] == approx(wrist, abs=2e-4)
    assert take.read_mask(0).bounds == (64, 86, 7, 81)
    assert take.read_segmentation(0, "depth1").sum() == 60
    assert take.read_clothing(0).offsets_m.mean() == approx(0.01112, abs=1e-5)
    normals = take.normals(0)
    assert normals.values[normals.nonzero_mask].mean(0) == approx([-0.082, 0.087, -0.739], abs=1e-3)


def test_training_run():
    info = TrainingRun.open(Path("run")).info
    assert (info.seed, info.recipe.size, info.recipe.normals.width) == (7, 64, 2)
    assert info.camera.intrinsics == (128, 128, 31.5, 31.5)
    assert info.body_model_digests == {"male": load_body_model().digest}


def test_trained_run_repeats_its_prediction():
    (prediction,) = predict("trained_run", ["prediction/polar_0.png"], "results", refine=False)
    directories = prediction.folder, Path("prediction/expected")
    normals, expected_normals = (np.load(directory / "normal.npy") for directory in directories)
    body, expected = (json.loads((path / "body.json").read_text()) for path in directories)
    assert expected_normals.any()
    assert normals == approx(expected_normals, abs=0.01)
    assert np.array(body["joints"]) == approx(np.array(expected["joints"]), abs=0.002)


def test_interrupted_run_resumes():
    run = Path("interrupted_run")
    options = Options(mixed_precision=False, workers=0, stages=["normals"])
    progress = train(Path("sfp_set"), run, TrainingRun.open(run).info.recipe, options)["normals"]
    assert progress.samples == 16
    assert progress.best_error == approx(52.76, abs=0.05)


@pytest.mark.parametrize(
    ("model", "path"),
    [
        (TakeInfo, "imported/takes/clip 2%3F/take.json"),
        (TakeLog, "study/takes/walk/recording.json"),
        (ReviewDecisions, "study/review/walk.json"),
        (Manifest, "dataset/manifest.json"),
    ],
)
def test_files_are_rewritten_with_their_stored_keys(model, path):
    rewritten = model.from_json_file(Path(path)).model_dump(mode="json", exclude_unset=True)
    assert rewritten == json.loads(Path(path).read_text())
