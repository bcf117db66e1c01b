"""Exact solution of a mesh's sparse systems that differ only in their diagonal."""

import numpy as np
from scipy import sparse
from scipy.linalg import solveh_banded
from scipy.sparse.csgraph import reverse_cuthill_mckee

from polarrig.utils.arrays import FloatArray


class BandedMatrix:
    """A symmetric matrix, reordered into a band. A body's Laplacian has a narrow one."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        self._order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
        lower = sparse.tril(matrix[self._order][:, self._order])
        offsets = lower.row - lower.col
        self._bands = np.zeros((offsets.max() + 1, len(self._order)), np.float32, order="F")
        self._bands[offsets, lower.col] = lower.data

    def solve_with_diagonal(self, diagonal: FloatArray, right_hand_sides: FloatArray) -> FloatArray:
        """Add `diagonal` (n,), which must make it positive definite, and solve for (n, columns)."""
        bands, solutions = self._bands.copy("F"), np.empty_like(right_hand_sides)
        bands[0] += diagonal[self._order]
        reordered = right_hand_sides[self._order].astype(np.float32)
        solutions[self._order] = solveh_banded(
            bands, reordered, overwrite_ab=True, lower=True, check_finite=False
        )
        return solutions
