"""Selection of the cameras' time offsets from the costs of each pair of cameras.

The costs may come from a board or from people. A camera's offset is the time to add to its
timestamps, so a camera that started late has a positive one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np

from polarrig.utils.arrays import FloatArray, IntArray

_MAX_NEIGHBOR_COUNT = 4
"""A camera is compared with this many others on each side, which keeps the cost linear."""
_MAX_START_COUNT = 4
_MAX_SWEEP_COUNT = 5
_PRIOR_WEIGHT_FRACTION = 0.15
"""The weight of the typical error in each cost, relative to the weight of a full overlap."""
_MIN_OVERLAP_FRACTION = 0.1
_EQUIVALENT_GAIN_FRACTION = 0.85
"""An offset with this fraction of the best one's gain cannot be ruled out."""
_BARRIER_GAIN_FRACTION = 0.6
"""Two minima are distinct if the gain falls below this fraction between them."""
_MIN_GAIN_M = 0.002
_SAME_START_STEP_COUNT = 3
_MAX_PEAK_STEP_COUNT = 10


@dataclass(frozen=True, eq=False)
class OffsetCurve:
    """How well two cameras agree, as a function of the second one's offset from the first."""

    offsets_s: FloatArray
    """Ascending, shape (offsets,)."""
    gains_m: FloatArray
    """The typical error minus the error at each offset."""

    @classmethod
    def from_errors(cls, offsets_s: FloatArray, errors_m: FloatArray, weights: FloatArray) -> Self:
        """Build a curve from each offset's mean error and the total weight of its samples.

        A short overlap more easily agrees by chance, so its gain is shrunk towards 0.
        """
        fractions = weights / max(weights.max(initial=0), 1e-12)
        is_valid = (fractions > _MIN_OVERLAP_FRACTION) & np.isfinite(errors_m)
        if not is_valid.any():
            return cls(np.zeros(1), np.zeros(1))
        gains_m = np.where(is_valid, np.median(errors_m[is_valid]) - errors_m, 0)
        return cls(offsets_s, gains_m * fractions / (fractions + _PRIOR_WEIGHT_FRACTION))

    def interpolate_gains_m(self, offsets_s: FloatArray) -> FloatArray:
        """Return the gains at `offsets_s`, which are 0 where the cameras do not overlap."""
        return np.interp(offsets_s, self.offsets_s, self.gains_m, left=0, right=0)


@dataclass(frozen=True, eq=False)
class OffsetSelection:
    """Offsets at the resolution of the curves."""

    offsets_s: FloatArray
    """Shape (cameras,). The first is 0. All are 0 unless others are clearly better."""
    alternatives_s: dict[int, float]
    """By camera index, a change of its offset that fits about as well."""


def select_time_offsets(
    camera_count: int, compute_curve: Callable[[int, int], OffsetCurve], step_s: float
) -> OffsetSelection:
    """Find the offsets with the greatest total gain, by coordinate ascent from several starts.

    Args:
        camera_count: The number of cameras.
        compute_curve: Returns the curve of two camera indices.
        step_s: The resolution of the result.
    """
    curves = {
        (first, second): compute_curve(first, second)
        for first, second in combinations(range(camera_count), 2)
        if min(second - first, camera_count - second + first) <= _MAX_NEIGHBOR_COUNT
    }
    radius_s = 2 * max((np.abs(c.offsets_s).max() for c in curves.values()), default=0)
    step_count = int(radius_s / step_s) + 1
    search = _OffsetSearch(curves, step_s * np.arange(-step_count, step_count + 1))
    cameras = np.arange(camera_count)
    starts = [np.roll(cameras, -first) for first in cameras[:_MAX_START_COUNT]]
    offsets_s = max(map(search.find_offsets_s, starts), key=search.compute_total_gain_m)
    zeros = np.zeros(camera_count)
    if search.compute_total_gain_m(offsets_s) < _MIN_GAIN_M:
        return OffsetSelection(zeros, {})

    # Periodic motion fits as well a period later, so a camera stays with the majority if it can.
    tolerance_s, alternatives_s = _SAME_START_STEP_COUNT * step_s, {}
    is_together = np.abs(offsets_s[:, None] - offsets_s) <= tolerance_s
    majority = is_together.sum(axis=1).argmax()
    for camera in cameras[~is_together[majority]]:
        if len(changes_s := search.list_equivalent_changes_s(offsets_s, camera)):
            gaps_s = np.abs(offsets_s[camera] + changes_s - offsets_s[majority])
            if gaps_s.min() <= tolerance_s:
                offsets_s[camera] += changes_s[gaps_s.argmin()]
            else:
                alternatives_s[int(camera)] = float(changes_s[np.abs(changes_s).argmin()])
    min_gain_m = _EQUIVALENT_GAIN_FRACTION * search.compute_total_gain_m(offsets_s)
    if (
        search.compute_total_gain_m(zeros) > min_gain_m
        and np.ptp(offsets_s) < _MAX_PEAK_STEP_COUNT * step_s
    ):
        return OffsetSelection(zeros, {})
    return OffsetSelection(offsets_s - offsets_s[0], alternatives_s)


@dataclass(frozen=True, eq=False)
class _OffsetSearch:
    curves: dict[tuple[int, int], OffsetCurve]
    changes_s: FloatArray
    """The candidate changes of one camera's offset."""

    def compute_total_gain_m(self, offsets_s: FloatArray) -> float:
        return float(
            sum(
                curve.interpolate_gains_m(offsets_s[second] - offsets_s[first])
                for (first, second), curve in self.curves.items()
            )
        )

    def compute_camera_gains_m(self, offsets_s: FloatArray, camera: int) -> FloatArray:
        """Return the gain of each of `changes_s`, against the cameras whose offset is not NaN."""
        candidates_s = np.nan_to_num(offsets_s[camera]) + self.changes_s
        gains_m = np.zeros(len(candidates_s))
        for (first, second), curve in self.curves.items():
            if camera == second and np.isfinite(offsets_s[first]):
                gains_m += curve.interpolate_gains_m(candidates_s - offsets_s[first])
            elif camera == first and np.isfinite(offsets_s[second]):
                gains_m += curve.interpolate_gains_m(offsets_s[second] - candidates_s)
        return gains_m - 1e-9 * np.abs(self.changes_s)  # Without evidence, nothing changes.

    def find_offsets_s(self, order: IntArray) -> FloatArray:
        """Add the cameras in `order`, and then improve each in turn."""
        offsets_s = np.full(len(order), np.nan)
        for _ in range(_MAX_SWEEP_COUNT):
            previous_s = offsets_s.copy()
            for camera in order:
                change_s = self.changes_s[self.compute_camera_gains_m(offsets_s, camera).argmax()]
                offsets_s[camera] = np.nan_to_num(offsets_s[camera]) + change_s
            if np.array_equal(offsets_s, previous_s):
                break
        return offsets_s

    def list_equivalent_changes_s(self, offsets_s: FloatArray, camera: int) -> FloatArray:
        """Return the changes that fit about as well, outside the current offset's own peak."""
        gains_m, center = self.compute_camera_gains_m(offsets_s, camera), len(self.changes_s) // 2
        if gains_m[center] < _MIN_GAIN_M:
            return np.zeros(0)
        peak_indices = np.cumsum(gains_m < _BARRIER_GAIN_FRACTION * gains_m[center])
        is_equivalent = gains_m > _EQUIVALENT_GAIN_FRACTION * gains_m[center]
        return self.changes_s[is_equivalent & (peak_indices != peak_indices[center])]
