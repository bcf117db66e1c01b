"""Drawing of the fitted body over a take's images."""

from collections.abc import Sequence

import cv2
import numpy as np

from annotate.reconstruction.occlusion import remove_hidden_pixels
from fitting.model.body import PosedBody, ShapedBody
from fitting.model.motion import Motion
from polarrig.geometry.camera import Camera
from polarrig.geometry.patch import ImagePatch
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.polarization import convert_to_grayscale, split_mosaic
from polarrig.utils.arrays import FloatArray, ImageArray

_BODY_COLORS_BGR = (
    (255, 200, 130),
    (90, 180, 255),
    (140, 225, 120),
    (220, 140, 245),
    (110, 240, 250),
    (255, 150, 170),
)
CROP_RELATIVE_SIZE = np.array([3 / 4, 1])
"""A crop's width and height, relative to its height."""
_CROP_MARGIN_M = 0.28
_BODY_OPACITY = 0.6


def get_person_color(person: int | None) -> tuple[int, int, int]:
    """Return the BGR color of the person with this number, or of a take's only subject."""
    return _BODY_COLORS_BGR[((person or 1) - 1) % len(_BODY_COLORS_BGR)]


def draw_body(
    image: ImageArray,
    camera: Camera,
    body: PosedBody,
    color_bgr: tuple[int, int, int] = _BODY_COLORS_BGR[0],
    others: Sequence[PosedBody] = (),
) -> None:
    """Draw a translucent body into a BGR image of the camera's size, unless `others` hide it."""
    vertices, faces = body.vertices, body.shaped.model.faces
    hits = cast_rays(camera, vertices, faces, closed=True)
    if not hits.mask.any():
        return
    view_directions = normalize_vectors(camera.position - vertices)
    cosines = np.einsum("va,va->v", body.vertex_normals, view_directions)
    vertex_colors = np.outer(0.25 + 0.75 * cosines.clip(0, 1), color_bgr)
    shaded = cv2.convertScaleAbs(hits.interpolate_image(vertex_colors))
    silhouette = remove_hidden_pixels(camera, ImagePatch(hits.mask, *hits.box[:2]), body, others)
    region, mask = image[hits.slices], silhouette.values.view(np.uint8)
    blended = cv2.addWeighted(region, 1 - _BODY_OPACITY, shaded, _BODY_OPACITY, 0)
    # On blue or dark clothes, only the contour shows where the body ends.
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.copyTo(cv2.drawContours(blended, contours, -1, color_bgr), mask, region)


def convert_to_display_image(pixels: ImageArray, camera: Camera) -> ImageArray:
    """Convert a color or polarization image to 8-bit BGR, resized to the camera's size."""
    is_polarization = camera.kind == "polarization"
    channels = split_mosaic(pixels) if is_polarization else pixels
    # Area interpolation is five times faster at a factor of exactly two.
    while len(channels) >= 2 * camera.size[1]:
        channels = cv2.resize(channels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    resized = cv2.resize(channels, camera.size)
    if is_polarization:
        return cv2.cvtColor(convert_to_grayscale(resized), cv2.COLOR_GRAY2BGR)
    return resized


def pose_body_at_time(
    body: ShapedBody, motion: Motion, frame: int, time_s: FloatArray
) -> PosedBody | None:
    """Pose the body at a time near a frame, by interpolating the neighboring labels.

    An overlay must use its camera's own exposure time, or a fast limb appears misplaced.

    Args:
        body: The subject's shape.
        motion: All frames of the take, with NaN for the unlabelled ones.
        frame: The frame's index.
        time_s: Shape (1,).

    Returns:
        The posed body, or None if `frame` has no label.
    """
    neighbors = np.arange(max(frame - 1, 0), min(frame + 2, len(motion)))
    neighbors = neighbors[np.isfinite(motion.translations[neighbors, 0])]
    if frame not in neighbors:
        return None
    resampled = motion[neighbors].resample(time_s)
    return body.with_pose(resampled.poses[0], resampled.translations[0])


def compute_crop_box(camera: Camera, joints: FloatArray | None) -> tuple[int, int, int, int]:
    """Return left, top, width and height around `joints` (24, 3), or the full image."""
    pixels = np.full((1, 2), np.nan) if joints is None else camera.project(joints)
    if joints is None or not (np.isfinite(pixels).all() and camera.contains_pixels(pixels).any()):
        return 0, 0, *camera.size
    range_m = transform_points(camera.camera_from_world, joints[0])[2]
    extent = np.ptp(pixels, axis=0) + 2 * _CROP_MARGIN_M * camera.focal_px / range_m
    size = np.minimum(max(extent / CROP_RELATIVE_SIZE) * CROP_RELATIVE_SIZE, camera.size).astype(
        int
    )
    corner = (pixels.min(axis=0) + pixels.max(axis=0) - size) / 2
    left, top = corner.clip(0, camera.size - size).astype(int).tolist()
    return left, top, int(size[0]), int(size[1])
