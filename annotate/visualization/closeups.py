"""Crops of the subject in each camera, for the review page and the report."""

from base64 import b64encode
from dataclasses import dataclass

import cv2
import numpy as np

from annotate.pipeline.stages.subject_detection import read_reviewed_detections
from annotate.storage.takes import TakeHandle
from annotate.visualization.overlay import (
    CROP_RELATIVE_SIZE,
    compute_crop_box,
    convert_to_display_image,
    draw_body,
    pose_body_at_time,
)
from fitting.model.body import PosedBody, ShapedBody
from fitting.model.motion import Motion
from polarrig.geometry.camera import Camera
from polarrig.io.codecs import encode_jpeg
from polarrig.utils.arrays import ImageArray

_KEYPOINT_BGR = (40, 140, 255)
_JPEG_QUALITY = 80


@dataclass(frozen=True, eq=False)
class Closeup:
    """One camera's crop of the subject. Both images are None if the take lacks that image."""

    camera: Camera
    """The camera, cropped and scaled to match the images."""
    posed_body: PosedBody | None
    """The label at this camera's exposure time, or None if the frame has no label."""
    plain_image: ImageArray | None
    overlay_image: ImageArray | None
    """The image with the body and the detected keypoints."""


def render_closeups(
    handle: TakeHandle, body: ShapedBody, motion: Motion, frame: int, height_px: int
) -> list[Closeup]:
    """Render one frame's closeups: the polarization cameras first, then the color cameras.

    Args:
        handle: The take.
        body: The subject's shape.
        motion: All frames of the take, with NaN for the unlabelled ones.
        frame: The frame's index.
        height_px: The maximum height of each image.
    """
    take, frames = handle.loaded, np.array([frame])
    color_cameras = take.get_cameras("color")
    detections = read_reviewed_detections(handle, frames)
    keypoints = dict(zip(color_cameras, detections.keypoints[0], strict=True))
    keypoint_radius_px = max(2, height_px // 160)
    closeups = []
    for camera in (*take.get_cameras("polarization"), *color_cameras):
        posed_body = pose_body_at_time(body, motion, frame, take.get_times_s(frames, camera.name))
        left, top, width, height = compute_crop_box(
            camera, posed_body.joints if posed_body else None
        )
        scale = height_px * min(CROP_RELATIVE_SIZE / (width, height))
        crop_camera = camera.with_crop(left, top, width, height).with_scale(scale)
        if not (decoded := take.image(camera.name, frame)):
            closeups.append(Closeup(crop_camera, posed_body, None, None))
            continue
        stride = 2 if decoded.pixels.ndim == 2 else 1  # A mosaic has 2 by 2 samples per pixel.
        crop = decoded.pixels[
            stride * top : stride * (top + height), stride * left : stride * (left + width)
        ]
        plain_image = convert_to_display_image(crop, crop_camera)
        overlay = plain_image.copy()
        if posed_body:
            draw_body(overlay, crop_camera, posed_body)
        for x, y, confidence in keypoints.get(camera, ()):
            if confidence > 0:
                center = round((x - left) * scale), round((y - top) * scale)
                cv2.circle(overlay, center, keypoint_radius_px, _KEYPOINT_BGR, -1, cv2.LINE_AA)
        closeups.append(Closeup(crop_camera, posed_body, plain_image, overlay))
    return closeups


def encode_data_url(image: ImageArray) -> str:
    """Encode a BGR image as a JPEG `data:` URL."""
    return f"data:image/jpeg;base64,{b64encode(encode_jpeg(image, _JPEG_QUALITY)).decode()}"
