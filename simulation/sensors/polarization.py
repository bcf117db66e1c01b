"""The simulated polarization camera."""

from collections.abc import Sequence

import numpy as np
from numba import njit

from polarrig.geometry.camera import Camera
from polarrig.geometry.raycast import RayHits
from polarrig.geometry.transforms import normalize_vectors
from polarrig.polarization import apply_sensor_response, compute_reflected_channels, sample_mosaic
from polarrig.utils.arrays import FloatArray, ImageArray
from simulation.conditions import Conditions
from simulation.scene.surfaces import Surface
from simulation.sensors.noise import NoisePool
from simulation.sensors.render import (
    GREY_FROM_BGR,
    LIGHT_DIRECTIONS,
    SceneRenderer,
    StreamSamples,
    shade_diffuse,
)

_FULL_WELL_ELECTRONS = 10_000
_SPECULAR_EXPONENT = 30


class SimulatedPolarizationSensor:
    """A polarization camera with read noise of one grey level (Zou et al. 2020, supplement)."""

    def __init__(
        self, camera: Camera, room: Surface, conditions: Conditions, rng: np.random.Generator
    ) -> None:
        self._camera, self._conditions = camera, conditions
        self._renderer = SceneRenderer(camera, room, self._shade_surface)
        self._background = sample_mosaic(self._renderer.background.values)
        self._noise = NoisePool.from_standard_normal(self._background.size, rng)

    def _shade_surface(self, hits: RayHits, surface: Surface) -> FloatArray:
        """Return the intensity behind each of the four polarizers, shape (hits, 4)."""
        camera, rotation = self._camera, self._camera.camera_from_world[:3, :3]
        rays = hits.interpolate_at_hits((surface.vertices - camera.position) @ rotation.T)
        normals = normalize_vectors(hits.interpolate_at_hits(surface.normals @ rotation.T))
        specular = None
        if self._conditions.specular:  # Blinn-Phong highlights.
            lights = (LIGHT_DIRECTIONS @ rotation.T).astype(np.float32)
            half_vectors = (normalize_vectors(light - normalize_vectors(rays)) for light in lights)
            highlights = [
                np.einsum("pa,pa->p", normals, half_vector) ** _SPECULAR_EXPONENT
                for half_vector in half_vectors
            ]
            specular = self._conditions.specular * np.sum(highlights, axis=0)
        diffuse = shade_diffuse(hits, surface) @ GREY_FROM_BGR
        channels = compute_reflected_channels(normals, rays, diffuse, specular)
        return apply_sensor_response(self._conditions.exposure * channels, camera.polarimetry)

    def expose(self, surfaces: Sequence[Surface]) -> StreamSamples:
        """Render a raw 8-bit mosaic, with twice the camera's width and height."""
        buffer = self._renderer.render_surfaces(surfaces)
        noise = self._noise.sample_image(self._background.shape)
        window = tuple(slice(2 * axis.start, 2 * axis.stop) for axis in buffer.window)
        shot_variance = self._conditions.shot_noise * 255**2 / _FULL_WELL_ELECTRONS
        mosaic = _digitize_mosaic(self._background, noise, shot_variance)
        foreground = sample_mosaic(buffer.values)
        mosaic[window] = _digitize_mosaic(foreground, noise[window].copy(), shot_variance)
        return {"polarization": mosaic}


@njit(cache=True, nogil=True, fastmath=True)
def _digitize_mosaic(
    intensities: FloatArray, noise: FloatArray, shot_variance_at_full_scale: float
) -> ImageArray:
    """Add read and shot noise to intensities from 0 to 1, and quantize them to 8 bits."""
    levels = np.empty(intensities.shape, np.uint8)
    read_variance, full_scale = np.float32(1), np.float32(255)
    shot_variance = np.float32(shot_variance_at_full_scale)
    for row in range(intensities.shape[0]):
        for column in range(intensities.shape[1]):
            intensity = intensities[row, column]
            noise_std = np.sqrt(read_variance + shot_variance * abs(intensity))
            level = full_scale * intensity + noise_std * noise[row, column]
            clipped_level = min(max(level + np.float32(0.5), np.float32(0)), full_scale)
            levels[row, column] = np.int32(clipped_level)
    return levels
