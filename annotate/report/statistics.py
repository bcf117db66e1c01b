"""Quality statistics over the frames of one take or of several."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np

from annotate.labels import DiscardReason, Labels
from annotate.quality.scoring import CHECKS, FLAG_THRESHOLD, find_dominant_checks, scores
from annotate.storage.decisions import ReviewDecisions
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_DISCARD_REASONS = list(DiscardReason)


@dataclass(frozen=True, eq=False)
class QualityStatistics:
    """Per-frame quality data. Every array has the shape (frames,)."""

    quality_metrics: FloatArray
    """Records with the dtype `MEASURES`."""
    discard_codes: IntArray
    """The index of the frame's `DiscardReason`, or -1 for a labelled frame."""
    accepted: BoolArray
    edited: BoolArray

    @classmethod
    def from_labels(cls, labels: Labels, decisions: ReviewDecisions, accepted: BoolArray) -> Self:
        """Collect the statistics of one take. `accepted` marks the acceptances that hold."""
        reason_masks = [labels.discards == reason.value for reason in _DISCARD_REASONS]
        return cls(
            quality_metrics=labels.evidence,
            discard_codes=np.select(reason_masks, list(range(len(reason_masks))), -1),
            accepted=accepted,
            edited=decisions.find_edited_frames(len(accepted)),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the frames of one or more takes."""
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    def __len__(self) -> int:
        return len(self.discard_codes)

    @cached_property
    def labelled(self) -> BoolArray:
        return self.discard_codes < 0

    @cached_property
    def scores(self) -> FloatArray:
        """The quality scores, with NaN for unlabelled frames."""
        return np.where(self.labelled, scores(self.quality_metrics), np.nan)

    @property
    def flagged(self) -> BoolArray:
        """The labelled frames that fail a check and were not accepted in review."""
        return (self.scores >= FLAG_THRESHOLD) & ~self.accepted

    def get_measure(self, measure: str) -> FloatArray:
        """Return one field of `quality_metrics`, with NaN for unlabelled frames."""
        return np.where(self.labelled, self.quality_metrics[measure], np.nan)

    def compute_quantile(self, measure: str, level: float = 0.5) -> float:
        """Return a quantile of a measure over the labelled frames, or NaN if it has no value."""
        return compute_finite_quantile(self.get_measure(measure), level)

    def count_discards(self) -> list[tuple[str, int]]:
        """Return each discard reason with its frame count, most frequent first."""
        counts = Counter(self.discard_codes[~self.labelled].tolist())
        return [(_DISCARD_REASONS[code].value, count) for code, count in counts.most_common()]

    def count_flags(self) -> IntArray:
        """Return, for each of `CHECKS`, the number of flagged frames whose score it determines."""
        checks = find_dominant_checks(self.quality_metrics[self.flagged])
        return np.bincount(checks, minlength=len(CHECKS))

    def find_worst_frames(self, count: int, suppression_radius: int = 0) -> list[int]:
        """Return the highest-scoring labelled frames that were not accepted, worst first.

        Args:
            count: The maximum number of frames.
            suppression_radius: The frames to exclude on each side of a returned frame, so that
                the results show different faults.
        """
        candidates = np.where(self.labelled & ~self.accepted, self.scores, -1)
        frames: list[int] = []
        while len(frames) < count and candidates.max() >= 0:
            frames.append(frame := int(candidates.argmax()))
            candidates[max(frame - suppression_radius, 0) : frame + suppression_radius + 1] = -1
        return frames


def compute_finite_quantile(values: FloatArray, level: float = 0.5) -> float:
    """Return the quantile at `level` (0 to 1) of the finite values, or NaN if there are none."""
    finite = values[np.isfinite(values)]
    return float(np.quantile(finite, level)) if len(finite) else np.nan
