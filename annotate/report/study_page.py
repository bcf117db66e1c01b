"""The report's index page, which summarizes all takes, subjects and calibrations."""

import logging
from base64 import b64encode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from annotate.report.statistics import QualityStatistics
from annotate.report.take_page import WORST_FRAME_COUNT, TakePage
from annotate.report.templates import format_digest_comment, render_template
from annotate.review.sampling import estimate_error_rate
from polarrig.errors import PolarrigError
from polarrig.io.calibration_files import read_calibration
from polarrig.study import Study
from polarrig.utils.files import read_text

logger = logging.getLogger(__name__)


def render_study_page(
    study: Study, takes: Sequence[TakePage], skipped_takes: Mapping[str, str]
) -> str:
    """Render the page, ending in its digest comment.

    Args:
        study: The study.
        takes: The takes in the report.
        skipped_takes: For each other take, the cause and the remedy.
    """
    takes_by_subject: dict[str, list[TakePage]] = {}
    for take in takes:
        takes_by_subject.setdefault(take.subject, []).append(take)
    html = render_template(
        "study.html",
        study=study,
        takes=takes,
        statistics=_concatenate_statistics(takes) if takes else None,
        worst_frames=_render_worst_frames(takes),
        subjects={name: _summarize_subject(pages) for name, pages in takes_by_subject.items()},
        error_rate=estimate_error_rate(
            [take.decisions for take in takes], [take.statistics.accepted for take in takes]
        ),
        skipped_takes=skipped_takes,
        calibration_reports=_read_calibration_reports(study, takes),
        read_rig=lambda name: read_calibration(study.get_calibration_path(name)),
    )
    return html + format_study_digest_comment(study, takes, skipped_takes)


def format_study_digest_comment(
    study: Study, takes: Sequence[TakePage], skipped_takes: Mapping[str, str]
) -> str:
    """Return the last line of the page that `render_study_page` gives for these arguments."""
    take_digests = [take.digest_comment for take in takes]
    reports = _read_calibration_reports(study, takes)
    return format_digest_comment(study.root.name, take_digests, skipped_takes, reports)


def _concatenate_statistics(takes: Sequence[TakePage]) -> QualityStatistics:
    return QualityStatistics.concatenate([take.statistics for take in takes])


def _summarize_subject(takes: Sequence[TakePage]) -> dict[str, Any]:
    return {
        "take_count": len(takes),
        "statistics": _concatenate_statistics(takes),
        "stature_m": takes[0].annotator.create_fitter().clothed_body.stature_m,
    }


def _render_worst_frames(takes: Sequence[TakePage]) -> list[dict[str, Any]]:
    """Render the worst frame of each of the worst takes."""
    max_scores = {
        take: take.statistics.scores[frame]
        for take in takes
        for frame in take.statistics.find_worst_frames(1)
    }
    frames = []
    for take in sorted(max_scores, key=max_scores.__getitem__, reverse=True)[:WORST_FRAME_COUNT]:
        try:
            frames += take.render_worst_frames(take.read_labels(), 1)
        except PolarrigError:  # The footage may have been removed since its page was written.
            logger.debug("Cannot render the worst frame of %s", take.name, exc_info=True)
    return frames


def _read_calibration_reports(
    study: Study, takes: Sequence[TakePage]
) -> dict[str, dict[str, str | None]]:
    names = dict.fromkeys(take.calibration for take in takes)
    return {name: _read_calibration_report(study.get_calibration_path(name)) for name in names}


def _read_calibration_report(calibration_path: Path) -> dict[str, str | None]:
    """Read the text and the plot that `polarrig calibrate` stores beside its calibrations."""
    text_path, plot_path = (calibration_path.with_suffix(suffix) for suffix in (".txt", ".png"))
    return {
        "text": read_text(text_path) if text_path.exists() else None,
        "plot_base64": b64encode(plot_path.read_bytes()).decode() if plot_path.exists() else None,
    }
