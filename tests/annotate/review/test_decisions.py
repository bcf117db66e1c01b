"""Review decisions, and their effect on the labels and the export."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest

from annotate.labels import DiscardReason
from annotate.pipeline.stages.frame_fit import TakeAnnotator
from annotate.quality.scoring import scores
from annotate.review.sampling import ErrorRateEstimate, estimate_error_rate
from annotate.review.session import Place, reviewing
from annotate.run import annotate
from annotate.storage.decisions import (
    AcceptDecision,
    CameraMute,
    RejectDecision,
    ReviewDecisions,
    get_decisions_path,
)
from polarrig.errors import PolarrigError
from polarrig.skeleton import SmplJoint


def select_frames(review, take, frames):
    review.go(Place(take, frames[0]))
    review.mark_range()
    review.step_frames(len(frames) - 1)
    review.mark_range()


def test_the_queue_is_ordered_worst_first_and_resumes_in_a_new_session(study_copy):
    order = np.argsort(-scores(study_copy.load_labels().evidence), kind="stable")
    with reviewing(study_copy.study) as review:
        assert review.position == (study_copy.faulty_take, order[0])
        review.accept()
        review.go_to_next()
        assert review.position.frame == order[2]
        review.go_to_previous()
        assert review.position.frame == order[1]
    with reviewing(study_copy.study) as review:
        assert review.position.frame == order[1]


def test_a_rejected_range_is_not_exported_and_can_be_undone(study_copy, run_cli, tmp_path):
    before = study_copy.load_labels()
    with reviewing(study_copy.study) as review:
        review.go(Place(study_copy.faulty_take, study_copy.tilted_frames[2]))
        review.select_flagged()
        rejected = review.selection
        assert set(study_copy.tilted_frames) <= set(rejected)
        review.reject()
    assert np.flatnonzero(study_copy.load_labels().discards == DiscardReason.REJECTED).tolist() == [
        *rejected
    ]
    options = "--format", "smpl", "--include-flagged"  # The take has a second, flagged fault.
    run_cli("export", study_copy.study.root, tmp_path / "out", *options)
    exported = [np.load(path)["frames"].tolist() for path in (tmp_path / "out").glob("caf*.npz")]
    assert exported == [[frame for frame in range(32) if frame not in rejected]]

    with reviewing(study_copy.study) as review:
        assert isinstance(review.undo(), RejectDecision)
        with pytest.raises(PolarrigError, match="nothing to undo"):
            review.undo()
    assert study_copy.load_labels().fingerprint == before.fingerprint
    np.testing.assert_array_equal(study_copy.load_labels().poses, before.poses)


def test_a_later_verdict_overrides_and_acceptance_changes_no_label():
    rejected, accepted = RejectDecision(start=1, stop=4), AcceptDecision(start=2, stop=3)
    verdicts = ReviewDecisions(frames=5, history=(rejected, accepted)).get_verdicts(5)
    assert verdicts.tolist() == ["", "reject", "accept", "reject", ""]
    assert ReviewDecisions(frames=5, history=(accepted,)).effect_digest == ""


def test_muting_faulty_kinects_corrects_only_the_selected_frames(study_copy):
    before, errors_mm = study_copy.load_labels(), study_copy.compute_errors_mm()
    with reviewing(study_copy.study) as review:
        select_frames(review, study_copy.faulty_take, study_copy.interference_frames)
        review.toggle_camera("color1")
        review.toggle_camera("color2")
    after = study_copy.load_labels()
    assert (
        study_copy.compute_errors_mm()[study_copy.interference_frames].mean()
        < 0.6 * errors_mm[study_copy.interference_frames].mean()
    )
    muted = np.isnan(after.view_misses_m[study_copy.interference_frames]).all(axis=0)
    assert muted.tolist() == [True, True, False] * 2
    for measure in ("cloud_miss_m", "lacking_share"):  # One Kinect cannot verify them.
        is_kept = after.evidence[measure] >= before.evidence[measure]
        assert is_kept[study_copy.interference_frames].all()
    np.testing.assert_array_equal(after.poses[:19], before.poses[:19])


def test_a_moved_joint_reaches_its_target_and_persists_across_reruns(study_copy):
    before = study_copy.load_labels()
    elbow, wrist = before.joints[18, [SmplJoint.LEFT_ELBOW, SmplJoint.LEFT_WRIST]]
    target = wrist + 0.4 * (elbow - wrist) + (0, -0.1, 0)
    with reviewing(study_copy.study) as review:
        review.go(Place(study_copy.faulty_take, 18))
        review.move_joint(SmplJoint.LEFT_WRIST, target)
        select_frames(review, study_copy.faulty_take, range(19, 21))
        review.toggle_camera("color3")
        review.reject()
    reviewed = study_copy.load_labels()
    assert np.linalg.norm(reviewed.joints[18, SmplJoint.LEFT_WRIST] - target) < 0.005
    leg_displacements = reviewed.joints[18, : SmplJoint.NECK] - before.joints[18, : SmplJoint.NECK]
    assert np.abs(leg_displacements).max() < 0.02

    assert not annotate(study_copy.study, workers=1).labelled
    results = study_copy.study.get_results_directory(study_copy.faulty_take)
    (results / "labels.npz").unlink()
    for stage in ("fits", "patches"):
        shutil.rmtree(results / stage)
    assert annotate(study_copy.study, workers=1).labelled == [study_copy.faulty_take]
    np.testing.assert_allclose(study_copy.load_labels().joints, reviewed.joints, atol=1e-5)

    with reviewing(study_copy.study) as review, patch.object(TakeAnnotator, "fit_frames") as fit:
        for _ in range(3):
            review.undo()
    assert not fit.called
    np.testing.assert_allclose(study_copy.load_labels().joints, before.joints, atol=1e-5)


def test_labels_older_than_the_decisions_are_never_exported(study_copy, run_cli, tmp_path):
    """Simulate a review that was killed between saving a decision and storing the labels."""
    ReviewDecisions(frames=32, history=(RejectDecision(start=0, stop=2),)).save(
        study_copy.study, study_copy.faulty_take
    )
    output_directory = tmp_path / "out"
    assert (
        "annotate"
        in run_cli(
            "export", study_copy.study.root, output_directory, "--format", "smpl", status=1
        ).output
    )
    assert not list(output_directory.glob("caf*"))
    with patch.object(TakeAnnotator, "fit_frames") as fit:
        assert annotate(study_copy.study, workers=1).labelled == [study_copy.faulty_take]
    assert not fit.called
    assert study_copy.load_labels().labelled.sum() == 30


def test_the_sample_has_only_unflagged_frames_and_counts_their_errors(study_copy):
    with reviewing(study_copy.study) as review:
        review.reject()  # The worst frame, which is not part of the sample.
        review.switch_queue()
        sampled = []
        for verdict in [review.accept] * 9 + [review.reject]:
            sampled.append(review.position)
            assert review.take.scores[review.position.frame] < 1
            verdict()
        assert estimate_error_rate(
            take.decisions for take in review.takes.values()
        ) == ErrorRateEstimate(10, 1)
    assert len(set(sampled)) == 10
    assert {position.take for position in sampled} == {
        study_copy.faulty_take,
        study_copy.clean_take,
    }
    assert ErrorRateEstimate(59, 0).upper_bound == pytest.approx(1 - 0.05 ** (1 / 59))


def test_a_review_locks_the_results(study_copy):
    with reviewing(study_copy.study), pytest.raises(PolarrigError, match="review"):
        annotate(study_copy.study, workers=1)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-9], "Restore it from a backup"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer polarrig"),
        (lambda text: text.replace('"stop": 2', '"stop": 99'), "stop <= 32"),
        (lambda text: text.replace('"frames": 32', '"frames": 40'), "other frames"),
        (lambda text: text.replace("color1", "color9"), "or cameras"),
    ],
)
def test_invalid_decisions_fail_only_their_take_and_are_preserved(study_copy, corrupt, message):
    ReviewDecisions(frames=32, history=(CameraMute(start=0, stop=2, camera="color1"),)).save(
        study_copy.study, study_copy.faulty_take
    )
    path = get_decisions_path(study_copy.study, study_copy.faulty_take)
    path.write_text(text := corrupt(path.read_text()))
    result = annotate(study_copy.study, workers=1)
    assert message in result.failed[study_copy.faulty_take]
    assert result.unchanged == [study_copy.clean_take]
    assert path.read_text() == text


def test_decisions_with_a_bom_and_crlf_load_unchanged(study_copy):
    decisions = ReviewDecisions(frames=32, history=(RejectDecision(start=0, stop=2),))
    decisions.save(study_copy.study, study_copy.faulty_take)
    path = get_decisions_path(study_copy.study, study_copy.faulty_take)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), "utf-8-sig", newline="\r\n")
    assert ReviewDecisions.load(study_copy.study, study_copy.faulty_take) == decisions
