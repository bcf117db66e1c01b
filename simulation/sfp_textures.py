"""Procedural grey-level patterns, for the fabrics and backgrounds of a realistic training set."""

import string

import cv2
import numpy as np

from polarrig.utils.arrays import FloatArray

_MAX_SHAPE_COUNT = 40
_MAX_TEXT_LENGTH = 8
_TEXT_CHARACTERS = list(string.ascii_letters + string.digits)


def sample_log_uniform(bounds: tuple[float, float], rng: np.random.Generator) -> float:
    """Sample a value between two positive `bounds`, uniformly in its logarithm."""
    return float(np.exp(rng.uniform(*np.log(bounds))))


def generate_noise_image(side: int, cell_count: int, rng: np.random.Generator) -> FloatArray:
    """Generate smooth noise, shape (side, side), from a grid of `cell_count` normal values."""
    grid = rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(grid, (side, side), interpolation=cv2.INTER_CUBIC)


def generate_pattern(side: int, rng: np.random.Generator) -> FloatArray:
    """Generate stripes, checks, blotches or a print, shape (side, side), from 0 to 1."""
    kind = rng.choice(["stripes", "checks", "blotches", "print", "print"])
    if kind == "print":
        return _generate_print(side, rng)
    if kind == "blotches":
        noise = generate_noise_image(side, round(sample_log_uniform((6, side / 2), rng)), rng)
        return (0.5 + sample_log_uniform((0.2, 4), rng) * noise).clip(0, 1)
    phases = np.arange(side, dtype=np.float32) * (2 * np.pi / sample_log_uniform((4, 40), rng))
    profile = (0.5 + 2 * (np.sin(phases) + rng.uniform(-0.8, 0.8))).clip(0, 1)
    stripes = np.tile(profile, (side, 1))
    if kind == "checks":
        return (stripes + stripes.T) / 2
    return stripes if rng.random() < 0.4 else stripes.T.copy()


def _generate_print(side: int, rng: np.random.Generator) -> FloatArray:
    """Draw random ellipses, polygons, strokes and text on a background of 0."""
    image = np.zeros((side, side), np.uint8)
    for _ in range(rng.integers(3, _MAX_SHAPE_COUNT)):
        center, level = rng.uniform(0, side, 2), (int(rng.integers(100, 256)),)
        radius = side * sample_log_uniform((0.02, 0.15), rng)
        points = (center + rng.normal(0, radius, (rng.integers(3, 8), 2))).astype(np.int32)
        thickness = int(rng.integers(1, 3))
        match rng.integers(4):
            case 0:
                box = tuple(center), tuple(radius * rng.uniform(0.5, 2, 2)), rng.uniform(0, 180)
                cv2.ellipse(image, box, level, int(rng.choice([cv2.FILLED, thickness])))
            case 1:
                cv2.fillPoly(image, [points], level)
            case 2:
                cv2.polylines(image, [points], False, level, thickness)
            case _:
                text = "".join(rng.choice(_TEXT_CHARACTERS, rng.integers(1, _MAX_TEXT_LENGTH)))
                font = cv2.FONT_HERSHEY_SIMPLEX
                cv2.putText(image, text, points[0].tolist(), font, radius / 25, level, thickness)
    return cv2.GaussianBlur(image / np.float32(255), (3, 3), 0.7)
