"""The frame fit: fits a pose to every frame, applies the review, and writes the labels."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from annotate.acceptance import upgrade_decisions
from annotate.labels import DiscardReason, Labels, get_labels_path, list_labelled_names
from annotate.pipeline.cloud_inputs import add_point_clouds
from annotate.pipeline.cloud_partition import remove_foreign_points
from annotate.pipeline.corrections import FitCorrections, iterate_patches
from annotate.pipeline.fit_inputs import FIT_INPUT_SETTINGS, build_fit_inputs
from annotate.pipeline.fit_metrics import FitEvaluator, find_poor_fits, measure_fit_inputs
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.shape_estimation import FITTER_SETTINGS, ShapeEstimate, create_body_fitter
from annotate.pipeline.stage import Stage
from annotate.pipeline.stages.body_shape import BODY_SHAPE, load_subject_model, load_subject_shape
from annotate.pipeline.stages.people_scan import PEOPLE_SCAN
from annotate.pipeline.stages.subject_detection import (
    SUBJECT_DETECTION,
    SubjectDetections,
    read_detections,
)
from annotate.quality.muting import restore_unverified_measures
from annotate.quality.proximity import measure_proximity_m
from annotate.quality.scoring import MEASURES
from annotate.quality.time_series import TakeBaselines
from annotate.storage.decisions import ReviewDecisions, get_tracks, serialize_edits
from annotate.storage.results import ResultStore, StageCache, read_arrays
from annotate.storage.takes import FrameChunk, TakeHandle, group_by_subject
from fitting.fitter import BodyFitter
from fitting.model.body import JOINT_COUNT
from fitting.model.clothed_body import ClothedBody
from polarrig.utils.arrays import BoolArray
from polarrig.utils.files import compute_fingerprint

type FrameFields = dict[str, Any]
"""By name, the fields of `Labels` that have one row for each frame."""

_DISCARD_DTYPE = np.array(list(DiscardReason)).dtype


class FrameFitStage(Stage):
    """Stores each chunk's `FrameFields`, and writes a take's labels as soon as it is complete."""

    name = "fits"
    version = 7
    inputs = (SUBJECT_DETECTION, BODY_SHAPE)
    settings = (*FIT_INPUT_SETTINGS, *FITTER_SETTINGS, "foot_contact")
    is_per_person = True

    def identify_resources(self, handle: TakeHandle) -> object:
        return MEASURES.names, handle.study.get_subject(handle.subject).gender

    def process_takes(self, run: AnnotationRun) -> None:
        jobs, factory = [], AnnotatorFactory(run.handles)
        for handle in run.pending_people:
            with run.catch_take_errors(handle):
                annotator = factory.create_annotator(handle.name)
                assert annotator, "the input stages have stored the shape and the shift vectors"
                if annotator.has_current_labels():
                    run.mark_unchanged(handle)
                    continue
                chunks = self.list_missing_chunks(handle, annotator.parameter_values)
                jobs += [(chunk, annotator) for chunk in chunks]
                if not chunks:
                    _finish_take(run, annotator)
        remaining_counts = Counter(chunk.handle.name for chunk, _ in jobs)
        for outcome in run.pool.run_jobs("Fitting frames", store_chunk_fit, jobs):
            chunk, annotator = outcome.job
            remaining_counts[chunk.handle.name] -= 1
            if outcome.error is not None:
                run.mark_failed(chunk.handle, outcome.error)
            elif not remaining_counts[chunk.handle.name] and run.is_pending(chunk.handle):
                with run.catch_take_errors(chunk.handle):
                    _finish_take(run, annotator)


FRAME_FIT = FrameFitStage()


@dataclass(frozen=True, eq=False)
class TakeAnnotator:
    """Fits and labels one take, given its subject's shape and shift vectors."""

    handle: TakeHandle
    shape: ShapeEstimate

    @property
    def parameter_values(self) -> list[object]:
        """The shape and the shift vectors as JSON-like values, for the cache key."""
        shape = self.shape
        arrays = shape.betas, shape.clothing_m, shape.relief, *shape.shifts.values()
        return [array.tolist() for array in arrays]

    @cached_property
    def fit_cache(self) -> StageCache:
        """The take's fitted chunks, without review edits."""
        return FRAME_FIT.open_cache(self.handle, self.parameter_values)

    def create_fitter(self) -> BodyFitter:
        """Create a fitter for the subject's shape, with the study's settings."""
        study = self.handle.study
        model = load_subject_model(study, self.handle.subject)
        clothed_body = ClothedBody(
            model, self.shape.betas, self.shape.clothing_m, self.shape.relief
        )
        return create_body_fitter(clothed_body, self.shape.shifts, study.settings.annotate)

    def fit_frames(
        self, detections: SubjectDetections, corrections: FitCorrections | None = None
    ) -> FrameFields:
        """Fit and measure the frames of `detections`, under a reviewer's `corrections` if any."""
        handle, settings = self.handle, self.handle.study.settings.annotate
        corrections = corrections or FitCorrections(handle, [])
        inputs = build_fit_inputs(handle, corrections.filter_detections(detections))
        discards = inputs.get_discard_reasons(settings.max_missing_joints).astype(_DISCARD_DTYPE)
        metrics, view_residuals_m = measure_fit_inputs(handle, inputs)
        poses, joints = np.full((2, len(discards), JOINT_COUNT, 3), np.nan)
        translations = np.full((len(discards), 3), np.nan)
        joint_sigmas_m = np.full((len(discards), JOINT_COUNT), np.nan, np.float32)
        if len(rows := np.flatnonzero(discards == "")):
            frames = detections.frames[rows]
            fitter = corrections.add_joint_constraints(self.create_fitter())
            body = fitter.clothed_body.shaped_body
            observations = corrections.filter_joints(inputs.observations[rows], frames)
            motion = fitter.fit_joints(observations)
            initial = body.with_pose(motion.poses, motion.translations)
            observations, has_depth = add_point_clouds(handle, frames, observations, initial.joints)
            observations = remove_foreign_points(
                handle, inputs.detections, frames, observations, fitter, initial
            )
            observations = corrections.filter_clouds(observations, frames)
            motion = fitter.fit_surface(observations, motion)

            fitted_metrics, keypoints = metrics[rows], inputs.detections.keypoints[rows]
            fitted_metrics["missing_images"] += (~has_depth).sum(axis=1)
            sigmas_m = detections.interpolation_sigmas_m[rows]
            evaluator = FitEvaluator(
                handle.loaded, frames, keypoints, sigmas_m, fitter, observations, motion
            )
            view_residuals_m[rows] = evaluator.compute_metrics(fitted_metrics)
            metrics[rows], joint_sigmas_m[rows] = fitted_metrics, evaluator.joint_sigmas_m
            poses[rows], translations[rows] = motion.poses, motion.translations
            joints[rows] = body.with_pose(motion.poses, motion.translations).joints
        fields = {
            "poses": poses,
            "translations": translations,
            "joints": joints,
            "discards": discards,
            "evidence": metrics,
            "view_misses_m": view_residuals_m,
            "joint_sigmas_m": joint_sigmas_m,
        }
        _discard_frames(fields, find_poor_fits(metrics), DiscardReason.POOR_FIT)
        return fields

    def fit_chunk(
        self, chunk: FrameChunk, corrections: FitCorrections | None = None
    ) -> FrameFields:
        """Fit a chunk together with its padding, and return the rows of its own frames."""
        fields = self.fit_frames(read_detections(self.handle, chunk.padded_frames), corrections)
        rows = chunk.frames - chunk.padded_frames[0]
        return {name: values[rows] for name, values in fields.items()}

    def load_corrected_fits(self, decisions: ReviewDecisions) -> FrameFields:
        """Return the whole take's fits with the edits applied. Rejected frames are still present.

        The frames of an edit are refitted once, and then cached as a patch.

        Raises:
            PolarrigError: A stored chunk is damaged, or `decisions` belong to another recording.
        """
        chunks = self.handle.split_into_chunks()
        fields = self.fit_cache.load_chunks(chunk.start for chunk in chunks)
        take, metrics, residuals_m = self.handle.loaded, fields["evidence"], fields["view_misses_m"]
        frames, view_count = np.arange(len(take)), len(take.get_cameras("color"))
        # The baselines precede the edits, so that an edit changes no distant frame's score.
        baselines = TakeBaselines.from_metrics(
            take.get_times_s(frames), metrics, residuals_m[:, :view_count]
        )
        baselines.measure_deviations(metrics, residuals_m)
        unedited_metrics, patch_keys = metrics.copy(), []
        for chunk, corrections in iterate_patches(self.handle, decisions):
            patch_cache = self._open_patch_cache(chunk.stop, serialize_edits(corrections.edits))
            if not patch_cache.has_chunk(chunk.start):
                patch_cache.save_chunk(chunk.start, **self.fit_chunk(chunk, corrections))
            for name, values in patch_cache.load_chunks([chunk.start]).items():
                fields[name][chunk.frames] = values
            patch_keys.append(patch_cache.key)
        self._open_patch_cache().delete_outdated_chunks(*patch_keys)
        baselines.measure_deviations(metrics, residuals_m)
        is_muted = FitCorrections(self.handle, decisions.edits).get_muted_views(frames)
        restore_unverified_measures(metrics, unedited_metrics, residuals_m, is_muted)
        if self.handle.person and not take.info.keypoints:
            tracks = get_tracks(decisions.edits, self.handle.person, frames)
            detections = read_detections(self.handle, frames, tracks)
            metrics["proximity_m"] = measure_proximity_m(
                take.get_cameras("color"), detections.keypoints, detections.other_keypoints
            )
        return fields

    def has_current_labels(self) -> bool:
        """Return whether the stored labels match the current fits and review decisions."""
        path = get_labels_path(self.handle.study, self.handle.name)
        decisions = ReviewDecisions.load(self.handle.study, self.handle.name)
        if not path.exists():
            return False
        stored_key = read_arrays(path, names=["fingerprint"])["fingerprint"]
        return bool(stored_key == self._compute_key(decisions))

    def write_labels(self) -> Labels:
        """Concatenate the fitted chunks, apply the review decisions, and store the labels."""
        handle, study = self.handle, self.handle.study
        model = load_subject_model(study, handle.subject)
        decisions = ReviewDecisions.load(study, handle.name)
        fields = self.load_corrected_fits(decisions)
        is_rejected = decisions.get_verdicts(len(handle.loaded)) == "reject"
        _discard_frames(fields, is_rejected & (fields["discards"] == ""), DiscardReason.REJECTED)
        labels = Labels(
            fingerprint=self._compute_key(decisions),
            body_model=model.name,
            body_model_digest=model.digest,
            gender=study.get_subject(handle.subject).gender,
            betas=self.shape.betas,
            times_ns=handle.loaded.times_ns,
            review=decisions.effect_digest,
            **fields,
        )
        upgrade_decisions(handle)
        labels.save(get_labels_path(study, handle.name))
        self.fit_cache.delete_outdated_chunks()
        return labels

    def _compute_key(self, decisions: ReviewDecisions) -> str:
        return compute_fingerprint(self.fit_cache.key, decisions.effect_digest)

    def _open_patch_cache(self, *patch_inputs: object) -> StageCache:
        key = compute_fingerprint(self.fit_cache.key, *patch_inputs)
        return ResultStore(self.handle.study).open_stage_cache(self.handle.name, "patches", key)


class AnnotatorFactory:
    """Creates `TakeAnnotator`s, reading and validating each stored shape once.

    Args:
        handles: The result of `open_people`.
    """

    def __init__(self, handles: Mapping[str, TakeHandle]) -> None:
        self._handles, takes_by_subject = handles, group_by_subject(handles)
        self._load_shape = cache(lambda subject: load_subject_shape(takes_by_subject[subject]))

    def create_annotator(self, take: str) -> TakeAnnotator | None:
        """Return a take's annotator, or None if its subject's shape is not current."""
        handle = self._handles[take]
        if (shape := self._load_shape(handle.subject)) is None:
            return None
        return TakeAnnotator(handle, shape.estimate)

    def find_finished_annotator(self, take: str) -> TakeAnnotator | None:
        """Return a take's annotator if its labels are up to date, and otherwise None."""
        annotator = self.create_annotator(take)
        return annotator if annotator and annotator.has_current_labels() else None


def store_chunk_fit(job: tuple[FrameChunk, TakeAnnotator]) -> None:
    """Fit one chunk, and store the result."""
    chunk, annotator = job
    annotator.fit_cache.save_chunk(chunk.start, **annotator.fit_chunk(chunk))


def _finish_take(run: AnnotationRun, annotator: TakeAnnotator) -> None:
    """Write the take's labels, and delete the detections and labels that they supersede."""
    labels = annotator.write_labels()
    take = annotator.handle.info.name
    for name in list_labelled_names(run.study, take):
        if name not in run.handles:
            get_labels_path(run.study, name).unlink()
    for stage in (PEOPLE_SCAN, SUBJECT_DETECTION):
        stage.open_cache(annotator.handle).delete_outdated_chunks()
    run.mark_labelled(annotator.handle, labels)


def _discard_frames(fields: FrameFields, mask: BoolArray, reason: DiscardReason) -> None:
    fields["discards"][mask] = reason
    for name in ("poses", "translations", "joints", "joint_sigmas_m"):
        fields[name][mask] = np.nan
