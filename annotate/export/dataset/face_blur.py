"""Anonymize faces in color, polarization and depth images."""

from collections.abc import Iterable, Mapping, Sequence

import cv2

from annotate.export.dataset.head_detection import IncrementalPersonDetector, detect_heads
from annotate.export.dataset.head_regions import (
    HeadRegion,
    locate_heads,
    locate_subject_head,
    project_head,
)
from annotate.reconstruction.masks import render_silhouette
from annotate.reconstruction.occlusion import remove_hidden_pixels
from fitting.model.body import PosedBody
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray, ImageArray

# The number of averaged cells across a blurred head, and across a fully blurred image.
_HEAD_CELL_COUNT = 4
_IMAGE_CELL_COUNT = 24


def blur_faces(
    images: Mapping[Camera, ImageArray],
    subject: PosedBody | None,
    detectors: Mapping[Camera, IncrementalPersonDetector],
    others: Sequence[PosedBody] = (),
) -> dict[Camera, ImageArray]:
    """Blur the subject's head and all detected heads in the views of one frame.

    A head that is detected in two views is triangulated and blurred in all views, including those
    where the subject partly occludes it. In depth images it is erased instead.

    Args:
        images: Each camera's BGR image, polarization channels or depth. They are not modified.
        subject: The fitted body. If it is None the head could be anywhere, so the whole of each
            image is blurred.
        detectors: Each camera's detector, reused across consecutive frames.
        others: The other fitted bodies, whose heads are blurred whether or not they are detected.

    Returns:
        The blurred images by camera.
    """
    if subject is None:
        return {camera: _blur_image(image, _IMAGE_CELL_COUNT) for camera, image in images.items()}
    model = subject.shaped.model
    subject_head = locate_subject_head(subject)
    depth_images = {camera: image for camera, image in images.items() if camera.kind == "depth"}
    images = {camera: image for camera, image in images.items() if camera.kind != "depth"}
    masks = {
        camera: remove_hidden_pixels(
            camera, render_silhouette(camera, subject.vertices, model), subject, others
        )
        for camera in images
    }

    regions: list[HeadRegion] = []
    for camera, image in images.items():
        regions += detect_heads(camera, image, detectors[camera], masks[camera], subject_head)
    positions = [*locate_heads(regions, subject_head), *map(locate_subject_head, others)]
    regions += [
        region
        for camera in images
        for position in positions
        if (region := project_head(camera, position))
    ]

    results = {
        camera: erase_heads(camera, depth, positions) for camera, depth in depth_images.items()
    }
    for camera, image in images.items():
        # A head that appears smaller than the subject's is behind them, or is a false positive on
        # their clothing. Either way, the subject's own pixels are restored over its blur.
        mask, camera_regions = masks[camera], [each for each in regions if each.camera is camera]
        background = [region for region in camera_regions if region.is_behind(subject_head)]
        foreground = [region for region in camera_regions if region not in background]
        result = _blur_regions(image, background)
        result[mask.slices][mask.values] = image[mask.slices][mask.values]
        results[camera] = _blur_regions(result, foreground)
    return results


def erase_heads(camera: Camera, depth: ImageArray, positions: Iterable[FloatArray]) -> ImageArray:
    """Return a copy of a depth image with no readings around each head's world position.

    Blurring would create false surfaces.
    """
    result = depth.copy()
    for position in positions:
        if region := project_head(camera, position):
            result[region.slices] = 0
    return result


def _blur_regions(image: ImageArray, regions: Iterable[HeadRegion]) -> ImageArray:
    """Return a copy of `image` with each region's bounding square blurred."""
    result = image.copy()
    for region in regions:
        if (pixels := result[region.slices]).size:
            pixels[:] = _blur_image(pixels, _HEAD_CELL_COUNT)
    return result


def _blur_image(pixels: ImageArray, cell_count: int) -> ImageArray:
    """Downsample to `cell_count` cells a side and upsample. Unlike a Gaussian, this is one-way."""
    cells = cv2.resize(pixels, (cell_count, cell_count), interpolation=cv2.INTER_AREA)
    return cv2.resize(cells, pixels.shape[1::-1], interpolation=cv2.INTER_LINEAR)
