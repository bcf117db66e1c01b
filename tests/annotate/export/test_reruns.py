"""Tests of resumed and incremental exports, and of error handling."""

import os
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from filelock import FileLock

from annotate.export import inventory
from annotate.export.run import export
from annotate.export.state import ExportState
from annotate.labels import get_labels_path, load_labels
from annotate.run import annotate
from annotate.storage.decisions import RejectDecision, ReviewDecisions
from annotate.verify.run import verify
from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.geometry.transforms import transform_points
from polarrig.phspd.dataset import Dataset
from polarrig.phspd.manifest import Manifest
from polarrig.phspd.writer import TakeWriter
from polarrig.take import Take


def read_modification_times(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".export" not in path.parts)
    return {path.relative_to(root).as_posix(): path.stat().st_mtime_ns for path in files}


def find_modified_files(before, root):
    return {
        path for path, time in read_modification_times(root).items() if before.get(path) != time
    }


def test_rerun_modifies_no_files(study, export_copy, first_take, second_take):
    before = read_modification_times(export_copy)
    assert export(study, export_copy, workers=1).unchanged == [first_take, second_take]
    assert read_modification_times(export_copy) == before


def test_rerun_repairs_missing_altered_and_unlisted_files(
    study, export_copy, shared_export, read_files, first_take
):
    (export_copy / f"color/view2/{first_take}/color_3.jpg").unlink()
    (export_copy / f"polar_normal/{first_take}/normal_0.pkl").write_bytes(b"truncated")
    (export_copy / f"bbx/{first_take}/.1234.partial.txt").write_text("left by a killed run")
    (export_copy / "CamParams0906.pkl").unlink()
    assert export(study, export_copy, workers=1).written == [first_take]
    assert read_files(export_copy) == read_files(shared_export)


@pytest.mark.parametrize("path", ["depth/view1/{}/depth_7.png", "pose/{}/pose.txt"])
def test_rerun_detects_missing_image_or_edited_table(
    study, export_copy, shared_export, read_files, first_take, path
):
    path = export_copy / path.format(first_take)
    if path.suffix == ".png":
        path.unlink()
    else:
        path.write_text("edited in place")
    assert export(study, export_copy, workers=1).written == [first_take]
    assert read_files(export_copy) == read_files(shared_export)


@pytest.mark.parametrize(
    ("format_name", "pattern"),
    [("phspd", "color/view2/{}/color_3.jpg"), ("trc", "{}.trc"), ("openpose", "{}_*/*/*3_*")],
)
def test_file_overwritten_with_the_same_size_and_time_is_restored(
    study, export_copy, first_take, format_name, pattern
):
    export(study, export_copy, format_name, workers=1)
    path = next(export_copy.glob(pattern.format(first_take)))
    data, status = path.read_bytes(), path.stat()
    path.write_bytes(bytes(len(data)))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert export(study, export_copy, format_name, workers=1).written == [first_take]
    assert path.read_bytes() == data


def test_rerun_reads_no_frame_files(study, export_copy, monkeypatch):
    export(study, export_copy, workers=1)
    monkeypatch.setattr(inventory, "compute_checksum", compute_checksum := Mock())
    assert len(export(study, export_copy, workers=1).unchanged) == 2
    compute_checksum.assert_not_called()


@pytest.mark.parametrize("contents", [b'{"inp', b"\xff\0", b"[1]"])
def test_corrupt_state_is_rebuilt(study, tmp_path, read_files, contents):
    export(study, directory := tmp_path / "out", "trc")
    expected = read_files(directory)
    for path in [*directory.glob(".export/*/*/*"), directory / ".export/splits.json"]:
        path.write_bytes(contents)
    result = export(study, directory, "trc")
    assert (len(result.written), result.failed) == (2, {})
    assert read_files(directory) == expected


def test_altered_record_does_not_reach_the_manifest(
    study, export_copy, shared_export, read_files, first_take
):
    path = export_copy / ".export/phspd" / first_take / "take.json"
    path.write_text(path.read_text().replace('"frames": 8', '"frames": 3'))
    assert export(study, export_copy, workers=1).written == [first_take]
    assert read_files(export_copy) == read_files(shared_export)


def test_damaged_recording_keeps_the_exported_frames(
    study, export_copy, shared_export, read_files, first_take
):
    for path in study.get_take_directory(first_take).glob("*.mcap"):
        os.truncate(path, path.stat().st_size // 3)
    assert "is truncated" in export(study, export_copy, workers=1).failed[first_take]
    assert read_files(export_copy) == read_files(shared_export)


@pytest.mark.parametrize(
    ("labelled_count", "message"),
    [(8, "frame 5 of color2 is missing"), (9, "8 labelled frames, and had 9")],
)
def test_changed_input_that_lost_data_replaces_no_export(
    study, export_copy, shared_export, read_files, monkeypatch, first_take, labelled_count, message
):
    state = ExportState(export_copy, "phspd", first_take)
    state.write_attribute("source", ("an earlier digest", labelled_count))
    (state.directory / "take.json").unlink()
    monkeypatch.setattr(Take, "has_image", lambda take, *key: key != ("color2", 5))
    assert message in export(study, export_copy, workers=1).failed[first_take]
    assert read_files(export_copy) == read_files(shared_export)
    assert export(study, export_copy, allow_loss=True, workers=1).written == [first_take]


def test_interrupted_export_lists_no_partial_take_and_resumes(
    study, shared_export, tmp_path, read_files, monkeypatch, first_take, second_take
):
    directory, written_frames, write_polarization = (
        tmp_path / "out",
        [],
        TakeWriter.write_polarization,
    )

    def write_or_interrupt(writer, frame, channels, **options):
        written_frames.append(frame)
        if len(written_frames) == 8 + 6:
            raise KeyboardInterrupt
        write_polarization(writer, frame, channels, **options)

    monkeypatch.setattr(TakeWriter, "write_polarization", write_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        export(study, directory, workers=1)
    assert (
        [*Dataset.open(directory).takes]
        == [path.name for path in directory.glob("pose/*")]
        == [first_take]
    )
    assert [problem.split(":")[0] for problem in verify(directory, workers=1).problems] == [
        second_take
    ]
    export(study, directory, workers=1)
    assert written_frames[8 + 6 :] == [4, 5, 6, 7]
    assert read_files(directory) == read_files(shared_export)


def test_rejected_frame_keeps_images_and_rewrites_only_nearby_labels(
    study, export_copy, first_take
):
    ReviewDecisions(frames=8, history=(RejectDecision(start=7, stop=8),)).save(study, first_take)
    before = read_modification_times(export_copy)
    assert "polarrig annotate" in export(study, export_copy, workers=1).failed[first_take]
    assert read_modification_times(export_copy) == before

    annotate(study, workers=1)
    assert export(study, export_copy, workers=1).written == [first_take]
    changed = find_modified_files(before, export_copy)
    assert not [path for path in changed if path.endswith((".jpg", ".png", "_1.pkl"))]
    take = Dataset.open(export_copy).takes[first_take]
    assert take.bodies.frames.tolist() == list(range(7))
    assert take.entry.discarded == {7: "rejected in review"}
    assert take.image("color1", 7).any() and not take.read_mask(7).values.size
    assert verify(export_copy, workers=1).problems == []


def test_missing_images_are_written_blank_and_listed(
    study, tmp_path, monkeypatch, run_cli, first_take
):
    missing_images, read_image = (
        {("polar", 0), ("color2", 1), *((f"depth{index}", 3) for index in (1, 2, 3))},
        Take.image,
    )
    monkeypatch.setattr(
        Take,
        "image",
        lambda take, *key, **_: None if key in missing_images else read_image(take, *key),
    )
    assert export(study, tmp_path / "out", takes=[first_take], workers=1).written == [first_take]
    take = Dataset.open(tmp_path / "out").takes[first_take]
    assert missing_images <= {
        (camera, index) for camera, frames in take.entry.missing.items() for index in frames
    }
    with pytest.raises(UnreadableImage, match="blank"):
        take.image("color2", 1)
    assert not take.read_clothing(3).observed.any() and not take.normals(3).nonzero_mask.any()
    assert take.entry.discarded == {0: "the polarization image is missing"}
    assert take.bodies.frames.tolist() == list(range(1, 8)) and not take.read_mask(0).values.size
    assert verify(tmp_path / "out", workers=1).problems == []
    output = run_cli("export", study.root, tmp_path / "out", "--take", first_take).stdout
    assert "without a polarization image: 1 left out" in output and "1 of color2" in output


def test_failed_take_sets_exit_status_without_stopping_others(
    study, tmp_path, run_cli, first_take, second_take
):
    (study.get_results_directory(first_take) / "labels.npz").write_bytes(b"damaged")
    result = run_cli("export", study.root, tmp_path / "out", "--workers", 1, status=1)
    assert f"Error: {first_take}: " in result.stderr and f"{second_take}: exported" in result.stdout
    assert "the body model is not SMPL v1.0.0" in result.stdout


def test_labels_of_outdated_calibration_are_not_exported(study, tmp_path, first_take):
    path = study.get_calibration_path(study.get_calibration_name(study.read_take_info(first_take)))
    path.write_text(path.read_text().replace("translation = [", "translation = [ ", 1))
    assert "polarrig annotate" in export(study, tmp_path / "out", "smpl").failed[first_take]
    assert not (tmp_path / "out").exists()


def test_rig_without_polarization_camera_suggests_smpl_format(study, tmp_path, run_cli, first_take):
    path = study.get_calibration_path(study.get_calibration_name(study.read_take_info(first_take)))
    path.write_text(path.read_text().replace('kind = "polarization"', 'kind = "color"'))
    assert "--format smpl" in run_cli("export", study.root, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()


def test_locked_or_unsuitable_output_directory_is_rejected(study, export_copy, tmp_path):
    (tmp_path / "third_party" / "pose").mkdir(parents=True)
    with FileLock(export_copy / ".export" / "lock"):
        for directory, message in (
            (export_copy, "Another run"),
            (study.root, "contains a study"),
            (tmp_path, "contains a study"),
            (tmp_path / "third_party", "not from an export"),
        ):
            with pytest.raises(PolarrigError, match=message):
                export(study, directory, workers=1)


def test_two_workers_write_identical_files(
    shared_study, shared_export, tmp_path, read_files, first_take
):
    assert export(shared_study, tmp_path, takes=[first_take], workers=2).written == [first_take]
    take_files = {path: data for path, data in read_files(tmp_path).items() if first_take in path}
    assert len(take_files) > 100 and take_files.items() <= read_files(shared_export).items()


def shift_labels(study, take):
    """Change the labels but not their inputs, as another machine or release may do."""
    labels = load_labels(study, take)
    shifted = {name: getattr(labels, name) + 0.01 for name in ("translations", "joints")}
    replace(labels, **shifted).save(get_labels_path(study, take))
    return shifted["joints"]


def test_recomputed_labels_replace_exported_labels(study, export_copy, first_take):
    export(study, export_copy, "smpl")
    joints = shift_labels(study, first_take)
    assert (
        export(study, export_copy, "smpl").written
        == export(study, export_copy, workers=1).written
        == [first_take]
    )
    with np.load(export_copy / f"{first_take}.npz") as stored:
        np.testing.assert_array_equal(stored["joints"], joints)
    polar = study.rig(study.read_take_info(first_take))["polar"]
    np.testing.assert_allclose(
        Dataset.open(export_copy).takes[first_take].bodies.joints,
        transform_points(polar.camera_from_world, joints),
        atol=1e-6,
    )


@pytest.mark.parametrize("format_name", ["phspd", "trc"])
def test_unselected_take_with_changed_labels_is_reported(
    study, export_copy, first_take, second_take, format_name
):
    export(study, export_copy, format_name, workers=1)
    assert not export(study, export_copy, format_name, takes=[second_take], workers=1).failed
    shift_labels(study, first_take)
    assert (
        "Export it too"
        in export(study, export_copy, format_name, takes=[second_take], workers=1).failed[
            first_take
        ]
    )


def test_manifest_is_read_once_per_run(study, export_copy, monkeypatch):
    load_manifest = Mock(wraps=Manifest.load)
    monkeypatch.setattr(Manifest, "load", load_manifest)
    assert not export(study, export_copy, workers=1).failed
    load_manifest.assert_called_once()
