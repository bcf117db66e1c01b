"""Shading of surfaces, and depth-buffered rendering of moving surfaces over a cached background."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numba import njit

from polarrig.geometry.camera import Camera
from polarrig.geometry.raycast import RayHits, cast_rays
from polarrig.geometry.transforms import normalize_vectors
from polarrig.io.codecs import StreamKind
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray
from simulation.scene.surfaces import Surface

BACKGROUND_INDEX = 255
"""The surface index of a pixel that shows no moving surface, as in the Kinect's body index."""
LIGHT_DIRECTIONS = normalize_vectors(
    np.array([[-0.5, -0.7, 0.6], [0.7, -0.4, 0.5], [0.0, 0.8, 0.7]])
)
"""Unit vectors in the world that point towards the studio's directional lights."""
_LIGHT_INTENSITIES = np.array([0.42, 0.26, 0.24])
_AMBIENT_INTENSITY = 0.42
_BLUR_MARGIN_PX = 2

GREY_FROM_BGR = np.array([0.114, 0.587, 0.299], np.float32)

type StreamSamples = dict[StreamKind, ImageArray]
type Shader = Callable[[RayHits, Surface], FloatArray]
"""Returns a surface's values at the hits' `pixel_indices`, shape (hits, channels)."""


@dataclass(frozen=True)
class RenderBuffer:
    """The rendered values in a rectangular region of a camera's image.

    Attributes:
        window: The region's rows and columns in the full image.
        values: The shader's output, shape (height, width, channels).
        depth: z in metres, shape (height, width). It is infinite where the ray hits nothing.
        surface_indices: The index of the moving surface at each pixel, or `BACKGROUND_INDEX`.
    """

    window: tuple[slice, slice]
    values: FloatArray
    depth: FloatArray
    surface_indices: ImageArray

    def draw_hits(self, hits: RayHits, values: FloatArray, surface_index: int) -> None:
        """Write `values`, shape (hits, channels), where the hits pass the depth test."""
        left, top = hits.box[0] - self.window[1].start, hits.box[1] - self.window[0].start
        _draw_with_depth_test(
            self.values,
            self.depth,
            self.surface_indices,
            left,
            top,
            hits.depth,
            hits.pixel_indices,
            np.ascontiguousarray(values.T),
            surface_index,
        )


@njit(cache=True, nogil=True, error_model="numpy")
def _draw_with_depth_test(
    values: FloatArray,
    depth: FloatArray,
    surface_indices: ImageArray,
    left: int,
    top: int,
    hit_depth: FloatArray,
    pixel_indices: IntArray,
    hit_channels: FloatArray,
    surface_index: int,
) -> None:
    width, flat_hit_depth = np.uint32(hit_depth.shape[1]), hit_depth.ravel()
    for hit in range(len(pixel_indices)):
        pixel_index = pixel_indices[hit]
        row = np.uint32(pixel_index // width)
        y, x = np.uint32(top + row), np.uint32(left + pixel_index - row * width)
        if flat_hit_depth[pixel_index] < depth[y, x]:
            depth[y, x], surface_indices[y, x] = flat_hit_depth[pixel_index], surface_index
            for channel in range(len(hit_channels)):
                values[y, x, channel] = hit_channels[channel, hit]


class SceneRenderer:
    """Renders one camera's view with one shader.

    Attributes:
        background: The full image of the room, which is rendered once.
    """

    def __init__(self, camera: Camera, room: Surface, shader: Shader) -> None:
        self._camera, self._shader = camera, shader
        hits = cast_rays(camera, room.vertices, room.faces)
        values = shader(hits, room)
        width, height = camera.size
        self.background = RenderBuffer(
            (slice(0, height), slice(0, width)),
            np.zeros((height, width, values.shape[1]), values.dtype),
            np.full((height, width), np.inf, np.float32),
            np.full((height, width), BACKGROUND_INDEX, np.uint8),
        )
        self.background.draw_hits(hits, values, BACKGROUND_INDEX)

    def render_surfaces(self, surfaces: Sequence[Surface]) -> RenderBuffer:
        """Render the region of the image that `surfaces` cover, plus a margin for blurring."""
        surface_hits = [
            cast_rays(self._camera, surface.vertices, surface.faces, closed=surface.closed)
            for surface in surfaces
        ]
        boxes = np.array([hits.box for hits in surface_hits if hits.depth.size] or [(0, 0, 1, 1)])
        min_corner, max_corner = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
        left, top = np.maximum(min_corner - _BLUR_MARGIN_PX, 0)
        right, bottom = np.minimum(max_corner + _BLUR_MARGIN_PX, self._camera.size)
        window = slice(top, bottom), slice(left, right)
        buffer = RenderBuffer(
            window,
            self.background.values[window].copy(),
            self.background.depth[window].copy(),
            self.background.surface_indices[window].copy(),
        )
        for index, (hits, surface) in enumerate(zip(surface_hits, surfaces, strict=True)):
            buffer.draw_hits(hits, self._shader(hits, surface), index)
        return buffer


def shade_diffuse(hits: RayHits, surface: Surface) -> FloatArray:
    """Return the diffuse BGR color under the studio's lights, shape (hits, 3). White is 1."""
    normals = surface.normals
    if not surface.closed:  # A two-sided surface is lit on the side that faces the camera.
        facing = np.einsum("va,va->v", normals, hits.camera.position - surface.vertices)
        normals = normals * np.sign(facing)[:, None]
    vertex_colors = _compute_vertex_colors(surface.albedo, normals)
    return apply_texture(hits, surface, hits.interpolate_at_hits(vertex_colors))


@njit(cache=True, nogil=True)
def _compute_vertex_colors(albedo: FloatArray, normals: FloatArray) -> FloatArray:
    colors = np.empty(albedo.shape, np.float32)
    for vertex in range(len(albedo)):
        irradiance = _AMBIENT_INTENSITY
        for light in range(len(LIGHT_DIRECTIONS)):
            cosine = (
                normals[vertex, 0] * LIGHT_DIRECTIONS[light, 0]
                + normals[vertex, 1] * LIGHT_DIRECTIONS[light, 1]
                + normals[vertex, 2] * LIGHT_DIRECTIONS[light, 2]
            )
            irradiance += max(cosine, 0) * _LIGHT_INTENSITIES[light]
        for channel in range(3):
            colors[vertex, channel] = albedo[vertex, channel] * irradiance
    return colors


def apply_texture(hits: RayHits, surface: Surface, colors: FloatArray) -> FloatArray:
    """Multiply `colors`, shape (hits, 3), by the surface's texture, if it has one."""
    if surface.texture is None or surface.uv is None or not len(colors):
        return colors
    # The texture is downsampled to about two texels per pixel, so that fine detail does not alias.
    visible_fraction = np.ptp(hits.interpolate_at_hits(surface.uv), axis=0).prod()
    visible_texel_count = visible_fraction * np.prod(surface.texture.shape[:2])
    scale = min(1.0, 2 * np.sqrt(len(colors) / max(visible_texel_count, 1)))
    size = np.ceil(np.multiply(surface.texture.shape[1::-1], scale)).astype(int)
    texture = cv2.resize(surface.texture / np.float32(255), size, interpolation=cv2.INTER_AREA)
    texture = cv2.GaussianBlur(texture, (3, 3), 0.7)
    texel_map = hits.interpolate_image(surface.uv) * size.astype(np.float32) - 0.5
    texels = cv2.remap(texture, texel_map, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return colors * hits.gather_at_hits(np.atleast_3d(texels))
