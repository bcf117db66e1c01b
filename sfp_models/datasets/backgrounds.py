"""Augmentation with synthetic backgrounds and sensor errors.

A simulated set has a black background, and a lab's export shows only its own studio. Without this
augmentation a network learns that background instead of the person.
"""

from functools import cache

import cv2
import numpy as np

from polarrig import polarization
from polarrig.utils.arrays import FloatArray

_DOUBLED_POLARIZER_ANGLES = 2 * np.radians(polarization.POLARIZER_ANGLES_DEG)
_MAX_EXPOSURE_CHANGE_STOPS = 1.3
CHANNEL_GAIN_STD = 0.015
CHANNEL_SHIFT_STD_PX = 0.04
MAX_NOISE_STD = 1.5 / 255
_CLUTTER_COUNT_LIMIT = 12
_MAX_BACKGROUND_DOLP = 0.3


def composite_on_random_background(
    image: FloatArray, alpha: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Composite a person on a synthetic room, and simulate an imperfect sensor.

    Args:
        image: Linear intensities, shape (side, side, channels), with 3 or 4 channels.
        alpha: The fraction of each pixel that the person covers, shape (side, side, 1).
        rng: The source of all randomness.

    Returns:
        An image of the same shape, clipped to 0 to 1.
    """
    side, _, channel_count = image.shape
    person = cv2.transform(image, sample_person_response(channel_count, rng))
    background = generate_background(side, rng)[..., :channel_count]
    composite = background + alpha * (person - background)
    # Small differences in gain and alignment between channels cause false polarization, mostly at
    # edges.
    channels = [
        cv2.sepFilter2D(
            channel,
            -1,
            _sample_shift_kernel(rng),
            _sample_shift_kernel(rng) * rng.normal(1, CHANNEL_GAIN_STD),
        )
        for channel in cv2.split(composite)
    ]
    top, left = rng.integers(side, size=2)
    noise = _get_noise_texture(side)[top : top + side, left : left + side, :channel_count]
    return cv2.scaleAdd(noise, rng.uniform(0, MAX_NOISE_STD), cv2.merge(channels)).clip(0, 1)


def sample_person_response(channel_count: int, rng: np.random.Generator) -> FloatArray:
    """Sample a matrix that changes the exposure of the person's channels, and depolarizes them."""
    # Real cloth polarizes less than the diffuse model predicts, and white cloth often saturates.
    dolp_scale = rng.uniform(0, 1) if channel_count == 4 else 1
    gain = 2 ** rng.uniform(-_MAX_EXPOSURE_CHANGE_STOPS, _MAX_EXPOSURE_CHANGE_STOPS)
    return gain * (dolp_scale * np.eye(channel_count) + (1 - dolp_scale) / channel_count)


def _sample_shift_kernel(rng: np.random.Generator) -> FloatArray:
    """Return a three-tap filter that shifts an image by a random fraction of a pixel."""
    shift_px = rng.normal(0, CHANNEL_SHIFT_STD_PX)
    return np.array([-shift_px / 2, 1, shift_px / 2])


def generate_background(side: int, rng: np.random.Generator) -> FloatArray:
    """Generate the channels (side, side, 4) of a wall, a floor and clutter, unevenly lit."""
    image = np.empty((side, side, 4), np.float32)
    cv2.rectangle(image, (0, 0), (side, side), _sample_surface_channels(rng), cv2.FILLED)
    left_y, right_y = side * (rng.uniform(0.1, 1) + rng.normal(0, 0.1, 2))
    floor = np.array([[0, left_y], [side, right_y], [side, side], [0, side]], np.int32)
    cv2.fillPoly(image, [floor], _sample_surface_channels(rng))
    for _ in range(rng.integers(_CLUTTER_COUNT_LIMIT)):
        extent = side * np.exp(rng.uniform(-4.5, 0, 2))
        angle_deg = rng.normal(0, rng.choice([3, 60]))
        corners = cv2.boxPoints((rng.uniform(0, side, 2), extent, angle_deg))
        cv2.fillPoly(image, [corners.astype(np.int32)], _sample_surface_channels(rng))
    grid_size = rng.integers(2, 12)
    illumination = np.exp(rng.normal(0, 0.25, (grid_size, grid_size, 1)))
    illumination = cv2.resize(illumination.repeat(4, -1).astype(np.float32), (side, side))
    return cv2.GaussianBlur(image, (3, 3), rng.uniform(0.3, 1)) * illumination


def _sample_surface_channels(rng: np.random.Generator) -> list[float]:
    """Sample four channel values. Most are nearly unpolarized, like paint; a few are glossy."""
    dolp = _MAX_BACKGROUND_DOLP * rng.random() ** 4
    doubled_aolp = rng.uniform(0, 2 * np.pi)
    intensity = rng.random() ** 1.5
    return (intensity * (1 + dolp * np.cos(_DOUBLED_POLARIZER_ANGLES - doubled_aolp))).tolist()


@cache
def _get_noise_texture(side: int) -> FloatArray:
    """Return cached noise to crop from: generating noise costs more than the rest of a sample."""
    return np.random.default_rng(0).standard_normal((2 * side, 2 * side, 4), np.float32)
