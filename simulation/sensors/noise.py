"""Precomputed noise, because generating random numbers per frame costs more than rendering."""

from typing import Self

import numpy as np

from polarrig.utils.arrays import FloatArray

_OFFSET_COUNT = 2**20
"""The number of values that a pool holds beyond one image."""


class NoisePool:
    """A long array of random values, from which noise images are sliced at random offsets.

    In each constructor, `size` is the number of values in the largest image to be sampled.
    """

    def __init__(self, values: FloatArray, rng: np.random.Generator) -> None:
        self._values, self._rng = values, rng

    @classmethod
    def from_standard_normal(cls, size: int, rng: np.random.Generator) -> Self:
        """Create a pool of float32 values with mean 0 and standard deviation 1."""
        return cls(rng.standard_normal(size + _OFFSET_COUNT, np.float32), rng)

    @classmethod
    def from_uniform(cls, size: int, rng: np.random.Generator) -> Self:
        """Create a pool of float32 values that are uniform in [0, 1)."""
        return cls(rng.random(size + _OFFSET_COUNT, np.float32), rng)

    @classmethod
    def from_integers(cls, size: int, upper_bound: int, rng: np.random.Generator) -> Self:
        """Create a pool of uint8 values that are uniform in [0, `upper_bound`)."""
        return cls(rng.integers(0, upper_bound, size + _OFFSET_COUNT, np.uint8), rng)

    def sample_image(self, shape: tuple[int, ...]) -> FloatArray:
        """Return a noise image. It is a view of the pool, so the caller must not modify it."""
        size = int(np.prod(shape))
        start = self._rng.integers(len(self._values) - size)
        return self._values[start : start + size].reshape(shape)
