"""The `annotate` command: runs the sequence of stages, recomputing only what has changed."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from annotate.labels import get_labels_path
from annotate.parallel.workers import WorkerPool
from annotate.pipeline.finished_takes import open_people
from annotate.pipeline.result import AnnotationResult
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.sequence import STAGES
from annotate.pipeline.stages.body_shape import (
    add_source_takes,
    get_shape_paths,
    load_subject_shape,
    needs_shape_update,
    predates_review,
)
from annotate.pipeline.stages.camera_check import needs_camera_check
from annotate.pipeline.stages.frame_fit import AnnotatorFactory
from annotate.pipeline.stages.subject_detection import list_people
from annotate.storage.results import lock_results
from annotate.storage.takes import group_by_subject
from fitting.model_files import load_body_model
from polarrig.errors import PolarrigError
from polarrig.study import Study

logger = logging.getLogger(__name__)


def annotate(
    study: Study | Path | str,
    takes: Sequence[str] = (),
    *,
    people: int | Literal["all"] | None = None,
    body_model: Path | str | None = None,
    relearn: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> AnnotationResult:
    """Fit the body model to every frame of a study's takes, and store the labels.

    Stored results are reused, so a second call resumes the first. A take that fails is reported
    in the result, and stops no other take. Unrequested takes that a subject's shape is estimated
    from are detected too, but are not labelled.

    Args:
        study: The study, or its directory.
        takes: The names of the takes to label; all if empty.
        people: How many people to label in each take, or "all". It is saved in the study's
            settings, whose default is 1.
        body_model: An SMPL file, or a directory with one for each gender. The path is saved in the
            study's settings.
        relearn: Estimate the shapes and shift vectors of the takes' subjects again.
        workers: The number of local worker processes; by default one for each core.
        scheduler: The address of a dask scheduler to use instead of local workers.

    Returns:
        The labelled, unchanged and failed takes, with frame counts and notes.

    Raises:
        PolarrigError: The study has no takes or is locked by another run, a take name is unknown,
            `people` is invalid, `body_model` is unreadable,
            or the scheduler is unreachable.
    """
    study = Study.open(study)
    for name in takes:
        study.read_take_info(study.resolve_take_name(name))  # Raises if the name is unknown.
    if not study.take_names():
        raise PolarrigError("The study has no takes. Record, import or simulate one first.")
    study.validate_take_references()
    with lock_results(study), WorkerPool(workers, scheduler) as pool:
        if people is not None:
            with study.editing() as settings:
                settings.setdefault("annotate", {})["people"] = people
        if body_model is not None:
            _save_body_model_setting(study, Path(body_model))
        run = _create_run(study, takes, pool)
        if relearn:
            _delete_estimated_parameters(run)
        _run_stages(run)
        _report_outdated_takes(run)
        return run.result


def update_reviewed_subjects(study: Study) -> None:
    """Apply new rejections and mutes to the shapes, and refit the takes whose shape changes.

    The caller must hold `lock_results`. A take that fails is left out of date.
    """
    handles = open_people(study, {})
    factory, take_names = AnnotatorFactory(handles), []
    for subject, takes in group_by_subject(handles).items():
        try:
            if (shape := load_subject_shape(takes)) and predates_review(shape, takes):
                names = (handle.name for handle in takes)
                take_names += [name for name in names if factory.find_finished_annotator(name)]
        except PolarrigError:
            logger.debug("Cannot check the shape of subject %r", subject, exc_info=True)
    if take_names:
        # Worker processes would import a reviewing script again, which may have no main guard.
        with WorkerPool(1) as pool:
            _run_stages(_create_run(study, take_names, pool))


def _create_run(study: Study, takes: Sequence[str], pool: WorkerPool) -> AnnotationRun:
    """Create a run whose takes are split into the people who are known so far."""
    run = AnnotationRun(study, takes, pool)
    for handle in list(run.handles.values()):
        with run.catch_take_errors(handle):
            run.split_take(handle, list_people(handle))
    return run


def _run_stages(run: AnnotationRun) -> None:
    """Run each stage in turn, and restart whenever one changes or adds a take."""
    _skip_current_subjects(run)
    add_source_takes(run)
    while True:
        run.start_next_pass()
        for stage, next_stage in zip_longest(STAGES, STAGES[1:]):
            logger.info("Stage %r: %d takes pending", stage.name, len(run.pending_takes))
            is_overlapped = next_stage and stage not in next_stage.lineage
            with next_stage.precompute_results(run) if is_overlapped else nullcontext():
                stage.process_takes(run)
            if run.needs_restart:
                break
        else:
            run.result.notes[:] = dict.fromkeys(run.result.notes)  # A restart repeats notes.
            return


def _skip_current_subjects(run: AnnotationRun) -> None:
    """Finish the takes of each subject who needs no work, without opening them."""
    factory, takes_by_subject = AnnotatorFactory(run.handles), run.takes_by_subject
    for subject in run.pending_subjects:
        takes = takes_by_subject[subject]
        requested_takes = list(filter(run.is_pending, takes))
        try:
            is_current = not needs_shape_update(takes) and all(
                factory.find_finished_annotator(handle.name) and not needs_camera_check(handle)
                for handle in requested_takes
            )
        except PolarrigError:  # The stages attribute the error to the take that causes it.
            logger.debug("Cannot check the results of subject %r", subject, exc_info=True)
            continue
        for handle in requested_takes if is_current else ():
            run.mark_unchanged(handle)


def _save_body_model_setting(study: Study, path: Path) -> None:
    """Check that `path` has a model for every subject's gender, and save it in `study.toml`."""
    handles = open_people(study, {}).values()
    for gender in {study.get_subject(handle.subject).gender for handle in handles}:
        load_body_model(path, gender)
    with study.editing() as settings:
        settings["body_model"] = str(path.expanduser().resolve())


def _delete_estimated_parameters(run: AnnotationRun) -> None:
    for subject in run.pending_subjects:
        for path in get_shape_paths(run.study, subject):
            path.unlink(missing_ok=True)


def _report_outdated_takes(run: AnnotationRun) -> None:
    """Add a note for each unrequested take that a new shape has outdated."""
    result = run.result
    if not result.labelled:
        return
    factory = AnnotatorFactory(run.handles)
    for name in sorted(run.handles.keys() - {*result.labelled, *result.unchanged, *result.failed}):
        with run.catch_take_errors(run.handles[name]):  # It is not pending, so it cannot fail.
            has_labels = get_labels_path(run.study, name).exists()
            if has_labels and not factory.find_finished_annotator(name):
                result.notes.append(f"{name} is now out of date. Annotate it too.")
