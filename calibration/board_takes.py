"""Selection of a study's board takes, and of the subject takes that they apply to."""

from collections.abc import Sequence

from polarrig.errors import PolarrigError
from polarrig.selection import TakeSelection, format_exclusion
from polarrig.study import Study
from polarrig.verdict import LOG_FILENAME, RecordingOutcome


def select_board_takes(study: Study, names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` without duplicates, or the newest board take that counts if `names` is empty.

    Raises:
        PolarrigError: If a named board take is not collected or does not count. Without names, if
            no board take counts or the newest is not collected, because an older take must not
            silently replace it.
    """
    study.validate_take_references()
    selection = TakeSelection(study)
    for name in names:
        if reason := selection.find_exclusion_reason(name):
            raise PolarrigError(f"{name}: {format_exclusion(reason)}")
    boards = _read_counted_entries(study, "board")
    required = [entry for entry in boards if entry.name in names] if names else boards[-1:]
    for entry in required:
        if not entry.collected:
            raise PolarrigError(
                f"The board take {entry.name} is not in the study yet. Run `polarrig collect`, or "
                "name another take."
            )
    return tuple(dict.fromkeys(names or [find_newest_board_take(study)]))


def find_newest_board_take(study: Study) -> str:
    """Return the name of the newest board take that counts. Older ones may show another layout.

    Raises:
        PolarrigError: If no board take counts.
    """
    names = [name for name in study.take_names() if study.read_take_info(name).purpose == "board"]
    if not names:
        raise PolarrigError(
            f"{study.root} has no take of a board. Record one, or name the take to calibrate from."
        )
    selection = TakeSelection(study)
    reasons = {name: reason for name in names if (reason := selection.find_exclusion_reason(name))}
    if not (counted_names := [name for name in names if name not in reasons]):
        raise PolarrigError(
            f"No board take counts. Record another one. {names[-1]}: "
            f"{format_exclusion(reasons[names[-1]])}"
        )
    # The rig's clock decides, because copying a study changes the files' modification times.
    return max(counted_names[::-1], key=lambda name: round(study.take(name).times_ns[0] / 1e9))


def find_takes_with_older_calibration(study: Study, board_takes: Sequence[str]) -> tuple[str, ...]:
    """Return the subject takes that follow `board_takes` but lack the current calibration.

    A take follows a board take if it was recorded after it and before the next board take.
    """
    current, overrides = study.settings.calibration, study.settings.take_calibrations
    names, follows_board_take = [], False
    for entry in _read_counted_entries(study, "board", "subject"):
        if entry.purpose == "board":
            follows_board_take = entry.name in board_takes
        elif (
            follows_board_take
            and overrides.get(entry.name, entry.calibration) not in (None, current)
            and study.has_take(entry.name)
        ):
            names.append(entry.name)
    return tuple(names)


def _read_counted_entries(study: Study, *purposes: str) -> list[RecordingOutcome]:
    """Read the log of each recording that counts, whether collected or not, oldest first."""
    selection = TakeSelection(study)
    entries = (
        entry
        for entry in map(
            RecordingOutcome.from_json_file, study.root.glob(f"takes/*/{LOG_FILENAME}")
        )
        if entry.purpose in purposes and not selection.find_exclusion_reason(entry.name)
    )
    return sorted(entries, key=lambda entry: entry.interval.start_ns)
