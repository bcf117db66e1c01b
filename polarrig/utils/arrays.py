"""Type aliases for the arrays that cross interfaces, and small general operations on arrays.

The aliases state only the element kind. Docstrings name the axes, and NaN marks a missing value.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[Any]
type IntArray = NDArray[Any]
type BoolArray = NDArray[Any]
type ImageArray = NDArray[Any]
"""Shape (height, width) or (height, width, channels). Color is 8-bit BGR, as in OpenCV."""


def compute_finite_median(
    values: FloatArray, axis: int | tuple[int, ...] | None = None
) -> FloatArray:
    """Return the median of the finite `values` along `axis`, or NaN where there are none.

    Unlike `np.nanmedian`, this does not warn about all-NaN slices, which are common here.
    """
    return np.ma.filled(np.ma.median(np.ma.masked_invalid(values), axis=axis), np.nan)


def sample_evenly(values: NDArray[Any], max_count: int) -> NDArray[Any]:
    """Return at most `max_count` evenly spaced elements of the first axis of `values`."""
    positions = np.linspace(0, len(values) - 1, min(len(values), max_count))
    return values[positions.round().astype(int)]
