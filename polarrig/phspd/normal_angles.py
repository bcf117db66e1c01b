"""Convert normals to PHSPD's stored angles, in a tenth of the time of NumPy's trigonometry."""

import numpy as np
from numba import float32, njit

from polarrig.utils.arrays import FloatArray, IntArray

_ARCTAN_COEFFICIENTS = np.array([
    -0.0040540580, 0.0218612288, -0.0559098861, 0.0964200441,
    -0.1390853351, 0.1994653599, -0.3332985605, 0.9999993329,
], np.float32)  # fmt: skip
"""Of arctan(t) / t in descending powers of t squared, up to t = 1 (Hastings 1955)."""


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def quantize_normals(components: FloatArray, steps_per_radian: int) -> IntArray:
    """Return the interleaved int16 zeniths and azimuths of normals. Both are 0 for a zero normal.

    Args:
        components: The interleaved float32 x, y and z of unit normals that face the camera.
        steps_per_radian: The scale of the result.
    """
    angles, scale = np.empty(len(components) // 3 * 2, np.int16), float32(steps_per_radian)
    for index in range(len(components) // 3):
        # PHSPD's normals point away from the camera.
        x, y, z = -components[3 * index], -components[3 * index + 1], -components[3 * index + 2]
        is_labelled = (x != 0) | (y != 0) | (z != 0)
        # Off the optical axis, a surface can face the camera with z < 0, which the format forbids.
        zenith = _compute_arctan2(np.sqrt(x * x + y * y), max(z, float32(1e-3)))
        # A zenith of 0 means no label.
        angles[2 * index] = np.int32(max(np.rint(zenith * scale), float32(1))) * is_labelled
        angles[2 * index + 1] = np.int32(np.rint(_compute_arctan2(x, y) * scale)) * is_labelled
    return angles


@njit(cache=True, fastmath=True, error_model="numpy", inline="always")
def _compute_arctan2(y: float, x: float) -> float:
    """Return the angle to a microradian. Unlike the library's function, this one vectorizes."""
    ratio = min(abs(x), abs(y)) / max(abs(x), abs(y), float32(1e-30))
    angle = float32(0)
    for index in range(len(_ARCTAN_COEFFICIENTS)):
        angle = angle * ratio * ratio + _ARCTAN_COEFFICIENTS[index]
    angle *= ratio
    angle = float32(np.pi / 2) - angle if abs(y) > abs(x) else angle
    angle = float32(np.pi) - angle if x < 0 else angle
    return -angle if y < 0 else angle
