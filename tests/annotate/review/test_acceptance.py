"""An acceptance holds only for the label that was seen, under any calibration."""

from dataclasses import replace

import numpy as np
import pytest

from annotate.acceptance import find_accepted_frames, find_flagged_frames, match_acceptances
from annotate.calibration_transfer import (
    extract_camera_pose,
    get_projection_matrices,
    transfer_points,
)
from annotate.review.sampling import ErrorRateEstimate, estimate_error_rate
from annotate.review.session import Place, reviewing
from annotate.run import annotate
from annotate.storage.decisions import (
    AcceptDecision,
    CameraMute,
    CameraUnmute,
    RejectDecision,
    ReviewDecisions,
    encode_joints,
)
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import invert_transform, make_rigid_transform, transform_points
from polarrig.io.calibration_files import read_calibration
from polarrig.skeleton import SmplJoint

NEW_FROM_OLD = make_rigid_transform(np.array([0.3, -1.0, 2.0]), np.array([1.0, 2.0, -0.5]))
JOINTS = np.random.default_rng(0).uniform((-0.5, -0.5, 0), (0.5, 0.5, 1.8), (4, 24, 3))


@pytest.fixture(scope="module")
def rig(request):
    return read_calibration(request.config.rootpath / "tests/stored/v1/study/calibrations/v1.toml")


def move_world(rig, scale=1.0, corrected_camera=None):
    """Return `rig` in the world of `NEW_FROM_OLD`, rescaled, and with one camera moved by 8 cm."""
    cameras = []
    for camera in rig:
        pose = camera.camera_from_world @ invert_transform(NEW_FROM_OLD)
        pose[:3, 3] *= scale
        pose[0, 3] += 0.08 * (camera.name == corrected_camera)
        cameras.append(replace(camera, camera_from_world=pose))
    return Rig(tuple(cameras))


@pytest.mark.parametrize(
    ("scale", "corrected_camera"), [(1, None), (1.02, None), (1, "color1"), (1, "color3")]
)
def test_a_point_stays_on_the_subject_under_a_new_calibration(rig, scale, corrected_camera):
    new_rig = move_world(rig, scale, corrected_camera)
    transferred = transfer_points(JOINTS, get_projection_matrices(rig), new_rig)
    np.testing.assert_allclose(
        transferred, scale * transform_points(NEW_FROM_OLD, JOINTS), atol=1e-3
    )


def test_a_projection_matrix_determines_the_camera_pose(rig):
    for name, projection in get_projection_matrices(rig).items():
        pose = extract_camera_pose(projection)
        np.testing.assert_allclose(pose, rig[name].camera_from_world, atol=1e-6)


def test_an_acceptance_survives_a_new_world_and_small_changes_only(rig):
    acceptance = AcceptDecision(
        start=0, stop=4, joints=encode_joints(JOINTS), projections=get_projection_matrices(rig)
    )
    joints = transform_points(NEW_FROM_OLD, JOINTS)
    joints[1] += 0.005
    joints[2, SmplJoint.LEFT_WRIST, 0] += 0.02
    joints[3] = np.nan
    decisions = ReviewDecisions(frames=4, history=(acceptance,))
    assert match_acceptances(decisions, joints, move_world(rig)).tolist() == [1, 1, 0, 0]


def test_an_edit_expires_the_acceptance_of_a_refitted_neighbor(study_copy):
    study, take, frame = study_copy.study, study_copy.faulty_take, study_copy.tilted_frames[2]
    with reviewing(study) as review:
        for accepted_frame in (frame, 30):
            review.go(Place(take, accepted_frame))
            review.accept()
        review.go(Place(take, frame - 1))
        wrist = review.fits["joints"][frame - 1, SmplJoint.LEFT_WRIST]
        review.move_joint(SmplJoint.LEFT_WRIST, wrist + np.array([0, -0.3, 0]))
        assert np.flatnonzero(review.take.expired).tolist() == [frame]
        assert review.take.pending[frame]
    assert np.flatnonzero(find_accepted_frames(study, take, study_copy.load_labels())) == [30]
    assert find_flagged_frames(study, take, study_copy.load_labels())[frame]
    with reviewing(study) as review:
        review.undo()
    assert not find_flagged_frames(study, take, study_copy.load_labels())[frame]


def test_version_1_acceptances_are_bound_to_the_labels_stored_at_the_upgrade(study_copy):
    study, take, labels = study_copy.study, study_copy.faulty_take, study_copy.load_labels()
    history = AcceptDecision(start=0, stop=6), CameraMute(start=7, stop=8, camera="color1")
    ReviewDecisions(frames=32, history=history).save(study, take)
    assert np.flatnonzero(find_accepted_frames(study, take, labels)).tolist() == [0, 1, 2, 3]
    annotate(study, workers=1)
    labels = study_copy.load_labels()
    labels.joints[1] += 0.02
    assert np.flatnonzero(find_accepted_frames(study, take, labels)).tolist() == [0, 2, 3]


def test_the_sample_follows_changed_verdicts():
    def estimate(*later_decisions, accepted_masks=None):
        history = [
            AcceptDecision(start=frame, stop=frame + 1, sampled_frame=frame) for frame in range(9)
        ]
        history += [RejectDecision(start=9, stop=10, sampled_frame=9), *later_decisions]
        return estimate_error_rate([ReviewDecisions(frames=20, history=history)], accepted_masks)

    assert estimate().upper_bound == pytest.approx(0.39, abs=0.005)
    assert estimate(RejectDecision(start=2, stop=5)).upper_bound == pytest.approx(0.7, abs=0.005)
    assert estimate(AcceptDecision(start=9, stop=20)) == ErrorRateEstimate(10, 0)
    mute, unmute = (kind(start=0, stop=2, camera="color1") for kind in (CameraMute, CameraUnmute))
    assert estimate(mute) == ErrorRateEstimate(10, 3)
    assert estimate(mute, unmute) == ErrorRateEstimate(10, 1)
    assert estimate(accepted_masks=[np.arange(20) < 4]) == ErrorRateEstimate(5, 1)


def test_an_unmute_splits_the_earlier_mutes_of_its_camera():
    history = [CameraMute(start=0, stop=9, camera=camera) for camera in ("color1", "color2")]
    decisions = ReviewDecisions(
        frames=9, history=(*history, CameraUnmute(start=3, stop=5, camera="color1"))
    )
    assert [str(edit) for edit in decisions.edits] == [
        "color1 muted in frames 0 to 2",
        "color1 muted in frames 5 to 8",
        "color2 muted in frames 0 to 8",
    ]


def test_switching_to_an_empty_queue_changes_nothing(study_copy):
    with reviewing(study_copy.study) as review:
        for take in review.takes.values():
            take.pending &= take.flagged
        position = review.position
        with pytest.raises(PolarrigError, match="random sample"):
            review.switch_queue()
        assert (review.is_sampling, review.position) == (False, position)
