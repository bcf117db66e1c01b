"""Select the takes that an export can write, and explain why it cannot write the others."""

import logging
from collections.abc import Sequence
from pathlib import Path

from annotate.export.formats import EXPORT_FORMATS
from annotate.export.loss import has_source_changed, require_no_lost_labels
from annotate.export.state import ExportState
from annotate.export.study_index import StudyIndex
from annotate.export.take import ExportTake
from annotate.labels import list_labelled_names
from annotate.pipeline.finished_takes import find_finished_takes
from annotate.storage.takes import TakeHandle
from polarrig.errors import PolarrigError
from polarrig.selection import format_exclusion
from polarrig.study import Study
from polarrig.utils.files import make_natural_sort_key

logger = logging.getLogger(__name__)


def select_takes(
    index: StudyIndex,
    names: Sequence[str],
    format_name: str,
    output_directory: Path,
    allow_loss: bool,
) -> tuple[list[ExportTake], dict[str, str]]:
    """Return the exportable takes, and an error message for each other take. Write nothing."""
    exporter = EXPORT_FORMATS[format_name].create_exporter()
    handles, label_errors = _find_handles(index, names, format_name)
    valid_takes, errors, resolve_take_name = [], {}, index.study.resolve_take_name
    found_takes = set(map(resolve_take_name, (*handles, *label_errors)))
    for name in (name for name in names if resolve_take_name(name) not in found_takes):
        if reason := index.get_exclusion(name):
            errors[name] = format_exclusion(reason)
        else:
            errors[name] = "The take shows no subject, but a calibration. Omit it from --take."
    for name in sorted({*handles, *label_errors}, key=make_natural_sort_key):
        state = ExportState(output_directory, format_name, name)
        try:
            info = index.takes.get(name) or index.study.read_take_info(resolve_take_name(name))
            # The format's error takes precedence, because annotating again would not resolve it.
            exporter.check_take(index, info, state)
            if name in label_errors:
                errors[name] = label_errors[name]
                continue
            take = ExportTake.from_handle(handles[name], state)
            if not allow_loss and has_source_changed(take) and exporter.find_output_paths(state):
                require_no_lost_labels(take)
            valid_takes.append(take)
        except PolarrigError as error:
            logger.debug("Cannot export %s", name, exc_info=True)
            errors[name] = str(error)
    return valid_takes, errors


def _find_handles(
    index: StudyIndex, names: Sequence[str], format_name: str
) -> tuple[dict[str, TakeHandle], dict[str, str]]:
    """Return the finished handles by the name of their files, and why others are unfinished."""
    finished, errors = find_finished_takes(index.study, names)
    handles = [annotator.handle for annotator in finished.values()]
    if not EXPORT_FORMATS[format_name].is_per_person:
        handles = [handle.whole_take for handle in handles]
    if EXPORT_FORMATS[format_name].has_images:
        errors |= _find_outdated_other_people(index.study, handles)
    return {handle.name: handle for handle in handles}, errors


def _find_outdated_other_people(study: Study, handles: Sequence[TakeHandle]) -> dict[str, str]:
    """Return an error for each handle whose masks or blur would use another's outdated labels."""
    takes = {handle.info.name for handle in handles}
    takes = {take for take in takes if len(list_labelled_names(study, take)) > 1}
    errors = find_finished_takes(study, sorted(takes))[1] if takes else {}
    return {
        handle.name: f"The images also show {name}, whose labels cannot be used. {errors[name]}"
        for handle in handles
        if handle.info.name in takes
        for name in list_labelled_names(study, handle.info.name)
        if name in errors
    }
