"""Check the takes that an output directory holds and that a run did not write."""

import logging
from collections.abc import Iterable, Set
from dataclasses import replace

from annotate.export.dataset.release import DatasetRelease
from annotate.export.formats import EXPORT_FORMATS
from annotate.export.options import ExportOptions
from annotate.export.state import ExportState
from annotate.export.study_index import StudyIndex
from annotate.export.take import ExportTake
from annotate.storage.takes import TakeHandle
from polarrig.errors import PolarrigError

logger = logging.getLogger(__name__)


def find_outdated_takes(
    index: StudyIndex, states: Iterable[ExportState], options: ExportOptions
) -> dict[str, str]:
    """Return an error message for each of `states` whose labels are not the study's, by take."""
    errors = {}
    for state in states:
        name, exported_digest = state.take_name, state.read_attribute("labels")
        take_name = index.study.resolve_take_name(name)
        if not exported_digest or take_name not in index.takes or take_name in index.exclusions:
            continue
        try:
            take = ExportTake.from_handle(TakeHandle.from_name(index.study, name), state)
            if replace(take, options=options).labels_digest != exported_digest:
                errors[name] = "The exported labels differ from the study's labels. Export it too."
        except FileNotFoundError:
            logger.debug("Take %s has no labels to compare with its export", name)
        except PolarrigError as error:
            errors[name] = f"The exported labels may be outdated. {error}"
    return errors


def find_unblurred_takes(
    index: StudyIndex, release: DatasetRelease, current_states: Set[ExportState]
) -> dict[str, str]:
    """Return an error message for each take that shows faces in any format, by take name."""
    errors = {}
    take_names = {*index.takes, *(state.take_name for state in release.exported_subjects)}
    for format_name, export_format in EXPORT_FORMATS.items():
        if not export_format.has_images:
            continue
        exporter = export_format.create_exporter()
        states = {ExportState(release.output_directory, format_name, name) for name in take_names}
        for state in sorted(states - current_states, key=lambda state: state.take_name):
            if exporter.find_output_paths(state) and not exporter.is_blurred(state, release):
                errors[state.take_name] = (
                    f"The take's faces are not blurred in its {format_name} files in the output "
                    f"directory. Export it too with --format {format_name}, or delete them."
                )
    return errors
