"""The GenICam pixel formats that hold a raw polarization mosaic, and their decoding."""

from collections.abc import Buffer, Callable, Mapping
from functools import cache

import cv2
import numpy as np

from polarrig.utils.arrays import ImageArray

type _Unpacker = Callable[[ImageArray, ImageArray], None]
"""Unpacks bytes of shape (rows, pairs, 3) into an output (rows, pairs, 4) of two uint16 a pair."""

POLARIZED_PREFIXES = ("Polarized", "PolarizeMono")
"""FLIR's and Lucid's names for the formats that only a monochrome polarization sensor has."""
FORMAT_SUFFIXES: Mapping[int, tuple[str, ...]] = {8: ("8",), 12: ("12p", "12Packed", "12", "16")}
"""By bit depth, in order of preference: a packed format needs less of the link's bandwidth."""

_BLOCK_ROW_COUNT = 64
"""All passes over a block of this many rows stay in the processor's cache."""


@cache
def _get_sample_factors(pair_count: int) -> ImageArray:
    return np.tile(np.array([1, 16], np.uint16), pair_count)


def _unpack_lsb_first(packed: ImageArray, output: ImageArray) -> None:
    """Unpack `12p`, in which three bytes are a little-endian integer of two samples."""
    cv2.cvtColor(packed, cv2.COLOR_BGR2BGRA, output)  # The fastest padding to four bytes.
    pairs, samples = output.view("<u4"), output.reshape(len(output), -1).view("<u2")
    pairs <<= 4
    samples *= _get_sample_factors(output.shape[1])


def _unpack_gige(packed: ImageArray, output: ImageArray) -> None:
    """Unpack `12Packed`, whose middle byte holds the low four bits of both samples."""
    first_high, both_low, second_high = cv2.split(packed)
    first_low = both_low * 16
    both_low &= 0xF0
    cv2.merge([first_low, first_high, both_low, second_high], output)


_UNPACKERS: Mapping[str, _Unpacker] = {"12p": _unpack_lsb_first, "12Packed": _unpack_gige}


def decode_mosaic(data: Buffer, suffix: str, size: tuple[int, int]) -> ImageArray:
    """Copy a camera's buffer to a mosaic whose full scale is that of its dtype.

    Args:
        data: The pixels, without row padding. Other data may follow them.
        suffix: The end of the pixel format's name, from `FORMAT_SUFFIXES`.
        size: The width, which is even, and the height.

    Returns:
        An array of shape (height, width): uint8 for 8 bits, and otherwise left-aligned uint16.
    """
    width, height = size
    if suffix not in _UNPACKERS:
        dtype = np.dtype("u1" if suffix == "8" else "<u2")
        samples = np.frombuffer(data, dtype, width * height).reshape(height, width)
        return samples << 4 if suffix == "12" else samples.copy()
    packed = np.frombuffer(data, np.uint8, width * height * 3 // 2).reshape(height, -1, 3)
    output = np.empty((height, width // 2, 4), np.uint8)
    for row in range(0, height, _BLOCK_ROW_COUNT):
        rows = slice(row, row + _BLOCK_ROW_COUNT)
        _UNPACKERS[suffix](packed[rows], output[rows])
    return output.view("<u2").reshape(height, width)
