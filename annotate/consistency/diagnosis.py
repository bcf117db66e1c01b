"""Selection of the hypothesis that best explains why the views of a take disagree."""

import logging
from dataclasses import dataclass

from annotate.consistency.hypotheses import (
    HYPOTHESES,
    MOVED_CAMERA,
    Explanation,
    list_small_corrections,
)
from annotate.consistency.proportions import describe_implausible_bone, measure_body_size
from annotate.consistency.rotations import measure_unexplained_error_m
from annotate.consistency.tracks import KeypointTracks, measure_error_m, synchronize_tracks

logger = logging.getLogger(__name__)

MAX_CORRECTED_ERROR_M = 0.032
"""A correction that leaves more than this has not made the views agree."""

_MAX_ERROR_RATIO, _MIN_ERROR_DECREASE_M = 0.72, 0.004
"""A correction must lower the error to this fraction, and by this distance."""
_MAX_ALTERNATIVE_COST_RATIO = 1.1
_NEGLIGIBLE_ERROR_M = 0.008
_MAX_VALID_ERROR_M, _MAX_VALID_TWO_VIEW_ERROR_M = 0.023, 0.019
"""Upper bounds for a valid take. Two views absorb more of any fault than three do."""
_MAX_PROBE_ERROR_RATIO = 0.85


@dataclass(frozen=True)
class Diagnosis:
    """The cause of the views' disagreement."""

    message: str
    """Sentences that give the cause, the errors before and after its correction, and the remedy."""
    is_moved_camera: bool = False


def is_suspicious(tracks: KeypointTracks) -> bool:
    """Return whether `diagnose_tracks`, which takes seconds, might find a fault."""
    synchronized = synchronize_tracks(tracks)
    error_m = measure_error_m(synchronized)
    if error_m < _NEGLIGIBLE_ERROR_M:
        return False
    if min(map(measure_error_m, list_small_corrections(tracks))) < _MAX_PROBE_ERROR_RATIO * error_m:
        return True
    max_valid_m = _MAX_VALID_ERROR_M if len(tracks) > 2 else _MAX_VALID_TWO_VIEW_ERROR_M
    return error_m > max_valid_m and measure_unexplained_error_m(synchronized) > max_valid_m


def diagnose_tracks(tracks: KeypointTracks) -> Diagnosis | None:
    """Test every hypothesis on two or more tracks. Return None if none is supported."""
    synchronized = synchronize_tracks(tracks)
    if (initial_error_m := measure_error_m(synchronized)) == float("inf"):
        return None
    null_error_m = measure_unexplained_error_m(synchronized)
    null_size, supported = min(measure_body_size(synchronized), 1), []
    for hypothesis in HYPOTHESES:
        explanations = sorted(hypothesis.list_explanations(tracks), key=lambda each: each.cost)
        for explanation in explanations[:1]:
            error_m = measure_unexplained_error_m(explanation.tracks)
            logger.debug("%.4f m, from %.4f m, if %s", error_m, null_error_m, explanation.finding)
            # A correction that shrinks or distorts the person can lower the error by that alone.
            shrinkage = max(null_size / measure_body_size(explanation.tracks), 1)
            is_plausible = not describe_implausible_bone(explanation.tracks)
            max_error_m = _compute_max_error_m(null_error_m, explanation)
            if is_plausible and error_m * shrinkage < max_error_m:
                supported.append((error_m * explanation.penalty_factor, hypothesis, explanation))
    if not supported:
        return None
    (best_cost, hypothesis, best), *others = sorted(supported, key=lambda each: each[0])
    message = (
        f"The views disagree by {1000 * initial_error_m:.0f} mm, because {best.finding}. "
        f"Correcting that leaves {1000 * best.error_m:.0f} mm. {hypothesis.remedy}."
    )
    for cost, _, explanation in others:
        if cost < _MAX_ALTERNATIVE_COST_RATIO * best_cost:
            message += f" It is almost as likely that {explanation.finding}."
    return Diagnosis(message, hypothesis is MOVED_CAMERA)


def _compute_max_error_m(null_error_m: float, explanation: Explanation) -> float:
    """Return the error below which `explanation` is supported. It is lower if it can overfit."""
    constraints_per_joint = 2 * len(explanation.tracks) - 3
    ratio = _MAX_ERROR_RATIO ** (1 + explanation.parameter_count / (2 * constraints_per_joint))
    return min(MAX_CORRECTED_ERROR_M, ratio * null_error_m, null_error_m - _MIN_ERROR_DECREASE_M)
