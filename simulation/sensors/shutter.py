"""The effects of a color camera's shutter on moving surfaces, and the shadows that they cast."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polarrig.geometry.camera import Camera
from simulation.conditions import Conditions
from simulation.scene.room import TILE_ALBEDO
from simulation.scene.surfaces import Surface
from simulation.sensors.render import LIGHT_DIRECTIONS

_BLUR_SAMPLE_COUNT = 3
_SHADOW_HEIGHT_M, _SHADOW_BRIGHTNESS = 0.001, 0.55


def sample_shutter_surfaces(
    surfaces: Sequence[Surface], camera: Camera, conditions: Conditions
) -> list[list[Surface]]:
    """Return the surfaces at several times in an exposure. The image is the mean of their images.

    The middle row is exposed at the surfaces' own time, and the rows below it later.
    """
    sample_count = _BLUR_SAMPLE_COUNT if conditions.motion_blur_s else 1
    delays_s = conditions.motion_blur_s * ((np.arange(sample_count) + 0.5) / sample_count - 0.5)

    def advance_surface(surface: Surface, delay_s: float) -> Surface:
        if surface.velocities is None:
            return surface
        rows = np.nan_to_num(camera.project(surface.vertices)[:, 1:] / camera.size[1]).clip(0, 1)
        times_s = delay_s + conditions.rolling_shutter_s * (rows - 0.5)
        return replace(surface, vertices=surface.vertices + times_s * surface.velocities)

    return [[advance_surface(surface, delay_s) for surface in surfaces] for delay_s in delays_s]


def build_floor_shadows(surfaces: Sequence[Surface]) -> list[Surface]:
    """Project each person along the brightest light onto the floor at z = 0."""
    light, shadows = LIGHT_DIRECTIONS[0], []
    for body in (surface.body for surface in surfaces if surface.body):
        vertices = body.vertices - (body.vertices[:, 2:] - _SHADOW_HEIGHT_M) * light / light[2]
        albedo = np.tile(_SHADOW_BRIGHTNESS * TILE_ALBEDO, (len(vertices), 1))
        shadows.append(Surface(vertices, body.shaped.model.faces, albedo, closed=True))
    return shadows
