"""The small images that a node sends of its newest frames."""

from collections.abc import Iterator

import cv2
import numpy as np

from capture.network.messages import PreviewImage
from capture.node.frame_checks import find_saturated_samples
from capture.sensors import SensorFrame
from polarrig.io.codecs import encode_jpeg
from polarrig.polarization import compute_aolp, dolp, split_mosaic, stokes
from polarrig.utils.arrays import FloatArray, ImageArray
from polarrig.visualization.colormaps import render_aolp, render_dolp, render_intensity

_PREVIEW_WIDTH = 480
_PREVIEW_JPEG_QUALITY = 70
_SNAPSHOT_WIDTH = 320
_MAX_DEPTH_MM = 6000
_MAX_DOLP = 0.3
"""The top of the color scale, as `data/preview.html` states it. Skin and cloth stay below it."""
_FULL_BRIGHTNESS_DOLP = 0.08
_HISTOGRAM_BIN_COUNT = 64
_FOCUS_WINDOW_PX = 400
_RED_BGR = (0, 0, 255)


def encode_snapshot(frame: SensorFrame) -> bytes:
    """Return a small grey JPEG of a color or polarization frame, to detect a moved camera."""
    image = _get_gray_plane(frame)
    size = (_SNAPSHOT_WIDTH, round(_SNAPSHOT_WIDTH * image.shape[0] / image.shape[1]))
    snapshot = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return encode_jpeg(cv2.convertScaleAbs(snapshot, alpha=255 / np.iinfo(image.dtype).max))


def encode_previews(camera: str, frame: SensorFrame) -> Iterator[tuple[PreviewImage, bytes]]:
    """Yield the message and the JPEG of each view of `frame`. Saturated polarization is red."""
    if frame.kind == "depth":
        scaled = cv2.convertScaleAbs(frame.sample, alpha=255 / _MAX_DEPTH_MM)
        image = cv2.applyColorMap(scaled, cv2.COLORMAP_TURBO) * (frame.sample > 0)[..., None]
        yield PreviewImage(camera=camera), encode_jpeg(image, _PREVIEW_JPEG_QUALITY)
        return
    message = PreviewImage(
        camera=camera,
        histogram=compute_histogram(frame.sample),
        focus=measure_focus(_get_gray_plane(frame)),
    )
    if frame.kind == "color":
        stride = max(1, frame.sample.shape[1] // _PREVIEW_WIDTH)
        yield message, encode_jpeg(frame.sample[::stride, ::stride], _PREVIEW_JPEG_QUALITY)
        return
    channels = _shrink_channels(frame.sample)
    image, stokes_image = render_intensity(channels), stokes(channels)
    image[find_saturated_samples(np.maximum.reduce(cv2.split(channels)), 1)] = _RED_BGR
    degree = dolp(stokes_image)
    yield message, encode_jpeg(image, _PREVIEW_JPEG_QUALITY)
    yield (
        PreviewImage(camera=camera, view="dolp"),
        encode_jpeg(render_dolp(degree, _MAX_DOLP), _PREVIEW_JPEG_QUALITY),
    )
    angles = render_aolp(compute_aolp(stokes_image), degree / _FULL_BRIGHTNESS_DOLP)
    yield PreviewImage(camera=camera, view="aolp"), encode_jpeg(angles, _PREVIEW_JPEG_QUALITY)


def compute_histogram(image: ImageArray) -> tuple[int, ...]:
    """Return sample counts in 64 equal bins from 0 to full scale."""
    bin_width = (np.iinfo(image.dtype).max + 1) // _HISTOGRAM_BIN_COUNT
    bins = image[::7, ::7].ravel() // bin_width  # An odd stride samples all polarizer angles.
    return tuple(np.bincount(bins, minlength=_HISTOGRAM_BIN_COUNT).tolist())


def measure_focus(image: ImageArray) -> float:
    """Return the slope of the steepest edges at the center of a grey image, at full resolution.

    The unit is percent of the mean brightness per pixel, so the exposure does not change it.
    """
    top, left = (max(0, (side - _FOCUS_WINDOW_PX) // 2) for side in image.shape)
    window = image[top : top + _FOCUS_WINDOW_PX, left : left + _FOCUS_WINDOW_PX].astype(np.float32)
    gradients = cv2.magnitude(cv2.Sobel(window, -1, 1, 0), cv2.Sobel(window, -1, 0, 1)) / 8
    return float(100 * np.percentile(gradients, 99.5) / max(window.mean(), 1))


def _get_gray_plane(frame: SensorFrame) -> ImageArray:
    """Return the green channel, or the samples of one polarizer angle."""
    return frame.sample[..., 1] if frame.kind == "color" else frame.sample[::2, ::2]


def _shrink_channels(mosaic: ImageArray) -> FloatArray:
    """Return the four channels from 0 to 1. Averaging reduces the noise and false edge signals."""
    factor = -(-mosaic.shape[1] // (2 * _PREVIEW_WIDTH))
    height, width = (side // (2 * factor) for side in mosaic.shape)
    # With two rows side by side and two columns as channels, one resize averages each angle apart.
    cells = mosaic[: 2 * factor * height, : 2 * factor * width].reshape(factor * height, -1, 2)
    small = cv2.resize(cells, (2 * width, height), interpolation=cv2.INTER_AREA)
    channels = split_mosaic(small.reshape(2 * height, 2 * width))
    return channels * np.float32(1 / np.iinfo(mosaic.dtype).max)
