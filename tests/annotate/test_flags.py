"""The measures of uncertainty, visibility and view disagreement, and their behaviour in a mute."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.lib.recfunctions import repack_fields

from annotate.pipeline.joint_uncertainty import estimate_joint_uncertainty, find_visible_keypoints
from annotate.quality import MEASURES, findings, scores
from annotate.quality.muting import restore_unverified_measures
from annotate.quality.scoring import BODY_PARTS
from annotate.quality.time_series import TakeBaselines
from fitting.fitter import BodyFitter
from fitting.observations import RayObservations
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import Keypoint, SmplJoint
from tests.fitting.synthetic import make_body, make_motion, observe_clouds, observe_joints

FRONT, BACK, SIDE = np.array([[0.0, 0, 3], [0, 0, -3], [3, 0, 0]])
LEFT_LEG = [Keypoint[f"LEFT_{name}"] for name in ("KNEE", "ANKLE", "HEEL", "BIG_TOE", "SMALL_TOE")]


def make_records(frame_count=1, **values):
    records = np.full(frame_count, np.nan, MEASURES)
    for name, value in values.items():
        records[name] = value
    return records


def estimate_ankle_sigmas_m(origins, hidden_frames=(), has_depth=False):
    """Return the left ankle's uncertainty, with the left leg's rays absent in `hidden_frames`."""
    body, motion = make_body(), make_motion(13)
    observations = observe_joints(body, motion)
    positions = observations.joint_tracks[0].positions.copy()
    positions[np.ix_(hidden_frames, LEFT_LEG)] = np.nan
    sigmas_m, lag_s = np.full(positions.shape[:2], 0.02), np.zeros(len(motion))
    rays = tuple(
        RayObservations("openpose", origin, normalize_vectors(positions - origin), sigmas_m, lag_s)
        for origin in origins
    )
    if has_depth:
        observations = replace(observations, clouds=observe_clouds(body, motion))
    sigmas_m = estimate_joint_uncertainty(BodyFitter(body), observations, motion, rays)
    return sigmas_m[:, SmplJoint.LEFT_ANKLE]


def test_opposed_cameras_leave_a_joint_less_certain_than_perpendicular_ones():
    opposed_m, perpendicular_m = map(estimate_ankle_sigmas_m, ([FRONT, BACK], [FRONT, SIDE]))
    assert perpendicular_m.max() < 0.03
    assert (opposed_m > 1.3 * perpendicular_m).all()


def test_a_hidden_leg_is_flagged_unless_depth_or_adjacent_frames_determine_it():
    def is_flagged(hidden_frames, has_depth=False):
        sigmas_m = estimate_ankle_sigmas_m([FRONT, SIDE], hidden_frames, has_depth)
        return scores(make_records(len(sigmas_m), hidden_sigma_m=sigmas_m)) >= 1

    assert is_flagged(range(13)).all()
    assert not is_flagged([6]).any()
    assert not is_flagged(range(13), has_depth=True).any()


def test_the_finding_names_the_hidden_part():
    part = list(BODY_PARTS).index("left lower leg")
    assert findings(make_records(hidden_sigma_m=0.2, hidden_part=part)[0]) == [
        "The left lower leg is hidden in every view, so its position is uncertain by 200 mm."
    ]


def test_one_confident_frame_does_not_make_an_occluded_joint_visible():
    keypoints, times_s = np.full((9, 1, 25, 3), 0.9), np.arange(9) / 30
    keypoints[:, 0, Keypoint.LEFT_ANKLE, 2] = [0.1] * 4 + [0.8] + [0.1] * 4
    is_visible = find_visible_keypoints(keypoints, times_s, "mediapipe")
    assert not is_visible[..., Keypoint.LEFT_ANKLE].any()
    assert is_visible[..., Keypoint.RIGHT_ANKLE].all()


@pytest.mark.parametrize("usual_m", [0.012, 0.035])
def test_a_view_is_compared_with_its_own_usual_residual(usual_m):
    times_s = np.arange(60) / 30
    residuals_m = usual_m * np.random.default_rng(0).uniform(0.8, 1.2, (60, 3))
    residuals_m[20:35, 1] *= 3
    residuals_m[:, 2] = np.nan
    metrics = make_records(60)
    baselines = TakeBaselines.from_metrics(times_s, metrics, residuals_m)
    baselines.measure_deviations(metrics, residuals_m)
    is_flagged = scores(metrics) >= 1
    assert is_flagged[20:35].all()
    assert not is_flagged[np.r_[:16, 39:60]].any()


@pytest.mark.parametrize(
    ("is_muted", "refitted_m", "expected_m"),
    [
        ([True, True, True], np.nan, 0.03),
        ([True, True, False], 0.003, 0.03),
        ([True, True, False], 0.05, 0.05),
        ([True, False, False], 0.003, 0.003),
    ],
)
def test_a_mute_improves_a_measure_only_if_two_views_confirm_it(is_muted, refitted_m, expected_m):
    unedited = make_records(cloud_miss_m=0.03, lacking_share=1, lacking_part=3)
    metrics, is_muted = make_records(cloud_miss_m=refitted_m), np.array([is_muted])
    view_residuals_m = np.where(np.tile(is_muted, 2), np.nan, 0.01)
    restore_unverified_measures(metrics, unedited, view_residuals_m, is_muted)
    assert metrics["cloud_miss_m"] == pytest.approx(expected_m)
    assert (metrics["lacking_share"], metrics["lacking_part"]) == (1, 3)


def test_a_drop_in_polarization_agreement_is_flagged_only_with_a_gain():
    metrics = make_records(
        6, polar_agreement=[0.45] * 4 + [0.25] * 2, polar_gain=[0.02] * 3 + [0.14, 0.02, 0.14]
    )
    residuals_m = np.full((6, 1), 0.01)
    baselines = TakeBaselines.from_metrics(np.arange(6) / 30, metrics, residuals_m)
    baselines.measure_deviations(metrics, residuals_m)
    assert (scores(metrics) >= 1).tolist() == [False] * 5 + [True]


def test_records_without_the_later_measures_are_scored():
    old_names = list(MEASURES.names[: MEASURES.names.index("joint_sigma_m")])
    records = repack_fields(make_records(cloud_miss_m=0.028)[old_names])
    assert scores(records) == pytest.approx(2)
    assert findings(records[0]) == ["The cloud is 28 mm from the body."]
