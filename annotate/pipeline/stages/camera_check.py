"""The camera check: refuses a take whose views disagree, or repairs a moved camera's pose."""

from dataclasses import dataclass, field

import numpy as np

from annotate.consistency.pose_steps import describe_pose_step
from annotate.consistency.tracks import KeypointTrack
from annotate.consistency.views import build_tracks, diagnose_views, find_unused_views
from annotate.pipeline.camera_observations import collect_camera_observations
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.stage import Stage
from annotate.pipeline.stages.alignment import (
    assign_calibration,
    is_unaligned,
    load_alignment_refusal,
)
from annotate.pipeline.stages.subject_detection import SUBJECT_DETECTION, read_central_detections
from annotate.storage.takes import TakeHandle
from calibration.moved import CameraDisplacement, find_move
from polarrig.study import Study
from polarrig.utils.files import make_natural_sort_key

_MAX_REPAIR_PASSES = 2
"""A repaired take is detected and checked again, in case a second camera has moved too."""


@dataclass(frozen=True, eq=False)
class CameraFindings:
    """The result of checking one take's cameras."""

    refusals: list[str] = field(default_factory=list)
    """Faults that prevent labelling."""
    warnings: list[str] = field(default_factory=list)
    repair: CameraDisplacement | None = None
    """A displacement that the settings allow to be repaired."""


class CameraCheckStage(Stage):
    """Assigns a take a repaired calibration, or stores the refusals and warnings about its cameras.

    No stage lists this one as an input. A repair reaches the others through the take's
    calibration, which is part of `TakeHandle.digest` and so of every key.
    """

    name = "cameras"
    version = 3
    inputs = (SUBJECT_DETECTION,)
    settings = ("moved_cameras",)

    def process_takes(self, run: AnnotationRun) -> None:
        handles = [handle for handle in run.pending_takes if _is_unchecked(handle)]
        outcomes = run.pool.run_jobs("Checking cameras", check_cameras, handles)
        # Sorted, so that calibration names do not depend on which worker finishes first.
        for outcome in sorted(outcomes, key=lambda each: make_natural_sort_key(each.job.name)):
            handle, findings = outcome.job, outcome.result
            if findings is None:
                run.mark_failed(handle, str(outcome.error))
            elif findings.repair and run.pass_index < _MAX_REPAIR_PASSES:
                run.result.notes.append(_repair_calibration(run.study, handle, findings.repair))
                run.reload_take(handle.name)
            elif findings.repair:
                run.mark_failed(handle, _describe_displacement(findings.repair))
            else:
                self.open_cache(handle).save_chunk(
                    0,
                    refusals=np.array(findings.refusals, str),
                    warnings=np.array(findings.warnings, str),
                )
        for handle in run.pending_takes:
            if refusal := load_camera_refusal(handle):
                run.mark_failed(handle, refusal)
        if not run.needs_restart:
            unchanged_takes = [run.handles[name] for name in run.result.unchanged]
            for handle in (*unchanged_takes, *run.pending_takes):
                run.result.notes.extend(load_camera_warnings(handle))


CAMERA_CHECK = CameraCheckStage()


def needs_camera_check(handle: TakeHandle) -> bool:
    """Return whether the take must pass through the stages, to be checked or refused again."""
    return is_unaligned(handle) or _is_unchecked(handle) or bool(load_camera_refusal(handle))


def load_camera_refusal(handle: TakeHandle) -> str:
    """Return why the check has refused the take, or an empty string if it has not."""
    return load_alignment_refusal(handle) or " ".join(_load_messages(handle, "refusals"))


def load_camera_warnings(handle: TakeHandle) -> list[str]:
    """Return a message for each unused camera, and each displacement that is not repaired."""
    return [f"{handle.info.name}: {warning}" for warning in _load_messages(handle, "warnings")]


def _load_messages(handle: TakeHandle, kind: str) -> list[str]:
    cache = CAMERA_CHECK.open_cache(handle)
    return cache.load_chunks([0])[kind].tolist() if cache.has_chunk(0) else []


def _is_unchecked(handle: TakeHandle) -> bool:
    is_enabled = handle.study.settings.annotate.moved_cameras != "ignore"
    return is_enabled and not CAMERA_CHECK.open_cache(handle).has_chunk(0)


def check_cameras(handle: TakeHandle) -> CameraFindings:
    """Test each camera against the others, on the detections and a few further images."""
    take, policy = handle.loaded, handle.study.settings.annotate.moved_cameras
    detections = read_central_detections(handle)
    tracks = build_tracks(take, detections.frames, detections.keypoints)
    warnings, has_unused_people = find_unused_views(
        take, detections.keypoints, detections.has_image
    )
    observations = collect_camera_observations(handle)
    # Only these include the polarization view, and views that tracking dropped after a large step.
    sparse_tracks = [
        KeypointTrack.from_keypoints(take.rig[name], observations.keypoint_times_s, keypoints)
        for name, keypoints in observations.keypoints.items()
    ]
    step = describe_pose_step(tracks) or describe_pose_step(sparse_tracks)
    displacement = find_move(take.rig, observations.keypoints, observations.depths_m)
    repair = displacement if displacement and displacement.is_certain and not step else None
    if repair and policy != "report" and len(observations.depths_m) > 1:
        return CameraFindings(repair=repair)

    has_symptom = has_unused_people or bool(displacement and not displacement.is_tolerable)
    diagnosis = diagnose_views(take, tracks, has_other_symptom=has_symptom)
    if diagnosis and not diagnosis.is_moved_camera:
        return CameraFindings([diagnosis.message])
    # Keypoints alone give a camera's pose to about half a degree, so the user must opt in.
    if repair and policy == "repair":
        return CameraFindings(repair=repair)
    message = (
        step
        or (displacement and _describe_displacement(displacement))
        or (diagnosis and diagnosis.message)
    )
    if not message:
        return CameraFindings(warnings=warnings)
    is_tolerable = displacement and displacement.is_tolerable and not (step or diagnosis)
    if is_tolerable or policy == "report":
        return CameraFindings(warnings=[*warnings, message])
    return CameraFindings([message])


def _repair_calibration(study: Study, handle: TakeHandle, displacement: CameraDisplacement) -> str:
    """Assign the take the corrected calibration in `study.toml`, and return a note about it."""
    old_name = study.get_calibration_name(handle.info)
    new_name = assign_calibration(study, handle.info.name, displacement.rig)
    return (
        f"{handle.name}: {' and '.join(displacement.cameras)} moved by "
        f"{displacement.rotation_deg:.1f} degrees since calibration {old_name}. The take now uses "
        f"{new_name}, which corrects that."
    )


def _describe_displacement(displacement: CameraDisplacement) -> str:
    hypotheses = (displacement.cameras, *displacement.alternative_hypotheses)
    camera_names = " or ".join(" and ".join(names) for names in hypotheses)
    remedy = "Calibrate again"
    if displacement.is_certain:
        remedy += ', or set moved_cameras = "repair" under [annotate]'
    return (
        f"The views disagree as if {camera_names} had moved by "
        f"{displacement.rotation_deg:.1f} degrees, which is {displacement.shift_m * 1000:.0f} mm "
        f"at the subject. {remedy}."
    )
