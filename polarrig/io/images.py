"""Reading and encoding image files.

Images pass through byte buffers, because OpenCV's file functions fail on non-ASCII paths on
Windows.
"""

import sys
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np

from polarrig.errors import PolarrigError, UnreadableImage, make_unavailable_input_error
from polarrig.io.jpeg import EXIF_SIGNATURE, JPEG_SIGNATURE, decode_checked_jpeg
from polarrig.utils.arrays import ImageArray
from polarrig.utils.files import open_input_file

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm"})
MAX_IMAGE_BYTES = 256 * 2**20

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*")
_BIT_DEPTHS = (8, 10, 12, 14, 16)


def read_image(path: Path, flags: int = cv2.IMREAD_COLOR) -> ImageArray:
    """Decode an image file.

    Args:
        path: The file to read.
        flags: `cv2.IMREAD_*` flags. The default decodes to 8-bit BGR.

    Raises:
        UnreadableImage: The file is missing, larger than `MAX_IMAGE_BYTES` or corrupt.
        InputUnavailable: The file exists, but reading it fails.
    """
    try:
        with open_input_file(path, MAX_IMAGE_BYTES) as file:
            data = file.read()
    except PolarrigError as error:
        cause = error.__cause__
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            raise make_unavailable_input_error(path, cause) from cause
        raise UnreadableImage(str(error)) from cause
    try:
        return _decode_image(data, flags)
    except (cv2.error, ValueError) as error:
        raise UnreadableImage(
            f"{path} is damaged, or is not an image. Copy it again from its source."
        ) from error


def _decode_image(data: bytes, flags: int) -> ImageArray:
    """Decode the contents of an image file, or raise `ValueError` if they are corrupt."""
    if data.startswith(JPEG_SIGNATURE):
        is_halved = flags == cv2.IMREAD_REDUCED_COLOR_2
        pixels = decode_checked_jpeg(data, reduction=1 + is_halved)
        # OpenCV applies the EXIF orientation, and converts to the other pixel formats.
        is_bgr = is_halved or flags & ~cv2.IMREAD_ANYDEPTH == cv2.IMREAD_COLOR
        if pixels is not None and is_bgr and EXIF_SIGNATURE not in data:
            return pixels
    elif data.startswith(_TIFF_SIGNATURES):
        _verify_tiff(data)
    elif flags & ~cv2.IMREAD_ANYCOLOR == cv2.IMREAD_ANYDEPTH and "numba" in sys.modules:
        # It is twice as fast as OpenCV, which does not repay importing numba for it alone.
        from polarrig.io.png import decode_png

        if (pixels := decode_png(data)) is not None:
            return pixels
    if (pixels := cv2.imdecode(np.frombuffer(data, np.uint8), flags)) is None:
        raise ValueError("OpenCV cannot decode the image.")
    return pixels


def _verify_tiff(data: bytes) -> None:
    """Raise `ValueError` if a TIFF file fails to decompress. OpenCV would use what it got."""
    from PIL import Image  # Capture nodes do not have Pillow installed.

    try:
        image = Image.open(BytesIO(data), formats=["TIFF"])
    except (OSError, Image.DecompressionBombError):
        return  # OpenCV reads more pixel formats than Pillow.
    with image:
        try:
            if image.info.get("compression") != "raw":
                image.load()
        except OSError as error:
            raise ValueError("The TIFF data is corrupt.") from error


def estimate_bit_depth(pixels: ImageArray) -> int:
    """Return the smallest usual sensor bit depth that holds every sample of integer `pixels`."""
    bit_count = int(pixels.max()).bit_length()
    return next(bit_depth for bit_depth in _BIT_DEPTHS if bit_depth >= bit_count)


def encode_image(suffix: str, pixels: ImageArray, options: Sequence[int] = ()) -> bytes:
    """Encode an image as the contents of a file.

    Args:
        suffix: File suffix that selects the format, such as ".png".
        pixels: A gray or BGR image.
        options: Alternating `cv2.IMWRITE_*` flags and values.
    """
    return cv2.imencode(suffix, pixels, options)[1].tobytes()
