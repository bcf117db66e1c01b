"""The one rule for whether a take counts: for annotation, reports, calibration and export."""

import logging
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import unquote

from polarrig.errors import PolarrigError
from polarrig.settings import TakeSettings
from polarrig.verdict import LOG_FILENAME, RecordingOutcome

if TYPE_CHECKING:
    from polarrig.study import Study

logger = logging.getLogger(__name__)


class ExclusionReason(StrEnum):
    """Why a take does not count, in order of precedence. Each value is a clause for messages."""

    WITHDRAWN = "its subject has withdrawn"
    EXCLUDED = "it is marked as excluded"
    REHEARSAL = "it is a rehearsal, and the study has real takes"
    REDO = "its verdict is redo"


def format_exclusion(reason: ExclusionReason) -> str:
    """Return the error message, with a remedy, for a requested take that does not count."""
    if reason is ExclusionReason.WITHDRAWN:
        remedy = "Remove it from the list of takes"
    else:
        option = "--keep" if reason is ExclusionReason.REDO else "--include"
        remedy = f"To use it, run `polarrig mark STUDY TAKE {option}`"
    return f"This take is left out, because {reason}. {remedy}."


class TakeSelection:
    """Decides which takes of `study` count. It caches the study's takes, so do not keep it."""

    def __init__(self, study: "Study") -> None:
        self._study = study

    def find_exclusion_reason(self, name: str) -> ExclusionReason | None:
        """Return why take `name` does not count, or None if it counts, whatever its purpose.

        `name` may also be that of a recording that is not collected yet.

        Raises:
            PolarrigError: The take does not exist, or its metadata or capture log is unreadable.
        """
        study, take_settings = self._study, self._get_take_settings(name)
        if study.has_take(name) or not study.is_take_name_used(name):
            info = study.read_take_info(name)
            subjects = map(study.get_subject, study.list_shown_subjects(info))
            if info.purpose == "subject" and any(subject.withdrawn for subject in subjects):
                return ExclusionReason.WITHDRAWN
        if take_settings.excluded is not None:
            return ExclusionReason.EXCLUDED if take_settings.excluded else None
        outcome = self._read_outcome(name)
        if outcome and outcome.simulated and self._has_real_takes:
            return ExclusionReason.REHEARSAL
        if self.get_verdict(name) != "redo":
            return None
        # Simulated nodes drop frames on a loaded machine, which must not end a rehearsal.
        is_automatic = outcome and outcome.kept is None and take_settings.verdict is None
        if outcome and outcome.simulated and is_automatic:
            return ExclusionReason.REDO if outcome.purpose in self._kept_purposes else None
        return ExclusionReason.REDO

    def get_verdict(self, name: str) -> str | None:
        """Return the verdict in `study.toml`, else that of the capture log, else None."""
        if verdict := self._get_take_settings(name).verdict:
            return verdict
        return outcome.verdict if (outcome := self._read_outcome(name)) else None

    def is_rehearsal(self, name: str) -> bool:
        """Return whether simulated nodes recorded take `name`."""
        return (outcome := self._read_outcome(name)) is not None and outcome.simulated

    def _get_take_settings(self, name: str) -> TakeSettings:
        return self._study.settings.takes.get(name, TakeSettings())

    def _read_outcome(self, name: str) -> RecordingOutcome | None:
        path = self._study.get_take_directory(name) / LOG_FILENAME
        return RecordingOutcome.from_json_file(path) if path.exists() else None

    @cached_property
    def _outcomes(self) -> dict[str, RecordingOutcome | None]:
        """By take name. A take whose log is unreadable is omitted, and so affects no other."""
        outcomes = {}
        log_paths = self._study.root.glob(f"takes/*/{LOG_FILENAME}")
        for name in {*self._study.take_names(), *(unquote(path.parent.name) for path in log_paths)}:
            try:
                outcomes[name] = self._read_outcome(name)
            except PolarrigError:
                logger.debug("Cannot read the capture log of take %r", name, exc_info=True)
        return outcomes

    @cached_property
    def _has_real_takes(self) -> bool:
        return any(not (outcome and outcome.simulated) for outcome in self._outcomes.values())

    @cached_property
    def _kept_purposes(self) -> set[str]:
        return {
            outcome.purpose
            for name, outcome in self._outcomes.items()
            if outcome
            and self.get_verdict(name) == "keep"
            and not self._get_take_settings(name).excluded
        }
