"""Varied clothes, shoes and hair, and their materials, for a realistic training set."""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray, IntArray
from simulation.scene import appearance
from simulation.scene.subject import SimulatedSubject, subdivide_mesh
from simulation.sfp_textures import generate_pattern, sample_log_uniform

_PATTERN_SIDE = 192
_PATTERN_TEXELS_PER_M = 150
_LONG_HAIR_PROBABILITY = 0.3
_BAREFOOT_PROBABILITY = 0.08
_MAX_WRINKLE_FRACTION = 0.7
"""The largest amplitude of the wrinkles, as a fraction of the cloth's distance from the body."""


class Material(IntEnum):
    """The material of a vertex."""

    SKIN = 0
    HAIR = 1
    SHIRT = 2
    TROUSERS = 3
    SHOE = 4


@dataclass(frozen=True)
class _MaterialRanges:
    """The ranges from which each frame draws a material's reflectance."""

    polarized_fraction: tuple[float, float]
    """Scales the diffuse model's polarization. Fibres and roughness depolarize the light."""
    gloss: tuple[float, float]
    """Scales the Fresnel reflection of a smooth dielectric."""
    specular_exponent: tuple[float, float]
    pattern_probability: float = 0


_RANGES_BY_MATERIAL = {
    Material.SKIN: _MaterialRanges((0.5, 1), (0.15, 0.8), (10, 60)),
    Material.HAIR: _MaterialRanges((0.1, 0.8), (0.1, 0.9), (6, 50)),
    Material.SHIRT: _MaterialRanges((0.3, 1), (0.03, 0.7), (3, 30), pattern_probability=0.55),
    Material.TROUSERS: _MaterialRanges((0.3, 1), (0.03, 0.7), (3, 30), pattern_probability=0.2),
    Material.SHOE: _MaterialRanges((0.4, 1), (0.1, 1), (8, 100), pattern_probability=0.5),
}


@dataclass(frozen=True, eq=False)
class Reflectance:
    """The reflectance at some points of a surface. Axis 0 of each field is the point.

    Attributes:
        albedo: Diffuse BGR reflectance, shape (points, 3).
        polarized_fraction: The diffuse light's polarization, relative to a smooth dielectric's.
        gloss: The specular reflection, relative to a smooth dielectric's.
        specular_exponent: The Blinn-Phong exponent.
    """

    albedo: FloatArray
    polarized_fraction: FloatArray
    gloss: FloatArray
    specular_exponent: FloatArray


@dataclass(frozen=True, eq=False)
class DressedSubject:
    """A subject whose clothes have a fixed shape, and new materials in each frame.

    Attributes:
        subject: The person. Its albedo is that of the skin and the hair.
        materials: The `Material` of each vertex of the subdivided mesh.
        rest_points: Those vertices in the rest pose, in metres, which are the texture coordinates.
    """

    subject: SimulatedSubject
    materials: IntArray
    rest_points: FloatArray


def dress_subject(subject: SimulatedSubject, rng: np.random.Generator) -> DressedSubject:
    """Replace the appearance of `subject`: tight to loose clothes, short to long hair, shoes."""
    body, interpolation = subject.body, subdivide_mesh(subject.body.model).interpolation
    points, skin_weights = interpolation @ body.vertices, interpolation @ body.model.skin_weights

    def sample_noise(*wavelengths_m: float) -> FloatArray:
        return appearance.sample_smooth_noise(points, (wavelengths_m[0], wavelengths_m[1]), rng)

    light_color, dark_color = appearance.LIGHT_SKIN_COLOR, appearance.DARK_SKIN_COLOR
    skin_color = (light_color + rng.random() * (dark_color - light_color)) * rng.uniform(0.35, 0.8)
    albedo = np.outer(1 + 0.04 * sample_noise(0.03, 0.2), skin_color)
    is_head = skin_weights[:, SmplJoint.HEAD] > 0.5
    hair_coverage = appearance.paint_head(albedo, points, is_head, skin_color, rng)
    hair_color = albedo[hair_coverage.argmax()].copy()

    materials = np.full(len(points), Material.SKIN)
    thickness_m, wrinkle_scale = np.zeros((2, len(points)))
    is_shirt, is_trousers, is_shoe = appearance.sample_garment_masks(
        points, skin_weights, body.joints, rng
    )
    is_hand = np.abs(points[:, 0]) > body.joints[SmplJoint.LEFT_WRIST, 0] - 0.1
    variation = np.exp(0.25 * sample_noise(0.25, 0.7)) * np.where(is_hand, 0.6, 1)
    for material, mask in ((Material.SHIRT, is_shirt), (Material.TROUSERS, is_trousers)):
        materials[mask] = material
        thickness_m[mask] = sample_log_uniform((0.006, 0.032), rng) * variation[mask]
        wrinkle_scale[mask] = rng.uniform(0.2, 1.3)
    if rng.random() > _BAREFOOT_PROBABILITY:
        materials[is_shoe], thickness_m[is_shoe] = Material.SHOE, rng.uniform(0.005, 0.02)
    if rng.random() < _LONG_HAIR_PROBABILITY:
        long_hair_coverage = _sample_long_hair_coverage(points, body.joints, rng)
        albedo[long_hair_coverage > 0.5] = hair_color
        hair_coverage = np.maximum(hair_coverage, long_hair_coverage)
    is_hair = hair_coverage > 0.5
    materials[is_hair] = Material.HAIR
    albedo[is_hair] *= sample_log_uniform((0.15, 1.2), rng)
    hair_thickness_m = sample_log_uniform((0.004, 0.03), rng)
    thickness_m += hair_coverage * hair_thickness_m * (1 + 0.1 * sample_noise(0.04, 0.15))

    wrinkles_m = appearance.sample_wrinkles_m(points, body.joints, rng)
    max_scale = _MAX_WRINKLE_FRACTION * thickness_m / (np.linalg.norm(wrinkles_m, axis=1) + 1e-9)
    wrinkles_m *= np.minimum(wrinkle_scale, max_scale)[:, None]
    outfit = appearance.Appearance(albedo.clip(0, 1), thickness_m, wrinkles_m)
    return DressedSubject(replace(subject, appearance=outfit), materials, points)


def sample_reflectance(
    materials: IntArray, rest_points: FloatArray, base_albedo: FloatArray, rng: np.random.Generator
) -> Reflectance:
    """Draw random materials, and evaluate them at some points of a `DressedSubject`.

    Args:
        materials: The `Material` of each point.
        rest_points: The points in the rest pose, in metres, shape (points, 3).
        base_albedo: The subject's albedo, shape (points, 3), which the skin and the hair keep.
        rng: The source of the colors, the patterns and the gloss.
    """
    albedo, parameters = base_albedo.copy(), []
    for material, ranges in _RANGES_BY_MATERIAL.items():
        parameters.append(
            (
                rng.uniform(*ranges.polarized_fraction),
                sample_log_uniform(ranges.gloss, rng),
                sample_log_uniform(ranges.specular_exponent, rng),
            )
        )
        if not ranges.pattern_probability:
            continue
        mask = materials == material
        albedo[mask] = _sample_fabric_color(rng)
        if rng.random() < ranges.pattern_probability:
            # Shearing by depth keeps the pattern from smearing on the sides of the body.
            texels = _PATTERN_TEXELS_PER_M * rest_points[mask] @ [[1, 0], [0, -1], [0.5, 0]]
            columns, rows = (np.floor(texels).astype(int) % _PATTERN_SIDE).T
            opacity = generate_pattern(_PATTERN_SIDE, rng)[rows, columns, None]
            albedo[mask] += opacity * (_sample_fabric_color(rng) - albedo[mask])
    return Reflectance(albedo, *np.array(parameters, np.float32)[materials].T)


def _sample_fabric_color(rng: np.random.Generator) -> FloatArray:
    """Sample a BGR albedo. Dark, medium and light fabrics are equally likely."""
    brightness_range = ((0.02, 0.1), (0.1, 0.5), (0.5, 0.95))[rng.integers(3)]
    return sample_log_uniform(brightness_range, rng) * (1 - rng.uniform(0, 0.6) * rng.random(3))


def _sample_long_hair_coverage(
    points: FloatArray, joints: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Return the coverage, from 0 to 1, of hair that falls over the ears, neck and upper back."""
    x, y, z = (points - joints[SmplJoint.HEAD]).T
    margins_m = rng.uniform(0.08, 0.12) - np.abs(x), y + rng.uniform(0.03, 0.3), 0.02 - z
    return (np.min(margins_m, axis=0) / 0.03).clip(0, 1)
