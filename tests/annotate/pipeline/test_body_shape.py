"""A subject's shape, and so their labels, depend only on their own takes that count."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest

from annotate.pipeline.stages import subject_detection
from annotate.storage.decisions import CameraMute, RejectDecision, ReviewDecisions
from polarrig import Conditions, Study, annotate, load_labels, mark_takes, reviewing, simulate
from polarrig import status as get_status

FIRST, SECOND = "subject01_group1_time1", "subject02_group1_time1"
OTHER = "other"
FRAME_COUNT = 4


@pytest.fixture(scope="module")
def reference_root(tmp_path_factory):
    """Return an annotated study whose subject has two takes, of which the second is wrong."""
    root = tmp_path_factory.mktemp("shape")
    conditions = Conditions(scale=0.3, polarization=False, synchronized=True)
    simulate(root, subjects=2, frames=FRAME_COUNT, seed=8, conditions=conditions)
    study = Study.open(root)
    study.write_take_info(study.read_take_info(SECOND).model_copy(update={"subject": "subject01"}))
    with study.editing() as settings:
        settings["annotate"] = {"moved_cameras": "ignore"}
    assert annotate(root, workers=1).labelled == [FIRST, SECOND]
    return root


@pytest.fixture
def study(reference_root, tmp_path):
    return Study.open(shutil.copytree(reference_root, tmp_path / "study"))


def delete_results(study, *patterns):
    for pattern in ("subjects/*/*", "takes/*/fits/*", "takes/*/labels.npz", *patterns):
        for path in study.root.glob(f"results/{pattern}"):
            path.unlink()


def assert_reference_labels(study, reference_root, take=FIRST):
    expected = load_labels(Study.open(reference_root), take)
    np.testing.assert_array_equal(load_labels(study, take).joints, expected.joints)


def copy_take(study, name, **changes):
    shutil.copytree(study.get_take_directory(SECOND), study.get_take_directory(name))
    study.write_take_info(study.read_take_info(SECOND).model_copy(update={"name": name, **changes}))


def test_an_unrequested_take_is_used_and_takes_that_do_not_count_are_not(study, reference_root):
    delete_results(study, f"takes/{SECOND}/*/*")
    copy_take(study, "a rehearsal")
    stored_log_path = Path(__file__).parents[2] / "stored/v1/study/takes/walk/recording.json"
    shutil.copy(stored_log_path, study.get_take_directory("a rehearsal"))
    copy_take(study, "a redo")
    mark_takes(study, ["a redo"], verdict="redo")
    assert annotate(study, [FIRST], workers=1).labelled == [FIRST]
    assert_reference_labels(study, reference_root)
    assert [row.state for row in get_status(study)][-2:] == ["labelled", "not annotated"]


def test_a_subject_who_was_annotated_first_and_withdrew_changes_no_label(study, reference_root):
    delete_results(study)
    copy_take(study, OTHER, subject="bob")
    assert annotate(study, [OTHER], workers=1).labelled == [OTHER]
    with study.editing() as settings:
        settings["subjects"]["bob"] = {"withdrawn": True}
    assert annotate(study, [SECOND], workers=1).labelled == [SECOND]
    assert_reference_labels(study, reference_root, SECOND)


def test_a_take_that_a_full_disk_interrupted_is_used_by_the_next_run(
    study, reference_root, monkeypatch
):
    def raise_disk_full(_job):
        raise OSError(errno.ENOSPC, "No space left on device")

    delete_results(study, f"takes/{SECOND}/detections/*")
    with monkeypatch.context() as patch:
        patch.setattr(subject_detection, "detect_subject", raise_disk_full)
        result = annotate(study, [FIRST], workers=1)
    assert f"{SECOND} was not used for the shape" in result.notes[0]
    assert annotate(study, [FIRST], workers=1).labelled == [FIRST]
    assert_reference_labels(study, reference_root)


def test_rejecting_or_muting_a_wrong_take_gives_the_labels_of_excluding_it(study, reference_root):
    frames = {"start": 0, "stop": FRAME_COUNT}
    with reviewing(study):
        ReviewDecisions(frames=FRAME_COUNT, history=(RejectDecision(**frames),)).save(study, SECOND)
        assert get_status(study)[0].state == "labelled", "an open review outdates no other take"
    rejected = load_labels(study, FIRST)
    reference = load_labels(Study.open(reference_root), FIRST)
    assert np.abs(rejected.betas - reference.betas).max() > 0.3

    mutes = tuple(CameraMute(**frames, camera=f"color{number}") for number in (1, 2, 3))
    ReviewDecisions(frames=FRAME_COUNT, history=mutes).save(study, SECOND)
    assert annotate(study, [FIRST], workers=1).unchanged == [FIRST]
    mark_takes(study, [SECOND], excluded=True)
    assert annotate(study, workers=1).unchanged == [FIRST]
    np.testing.assert_array_equal(load_labels(study, FIRST).joints, rejected.joints)
