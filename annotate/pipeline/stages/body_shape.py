"""The body shape stage: estimates each subject's shape, clothing and shift vectors.

They are a function of the subject's source takes and of the review of those takes alone. So they
depend neither on other subjects, nor on which takes were requested or annotated earlier.
"""

import json
import logging
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from annotate.pipeline.fit_inputs import FIT_INPUT_SETTINGS
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.shape_estimation import (
    FITTER_SETTINGS,
    ShapeEstimate,
    UnobservedSubjectError,
    compute_estimate_distance_m,
    estimate_shape,
    get_measurements,
)
from annotate.pipeline.shape_review import ReviewedTake, compute_review_digest
from annotate.pipeline.stage import Stage
from annotate.pipeline.stages.subject_detection import SUBJECT_DETECTION
from annotate.storage.decisions import ReviewDecisions
from annotate.storage.results import ResultStore, read_arrays
from annotate.storage.takes import TakeHandle
from fitting.model.body import BodyModel
from fitting.model.markers import MARKER_SETS
from fitting.model.relief import RELIEF_PARAMETER_COUNT
from fitting.model_files import load_body_model
from polarrig.study import Study
from polarrig.utils.files import compute_fingerprint, write_atomically

logger = logging.getLogger(__name__)

_MAX_SOURCE_TAKE_COUNT = 6
_MIN_REVIEW_EFFECT_M = 0.004
"""A smaller change is within the estimate's sampling error, and is not worth refitting for."""

type SubjectTakes = Sequence[TakeHandle]
"""All of one subject's takes that count, in natural order of name."""


class BodyShapeStage(Stage):
    """Stores each subject's `betas`, `clothing_m` and `relief`, and the matching shift vectors."""

    name = "subjects"
    version = 6
    inputs = (SUBJECT_DETECTION,)
    settings = (*FIT_INPUT_SETTINGS, *FITTER_SETTINGS, "shape", "clothing")
    is_per_person = True

    def identify_resources(self, handle: TakeHandle) -> object:
        model = load_subject_model(handle.study, handle.subject)
        return model.digest, astuple(get_measurements(handle))

    def precompute_results(self, run: AnnotationRun) -> AbstractContextManager[None]:
        """Estimate the shapes of new subjects, assuming that their takes pass the camera check."""
        jobs, takes_by_subject = [], run.takes_by_subject
        for subject in run.pending_subjects:
            takes = takes_by_subject[subject]
            with run.catch_take_errors(*takes):
                if not any(path.exists() for path in get_shape_paths(run.study, subject)):
                    jobs.append((takes, ShapeSources.from_takes(takes, run.errors)))
        return run.pool.run_in_background(_ensure_unreviewed_shape, jobs)

    def process_takes(self, run: AnnotationRun) -> None:
        # A source take that has failed is replaced by the next, which needs the earlier stages.
        add_source_takes(run)
        if run.needs_restart:
            return
        run.drop_unrequested_takes()
        jobs = []
        for subject in run.pending_subjects:
            takes = run.takes_by_subject[subject]
            with run.catch_take_errors(*takes):
                sources = ShapeSources.from_takes(takes, run.errors)
                if not _is_up_to_date(load_subject_shape(takes), sources, takes):
                    jobs.append((takes, sources))
                run.result.notes.extend(
                    f"{name} was not used for the shape of {subject}: {run.errors[name]}"
                    for name in sources.failed_keys
                    if name not in run.result.failed
                )
        for outcome in run.pool.run_jobs("Solving shapes", store_body_shape, jobs):
            if outcome.error is not None:
                for handle in outcome.job[0]:
                    run.mark_failed(handle, outcome.error)


BODY_SHAPE = BodyShapeStage()


@dataclass(frozen=True)
class ShapeSources:
    """The takes that a shape is estimated from: the subject's first six that have not failed."""

    keys: dict[str, str]
    """By take name, the `BODY_SHAPE` key of each source take."""
    failed_keys: dict[str, str]
    """The same for each take that would be a source take if it had not failed."""

    @classmethod
    def from_takes(cls, takes: SubjectTakes, failed_names: Collection[str]) -> Self:
        """Select the source takes among `takes`, passing over those in `failed_names`."""
        keys, failed_keys = dict[str, str](), dict[str, str]()
        for handle in takes:
            if len(keys) == _MAX_SOURCE_TAKE_COUNT:
                break
            target = failed_keys if handle.name in failed_names else keys
            target[handle.name] = BODY_SHAPE.compute_key(handle)
        return cls(keys, failed_keys)

    def select_handles(self, takes: SubjectTakes) -> list[TakeHandle]:
        """Return the source takes among `takes`."""
        return [handle for handle in takes if handle.name in self.keys]


@dataclass(frozen=True, eq=False)
class StoredShape:
    """A shape estimate, with everything that it depends on beyond the key in its file name."""

    estimate: ShapeEstimate
    """Its `sampled_frames` are those that are sampled in the absence of any review."""
    sources: ShapeSources
    review_digest: str = ""

    def save(self, path: Path) -> None:
        """Atomically write an npz file."""
        estimate = self.estimate
        arrays: dict[str, Any] = {
            "takes": json.dumps(self.sources.keys),
            "failed_takes": json.dumps(self.sources.failed_keys),
            "sampled_frames": json.dumps(estimate.sampled_frames),
            "review": self.review_digest,
            "betas": estimate.betas,
            "clothing_m": estimate.clothing_m,
            "relief": estimate.relief,
            **estimate.shifts,
        }
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, version=1, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self | None:
        """Read the file that `save` wrote, or return None if it does not exist.

        Raises:
            PolarrigError: The file is damaged.
        """
        if not path.exists():
            return None
        arrays = read_arrays(path)
        keys, failed_keys, sampled_frames = (
            json.loads(str(arrays.get(name, "{}")))
            for name in ("takes", "failed_takes", "sampled_frames")
        )
        shifts = {name: arrays[name] for name in MARKER_SETS if name in arrays}
        relief = arrays.get("relief", np.zeros(RELIEF_PARAMETER_COUNT))
        estimate = ShapeEstimate(
            arrays["betas"], arrays["clothing_m"], relief, shifts, sampled_frames
        )
        return cls(estimate, ShapeSources(keys, failed_keys), str(arrays.get("review", "")))


def load_subject_model(study: Study, subject: str) -> BodyModel:
    """Load the study's body model for the subject's gender."""
    return load_body_model(study.settings.body_model, study.get_subject(subject).gender)


def get_shape_paths(study: Study, subject: str) -> tuple[Path, Path]:
    """Return the paths of the subject's shape, and of the estimate that ignores the review."""
    model_digest = load_subject_model(study, subject).digest
    key = compute_fingerprint(BODY_SHAPE.compute_settings_key(study), model_digest)
    store = ResultStore(study)
    return store.get_shape_path(subject, key), store.get_shape_path(subject, f"{key}-unreviewed")


def load_subject_shape(takes: SubjectTakes) -> StoredShape | None:
    """Return the subject's shape, or None if it is missing or its source takes have changed.

    It may predate the latest review decisions, so that a review in progress outdates no other
    take. Closing the review applies them, and so does `annotate`.

    Raises:
        PolarrigError: The file is damaged, or the body model is unreadable.
    """
    path, _ = get_shape_paths(takes[0].study, takes[0].subject)
    if (shape := StoredShape.load(path)) is None:
        return None
    sources = ShapeSources.from_takes(takes, shape.sources.failed_keys)
    return shape if sources == shape.sources else None


def needs_shape_update(takes: SubjectTakes) -> bool:
    """Return whether the shape is outdated, predates the review, or lacks a take that failed."""
    sources = ShapeSources.from_takes(takes, ())
    return not _is_up_to_date(load_subject_shape(takes), sources, takes)


def predates_review(shape: StoredShape, takes: SubjectTakes) -> bool:
    """Return whether the rejections and mutes that apply to `shape` have since changed."""
    reviewed_takes = list(map(ReviewedTake.load, shape.sources.select_handles(takes)))
    digest = compute_review_digest(reviewed_takes, shape.estimate.sampled_frames)
    return digest != shape.review_digest


def _is_up_to_date(shape: StoredShape | None, sources: ShapeSources, takes: SubjectTakes) -> bool:
    return shape is not None and shape.sources == sources and not predates_review(shape, takes)


def add_source_takes(run: AnnotationRun) -> None:
    """Make the source takes of each pending subject pending too, even if they are unrequested."""
    for subject in run.pending_subjects:
        takes = run.takes_by_subject[subject]
        with run.catch_take_errors(*takes):
            run.add_takes(ShapeSources.from_takes(takes, run.errors).select_handles(takes))


def store_body_shape(job: tuple[SubjectTakes, ShapeSources]) -> None:
    """Estimate one subject's shape from the source takes, and store it."""
    takes, sources = job
    handles, study, subject = sources.select_handles(takes), takes[0].study, takes[0].subject
    model, estimate = load_subject_model(study, subject), _ensure_unreviewed_shape(job)
    reviewed_takes = [ReviewedTake.load(handle, check_recording=True) for handle in handles]
    if review_digest := compute_review_digest(reviewed_takes, estimate.sampled_frames):
        estimate = _apply_review(estimate, reviewed_takes, model)
    StoredShape(estimate, sources, review_digest).save(get_shape_paths(study, subject)[0])


def _ensure_unreviewed_shape(job: tuple[SubjectTakes, ShapeSources]) -> ShapeEstimate:
    """Return the estimate that ignores the review, and store it unless that is done already."""
    takes, sources = job
    study, subject = takes[0].study, takes[0].subject
    _, path = get_shape_paths(study, subject)
    stored = StoredShape.load(path)
    if stored is None or stored.sources.keys != sources.keys:
        handles = sources.select_handles(takes)
        unreviewed = [ReviewedTake.from_decisions(handle, ReviewDecisions()) for handle in handles]
        stored = StoredShape(
            estimate_shape(unreviewed, load_subject_model(study, subject)), sources
        )
        stored.save(path)
    return stored.estimate


def _apply_review(
    unreviewed: ShapeEstimate, takes: Sequence[ReviewedTake], model: BodyModel
) -> ShapeEstimate:
    """Return the estimate without the rejected and muted data, if that data had an effect."""
    try:
        reviewed = estimate_shape(takes, model)
    except UnobservedSubjectError:
        logger.debug("The review has left no frame to estimate a shape from", exc_info=True)
        return unreviewed
    distance_m = compute_estimate_distance_m(unreviewed, reviewed, model)
    logger.info("The review changes the shape by %.1f mm", 1000 * distance_m)
    if distance_m < _MIN_REVIEW_EFFECT_M:
        return unreviewed
    return replace(reviewed, sampled_frames=unreviewed.sampled_frames)
