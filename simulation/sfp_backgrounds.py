"""Procedural backgrounds with polarized walls, floors and objects, for a realistic training set."""

import cv2
import numpy as np

from polarrig.polarization import POLARIZER_ANGLES_DEG, compute_reflected_channels
from polarrig.utils.arrays import FloatArray
from simulation.sfp_textures import generate_noise_image, generate_pattern, sample_log_uniform

_DOUBLED_POLARIZER_ANGLES = 2 * np.radians(POLARIZER_ANGLES_DEG)
_ALBEDO_RANGE = (0.02, 1.0)
_MAX_FLAT_OBJECT_COUNT, _MAX_CURVED_OBJECT_COUNT = 24, 4
_MAX_DOLP = 0.7
"""Reached by screens, glass and glossy floors. Most surfaces are nearly unpolarized."""
_OPTICAL_AXIS = np.array([0, 0, 1], np.float32)


def render_background(side: int, horizon_row: float, rng: np.random.Generator) -> FloatArray:
    """Render a cluttered room under uneven light.

    Args:
        side: The width and height in pixels.
        horizon_row: The approximate image row at which the wall meets the floor.
        rng: The source of all random choices.

    Returns:
        Ideal polarization channels, shape (side, side, 4). White under unit irradiance is 1.
    """
    image = np.empty((side, side, 4), np.float32)
    cv2.rectangle(image, (0, 0), (side, side), _sample_flat_channels(rng), cv2.FILLED)
    left_row, right_row = horizon_row + rng.normal(0, 0.04 * side, 2)
    floor = np.array([[0, left_row], [side, right_row], [side, 2 * side], [0, 2 * side]], np.int32)
    cv2.fillPoly(image, [floor], _sample_flat_channels(rng))
    for _ in range(int(_MAX_FLAT_OBJECT_COUNT * rng.random() ** 2)):
        extent = side * np.exp(rng.uniform(-5, 0, 2))
        box = rng.uniform(0, side, 2), extent, rng.normal(0, rng.choice([2, 2, 60]))
        cv2.fillPoly(image, [cv2.boxPoints(box).astype(np.int32)], _sample_flat_channels(rng))

    shading = np.exp(rng.uniform(0, 0.4) * generate_noise_image(side, int(rng.integers(2, 8)), rng))
    for _ in range(rng.integers(3)):  # Tiles, posters, curtains and foliage.
        (top, bottom), (left, right) = np.sort(rng.integers(-side // 2, 3 * side // 2, (2, 2)))
        region = np.s_[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
        shading[region] *= 1 - rng.uniform(0.05, 0.9) * generate_pattern(side, rng)[region]
    for _ in range(int((_MAX_CURVED_OBJECT_COUNT + 1) * rng.random() ** 2)):
        _draw_curved_object(image, rng)
    return image * shading[..., None]


def _sample_flat_channels(rng: np.random.Generator) -> list[float]:
    dolp, doubled_aolp = _MAX_DOLP * rng.random() ** 6, rng.uniform(0, 2 * np.pi)
    albedo = sample_log_uniform(_ALBEDO_RANGE, rng) if rng.random() < 0.5 else rng.random()
    return (albedo * (1 + dolp * np.cos(_DOUBLED_POLARIZER_ANGLES - doubled_aolp))).tolist()


def _draw_curved_object(image: FloatArray, rng: np.random.Generator) -> None:
    """Draw a shaded ellipsoid, so that curvature and polarization alone do not imply a person."""
    side = len(image)
    center, angle = rng.uniform(0, side, 2), rng.uniform(0, np.pi)
    radii = side * sample_log_uniform((0.02, 0.2), rng) * np.exp(rng.normal(0, 0.5, 2))
    stencil = np.zeros((side, side), np.uint8)
    cv2.ellipse(stencil, (tuple(center), tuple(2 * radii), np.degrees(angle)), (1,), cv2.FILLED)
    rows, columns = np.divmod(np.flatnonzero(stencil.view(bool)), side)
    axes = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    x, y = ((axes.T / radii) @ axes @ [columns - center[0], rows - center[1]]).astype(np.float32)
    z = -np.sqrt((1 - x * x - y * y).clip(0.01))
    light_x, light_y = rng.normal(0, 0.5, 2)
    albedo = sample_log_uniform(_ALBEDO_RANGE, rng)
    diffuse = albedo * (0.4 + 0.6 * (light_x * x + light_y * y - z).clip(0))
    specular = rng.uniform(0, 1) * (0.04 + (1 + z) ** 5)
    normals = np.stack([x, y, z], -1)
    image[rows, columns] = compute_reflected_channels(normals, _OPTICAL_AXIS, diffuse, specular)
