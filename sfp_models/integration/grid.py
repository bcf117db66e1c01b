"""Sparse finite differences over the pixels of a mask, which are indexed in row-major order."""

import numpy as np
from scipy import sparse

from polarrig.utils.arrays import BoolArray, FloatArray, IntArray


def find_neighbor_pairs(mask: BoolArray, axis: int) -> tuple[IntArray, IntArray]:
    """Find the pairs of adjacent pixels that are both in `mask`.

    Returns:
        The indices of pixels, and of the pixel below (`axis` 0) or right of (`axis` 1) each.
    """
    indices = np.moveaxis(np.where(mask, mask.cumsum().reshape(mask.shape) - 1, -1), axis, 0)
    is_pair = (indices[:-1] >= 0) & (indices[1:] >= 0)
    return indices[:-1][is_pair], indices[1:][is_pair]


def build_difference_matrix(
    pixel_count: int,
    start: IntArray,
    end: IntArray,
    start_weights: FloatArray | float = 1.0,
    end_weights: FloatArray | float = 1.0,
) -> sparse.csr_array:
    """Build the matrix that maps x to `end_weights * x[end] - start_weights * x[start]`.

    Returns:
        A matrix of shape (len(start), pixel_count).
    """
    ones, rows = np.ones(len(start)), np.tile(np.arange(len(start)), 2)
    values = np.r_[-start_weights * ones, end_weights * ones]
    return sparse.csr_array((values, (rows, np.r_[start, end])), shape=(len(start), pixel_count))
