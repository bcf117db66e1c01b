"""Convert frame timestamps to the times and frame rates that motion formats store."""

import numpy as np

from polarrig.take import estimate_period_ns
from polarrig.utils.arrays import FloatArray, IntArray

PERIOD_TOLERANCE = 0.01
"""A sample within this fraction of a period from a frame counts as that frame."""
_MAX_JITTER_FRACTION = 0.25


def compute_relative_times_s(times_ns: IntArray) -> FloatArray:
    """Return each frame's time in seconds since the first frame."""
    return (times_ns - times_ns[0]) / 1e9


def estimate_fps(times_ns: IntArray) -> float:
    """Estimate the frame rate, rounded to three decimal places."""
    return round(1e9 / estimate_period_ns(times_ns), 3)


def compute_sample_times_s(duration_s: float, fps: float) -> FloatArray:
    """Return the multiples of the period from 0 to `duration_s`."""
    return np.arange(int(duration_s * fps + PERIOD_TOLERANCE) + 1) / fps


def select_uniform_times(times_ns: IntArray) -> tuple[FloatArray, float]:
    """Select the samples for a format that stores one rate and no timestamps.

    Frames that are within a quarter of a period of a uniform grid are kept as they are, and a
    dropped frame gets a sample too. A variable rate is resampled.

    Returns:
        The samples' times in seconds since the first frame, and their rate.
    """
    times_s, fps = compute_relative_times_s(times_ns), estimate_fps(times_ns)
    steps = np.round(np.diff(times_s) * fps)
    if len(steps) and steps.all():
        indices = np.append(0, steps.cumsum())
        mean_fps = indices[-1] / times_s[-1]
        if np.abs(times_s * mean_fps - indices).max() < _MAX_JITTER_FRACTION:
            return np.interp(np.arange(indices[-1] + 1), indices, times_s), round(mean_fps, 3)
    return compute_sample_times_s(times_s[-1], fps), fps
