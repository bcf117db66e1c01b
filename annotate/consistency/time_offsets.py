"""Estimation of the cameras' time offsets and clock drifts from the motion of people.

A search over all offsets compares each pair of views. The bundle adjustment then refines the result
to a fraction of a frame, together with the poses, because a pose error resembles a time offset.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from annotate.consistency.matching import (
    LIMB_COUNT,
    TrackedView,
    TrackedViews,
    compute_limb_rays,
    compute_person_distances_m,
    match_people,
)
from annotate.consistency.tracks import KeypointTracks
from calibration.people.bundle import CameraPrior, KeypointObservations, adjust_keypoint_bundle
from calibration.people.cross_validation import estimate_clock_standard_errors
from calibration.solver.time_offsets import OffsetCurve, OffsetSelection, select_time_offsets
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray, sample_evenly

GRID_STEP_S = 1 / 30
MIN_SAMPLE_COUNT = 10
"""With fewer times, an offset fits the detector's errors by chance."""
POSE_PRIOR = CameraPrior(rotation_deg=1.0, translation_m=0.03)
"""The errors of a calibration that a user supplies."""

_MAX_SEARCH_SAMPLE_COUNT = 120
_MIN_SPEED_WEIGHT, _FULL_WEIGHT_RATE = 0.02, 0.15
"""A person's weight grows with their joints' mean rate in radians per second, up to this one."""
_OFFSET_SIGMA_S, _DRIFT_SIGMA = 0.2, 0.02
_MIN_DRIFT_DURATION_S = 4.0
_MAX_LINEARIZATION_COUNT = 8
_TOLERANCE_S = 5e-3


@dataclass(frozen=True, eq=False)
class ClockFit:
    """Views with refined clocks, and the evidence for them."""

    views: TrackedViews
    """With their original cameras."""
    cameras: Sequence[Camera]
    """The poses that were fitted together with the clocks."""
    observations: KeypointObservations
    """Sampled at the refined clocks."""
    prior: CameraPrior

    def estimate_standard_errors(self, reference: int) -> FloatArray:
        """Return those of each offset and drift relative to one view, shape (views, 2)."""
        limbs = self.observations.select_joints(slice(LIMB_COUNT))
        originals = [view.camera for view in self.views]
        return estimate_clock_standard_errors(limbs, self.cameras, self.prior, originals, reference)


def estimate_time_offsets(tracks: KeypointTracks) -> FloatArray:
    """Return the seconds to add to the times of one person's tracks, shape (views,).

    The first is 0. A person who does not move leaves the offsets undetermined, so a caller must
    test whether they lower the error.
    """
    views = [TrackedView(track.camera, [track]) for track in tracks]
    fit = refine_clocks(
        add_offsets(views, search_time_offsets(views).offsets_s), solves_drift=False
    )
    offsets_s = np.array([view.clock.offset_s for view in fit.views])
    return offsets_s - offsets_s[0]


def add_offsets(views: TrackedViews, offsets_s: FloatArray) -> list[TrackedView]:
    """Return the views with `offsets_s`, shape (views,), added to their times."""
    return [view.with_added_time(each) for view, each in zip(views, offsets_s, strict=True)]


def build_time_grid(view: TrackedView) -> FloatArray:
    """Return the multiples of `GRID_STEP_S` that span a view's tracks."""
    start, end = np.rint(view.times_s[[0, -1]] / GRID_STEP_S)
    return GRID_STEP_S * np.arange(start, end + 1)


def search_time_offsets(views: TrackedViews) -> OffsetSelection:
    """Find the offsets at which the moving people best agree, to `GRID_STEP_S`.

    Each person is compared with their best match in the other view, so no identities are needed.
    People at rest agree at every offset, and have little weight. Every view must have a track.
    """
    grids_s = [build_time_grid(view) for view in views]
    rays, weights = [], []
    for view, grid_s in zip(views, grids_s, strict=True):
        coordinates, rates = view.sample_people(grid_s)
        rays.append(compute_limb_rays(view.camera, coordinates).astype(np.float32))
        speeds = np.linalg.norm(rates[:, :, :LIMB_COUNT], axis=-1).mean(axis=-1)
        weights.append(np.clip(speeds / _FULL_WEIGHT_RATE, _MIN_SPEED_WEIGHT, 1))

    def compute_curve(first: int, second: int) -> OffsetCurve:
        is_present = np.isfinite(rays[first]).any(axis=(1, 2, 3))
        rows = sample_evenly(np.flatnonzero(is_present), _MAX_SEARCH_SAMPLE_COUNT)
        baseline = (views[second].camera.position - views[first].camera.position).astype(np.float32)
        pair = rays[first][rows], rays[second]
        distances_m = compute_person_distances_m(
            baseline, *(each.reshape(-1, LIMB_COUNT, 3) for each in pair)
        ).reshape(*pair[0].shape[:2], *pair[1].shape[:2])
        errors_m, pair_weights = _match_moving_people(
            distances_m, weights[first][rows], weights[second]
        )
        steps = np.rint((grids_s[first][rows, None] - grids_s[second]) / GRID_STEP_S).astype(int)
        lowest = steps.min(initial=0)
        sums_m, totals = (
            np.bincount((steps - lowest).ravel(), values.ravel(), minlength=1)
            for values in (errors_m, pair_weights)
        )
        offsets_s = GRID_STEP_S * (lowest + np.arange(len(totals)))
        return OffsetCurve.from_errors(offsets_s, sums_m / np.maximum(totals, 1e-9), totals)

    return select_time_offsets(len(views), compute_curve, GRID_STEP_S)


def _match_moving_people(
    distances_m: FloatArray, first_weights: FloatArray, second_weights: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Sum the weighted distances of each person's best match, and the weights, by pair of times.

    Args:
        distances_m: Shape (first times, first people, second times, second people), or NaN.
        first_weights: Shape (first times, first people).
        second_weights: Shape (second times, second people).
    """
    sums_m, totals = np.zeros((2, len(first_weights), len(second_weights)))
    for match_axis, person_axis, weights in (
        (3, 1, first_weights[:, :, None]),
        (1, 2, second_weights[None]),
    ):
        best_m = np.fmin.reduce(distances_m, axis=match_axis)
        sums_m += np.nansum(weights * best_m, axis=person_axis)
        totals += (weights * np.isfinite(best_m)).sum(axis=person_axis)
    return sums_m, totals


def refine_clocks(
    views: TrackedViews, pose_prior: CameraPrior = POSE_PRIOR, *, solves_drift: bool = True
) -> ClockFit:
    """Refine clocks that are within about 0.1 s. Every view must have a track."""
    originals = [view.camera for view in views]
    duration_s = max(np.ptp(view.times_s) for view in views)
    drift_sigma = _DRIFT_SIGMA * (solves_drift and duration_s > _MIN_DRIFT_DURATION_S)
    prior = replace(pose_prior, offset_s=_OFFSET_SIGMA_S, drift=drift_sigma)
    observations = match_people(views)
    for _ in range(_MAX_LINEARIZATION_COUNT if len(observations.times_s) else 0):
        limbs = observations.select_joints(slice(LIMB_COUNT))
        solution = adjust_keypoint_bundle(limbs, [v.camera for v in views], prior, originals)
        center_s = observations.times_s.mean()
        views = [
            replace(view.with_added_time(offset_s, drift, center_s), camera=camera)
            for view, camera, (offset_s, drift) in zip(
                views, solution.cameras, solution.clock_errors, strict=True
            )
        ]
        observations = match_people(views)
        changes_s = np.ptp(solution.clock_errors, axis=0) @ (1, duration_s / 2)
        if changes_s < _TOLERANCE_S or not len(observations.times_s):
            break
    restored = [replace(view, camera=camera) for view, camera in zip(views, originals, strict=True)]
    return ClockFit(restored, [view.camera for view in views], observations, prior)
