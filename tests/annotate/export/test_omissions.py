"""Tests of the frames and takes that an export leaves out, and of the splits that remain."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from annotate.export.run import export
from annotate.export.take import FLAGGED_REASON
from annotate.labels import get_labels_path, load_labels
from annotate.storage.decisions import AcceptDecision, ReviewDecisions
from annotate.verify.run import verify
from polarrig.phspd.dataset import Dataset
from polarrig.phspd.manifest import Manifest


def flag_frames(study, take, frames):
    labels = load_labels(study, take)
    evidence = labels.evidence.copy()
    evidence["reprojection_px"][frames] = evidence["joint_miss_m"][frames] = 1000
    evidence["cloud_miss_m"][frames] = 1000
    replace(labels, evidence=evidence).save(get_labels_path(study, take))


def read_exported_frames(directory, take):
    with np.load(directory / f"{take}.npz") as stored:
        return stored["frames"].tolist()


def set_take_settings(study, take, **values):
    with study.editing() as settings:
        settings["takes"] = {take: values}


def test_flagged_frame_is_left_out_of_every_format(study, export_copy, run_cli, first_take):
    flag_frames(study, first_take, [7])
    for format_name in ("phspd", "smpl", "trc", "openpose"):
        options = "--format", format_name, "--workers", 1
        output = run_cli("export", study.root, export_copy, *options).stdout
        assert f"{first_take}: exported, 7 of 8" in output and "Flagged frames: 1 left" in output
    take = Dataset.open(export_copy).takes[first_take]
    assert take.entry.discarded == {7: FLAGGED_REASON} and not take.normals(7).values.size
    assert take.bodies.frames.tolist() == read_exported_frames(export_copy, first_take)
    assert take.bodies.frames.tolist() == list(range(7))
    assert (export_copy / f"{first_take}.trc").read_text().count("NaN") == 3 * (24 + 30)
    paths = sorted(export_copy.glob(f"{first_take}_openpose/color1_json/*"))
    people_counts = [len(json.loads(path.read_bytes())["people"]) for path in paths]
    assert people_counts[-2:] == [1, 0]


def test_flagged_frame_is_exported_if_accepted_or_requested(
    study, tmp_path, first_take, second_take
):
    def export_frames(**options):
        export(study, tmp_path / "out", "smpl", **options)
        return read_exported_frames(tmp_path / "out", first_take)

    flag_frames(study, first_take, [0, 1])
    assert export_frames() == list(range(2, 8))
    ReviewDecisions(frames=8, history=(AcceptDecision(start=1, stop=2),)).save(study, first_take)
    assert first_take in export(study, tmp_path / "out", "smpl", takes=[second_take]).failed
    assert export_frames() == list(range(1, 8))
    assert export_frames(include_flagged=True) == export_frames() == list(range(8))
    assert export_frames(include_flagged=False) == export_frames() == list(range(1, 8))


def test_test_split_without_labelled_frames_is_an_error(study, export_copy, second_take):
    flag_frames(study, second_take, slice(None))
    result = export(study, export_copy, workers=1)
    assert "test split has no labelled frames" in result.failed["manifest.json"]
    assert "test split has no labelled" in (export_copy / "DATA_CARD.md").read_text()
    verification = verify(export_copy, workers=1)
    assert verification.problems == [] and "test" in verification.empty_splits


@pytest.mark.parametrize(
    ("values", "reason"), [({"verdict": "redo"}, "is redo"), ({"excluded": True}, "as excluded")]
)
def test_take_that_does_not_count_is_removed(
    study, export_copy, run_cli, second_take, values, reason
):
    export(study, export_copy, "trc")
    set_take_settings(study, second_take, **values)
    output = run_cli("export", study.root, export_copy, "--workers", 1).stdout
    assert f"{second_take}: removed, because" in output and reason in output
    assert "The test split is empty" in output
    assert not list(export_copy.rglob("*subject02*"))
    for name in ("manifest.json", "DATA_CARD.md", "sample.zip"):
        assert b"subject02" not in (export_copy / name).read_bytes()
    assert "polarrig mark" in export(study, export_copy, takes=[second_take]).failed[second_take]

    set_take_settings(study, second_take)
    with study.editing() as settings:
        settings["subjects"]["subject02"]["split"] = "train"
    assert "released in the test split" in export(study, export_copy).failed[second_take]


def test_subject_without_takes_fills_no_split(study, export_copy):
    with study.editing() as settings:
        first, second = settings["subjects"].unwrap().values()
        settings["subjects"] = {"simulated": {}, "subject01": first, "subject02": second}
    for name in ("manifest.json", ".export/splits.json"):
        (export_copy / name).unlink()
    assert not export(study, export_copy, workers=1).failed
    splits = [subject.split for subject in Manifest.load(export_copy).subjects.values()]
    assert splits == ["train", "test"]


def test_unknown_format_matters_only_if_its_take_must_be_removed(study, tmp_path, first_take):
    export(study, directory := tmp_path / "out", "trc")
    shutil.copytree(directory / ".export/trc", directory / ".export/fbx")
    assert not export(study, directory, "trc").failed
    set_take_settings(study, first_take, excluded=True)
    result = export(study, directory, "trc")
    assert result.removed == [first_take] and "unknown format 'fbx'" in result.failed[first_take]


def test_corrupt_subject_of_a_deleted_take_does_not_hide_a_withdrawal(study, tmp_path, first_take):
    export(study, directory := tmp_path / "out", "trc")
    (directory / ".export/trc" / first_take / "subject").write_text('"subj')
    shutil.rmtree(study.get_take_directory(first_take))
    with study.editing() as settings:
        settings["subjects"]["subject01"]["withdrawn"] = True
    assert "may show a withdrawn subject" in export(study, directory, "trc").failed[first_take]
