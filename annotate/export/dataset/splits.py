"""Assign subjects, never individual frames, to the training, validation and test splits."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pydantic import TypeAdapter

from annotate.export.state import STATE_DIRECTORY, read_state_file
from annotate.export.study_index import StudyIndex
from polarrig.phspd import published
from polarrig.phspd.manifest import Manifest
from polarrig.settings import Split
from polarrig.utils.files import write_text

_SPLITS_ADAPTER = TypeAdapter(dict[str, Split])
_TARGET_FRACTIONS: dict[Split, float] = {"train": 8 / 12, "test": 3 / 12, "validation": 1 / 12}
"""PHSPD's proportions. Ties are broken in this order."""


def assign_splits(subjects: Sequence[str], fixed_splits: Mapping[str, Split]) -> dict[str, Split]:
    """Assign each subject in turn to the split that is furthest below its target fraction.

    Empty splits are filled first, and appending a subject changes no earlier assignment. If
    `subjects` are exactly PHSPD's twelve, they get the splits of its paper.

    Args:
        subjects: The subjects' names, in order of assignment.
        fixed_splits: Assignments that must be kept.
    """
    if set(subjects) == published.SUBJECT_NAMES:
        return {name: published.get_split(name) for name in subjects} | dict(fixed_splits)
    splits = dict(fixed_splits)
    for name in subjects:
        counts = Counter(splits.values())
        splits.setdefault(
            name, min(_TARGET_FRACTIONS, key=lambda split: counts[split] / _TARGET_FRACTIONS[split])
        )
    return splits


class ReleasedSplits:
    """The split in which each subject has been released from one output directory.

    A subject who changed splits could be tested on after being trained on. So a split is kept
    while the subject's takes are rewritten or excluded, and is forgotten only on withdrawal.
    """

    def __init__(self, index: StudyIndex, output_directory: Path, manifest: Manifest) -> None:
        self._index = index
        self._path = output_directory / STATE_DIRECTORY / "splits.json"
        stored_splits = read_state_file(self._path, _SPLITS_ADAPTER) or {}
        splits = stored_splits | {name: entry.split for name, entry in manifest.subjects.items()}
        withdrawn = index.withdrawn_subjects
        self._splits = {name: split for name, split in splits.items() if name not in withdrawn}
        if self._splits != stored_splits:
            self._save_splits()

    def describe_conflict(self, subject: str) -> str | None:
        """Return an error message if `study.toml` changes the split of a released subject."""
        configured, released = (
            self._index.study.get_subject(subject).split,
            self._splits.get(subject),
        )
        if not (configured and released) or configured == released:
            return None
        return (
            f"Subject {subject!r} is released in the {released} split, and study.toml has split = "
            f'"{configured}". A model could then be tested on a subject that it was trained on. '
            f'Set split = "{released}", or export to a new directory.'
        )

    def release_subject(self, subject: str, exported_subjects: Iterable[str]) -> Split:
        """Return the split of `subject`, assigning and storing it if they are not yet released.

        Only subjects who have a take that counts, or are in `exported_subjects`, fill a split.
        """
        if subject not in self._splits:
            settings = self._index.study.settings.subjects
            subjects = [*self._index.subjects, *exported_subjects]
            if settings.keys() == published.SUBJECT_NAMES:
                subjects += settings
            configured = {name: entry.split for name, entry in settings.items() if entry.split}
            splits = (configured | self._splits).items()
            fixed_splits = {name: split for name, split in splits if name in subjects}
            # People who share a take appear in each other's images, so they share a split.
            group = [subject, *self._index.find_co_occurring_subjects(subject)]
            representative = next((name for name in group if name in fixed_splits), subject)
            self._splits[subject] = assign_splits(subjects, fixed_splits)[representative]
            self._save_splits()
        return self._splits[subject]

    def _save_splits(self) -> None:
        write_text(self._path, json.dumps(self._splits))
