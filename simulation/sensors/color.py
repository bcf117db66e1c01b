"""The simulated color camera."""

from collections.abc import Sequence

import cv2
import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.geometry.raycast import RayHits
from polarrig.utils.arrays import ImageArray
from simulation.conditions import Conditions
from simulation.scene.surfaces import Surface
from simulation.sensors.noise import NoisePool
from simulation.sensors.render import (
    SceneRenderer,
    StreamSamples,
    shade_diffuse,
)
from simulation.sensors.shutter import build_floor_shadows, sample_shutter_surfaces


class SimulatedColorSensor:
    """A color camera with slight lens blur, and noise of about 1.5 grey levels."""

    def __init__(
        self, camera: Camera, room: Surface, conditions: Conditions, rng: np.random.Generator
    ) -> None:
        self._camera, self._conditions = camera, conditions
        self._renderer = SceneRenderer(camera, room, self._shade_surface)
        self._background = self._apply_lens_blur(self._renderer.background.values)
        self._noise = NoisePool.from_integers(self._background.size, 4, rng)

    @staticmethod
    def _shade_surface(hits: RayHits, surface: Surface) -> ImageArray:
        return np.rint(255 * shade_diffuse(hits, surface)).clip(0, 255).astype(np.uint8)

    @staticmethod
    def _apply_lens_blur(image: ImageArray) -> ImageArray:
        return cv2.GaussianBlur(image, (3, 3), 0.6)

    def expose(self, surfaces: Sequence[Surface]) -> StreamSamples:
        """Render an 8-bit BGR image."""
        window, values = self._render_exposure(surfaces)
        # The difference of two unsigned noise images has zero mean.
        positive_noise = self._noise.sample_image(self._background.shape)
        negative_noise = self._noise.sample_image(self._background.shape)
        image = cv2.add(self._background, positive_noise)
        image[window] = cv2.add(self._apply_lens_blur(values), positive_noise[window])
        return {"color": cv2.subtract(image, negative_noise, image)}

    def _render_exposure(
        self, surfaces: Sequence[Surface]
    ) -> tuple[tuple[slice, slice], ImageArray]:
        """Return the region that the surfaces cover, and its mean over the exposure."""
        shadows = build_floor_shadows(surfaces) if self._conditions.shadows else []
        buffers = [
            self._renderer.render_surfaces([*sample, *shadows])
            for sample in sample_shutter_surfaces(surfaces, self._camera, self._conditions)
        ]
        if len(buffers) == 1:
            return buffers[0].window, buffers[0].values
        background = self._renderer.background
        total = background.values * np.int16(len(buffers))
        for buffer in buffers:
            total[buffer.window] += buffer.values.astype(np.int16)
            total[buffer.window] -= background.values[buffer.window]
        return background.window, cv2.convertScaleAbs(total, alpha=1 / len(buffers))
