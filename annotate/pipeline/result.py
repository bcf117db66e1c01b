"""What `annotate` returns."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Self

from annotate.labels import Labels
from polarrig.utils.arrays import BoolArray


@dataclass(frozen=True)
class LabelCounts:
    """Frame and image counts for one labelled take."""

    frame_count: int
    labelled_count: int
    discard_counts: dict[str, int]
    """The number of frames for each `DiscardReason` that occurs, most frequent first."""
    missing_image_count: int
    """The number of images that were missing or corrupt."""
    flagged_count: int = 0
    """The number of labelled frames that are flagged, and not accepted in review."""

    @classmethod
    def from_labels(cls, labels: Labels, is_flagged: BoolArray) -> Self:
        """Count the frames and missing images of a take's labels, given its flagged frames."""
        return cls(
            frame_count=len(labels.labelled),
            labelled_count=int(labels.labelled.sum()),
            discard_counts=dict(Counter(labels.discards[~labels.labelled].tolist()).most_common()),
            missing_image_count=int(labels.evidence["missing_images"].sum()),
            flagged_count=int(is_flagged.sum()),
        )


@dataclass(frozen=True)
class AnnotationResult:
    """The outcome of `annotate` for each requested take."""

    labelled: list[str] = field(default_factory=list)
    """The names of the takes whose labels this run wrote."""
    unchanged: list[str] = field(default_factory=list)
    """The names of the takes whose labels were already up to date."""
    failed: dict[str, str] = field(default_factory=dict)
    """By take name, the cause of the failure and its remedy."""
    excluded: dict[str, str] = field(default_factory=dict)
    """By name, why each take of a subject does not count. It is empty if takes were named."""
    notes: list[str] = field(default_factory=list)
    """Messages about cameras that have moved, and about other takes that are now out of date."""
    counts: dict[str, LabelCounts] = field(default_factory=dict)
    """By take name, the counts for each take in `labelled`."""
