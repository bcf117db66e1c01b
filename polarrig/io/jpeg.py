"""JPEG decoding that reports corruption, where OpenCV returns a garbled image."""

import re

from polarrig.utils.arrays import ImageArray

JPEG_SIGNATURE = b"\xff\xd8"
EXIF_SIGNATURE = b"Exif\0"

_MAX_PIXELS = 2**30
_CORRUPTION_MESSAGE = re.compile("Corrupt JPEG data|Premature end")
_PADDING_MESSAGE = re.compile(r"data: \d extraneous bytes")
"""Many webcams write a few spare bytes before a marker."""
_HUFFMAN_TABLE_MARKER, _SCAN_MARKER, _END_OF_IMAGE = 0xC4, 0xDA, b"\xff\xd9"
_STANDARD_AC_CODE_COUNTS = bytes([0, 2, 1, 3, 3, 2, 4, 3, 5, 5, 4, 4, 0, 0, 1, 125])
"""The number of codes of each length in the standard's luminance AC table."""
_ZEROED_BLOCK = bytes(32)
_TAIL_BYTES, _MAX_BLANK_BYTE_VALUES = 256, 32
"""The end of a blank image's scan repeats a few bytes."""


def decode_checked_jpeg(data: bytes, reduction: int = 1) -> ImageArray | None:
    """Check a JPEG file for corruption, and decode it without applying its EXIF orientation.

    Args:
        data: The file's contents.
        reduction: Divides the width and height: 1, 2, 4 or 8. A smaller image is checked as
            thoroughly, in less time.

    Returns:
        8-bit BGR pixels. None if the file is irregular in a way that does not imply corruption,
        so that a lenient decoder must decide.

    Raises:
        ValueError: The compressed data is corrupt or truncated.
    """
    import simplejpeg  # Capture nodes do not have it installed.

    if _has_zeroed_block(data):
        raise ValueError("The JPEG data contains a block of zeros.")
    try:
        height, width, *_ = simplejpeg.decode_jpeg_header(data)
        if height * width > _MAX_PIXELS:
            return None
        return simplejpeg.decode_jpeg(
            data, "BGR", min_height=-(-height // reduction), min_width=-(-width // reduction)
        )
    except ValueError as error:
        if _CORRUPTION_MESSAGE.search(str(error)) and not _PADDING_MESSAGE.search(str(error)):
            raise
        return None


def is_plausible_jpeg(data: bytes) -> bool:
    """Return True if `data` is neither truncated, zeroed nor blank, without decoding it."""
    has_detail = len(set(data[-_TAIL_BYTES:])) > _MAX_BLANK_BYTE_VALUES
    return data.endswith(_END_OF_IMAGE) and has_detail and not _has_zeroed_block(data)


def _has_zeroed_block(data: bytes) -> bool:
    """Return whether a scan with the standard Huffman tables contains a run of zero bytes.

    Zeros are valid codes, so a decoder may resynchronize after them and report nothing. With the
    standard tables no real image encodes to such a run. With optimized tables, a flat area does.
    """
    offset, tables = len(JPEG_SIGNATURE), b""
    while (marker := data[offset : offset + 2]) != bytes([0xFF, _SCAN_MARKER]):
        if not marker.startswith(b"\xff"):
            return False
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if marker == bytes([0xFF, _HUFFMAN_TABLE_MARKER]):
            tables += data[offset:end]
        offset = end
    if tables and _STANDARD_AC_CODE_COUNTS not in tables:  # Motion JPEG implies standard tables.
        return False
    if data.find(_ZEROED_BLOCK, offset) < 0:
        return False
    return _ZEROED_BLOCK in data[offset:].partition(_END_OF_IMAGE)[0].rstrip(b"\0")
