"""The report's page for one take."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self
from urllib.parse import quote

import numpy as np

from annotate.acceptance import find_accepted_frames
from annotate.labels import Labels, get_labels_path, load_labels
from annotate.pipeline.finished_takes import load_people_labels
from annotate.pipeline.stages.body_shape import load_subject_model
from annotate.pipeline.stages.camera_check import load_camera_warnings
from annotate.pipeline.stages.frame_fit import TakeAnnotator
from annotate.quality.scoring import findings
from annotate.report.advice import get_advice
from annotate.report.statistics import QualityStatistics
from annotate.report.templates import format_digest_comment, render_template
from annotate.storage.decisions import ReviewDecisions
from annotate.storage.takes import TakeHandle
from annotate.visualization.closeups import render_closeups
from annotate.visualization.label_panels import build_take_panels
from fitting.model.body import ShapedBody
from fitting.model.motion import Motion
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import compute_checksum, escape_path_component, write_text
from polarrig.visualization.panels import compose_figure

WORST_FRAME_COUNT = 4

_CLOSEUP_HEIGHT_PX = 360
_PANEL_WIDTH_PX = 280


class TakeSyncStatistics(Protocol):
    """The dropped frames and exposure skew of a take, as the `capture` package reports them."""

    @property
    def dropped(self) -> int: ...
    @property
    def skew_ms(self) -> float | None: ...
    @property
    def cameras(self) -> Mapping[str, Any]:
        """By camera name, an object with `frames`, `dropped` and `skew_ms`."""


type SyncStatisticsLoader = Callable[[Study, str], TakeSyncStatistics]


def get_report_directory(study: Study) -> Path:
    """Return the directory that holds the study's report."""
    return study.root / "report"


@dataclass(frozen=True, eq=False)
class TakePage:
    """The inputs of one take's page, which the study's page also summarizes."""

    annotator: TakeAnnotator
    decisions: ReviewDecisions
    warnings: list[str]
    """Without the take's name, which the pages show beside them."""
    load_sync_statistics: SyncStatisticsLoader

    @classmethod
    def from_annotator(
        cls, annotator: TakeAnnotator, load_sync_statistics: SyncStatisticsLoader
    ) -> Self:
        """Load the review decisions and camera warnings of the annotator's take."""
        handle = annotator.handle
        decisions = ReviewDecisions.load(handle.study, handle.name)
        prefix = f"{handle.info.name}: "
        warnings = [text.removeprefix(prefix) for text in load_camera_warnings(handle)]
        return cls(annotator, decisions, warnings, load_sync_statistics)

    @property
    def handle(self) -> TakeHandle:
        return self.annotator.handle

    @property
    def name(self) -> str:
        return self.handle.name

    @property
    def subject(self) -> str:
        return self.handle.subject

    @property
    def calibration(self) -> str:
        return self.handle.study.get_calibration_name(self.handle.info)

    @property
    def path(self) -> Path:
        filename = f"{escape_path_component(self.name)}.html"
        return get_report_directory(self.handle.study) / "takes" / filename

    @property
    def relative_url(self) -> str:
        """The link to this page from the study's page."""
        return f"takes/{quote(self.path.name)}"

    @cached_property
    def statistics(self) -> QualityStatistics:
        labels = self.read_labels()
        accepted = find_accepted_frames(self.handle.study, self.name, labels)
        return QualityStatistics.from_labels(labels, self.decisions, accepted)

    @cached_property
    def sync_statistics(self) -> TakeSyncStatistics:
        return self.load_sync_statistics(self.handle.study, self.handle.info.name)

    @cached_property
    def digest_comment(self) -> str:
        # The labels' own fingerprint does not change if they are recomputed from input files that
        # were edited in place, so the file's checksum is used.
        checksum = compute_checksum(get_labels_path(self.handle.study, self.name))
        return format_digest_comment(checksum, self.subject, self.decisions, self.warnings)

    def read_labels(self) -> Labels:
        """Read the labels. They are not cached, because a study's labels can exceed the memory."""
        return load_labels(self.handle.study, self.name)

    def render_worst_frames(self, labels: Labels, count: int) -> list[dict[str, Any]]:
        """Return the template variables of up to `count` frames, at least half a second apart."""
        times_s = self._get_frame_times_s()
        body, motion = self._load_body_and_motion(self.handle, labels)
        return [
            {
                "take": self,
                "frame": frame,
                "time_s": times_s[frame],
                "findings": findings(labels.evidence[frame]),
                "advice": get_advice(labels.evidence[frame]),
                "closeups": render_closeups(self.handle, body, motion, frame, _CLOSEUP_HEIGHT_PX),
            }
            for frame in self.statistics.find_worst_frames(count, round(self.handle.loaded.fps / 2))
        ]

    def write_html(self) -> None:
        """Render the page and write it to `path`."""
        take, labels, times_s = self.handle.loaded, self.read_labels(), self._get_frame_times_s()
        fitted_cameras = [c.name for kind in ("color", "depth") for c in take.get_cameras(kind)]
        view_errors_m = labels.view_misses_m[labels.labelled].T
        html = render_template(
            "take.html",
            take=self,
            statistics=self.statistics,
            labels=labels,
            info=self.handle.info,
            duration_s=times_s[-1] + 1 / take.fps,
            times_s=times_s,
            camera_kinds={name: view.kind for name, view in take.views.items()},
            view_errors_m=dict(zip(fitted_cameras, view_errors_m, strict=True)),
            polarization_panels=self._render_polarization_panels(labels),
            worst_frames=self.render_worst_frames(labels, WORST_FRAME_COUNT),
        )
        write_text(self.path, html + self.digest_comment)

    def _render_polarization_panels(self, labels: Labels) -> list[dict[str, Any]]:
        """Return the template variables of each polarization camera's figure."""
        labels_by_person = {self.handle: labels} | load_people_labels(self.handle)
        people = [self._load_body_and_motion(*item) for item in labels_by_person.items()]
        take, figures = self.handle.loaded, []
        for camera in take.get_cameras("polarization"):
            frames = np.flatnonzero(take.image_indices[camera.name] >= 0)
            frames = frames[labels.labelled[frames]] if labels.labelled[frames].any() else frames
            frame = int(frames[len(frames) // 2]) if len(frames) else 0
            if panels := build_take_panels(take, camera, people, frame):
                image = compose_figure(panels, len(panels), _PANEL_WIDTH_PX)
                figures.append({"camera": camera.name, "frame": frame, "image": image})
        return figures

    def _load_body_and_motion(
        self, person: TakeHandle, labels: Labels
    ) -> tuple[ShapedBody, Motion]:
        body = load_subject_model(person.study, person.subject).with_shape(labels.betas)
        return body, Motion(self._get_frame_times_s(), labels.poses, labels.translations)

    def _get_frame_times_s(self) -> FloatArray:
        return self.handle.loaded.get_times_s(np.arange(len(self.statistics)))
