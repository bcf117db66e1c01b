"""Random sampling of unflagged frames, to estimate the error rate that the checks do not detect."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from annotate.storage.decisions import ReviewDecisions
from polarrig.utils.arrays import BoolArray, FloatArray
from polarrig.utils.files import compute_fingerprint

_CONFIDENCE = 0.95


def draw_sampling_keys(take_name: str, frame_count: int) -> FloatArray:
    """Return a reproducible random key for each frame. Frames are sampled by descending key."""
    return np.random.default_rng(int(compute_fingerprint(take_name), 16)).random(frame_count)


@dataclass(frozen=True)
class ErrorRateEstimate:
    """The outcome of reviewing a random sample of unflagged frames."""

    reviewed_count: int
    error_count: int
    """The number of sampled frames that were rejected or edited."""

    @property
    def upper_bound(self) -> float:
        """The one-sided 95% Clopper-Pearson bound on the fraction of erroneous frames."""
        correct_count = self.reviewed_count - self.error_count
        if not correct_count:
            return 1.0
        return float(betaincinv(self.error_count + 1, correct_count, _CONFIDENCE))

    def __str__(self) -> str:
        if not self.reviewed_count:
            return "No random sample has been reviewed, so the false-negative rate is unknown."
        return (
            f"Of {self.reviewed_count} unflagged frames drawn at random, {self.error_count} had "
            f"to be rejected or edited. With {_CONFIDENCE:.0%} confidence, at most "
            f"{self.upper_bound:.1%} of such frames would."
        )


def estimate_error_rate(
    take_decisions: Iterable[ReviewDecisions], accepted_masks: Sequence[BoolArray] | None = None
) -> ErrorRateEstimate:
    """Count the sampled frames by their present state, whichever decision caused it.

    A sampled frame is erroneous if it is rejected or edited, correct if it is accepted, and
    otherwise not counted.

    Args:
        take_decisions: Each take's decisions.
        accepted_masks: For each take, the frames whose acceptance holds, shape (frames,). By
            default, every acceptance holds.
    """
    reviewed_count = error_count = 0
    for index, decisions in enumerate(take_decisions):
        if not (frames := sorted(decisions.sampled_frames)):
            continue
        verdicts = decisions.get_verdicts(decisions.frames)
        is_accepted = verdicts == "accept" if accepted_masks is None else accepted_masks[index]
        is_erroneous = (verdicts == "reject") | decisions.find_edited_frames(decisions.frames)
        reviewed_count += int((is_erroneous | is_accepted)[frames].sum())
        error_count += int(is_erroneous[frames].sum())
    return ErrorRateEstimate(reviewed_count, error_count)
