"""Incremental writing of the report: only the pages whose inputs have changed are rendered."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from annotate.parallel.workers import WorkerPool
from annotate.pipeline.finished_takes import find_finished_takes
from annotate.report.study_page import format_study_digest_comment, render_study_page
from annotate.report.take_page import SyncStatisticsLoader, TakePage, get_report_directory
from annotate.report.templates import is_page_current
from polarrig.errors import PolarrigError
from polarrig.study import Study
from polarrig.utils.files import write_text

logger = logging.getLogger(__name__)

_MAX_SERIAL_PAGE_COUNT = 20
"""One process writes this many pages in less time than a worker pool takes to start."""


@dataclass(frozen=True)
class ReportResult:
    """The outcome of `write_report`."""

    path: Path
    """The study's page, which links to the pages of its takes."""
    skipped_takes: dict[str, str]
    """For each take that is not in the report, the cause and the remedy."""


def write_report(
    study: Study, load_sync_statistics: SyncStatisticsLoader, workers: int | None
) -> ReportResult:
    """Write or update the study's `report` directory.

    Args:
        study: The study.
        load_sync_statistics: Returns the capture statistics of a take, given the study and the
            take's name. It is a parameter because `annotate` must not import `capture`.
        workers: The number of processes, or None to choose it automatically.
    """
    annotators, skipped_takes = find_finished_takes(study)
    takes = []
    for name, annotator in annotators.items():
        with _skip_take_on_error(name, skipped_takes):
            takes.append(TakePage.from_annotator(annotator, load_sync_statistics))
    directory = get_report_directory(study)
    index_path = directory / "index.html"
    outdated = [take for take in takes if not is_page_current(take.path, take.digest_comment)]
    logger.info("%d of %d take pages are outdated", len(outdated), len(takes))
    if not outdated and is_page_current(
        index_path, format_study_digest_comment(study, takes, skipped_takes)
    ):
        return ReportResult(index_path, skipped_takes)

    for take in takes:
        with _skip_take_on_error(take.name, skipped_takes):
            _ = take.statistics, take.sync_statistics  # Cached for the take and study pages.
    with WorkerPool(workers or (1 if len(outdated) <= _MAX_SERIAL_PAGE_COUNT else None)) as pool:
        for outcome in pool.run_jobs("Writing pages", TakePage.write_html, outdated):
            if outcome.error:
                skipped_takes[outcome.job.name] = outcome.error
    takes = [take for take in takes if take.name not in skipped_takes]
    # Other pages are deleted, so that no image of a withdrawn subject remains.
    for path in set(directory.glob("takes/*.html")) - {take.path for take in takes}:
        path.unlink()
    write_text(index_path, render_study_page(study, takes, skipped_takes))
    return ReportResult(index_path, skipped_takes)


@contextmanager
def _skip_take_on_error(name: str, skipped_takes: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except PolarrigError as error:
        logger.debug("Skipping take %s", name, exc_info=True)
        skipped_takes[name] = str(error)
