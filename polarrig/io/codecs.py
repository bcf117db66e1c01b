"""The sample codecs of recordings: JPEG for color, and lossless coding for all other streams."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import cv2
import numpy as np
import zstandard

from polarrig.skeleton import KinectJoint
from polarrig.utils.arrays import FloatArray, ImageArray

StreamKind = Literal["color", "depth", "polarization", "infrared", "body_index", "skeletons"]

JPEG_QUALITY = 90

_LOSSLESS_HEADER = struct.Struct("<HHBBB")
"""Height, width, channel count (0 for a 2D image), bytes per sample, and predictor lag in rows."""
_ZSTD_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, hash_log=6, min_match=7)
"""Matches in sensor noise are accidental, so a minimal match search is faster and smaller."""


@dataclass(frozen=True)
class SampleCodec:
    """An encoder and decoder. Recordings store `name` as the `format` of a sample."""

    name: str
    encode: Callable[[ImageArray], bytes]
    decode: Callable[[memoryview], ImageArray]


def encode_jpeg(image: ImageArray, quality: int = JPEG_QUALITY) -> bytes:
    """Encode an 8-bit gray or BGR `image` as JPEG, with a `quality` from 0 to 100."""
    return cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, quality))[1].tobytes()


def decode_jpeg(data: memoryview, flags: int = cv2.IMREAD_COLOR) -> ImageArray:
    """Decode JPEG `data` with `cv2.IMREAD_*` flags, by default to an 8-bit BGR image."""
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def encode_lossless(image: ImageArray, lag: int = 1) -> bytes:
    """Compress the differences between rows with zstd: PNG's ratio at ten times its speed.

    Args:
        image: Shape (height, width) or (height, width, channels).
        lag: Each row is predicted from the row `lag` above. Use 2 for a polarization mosaic,
            whose polarizer pattern repeats every two rows.

    Raises:
        TypeError: `image` is neither uint8 nor uint16.
    """
    if image.dtype not in (np.uint8, np.uint16):
        raise TypeError(f"Cannot encode an image of dtype {image.dtype}; expected uint8 or uint16.")
    residual = np.empty(image.shape, image.dtype)
    residual[:lag] = image[:lag]
    np.subtract(image[lag:], image[:-lag], out=residual[lag:])
    if image.itemsize == 2:
        # Zigzag coding maps small negative residuals to small values, so most high bytes are 0.
        signed = residual.view(np.int16)
        zigzag = ((signed << 1) ^ (signed >> 15)).view(np.uint16)
        residual = np.stack([zigzag.astype(np.uint8), (zigzag >> 8).astype(np.uint8)])
    height, width, channel_count = (*image.shape, 0)[:3]
    header = _LOSSLESS_HEADER.pack(height, width, channel_count, image.itemsize, lag)
    compressor = zstandard.ZstdCompressor(compression_params=_ZSTD_PARAMETERS)
    return header + compressor.compress(residual.data)


def decode_lossless(data: memoryview) -> ImageArray:
    """Decode the output of `encode_lossless`."""
    height, width, channel_count, itemsize, lag = _LOSSLESS_HEADER.unpack_from(data)
    shape = (height, width, channel_count) if channel_count else (height, width)
    byte_planes = np.frombuffer(zstandard.decompress(data[_LOSSLESS_HEADER.size :]), np.uint8)
    byte_planes = byte_planes.reshape(itemsize, *shape)
    if itemsize == 2:
        zigzag = byte_planes[0] | byte_planes[1].astype(np.uint16) << 8
        image = (zigzag >> 1) ^ -(zigzag & 1)
    else:
        image = byte_planes[0].copy()
    for row in range(lag, height):  # Several times faster than np.cumsum along axis 0.
        image[row] += image[row - lag]
    return image


def encode_skeletons(skeletons: FloatArray) -> bytes:
    """Encode Kinect `skeletons`, shape (people, 25, 4), as little-endian float32."""
    return np.asarray(skeletons, "<f4").tobytes()


def decode_skeletons(data: memoryview) -> FloatArray:
    """Decode the output of `encode_skeletons` to float64."""
    return np.frombuffer(data, "<f4").reshape(-1, len(KinectJoint), 4).astype(float)


_LOSSLESS = SampleCodec("row-delta-zstd", encode_lossless, decode_lossless)

CODECS: dict[StreamKind, SampleCodec] = {
    "color": SampleCodec("jpeg", encode_jpeg, decode_jpeg),
    "depth": _LOSSLESS,
    "polarization": SampleCodec(_LOSSLESS.name, partial(encode_lossless, lag=2), decode_lossless),
    "infrared": _LOSSLESS,
    "body_index": _LOSSLESS,
    "skeletons": SampleCodec("float32", encode_skeletons, decode_skeletons),
}
