"""Maintain the files that describe a whole dataset: the manifest, data card and sample."""

import logging
from collections.abc import Sequence, Set
from pathlib import Path

from annotate.acceptance import find_accepted_frames
from annotate.export.dataset.splits import ReleasedSplits
from annotate.export.file_operations import remove_path
from annotate.export.state import ExportState
from annotate.export.study_index import StudyIndex
from annotate.export.take import ExportTake
from annotate.labels import load_labels
from annotate.review.sampling import estimate_error_rate
from annotate.storage.decisions import ReviewDecisions
from polarrig.errors import PolarrigError
from polarrig.phspd.dataset import Dataset
from polarrig.phspd.layout import SAMPLE_FILE_NAME, TakeFiles
from polarrig.phspd.manifest import MANIFEST_FILE_NAME, Manifest, SubjectEntry, TakeEntry
from polarrig.phspd.sample import write_sample
from polarrig.phspd.writer import write_manifest
from polarrig.settings import Split
from polarrig.utils.files import compute_checksum

logger = logging.getLogger(__name__)

DATASET_FORMAT = "phspd"
"""The name of the format whose takes the manifest lists."""


class DatasetRelease:
    """The editable contents of an output directory's manifest.

    The manifest is read once, on construction, so the caller must hold the directory's lock.

    Attributes:
        output_directory: The dataset's root.
        takes: The entries of the complete takes, by name.
        exported_subjects: The subject of each take that an earlier run exported, in every format.
            It is None if the take's state is corrupt.
    """

    def __init__(self, index: StudyIndex, output_directory: Path) -> None:
        self.output_directory = output_directory
        self._index, self._study = index, index.study
        self._saved_manifest = Manifest.load(output_directory) or Manifest()
        self.takes = dict(self._saved_manifest.takes)
        self._subjects = dict(self._saved_manifest.subjects)
        self._splits = ReleasedSplits(index, output_directory, self._saved_manifest)
        states = ExportState.find_all(output_directory)
        self.exported_subjects: dict[ExportState, str | None] = {
            state: state.read_attribute("subject") for state in states
        } | {
            ExportState(output_directory, DATASET_FORMAT, name): entry.subject
            for name, entry in self.takes.items()
        }

    def find_conflicts(self, takes: Sequence[ExportTake]) -> dict[str, str]:
        """Return an error message for each take that contradicts the release, by name.

        A subject has one split and one body model. A changed split is reported for all their takes.
        """
        subjects = {name: entry.subject for name, entry in self.takes.items()}
        subjects |= {take.name: take.handle.subject for take in takes}
        skipped_names = self.takes.keys() - {take.name for take in takes}
        skipped_by_subject = {subjects[name]: name for name in sorted(skipped_names, reverse=True)}
        errors = {}
        for take in takes:
            subject = subjects[take.name]
            other_name = skipped_by_subject.get(subject)
            if other_name and self._subjects[subject].body_model_digest != take.body_model_digest:
                errors[take.name] = (
                    f"The take's labels use the body model {take.body_model}, and the exported "
                    f"take {other_name!r} of the same subject uses another. Annotate and export "
                    "all the subject's takes together, or export to a new directory."
                )
        for name, subject in subjects.items():
            if message := self._splits.describe_conflict(subject):
                errors[name] = message
        return errors

    def describe_missing_test_split(self) -> str | None:
        """Return an error message if the complete dataset should have test frames, and has none.

        It need not if all its subjects must share a split, as a single one does, or if
        `study.toml` puts each in another split.
        """
        manifest = self._saved_manifest
        is_complete = manifest.subjects.keys() >= set(self._index.subjects)
        configured_splits = {self._study.get_subject(name).split for name in manifest.subjects}
        first, *others = [*manifest.subjects] or [""]
        is_divisible = set(others) - set(self._index.find_co_occurring_subjects(first))
        is_expected = is_divisible and configured_splits & {None, "test"}
        if not (is_complete and is_expected and "test" in manifest.empty_splits):
            return None
        return (
            f"The test split has no labelled frames, though the dataset has "
            f"{len(manifest.subjects)} subjects. Review the test subjects' flagged frames, add a "
            'subject, or set split = "test" for one in study.toml and export to a new directory. '
            "To release no test split, set every subject's split in study.toml."
        )

    def assign_split(self, subject: str) -> Split:
        """Return the split in which `subject` is released, assigning one on the first call."""
        exported_subjects = (entry.subject for entry in self.takes.values())
        return self._splits.release_subject(subject, exported_subjects)

    def update_take(self, take: ExportTake, entry: TakeEntry | None) -> None:
        """Set a take's entry. None removes the entry while the take's files are rewritten."""
        name = take.handle.subject
        subject = SubjectEntry(
            gender=self._study.get_subject(name).gender,
            split=self.assign_split(name),
            body_model=take.body_model,
            body_model_digest=take.body_model_digest,
        )
        if self._subjects.get(name, subject).body_model_digest != subject.body_model_digest:
            # The betas of the subject's other takes are not valid for the new body model.
            for take_name, other_entry in list(self.takes.items()):
                if other_entry.subject == name:
                    del self.takes[take_name]
                    remove_path(TakeFiles(self.output_directory, take_name).joints_path.parent)
        self._subjects[name] = subject
        self.takes.pop(take.name, None)
        if entry:
            self.takes[take.name] = entry

    def remove_takes(self, states: Set[ExportState]) -> None:
        """Forget the takes of `states`, and save the manifest if it listed any of them."""
        for state in states:
            del self.exported_subjects[state]
        names = {state.take_name for state in states if state.format_name == DATASET_FORMAT}
        if self.takes.keys() & names:
            self.takes = {name: entry for name, entry in self.takes.items() if name not in names}
            self.save_manifest()

    def save_manifest(self) -> None:
        """Write the manifest if it has changed, and delete the sample, which is then outdated."""
        subjects = {take.subject: self._subjects[take.subject] for take in self.takes.values()}
        saved = self._saved_manifest
        # Without a manifest, a partial export would be read as the original dataset.
        is_missing = not (self.output_directory / MANIFEST_FILE_NAME).exists()
        if is_missing or (subjects, self.takes) != (saved.subjects, saved.takes):
            remove_path(self.output_directory / SAMPLE_FILE_NAME)
            self._saved_manifest = write_manifest(self.output_directory, subjects, self.takes)

    def finalize_dataset(self) -> Manifest:
        """Update the sample, delete unused calibrations, and write and return the manifest."""
        self.save_manifest()
        sample_path = self.output_directory / SAMPLE_FILE_NAME
        expected_checksum = self._saved_manifest.checksums.get(SAMPLE_FILE_NAME)
        if not sample_path.exists() or compute_checksum(sample_path) != expected_checksum:
            remove_path(sample_path)
            if self.takes:
                logger.info("Writing %s", sample_path)
                write_sample(Dataset(self.output_directory, self._saved_manifest), sample_path)
        self._saved_manifest = write_manifest(
            self.output_directory, self._subjects, self.takes, self._describe_spot_check()
        )
        for path in self.output_directory.glob("CamParams*.pkl"):
            if path.name not in self._saved_manifest.checksums:
                remove_path(path)
        return self._saved_manifest

    def _describe_spot_check(self) -> str:
        reviews, accepted_masks = [], []
        for name in self.takes:
            try:
                if (decisions := ReviewDecisions.load(self._study, name)).sampled_frames:
                    labels = load_labels(self._study, name)
                    accepted_masks.append(find_accepted_frames(self._study, name, labels))
                    reviews.append(decisions)
            except PolarrigError:  # `export` reports this as the take's failure.
                logger.debug("Cannot read the review of %s", name, exc_info=True)
        return str(estimate_error_rate(reviews, accepted_masks))
