"""The cameras' relative poses and clocks, from the people whom each view tracked alone."""

import logging
from dataclasses import replace

import numpy as np

from annotate.consistency.matching import (
    LIMB_COUNT,
    TrackedView,
    TrackedViews,
    select_sample_times_s,
)
from annotate.consistency.synchronization import measure_disagreements
from annotate.consistency.time_offsets import (
    ClockFit,
    add_offsets,
    refine_clocks,
    search_time_offsets,
)
from annotate.consistency.tracks import KeypointTrack
from calibration.people.bundle import KeypointObservations
from calibration.people.epipolar import compute_epipolar_curve
from calibration.people.initialization import FREE_POSE_PRIOR, find_initial_poses, measure_extent
from calibration.solver.time_offsets import select_time_offsets
from polarrig.errors import PolarrigError
from polarrig.utils.arrays import FloatArray, compute_finite_median, sample_evenly

logger = logging.getLogger(__name__)

_SEARCH_STEP_S = 1 / 15
_INITIAL_SAMPLE_COUNT = 40
_MIN_SAMPLE_COUNT = 12
_MIN_MOTION_WEIGHT, _FULL_WEIGHT_MOTION = 0.2, 0.1
"""A track's motion is its joints' mean deviation from their medians, relative to its extent."""


def solve_relative_poses(views: TrackedViews) -> ClockFit:
    """Solve poses and clocks in an arbitrary world of about metric scale.

    The main person of each view gives the starting point. Everybody who then matches is used.

    Raises:
        PolarrigError: The views share too little of one person's motion, or no poses fit them.
    """
    subjects = [select_main_person(view) for view in views]
    searched_s = _search_uncalibrated_offsets_s(subjects)
    candidates_s = [np.zeros(len(views)), *([searched_s] if searched_s.any() else [])]
    fits = [fit for each in candidates_s if (fit := _solve_from_offsets(views, subjects, each))]
    if not fits:
        raise PolarrigError(
            "The cameras do not show enough of one person at the same time to link them all. "
            "Record a whole person for 10 s or more, in view of at least two cameras at a time."
        )
    fit = min(fits, key=lambda each: max(measure_disagreements(each)))
    if max(disagreements := measure_disagreements(fit)) > 1:
        camera = views[int(np.argmax(disagreements))].camera
        raise PolarrigError(
            f"No poses make {camera.name} agree with the other "
            "cameras. Check that all footage is of one recording and not mirrored, that no camera "
            "moved, that --intrinsics belongs to these lenses, and that one person moves most."
        )
    return fit


def select_main_person(view: TrackedView) -> TrackedView:
    """Keep, at each time, only the track that is largest in the image and moves most."""

    def measure_prominence(track: KeypointTrack) -> float:
        limbs = track.coordinates[:, :LIMB_COUNT]
        extent = measure_extent(limbs)
        deviations = np.linalg.norm(limbs - compute_finite_median(limbs, axis=0), axis=-1)
        motion = np.nansum(deviations) / deviations.size / max(extent, 1e-6)
        weight = np.clip(motion / _FULL_WEIGHT_MOTION, _MIN_MOTION_WEIGHT, 1)
        return float(np.nan_to_num(extent * weight * np.sqrt(len(limbs))))

    tracks, used_times_s = [], np.zeros(0)
    for track in sorted(view.tracks, key=measure_prominence, reverse=True):
        if (is_free := ~np.isin(track.times_s, used_times_s)).mean() > 0.5:
            tracks.append(
                replace(track, times_s=track.times_s[is_free], pixels=track.pixels[is_free])
            )
            used_times_s = np.r_[used_times_s, track.times_s]
    return replace(view, tracks=tracks)


def sample_main_person(subjects: TrackedViews, times_s: FloatArray) -> KeypointObservations:
    """Sample results of `select_main_person`, on the assumption that they are one person."""
    samples = np.stack([np.array(view.sample_people(times_s))[:, :, 0] for view in subjects], 2)
    return KeypointObservations(times_s, *samples)


def _search_uncalibrated_offsets_s(subjects: TrackedViews) -> FloatArray:
    times_s = np.concatenate([view.times_s for view in subjects])
    grid_s = np.arange(times_s.min(), times_s.max() + _SEARCH_STEP_S, _SEARCH_STEP_S)
    limbs = sample_main_person(subjects, grid_s).coordinates[:, :, :LIMB_COUNT]
    return select_time_offsets(
        len(subjects),
        lambda a, b: compute_epipolar_curve(limbs[:, a], limbs[:, b], _SEARCH_STEP_S),
        _SEARCH_STEP_S,
    ).offsets_s


def _solve_from_offsets(
    views: TrackedViews, subjects: TrackedViews, offsets_s: FloatArray
) -> ClockFit | None:
    subjects = add_offsets(subjects, offsets_s)
    if len(times_s := select_sample_times_s(subjects)) < _MIN_SAMPLE_COUNT:
        return None
    observations = sample_main_person(subjects, sample_evenly(times_s, _INITIAL_SAMPLE_COUNT))
    lenses = [view.camera for view in views]
    if not (cameras := find_initial_poses(observations.select_joints(slice(LIMB_COUNT)), lenses)):
        return None
    posed = [replace(view, camera=camera) for view, camera in zip(views, cameras, strict=True)]
    posed = add_offsets(posed, offsets_s)
    posed = add_offsets(posed, search_time_offsets(posed).offsets_s)
    fit = refine_clocks(posed, FREE_POSE_PRIOR)
    logger.debug("From offsets %s s: %s", offsets_s, [view.clock for view in fit.views])
    return fit if len(fit.observations.times_s) >= _MIN_SAMPLE_COUNT else None
