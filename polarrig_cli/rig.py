"""Recording and collecting takes, with the real rig or the simulated one."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from capture.master.collection import (
    CollectionResult,
    accept_take_losses,
    collect_take,
    collect_takes,
)
from capture.master.plan import REHEARSAL_SUBJECT, PlannedTake, validate_take
from capture.master.session import CaptureSession
from capture.master.workflows import open_session, record_take
from capture.setup import EXAMPLE_SUBJECT
from capture.storage.take_log import TakeLog, load_all_take_logs
from capture.ui.console import run_console
from capture.ui.preview import serve_preview
from polarrig.errors import PolarrigError
from polarrig.study import Study
from polarrig.take import TakePurpose

if TYPE_CHECKING:
    from simulation.live import Replay
    from simulation.live.session import RehearsalScenes

type StatusCallback = Callable[[str], None]


def _ignore_status(_message: str) -> None:
    pass


def record(
    root: Path | str,
    name: str,
    seconds: float | None,
    *,
    subject: str | None = None,
    purpose: TakePurpose = "subject",
    simulate: "bool | Replay" = False,
    scale: float = 1.0,
    on_status: StatusCallback = _ignore_status,
) -> TakeLog:
    """Record one take. Simulated takes and sync takes are also collected.

    Args:
        root: The study's directory. A rehearsal creates it if it is missing.
        name: The take's name. If it is in use, a numeric suffix is added.
        seconds: The take's duration, or None to record until Ctrl-C.
        subject: The subject's name. It may be omitted if the study has only one.
        purpose: "subject", "board" or "sync".
        simulate: True to start simulated nodes, or the `Replay` that they should play.
        scale: The factor on the width and height of the built-in scenes' images.
        on_status: Receives progress messages and warnings.

    Returns:
        The take's log, with its statistics and verdict.

    Raises:
        PolarrigError: The arguments are invalid, or the nodes are not ready.
    """
    study = Study.open_or_create(root) if simulate else Study.open(root)
    if subject is None:
        subject = _get_only_subject(study, bool(simulate)) if purpose == "subject" else "rig"
    take = PlannedTake(name, subject, purpose)
    validate_take(study, study.settings.capture, take, seconds)
    if purpose == "subject" and not simulate and subject not in study.settings.subjects:
        on_status(f"{subject} is not in study.toml, and will be added as a new subject.")
    with _open_rig_session(study, simulate, take, scale) as session:
        if session.latency_ns is None and purpose != "sync":
            on_status(
                "The cameras' latencies are unknown. Also record a take with `--purpose sync`."
            )
        log = record_take(session, take, seconds, on_status)
        if purpose == "sync":
            collect_take(session, log.name)
    return session.logs[log.name]


def operate(
    root: Path | str,
    *,
    subject: str | None = None,
    simulate: bool = False,
    scale: float = 1.0,
    on_status: StatusCallback = _ignore_status,
) -> None:
    """Run the operator's console in the terminal until the operator quits.

    Args:
        root: The study's directory. A rehearsal creates it if it is missing.
        subject: The only subject to offer. The default is all who have not withdrawn.
        simulate: Whether to start simulated nodes.
        scale: The factor on the width and height of their images.
        on_status: Receives the report of each new take after the console closes.
    """
    study = Study.open_or_create(root) if simulate else Study.open(root)
    subjects = _list_subjects(study, simulate) if subject is None else [subject]
    first_take = PlannedTake(subjects[0], subjects[0])
    with (
        _open_rig_session(study, simulate, first_take, scale) as session,
        serve_preview(session) as preview_url,
    ):
        earlier_takes = {name for name, log in session.logs.items() if log.statistics}
        run_console(session, subjects, preview_url)
    for name, log in session.logs.items():
        if name not in earlier_takes:
            on_status(log.report())
    if pending_count := sum(log.needs_collection(study) for log in session.logs.values()):
        on_status(f"Takes with files still to collect: {pending_count}. Run `polarrig collect`.")


def collect(
    root: Path | str,
    *,
    delete: bool = False,
    without: Collection[str] = (),
    accept_loss: Collection[str] = (),
    on_status: StatusCallback = _ignore_status,
) -> list[CollectionResult]:
    """Copy all pending recordings from the nodes, including those of an interrupted rehearsal.

    Args:
        root: The study's directory.
        delete: Whether to delete each verified file from its node.
        without: The names of nodes whose files are lost. Takes are completed without them.
        accept_loss: The names of collected takes to use as they are, although files of theirs are
            damaged or missing. If any is given, no node is contacted.
        on_status: Receives each take's report when it is finished.

    Returns:
        One result for each pending take, or for each take in `accept_loss`.
    """
    study, results = Study.open(root), []
    if accept_loss:
        for name in accept_loss:
            results.append(accept_take_losses(study, name))
            on_status(results[-1].report)
        return results
    pending_logs = [log for log in load_all_take_logs(study) if log.needs_collection(study, delete)]
    for simulated in sorted({log.simulated for log in pending_logs}):
        with _open_rehearsal_session(study, None) if simulated else open_session(study) as session:
            for result in collect_takes(session, delete=delete or simulated, without=without):
                on_status(result.report)
                results.append(result)
    return results


def _list_subjects(study: Study, simulated: bool) -> list[str]:
    names = [
        name
        for name, subject in study.settings.subjects.items()
        if name != REHEARSAL_SUBJECT and not subject.withdrawn
    ]
    return names or [REHEARSAL_SUBJECT if simulated else EXAMPLE_SUBJECT]


def _get_only_subject(study: Study, simulated: bool) -> str:
    names = _list_subjects(study, simulated)
    if len(names) == 1:
        return names[0]
    if simulated:
        return REHEARSAL_SUBJECT
    raise PolarrigError(
        f"The study has several subjects ({', '.join(names)}). Choose one with --subject."
    )


@contextmanager
def _open_rig_session(
    study: Study, simulate: "bool | Replay", first_take: PlannedTake, scale: float
) -> Iterator[CaptureSession]:
    if not simulate:
        if scale != 1:
            raise PolarrigError(f"--scale {scale:g} applies only to a rehearsal. Add --simulate.")
        with open_session(study) as session:
            yield session
        return
    from simulation.live.loops import create_take_replay
    from simulation.live.replay import ALL_STREAMS
    from simulation.live.session import RehearsalScenes

    conditions = ALL_STREAMS.from_dict(ALL_STREAMS.model_dump() | {"scale": scale}, "--scale")

    def create_replay(take: PlannedTake) -> "Replay":
        if simulate is True:
            return create_take_replay(take, conditions, study.settings.capture.nodes)
        return simulate

    with _open_rehearsal_session(study, RehearsalScenes(create_replay, first_take)) as session:
        yield session
        # Simulated nodes exit with the command, so their takes must be collected first.
        for result in collect_takes(session, delete=True):
            if result.failed:
                raise PolarrigError(result.report)


def _open_rehearsal_session(
    study: Study, scenes: "RehearsalScenes | None"
) -> AbstractContextManager[CaptureSession]:
    from simulation.live.session import open_simulated_session

    return open_simulated_session(study, scenes)
