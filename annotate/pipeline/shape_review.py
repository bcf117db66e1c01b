"""The review decisions that apply to shape estimation: rejected frames and muted cameras."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from annotate.pipeline.corrections import FitCorrections, iterate_patches
from annotate.storage.decisions import JointEdit, ReviewDecisions, serialize_edits
from annotate.storage.takes import TakeHandle
from polarrig.errors import PolarrigError
from polarrig.utils.arrays import IntArray
from polarrig.utils.files import compute_fingerprint

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ReviewedTake:
    """A take, with the data that a reviewer has ruled out."""

    handle: TakeHandle
    rejected_frames: IntArray
    mutes: FitCorrections
    """With the exchanges of identities, which also change the detections."""

    @classmethod
    def from_decisions(cls, handle: TakeHandle, decisions: ReviewDecisions) -> Self:
        """Keep the rejections, mutes and exchanges among `decisions`."""
        rejected_frames = np.flatnonzero(decisions.get_verdicts(decisions.frames) == "reject")
        mutes = [edit for edit in decisions.edits if not isinstance(edit, JointEdit)]
        return cls(handle, rejected_frames, FitCorrections(handle, [*mutes]))

    @classmethod
    def load(cls, handle: TakeHandle, *, check_recording: bool = False) -> Self:
        """Read the take's decisions. Invalid ones are ignored, because they fail only its own fit.

        Args:
            handle: The take.
            check_recording: Whether to open the take, and check that the decisions belong to it.
        """
        try:
            decisions = ReviewDecisions.load(handle.study, handle.name)
            if check_recording:
                next(iterate_patches(handle, decisions), None)
        except PolarrigError:
            logger.debug("Ignoring the review decisions of take %r", handle.name, exc_info=True)
            decisions = ReviewDecisions()
        return cls.from_decisions(handle, decisions)

    def affects_frames(self, frames: IntArray) -> bool:
        """Return whether any of the frame indices is rejected, or has a muted camera."""
        is_muted = any(mute.covers_frames(frames).any() for mute in self.mutes.edits)
        return is_muted or bool(np.isin(frames, self.rejected_frames).any())


def compute_review_digest(
    takes: Sequence[ReviewedTake], sampled_frames: Mapping[str, Sequence[int]]
) -> str:
    """Return a digest of the rejections and mutes, or "" if none affects a sampled frame.

    Args:
        takes: The takes that a shape is estimated from.
        sampled_frames: By take name, the frames that are sampled in the absence of any review.
    """
    if not any(
        take.affects_frames(np.array(sampled_frames.get(take.handle.name, ()), int))
        for take in takes
    ):
        return ""
    return compute_fingerprint(
        [(take.rejected_frames.tolist(), serialize_edits(take.mutes.edits)) for take in takes]
    )
