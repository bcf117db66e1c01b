"""SVG path data for plots over a take. Both axes span 0 to 100, and the page scales them."""

import numpy as np

from polarrig.utils.arrays import BoolArray, FloatArray

_MAX_TICK_COUNT = 8


def build_area_path(values: FloatArray, max_value: float, column_count: int = 600) -> str:
    """Return the path of the area under per-frame values.

    Args:
        values: Shape (frames,). NaN is drawn as 0.
        max_value: The value at the top of the plot, to which larger values are clipped.
        column_count: The horizontal resolution. Each column shows the maximum of its frames.
    """
    starts = np.unique(np.arange(column_count) * len(values) // column_count)
    heights = np.maximum.reduceat(np.nan_to_num(values), starts).clip(0, max_value) / max_value
    ends = np.r_[starts[1:], len(values)] / len(values)
    corners = zip((100 * ends).tolist(), (100 - 100 * heights).tolist(), strict=True)
    steps = (f"V{y:.0f}H{x:.2f}" for x, y in corners)
    return f"M0 100{''.join(steps)}V100Z"


def build_bands_path(mask: BoolArray) -> str:
    """Return the path of a full-height band over each run of true frames in `mask`."""
    edges = np.flatnonzero(np.diff(np.r_[False, mask, False])) * 100 / len(mask)
    return "".join(f"M{start:.2f} 0V100H{end:.2f}V0Z" for start, end in edges.reshape(-1, 2))


def choose_frame_ticks(frame_count: int) -> range:
    """Return up to eight frame indices from 0, spaced by 1, 2 or 5 times a power of ten."""
    steps = np.outer(10 ** np.arange(9), [1, 2, 5]).ravel()
    return range(0, frame_count, steps[np.searchsorted(steps, frame_count / _MAX_TICK_COUNT)])
