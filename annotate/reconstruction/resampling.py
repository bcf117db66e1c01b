"""Interpolation of a sensor's samples from its exposure times to nearby frame times."""

import numpy as np

from polarrig.utils.arrays import FloatArray

_MAX_INTERPOLATION_GAP_S = 0.11


def resample_to_times(
    values: FloatArray, times_s: FloatArray, target_times_s: FloatArray, max_step: float
) -> FloatArray:
    """Interpolate each sample linearly towards the adjacent sample on its target time's side.

    A value is unchanged if that sample is missing, too distant in time, or an outlier.

    Args:
        values: Shape (frames, points, dimensions).
        times_s: The time of each sample, shape (frames,), in ascending order.
        target_times_s: Shape (frames,).
        max_step: The distance between adjacent values, in their unit, from which one of them
            counts as an outlier.
    """
    next_indices = np.searchsorted(times_s, times_s, side="right")
    previous_indices = np.searchsorted(times_s, times_s, side="left") - 1
    neighbors = np.where(target_times_s > times_s, next_indices, previous_indices)
    neighbors = neighbors.clip(0, len(times_s) - 1)
    gaps_s = times_s[neighbors] - times_s
    is_usable = (gaps_s != 0) & (np.abs(gaps_s) <= _MAX_INTERPOLATION_GAP_S)
    weights = np.divide(
        target_times_s - times_s, gaps_s, out=np.zeros(len(gaps_s)), where=is_usable
    )
    steps = values[neighbors] - values
    is_plausible = np.linalg.norm(steps, axis=-1, keepdims=True) < max_step
    return values + weights[:, None, None] * np.where(is_plausible, steps, 0)
