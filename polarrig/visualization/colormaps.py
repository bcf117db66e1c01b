"""Color maps for intensity, polarization and normals."""

import cv2
import numpy as np

from polarrig.polarization import quantize_image
from polarrig.utils.arrays import FloatArray, ImageArray

_DISPLAY_GAMMA = 0.6
_BGR_FROM_NORMAL = np.array([[0, 0, -1, 1], [0, -1, 0, 1], [1, 0, 0, 1]]) / 2


def render_intensity(image: FloatArray) -> ImageArray:
    """Render linear channels (height, width, n), from 0 to 1, as gamma-corrected grey."""
    gray = quantize_image(np.clip(image.mean(-1), 0, 1) ** _DISPLAY_GAMMA)
    return cv2.cvtColor(gray, cv2.COLOR_GRAY2BGR)


def render_normals(normals: FloatArray) -> ImageArray:
    """Render normals (height, width, 3): red faces right, green up and blue the camera.

    Pixels whose normal is zero are black.
    """
    normals = normals.astype(np.float32, copy=False)
    colors = quantize_image(cv2.transform(normals, _BGR_FROM_NORMAL))
    return cv2.copyTo(colors, ~cv2.inRange(normals, np.zeros(3), np.zeros(3)))


def render_dolp(degree: FloatArray, max_degree: float = 1) -> ImageArray:
    """Render the DoLP (height, width), from black at 0 to yellow at `max_degree`."""
    return cv2.applyColorMap(quantize_image(degree / max_degree), cv2.COLORMAP_INFERNO)


def render_aolp(angle: FloatArray, brightness: FloatArray | float = 1) -> ImageArray:
    """Render the AoLP as a cyclic hue: red at 0 degrees, green at 60 and blue at 120.

    Args:
        angle: Radians from 0 to pi, shape (height, width).
        brightness: From 0 to 1, to darken the pixels whose angle is undefined.
    """
    hsv = np.ones((*angle.shape, 3), np.float32)
    hsv[..., 0], hsv[..., 2] = 2 * np.degrees(angle) % 360, np.clip(brightness, 0, 1)
    return quantize_image(cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR))
