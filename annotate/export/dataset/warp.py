"""Bilinear resampling for smooth warps, more than twice as fast as `cv2.remap`.

Under lens distortion, long runs of consecutive output pixels read consecutive source pixels. A run
needs no per-pixel index lookup, so it compiles to vector instructions.
"""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numba import njit

from polarrig.utils.arrays import FloatArray, ImageArray, IntArray

_SUBPIXEL_STEPS = 128
"""Source positions are rounded to 1/128 of a pixel."""
_VECTOR_WIDTH = 16


@dataclass(frozen=True, eq=False)
class BilinearWarp:
    """A precomputed warp for images of one shape. A sample is one channel of one pixel."""

    runs: IntArray
    """Rows of (output start, source start, length), counted in samples."""
    x_weights: IntArray
    """For each output sample, the weight of the right neighbour, in subpixel steps."""
    y_weights: IntArray
    """For each output sample, the weight of the lower neighbour, in subpixel steps."""

    @classmethod
    def from_source_positions(cls, positions: FloatArray, channel_count: int) -> Self:
        """Precompute a warp. Positions outside the image are clamped to its border.

        Args:
            positions: The source (x, y) of each output pixel, shape (height, width, 2).
            channel_count: The number of channels in the images to warp.
        """
        height, width, _ = positions.shape
        columns, x_weights = _split_subpixel_positions(positions[..., 0], width)
        rows, y_weights = _split_subpixel_positions(positions[..., 1], height)
        source_indices = (rows * width + columns).ravel()
        pixel_count = len(source_indices)
        starts = np.flatnonzero(np.diff(source_indices, prepend=-2) != 1)
        source_starts = source_indices[starts]
        # Pad each run to whole vectors, which is faster. The next run overwrites the padding.
        lengths = np.diff(starts, append=pixel_count) * channel_count
        padded_lengths = -(-lengths // _VECTOR_WIDTH) * _VECTOR_WIDTH
        max_lengths = (pixel_count - np.maximum(starts, source_starts + width + 1)) * channel_count
        runs = [
            starts * channel_count,
            source_starts * channel_count,
            np.minimum(padded_lengths, max_lengths),
        ]
        weights = (cv2.merge([plane] * channel_count).ravel() for plane in (x_weights, y_weights))
        return cls(np.column_stack(runs), *weights)

    def __call__(self, image: ImageArray, out: ImageArray | None = None) -> ImageArray:
        """Warp an integer `image`, writing to the contiguous array `out` if it is given.

        Raises:
            ValueError: `image` does not have the size that the warp was computed for.
        """
        if image.size != len(self.x_weights):
            raise ValueError(
                f"An image of shape {image.shape} has {image.size} samples; "
                f"expected {len(self.x_weights)}."
            )
        out = np.empty(image.shape, image.dtype) if out is None else out
        strides = image[0, 0].size, image[0].size
        _interpolate_runs(
            image.ravel(), out.ravel(), self.runs, self.x_weights, self.y_weights, *strides
        )
        return out


def _split_subpixel_positions(positions: FloatArray, length: int) -> tuple[IntArray, IntArray]:
    """Split positions along one axis into a pixel index and an offset in subpixel steps."""
    max_steps = (length - 1) * _SUBPIXEL_STEPS
    steps = np.rint(positions * _SUBPIXEL_STEPS).clip(0, max_steps).astype(np.int32)
    indices = np.minimum(steps // _SUBPIXEL_STEPS, length - 2)
    return indices, (steps - indices * _SUBPIXEL_STEPS).astype(np.uint8)


@njit(cache=True, nogil=True, fastmath=True)
def _interpolate_runs(
    source: ImageArray,
    out: ImageArray,
    runs: IntArray,
    x_weights: IntArray,
    y_weights: IntArray,
    pixel_stride: int,
    row_stride: int,
) -> None:
    # The compiler vectorizes the inner loop only with unsigned indices and 32-bit floats.
    right, below = np.uint64(pixel_stride), np.uint64(row_stride)
    step = np.float32(1 / _SUBPIXEL_STEPS)
    for run in range(len(runs)):
        start, source_start = np.uint64(runs[run, 0]), np.uint64(runs[run, 1])
        for offset in range(np.uint64(runs[run, 2])):
            x, y = x_weights[start + offset] * step, y_weights[start + offset] * step
            index = source_start + offset
            upper, lower = np.float32(source[index]), np.float32(source[index + below])
            upper += (np.float32(source[index + right]) - upper) * x
            lower += (np.float32(source[index + below + right]) - lower) * x
            out[start + offset] = np.int32(upper + (lower - upper) * y + np.float32(0.5))
