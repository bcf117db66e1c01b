"""The simulated time-of-flight camera."""

from collections.abc import Sequence

import cv2
import numpy as np
from numba import njit

from polarrig.geometry.camera import Camera
from polarrig.geometry.raycast import RayHits
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import KinectJoint
from polarrig.utils.arrays import FloatArray, ImageArray
from simulation.conditions import Conditions
from simulation.scene.surfaces import Surface
from simulation.sensors.noise import NoisePool
from simulation.sensors.render import (
    BACKGROUND_INDEX,
    SceneRenderer,
    StreamSamples,
    apply_texture,
)
from simulation.sensors.skeletons import simulate_kinect_skeleton

_MIN_DEPTH_M, _MAX_DEPTH_M = 0.5, 8.0
_EDGE_STEP_M = 0.1
"""A larger depth step between adjacent pixels is an edge. Beyond 2.5 m, it grows with depth."""
_FLYING_PIXEL_THRESHOLD = 0.7
"""An edge pixel whose uniform random value exceeds this is a flying pixel."""
_HOLE_PROBABILITY, _EDGE_HOLE_PROBABILITY = 0.003, 0.15
_MULTIPATH_HEIGHT_M = 0.25
"""The multipath bias falls to 1/e at this height above the floor."""
_UNBIASED_ALBEDO = 0.5


class SimulatedDepthSensor:
    """A time-of-flight camera, with the Kinect's infrared, body index and skeleton streams."""

    def __init__(
        self, camera: Camera, room: Surface, conditions: Conditions, rng: np.random.Generator
    ) -> None:
        self._camera, self._conditions, self._rng = camera, conditions, rng
        self._ray_directions = normalize_vectors(camera.pixel_rays)
        self._range_per_z = 1 / self._ray_directions[..., 2]
        self._noise_std_per_z = conditions.depth_noise * self._range_per_z
        self._renderer = SceneRenderer(camera, room, self._shade_surface)
        self._normal_noise = NoisePool.from_standard_normal(self._range_per_z.size, rng)
        self._uniform_noise = NoisePool.from_uniform(self._range_per_z.size, rng)

    def _shade_surface(self, hits: RayHits, surface: Surface) -> FloatArray:
        """Return the cosine of incidence, the range bias and, with infrared, the reflectance."""
        rotation = self._camera.camera_from_world[:3, :3]
        normals = hits.interpolate_at_hits(surface.normals @ rotation.T)
        directions = hits.gather_at_hits(self._ray_directions[hits.slices])
        cosines = np.abs(np.einsum("pa,pa->p", normals, directions))
        channels = [cosines, self._compute_range_bias_m(hits, surface, cosines)]
        if self._conditions.hair_dropouts and surface.is_dark_hair is not None:
            # As at grazing incidence, no light returns.
            is_hair = hits.interpolate_at_hits(surface.is_dark_hair[:, None])[:, 0] > 0.5
            channels[0] = np.where(is_hair, 0, cosines)
        if not self._conditions.infrared:
            return np.column_stack(channels)
        colors = apply_texture(hits, surface, hits.interpolate_at_hits(surface.albedo))
        # The red albedo approximates the infrared one.
        return np.column_stack([*channels, colors[:, 2]])

    def _compute_range_bias_m(
        self, hits: RayHits, surface: Surface, cosines: FloatArray
    ) -> FloatArray:
        """Return the excess range from multipath, dark surfaces and grazing incidence."""
        conditions = self._conditions
        vertex_values = np.column_stack([surface.vertices[:, 2], surface.albedo[:, 2]])
        heights_m, albedos = hits.interpolate_at_hits(vertex_values).T
        return (
            conditions.multipath_bias_m * np.exp(-heights_m.clip(min=0) / _MULTIPATH_HEIGHT_M)
            + conditions.dark_bias_m * (1 - albedos / _UNBIASED_ALBEDO).clip(min=0)
            + conditions.grazing_bias_m * (1 - cosines)
        )

    def expose(self, surfaces: Sequence[Surface]) -> StreamSamples:
        """Render a 16-bit depth image, and each other stream that the conditions enable."""
        buffer, background = self._renderer.render_surfaces(surfaces), self._renderer.background
        values, z_m = background.values.copy(), background.depth.copy()
        values[buffer.window], z_m[buffer.window] = buffer.values, buffer.depth
        z_m = np.minimum(z_m, 2 * _MAX_DEPTH_M)
        biased_z_m = z_m + values[..., 1] / self._range_per_z
        samples: StreamSamples = {"depth": self._measure_depth_mm(biased_z_m, values[..., 0])}
        if self._conditions.infrared:
            samples["infrared"] = self._measure_infrared(z_m, values[..., 0], values[..., 2])
        if self._conditions.body_index:
            surface_indices = background.surface_indices.copy()
            surface_indices[buffer.window] = buffer.surface_indices
            person_indices = [index for index, surface in enumerate(surfaces) if surface.body]
            is_person = np.isin(surface_indices, person_indices) & (samples["depth"] > 0)
            samples["body_index"] = np.where(is_person, surface_indices, np.uint8(BACKGROUND_INDEX))
        if self._conditions.skeletons:
            skeletons = [
                simulate_kinect_skeleton(
                    surface.body, self._camera, z_m, self._conditions, self._rng
                )
                for index, surface in enumerate(surfaces)
                if surface.body and (buffer.surface_indices == index).any()
            ]
            samples["skeletons"] = np.reshape(skeletons, (-1, len(KinectJoint), 4))
        return samples

    def _measure_infrared(
        self, z_m: FloatArray, cosines: FloatArray, reflectance: FloatArray
    ) -> ImageArray:
        intensity = reflectance * (0.3 + 0.7 * cosines) / (z_m * self._range_per_z) ** 2
        levels = cv2.GaussianBlur(30_000 * intensity, (3, 3), 0.5)
        levels += (15 + 0.01 * levels) * self._normal_noise.sample_image(z_m.shape)
        return np.clip(levels, 0, 65_535).astype(np.uint16)

    def _measure_depth_mm(self, z_m: FloatArray, cosines: FloatArray) -> ImageArray:
        random_images = (
            self._uniform_noise.sample_image(z_m.shape),
            self._uniform_noise.sample_image(z_m.shape),
            self._normal_noise.sample_image(z_m.shape),
        )
        return _simulate_time_of_flight_mm(
            z_m,
            (cv2.erode(z_m, None), cv2.dilate(z_m, None)),
            np.ascontiguousarray(cosines),
            self._noise_std_per_z,
            random_images,
            np.float32(self._camera.depth_offset_m),
            np.float32(1000 / self._camera.depth_scale),
        )


@njit(cache=True, nogil=True, error_model="numpy")
def _simulate_time_of_flight_mm(
    z_m: FloatArray,
    neighborhood_bounds_m: tuple[FloatArray, FloatArray],
    cosines: FloatArray,
    noise_std_per_z: FloatArray,
    random_images: tuple[FloatArray, FloatArray, FloatArray],
    offset_m: float,
    levels_per_m: float,
) -> ImageArray:
    """Add flying pixels, holes, noise and bias to true depth, and quantize it.

    Args:
        z_m: The true depth, shape (height, width), like all the other images.
        neighborhood_bounds_m: The minimum and maximum of `z_m` in each 3 x 3 neighborhood.
        cosines: The cosine of the angle of incidence.
        noise_std_per_z: The noise per metre of depth, at normal incidence.
        random_images: Two uniform images and one standard normal image.
        offset_m: The correction that would remove the sensor's bias.
        levels_per_m: The output's scale.
    """
    min_z_m, max_z_m = neighborhood_bounds_m
    event_values, mixing_weights, noise = random_images
    readings = np.empty(z_m.shape, np.uint16)
    for row in range(z_m.shape[0]):
        for column in range(z_m.shape[1]):
            depth, cosine = z_m[row, column], cosines[row, column]
            event_value = event_values[row, column]
            step = max_z_m[row, column] - min_z_m[row, column]
            is_edge = step > _EDGE_STEP_M * max(depth / 2.5, 1)
            # An edge pixel mixes the light from both sides, and reads any depth between them.
            mixed_depth = min_z_m[row, column] + step * mixing_weights[row, column]
            depth = mixed_depth if is_edge & (event_value > _FLYING_PIXEL_THRESHOLD) else depth
            grazing_probability = max(1.2 - 6 * cosine, 0)  # Positive beyond 78 degrees.
            is_hole = event_value < (
                _HOLE_PROBABILITY + _EDGE_HOLE_PROBABILITY * is_edge + grazing_probability
            )
            is_hole |= (depth < _MIN_DEPTH_M) | (depth > _MAX_DEPTH_M)
            noise_std = noise_std_per_z[row, column] * depth / max(cosine, np.float32(0.25))
            depth += noise_std * noise[row, column] - offset_m
            readings[row, column] = np.int32(depth * levels_per_m + np.float32(0.5)) * (not is_hole)
    return readings
