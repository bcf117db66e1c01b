"""Remove the takes that no longer count from an output directory, in every format."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path

from annotate.export.dataset.release import DATASET_FORMAT, DatasetRelease
from annotate.export.file_operations import remove_path
from annotate.export.formats import EXPORT_FORMATS
from annotate.export.state import ExportState
from annotate.export.study_index import StudyIndex
from annotate.export.take import ExportTake
from annotate.labels import list_labelled_names
from polarrig.errors import PolarrigError
from polarrig.selection import ExclusionReason

logger = logging.getLogger(__name__)


def require_known_withdrawals(index: StudyIndex, exported_subjects: Iterable[str | None]) -> None:
    """Check for a misspelled withdrawal, which would leave the real subject in the export.

    Raises:
        PolarrigError: A withdrawn subject has no take or result in the study, and is not among
            `exported_subjects`.
    """
    study = index.study
    # A subject whose takes were deleted still has a directory with their body shape.
    unknown_subjects = {
        name for name in index.withdrawn_subjects if not study.get_subject_directory(name).exists()
    }
    unknown_subjects.difference_update(
        exported_subjects, *map(study.list_shown_subjects, index.takes.values())
    )
    if unknown_subjects:
        raise PolarrigError(
            f"Subject {min(unknown_subjects)!r} has withdrawn, but the study has no data under "
            f"that name. Correct the name in {study.settings_path}, or remove the subject's table "
            "if they are in no export."
        )


def remove_excluded_takes(
    index: StudyIndex, release: DatasetRelease
) -> dict[ExportState, ExclusionReason]:
    """Delete the exported takes that do not count, or whose exported subject has withdrawn.

    If a take of the dataset is deleted, the caller must then call `release.finalize_dataset`.

    Returns:
        The state of each deleted take, once per format, with the reason.
    """
    reasons = {
        state: reason
        for state, subject in release.exported_subjects.items()
        if state.format_name in EXPORT_FORMATS
        and (reason := _find_removal_reason(index, state, subject))
    }
    remove_takes(release, reasons)
    return reasons


def remove_takes(release: DatasetRelease, reasons: Mapping[ExportState, str]) -> None:
    """Delete the files and the state of each of `reasons`, whose values are clauses for the log."""
    # Delete the files first and the state last, so that the next run completes an interrupted one.
    for state, reason in reasons.items():
        logger.info("Removing %s (%s), because %s", state.take_name, state.format_name, reason)
        for path in _find_output_paths(state):
            remove_path(path)
    release.remove_takes(reasons.keys())
    for state in reasons:
        remove_path(state.directory)


def find_superseded_states(
    index: StudyIndex, release: DatasetRelease, takes: Sequence[ExportTake]
) -> dict[ExportState, str]:
    """Return the exported names that `takes` no longer have, as their people have changed."""
    formats_by_take = {take.handle.info.name: take.state.format_name for take in takes}
    reasons = {}
    for state in release.exported_subjects:
        take = index.study.resolve_take_name(state.take_name)
        if formats_by_take.get(take) == state.format_name:
            people = (
                index.people.get(take) if EXPORT_FORMATS[state.format_name].is_per_person else []
            )
            names = [person.name for person in people] if people else [take]
            is_input = any(map(index.find_reading_take, _find_output_paths(state)))
            if state.take_name not in names and not is_input:
                reasons[state] = f"the take is now exported as {', '.join(names)}"
    return reasons


def find_remaining_files(
    index: StudyIndex, output_directory: Path, exported_subjects: Mapping[ExportState, str | None]
) -> dict[str, str]:
    """Return an error message for each take that must be removed but cannot be, by take name.

    Files without an export state may be the user's own, and are not deleted.
    """
    errors = {}
    for take_name in index.exclusions:
        names = sorted({take_name, *list_labelled_names(index.study, take_name)})
        states = [ExportState(output_directory, *pair) for pair in product(EXPORT_FORMATS, names)]
        reasons = {state: _find_removal_reason(index, state, None) for state in states}
        paths = [path for state in states if reasons[state] for path in _find_output_paths(state)]
        if paths:
            errors[take_name] = (
                f"The take is left out, because {index.exclusions[take_name]}, but these paths "
                f"remain: {', '.join(map(str, paths))}. Delete them if an export wrote them; "
                "otherwise export to a separate directory."
            )
    for state, subject in exported_subjects.items():
        if state.format_name not in EXPORT_FORMATS:
            if reason := _find_removal_reason(index, state, subject):
                errors[state.take_name] = (
                    f"The take must be removed, because {reason}, but it was exported in the "
                    f"unknown format {state.format_name!r}. Upgrade polarrig, or delete the "
                    f"take's files and {state.directory}."
                )
        elif (
            subject is None
            and index.withdrawn_subjects
            and index.study.resolve_take_name(state.take_name) not in index.takes
        ):
            errors[state.take_name] = (
                f"The take may show a withdrawn subject: its subject cannot be read from "
                f"{state.directory}. Delete that directory, and the take's files if they do."
            )
    return errors


def _find_removal_reason(
    index: StudyIndex, state: ExportState, exported_subject: str | None
) -> ExclusionReason | None:
    """Only a withdrawal deletes files that the study has imported as its own input."""
    reason = index.get_exclusion(state.take_name)
    subjects = {exported_subject, *(state.read_attribute("people") or ())}
    if reason is ExclusionReason.WITHDRAWN or subjects & index.withdrawn_subjects:
        return ExclusionReason.WITHDRAWN
    if reason and state.format_name in EXPORT_FORMATS:
        is_dataset = state.format_name == DATASET_FORMAT
        if is_dataset and state.output_directory in index.readers_by_path:
            return None
        if any(map(index.find_reading_take, _find_output_paths(state))):
            return None
    return reason


def _find_output_paths(state: ExportState) -> list[Path]:
    return EXPORT_FORMATS[state.format_name].create_exporter().find_output_paths(state)
