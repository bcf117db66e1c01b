"""The quality report, which combines results of the `annotate` and `capture` packages."""

from pathlib import Path

from annotate.report.pages import ReportResult, write_report
from capture.storage.take_log import load_take_statistics
from polarrig.study import Study


def report(study: Study | Path | str, workers: int | None = None) -> ReportResult:
    """Write the study's `report/` directory, with each take's synchronization statistics.

    Args:
        study: The study, or its directory.
        workers: The number of local worker processes. The default is one for each core.

    Returns:
        The `path` of the index page, and the takes that were skipped.
    """
    return write_report(Study.open(study), load_take_statistics, workers)
