"""Decide once for a whole take which detections show the same person, and who is labelled.

Chunks are processed independently, so only this step sees a person leave and return. It links in
three passes, from the most certain to the least: adjacent samples by pose, short gaps by position
and appearance, and long absences by appearance alone.

A "sample" is a frame in which everybody was located, and a "detection" is one person in one sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp

from annotate.detection.appearance import AppearanceModel
from annotate.detection.association import compute_pose_distances_m
from annotate.reconstruction.triangulation import LIMB_JOINTS
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import transform_points
from polarrig.utils.arrays import FloatArray, IntArray

_MAX_ADJACENT_INTERVAL_S = 0.25
_STRIDE_LENGTH_M, _RUNNING_SPEED_M_S = 0.7, 4.0
"""Together they bound the distance that a person can move between two samples."""
_MAX_STEP_M, _MAX_AMBIGUITY = 0.3, 0.6
"""Adjacent samples are linked if they are this close, and this much closer than any alternative."""
_MAX_GAP_S, _MAX_GAP_SAMPLES = 1.0, 3.5
"""After the longer of these, a person's last position no longer identifies them."""
_POSITION_SCALE_M, _POSITION_SCALE_M_S, _ROOM_AREA_M2 = 0.2, 0.3, 30
_CONTINUATION_LOG_ODDS = 4
"""Somebody who was just in view is more likely to remain than to be replaced by a newcomer."""
_INDEPENDENT_INTERVAL_S = 0.4
"""The errors of detections that are closer in time are correlated."""
_MIN_PRESENCE_S = 0.4
"""A shorter track may be a false match between views."""
_MAX_MISSING_JOINTS = 3
_CENTER_SCALE_M, _POINT_SCALE_M = 1.0, 0.3
"""How fast the evidence for being the subject decays: from the center, and from a user's point."""
_MIN_FRAGMENT_LOG_ODDS = -8


@dataclass(frozen=True, eq=False)
class PeopleScan:
    """Everybody in all samples of a take. All arrays but `times_s` have a row per detection."""

    times_s: FloatArray
    """Shape (samples,), increasing."""
    samples: IntArray
    """The index of each detection's sample, in ascending order."""
    positions: FloatArray
    """Shape (detections, 3)."""
    joints: FloatArray
    """Shape (detections, 25, 3), NaN where not triangulated."""
    features: FloatArray
    """Shape (detections, FEATURE_COUNT), NaN where not measured."""

    @cached_property
    def interval_s(self) -> float:
        """The median interval between samples."""
        return float(np.median(np.diff(self.times_s))) if len(self.times_s) > 1 else 1.0

    @cached_property
    def rows_by_sample(self) -> list[IntArray]:
        boundaries = np.searchsorted(self.samples, np.arange(1, len(self.times_s)))
        return np.split(np.arange(len(self.samples)), boundaries)

    @property
    def min_detection_count(self) -> float:
        """The fewest detections that prove a person."""
        return min(_MIN_PRESENCE_S / self.interval_s, len(self.times_s) / 2)

    def compute_distances_m(self, first_rows: IntArray, second_rows: IntArray) -> FloatArray:
        """Return the distances between poses, or else positions, shape (first, second)."""
        distances_m = compute_pose_distances_m(
            self.joints[first_rows, None], self.joints[second_rows]
        )
        offsets = self.positions[first_rows, None] - self.positions[second_rows]
        return np.where(np.isnan(distances_m), np.linalg.norm(offsets, axis=-1), distances_m)


@dataclass(frozen=True, eq=False)
class Identity:
    """The detections of one person."""

    rows: IntArray
    """Indices of detections in a `PeopleScan`, in ascending order."""
    appearance: AppearanceModel

    def merge(self, other: Identity) -> Identity:
        """Return the identity that has the detections of both."""
        rows = np.sort(np.concatenate([self.rows, other.rows]), kind="stable")
        return Identity(rows, self.appearance.merge(other.appearance))

    def coexists_with(self, other: Identity, scan: PeopleScan) -> bool:
        """Return whether some sample shows both."""
        return bool(np.isin(scan.samples[self.rows], scan.samples[other.rows]).any())


def link_identities(scan: PeopleScan) -> list[Identity]:
    """Partition the detections into people, in the order of their first appearance."""
    tracklets = []
    for rows in _link_adjacent_samples(scan):
        max_weight = len(rows) * min(scan.interval_s / _INDEPENDENT_INTERVAL_S, 1)
        appearance = AppearanceModel.from_samples(scan.features[rows], max_weight)
        tracklets.append(Identity(np.array(rows), appearance))
    return _link_returns(scan, _link_short_gaps(scan, tracklets))


def select_subject(
    scan: PeopleScan, ranked_identities: Sequence[Identity], center: FloatArray
) -> Identity:
    """Return the first person, together with whoever replaces them at `center`, shape (3,).

    With one subject, that is the subject again unless they look clearly different.
    """
    subject, *others = ranked_identities

    def measure_closest_distance_m(identity: Identity) -> float:
        return np.linalg.norm(scan.positions[identity.rows] - center, axis=1).min()

    max_distance_m = measure_closest_distance_m(subject) + _CENTER_SCALE_M
    for other in others:
        if (
            measure_closest_distance_m(other) < max_distance_m
            and subject.appearance.compute_log_odds(other.appearance) > _MIN_FRAGMENT_LOG_ODDS
            and not subject.coexists_with(other, scan)
        ):
            subject = subject.merge(other)
    return subject


def rank_identities(
    scan: PeopleScan, identities: Sequence[Identity], center: FloatArray, is_user_point: bool
) -> list[Identity]:
    """Sort `identities` by descending time near `center`, a world position of shape (3,).

    With `is_user_point`, nearness counts for much more than time, so that whoever comes late to
    that point outranks whoever stood beside it throughout.
    """
    scale_m = _POINT_SCALE_M if is_user_point else _CENTER_SCALE_M
    log_weights = -np.square((scan.positions - center) / scale_m).sum(axis=1)
    if len(scan.times_s) > 1:  # The samples are not evenly spaced.
        log_weights += np.log(np.gradient(scan.times_s) + 1e-9)[scan.samples]
    return sorted(identities, key=lambda identity: -logsumexp(log_weights[identity.rows]))


def select_people(
    scan: PeopleScan, ranked_identities: Sequence[Identity], count: int | None, camera: Camera
) -> list[Identity]:
    """Return the first `count` people, or all, who are seen well enough to be labelled.

    They are sorted by arrival, and those who are present at the start from left to right in
    `camera`. Unlike the ranking, that order does not change with a slightly different calibration.
    """
    is_complete = np.isnan(scan.joints[:, LIMB_JOINTS, 0]).sum(axis=1) <= _MAX_MISSING_JOINTS
    is_complete |= not is_complete.any()  # A single Kinect triangulates nobody.
    people = [
        identity
        for identity in ranked_identities
        if is_complete[identity.rows].sum() >= scan.min_detection_count
        and identity.appearance.is_human
    ]

    def get_arrival(person: Identity) -> tuple[float, float]:
        row = person.rows[0]
        x, _, z = transform_points(camera.camera_from_world, scan.positions[row])
        time_s = scan.times_s[scan.samples[row]] - scan.times_s[0]
        return max(time_s, _MIN_PRESENCE_S), np.arctan2(x, z)

    return sorted(people[:count], key=get_arrival)


def _link_adjacent_samples(scan: PeopleScan) -> list[list[int]]:
    """Return the rows of each tracklet, which ends at any gap or ambiguity."""
    tracklets: list[list[int]] = []
    active: list[list[int]] = []
    intervals_s = np.diff(scan.times_s, prepend=-np.inf)
    for rows, interval_s in zip(scan.rows_by_sample, intervals_s, strict=True):
        predecessors: dict[int, list[int]] = {}
        if active and len(rows) and interval_s <= _MAX_ADJACENT_INTERVAL_S:
            distances_m = scan.compute_distances_m(np.array([t[-1] for t in active]), rows)
            for column, index in enumerate(distances_m.argmin(axis=0)):
                distance_m = distances_m[index, column]
                candidates_m = np.concatenate([distances_m[index], distances_m[:, column]])
                is_unique = (_MAX_AMBIGUITY * candidates_m <= distance_m).sum() == 2  # Itself.
                if is_unique and distance_m < _MAX_STEP_M + _RUNNING_SPEED_M_S * interval_s:
                    predecessors[column] = active[index]
        active = [predecessors.get(column, []) for column in range(len(rows))]
        tracklets += [tracklet for tracklet in active if not tracklet]
        for tracklet, row in zip(active, rows.tolist(), strict=True):
            tracklet.append(row)
    return tracklets


def _link_short_gaps(scan: PeopleScan, tracklets: Sequence[Identity]) -> list[Identity]:
    """Append each tracklet to the most likely track that ended shortly before it, if any."""
    times_s = scan.times_s[scan.samples]
    max_gap_s = max(_MAX_GAP_S, _MAX_GAP_SAMPLES * scan.interval_s)
    tracklets_by_start: dict[float, list[Identity]] = {}
    for tracklet in tracklets:
        tracklets_by_start.setdefault(times_s[tracklet.rows[0]], []).append(tracklet)
    tracks: list[Identity] = []
    recent: list[int] = []
    for time_s, starting in tracklets_by_start.items():
        recent = [i for i in recent if time_s - times_s[tracks[i].rows[-1]] <= max_gap_s]
        ended = [i for i in recent if times_s[tracks[i].rows[-1]] < time_s]
        log_odds = _score_continuations(scan, [tracks[i] for i in ended], starting).clip(0)
        unassigned = dict(enumerate(starting))
        for row, column in zip(*linear_sum_assignment(log_odds, maximize=True), strict=True):
            if log_odds[row, column] > 0:
                tracks[ended[row]] = tracks[ended[row]].merge(unassigned.pop(column))
        recent += range(len(tracks), len(tracks) + len(unassigned))
        tracks += unassigned.values()
    return tracks


def _score_continuations(
    scan: PeopleScan, ended: Sequence[Identity], starting: Sequence[Identity]
) -> FloatArray:
    """Return the log odds that a tracklet continues a track, shape (ended, starting)."""
    last_rows = np.array([track.rows[-1] for track in ended], int)
    first_rows = np.array([tracklet.rows[0] for tracklet in starting], int)
    last_s, first_s = (scan.times_s[scan.samples[r]] for r in (last_rows, first_rows))
    gaps_s = first_s - last_s[:, None]
    distances_m = scan.compute_distances_m(last_rows, first_rows)
    # A bivariate Cauchy distribution: most people stay, and a few run.
    scales_m = _POSITION_SCALE_M + _POSITION_SCALE_M_S * gaps_s
    densities = scales_m / (2 * np.pi * np.hypot(scales_m, distances_m) ** 3)
    log_odds = _CONTINUATION_LOG_ODDS + np.log(_ROOM_AREA_M2 * densities)
    appearances = AppearanceModel.stack([track.appearance for track in ended])
    for column, tracklet in enumerate(starting):
        log_odds[:, column] += appearances.compute_log_odds(tracklet.appearance)
    return np.where(distances_m < _STRIDE_LENGTH_M + _RUNNING_SPEED_M_S * gaps_s, log_odds, -np.inf)


def _link_returns(scan: PeopleScan, tracks: Sequence[Identity]) -> list[Identity]:
    """Give each track, longest first, to the most similar person who is absent throughout it."""
    people: list[Identity] = []
    fragments = [track for track in tracks if len(track.rows) < scan.min_detection_count]
    for track in sorted(tracks, key=lambda track: -len(track.rows))[: len(tracks) - len(fragments)]:
        appearances = AppearanceModel.stack([person.appearance for person in people])
        log_odds = appearances.compute_log_odds(track.appearance)
        for index in np.argsort(-log_odds)[: (log_odds > 1e-3).sum()]:
            if not people[index].coexists_with(track, scan):
                people[index] = people[index].merge(track)
                break
        else:
            people.append(track)
    return sorted([*people, *fragments], key=lambda identity: identity.rows[0])
