"""Finding the takes whose labels are up to date, for review, reports and export."""

import logging
from collections.abc import Sequence

from annotate.labels import Labels, get_labels_path
from annotate.pipeline.stages.camera_check import load_camera_refusal
from annotate.pipeline.stages.frame_fit import AnnotatorFactory, TakeAnnotator
from annotate.pipeline.stages.subject_detection import list_people
from annotate.storage.takes import TakeHandle, open_subject_takes
from polarrig.errors import PolarrigError
from polarrig.study import Study

logger = logging.getLogger(__name__)


def open_people(study: Study, errors: dict[str, str]) -> dict[str, TakeHandle]:
    """Return the result of `open_subject_takes`, with each take split by `list_people`."""
    people: dict[str, TakeHandle] = {}
    for name, handle in open_subject_takes(study, errors).items():
        try:
            people |= {person.name: person for person in list_people(handle)}
        except PolarrigError as error:
            logger.debug("Cannot list the people of take %r", name, exc_info=True)
            errors[name] = str(error)
    return people


def load_people_labels(handle: TakeHandle) -> dict[TakeHandle, Labels]:
    """Return the stored labels of everybody in the take of `handle`, flagged frames included."""
    people = list_people(handle.whole_take)
    paths = {person: get_labels_path(handle.study, person.name) for person in people}
    return {person: Labels.load(path) for person, path in paths.items() if path.exists()}


def find_finished_takes(
    study: Study, takes: Sequence[str] = ()
) -> tuple[dict[str, TakeAnnotator], dict[str, str]]:
    """Separate the takes whose labels are up to date from the others.

    Args:
        study: An open study.
        takes: The names of the takes or people to consider; all if empty.

    Returns:
        By take name, the annotator of each finished take, and why each other take is unfinished.
        A take with several people has an entry for each, under `TakeHandle.name`.
        Takes that have no subject, or that do not count, are in neither.

    Raises:
        PolarrigError: A name in `takes` or in `study.toml` is unknown.
    """
    for name in takes:
        study.read_take_info(study.resolve_take_name(name))
    study.validate_take_references()
    errors: dict[str, str] = {}
    handles, annotators = open_people(study, errors), {}
    factory = AnnotatorFactory(handles)
    for name in takes:
        take = study.resolve_take_name(name)
        if name not in handles and take != name and not study.find_exclusion_reason(take):
            errors[name] = f"Take {take!r} has no such person. `polarrig status` lists its people."
    for name, handle in handles.items():
        if takes and name not in takes and handle.info.name not in takes:
            continue
        try:
            if refusal := load_camera_refusal(handles[name]):
                errors[name] = refusal
            elif annotator := factory.find_finished_annotator(name):
                annotators[name] = annotator
            else:
                errors[name] = "The labels are missing or out of date. Run `polarrig annotate`."
        except PolarrigError as error:
            logger.debug("Cannot check the labels of take %r", name, exc_info=True)
            errors[name] = str(error)
    return annotators, {
        name: error
        for name, error in errors.items()
        if not takes or name in takes or study.resolve_take_name(name) in takes
    }
