"""Quality scores and the polarization check."""

import numpy as np
import pytest

from annotate.pipeline.fit_metrics import _PART_OF_BONE, _measure_cloud_parts
from annotate.quality.polar_check import (
    estimate_calibration_shift_px,
    measure_polarization_alignment,
)
from annotate.quality.scoring import (
    BODY_PARTS,
    CHECKS,
    MEASURES,
    find_dominant_checks,
    findings,
    scores,
)
from polarrig.polarization import demosaic_image, quantize_image


def test_the_polarization_view_flags_an_error_common_to_all_kinects(study_copy):
    evidence = study_copy.load_labels().evidence[study_copy.tilted_frames]
    assert (study_copy.compute_errors_mm()[study_copy.tilted_frames] > 30).all()
    assert (evidence["cloud_miss_m"] < 0.01).all()
    assert (scores(evidence) >= 1).all()
    assert {CHECKS[index].name for index in find_dominant_checks(evidence)} == {"polarization drop"}
    assert (evidence["polar_gain"] > CHECKS[0].limit).all()


def test_frames_with_inconsistent_kinects_score_above_clean_ones(study_copy):
    faulty, clean = (
        study_copy.load_labels().evidence[study_copy.interference_frames],
        study_copy.load_labels(study_copy.clean_take).evidence,
    )
    assert np.median(scores(faulty)) > scores(clean).max()
    assert faulty["cloud_miss_m"].min() > 1.5 * np.median(clean["cloud_miss_m"])


def test_a_clean_take_is_not_flagged(study_copy):
    labels = study_copy.load_labels(study_copy.clean_take)
    assert study_copy.compute_errors_mm(study_copy.clean_take).max() < 25
    assert (scores(labels.evidence) < 1).all()
    assert np.median(labels.evidence["polar_agreement"]) > 0.3
    assert np.isfinite(labels.view_misses_m).all()
    assert 0.002 < np.median(labels.joint_sigmas_m) < 0.01


@pytest.mark.parametrize("as_channels", [False, True])
def test_the_polarization_view_measures_a_shift_in_metres(study_copy, as_channels):
    truth = study_copy.truth[study_copy.faulty_take]
    camera, body = truth.rig["polar"], truth.body(truth.frame_times_s[0])
    image = study_copy.study.take(study_copy.faulty_take).image("polar", 0).pixels
    image = quantize_image(demosaic_image(image), np.uint16) if as_channels else image
    model, right = body.shaped.model, camera.world_from_camera[:3, 0]
    parts = _PART_OF_BONE[model.skin_weights.argmax(axis=1)]

    def measure_alignment(shift_m, pixels=image):
        return measure_polarization_alignment(
            camera, pixels, body.vertices[0] + shift_m * right, model.faces, parts
        )

    assert measure_alignment(0).miss_m < 0.012
    assert measure_alignment(0.06).miss_m == pytest.approx(0.06, abs=0.02)
    if as_channels:  # Shiny clothes polarize at right angles to matt ones.
        assert measure_alignment(0, np.roll(image, 2, axis=-1)).miss_m < 0.012
    assert measure_alignment(0).gain < CHECKS[0].limit < measure_alignment(0.06).gain
    assert measure_alignment(10) is None
    for shift_m, expected_m in ((0, 0), (0.018, -0.018)):
        samples = [(image, body.vertices[0] + shift_m * right)]
        shift_px = estimate_calibration_shift_px(camera, samples, model.faces, parts)
        range_m = np.linalg.norm(body.joints[0, 0] - camera.position)
        assert shift_px[0] * range_m / camera.focal_px == pytest.approx(expected_m, abs=0.006)
    for constant in (0, np.iinfo(image.dtype).max):  # A dark or saturated image gives no offset.
        assert measure_alignment(0.06, np.full_like(image, constant)).miss_m == 0


def get_cloud_findings(forearm_distances_m, views=2):
    """Score a cloud that lies on the body, except for the left forearm's 20 points per view."""
    parts = np.tile(np.arange(len(BODY_PARTS)).repeat(20), (1, views, 1))
    distances_m = np.full(parts.shape, 0.003)
    distances_m[parts == list(BODY_PARTS).index("left forearm")] = np.resize(
        forearm_distances_m, 20 * views
    )
    _measure_cloud_parts(record := np.full(1, np.nan, MEASURES), distances_m, parts)
    return findings(record[0]) if scores(record) >= 1 else []


def test_one_misfitted_arm_is_named_despite_a_small_median():
    assert get_cloud_findings(0.08)[0] == "The cloud is 80 mm from the left forearm."


def test_ceiling_points_near_a_raised_hand_are_not_flagged():
    assert not get_cloud_findings([0.003, 0.12, 0.12])


def test_floor_points_near_a_lying_arm_are_not_flagged():
    assert not get_cloud_findings([0.003] + [0.1] * 4)


def test_an_arm_without_depth_is_flagged_only_with_several_kinects():
    assert get_cloud_findings(np.nan) == ["Few or no depth points constrain the left forearm."]
    assert not get_cloud_findings(np.nan, views=1)


def test_unavailable_measures_do_not_affect_the_score():
    all_nan = np.full(1, np.nan, MEASURES)
    assert scores(all_nan) == 0
    assert findings(all_nan[0]) == []
