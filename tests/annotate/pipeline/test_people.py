"""A simulated handshake with two labelled people, through annotation, review and export."""

import shutil

import numpy as np
import pytest

from annotate.labels import get_labels_path, load_labels
from annotate.pipeline.stages.subject_detection import load_keypoints
from annotate.review.session import Place, reviewing
from annotate.run import annotate
from annotate.storage.decisions import ReviewDecisions
from fitting.model_files import load_body_model
from polarrig import Conditions, Dataset, PolarrigError, export, report, simulate, status, verify
from polarrig.geometry.raycast import cast_rays
from polarrig.marking import mark_takes
from polarrig.study import Study
from simulation.truth import load_truth

TAKE, FRAME_COUNT = "subject01_group1_time1", 4
NAMES = [f"{TAKE}_person1", f"{TAKE}_person2"]


@pytest.fixture(scope="module")
def annotated_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("people")
    conditions = Conditions(interaction="handshake", scale=0.4)
    simulate(root, frames=FRAME_COUNT, seed=1, conditions=conditions)
    with Study.open(root).editing() as settings:
        settings["subjects"]["bob"] = {}
    assert annotate(root, people="all", workers=1).labelled == NAMES
    return root


@pytest.fixture
def study(annotated_root, tmp_path):
    return Study.open(shutil.copytree(annotated_root, tmp_path / "study"))


def load_truths(study):
    """Return the ground truth of person 1 and of person 2."""
    pelvis = load_labels(study, TAKE, person=1).joints[0, 0]
    truths = load_truth(study, TAKE), load_truth(study, TAKE, partner=True)
    return sorted(truths, key=lambda truth: np.linalg.norm(truth.body().joints[0, 0] - pelvis))


def test_each_person_has_their_own_labels_and_the_study_remembers_the_option(study):
    for person, truth in enumerate(load_truths(study), 1):
        errors_m = load_labels(study, TAKE, person).joints - truth.body().joints
        assert np.median(np.linalg.norm(errors_m, axis=-1)) < 0.02  # No camera sees one forearm.
    assert annotate(study, workers=1).unchanged == NAMES
    assert [(row.name, row.state) for row in status(study)] == [(n, "labelled") for n in NAMES]
    with pytest.raises(PolarrigError, match="person2"):
        load_labels(study, TAKE)


def test_masks_and_normals_omit_what_the_other_person_hides(study, tmp_path):
    root = tmp_path / "dataset"
    assert export(study, root, include_flagged=True, workers=1).written == NAMES
    mark_takes(study, [TAKE], people=["", "bob"])
    annotate(study, workers=1)
    export(study, root, workers=1)
    assert Dataset.open(root).manifest.takes[NAMES[1]].subject == "bob"
    takes = [Dataset.open(root).takes[name] for name in NAMES]
    model, frame = load_body_model(), 1
    bodies = [
        model.with_shape(each.betas[frame]).with_pose(each.poses[frame], each.translations[frame])
        for each in (take.bodies for take in takes)
    ]
    for camera in (camera for camera in takes[0].rig if camera.kind != "depth"):
        first, second = (t.read_mask(frame, camera.name).full(camera.size) for t in takes)
        assert not (first & second).any()
    camera = takes[0].rig["polar"]  # The others expose the bodies at slightly different times.
    size = camera.size
    first, second = (take.read_mask(frame).full(size) for take in takes)
    hits = [cast_rays(camera, body.vertices, model.faces) for body in bodies]
    first_m, second_m = (each.pad_to_image(each.depth) for each in hits)
    is_shared = (first_m > 0) & (second_m > 0)
    assert is_shared.sum() > 30
    assert np.where(first_m < second_m, first & ~second, second & ~first)[is_shared].mean() > 0.97
    for take, other in (takes, takes[::-1]):
        has_normal = take.normals(frame).full(size).any(axis=-1)
        assert (has_normal & other.read_mask(frame).full(size)).sum() < 0.02 * has_normal.sum()
    assert verify(root, workers=1).problems == []


def test_each_person_has_their_own_motion_file_and_report_page(study, tmp_path):
    export(study, tmp_path / "motion", "gltf")
    assert sorted(path.stem for path in (tmp_path / "motion").glob("*.glb")) == NAMES
    result = report(study, workers=1)
    for name in NAMES:
        assert 'id="polarization"' in (result.path.parent / f"takes/{name}.html").read_text("utf-8")


def test_an_exchange_in_review_applies_to_both_people_and_can_be_undone(study):
    before = [load_labels(study, name).joints for name in NAMES]
    keypoints = load_keypoints(study, NAMES[1])["color1"]
    with reviewing(study) as review:
        review.go(Place(NAMES[0], 0))
        review.mark_range()
        review.step_frames(FRAME_COUNT)
        with pytest.raises(PolarrigError, match=r"\[2\]"):
            review.exchange_identities(3)
        review.exchange_identities(2)
        review.store_labels()
        for name, expected in zip(NAMES, before[::-1], strict=True):
            assert np.linalg.norm(load_labels(study, name).joints - expected, axis=-1).mean() < 0.08
        np.testing.assert_array_equal(load_keypoints(study, NAMES[0])["color1"], keypoints)
        review.undo()
    for name, expected in zip(NAMES, before, strict=True):
        np.testing.assert_array_equal(load_labels(study, name).joints, expected)


def test_people_who_share_a_take_share_a_split(study, tmp_path):
    assert not export(study, tmp_path / "out", workers=1).failed
    assert sorted(take.name for take in Dataset.open(tmp_path / "out").split("train")) == NAMES


def test_mark_refuses_an_unknown_subject_and_a_person_as_a_take(study, run_cli):
    assert (
        "no subject 'bbo'" in run_cli("mark", study.root, TAKE, "--people", "bbo", status=1).output
    )
    assert f"Mark {TAKE!r}" in run_cli("mark", study.root, NAMES[0], "--redo", status=1).output


def test_a_withdrawal_removes_every_file_that_shows_the_assigned_subject(study, tmp_path, run_cli):
    output = tmp_path / "out"
    run_cli("mark", study.root, TAKE, "--people", ",bob")
    assert [row.subject for row in status(study.root)] == [NAMES[0], "bob"]
    run_cli("annotate", study.root, "--workers", 1)
    run_cli("export", study.root, output, "--format", "smpl")
    run_cli("export", study.root, output, "--format", "overlay", "--workers", 1)
    names = sorted(path.name for path in output.glob("[!.]*"))
    assert names == [f"{TAKE}.mp4", *(f"{name}.npz" for name in NAMES)]
    with study.editing() as settings:
        settings["subjects"]["bob"] = {"withdrawn": True}
    run_cli("export", study.root, output, "--format", "smpl")
    assert not list(output.glob("[!.]*"))


def test_returning_to_one_subject_replaces_the_peoples_labels_and_files(study, tmp_path):
    output = tmp_path / "out"
    export(study, output, "trc")
    assert annotate(study, people=1, workers=1).labelled == [TAKE]
    assert export(study, output, "trc").removed == NAMES
    assert [path.name for path in output.glob("[!.]*")] == [f"{TAKE}.trc"]
    with pytest.raises(PolarrigError, match="no labels named"):
        load_labels(study, TAKE, person=2)


def test_a_change_of_people_is_refused_if_it_would_lose_a_rejection(study):
    with reviewing(study) as review:
        review.go(Place(NAMES[1], 0))
        review.reject()
    decisions = ReviewDecisions.load(study, NAMES[1])
    assert decisions.people == 2
    decisions.model_copy(update={"people": 3}).save(study, NAMES[1])
    get_labels_path(study, NAMES[1]).unlink()
    assert "person2.json has rejections" in annotate(study, workers=1).failed[TAKE]
    decisions.save(study, NAMES[1])
    assert "person2.json has rejections" in annotate(study, people=1, workers=1).failed[TAKE]


def test_images_are_not_exported_with_the_outdated_labels_of_another_person(study, tmp_path):
    mark_takes(study, [TAKE], people=["", "bob"])
    result = export(study, tmp_path / "out", takes=NAMES[:1], workers=1)
    assert not result.written and f"also show {NAMES[1]}" in result.failed[NAMES[0]]
    assert export(study, tmp_path / "out", "smpl", takes=NAMES[:1]).written == NAMES[:1]
