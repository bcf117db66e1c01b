"""PNG files, through ISA-L instead of OpenCV's zlib.

Encoding is five times as fast as OpenCV's, and decoding is twice as fast.
"""

import struct
from collections.abc import Iterator

import cv2
import numba
import numpy as np
from isal import isal_zlib

from polarrig.utils.arrays import ImageArray

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_SUB_FILTER, _UP_FILTER = 1, 2
"""The filter types that store each byte's difference from the pixel to the left, and above."""
_GRAYSCALE_HEADER = struct.Struct(">IIB4x")
"""Width, height and bit depth. The zeros that follow mean grayscale without interlacing."""
_RGB_COLOR_TYPE = 2
_MAX_PIXELS = 2**28


def encode_png(image: ImageArray) -> bytes:
    """Encode an 8-bit or 16-bit `image`, gray or BGR, as a standard PNG file."""
    height, width = image.shape[:2]
    is_color = image.ndim == 3
    if is_color:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB).reshape(height, -1)
    header = struct.pack(">IIBB3x", width, height, 8 * image.itemsize, _RGB_COLOR_TYPE * is_color)
    row_bytes = np.ascontiguousarray(image, image.dtype.newbyteorder(">")).view(np.uint8)
    scanlines = np.empty((height, 1 + row_bytes.shape[1]), np.uint8)
    scanlines[:, 0], scanlines[0, 1:] = _UP_FILTER, row_bytes[0]
    np.subtract(row_bytes[1:], row_bytes[:-1], out=scanlines[1:, 1:])
    return b"".join(
        [
            _SIGNATURE,
            _encode_chunk(b"IHDR", header),
            _encode_chunk(b"IDAT", isal_zlib.compress(scanlines.data, 1)),
            _encode_chunk(b"IEND", b""),
        ]
    )


def decode_png(data: bytes) -> ImageArray | None:
    """Decode an 8-bit or 16-bit grayscale PNG file as `encode_png` and OpenCV write it.

    Returns:
        The image, shape (height, width). None for any other or damaged file, so that a general
        decoder must decide.
    """
    chunks = list(_iterate_intact_chunks(data))
    chunk_types = [chunk_type for chunk_type, _ in chunks]
    if chunk_types != [b"IHDR", *[b"IDAT"] * (len(chunks) - 2), b"IEND"]:
        return None
    try:
        width, height, bit_depth = _GRAYSCALE_HEADER.unpack(header := chunks[0][1])
        if any(header[-4:]) or bit_depth not in (8, 16) or not 0 < width * height <= _MAX_PIXELS:
            return None
        dtype = np.dtype(f">u{bit_depth // 8}")
        row_size = 1 + width * dtype.itemsize
        compressed = b"".join(contents for _, contents in chunks[1:])
        inflated = isal_zlib.decompressobj().decompress(compressed, height * row_size + 1)
        scanlines = np.frombuffer(inflated, np.uint8).reshape(height, row_size)
    except (struct.error, isal_zlib.error, ValueError):  # type: ignore[misc]
        return None
    if not set(scanlines[:, 0].tolist()) <= {_SUB_FILTER, _UP_FILTER}:
        return None
    return _undo_filters(scanlines, dtype.itemsize).view(dtype).astype(dtype.char, copy=False)


def _iterate_intact_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's type and contents, up to the first one with a wrong checksum."""
    offset = len(_SIGNATURE) if data.startswith(_SIGNATURE) else len(data)
    while offset < len(data):
        end = offset + 8 + int.from_bytes(data[offset : offset + 4])
        body = memoryview(data)[offset + 4 : end]
        if isal_zlib.crc32(body).to_bytes(4) != data[end : end + 4]:
            return
        yield bytes(body[:4]), body[4:]
        offset = end + 4


@numba.njit(cache=True)
def _undo_filters(scanlines: ImageArray, sample_size: int) -> ImageArray:
    """Return the big-endian bytes of rows that each have the sub or the up filter."""
    rows = np.zeros((len(scanlines) + 1, scanlines.shape[1] - 1), np.uint8)
    for y in range(len(scanlines)):
        differences, above, row = scanlines[y, 1:], rows[y], rows[y + 1]
        high = low = 0
        if scanlines[y, 0] == _UP_FILTER:
            for x in range(len(row)):
                row[x] = above[x] + differences[x]
        elif sample_size == 1:
            for x in range(len(row)):
                row[x] = low = low + differences[x]
        else:
            for x in range(len(row) // 2):
                row[2 * x] = high = high + differences[2 * x]
                row[2 * x + 1] = low = low + differences[2 * x + 1]
    return rows[1:]


def _encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    body = chunk_type + data
    return len(data).to_bytes(4) + body + isal_zlib.crc32(body).to_bytes(4)
