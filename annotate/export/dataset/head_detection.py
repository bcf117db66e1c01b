"""Detect the heads of people who have no label, in one camera's images."""

from collections.abc import Iterator
from math import ceil

import cv2
import numpy as np

from annotate.detection.detectors.blazepose import PersonCrop, find_landmarks, find_people
from annotate.export.dataset.head_regions import HeadRegion
from polarrig.geometry.camera import Camera
from polarrig.geometry.patch import ImagePatch
from polarrig.polarization import convert_to_grayscale
from polarrig.utils.arrays import FloatArray, ImageArray

_CLOTHING_MARGIN_M = 0.07
_MIN_COVERED_FRACTION, _MAX_COVERED_SIZE_RATIO = 0.9, 0.7
_FACE_LANDMARKS = slice(0, 11)
_MIN_PRESENCE = 0.2
"""Lower than for annotation, because a missed face is worse than a false positive."""
_CROP_TO_HEAD_RADIUS_RATIO = 7
"""A crop's radius is about four head heights, unless the person is crouching."""
_MAX_DISTANT_RADIUS_FRACTION = 1 / 16
"""The largest head radius accepted from a tile, as a fraction of the image's shorter side."""
_BLOCK_SIZE_PX = 8
_CHANGE_THRESHOLD = 5
"""A region has changed if the mean of any block has changed by more than this many gray levels."""


class IncrementalPersonDetector:
    """Detects people in one camera's consecutive images, rerunning only in changed regions."""

    def __init__(self) -> None:
        self._cache: dict[tuple[int, ...], tuple[ImageArray, list[PersonCrop]]] = {}
        """For each region: its block means at the last detection, and the detected people."""

    def detect_people(
        self, image: ImageArray, subject_mask: ImagePatch, margin_px: float
    ) -> tuple[list[PersonCrop], list[PersonCrop]]:
        """Detect people in the whole image, and in tiles for those who are far from the camera.

        Args:
            image: BGR, shape (height, width, 3).
            subject_mask: The subject's silhouette. Changes inside it are ignored.
            margin_px: The distance by which `subject_mask` is dilated.

        Returns:
            The detections in the whole image, and those in the tiles, both in image coordinates.
        """
        height, width = image.shape[:2]
        column_count, row_count = width // _BLOCK_SIZE_PX, height // _BLOCK_SIZE_PX
        cropped = image[: row_count * _BLOCK_SIZE_PX, : column_count * _BLOCK_SIZE_PX]
        blocks = cv2.resize(cropped, (column_count, row_count), interpolation=cv2.INTER_AREA)
        subject_blocks = subject_mask.full((width, height))[::_BLOCK_SIZE_PX, ::_BLOCK_SIZE_PX]
        subject_blocks = subject_blocks[:row_count, :column_count].astype(np.uint8)
        margin_blocks = round(margin_px / _BLOCK_SIZE_PX)
        is_background = cv2.dilate(subject_blocks, None, iterations=margin_blocks) == 0

        def detect_in_region(*region: int) -> list[PersonCrop]:
            left, top, columns, rows = np.array(region) // _BLOCK_SIZE_PX
            slices = slice(top, top + rows + 1), slice(left, left + columns + 1)
            previous_blocks, crops = self._cache.get(region, (None, []))
            if previous_blocks is None or np.any(
                cv2.absdiff(previous_blocks, blocks[slices])[is_background[slices]]
                > _CHANGE_THRESHOLD
            ):
                origin = region[:2]
                crops = [
                    PersonCrop(crop.hips + origin, crop.top + origin)
                    for crop in find_people(ImagePatch(image).extract_region(*region))
                ]
                self._cache[region] = blocks[slices], crops
            return list(crops)

        # The network finds a person at the back of the room only in tiles of half the shorter side.
        side = min(width, height) // 2
        lefts, tops = (
            np.linspace(0, length - side, max(3, ceil(length / side))).astype(int).tolist()
            for length in (width, height)
        )
        tile_crops = [
            crop
            for top in tops
            for left in lefts
            for crop in detect_in_region(left, top, side, side)
        ]
        return detect_in_region(0, 0, width, height), tile_crops


def detect_heads(
    camera: Camera,
    image: ImageArray,
    detector: IncrementalPersonDetector,
    subject_mask: ImagePatch,
    subject_head: FloatArray,
) -> Iterator[HeadRegion]:
    """Yield the heads in a BGR or polarization image.

    Args:
        camera: The image's camera.
        image: Shape (height, width, 3 or 4).
        detector: That camera's detector.
        subject_mask: The silhouette of the subject's body.
        subject_head: The world position of the subject's head, shape (3,).
    """
    distance_m = np.linalg.norm(subject_head - camera.position)
    margin_px = float(_CLOTHING_MARGIN_M * camera.focal_px / distance_m)
    if camera.kind != "color":
        image = cv2.cvtColor(convert_to_grayscale(image), cv2.COLOR_GRAY2BGR)
    crops, tile_crops = detector.detect_people(image, subject_mask, margin_px)
    whole_image_count = len(crops)
    for crop in tile_crops:
        if not any(map(crop.overlaps, crops)):
            crops.append(crop)
    for index, crop in enumerate(crops):
        landmarks = find_landmarks(image, crop)
        face_points = landmarks.points[_FACE_LANDMARKS, :2]
        center_px = face_points.mean(0)
        radius_px = max(
            np.linalg.norm(crop.top - crop.hips) / _CROP_TO_HEAD_RADIUS_RATIO,
            np.ptp(face_points, axis=0).max(),
        )
        # Tiles give many false positives on torsos, so only small heads off the subject count.
        column, row = center_px.astype(int)
        is_distant = radius_px < min(camera.size) * _MAX_DISTANT_RADIUS_FRACTION
        is_distant &= not subject_mask.extract_region(column, row, 1, 1).any()
        if landmarks.presence < _MIN_PRESENCE or not (index < whole_image_count or is_distant):
            continue
        # The network finds small people in the pattern of the subject's clothes. A real person who
        # is further away than the subject could not be seen there.
        region, points_px = HeadRegion(camera, center_px, radius_px), landmarks.points[:, :2]
        if not (region.is_behind(subject_head) and _is_covered(points_px, subject_mask, margin_px)):
            yield region


def _is_covered(points_px: FloatArray, mask: ImagePatch, margin_px: float) -> bool:
    """Return whether a person is smaller than `mask`, and within a margin of it.

    A person of its size is the subject, whose face must be blurred even if their label is wrong.
    """
    if np.ptp(points_px, axis=0).max() > _MAX_COVERED_SIZE_RATIO * max(mask.values.shape):
        return False
    side_px = 2 * round(margin_px) + 1
    corners = (points_px - margin_px).round().astype(int)
    is_near = np.array([mask.extract_region(x, y, side_px, side_px).any() for x, y in corners])
    return bool(is_near[_FACE_LANDMARKS].all() and is_near.mean() >= _MIN_COVERED_FRACTION)
