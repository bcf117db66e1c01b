"""The scores and verdicts of one take under review."""

import numpy as np

from annotate.acceptance import match_acceptances, upgrade_decisions
from annotate.labels import load_labels
from annotate.pipeline.stages.frame_fit import TakeAnnotator
from annotate.quality.scoring import FLAG_THRESHOLD, scores
from annotate.review.sampling import draw_sampling_keys
from annotate.storage.decisions import ReviewDecisions
from polarrig.utils.arrays import BoolArray, FloatArray


class TakeReviewState:
    """The data that the queue needs about one take, which is a few bytes per frame."""

    def __init__(self, annotator: TakeAnnotator) -> None:
        self.annotator, self.handle = annotator, annotator.handle
        labels = load_labels(self.handle.study, self.handle.name)
        upgrade_decisions(self.handle)
        self.decisions = ReviewDecisions.load(self.handle.study, self.handle.name)
        self.scores = np.where(labels.labelled, scores(labels.evidence), np.nan)
        self.sampling_keys = draw_sampling_keys(self.handle.name, len(self))
        self.verdicts = np.full(len(self), "", "U6")
        """For each frame, "reject", "accept" if the acceptance holds, or ""."""
        self.pending: BoolArray = np.ones(len(self), bool)
        """The frames that have no verdict, and were not skipped in this session."""
        if self.decisions.history:
            self.update_verdicts(labels.joints)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def flagged(self) -> BoolArray:
        return self.scores >= FLAG_THRESHOLD

    @property
    def expired(self) -> BoolArray:
        """The frames whose label has changed since it was accepted."""
        return (self.decisions.get_verdicts(len(self)) == "accept") & (self.verdicts == "")

    def update_verdicts(self, joints: FloatArray) -> None:
        """Apply the decisions to `joints` (frames, 24, 3), and queue frames that lose a verdict."""
        rig = self.handle.study.rig(self.handle.info)
        verdicts = self.decisions.get_verdicts(len(self))
        verdicts[(verdicts == "accept") & ~match_acceptances(self.decisions, joints, rig)] = ""
        self.pending = (verdicts == "") & (self.pending | (self.verdicts != ""))
        self.verdicts = verdicts

    def compute_priorities(self, is_sampling: bool) -> FloatArray:
        """Return each frame's priority: the highest comes first, and -1 is not queued."""
        if is_sampling:
            return np.where(self.pending & (self.scores < FLAG_THRESHOLD), self.sampling_keys, -1)
        return np.where(self.pending & (self.scores >= 0), self.scores, -1)
