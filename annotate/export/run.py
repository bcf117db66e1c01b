"""`export`: write a study's labelled takes to a directory, incrementally."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from annotate.export.dataset.release import DATASET_FORMAT, DatasetRelease
from annotate.export.exporter import ExportContext, ExportResult
from annotate.export.file_operations import remove_path
from annotate.export.formats import EXPORT_FORMATS
from annotate.export.options import ExportOptions, resolve_persistent_flag
from annotate.export.removal import (
    find_remaining_files,
    find_superseded_states,
    remove_excluded_takes,
    remove_takes,
    require_known_withdrawals,
)
from annotate.export.selection import select_takes
from annotate.export.skipped_takes import find_outdated_takes, find_unblurred_takes
from annotate.export.state import STATE_DIRECTORY, ExportState
from annotate.export.study_index import StudyIndex
from annotate.export.take import ExportTake
from annotate.parallel.workers import WorkerPool
from polarrig.errors import PolarrigError
from polarrig.phspd.manifest import MANIFEST_FILE_NAME
from polarrig.study import Study
from polarrig.utils.locks import acquire_lock

logger = logging.getLogger(__name__)

_TEMPORARY_FILE_PATTERN = f".{'?' * 32}.partial.*"
"""Matches the temporary files of `write_atomically`, which a killed run can leave."""
_VIEW_HEIGHT_RANGE_PX = (120, 2160)


def export(
    study: Study | Path | str,
    out: Path | str,
    format: str = DATASET_FORMAT,
    *,
    takes: Sequence[str] = (),
    blur_faces: bool | None = None,
    include_flagged: bool | None = None,
    allow_loss: bool = False,
    view_height_px: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> ExportResult:
    """Export labelled takes, rewriting only what has changed since the last export to `out`.

    Takes that do not count, such as those of withdrawn subjects, are deleted from `out` in every
    format.

    Args:
        study: The study, or its directory.
        out: The output directory.
        format: A key of `annotate.export.formats.EXPORT_FORMATS`.
        takes: The names of the takes or people to export. The default is all.
        blur_faces: Blur faces in images and videos. None keeps the previous setting of `out`.
        include_flagged: Also export the labels of flagged frames that are not accepted in review.
            None keeps the previous setting of `out`.
        allow_loss: Replace an exported take even if its input has since lost frames or images.
        view_height_px: The height of each view in an `overlay` video.
        workers: The number of local worker processes. The default is one per core.
        scheduler: The address of a dask scheduler to use instead of local workers.

    Returns:
        Each take's outcome. A failed take raises nothing and does not stop the others.

    Raises:
        PolarrigError: An argument is invalid, `out` is unsuitable or locked by another run, the
            study has no takes, or a withdrawn subject's name is unknown.
    """
    index, output_directory = StudyIndex(Study.open(study)), Path(out).resolve()
    _validate_format_options(format, blur_faces, view_height_px)
    exporter = EXPORT_FORMATS[format].create_exporter()
    exporter.check_output_directory(index, output_directory)
    pool = WorkerPool(workers if exporter.uses_local_workers or scheduler else 1, scheduler)
    valid_takes, errors = select_takes(index, takes, format, output_directory, allow_loss)
    excluded = {} if takes else {name: str(reason) for name, reason in index.exclusions.items()}
    result = ExportResult(failed=errors, excluded=excluded)

    state_directory = output_directory / STATE_DIRECTORY
    has_export = state_directory.exists() or (output_directory / MANIFEST_FILE_NAME).exists()
    exported_subjects: dict[ExportState, str | None] = {}
    if not has_export:  # Check this before the lock creates the output directory.
        require_known_withdrawals(index, exported_subjects=())
    if valid_takes or has_export:
        lock_error = f"Another run is exporting to {output_directory}. Wait for it to finish."
        with acquire_lock(state_directory / "lock", lock_error), pool:
            logger.info(
                "Exporting %d takes to %s as %s", len(valid_takes), output_directory, format
            )
            context = ExportContext(
                DatasetRelease(index, output_directory), pool, allow_loss, result
            )
            _clean_output_directory(index, context, format)
            options = ExportOptions(
                _resolve_face_blur(blur_faces, format, valid_takes, context.release),
                resolve_persistent_flag(output_directory, "include-flagged", include_flagged),
                view_height_px,
            )
            result.includes_flagged = options.include_flagged
            _update_take_states(index, context, valid_takes)
            exporter.export_takes([replace(take, options=options) for take in valid_takes], context)
            _report_skipped_takes(index, context, format, options)
            exported_subjects = context.release.exported_subjects
    elif not index.study.take_names():
        raise PolarrigError("The study has no takes. Record, import or simulate one first.")
    result.failed.update(find_remaining_files(index, output_directory, exported_subjects))
    return result


def _validate_format_options(
    format_name: str, blur_faces: bool | None, view_height_px: int | None
) -> None:
    if format_name not in EXPORT_FORMATS:
        raise PolarrigError(
            f"Unknown format {format_name!r}; expected one of: {', '.join(EXPORT_FORMATS)}."
        )
    if blur_faces and not EXPORT_FORMATS[format_name].has_images:
        raise PolarrigError(
            f"--format {format_name} cannot blur faces, because it has no images. "
            "Omit --blur-faces."
        )
    minimum_px, maximum_px = _VIEW_HEIGHT_RANGE_PX
    if view_height_px is not None and format_name != "overlay":
        raise PolarrigError(f"--view-height is for --format overlay, and not {format_name}.")
    if view_height_px is not None and not minimum_px <= view_height_px <= maximum_px:
        raise PolarrigError(
            f"--view-height is {view_height_px}; expected {minimum_px} to {maximum_px} pixels."
        )


def _update_take_states(
    index: StudyIndex, context: ExportContext, takes: Sequence[ExportTake]
) -> None:
    """Store who is in each take, and delete what it was exported as when it had other people."""
    reasons = find_superseded_states(index, context.release, takes)
    remove_takes(context.release, reasons)
    context.result.excluded |= {state.take_name: reason for state, reason in reasons.items()}
    context.result.removed += [state.take_name for state in reasons]
    for take in takes:
        take.state.write_attribute("subject", take.handle.subject)
        people = index.people.get(take.handle.info.name, ())
        subjects = index.study.list_shown_subjects(take.handle.info)
        if len(subjects := subjects | {person.subject for person in people}) > 1:
            take.state.write_attribute("people", sorted(subjects))


def _clean_output_directory(index: StudyIndex, context: ExportContext, format_name: str) -> None:
    """Delete temporary files and the takes that do not count."""
    release, result = context.release, context.result
    require_known_withdrawals(index, release.exported_subjects.values())
    for path in release.output_directory.glob(_TEMPORARY_FILE_PATTERN):
        remove_path(path)
    reasons = remove_excluded_takes(index, release)
    result.excluded |= {state.take_name: str(reason) for state, reason in reasons.items()}
    result.removed = sorted({state.take_name for state in reasons})
    dataset_changed = any(state.format_name == DATASET_FORMAT for state in reasons)
    # The dataset's own exporter finalizes it later, after restoring files that the sample needs.
    if dataset_changed and format_name != DATASET_FORMAT:
        result.empty_splits = release.finalize_dataset().empty_splits


def _resolve_face_blur(
    requested: bool | None, format_name: str, takes: Sequence[ExportTake], release: DatasetRelease
) -> bool:
    """Return whether to blur. Existing blurred files imply it, in case their state was deleted."""
    export_format = EXPORT_FORMATS[format_name]
    if not export_format.has_images:
        return False
    if requested is None:
        exporter = export_format.create_exporter()
        if any(entry.faces_blurred for entry in release.takes.values()) or any(
            not take.state.directory.exists() and exporter.is_blurred(take.state, release)
            for take in takes
        ):
            requested = True
    return resolve_persistent_flag(release.output_directory, "blur-faces", requested)


def _report_skipped_takes(
    index: StudyIndex, context: ExportContext, format_name: str, options: ExportOptions
) -> None:
    """Add to the result the exported takes that this run skipped and that differ from the study."""
    release, result = context.release, context.result
    current_states = {
        ExportState(release.output_directory, format_name, name) for name in result.counts
    }
    skipped_states = [state for state in release.exported_subjects if state not in current_states]
    format_states = [state for state in skipped_states if state.format_name == format_name]
    errors = find_outdated_takes(index, format_states, options)
    if options.blur_faces:
        errors |= find_unblurred_takes(index, release, current_states)
    result.failed |= {name: error for name, error in errors.items() if name not in result.failed}
    exported_takes = {state.take_name for state in skipped_states}
    result.unknown_takes = sorted(
        name
        for name in exported_takes
        if not index.study.has_take(index.study.resolve_take_name(name))
    )
