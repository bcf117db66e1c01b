"""Correspondences between the people whom each view tracked alone, given poses and clocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product
from typing import Self

import numpy as np

from annotate.consistency.tracks import TRACKED_JOINTS, KeypointTracks
from annotate.reconstruction.triangulation import LIMB_JOINTS
from calibration.people.bundle import KeypointObservations
from calibration.solver.rays import MAX_ERROR_M, compute_joint_errors_m
from polarrig.geometry.camera import Camera
from polarrig.skeleton import Keypoint, get_mirror_permutation
from polarrig.take import ClockCorrection
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray, sample_evenly

LIMB_COUNT = len(LIMB_JOINTS)

_MAX_SAMPLE_COUNT = 120
"""The limit on the times, multiplied by the number of people in a typical view."""
_RATE_STEP_S = 0.05
_MAX_MATCH_ERROR_M = 0.1
_MIN_SHARED_JOINT_COUNT = 4
_MAX_EXCHANGED_ERROR_RATIO = 0.7
_MIRRORED_JOINTS = np.argsort(TRACKED_JOINTS)[get_mirror_permutation(Keypoint)[TRACKED_JOINTS]]
_IS_LEG = np.array(
    [Keypoint(j).name.endswith(("HIP", "KNEE", "ANKLE", "TOE", "HEEL")) for j in TRACKED_JOINTS]
)


@dataclass(frozen=True, eq=False)
class TrackedView:
    """Everybody's tracks in one camera, whose joints begin with `LIMB_JOINTS`."""

    camera: Camera
    tracks: KeypointTracks
    """At the camera's own timestamps. Only the lenses of their cameras are used."""
    clock: ClockCorrection = field(default_factory=ClockCorrection)

    @property
    def times_s(self) -> FloatArray:
        """The take's times at which the view shows anybody, in ascending order."""
        return self.clock.correct_times_s(
            np.unique(np.concatenate([[], *(track.times_s for track in self.tracks)]))
        )

    def with_added_time(self, offset_s: float, drift: float = 0, center_s: float = 0) -> Self:
        """Return the view with `offset_s + drift * (t - center_s)` added to each time t."""
        old = self.clock
        new_offset_s = old.offset_s + offset_s + drift * (old.offset_s - center_s)
        new_drift = (1 + old.drift) * (1 + drift) - 1
        return replace(self, clock=ClockCorrection(float(new_offset_s), float(new_drift)))

    def shows_people(self, times_s: FloatArray) -> BoolArray:
        """Return whether a track spans each of the take's `times_s`."""
        spans_s = self.clock.correct_times_s(np.array([t.times_s[[0, -1]] for t in self.tracks]))
        return ((times_s >= spans_s[:, :1] - 1e-6) & (times_s <= spans_s[:, 1:] + 1e-6)).any(axis=0)

    def sample_people(self, times_s: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Interpolate everybody at the take's `times_s`. The view must have a track.

        Returns:
            Coordinates and rates as in `KeypointObservations`, shape (times, people, joints, 2).
            A person's index may differ from one time to the next.
        """
        camera_times_s = self.clock.invert_times_s(times_s)
        shape = (len(times_s), 1, *self.tracks[0].pixels.shape[1:])
        samples, counts = np.full((3, *shape), np.nan), np.zeros(len(times_s), int)
        for track in self.tracks:
            start_s, end_s = track.times_s[[0, -1]]
            rows = np.flatnonzero(
                (camera_times_s > start_s - 1e-6) & (camera_times_s < end_s + 1e-6)
            )
            if counts[rows].max(initial=0) == samples.shape[2]:
                samples = np.concatenate([samples, np.full((3, *shape), np.nan)], axis=2)
            for step, step_s in enumerate((0, -_RATE_STEP_S, _RATE_STEP_S)):
                values = track.interpolate_values(track.coordinates, camera_times_s[rows] + step_s)
                samples[step, rows, counts[rows]] = values
            counts[rows] += 1
        # The noise of a central difference is uncorrelated with that of the sample itself.
        return samples[0], np.nan_to_num(samples[2] - samples[1]) / (2 * _RATE_STEP_S)


type TrackedViews = Sequence[TrackedView]


def compute_limb_rays(camera: Camera, coordinates: FloatArray) -> FloatArray:
    """Return the limb joints' unit directions in the world, for coordinates (..., joints, 2)."""
    limbs = coordinates[..., :LIMB_COUNT, :]
    rays = np.concatenate([limbs, np.ones_like(limbs[..., :1])], axis=-1)
    return rays / np.linalg.norm(rays, axis=-1, keepdims=True) @ camera.camera_from_world[:3, :3]


def compute_person_distances_m(
    baseline: FloatArray, first_rays: FloatArray, second_rays: FloatArray
) -> FloatArray:
    """Return the mean distance between two cameras' rays, for each pair of people.

    Args:
        baseline: The vector between the cameras, shape (3,).
        first_rays: Unit directions, shape (..., first people, joints, 3), NaN where undetected.
        second_rays: Shape (..., second people, joints, 3).

    Returns:
        Shape (..., first people, second people), NaN where too few joints are shared. Each joint's
        distance is truncated at `MAX_ERROR_M`.
    """
    sums_m = counts = np.zeros((), np.float32)
    for joint in range(first_rays.shape[-2]):
        first, second = (rays[..., joint, :] for rays in (first_rays, second_rays))
        sines = np.sqrt(np.maximum(1 - np.square(first @ second.mT), 1e-4))
        distances_m = np.abs(np.cross(baseline, first) @ second.mT) / sines
        is_shared = np.isfinite(distances_m)
        sums_m = sums_m + np.where(is_shared, np.minimum(distances_m, MAX_ERROR_M), 0)
        counts = counts + is_shared
    return sums_m / np.where(counts >= _MIN_SHARED_JOINT_COUNT, counts, np.nan)


def select_sample_times_s(views: TrackedViews) -> FloatArray:
    """Return evenly chosen times at which two or more views show somebody."""
    times_s = np.unique(np.concatenate([view.times_s for view in views]).round(3))
    view_counts = sum(view.shows_people(times_s) for view in views)
    image_count = max(len(view.times_s) for view in views)
    person_count = np.median(
        [sum(len(track.times_s) for track in view.tracks) / len(view.times_s) for view in views]
    )
    max_count = min(round(_MAX_SAMPLE_COUNT / person_count), image_count)
    return sample_evenly(times_s[view_counts >= 2], max_count)


def match_people(views: TrackedViews) -> KeypointObservations:
    """Group the people of views that all have tracks. A person in only one view is omitted."""
    times_s, cameras = select_sample_times_s(views), [view.camera for view in views]
    samples = [view.sample_people(times_s) for view in views]
    rays = [compute_limb_rays(c, sample[0]) for c, sample in zip(cameras, samples, strict=True)]
    max_count = max(each.shape[1] for each in rays)
    gains_m = np.zeros((len(times_s), len(views), max_count, len(views), max_count))
    for first, second in combinations(range(len(views)), 2):
        baseline = cameras[second].position - cameras[first].position
        distances_m = compute_person_distances_m(baseline, rays[first], rays[second])
        pair_gains_m = np.fmax(_MAX_MATCH_ERROR_M - distances_m, 0)
        _, first_count, second_count = pair_gains_m.shape
        gains_m[:, first, :first_count, second, :second_count] = pair_gains_m
        gains_m[:, second, :second_count, first, :first_count] = pair_gains_m.mT
    rows, people = _group_people(gains_m)
    coordinates, rates = (
        np.stack([sample[part][rows, people[:, view]] for view, sample in enumerate(samples)], 1)
        for part in (0, 1)
    )
    coordinates[people < 0] = np.nan
    return _repair_exchanged_sides(KeypointObservations(times_s[rows], coordinates, rates), cameras)


def _group_people(gains_m: FloatArray) -> tuple[IntArray, IntArray]:
    """Repeatedly take the person who best agrees with the other views, and their best matches.

    Args:
        gains_m: Shape (times, views, people, views, people), and 0 for no match. It is consumed.

    Returns:
        Each group's time index in ascending order, and its person index in each view or else -1.
    """
    time_count, view_count, max_count = gains_m.shape[:3]
    times, groups = np.arange(time_count), []
    for _ in range(max_count):
        scores_m = gains_m.max(axis=4, initial=0).sum(axis=3)
        seeds = scores_m.reshape(time_count, view_count * max_count).argmax(axis=1)
        seed_views, seed_people = np.divmod(seeds, max_count)
        seed_gains_m = gains_m[times, seed_views, seed_people]
        people = np.where(seed_gains_m.max(axis=2) > 0, seed_gains_m.argmax(axis=2), -1)
        people[times, seed_views] = np.where(people.max(axis=1) >= 0, seed_people, -1)
        rows, views = np.nonzero(people >= 0)
        gains_m[rows, views, people[rows, views]] = 0
        gains_m[rows, :, :, views, people[rows, views]] = 0
        groups.append(people)
    all_groups = np.stack(groups, axis=1)
    is_group = all_groups.max(axis=2) >= 0
    return np.nonzero(is_group)[0], all_groups[is_group]


def _repair_exchanged_sides(
    observations: KeypointObservations, cameras: Sequence[Camera]
) -> KeypointObservations:
    """Exchange a view's left and right arms or legs, in place, where two other views demand it."""
    origins, rays = observations.compute_world_rays(cameras)
    rays, joint_count = rays[:, :, :LIMB_COUNT], rays.shape[2]
    is_verifiable = np.isfinite(rays).any(axis=(2, 3)).sum(axis=1) > 2
    for view in range(len(cameras)):
        exchanged_rays = rays.copy()
        exchanged_rays[:, view] = rays[:, view, _MIRRORED_JOINTS[:LIMB_COUNT]]
        errors_m = np.array(
            [compute_joint_errors_m(origins, each) for each in (rays, exchanged_rays)]
        )
        errors_m = np.where(np.isfinite(errors_m).all(axis=0), errors_m, 0)
        for is_part, values in product(
            (_IS_LEG, ~_IS_LEG), (observations.coordinates, observations.rates, rays)
        ):
            before_m, after_m = errors_m[..., is_part[:LIMB_COUNT]].sum(axis=2)
            rows = np.flatnonzero(is_verifiable & (after_m < _MAX_EXCHANGED_ERROR_RATIO * before_m))
            joints = np.flatnonzero(is_part[: min(joint_count, values.shape[2])])
            values[rows[:, None], view, joints] = values[
                rows[:, None], view, _MIRRORED_JOINTS[joints]
            ]
    return observations
