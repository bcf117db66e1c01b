"""The stages' declarations match their code, and their cache keys follow the declarations."""

import shutil
from collections import defaultdict
from pathlib import Path

import pytest

from annotate.detection.detectors import DETECTORS
from annotate.labels import DiscardReason, load_labels
from annotate.pipeline.result import LabelCounts
from annotate.pipeline.sequence import STAGES
from annotate.pipeline.stages.alignment import ALIGNMENT
from annotate.pipeline.stages.body_shape import BodyShapeStage, get_shape_paths
from annotate.run import annotate
from annotate.storage.takes import TakeHandle
from fitting.model.markers import MARKER_SETS
from polarrig.settings.annotate import AnnotateSettings
from polarrig.study import Study

FIT_STAGES = {"subjects", "fits"}
DETECTION_AND_LATER = {"detections", "cameras", *FIT_STAGES}
STAGES_AFTER_ALIGNMENT = {"sightings", *DETECTION_AND_LATER}
SETTING_CHANGES = {
    "recipe": ("zou2020", DETECTION_AND_LATER),
    "people": ("all", STAGES_AFTER_ALIGNMENT),
    "subject_near_m": ([1.0, 0.0, 1.0], DETECTION_AND_LATER),
    "detect_every_s": (0.0, DETECTION_AND_LATER),
    "silhouettes": (True, DETECTION_AND_LATER),
    "surface": ("none", DETECTION_AND_LATER),
    "moved_cameras": ("report", {"cameras"}),
    "synchronize": (False, set()),  # A recorded take is already synchronized.
    "gate_px": (40.0, FIT_STAGES),
    "max_missing_joints": (4, FIT_STAGES),
    "triangulated_joints": (False, FIT_STAGES),
    "kinect_joints": (False, FIT_STAGES),
    "kinect_repairs": (False, FIT_STAGES),
    "reprojection": (True, FIT_STAGES),
    "bone_orientations": (False, FIT_STAGES),
    "shift_vectors": (False, FIT_STAGES),
    "shape": (False, FIT_STAGES),
    "clothing": (False, FIT_STAGES),
    "pose_prior": (False, FIT_STAGES),
    "joint_limits": (False, FIT_STAGES),
    "smoothing": (False, FIT_STAGES),
    "depth_biases": (False, FIT_STAGES),
    "face_and_hands": (False, DETECTION_AND_LATER),
    "foot_contact": (False, {"fits"}),
    "detector": ("models/vitpose", STAGES_AFTER_ALIGNMENT),
    "exposure_times": (False, FIT_STAGES),
}
"""For each setting, a non-default value and the stages that it must outdate."""


@pytest.fixture
def study(tmp_path):
    """Return a copy of the stored two-frame study, with default annotation settings."""
    stored_study = Path(__file__).parents[2] / "stored/v1/study"
    study = Study.open(shutil.copytree(stored_study, tmp_path / "study"))
    set_settings(study)
    return study


def set_settings(study, **values):
    with study.editing() as settings:
        settings["annotate"] = values


def get_result_locations(study):
    """Return, by stage name, the key or the path under which its result is stored."""
    handle = TakeHandle.from_study(study, "walk")
    return {stage.name: stage.compute_key(handle) for stage in STAGES} | {
        "subjects": get_shape_paths(study, handle.info.subject)
    }


def find_changed_names(before, after):
    return {name for name in before if before[name] != after[name]}


def compute_keys(study):
    handle = TakeHandle.from_study(study, "walk")
    return {stage.name: stage.compute_key(handle) for stage in STAGES}


def test_each_stage_has_a_unique_name_and_follows_its_inputs():
    assert sorted(stage.name for stage in STAGES) == sorted({"alignment", *STAGES_AFTER_ALIGNMENT})
    for index, stage in enumerate(STAGES):
        assert set(stage.inputs) <= set(STAGES[:index])


def test_each_detector_has_joint_definitions():
    assert DETECTORS.keys() <= MARKER_SETS.keys()


@pytest.mark.parametrize("setting", AnnotateSettings.model_fields)
def test_a_setting_outdates_exactly_the_stages_that_use_it(study, setting):
    value, expected_stages = SETTING_CHANGES[setting]
    locations = get_result_locations(study)
    set_settings(study, **{setting: value})
    assert find_changed_names(locations, get_result_locations(study)) == expected_stages


@pytest.mark.parametrize("values", [{"synchronize": False}, {"moved_cameras": "report"}])
def test_a_setting_outdates_the_alignment_of_imported_footage(values, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[2] / "stored/v1", tmp_path / "v1"))
    study = Study.open("imported")
    key = ALIGNMENT.open_cache(TakeHandle.from_study(study, "clip 2?")).key
    set_settings(study, **values)
    assert ALIGNMENT.open_cache(TakeHandle.from_study(study, "clip 2?")).key != key


def test_new_detector_weights_outdate_every_stage(study, monkeypatch):
    keys = compute_keys(study)
    monkeypatch.setattr(DETECTORS["openpose"], "weights_digest", "unused by this take")
    assert compute_keys(study) == keys
    monkeypatch.setattr(DETECTORS["mediapipe"], "weights_digest", "retrained")
    assert find_changed_names(keys, compute_keys(study)) == STAGES_AFTER_ALIGNMENT


def test_a_new_stage_version_outdates_that_stage_and_those_downstream(study, monkeypatch):
    locations = get_result_locations(study)
    monkeypatch.setattr(BodyShapeStage, "version", BodyShapeStage.version + 1)
    assert find_changed_names(locations, get_result_locations(study)) == FIT_STAGES


def test_each_stage_reads_its_declared_settings_and_none_outside_its_key(study, monkeypatch):
    accessed_settings, active_stages = defaultdict(set), []

    def record_access(settings, name):
        if active_stages and name in SETTING_CHANGES:
            accessed_settings[active_stages[-1]].add(name)
        return object.__getattribute__(settings, name)

    def track_activity(process_takes):
        def process_takes_tracked(stage, run):
            active_stages.append(stage)
            process_takes(stage, run)
            active_stages.pop()

        return process_takes_tracked

    monkeypatch.setattr(AnnotateSettings, "__getattribute__", record_access)
    for stage_type in map(type, STAGES):
        monkeypatch.setattr(stage_type, "process_takes", track_activity(stage_type.process_takes))
    assert annotate(study, workers=1).labelled == ["walk"]
    for stage in STAGES:
        settings_in_key = {name for upstream in stage.lineage for name in upstream.settings}
        assert set(stage.settings) <= accessed_settings[stage] <= settings_in_key, stage.name


def test_version_1_review_decisions_apply_to_recomputed_labels(study):
    result = annotate(study, workers=1)
    assert result.counts == {"walk": LabelCounts(2, 1, {DiscardReason.REJECTED: 1}, 0)}
    assert load_labels(study, "walk").discards.tolist() == ["", DiscardReason.REJECTED]
