"""Where the subject and the bystanders are, for a take that was only scanned sparsely.

Chunks are tracked independently. If each chose its own subject, a bystander would be labelled
whenever the subject moved further from the centre than the bystander, or left the room.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from annotate.detection.identities import Identity, PeopleScan
from polarrig.utils.arrays import FloatArray, IntArray

_MAX_TRAJECTORY_DISTANCE_M = 2.0
_MIN_SEPARATION_M = 0.3
"""Two positions closer than this may belong to one person."""


@dataclass(frozen=True, eq=False)
class SubjectTrajectory:
    """The world positions of the subject and the bystanders at each sample."""

    times_s: FloatArray
    """Shape (samples,), increasing."""
    positions: FloatArray
    """Shape (samples, 3), NaN where the subject was not detected."""
    bystander_positions: list[FloatArray]
    """For each sample, the positions of all other people, shape (people, 3)."""

    @classmethod
    def from_identity(cls, scan: PeopleScan, subject: Identity) -> Self:
        """Split the scan's detections into those of `subject` and all others."""
        positions = np.full((len(scan.times_s), 3), np.nan)
        positions[scan.samples[subject.rows]] = scan.positions[subject.rows]
        is_bystander = ~np.isin(np.arange(len(scan.samples)), subject.rows)
        bystander_rows = (rows[is_bystander[rows]] for rows in scan.rows_by_sample)
        return cls(scan.times_s, positions, [scan.positions[r] for r in bystander_rows])

    def is_subject_expected(self, time_s: float) -> bool:
        """Return whether the subject was detected in the sample before or after `time_s`."""
        return bool(np.isfinite(self.positions[self._find_adjacent_samples(time_s)]).any())

    def compute_distance_m(self, time_s: float, position: FloatArray) -> float:
        """Return the distance from `position` to the trajectory's segment around `time_s`.

        The result is infinite if a bystander is closer, or if the segment is too far away.
        """
        samples = self._find_adjacent_samples(time_s)
        bystanders = np.vstack([self.bystander_positions[sample] for sample in samples])
        limit_m = np.linalg.norm(bystanders - position, axis=1).min(
            initial=_MAX_TRAJECTORY_DISTANCE_M
        )
        interpolated = np.linspace(self.positions[samples[0]], self.positions[samples[1]], 5)
        distances_m = np.linalg.norm([*self.positions[samples], *interpolated] - position, axis=1)
        return float(distances_m[distances_m < limit_m].min(initial=np.inf))

    def is_bystander(self, after_s: float, until_s: float, position: FloatArray) -> bool:
        """Return whether the first sample in (`after_s`, `until_s`] has a bystander at `position`.

        The result is False if there is no such sample, or if the subject is about as close.
        """
        sample, end = np.searchsorted(self.times_s, [after_s, until_s], side="right")
        if sample == end:
            return False
        bystander_distances_m = np.linalg.norm(self.bystander_positions[sample] - position, axis=1)
        subject_distance_m = np.linalg.norm(self.positions[sample] - position)
        limit_m = np.fmin(subject_distance_m - _MIN_SEPARATION_M, _MIN_SEPARATION_M)
        return bool((bystander_distances_m < limit_m).any())

    def _find_adjacent_samples(self, time_s: float) -> IntArray:
        next_sample = np.searchsorted(self.times_s, time_s)
        return np.clip([next_sample - 1, next_sample], 0, len(self.times_s) - 1)
