"""Damaged recordings are refused, and a take's digest follows the contents of its files."""

import os
import shutil
from pathlib import Path

import pytest

from annotate.storage.takes import TakeHandle
from capture.storage.take_log import load_take_statistics
from polarrig import status
from polarrig.errors import DamagedRecording, InputUnavailable, PolarrigError
from polarrig.io import digests
from polarrig.io.file_references import add_file_references
from polarrig.recording import RecordingWriter
from polarrig.study import Study

FOOTAGE_TAKE = "clip 2?"


@pytest.fixture(autouse=True)
def work_in_copy(tmp_path, monkeypatch):
    for name in ("study", "imported", "footage", "dataset"):
        shutil.copytree(Path(__file__).parents[2] / "stored/v1" / name, tmp_path / "v1" / name)
    monkeypatch.chdir(tmp_path / "v1")
    monkeypatch.setattr(digests, "_FINE_TIMESTAMP_RESOLUTION_NS", 0)


def open_handle(root="study", name="walk"):
    return TakeHandle.from_study(Study.open(root), name)


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 3)


def zero_block(path):
    """Overwrite 200 bytes in the middle, and keep the size and the modification time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 200] = bytes(200)
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("damage_file", "cause"),
    [(truncate_file, "is truncated"), (Path.unlink, "is missing"), (zero_block, "differs from")],
)
def test_a_damaged_recording_is_refused_until_it_is_restored(damage_file, cause):
    path, digest = Path("study/takes/walk/polar-1.mcap"), open_handle().digest
    original = path.read_bytes()
    damage_file(path)
    for open_take in (open_handle, lambda: Study.open("study").take("walk")):
        with pytest.raises(DamagedRecording, match=f"polar-1.mcap {cause}.*--accept-loss walk"):
            open_take()
    (row,) = status("study")
    assert row.state == "unreadable" and cause in row.error
    path.write_bytes(original)
    assert open_handle().digest == digest


def test_an_accepted_loss_is_counted_and_covers_no_later_damage(run_cli):
    path, intact = Path("study/takes/walk/kinect2-1.mcap"), open_handle()
    recording_id = intact.recording_id
    path.rename("backup")
    output = run_cli("collect", "study", "--accept-loss", "walk").output
    assert "kinect2-1.mcap is missing" in output
    handle = open_handle()
    assert handle.digest != intact.digest and handle.recording_id == recording_id
    assert load_take_statistics(handle.study, "walk").cameras["depth2"].dropped == 2
    Path("backup").rename(path)
    assert open_handle().digest == intact.digest
    truncate_file(path)
    with pytest.raises(DamagedRecording):
        open_handle()


def test_without_a_log_a_repair_changes_the_digest_and_truncation_is_refused():
    Path("study/takes/walk/recording.json").unlink()
    path, digest = Path("study/takes/walk/polar-1.mcap"), open_handle().digest
    zero_block(path)
    damaged = open_handle()
    assert damaged.digest != digest
    assert damaged.loaded.image("color1", 0)
    truncate_file(path)
    with pytest.raises(DamagedRecording, match="is truncated"):
        open_handle()


def test_without_a_log_a_camera_that_stops_halfway_has_dropped_frames():
    study = Study.open("study")
    take, directory = study.take("walk"), study.get_take_directory("walk")
    images = {camera: take.image(camera, 0).pixels for camera in ("polar", "depth1")}
    for path in (*directory.glob("*.mcap"), directory / "recording.json"):
        path.unlink()
    with RecordingWriter(directory / "all.mcap") as writer:
        for camera, frame_count in (("polar", 20), ("depth1", 10)):
            for frame in range(frame_count):
                time_ns = frame * 33_000_000 + take.info.source.latency_ns[camera]
                writer.write_sample(camera, take.views[camera].kind, time_ns, images[camera])
    cameras = load_take_statistics(study, "walk").cameras
    assert cameras["depth1"].dropped in (9, 10)  # One frame at a boundary may go uncounted.
    assert (cameras["polar"].dropped, cameras["color2"].dropped) == (0, 20)


@pytest.mark.parametrize(
    ("root", "name", "path"),
    [
        ("study", "walk", "study/takes"),
        ("imported", FOOTAGE_TAKE, "footage"),
        ("imported", "walk", "dataset"),
    ],
)
def test_an_unreachable_file_is_not_a_corrupt_image(root, name, path):
    take = open_handle(root, name).loaded
    Path(path).rename("offline")
    with pytest.raises(InputUnavailable):
        take.image("color1", 1)
    Path("offline").rename(path)
    assert take.image("color1", 1)


def test_damage_during_a_run_fails_the_take_and_afterwards_omits_the_view():
    handle = open_handle("imported", FOOTAGE_TAKE)
    take = handle.loaded
    zero_block(Path("footage/color1/1.jpg"))
    with pytest.raises(PolarrigError, match="changed while they were read"):
        take.image("color1", 1)
    damaged = open_handle("imported", FOOTAGE_TAKE)
    assert damaged.digest != handle.digest
    assert damaged.loaded.image("color1", 1) is None and damaged.loaded.image("color1", 0)


def test_an_edit_inside_a_directory_changes_the_digest_but_not_the_recording_id():
    before = open_handle("imported")
    recording_id = before.recording_id
    with next(Path("dataset/depth/view1/walk").iterdir()).open("r+b") as file:
        file.write(b"edit")
    after = open_handle("imported")
    assert after.digest != before.digest and after.recording_id == recording_id


def test_copying_or_unplugging_changes_no_digest(tmp_path, monkeypatch):
    study = Study.open("imported")
    for name in study.take_names():  # The stored takes have no `links`.
        study.write_take_info(add_file_references(study.read_take_info(name), study.root))
    takes = [("study", "walk"), ("imported", "walk"), ("imported", FOOTAGE_TAKE)]
    expected = [open_handle(*take).digest for take in takes]
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "copy", copy_function=shutil.copy))
    assert [open_handle(*take).digest for take in takes] == expected
    shutil.rmtree("footage")
    shutil.rmtree("dataset")
    assert [open_handle(*take).digest for take in takes] == expected


def test_unchanged_files_are_not_read_again(monkeypatch):
    digest = open_handle().digest
    monkeypatch.delattr(digests, "_hash_files")
    assert open_handle().digest == digest
