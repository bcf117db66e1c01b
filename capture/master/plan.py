"""The recording plan: which takes and actions a subject has yet to perform."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from capture.storage.take_log import TakeLog
from polarrig.errors import PolarrigError
from polarrig.settings.capture import CaptureSettings
from polarrig.study import Study
from polarrig.take import TakePurpose

REHEARSAL_SUBJECT = "simulated"
"""The subject of a rehearsal for which no other is named."""


@dataclass(frozen=True)
class PlannedTake:
    """A take to record, with the names of its actions in order."""

    name: str
    subject: str
    purpose: TakePurpose = "subject"
    actions: tuple[str, ...] = ()


def list_planned_takes(settings: CaptureSettings, subject: str) -> list[PlannedTake]:
    """Return all the takes of `subject` in `settings.plan`, in recording order.

    The take's name seeds the shuffle of its actions, so a retake has the same order.
    """
    takes = []
    for group_name, group in settings.plan.items():
        for repeat in range(1, group.repeats + 1):
            name = f"{subject}_{group_name}_time{repeat}"
            actions = random.Random(name).sample(group.actions, len(group.actions))
            takes.append(PlannedTake(name, subject, "subject", tuple(actions)))
    return takes


def list_remaining_actions(log: TakeLog) -> tuple[str, ...]:
    """Return the planned actions that the take in `log` has not started.

    The result is empty for a take that was started without actions, as with `record --take`.
    """
    if not log.actions:
        return ()
    plan = {take.name: take.actions for take in list_planned_takes(log.settings, log.subject)}
    return plan.get(log.planned_name, ())[len(log.actions) :]


def list_remaining_takes(
    settings: CaptureSettings, subject: str, kept_logs: Sequence[TakeLog]
) -> list[PlannedTake]:
    """Return the planned takes of `subject` that have no recording in `kept_logs`."""
    kept_names = {log.planned_name for log in kept_logs}
    return [take for take in list_planned_takes(settings, subject) if take.name not in kept_names]


def validate_take(
    study: Study, settings: CaptureSettings, take: PlannedTake, seconds: float | None
) -> None:
    """Check that `take` can be recorded for `seconds`, without contacting the nodes.

    Raises:
        PolarrigError: If a name or the duration is invalid, or the purpose does not suit `sync`.
    """
    # This raises for a name that cannot be a directory name. Leave room for a retake's suffix.
    for name in (take.name, f"{take.name}-99", take.subject):
        study.get_take_directory(name)
    if seconds is not None and not 0 < seconds <= settings.max_take_s:
        raise PolarrigError(
            f"Cannot record for {seconds:g} seconds; expected more than 0 and at most "
            f"{settings.max_take_s:g}. For a longer take, raise `max_take_s` in [capture]."
        )
    if take.purpose == "sync" and settings.sync == "latest":
        raise PolarrigError(
            'A sync take needs exposure timestamps, which `sync = "latest"` does not record. '
            'Set `sync = "nearest"` in [capture].'
        )
