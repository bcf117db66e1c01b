"""Changing a take's verdict or people, or excluding it. `study.toml` holds these marks."""

from collections.abc import Sequence
from pathlib import Path

import tomlkit

from polarrig.errors import PolarrigError
from polarrig.selection import ExclusionReason, TakeSelection
from polarrig.settings import TakeSettings
from polarrig.study import Study
from polarrig.verdict import Verdict


def mark_takes(
    study: Study | Path | str,
    takes: Sequence[str],
    *,
    verdict: Verdict | None = None,
    excluded: bool | None = None,
    people: Sequence[str] | None = None,
    reset: bool = False,
) -> dict[str, ExclusionReason | None]:
    """Override the verdict of some takes, exclude or include them, or name their people.

    Args:
        study: The study, or its directory.
        takes: The names of the takes. They need not have been collected yet.
        verdict: "keep" or "redo". A new verdict cancels an earlier `excluded=False`.
        excluded: True leaves the takes out. False counts them even if they are rehearsals or have
            the verdict redo, but not if their subject has withdrawn.
        people: The subjects who are person 1, 2 and so on. An empty name skips a person.
        reset: Remove the takes' earlier verdicts and exclusions first.

    Returns:
        By name, why each take is now left out, or None if it counts.

    Raises:
        PolarrigError: A name is unknown, a value is invalid, or no change was requested.
    """
    study = Study.open(study)
    marks = TakeSettings.from_dict(
        {"verdict": verdict, "excluded": excluded, "people": people}, "mark_takes"
    )
    if marks == TakeSettings() and not reset:
        raise PolarrigError(
            "No change was given. Pass keep, redo, exclude, include, people or reset."
        )
    # A misspelled name would become a new subject, whom the real one's withdrawal would miss.
    for subject in filter(None, marks.people or ()):
        if subject not in study.settings.subjects:
            raise PolarrigError(
                f"There is no subject {subject!r}; the study has "
                f"{', '.join(study.settings.subjects) or 'none'}. Correct the name, or add the "
                "subject under [subjects] in study.toml."
            )
    for name in takes:
        if (take_name := study.resolve_take_name(name)) != name:
            raise PolarrigError(f"{name!r} is one person of a take. Mark {take_name!r} instead.")
        if not study.is_take_name_used(name) and not (reset and name in study.settings.takes):
            study.read_take_info(name)  # Raises, because the name is unknown.
    with study.editing() as settings:
        tables = settings.setdefault("takes", tomlkit.table(is_super_table=True))
        for name in takes:
            values = dict(tables.get(name, {}))
            if reset:  # An existing take keeps its clock corrections and its people.
                kept_keys = values.keys() - {"verdict", "excluded"}
                is_used = study.is_take_name_used(name)
                values = {key: values[key] for key in values if is_used and key in kept_keys}
            if verdict and not values.get("excluded", True):
                del values["excluded"]
            if values := values | marks.model_dump(exclude_none=True):
                tables[name] = values
            else:
                tables.pop(name, None)
    selection = TakeSelection(study)
    return {
        name: selection.find_exclusion_reason(name)
        for name in filter(study.is_take_name_used, takes)
    }
