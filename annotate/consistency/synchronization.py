"""The synchronization of a take's views: which parts to examine, and which clocks to trust."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from annotate.consistency.diagnosis import MAX_CORRECTED_ERROR_M
from annotate.consistency.matching import (
    LIMB_COUNT,
    TrackedView,
    TrackedViews,
    select_sample_times_s,
)
from annotate.consistency.time_offsets import (
    MIN_SAMPLE_COUNT,
    POSE_PRIOR,
    ClockFit,
    add_offsets,
    refine_clocks,
    search_time_offsets,
)
from annotate.consistency.tracks import KeypointTrack
from calibration.people.bundle import CameraPrior
from polarrig.errors import AmbiguousTimeOffset
from polarrig.geometry.camera import Camera
from polarrig.take import ClockCorrection
from polarrig.utils.arrays import compute_finite_median

logger = logging.getLogger(__name__)

SEARCH_DURATION_S = 30.0

_PROBE_DURATION_S = 6.0
"""If this much footage proves that the cameras are synchronized, no more is searched."""
_SEARCH_POSITIONS = (0.5, 0.25, 0.75, 0.0, 1.0)
"""The middles of the intervals that are searched in turn, as fractions of the take."""
_DRIFT_INTERVAL_S = 3.0
_DRIFT_GROWTH_FACTOR = 3
"""Clocks that are fitted to an interval still hold to a frame over one this many times as long."""
_MIN_CHANGE_S, _MIN_WEAK_CHANGE_S = 0.012, 0.025
"""A detector's bias can imitate a smaller offset. The second is for a drift, or for two views."""
_MIN_STANDARD_ERROR_COUNT = 3
_MAX_STANDARD_ERROR_S = 0.02
_MOTION_INTERVAL_S, _MIN_MOTION_RAD, _MOVING_JOINT_FRACTION = 0.25, 0.01, 0.1
"""People move if this fraction of their joints moves by about 3 cm in this interval."""
_MIN_MOTIONLESS_CHANGE_S = 0.5
"""Without motion the refinement follows noise, but the search may have found one brief gesture."""
_MIN_MATCHED_FRACTION = 0.4

type TrackPeople = Callable[[Camera, float, float], list[KeypointTrack]]
"""`ViewTracker.track_people`."""


@dataclass(frozen=True, eq=False)
class Synchronization:
    """The clocks of the cameras whose views of the people agree."""

    clocks: dict[str, ClockCorrection]
    """By camera name, only the corrections that the motion proves."""
    fit: ClockFit | None = None
    """None if no part of the take has views that agree."""


def synchronize_views(
    track_people: TrackPeople, cameras: Sequence[Camera], duration_s: float
) -> Synchronization:
    """Estimate each camera's offset and drift, relative to the first camera that shows people.

    Views that disagree at every offset are left as they are, for the camera check to diagnose.

    Args:
        track_people: Returns a camera's tracks between two of its timestamps.
        cameras: Calibrated color cameras.
        duration_s: The typical duration of their footage.

    Raises:
        AmbiguousTimeOffset: A camera is not synchronized, and several offsets fit it equally well.
    """
    best, ambiguity = Synchronization({}), None
    for start_s, end_s in list_search_intervals(duration_s):
        views = [TrackedView(camera, track_people(camera, start_s, end_s)) for camera in cameras]
        fit, alternatives_s = _fit_agreeing_views([view for view in views if view.tracks])
        is_probe = end_s - start_s < min(duration_s, SEARCH_DURATION_S) - 1
        if fit is None:
            continue
        if alternatives_s:
            ambiguity = ambiguity if is_probe else _describe_ambiguity(fit.views, alternatives_s)
            continue
        candidate, is_decided = _select_significant_clocks(fit)
        is_decided &= len(fit.views) == len(views) or not is_probe
        if is_decided and not (is_probe and candidate.clocks):
            extended = estimate_clock_drift(track_people, fit, start_s, end_s, duration_s)
            return candidate if extended is fit else _select_significant_clocks(extended)[0]
        if not is_probe and not best.fit:
            best = candidate
    if ambiguity:
        raise AmbiguousTimeOffset(ambiguity)
    return best


def list_search_intervals(duration_s: float) -> list[tuple[float, float]]:
    """Return the intervals of timestamps to try in turn. A long take begins with a short probe."""
    margin_s = max(duration_s - SEARCH_DURATION_S, 0)
    starts_s = [margin_s * position for position in _SEARCH_POSITIONS]
    # Intervals that mostly overlap add no evidence.
    starts_s = starts_s[: 1 if margin_s < SEARCH_DURATION_S / 2 else None]
    intervals = [(start_s, start_s + SEARCH_DURATION_S) for start_s in starts_s]
    probe = (duration_s - _PROBE_DURATION_S) / 2, (duration_s + _PROBE_DURATION_S) / 2
    return [probe, *intervals] if duration_s > 2 * _PROBE_DURATION_S else intervals


def _fit_agreeing_views(views: list[TrackedView]) -> tuple[ClockFit | None, dict[int, float]]:
    """Fit the clocks of a majority of views that then agree, and list any equally good changes."""
    min_view_count = max(len(views) // 2 + 1, 2)
    while len(views) >= min_view_count:
        selection = search_time_offsets(views)
        fit = refine_clocks(add_offsets(views, selection.offsets_s))
        disagreements = measure_disagreements(fit)
        logger.debug("Offsets %s s, disagreements %s", selection.offsets_s, disagreements)
        if max(disagreements) <= 1:
            return fit, selection.alternatives_s
        del views[np.argmax(disagreements)]
    return None, {}


def measure_disagreements(fit: ClockFit) -> list[float]:
    """Return how far each view is from matching the others. Values up to 1 are acceptable."""
    observations = fit.observations.select_joints(slice(LIMB_COUNT))
    if len(np.unique(observations.times_s)) < MIN_SAMPLE_COUNT:
        return [np.inf] * len(fit.views)
    errors_m, disagreements = observations.compute_errors_m(fit.cameras), []
    is_matched = np.isfinite(observations.coordinates).any(axis=(2, 3))
    times_s = select_sample_times_s(fit.views)
    for index, view in enumerate(fit.views):
        matched_count = len(np.unique(observations.times_s[is_matched[:, index]]))
        error_m = compute_finite_median(errors_m[is_matched[:, index]])
        disagreements.append(
            max(
                float(np.nan_to_num(error_m, nan=np.inf)) / MAX_CORRECTED_ERROR_M,
                _MIN_MATCHED_FRACTION * view.shows_people(times_s).sum() / max(matched_count, 1),
            )
        )
    return disagreements


def estimate_clock_drift(
    track_people: TrackPeople,
    fit: ClockFit,
    start_s: float,
    end_s: float,
    duration_s: float,
    pose_prior: CameraPrior = POSE_PRIOR,
) -> ClockFit:
    """Add ever more distant intervals to a fit of `start_s` to `end_s`, which reveal any drift."""
    while True:
        growth_s = (end_s - start_s) * (_DRIFT_GROWTH_FACTOR - 1) / 2
        new_start_s, new_end_s = max(start_s - growth_s, 0), min(end_s + growth_s, duration_s)
        starts_s = [new_start_s] * (start_s - new_start_s > _DRIFT_INTERVAL_S)
        starts_s += [new_end_s - _DRIFT_INTERVAL_S] * (new_end_s - end_s > _DRIFT_INTERVAL_S)
        if not starts_s:
            return fit
        views, first_clock = [], fit.views[0].clock
        for view in fit.views:
            camera_starts_s = view.clock.invert_times_s(
                first_clock.correct_times_s(np.array(starts_s))
            )
            tracks = [
                track
                for time_s in camera_starts_s
                for track in track_people(view.camera, time_s, time_s + _DRIFT_INTERVAL_S)
            ]
            views.append(replace(view, tracks=[*view.tracks, *tracks]))
        fit, start_s, end_s = refine_clocks(views, pose_prior), new_start_s, new_end_s


def _select_significant_clocks(fit: ClockFit) -> tuple[Synchronization, bool]:
    """Return the corrections that exceed their errors, and whether the motion determines all."""
    standard_errors = fit.estimate_standard_errors(reference=0)
    times_s, clocks = fit.views[0].clock.invert_times_s(fit.observations.times_s), {}
    center_s, duration_s = times_s.mean(), np.ptp(times_s)
    min_offset_s = _MIN_CHANGE_S if len(fit.views) > 2 else _MIN_WEAK_CHANGE_S
    is_moving = any(map(_shows_motion, fit.views))
    min_changes_s = (min_offset_s, _MIN_WEAK_CHANGE_S) if is_moving else _MIN_MOTIONLESS_CHANGE_S
    for view, errors in zip(fit.views, standard_errors, strict=True):
        clock = view.clock.relative_to(fit.views[0].clock)
        camera_center_s = clock.invert_times_s(center_s)
        changes_s = np.array([center_s - camera_center_s, clock.drift * duration_s / 2])
        noise_s = _MIN_STANDARD_ERROR_COUNT * errors * (1, duration_s / 2)
        has_offset, has_drift = np.abs(changes_s) > np.maximum(noise_s, min_changes_s)
        logger.debug("%s: %s, standard errors %s", view.camera.name, clock, errors)
        if has_drift:
            clocks[view.camera.name] = ClockCorrection(
                round(clock.offset_s, 4), round(clock.drift, 7)
            )
        elif has_offset:
            clocks[view.camera.name] = ClockCorrection(round(float(changes_s[0]), 4))
    is_decided = is_moving and standard_errors[:, 0].max() < _MAX_STANDARD_ERROR_S
    return Synchronization(clocks, fit), bool(is_decided)


def _shows_motion(view: TrackedView) -> bool:
    for track in view.tracks:
        limbs = track.coordinates[:, :LIMB_COUNT]
        later = track.interpolate_values(limbs, track.times_s + _MOTION_INTERVAL_S)
        if (
            np.linalg.norm(later - limbs, axis=-1) > _MIN_MOTION_RAD
        ).mean() > _MOVING_JOINT_FRACTION:
            return True
    return False


def _describe_ambiguity(views: TrackedViews, alternatives_s: dict[int, float]) -> str:
    index = max(alternatives_s)
    other = next(view for i, view in enumerate(views) if i not in alternatives_s)
    offset_s = views[index].clock.offset_s - other.clock.offset_s
    return (
        f"The cameras are not synchronized, and the motion repeats, so it cannot decide their "
        f"offsets: {views[index].camera.name} may start {offset_s:+.2f} s or "
        f"{offset_s + alternatives_s[index]:+.2f} s after {other.camera.name}."
    )
