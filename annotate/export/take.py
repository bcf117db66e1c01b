"""A reference to an annotated take that is being exported."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

import numpy as np

from annotate.acceptance import find_flagged_frames
from annotate.export.formats import EXPORT_FORMATS
from annotate.export.options import ExportOptions
from annotate.export.state import ExportState
from annotate.labels import Labels, get_labels_path, load_labels
from annotate.pipeline.stages.subject_detection import list_people
from annotate.storage.takes import TakeHandle
from polarrig.errors import PolarrigError
from polarrig.utils.files import compute_checksum, compute_fingerprint

FLAGGED_REASON = "flagged, and not accepted in review"
"""The discard reason of a frame that `include_flagged` would export."""


@dataclass(frozen=True)
class ExportTake:
    """A take, or one of a take's several people, with its export state.

    The labels are loaded on demand, so that a large study's takes fit in memory and are cheap to
    send to workers.
    """

    handle: TakeHandle
    state: ExportState
    labels_checksum: str
    """The checksum of the labels file when the export began. The labels' own fingerprint covers
    only their inputs, from which another machine or release may compute different values."""
    frame_count: int
    labelled_count: int
    """The number of frames with a stored label, including the flagged ones."""
    flagged_frames: tuple[int, ...]
    """The labelled frames that fail a quality check and are not accepted in review."""
    body_model: str
    body_model_digest: str
    options: ExportOptions = field(default_factory=ExportOptions)
    other_people: tuple[ExportTake, ...] = ()
    """The take's other labelled people, in a format that has images. Their flagged labels count."""

    @classmethod
    def from_handle(cls, handle: TakeHandle, state: ExportState) -> Self:
        """Read the checksum and the metadata of a take's current labels.

        In a format that has images, a whole take with several people stands for the first of them.
        """
        if not EXPORT_FORMATS[state.format_name].has_images:
            return cls._from_person(handle, state)
        people = [
            person
            for person in list_people(handle.whole_take)
            if person == handle or get_labels_path(handle.study, person.name).exists()
        ]
        handle = handle if handle in people or not people else people[0]
        options = ExportOptions(include_flagged=True)
        others = (cls._from_person(person, state) for person in people if person != handle)
        other_people = tuple(replace(other, options=options) for other in others)
        return replace(cls._from_person(handle, state), other_people=other_people)

    @classmethod
    def _from_person(cls, handle: TakeHandle, state: ExportState) -> Self:
        checksum = compute_checksum(get_labels_path(handle.study, handle.name))
        labels = load_labels(handle.study, handle.name)
        is_flagged = find_flagged_frames(handle.study, handle.name, labels)
        return cls(
            handle,
            state,
            checksum,
            frame_count=len(labels.times_ns),
            labelled_count=int(labels.labelled.sum()),
            flagged_frames=tuple(np.flatnonzero(is_flagged).tolist()),
            body_model=labels.body_model,
            body_model_digest=labels.body_model_digest,
        )

    @property
    def name(self) -> str:
        """The name of the exported files: the take's, or `<take>_person<k>`."""
        return self.state.take_name

    @property
    def omitted_frames(self) -> tuple[int, ...]:
        """The flagged frames whose labels are not exported."""
        return () if self.options.include_flagged else self.flagged_frames

    @property
    def labels(self) -> Labels:
        """The labels to export, in which `omitted_frames` are discarded.

        Loading raises `PolarrigError` if the stored labels no longer match `labels_checksum`.
        """
        return _load_exported_labels(self)

    @property
    def labels_digest(self) -> str:
        """Identifies the values of `labels`, and those of `other_people`."""
        if self.other_people:
            people = self, *self.other_people
            digests = [(person.labels_checksum, person.flagged_frames) for person in people]
            return compute_fingerprint(digests, self.options.include_flagged)
        if not self.omitted_frames:
            return self.labels_checksum
        return compute_fingerprint(self.labels_checksum, self.omitted_frames)

    def split_frames(self, chunk_length: int) -> list[range]:
        """Return the frames as consecutive ranges of at most `chunk_length`."""
        frames = range(self.frame_count)
        return [frames[start : start + chunk_length] for start in frames[::chunk_length]]

    def record_source(self) -> None:
        """Store what the take's files were written from. Call this once they are complete."""
        self.state.write_attribute("labels", self.labels_digest)
        self.state.write_attribute("source", (self.handle.content_digest, self.labelled_count))


def discard_frames(labels: Labels, frames: Sequence[int], reason: str) -> Labels:
    """Return a copy of `labels` in which those `frames` that have a label are discarded."""
    is_discarded = labels.labelled & np.isin(np.arange(len(labels.discards)), frames)
    arrays = {name: getattr(labels, name).copy() for name in ("poses", "translations", "joints")}
    for array in arrays.values():
        array[is_discarded] = np.nan
    return replace(labels, discards=np.where(is_discarded, reason, labels.discards), **arrays)


@lru_cache(maxsize=16)
def _load_exported_labels(take: ExportTake) -> Labels:
    labels = load_labels(take.handle.study, take.handle.name)
    path = get_labels_path(take.handle.study, take.handle.name)
    if compute_checksum(path) != take.labels_checksum:
        raise PolarrigError(f"{path} changed during the export. Run `polarrig export` again.")
    return discard_frames(labels, take.omitted_frames, FLAGGED_REASON)
