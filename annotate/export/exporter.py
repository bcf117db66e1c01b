"""The interface that each export format implements."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from annotate.export.dataset.release import DatasetRelease
from annotate.export.inventory import are_files_intact, record_files
from annotate.export.state import ExportState
from annotate.export.study_index import StudyIndex
from annotate.export.take import ExportTake
from annotate.parallel.workers import WorkerPool
from polarrig.errors import PolarrigError, format_os_error
from polarrig.take import TakeInfo
from polarrig.utils.files import escape_path_component

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportCounts:
    """What the output directory holds of one take."""

    frame_count: int
    labelled_count: int
    flagged_count: int
    """The flagged frames that are not accepted in review, whether or not they are included."""
    missing_polarization_count: int = 0
    """The frames whose label is left out because they have no polarization image."""
    blank_image_counts: dict[str, int] = field(default_factory=dict)
    """By camera, the missing images that are written blank."""


@dataclass
class ExportResult:
    """The outcome of `export`, as take names."""

    written: list[str] = field(default_factory=list)
    """The takes that this run wrote."""
    unchanged: list[str] = field(default_factory=list)
    """The takes that were already up to date."""
    failed: dict[str, str] = field(default_factory=dict)
    """The error message of each failed take, with the cause and the remedy. An error in the
    dataset's splits has the key `manifest.json`."""
    counts: dict[str, ExportCounts] = field(default_factory=dict)
    """The counts of each written or unchanged take."""
    includes_flagged: bool = False
    """Whether the flagged frames have labels in the export."""
    excluded: dict[str, str] = field(default_factory=dict)
    """Why each take that does not count is left out, as a clause."""
    removed: list[str] = field(default_factory=list)
    """The excluded takes that were deleted from the output directory."""
    unknown_takes: list[str] = field(default_factory=list)
    """The takes in the output directory that the study does not have. They are not modified."""
    empty_splits: list[str] = field(default_factory=list)
    """The dataset's splits that have no labelled frame."""
    incompatibilities: list[str] = field(default_factory=list)
    """The reasons why the PHSPD authors' readers cannot open the dataset unmodified."""


@dataclass(frozen=True)
class ExportContext:
    """The shared objects of one run, which holds the output directory's lock."""

    release: DatasetRelease
    """The manifest's contents. It is empty if the output directory has no dataset."""
    pool: WorkerPool
    allow_loss: bool
    """Whether a take may be replaced by one that lacks some of its exported frames or images."""
    result: ExportResult
    """The exporter adds each take's outcome to this."""


class Exporter(ABC):
    """Writes takes in one format. `export` handles selection, locking and removals."""

    uses_local_workers: ClassVar[bool] = True
    """False if starting worker processes takes longer than exporting a whole study."""

    def check_output_directory(self, index: StudyIndex, output_directory: Path) -> None:  # noqa: B027
        """Raise `PolarrigError` to reject the whole run, before anything is written."""

    def check_take(self, index: StudyIndex, info: TakeInfo, state: ExportState) -> None:  # noqa: B027
        """Raise `PolarrigError` to reject one take, before its labels are checked."""

    def is_blurred(self, state: ExportState, release: DatasetRelease) -> bool:
        """Return whether faces are blurred in a take's files. Formats with images override this."""
        return False

    @abstractmethod
    def find_output_paths(self, state: ExportState) -> list[Path]:
        """Return all existing files and directories of a take. A removal deletes them."""

    @abstractmethod
    def export_takes(self, takes: Sequence[ExportTake], context: ExportContext) -> None:
        """Write the outdated `takes`, and add every take's outcome to `context.result`."""


class PerTakeExporter(Exporter):
    """An exporter whose takes are independent: each is rewritten whole.

    A subclass sets `suffix` and implements `write_take`. If it writes several paths per take, it
    also overrides `find_output_paths`. To write frames in parallel, it overrides `list_chunks` and
    `write_chunk`, and perhaps `finish_take`. Each of several people arrives as a take of their own.
    """

    suffix: ClassVar[str]
    """Appended to the take's name to form the name of its file or directory."""

    @abstractmethod
    def write_take(self, take: ExportTake) -> None:
        """Write one take atomically, except for its chunks. This may run in a worker process."""

    def list_chunks(self, take: ExportTake) -> list[range]:
        """Return ranges of frames that `write_chunk` writes in parallel, after `write_take`."""
        return []

    def write_chunk(self, take: ExportTake, frames: range) -> None:
        """Write one range of `list_chunks`. This may run in a worker process."""
        raise NotImplementedError

    def finish_take(self, take: ExportTake) -> None:
        """Complete a take's files after all of its chunks are written."""

    def get_record_inputs(self, take: ExportTake) -> tuple[object, ...]:
        """Return everything that a take's files depend on. A change rewrites them."""
        return take.handle.digest, take.labels_digest

    def get_output_path(self, state: ExportState) -> Path:
        """Return the path `<output directory>/<take><suffix>`."""
        return state.output_directory / (escape_path_component(state.take_name) + self.suffix)

    def find_output_paths(self, state: ExportState) -> list[Path]:
        path = self.get_output_path(state)
        return [path] if path.exists() else []

    def check_take(self, index: StudyIndex, info: TakeInfo, state: ExportState) -> None:
        """Reject a take whose output would replace imported footage or keypoints."""
        for path in self.find_output_paths(state):
            if name := index.find_reading_take(path):
                raise PolarrigError(
                    f"Take {name!r} reads its keypoints from {path}, or its footage, which the "
                    "export would replace. Export to another directory."
                )

    def export_takes(self, takes: Sequence[ExportTake], context: ExportContext) -> None:
        result, outdated_takes = context.result, []
        for take in takes:
            state = take.state
            is_current = state.read_record("take", self.get_record_inputs(take)) is not None
            if is_current and are_files_intact(state, self.find_output_paths(state)):
                result.unchanged.append(take.name)
            else:
                outdated_takes.append(take)
        for take, error in self._write_takes(outdated_takes, context.pool):
            if error:
                result.failed[take.name] = error
            else:
                logger.info("Exported %s", take.name)
                result.written.append(take.name)
        for take in takes:
            if take.name not in result.failed:
                result.counts[take.name] = self.count_frames(take)

    def count_frames(self, take: ExportTake) -> ExportCounts:
        """Return what the written files hold of `take`."""
        labelled_count = take.labelled_count - len(take.omitted_frames)
        return ExportCounts(take.frame_count, labelled_count, len(take.flagged_frames))

    def _write_takes(
        self, takes: Sequence[ExportTake], pool: WorkerPool
    ) -> Iterator[tuple[ExportTake, str | None]]:
        """Yield each take as it finishes, with its error message if it has failed."""
        jobs: list[tuple[ExportTake, range]] = []
        for outcome in pool.run_jobs("Exporting takes", self._start_take, takes):
            if outcome.result:
                jobs += [(outcome.job, frames) for frames in outcome.result]
            else:
                yield outcome.job, outcome.error
        remaining_counts = Counter(take.name for take, _ in jobs)
        for chunk_outcome in pool.run_jobs("Exporting frames", self._run_chunk_job, jobs):
            (take, _), error = chunk_outcome.job, chunk_outcome.error
            remaining_counts[take.name] -= 1
            if error and remaining_counts[take.name] >= 0:
                remaining_counts[take.name] = -1  # Its other chunks' outcomes no longer matter.
                yield take, error
            elif remaining_counts[take.name] == 0:
                try:
                    self.finish_take(take)
                    self._record_take(take)
                except OSError as os_error:
                    error = format_os_error(os_error)
                yield take, error

    def _start_take(self, take: ExportTake) -> list[range]:
        """Call `write_take`, and return the chunks that remain to be written."""
        self.write_take(take)
        if not (chunks := self.list_chunks(take)):
            self._record_take(take)
        return chunks

    def _run_chunk_job(self, job: tuple[ExportTake, range]) -> None:
        self.write_chunk(*job)

    def _record_take(self, take: ExportTake) -> None:
        take.record_source()
        take.state.write_record("take", self.get_record_inputs(take))
        record_files(take.state, self.find_output_paths(take.state))
