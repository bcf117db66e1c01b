"""The imperfections of a real polarization camera and its files, for a realistic training set."""

import cv2
import numpy as np

from polarrig.io.images import encode_image
from polarrig.polarization import demosaic_image, quantize_image, sample_mosaic, split_mosaic
from polarrig.utils.arrays import FloatArray, ImageArray
from simulation.sfp_textures import sample_log_uniform

_LENS_BLUR_RANGE_PX = (0.3, 0.8)
_CHANNEL_GAIN_STD_RANGE = (0.001, 0.015)
_READ_NOISE_RANGE = (0.3 / 255, 2 / 255)
_FULL_SCALE_SHOT_NOISE_RANGE = (0.3 / 255, 2.5 / 255)
"""The upper bound is one pixel of an IMX250MZR, and the lower an image that was downsampled."""
_MOSAIC_PROBABILITY, _INTERPOLATION_PROBABILITY, _JPEG_PROBABILITY = 0.4, 0.7, 0.3
"""The rest of the images stand for higher resolutions, where downsampling hides these errors."""
_JPEG_QUALITY_RANGE = (88, 100)
_JPEG_SAMPLING_FACTORS = (
    cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420,
    cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444,
)


def simulate_sensor(channels: FloatArray, rng: np.random.Generator) -> ImageArray:
    """Apply a random lens blur, channel gains, noise, saturation, demosaicing and compression.

    Args:
        channels: Ideal channels as fractions of full scale, float32, shape (height, width, 4).
        rng: The source of the camera's parameters and of the noise.

    Returns:
        8-bit channels of the same shape.
    """
    channels = cv2.GaussianBlur(channels, (5, 5), rng.uniform(*_LENS_BLUR_RANGE_PX))
    gains = rng.normal(1, sample_log_uniform(_CHANNEL_GAIN_STD_RANGE, rng), 4)
    channels = cv2.transform(channels, np.diag(gains)).clip(0)
    is_mosaic = rng.random() < _MOSAIC_PROBABILITY
    samples = sample_mosaic(channels) if is_mosaic else channels
    read_variance = sample_log_uniform(_READ_NOISE_RANGE, rng) ** 2
    shot_variance = sample_log_uniform(_FULL_SCALE_SHOT_NOISE_RANGE, rng) ** 2
    noise = rng.standard_normal(samples.shape, np.float32)
    levels = quantize_image(samples + noise * np.sqrt(read_variance + shot_variance * samples))
    if is_mosaic and rng.random() < _INTERPOLATION_PROBABILITY:
        levels = quantize_image(demosaic_image(levels))
    levels = split_mosaic(levels)
    return _compress_channel_pairs(levels, rng) if rng.random() < _JPEG_PROBABILITY else levels


def _compress_channel_pairs(levels: ImageArray, rng: np.random.Generator) -> ImageArray:
    """Store each pair of channels in the blue and green of a JPEG, as PHSPD does, and decode it."""
    options = (
        *(cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(*_JPEG_QUALITY_RANGE))),
        *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, int(rng.choice(_JPEG_SAMPLING_FACTORS))),
    )
    planes, decoded_planes = cv2.split(levels), list[ImageArray]()
    for pair in (planes[:2], planes[2:]):
        data = encode_image(".jpg", cv2.merge([*pair, np.zeros_like(pair[0])]), options)
        decoded = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
        assert decoded is not None
        decoded_planes += cv2.split(decoded)[:2]
    return cv2.merge(decoded_planes)
