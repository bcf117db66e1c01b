"""Detection of interference between time-of-flight cameras, from one camera's depth alone.

Interference makes the depth of static surfaces wander or drop out, across most of the image's
width. A person changes the depth by far more, or in a narrow part of the image. A camera that is
bumped changes it only once.
"""

from collections import deque

import numpy as np

from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

_BAND_COUNT = 8
_BLOCK_SIDE = 4
_GRID_SHAPE = (24, 4 * _BAND_COUNT)
"""Rows and columns of blocks."""
_LAGS = (2, 5, 20)
"""In samples. The beat between two cameras has a period from under a second to a minute."""
_MIN_CHANGE_MM, _MIN_RELATIVE_CHANGE, _MAX_CHANGE_MM = 6, 0.003, 150
_MIN_BLOCK_FRACTION = 0.15
_MIN_BAND_COUNT = 5


class InterferenceDetector:
    """Compares each depth image with earlier ones. It expects about five images a second."""

    def __init__(self) -> None:
        self._history: deque[FloatArray] = deque(maxlen=2 * max(_LAGS) + 1)

    def check_image(self, depth_mm: ImageArray) -> bool:
        """Add a depth image of shape (height, width), and return whether it is disturbed."""
        history = self._history
        history.append(_sample_blocks(depth_mm))
        for lag in (lag for lag in _LAGS if 2 * lag < len(history)):
            first, second, third = history[-1 - 2 * lag], history[-1 - lag], history[-1]
            disturbed = _find_changed_blocks(first, second) & _find_changed_blocks(second, third)
            has_depth = _find_dense_blocks(first + second + third)
            disturbed_counts, counts = (
                mask.reshape(len(mask), _BAND_COUNT, -1).sum(axis=(0, 2))
                for mask in (disturbed, has_depth)
            )
            if (disturbed_counts > 1 + _MIN_BLOCK_FRACTION * counts).sum() >= _MIN_BAND_COUNT:
                return True
        return False


def _sample_blocks(depth_mm: ImageArray) -> FloatArray:
    """Return evenly spaced pixels, shape (*_GRID_SHAPE, pixels in a block)."""
    rows, columns = (
        np.linspace(0, size - 1, count * _BLOCK_SIDE).astype(int)
        for size, count in zip(depth_mm.shape, _GRID_SHAPE, strict=True)
    )
    samples = depth_mm[np.ix_(rows, columns)].astype(np.float32)
    blocks = samples.reshape(_GRID_SHAPE[0], _BLOCK_SIDE, _GRID_SHAPE[1], _BLOCK_SIDE)
    return blocks.swapaxes(1, 2).reshape(*_GRID_SHAPE, -1)


def _find_dense_blocks(blocks: FloatArray) -> BoolArray:
    return (blocks > 0).mean(axis=-1) >= 0.75


def _find_changed_blocks(before: FloatArray, after: FloatArray) -> BoolArray:
    """Return the blocks whose pixels shift together by a small amount, or vanish or reappear."""
    changes_mm = np.where((before > 0) & (after > 0), after - before, 0)
    min_changes_mm = np.maximum(_MIN_CHANGE_MM, _MIN_RELATIVE_CHANGE * before)
    is_small = (np.abs(changes_mm) > min_changes_mm) & (np.abs(changes_mm) < _MAX_CHANGE_MM)
    has_shifted = np.abs((np.sign(changes_mm) * is_small).mean(axis=-1)) > 0.6
    return has_shifted | (np.abs((after > 0).mean(axis=-1) - (before > 0).mean(axis=-1)) > 0.6)
