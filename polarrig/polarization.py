"""The measurement model of a four-polarizer camera, and its relation to surface normals.

Conventions:

- Channels have shape (..., 4), for the polarizers at 0, 45, 90 and 135 degrees, and are fractions
  of full scale.
- Angles run counter-clockwise from horizontal in the displayed image, opposite to OpenCV's y axis.
- Normals are unit vectors in the camera's OpenCV frame. They point out of the surface, towards
  the camera. PHSPD stores the opposite sign.
- Zenith and azimuth are measured about each pixel's ray, not the optical axis, because the angle
  between the two (up to 18 degrees in PHSPD) exceeds the target accuracy of the normals.
"""

from typing import Any

import cv2
import numpy as np

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.geometry.transforms import normalize_vectors
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

POLARIZER_ANGLES_DEG = (0, 45, 90, 135)
MOSAIC_OFFSETS = ((1, 1), (0, 1), (0, 0), (1, 0))
"""Each channel's (row, column) in a 2x2 cell of Sony's IMX250MZR: [[90, 45], [135, 0]]."""
REFRACTIVE_INDEX = 1.5  # Cotton and nylon; Zou et al. 2020.
IDEAL_POLARIMETRY = Polarimetry()
STOKES_FROM_CHANNELS = np.array([[0.5, 1, 0], [0.5, 0, 1], [0.5, -1, 0], [0.5, 0, -1]], np.float32)

type ArrayOrTensor = Any
"""A NumPy array or a torch tensor.

Functions that accept it use only operations common to both, so networks can run them on a GPU.
"""

_MIN_INTENSITY = 1e-6
_SATURATION_FRACTION = 0.998  # Below 1, because left-aligned 10-bit samples saturate at 65472.


def split_mosaic(image: ImageArray) -> ImageArray:
    """Rearrange a mosaic's samples into four channels, without interpolation or scaling.

    Args:
        image: A mosaic of shape (2 * height, 2 * width). An image of shape (height, width, 4) is
            returned unchanged.

    Returns:
        The samples, shape (height, width, 4).

    Raises:
        PolarrigError: `image` has neither of these shapes.
    """
    if image.ndim == 3 and image.shape[2] == 4:
        return image
    return cv2.merge(list_mosaic_planes(image))


def list_mosaic_planes(image: ImageArray) -> list[ImageArray]:
    """Return a view of each channel's samples in a mosaic.

    Raises:
        PolarrigError: `image` does not have one channel and an even width and height.
    """
    if image.ndim != 2 or image.shape[0] % 2 or image.shape[1] % 2:
        raise PolarrigError(
            f"An image of shape {image.shape} is not a polarization mosaic; expected one channel "
            "and an even width and height. Use the sensor's raw image, not resized or converted "
            "to colour."
        )
    return [image[row::2, column::2] for row, column in MOSAIC_OFFSETS]


def demosaic_image(image: ImageArray) -> FloatArray:
    """Convert an image to four channels on a common pixel grid.

    A mosaic's samples are interpolated to the centers of their cells. Without this, the offset of
    half a pixel between channels would make every intensity edge appear polarized.

    Args:
        image: A mosaic or four channels, as for `split_mosaic`: 8-bit, 16-bit or float.

    Returns:
        Fractions of full scale, float32, shape (height, width, 4).
    """
    scale = np.float32(1 / _get_full_scale(image))
    if image.ndim == 3:
        return split_mosaic(image) * scale
    planes = zip(list_mosaic_planes(image), MOSAIC_OFFSETS, strict=True)
    return cv2.merge(
        [_shift_quarter_pixel(plane * scale, 1 - y, 1 - x) for plane, (y, x) in planes]
    )


def sample_mosaic(channels: FloatArray) -> FloatArray:
    """Sample each of `channels`, shape (height, width, 4), at its position in the mosaic.

    Returns:
        A float32 mosaic of shape (2 * height, 2 * width).
    """
    height, width, _ = channels.shape
    mosaic = np.empty((2 * height, 2 * width), np.float32)
    planes = cv2.split(channels.astype(np.float32, copy=False))
    for plane, (row, column) in zip(planes, MOSAIC_OFFSETS, strict=True):
        mosaic[row::2, column::2] = _shift_quarter_pixel(plane, row, column)
    return mosaic


def quantize_image(fractions: FloatArray, dtype: type[np.unsignedinteger] = np.uint8) -> ImageArray:
    """Clip `fractions` of full scale to [0, 1], and round them to the range of `dtype`."""
    return (np.clip(fractions, 0, 1) * np.iinfo(dtype).max + 0.5).astype(dtype)


def convert_to_grayscale(image: ImageArray) -> ImageArray:
    """Average a mosaic's or image's four channels into an 8-bit image of shape (height, width)."""
    weights = np.full(4, 0.25 / _get_full_scale(image), np.float32)
    return quantize_image(split_mosaic(image) @ weights)


def find_saturated_pixels(image: ImageArray) -> BoolArray:
    """Return a mask of the pixels of `demosaic_image(image)` that depend on a saturated sample."""
    if image.ndim == 2:
        brightest_rows = np.maximum(image[::2], image[1::2])
        brightest = np.maximum(brightest_rows[:, ::2], brightest_rows[:, 1::2])
    else:
        i0, i45, i90, i135 = np.moveaxis(split_mosaic(image), -1, 0)
        brightest = np.maximum(np.maximum(i0, i45), np.maximum(i90, i135))
    saturated = brightest >= _SATURATION_FRACTION * _get_full_scale(image)
    return saturated if image.ndim == 3 else cv2.dilate(saturated.view(np.uint8), None).view(bool)


def calibrated(image: ImageArray, polarimetry: Polarimetry = IDEAL_POLARIMETRY) -> FloatArray:
    """Demosaic an image and correct it to the channels that an ideal sensor would measure.

    Saturated pixels are returned as unpolarized, because ratios of clipped samples are invalid.

    Args:
        image: A mosaic or four channels, as for `demosaic_image`.
        polarimetry: The calibration of the sensor that recorded `image`.

    Returns:
        Fractions of full scale, float32, shape (height, width, 4).

    Raises:
        PolarrigError: `image` is neither a mosaic nor four channels.
    """
    channels = demosaic_image(image)
    if polarimetry != IDEAL_POLARIMETRY:
        ideal_from_sensor = np.linalg.inv(_build_sensor_from_ideal(polarimetry))
        channels = (channels - np.float32(polarimetry.dark_level)) @ ideal_from_sensor.T
    if (saturated := find_saturated_pixels(image)).any():
        unpolarized = cv2.transform(channels, np.full((4, 4), 0.25))
        channels = cv2.copyTo(unpolarized, saturated.view(np.uint8), channels)
    return channels


def apply_sensor_response(channels: FloatArray, polarimetry: Polarimetry) -> FloatArray:
    """Return a real sensor's readings of ideal `channels`: `dark_level + gain * intensity`."""
    return channels @ _build_sensor_from_ideal(polarimetry).T + np.float32(polarimetry.dark_level)


def stokes(channels: FloatArray) -> FloatArray:
    """Return the Stokes parameters S0, S1, S2, shape (..., 3), of `channels`, shape (..., 4).

    To average polarization, average these. Angles wrap at 180 degrees and cannot be averaged.
    """
    return channels @ STOKES_FROM_CHANNELS


def dolp(stokes: ArrayOrTensor) -> ArrayOrTensor:
    """Return the degree of linear polarization of `stokes`, shape (..., 3).

    The result has shape (...) and ranges from 0 to 1. It is 0 where the intensity is near 0.
    """
    intensity = stokes[..., 0]
    polarized_intensity = (stokes[..., 1] ** 2 + stokes[..., 2] ** 2) ** 0.5
    degree = polarized_intensity / intensity.clip(min=_MIN_INTENSITY)
    return degree.clip(max=1) * (intensity > _MIN_INTENSITY)


def compute_aolp(stokes: FloatArray) -> FloatArray:
    """Return the angle of linear polarization of `stokes`, shape (..., 3), from 0 to pi radians."""
    angle = np.arctan2(stokes[..., 2], stokes[..., 1]) / 2
    return np.where(angle < 0, angle + np.pi, angle)


def compute_reflected_channels(
    normals: FloatArray,
    rays: FloatArray,
    diffuse: FloatArray,
    specular: FloatArray | None = None,
    refractive_index: float = REFRACTIVE_INDEX,
) -> FloatArray:
    """Compute what an ideal sensor measures of the light that a dielectric surface reflects.

    Args:
        normals: Unit normals of either sign, shape (..., 3). A zero normal gives unpolarized light.
        rays: Viewing directions in the camera frame, shape (..., 3).
        diffuse: Diffuse contribution to the mean of the channels, shape (...).
        specular: Specular contribution to the mean of the channels, shape (...).
        refractive_index: Refractive index of the surface.

    Returns:
        Ideal channels, shape (..., 4).
    """
    x, y, z = np.moveaxis(rotate_to_ray_frame(normals, rays), -1, 0)
    cos_zenith = np.minimum(np.abs(z), 1)
    mean = diffuse
    amplitude = diffuse * _compute_diffuse_dolp_factor(cos_zenith, refractive_index)
    if specular is not None:
        # Specular light is polarized perpendicular to the plane of incidence, and diffuse light
        # parallel to it, so their amplitudes have opposite signs.
        specular_factor = _compute_specular_dolp_factor(cos_zenith, refractive_index)
        mean, amplitude = mean + specular, amplitude - specular * specular_factor
    # x^2 - y^2 and -2xy are sin^2(zenith) times the cosine and sine of twice the azimuth.
    cos_term, sin_term = amplitude * (x**2 - y**2), amplitude * -2 * x * y
    return np.stack([mean + cos_term, mean + sin_term, mean - cos_term, mean - sin_term], axis=-1)


def ambiguous_normals(
    channels: FloatArray, rays: FloatArray, index: float = REFRACTIVE_INDEX
) -> tuple[FloatArray, FloatArray]:
    """Compute the two normals that each explain the channels by diffuse reflection.

    Args:
        channels: Ideal channels, shape (..., 4), as `calibrated` returns them.
        rays: Viewing directions in the camera frame, shape (..., 3), such as `Camera.pixel_rays`.
        index: Refractive index of the surface.

    Returns:
        Two arrays of unit normals in the camera frame, shape (..., 3), whose azimuths differ by
        180 degrees. The first is tilted towards the top of the image. Where the light is dark or
        unpolarized, both point along the ray towards the camera.
    """
    x, y, z = compute_upward_normal(stokes(channels), index)
    upward, downward = np.stack([x, y, z], axis=-1), np.stack([-x, -y, z], axis=-1)
    return rotate_from_ray_frame(upward, rays), rotate_from_ray_frame(downward, rays)


def compute_upward_normal(
    stokes: ArrayOrTensor, refractive_index: float = REFRACTIVE_INDEX
) -> tuple[ArrayOrTensor, ArrayOrTensor, ArrayOrTensor]:
    """Return x, y and z of the first of `ambiguous_normals`, in the frame of its ray.

    `stokes` has shape (..., 3). Negating x and y gives the second normal.
    """
    sin2_zenith = _invert_diffuse_dolp(dolp(stokes), refractive_index)
    s1, s2 = stokes[..., 1], stokes[..., 2]
    cos_double_azimuth = (s1 / ((s1**2 + s2**2) ** 0.5).clip(min=1e-12)).clip(-1, 1)
    # The half-angle formulas give the magnitudes, and the sign of S2 gives the sign of x.
    abs_x = (sin2_zenith * (1 + cos_double_azimuth) / 2) ** 0.5
    abs_y = (sin2_zenith * (1 - cos_double_azimuth) / 2) ** 0.5
    return abs_x - 2 * abs_x * (s2 < 0), -abs_y, -((1 - sin2_zenith) ** 0.5)


def rotate_to_ray_frame(vectors: FloatArray, rays: FloatArray) -> FloatArray:
    """Express camera-frame `vectors` in the frames of `rays`. Both have shape (..., 3).

    A ray's frame is the camera frame after the smallest rotation that aligns z with the ray.
    """
    x, y, z = np.moveaxis(vectors, -1, 0)
    ray_x, ray_y, ray_z = np.moveaxis(normalize_vectors(rays), -1, 0)
    rotated_z = x * ray_x + y * ray_y + z * ray_z
    factor = (rotated_z + z) / (1 + ray_z)
    return np.stack([x - factor * ray_x, y - factor * ray_y, rotated_z], axis=-1)


def rotate_from_ray_frame(vectors: FloatArray, rays: FloatArray) -> FloatArray:
    """Express ray-frame `vectors` in the camera frame. This inverts `rotate_to_ray_frame`."""
    # The inverse rotation is the rotation to the ray mirrored about the optical axis.
    return rotate_to_ray_frame(vectors, rays * np.array([-1, -1, 1], rays.dtype))


def _invert_diffuse_dolp(degree: ArrayOrTensor, n: float) -> ArrayOrTensor:
    """Return sin^2(zenith) for refractive index `n`. A `degree` above the maximum gives 1."""
    degree = degree.clip(0, (n**2 - 1) / (n**2 + 1))
    numerator = 2 * n**2 * degree * ((1 + n**2) * (1 + degree) + 2 * n * (1 - degree**2) ** 0.5)
    denominator = (1 + degree) * ((n**2 - 1) ** 2 + degree * (n**4 + 6 * n**2 + 1))
    return (numerator / denominator).clip(max=1)


def _compute_diffuse_dolp_factor(cos_zenith: FloatArray, n: float) -> FloatArray:
    """Return diffuse DoLP / sin^2(zenith) for refractive index `n` (Atkinson and Hancock 2006)."""
    sin2 = 1 - cos_zenith**2
    denominator = 2 + 2 * n**2 - (n + 1 / n) ** 2 * sin2 + 4 * cos_zenith * np.sqrt(n**2 - sin2)
    return (n - 1 / n) ** 2 / denominator


def _compute_specular_dolp_factor(cos_zenith: FloatArray, n: float) -> FloatArray:
    """Return specular DoLP / sin^2(zenith) for refractive index `n`."""
    sin2 = 1 - cos_zenith**2
    return 2 * cos_zenith * np.sqrt(n**2 - sin2) / (n**2 - (1 + n**2) * sin2 + 2 * sin2**2)


def _get_full_scale(image: ImageArray) -> int:
    return np.iinfo(image.dtype).max if image.dtype.kind == "u" else 1


def _shift_quarter_pixel(plane: FloatArray, down: int, right: int) -> FloatArray:
    """Resample `plane` a quarter of a pixel down (1) or up (0), and right (1) or left (0)."""
    taps = np.array([[0.25, 0.75, 0], [0, 0.75, 0.25]], np.float32)
    return cv2.sepFilter2D(plane, -1, taps[right], taps[down], borderType=cv2.BORDER_REPLICATE)


def _build_sensor_from_ideal(polarimetry: Polarimetry) -> FloatArray:
    """Return the 4x4 matrix that maps ideal channels to readings above the dark level."""
    ideal_angles = np.radians(POLARIZER_ANGLES_DEG)
    actual_angles = np.radians(polarimetry.angle_zero_deg) + polarimetry.angle_sign * ideal_angles
    # Four channels encode three Stokes parameters. The last term passes the redundant fourth
    # component through unchanged, which keeps the matrix invertible.
    null_vector = np.array([1, -1, 1, -1])
    angle_differences = actual_angles[:, None] - ideal_angles
    mixing = (1 + 2 * np.cos(2 * angle_differences) + np.outer(null_vector, null_vector)) / 4
    return (np.array(polarimetry.gains)[:, None] * mixing).astype(np.float32)
