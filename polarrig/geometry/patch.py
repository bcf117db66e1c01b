"""A compact representation of images that are zero outside a bounding box."""

from dataclasses import dataclass
from functools import cached_property, reduce

import cv2
import numpy as np

from polarrig.utils.arrays import BoolArray, ImageArray


@dataclass(frozen=True, eq=False)
class ImagePatch:
    """A rectangular region of an image whose other pixels are all 0.

    Attributes:
        values: The region, shape (height, width, ...). It can be empty if the image is all 0.
        left: Column of the region's first pixel in the full image.
        top: Row of the region's first pixel in the full image.
    """

    values: ImageArray
    left: int = 0
    top: int = 0

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """Left, right, top and bottom in the full image. Right and bottom are exclusive."""
        height, width = self.values.shape[:2]
        return int(self.left), int(self.left + width), int(self.top), int(self.top + height)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that select the patch from the full image."""
        left, right, top, bottom = self.bounds
        return slice(top, bottom), slice(left, right)

    @cached_property
    def nonzero_mask(self) -> BoolArray:
        """Mask of the pixels with any nonzero channel, shape (height, width)."""
        if self.values.ndim == 2:
            return np.ascontiguousarray(self.values, bool)
        return reduce(np.logical_or, np.moveaxis(self.values != 0, -1, 0))

    def extract_region(self, left: int, top: int, width: int, height: int) -> ImageArray:
        """Return a copy of any box of the full image, with 0 outside the patch."""
        region = np.zeros((height, width, *self.values.shape[2:]), self.values.dtype)
        row_offset, column_offset = self.top - top, self.left - left
        source = self.values[max(-row_offset, 0) :, max(-column_offset, 0) :]
        target = region[max(row_offset, 0) :, max(column_offset, 0) :]
        target = target[: source.shape[0], : source.shape[1]]
        target[:] = source[: target.shape[0], : target.shape[1]]
        return region

    def full(self, size: tuple[int, int]) -> ImageArray:
        """Return the full image, given its `size` as (width, height)."""
        return self.extract_region(0, 0, *size)

    def crop_to_content(self, size: tuple[int, int], margin: int = 0) -> "ImagePatch":
        """Return the patch of the nonzero pixels' bounding box, or an empty patch.

        Args:
            size: Width and height of the full image, to which the box is clipped.
            margin: Pixels to add on each side of the box.
        """
        if not self.nonzero_mask.any():
            return ImagePatch(self.values[:0, :0])
        x, y, width, height = cv2.boundingRect(self.nonzero_mask.view(np.uint8))
        content_start = np.array([self.left + x, self.top + y])
        left, top = (content_start - margin).clip(0)
        right, bottom = (content_start + margin + (width, height)).clip(0, size)
        values = self.extract_region(left, top, right - left, bottom - top)
        return ImagePatch(values, int(left), int(top))
