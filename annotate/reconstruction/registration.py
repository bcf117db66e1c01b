"""Register the depth cameras' surface to the polarization image with subpixel accuracy.

A good calibration still has an error of a few millimetres, which is two pixels in that image. It
would offset every fold and contour in the normal labels from the pixels that show it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.geometry.patch import ImagePatch
from polarrig.geometry.transforms import normalize_vectors
from polarrig.polarization import convert_to_grayscale
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

_MAX_SHIFT_RAD = 0.006
"""28 mm at the subject in PHSPD's rig."""
_MAX_INFLATION_M = 0.012
_STEPS_PER_PIXEL = 2
_DIRECTION_COUNT = 32
_SEGMENT_LENGTH_PX = 11
"""The contour's direction and the image's gradient are averaged over this many contour pixels."""
_GRADIENT_FLOOR = 0.1
"""In grey levels. It keeps rounding errors in a flat image from forming a peak."""
_MIN_PEAK_RATIO = 1.3
"""The correlation at the best shift must exceed the median correlation by this factor."""


@dataclass(frozen=True, eq=False)
class Registration:
    """The corrections under which a mesh's silhouette coincides with the image's edges."""

    camera: Camera
    """The polarization camera, with a shifted principal point."""
    inflation_m: float = 0.0
    """The offset along the mesh's normals. Time-of-flight depth reads long, so bodies are thin."""


@dataclass(frozen=True, eq=False)
class EdgeProfiles:
    """The strength of an image's edges at each distance from a silhouette's contour."""

    strengths: FloatArray
    """Summed by the direction of the contour's outward normal, shape (directions, distances)."""
    pixel_size_m: float
    """The width of a pixel at the subject."""

    @classmethod
    def from_image(
        cls, camera: Camera, channels: ImageArray, silhouette: ImagePatch, distance_m: float
    ) -> Self:
        """Measure the image's gradients across the contour. Polarization is not used.

        Args:
            camera: The polarization camera.
            channels: Its image, shape (height, width, 4).
            silhouette: The mask of the clothed surface in that camera.
            distance_m: The subject's distance from the camera.
        """
        radius_px = 3 * _get_search_radius_px(camera)  # A diagonal shift and a dilation add up.
        distances_px = np.linspace(-radius_px, radius_px, 2 * radius_px * _STEPS_PER_PIXEL + 1)
        strengths = np.zeros((_DIRECTION_COUNT, len(distances_px)))
        left, right, top, bottom = silhouette.bounds
        box = (radius_px + 1) * np.array([-1, -1, 2, 2]) + (left, top, right - left, bottom - top)
        intensity = convert_to_grayscale(ImagePatch(channels).extract_region(*box))
        intensity = intensity.astype(np.float32)
        for points, normals in _trace_contours(silhouette.extract_region(*box)):
            positions = points[:, None] + distances_px[:, None] * normals[:, None]
            profiles = cv2.remap(intensity, positions.astype(np.float32), None, cv2.INTER_LINEAR)
            gradients = cv2.blur(cv2.Sobel(profiles, -1, 1, 0, ksize=1), (1, _SEGMENT_LENGTH_PX))
            angles = np.arctan2(normals[:, 1], normals[:, 0])
            directions = np.rint(angles * _DIRECTION_COUNT / (2 * np.pi)) % _DIRECTION_COUNT
            # The image's border is an edge too, and may cut the silhouette.
            is_inside = camera.contains_pixels(positions[:, [0, -1]] + box[:2]).all(axis=1)
            is_member = (directions == np.arange(_DIRECTION_COUNT)[:, None]) & is_inside
            # The square root keeps one strong background edge from outweighing a faint contour.
            strengths += is_member @ np.sqrt(np.abs(gradients) + _GRADIENT_FLOOR)
        return cls(strengths, distance_m / camera.focal_px)


def register_surface(camera: Camera, frames: Sequence[EdgeProfiles]) -> Registration | None:
    """Shift and dilate the silhouettes of `frames` until they coincide with the images' edges.

    Returns:
        The corrections, or None if the correlation has no distinct peak in range.
    """
    if not frames:
        return None
    strengths = np.sum([frame.strengths for frame in frames], axis=0)
    pixel_size_m = float(np.mean([frame.pixel_size_m for frame in frames]))
    radius = _get_search_radius_px(camera) * _STEPS_PER_PIXEL
    max_dilation = min(round(_MAX_INFLATION_M / pixel_size_m * _STEPS_PER_PIXEL), radius)
    angles = np.linspace(0, 2 * np.pi, _DIRECTION_COUNT, endpoint=False)
    shifts = np.arange(-radius, radius + 1)
    correlations = np.zeros((len(shifts), len(shifts), max_dilation + 1))
    for angle, profile in zip(angles, strengths, strict=True):
        offsets = np.rint(np.add.outer(shifts * np.sin(angle), shifts * np.cos(angle)))
        windows = np.lib.stride_tricks.sliding_window_view(profile, max_dilation + 1)
        correlations += windows[offsets.astype(int) + len(profile) // 2]
    row, column, dilation = np.unravel_index(correlations.argmax(), correlations.shape)
    shift = shifts[[column, row]]
    is_distinct = correlations.max() > _MIN_PEAK_RATIO * np.median(correlations[..., dilation])
    if not is_distinct or np.abs(shift).max() == radius:
        return None
    matrix = camera.matrix.copy()
    matrix[:2, 2] += shift / _STEPS_PER_PIXEL
    inflation_m = float(dilation / _STEPS_PER_PIXEL * pixel_size_m)
    return Registration(replace(camera, matrix=matrix), inflation_m)


def _get_search_radius_px(camera: Camera) -> int:
    return max(2, round(_MAX_SHIFT_RAD * camera.focal_px))


def _trace_contours(mask: BoolArray) -> list[tuple[FloatArray, FloatArray]]:
    """Return each contour's smoothed points and outward unit normals, both of shape (points, 2)."""
    contours = []
    for contour in cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]:
        if len(pixels := contour[:, 0]) > 3 * _SEGMENT_LENGTH_PX:
            offsets = range(-(_SEGMENT_LENGTH_PX // 2), _SEGMENT_LENGTH_PX // 2 + 1)
            points = np.mean([np.roll(pixels, offset, axis=0) for offset in offsets], axis=0)
            tangents = np.roll(points, -2, axis=0) - np.roll(points, 2, axis=0)
            normals = normalize_vectors(tangents[:, ::-1] * (-1, 1))
            # The traced pixels are the last ones inside the mask.
            contours.append((points + normals / 2, normals))
    return contours
