"""Tests of splits, the data card, the sample, face blurring and subject withdrawal."""

import shutil
from collections import Counter
from unittest.mock import Mock
from zipfile import ZipFile

import cv2
import numpy as np
import pytest

from annotate.detection.detectors.blazepose import PersonCrop
from annotate.export.dataset import head_detection
from annotate.export.dataset.face_blur import blur_faces
from annotate.export.dataset.head_detection import IncrementalPersonDetector
from annotate.export.dataset.head_regions import locate_subject_head, project_head
from annotate.export.dataset.splits import assign_splits
from annotate.export.formats import phspd
from annotate.export.run import export
from annotate.labels import load_labels
from annotate.verify.run import verify
from annotate.visualization import overlay_video
from polarrig.geometry.patch import ImagePatch
from polarrig.io.video import VideoStream
from polarrig.phspd import published
from polarrig.phspd.data_card import render_data_card
from polarrig.phspd.dataset import Dataset
from polarrig.phspd.manifest import Manifest
from polarrig.settings import SubjectSettings
from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.scene.subject import SimulatedSubject
from simulation.simulate import simulate
from simulation.truth import load_truth
from tests.annotate.synthetic_keypoints import RIG


def measure_retained_detail(before, after, pixel, radius_px):
    """Return the fraction of the high-frequency detail around `pixel` that remains."""
    windows = (
        cv2.getRectSubPix(np.float32(image[..., 0]), (2 * radius_px,) * 2, tuple(pixel))
        for image in (before, after)
    )
    old, new = (
        cv2.GaussianBlur(window, None, 0.7) - cv2.GaussianBlur(window, None, 2)
        for window in windows
    )
    return (old * new).sum() / (old * old).sum()


def test_new_subject_changes_no_assignment_and_empty_splits_fill_first():
    names = [f"P{number}" for number in range(24)]
    splits = assign_splits(names, {})
    assert [splits[name] for name in names[:3]] == ["train", "test", "validation"]
    assert Counter(splits.values()) == {"train": 16, "test": 6, "validation": 2}
    assert all(assign_splits(names[:n], {}).items() <= splits.items() for n in range(24))
    assert assign_splits(sorted(published.SUBJECT_NAMES), {})["subject04"] == "validation"


def test_configured_split_takes_precedence():
    assert assign_splits(["A", "B", "C"], {"A": "test", "C": "test"}) == {
        "A": "test",
        "B": "train",
        "C": "test",
    }


def test_changing_a_released_split_is_refused(
    study, export_copy, shared_export, read_files, first_take, second_take
):
    with study.editing() as settings:
        settings["subjects"]["subject02"]["split"] = "train"
    for takes in ([], [first_take]):
        failed = export(study, export_copy, takes=takes, workers=1).failed
        assert 'Set split = "test", or export to a new directory' in failed[second_take]
    assert read_files(export_copy) == read_files(shared_export)


def test_released_splits_survive_interrupted_rewrite(study, export_copy, monkeypatch):
    with study.editing() as settings:  # A new directory would give subject02 the train split.
        settings["subjects"] = dict(reversed(settings["subjects"].unwrap().items()))

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(phspd, "write_takes", raise_interrupt)
        export(study, export_copy, blur_faces=True, workers=1)
    export(study, export_copy, blur_faces=False, workers=1)
    splits = [subject.split for subject in Manifest.load(export_copy).subjects.values()]
    assert splits == ["train", "test"]


def test_sample_archive_passes_verification(shared_export, tmp_path):
    with ZipFile(shared_export / "sample.zip") as archive:
        archive.extractall(tmp_path)
    result = verify(tmp_path / "sample", workers=1)
    assert (result.take_count, result.frame_count, result.problems) == (2, 6, [])


def test_data_card_reports_quality_and_escapes_markup(shared_export, first_take):
    manifest = Manifest.load(shared_export)
    take = manifest.takes[first_take]
    assert 0 < take.quality["cloud_miss_m"] < 0.01
    assert (
        f"{take.quality['cloud_miss_m'] * 1000:.1f} mm"
        in (shared_export / "DATA_CARD.md").read_text()
    )
    card = render_data_card(manifest.model_copy(update={"takes": {"<b>a|b</b>\n*é*": take}}))
    assert r"| \<b\>a\|b\</b\> \*é\* | 8 of 8 |" in card
    assert "| Cloud distance |" in card


def test_export_contains_no_study_keys_or_paths(study, tmp_path, read_files, first_take):
    (study.root / "rig.key").write_text("a-shared-secret")
    export(study, tmp_path / "out", takes=[first_take], workers=1)
    files = read_files(tmp_path / "out")
    assert not any(b"a-shared-secret" in data or bytes(tmp_path) in data for data in files.values())
    root_files = {path for path in files if "/" not in path and not path.startswith("CamParams")}
    assert root_files == {"manifest.json", "DATA_CARD.md", "sample.zip"}


@pytest.mark.parametrize("take_deleted", [False, True])
def test_withdrawn_subject_is_removed_from_every_format(
    study, export_copy, first_take, second_take, take_deleted
):
    for format_name in ("trc", "openpose"):
        export(study, export_copy, format_name, workers=1)
    with study.editing() as settings:
        settings["subjects"]["subject01"]["withdrawn"] = True
    if take_deleted:
        shutil.rmtree(study.get_take_directory(first_take))
        shutil.rmtree(study.get_subject_directory("subject01"))
    result = export(study, export_copy, "smpl")
    assert (result.removed, result.written) == ([first_take], [second_take])
    assert not list(export_copy.rglob("*subject01*"))
    for name in ("manifest.json", "DATA_CARD.md", "sample.zip"):
        assert b"subject01" not in (export_copy / name).read_bytes()
    assert Manifest.load(export_copy).subjects["subject02"].split == "test"
    assert verify(export_copy, workers=1).problems == []


def test_take_exported_under_another_subject_is_withdrawn(study, export_copy, first_take):
    study.write_take_info(study.read_take_info(first_take).model_copy(update={"subject": "Ann"}))
    study.add_subject("Ann", SubjectSettings(withdrawn=True))
    assert export(study, export_copy, "smpl").removed == [first_take]
    assert not list(export_copy.rglob(f"*{first_take}*"))


def test_withdrawn_file_without_export_state_is_reported(study, tmp_path, first_take):
    export(study, directory := tmp_path / "output", "trc")
    shutil.rmtree(directory / ".export")
    with study.editing() as settings:
        settings["subjects"]["subject01"]["withdrawn"] = True
    assert f"{first_take}.trc" in export(study, directory, "smpl").failed[first_take]
    (directory / f"{first_take}.trc").unlink()
    assert not export(study, directory, "smpl").failed


def test_missing_file_of_another_take_does_not_block_withdrawal(
    study, export_copy, first_take, second_take
):
    (export_copy / f"color/view1/{second_take}/color_0.jpg").unlink()
    with study.editing() as settings:
        settings["subjects"]["subject01"]["withdrawn"] = True
    result = export(study, export_copy, workers=1)
    assert (result.removed, result.written) == ([first_take], [second_take])
    assert not list(export_copy.rglob("*subject01*"))


def test_withdrawal_of_unknown_subject_stops_export(run_cli, study, tmp_path):
    with study.editing() as settings:
        settings["subjects"]["Subject1"] = {"withdrawn": True}
    result = run_cli("export", study.root, tmp_path / "new", "--format", "smpl", status=1)
    assert "'Subject1' has withdrawn" in result.output
    assert not (tmp_path / "new").exists()


def test_blur_affects_only_faces_and_persists(
    study, export_copy, shared_export, first_take, second_take, monkeypatch
):
    monkeypatch.setattr(head_detection, "find_people", lambda image: [])  # Blur by the label only.
    result = export(study, export_copy, takes=[first_take], blur_faces=True, workers=1)
    assert result.written == [first_take] and "not blurred" in result.failed[second_take]
    unblurred, blurred = (
        Dataset.open(root).takes[first_take] for root in (shared_export, export_copy)
    )
    for name in ("polar", "color1", "color2"):
        head, knee = unblurred.rig[name].project(
            unblurred.bodies.joints[4, [SmplJoint.HEAD, SmplJoint.LEFT_KNEE]]
        )
        before, after = unblurred.image(name, 4), blurred.image(name, 4)
        assert measure_retained_detail(before, after, head, 10) < 0.2
        assert measure_retained_detail(before, after, knee, 10) == pytest.approx(1)
    for name in ("depth1", "depth2", "depth3"):
        joints = unblurred.bodies.joints[4, [SmplJoint.HEAD, SmplJoint.LEFT_KNEE]]
        (x, y), (knee_x, knee_y) = unblurred.rig[name].project(joints).astype(int)
        before, after = unblurred.image(name, 4), blurred.image(name, 4)
        head = slice(y - 5, y + 5), slice(x - 5, x + 5)
        assert before[head].any() and not after[head].any()
        assert not blurred.read_segmentation(4, name)[head].any()
        assert after[knee_y, knee_x] == before[knee_y, knee_x]
    assert Dataset.open(export_copy).takes[second_take].entry.faces_blurred is False
    assert second_take.encode() not in (export_copy / "sample.zip").read_bytes()
    assert verify(export_copy, workers=1).problems == []
    assert export(study, export_copy, takes=[first_take], workers=1).unchanged == [first_take]


def test_overlay_video_is_blurred_and_stays_blurred(
    shared_study, tmp_path, first_take, second_take, monkeypatch
):
    monkeypatch.setattr(head_detection, "find_people", lambda image: [])
    monkeypatch.setattr(overlay_video, "draw_body", Mock())  # The body would hide the face.
    monkeypatch.setattr(overlay_video, "_tile_images", lambda views: views[1])
    camera = shared_study.rig(shared_study.read_take_info(first_take))["color1"]

    def export_frame(**options):
        options |= {"takes": [first_take], "view_height_px": camera.size[1]}
        result = export(shared_study, tmp_path, "overlay", **options)
        return VideoStream(tmp_path / f"{first_take}.mp4").read(4), result

    before, _ = export_frame()
    shutil.copy(tmp_path / f"{first_take}.mp4", tmp_path / f"{second_take}.mp4")
    after, result = export_frame(blur_faces=True)
    assert "not blurred in its overlay files" in result.failed[second_take]
    joints = load_labels(shared_study, first_take).joints[4]
    head, knee = camera.project(joints[[SmplJoint.HEAD, SmplJoint.LEFT_KNEE]])
    assert measure_retained_detail(before, after, head, 10) < 0.2
    assert measure_retained_detail(before, after, knee, 10) > 0.7
    shutil.rmtree(tmp_path / ".export")
    assert measure_retained_detail(before, export_frame()[0], head, 10) < 0.2


def test_overlay_parts_are_joined_in_order_with_even_timestamps(
    shared_study, tmp_path, first_take, monkeypatch
):
    monkeypatch.setattr("annotate.export.formats.overlay._FRAMES_PER_PART", 7)
    monkeypatch.setattr(
        overlay_video.OverlayVideo,
        "render_views",
        lambda _, frame: [np.full((32, 48, 3), 30 * frame, np.uint8)],
    )
    assert not export(shared_study, tmp_path, "overlay", takes=[first_take], workers=1).failed
    video = VideoStream(tmp_path / f"{first_take}.mp4")
    np.testing.assert_allclose(np.diff(video.times_ns), [1e9 / 30] * 7, rtol=0.01)
    assert [round(video.read(frame).mean() / 30) for frame in range(8)] == [*range(8)]
    assert len([*tmp_path.rglob("*.mp4")]) == 1


def test_detector_reruns_only_in_regions_changed_outside_subject(monkeypatch):
    detector_inputs = []
    monkeypatch.setattr(
        head_detection,
        "find_people",
        lambda region: detector_inputs.append(region) or [PersonCrop(np.zeros(2), np.ones(2))],
    )
    detector, image = IncrementalPersonDetector(), np.full((360, 640, 3), 100, np.uint8)
    body = ImagePatch(np.ones((200, 60), bool), 290, 80)

    def count_detector_calls():
        detector_inputs.clear()
        whole_image_crops, tile_crops = detector.detect_people(image, body, margin_px=10)
        assert len(whole_image_crops + tile_crops) == 13 and tile_crops[-1].hips.tolist() == [
            460,
            180,
        ]
        return len(detector_inputs)

    assert count_detector_calls() == 13
    image[body.slices] = 0
    assert count_detector_calls() == 0
    image[8:20, 8:20] += 3
    assert count_detector_calls() == 0
    image[8:20, 8:20] += 3  # Gradual changes accumulate.
    assert count_detector_calls() == 2 and all(
        region[10, 10, 0] == 106 for region in detector_inputs
    )


@pytest.mark.parametrize(("offset_px", "head_count"), [(0, 0), (120, 1)])
def test_a_small_person_found_in_the_subjects_clothes_is_not_blurred(
    monkeypatch, offset_px, head_count
):
    camera, image = RIG["color1"], np.zeros((*RIG["color1"].size[::-1], 3), np.uint8)
    subject_head = camera.position + 3 * camera.world_from_camera[:3, 2]
    center_px = project_head(camera, subject_head).center_px + np.array([0, 200])
    mask = ImagePatch(np.ones((300, 140), bool), *(center_px - (70, 150)).astype(int))
    points_px = center_px + np.linspace((0, -60), (0, 100), 33)
    points_px[:11, 0] += offset_px  # A face that looks out from behind the subject is real.
    crops = [PersonCrop(center_px, center_px - (0, 100))]
    detector = Mock(detect_people=lambda *_: (crops, []))
    landmarks = Mock(points=points_px, presence=1.0)
    monkeypatch.setattr(head_detection, "find_landmarks", lambda *_: landmarks)
    regions = [*head_detection.detect_heads(camera, image, detector, mask, subject_head)]
    assert len(regions) == head_count and all(each.is_behind(subject_head) for each in regions)


def test_bystander_is_blurred_in_every_view_and_unlabelled_frame_entirely(tmp_path, monkeypatch):
    posed_people, build_surface = {}, SimulatedSubject.build_surface_at

    def record_person(person, motion, time_s):
        pose = motion.resample(np.array([time_s]))
        posed_people[id(person)] = person.body.with_pose(pose.poses[0], pose.translations[0])
        return build_surface(person, motion, time_s)

    monkeypatch.setattr(SimulatedSubject, "build_surface_at", record_person)
    (name,) = simulate(
        tmp_path, frames=1, seed=3, conditions=Conditions(color_only=True, bystander=True)
    )
    truth, take = load_truth(tmp_path, name), Study.open(tmp_path).take(name)
    motion = truth.motion.resample(truth.frame_times_s)
    subject = truth.subject.body.with_pose(motion.poses[0], motion.translations[0])
    images = {camera: take.image(camera.name, 0).pixels for camera in truth.rig}
    detectors = {camera: IncrementalPersonDetector() for camera in images}
    heads = [locate_subject_head(body) for body in posed_people.values()]
    assert len(heads) == 2 and np.linalg.norm(heads[0] - heads[1]) > 1
    for camera, blurred in blur_faces(images, subject, detectors).items():
        for head in heads:
            assert camera.contains_pixels(face := camera.project(head))
            radius_px = round(0.1 * camera.focal_px / np.linalg.norm(head - camera.position))
            assert measure_retained_detail(images[camera], blurred, face, radius_px) < 0.2
        changed = (blurred != images[camera]).any(-1)
        rows, columns = np.nonzero(changed)
        head_distances_px = np.abs(
            np.column_stack([columns, rows]) - camera.project(subject.joints[SmplJoint.HEAD])
        )
        assert (head_distances_px.max(1) > 100).sum() > 2000 and changed.mean() < 0.05
    for camera, blurred in blur_faces(images, None, detectors).items():
        face = camera.project(subject.joints[SmplJoint.HEAD])
        assert measure_retained_detail(images[camera], blurred, face, 30) < 0.05
