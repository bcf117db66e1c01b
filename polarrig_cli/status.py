"""The state of each take of a study, derived from the stored files."""

from dataclasses import dataclass, replace
from pathlib import Path

from annotate.acceptance import find_flagged_frames
from annotate.labels import Labels, get_labels_path
from annotate.pipeline.finished_takes import open_people
from annotate.pipeline.result import LabelCounts
from annotate.pipeline.stages.camera_check import load_camera_refusal
from annotate.pipeline.stages.frame_fit import AnnotatorFactory
from annotate.pipeline.take_warnings import load_take_warnings
from annotate.storage.takes import TakeHandle
from capture.storage.take_log import TakeLog, load_all_take_logs, load_take_statistics
from polarrig.errors import PolarrigError
from polarrig.selection import ExclusionReason, TakeSelection
from polarrig.study import Study
from polarrig.utils.files import make_natural_sort_key


@dataclass(frozen=True)
class TakeStatus:
    """One take's state and counts. The field names are the keys of `status --json`."""

    name: str
    """A take with several labelled people has a row `<take>_person<k>` for each."""
    state: str
    """One of: on the nodes, board, sync, not annotated, outdated, labelled or unreadable. For a
    subject's take that is left out: withdrawn, excluded, rehearsal or redo."""
    subject: str | None = None
    """The subject's name."""
    frames: int | None = None
    """The number of frames."""
    dropped: int | None = None
    """The number of missing exposures, summed over the cameras."""
    skew_ms: float | None = None
    """The mean time between the exposures of one frame."""
    verdict: str | None = None
    """The recording's verdict: keep or redo, after any change by `polarrig mark`."""
    labelled: int | None = None
    """The number of labelled frames."""
    error: str | None = None
    """Why the take is unreadable, or why its cameras were refused."""
    flagged: int | None = None
    """The number of labelled frames that are flagged, and not accepted in review."""
    left_out: str | None = None
    """Why the take does not count, or None if it counts."""
    warnings: tuple[str, ...] = ()
    """What `annotate` reported about the current labels, such as a camera that it did not use."""


def status(study: Study | Path | str) -> list[TakeStatus]:
    """Return the status of every take, including uncollected ones, in natural order of name."""
    study = Study.open(study)
    log_errors, errors = dict[str, str](), dict[str, str]()
    logs, names = load_all_take_logs(study, log_errors), study.take_names()
    handles, selection = open_people(study, errors), TakeSelection(study)
    factory, people_by_take = AnnotatorFactory(handles), dict[str, list[TakeHandle]]()
    for handle in handles.values():
        people_by_take.setdefault(handle.info.name, []).append(handle)

    rows = [
        _get_uncollected_status(log) for log in logs if not (log.collected or log.name in names)
    ]
    for name in names:
        if name in log_errors:
            continue
        try:
            row = _read_collected_status(study, name, selection.find_exclusion_reason(name))
            people = people_by_take.get(name, [])
            rows += [_add_label_status(row, person, factory) for person in people] or [
                replace(row, error=errors.get(name))
            ]
        except PolarrigError as error:
            rows.append(TakeStatus(name, "unreadable", error=str(error)))
    rows = [
        replace(row, verdict=selection.get_verdict(study.resolve_take_name(row.name)))
        for row in rows
    ]
    rows += [TakeStatus(name, "unreadable", error=error) for name, error in log_errors.items()]
    return sorted(rows, key=lambda row: make_natural_sort_key(row.name))


def _get_uncollected_status(log: TakeLog) -> TakeStatus:
    row = TakeStatus(log.name, "on the nodes", log.subject)
    if log.statistics is None:
        return row
    return replace(row, **log.statistics.model_dump(include={"frames", "dropped", "skew_ms"}))


def _read_collected_status(study: Study, name: str, reason: ExclusionReason | None) -> TakeStatus:
    info, statistics = study.read_take_info(name), load_take_statistics(study, name)
    row = TakeStatus(
        name,
        "not annotated",
        info.subject,
        statistics.frames,
        statistics.dropped,
        statistics.skew_ms,
        left_out=reason and reason.value,
    )
    if info.purpose != "subject":
        return replace(row, state=info.purpose)
    return replace(row, state=reason.name.lower()) if reason else row


def _add_label_status(row: TakeStatus, handle: TakeHandle, factory: AnnotatorFactory) -> TakeStatus:
    study, name = handle.study, handle.name
    row = replace(row, name=name, subject=handle.subject)
    has_labels = (path := get_labels_path(study, name)).exists()
    if not (has_labels and factory.find_finished_annotator(name)):
        state = "outdated" if has_labels else row.state
        return replace(row, state=state, error=load_camera_refusal(handle) or None)
    labels = Labels.load(path)
    counts = LabelCounts.from_labels(labels, find_flagged_frames(study, name, labels))
    return replace(
        row,
        state="labelled",
        labelled=counts.labelled_count,
        flagged=counts.flagged_count,
        warnings=tuple(load_take_warnings(handle, counts)),
    )
