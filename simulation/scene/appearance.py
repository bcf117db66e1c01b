"""Random clothing, shoes, hair and faces, positioned by anatomy so that they fit any body model.

Points are in the body's rest pose, in metres, with X to the left, Y up and Z forward. Colors are
blue, green and red, from 0 to 1.
"""

import colorsys
from dataclasses import dataclass

import numpy as np

from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray

CLOTHING_THICKNESS_RANGE_M = (0.005, 0.025)
SOLE_THICKNESS_M = 0.008

_WRINKLE_RMS_M = 0.0025
_NOISE_WAVE_COUNT = 24
_SHORT_SLEEVE_PROBABILITY, _SHORTS_PROBABILITY = 0.4, 0.15
LIGHT_SKIN_COLOR, DARK_SKIN_COLOR = np.array([0.66, 0.75, 0.93]), np.array([0.22, 0.31, 0.47])
_HAIR_COLORS = ((0.07, 0.07, 0.08), (0.09, 0.14, 0.22), (0.13, 0.22, 0.36), (0.3, 0.48, 0.6))


@dataclass(frozen=True, eq=False)
class Appearance:
    """The color and thickness of the skin, hair or clothing at each vertex.

    Attributes:
        albedo: Colors, shape (vertices, 3).
        thickness_m: Mean offsets from the body along its normals, shape (vertices,).
        wrinkles_m: Two offset patterns, shape (vertices, 2). The cloth blends between them as
            the body moves.
    """

    albedo: FloatArray
    thickness_m: FloatArray
    wrinkles_m: FloatArray

    def compute_offsets_m(self, phase: float) -> FloatArray:
        """Return each vertex's offset from the body, with the wrinkles at `phase` radians."""
        return self.thickness_m + self.wrinkles_m @ np.array([np.cos(phase), np.sin(phase)])


def sample_smooth_noise(
    points: FloatArray, wavelengths_m: tuple[float, float], rng: np.random.Generator
) -> FloatArray:
    """Sample a sum of random plane waves, with a standard deviation of about 1.

    Args:
        points: Positions in metres, shape (points, 3).
        wavelengths_m: The minimum and maximum wavelength.
        rng: The source of the waves' directions, wavelengths and phases.

    Returns:
        One value per point.
    """
    directions = normalize_vectors(rng.normal(size=(_NOISE_WAVE_COUNT, 3)))
    wave_vectors = directions / rng.uniform(*wavelengths_m, (_NOISE_WAVE_COUNT, 1))
    cycles = (points @ wave_vectors.T + rng.random(_NOISE_WAVE_COUNT)).astype(np.float32)
    return np.sin(2 * np.pi * cycles).sum(1) * np.sqrt(2 / _NOISE_WAVE_COUNT)


def generate_appearance(
    points: FloatArray, skin_weights: FloatArray, joints: FloatArray, rng: np.random.Generator
) -> Appearance:
    """Generate random skin, hair, clothing and shoes for a body in its rest pose.

    Args:
        points: The body's vertices, shape (vertices, 3).
        skin_weights: Their skinning weights, shape (vertices, 24).
        joints: The body's joints, shape (24, 3).
        rng: The source of all random choices.
    """
    skin_color = LIGHT_SKIN_COLOR + rng.beta(1.2, 1.8) * (DARK_SKIN_COLOR - LIGHT_SKIN_COLOR)
    albedo = skin_color * (1 + 0.02 * sample_smooth_noise(points, (0.03, 0.2), rng))[:, None]
    is_head = skin_weights[:, SmplJoint.HEAD] > 0.5
    hair_coverage = paint_head(albedo, points, is_head, skin_color, rng)
    thickness_m = hair_coverage * (
        rng.uniform(0.004, 0.014) + 0.001 * sample_smooth_noise(points, (0.02, 0.05), rng)
    )

    min_thickness_m, max_thickness_m = CLOTHING_THICKNESS_RANGE_M
    is_shirt, is_trousers, is_shoe = sample_garment_masks(points, skin_weights, joints, rng)
    for mask, brightness_range in ((is_trousers, (0.18, 0.55)), (is_shirt, (0.35, 0.9))):
        albedo[mask] = _sample_fabric_albedo(points[mask], brightness_range, rng)
        mean_m = rng.uniform(0.01, 0.02)
        cloth_m = mean_m + 0.0025 * sample_smooth_noise(points[mask], (0.25, 0.7), rng)
        thickness_m[mask] = np.clip(cloth_m, min_thickness_m + 0.002, max_thickness_m - 0.002)
    albedo[is_shoe], thickness_m[is_shoe] = rng.choice([0.1, 0.2, 0.85]), SOLE_THICKNESS_M

    # The wrinkles are scaled down where they would exceed the range of clothing thickness.
    wrinkles_m = sample_wrinkles_m(points, joints, rng)
    margin_m = np.minimum(thickness_m - min_thickness_m, max_thickness_m - thickness_m)
    amplitude_m = np.linalg.norm(wrinkles_m, axis=1)
    scale = (is_shirt | is_trousers) * np.minimum(1, margin_m / (amplitude_m + 1e-9))
    wrinkles_m *= scale[:, None]
    return Appearance(np.clip(albedo, 0, 1), thickness_m, wrinkles_m)


def sample_wrinkles_m(
    points: FloatArray, joints: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Sample two wrinkle patterns, shape (points, 2)."""
    # Folds mostly encircle the trunk and limbs, so their frequency is highest along those axes.
    is_arm = np.abs(points[:, [0]]) > joints[SmplJoint.LEFT_SHOULDER, 0]
    stretched_points = points * np.where(is_arm, (1.3, 0.6, 0.6), (0.6, 1.3, 0.6))
    patterns = [sample_smooth_noise(stretched_points, (0.04, 0.11), rng) for _ in range(2)]
    return _WRINKLE_RMS_M * np.stack(patterns, 1)


def sample_garment_masks(
    points: FloatArray, skin_weights: FloatArray, joints: FloatArray, rng: np.random.Generator
) -> tuple[BoolArray, BoolArray, BoolArray]:
    """Return the vertex masks of the shirt, the trousers and the shoes."""
    lateral_m, height_m = np.abs(points[:, 0]), points[:, 1]
    has_short_sleeves, has_shorts = rng.random(2) < (_SHORT_SLEEVE_PROBABILITY, _SHORTS_PROBABILITY)
    if has_short_sleeves:
        cuff_x = joints[SmplJoint.LEFT_ELBOW, 0] - 0.08
    else:
        cuff_x = joints[SmplJoint.LEFT_WRIST, 0] - 0.03
    shoe_top_y = joints[SmplJoint.LEFT_ANKLE, 1] + 0.015
    hem_y = joints[SmplJoint.LEFT_KNEE, 1] + 0.06 if has_shorts else shoe_top_y
    waist_y = joints[SmplJoint.PELVIS, 1] + rng.uniform(-0.03, 0.06)
    is_below_collar = skin_weights[:, SmplJoint.NECK] + skin_weights[:, SmplJoint.HEAD] < 0.35
    is_shirt = (height_m >= waist_y) & (lateral_m < cuff_x) & is_below_collar
    is_trousers = (height_m < waist_y) & (height_m >= hem_y)
    return is_shirt, is_trousers, height_m < shoe_top_y


def _sample_fabric_albedo(
    points: FloatArray, brightness_range: tuple[float, float], rng: np.random.Generator
) -> FloatArray:
    """Sample the colors of a plain, mottled or striped fabric, shape (points, 3)."""
    color = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.2, 0.8), rng.uniform(*brightness_range))
    stripes = np.tanh(3 * np.sin(points[:, 1] * rng.uniform(40, 90))) * rng.choice([0, 0, 0.15])
    mottling = sample_smooth_noise(points, (0.03, 0.15), rng) * rng.uniform(0.01, 0.06)
    return np.outer(1 + stripes + mottling, color)


def paint_head(
    albedo: FloatArray,
    points: FloatArray,
    is_head: BoolArray,
    skin_color: FloatArray,
    rng: np.random.Generator,
) -> FloatArray:
    """Paint a face and hair into `albedo`, and return each vertex's hair coverage from 0 to 1."""
    is_midline = is_head & (np.abs(points[:, 0]) < 0.01)
    nose_tip = points[np.argmax(np.where(is_midline, points[:, 2], -np.inf))]
    lateral_m = np.abs(points[:, 0])
    above_nose_m, behind_nose_m = points[:, 1] - nose_tip[1], nose_tip[2] - points[:, 2]
    hair_color = np.array(_HAIR_COLORS[rng.integers(len(_HAIR_COLORS))])
    # Each ellipse has a center (lateral, and up from the tip of the nose), two radii and a color.
    ellipses = [
        (0.032, 0.036, 0.022, 0.013, 0.75 * skin_color),  # Eye socket.
        (0.032, 0.035, 0.015, 0.006, np.full(3, 0.85)),  # Sclera.
        (0.031, 0.035, 0.008, 0.008, np.full(3, 0.06)),  # Iris.
        (0.034, 0.055, 0.024, 0.005, 0.7 * hair_color),  # Eyebrow.
        (0.010, -0.009, 0.006, 0.004, 0.45 * skin_color),  # Nostril.
        (0.0, -0.034, 0.026, 0.009, skin_color * (0.62, 0.52, 0.8)),  # Lips.
        (0.0, -0.034, 0.024, 0.003, 0.3 * skin_color),  # Line between the lips.
    ]
    is_face = is_head & (behind_nose_m < 0.065)
    for x, y, radius_x, radius_y, color in ellipses:
        distance = np.hypot((lateral_m - x) / radius_x, (above_nose_m - y) / radius_y)
        opacity = np.clip(2.5 - 2 * distance, 0, 1) * is_face
        albedo += opacity[:, None] * (color - albedo)
    hairline_m = np.interp(behind_nose_m, (0.04, 0.08, 0.125, 0.15), (0.088, 0.055, 0.05, -0.035))
    hair_coverage = np.clip((above_nose_m - hairline_m) / 0.012, 0, 1) * is_head
    strands = 1 + 0.15 * sample_smooth_noise(points * (1, 0.2, 0.3), (0.012, 0.03), rng)
    albedo += hair_coverage[:, None] * (np.outer(strands, hair_color) - albedo)
    return hair_coverage
