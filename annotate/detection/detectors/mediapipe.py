"""The default detector: MediaPipe's BlazePose networks, with their landmarks mapped to BODY_25."""

from typing import ClassVar

import cv2
import numpy as np

from annotate.detection.detectors.blazepose import (
    PersonCrop,
    PoseLandmarks,
    find_landmarks,
    find_outline,
    find_people,
)
from annotate.detection.detectors.extremities import EXTREMITY_AXES, detect_extremity_axes
from annotate.detection.detectors.weights import MODEL_SHA256
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.polarization import convert_to_grayscale
from polarrig.skeleton import Keypoint
from polarrig.take import Take
from polarrig.utils.arrays import FloatArray, ImageArray
from polarrig.utils.files import compute_fingerprint

_LANDMARK_PAIRS = np.array([
    (0, 0), (11, 12), (12, 12), (14, 14), (16, 16), (11, 11), (13, 13), (15, 15), (23, 24),
    (24, 24), (26, 26), (28, 28), (23, 23), (25, 25), (27, 27), (5, 5), (2, 2), (8, 8), (7, 7),
    (31, 31), (31, 31), (29, 29), (32, 32), (32, 32), (30, 30),
])  # fmt: skip
"""For each BODY_25 joint, the two landmarks whose midpoint it is."""
_UNAVAILABLE_JOINTS = [Keypoint.LEFT_SMALL_TOE, Keypoint.RIGHT_SMALL_TOE]
"""BlazePose has one toe landmark for each foot."""
_MIN_PRESENCE = 0.5
_OCCLUDED_CONFIDENCE = 0.1
"""The network's position for an occluded joint is often good, so triangulation tests it."""
_CROP_RADIUS_PER_JOINT_RADIUS, _CROP_RADIUS_PER_TORSO_LENGTH = 1.1, 1.75
"""Measured from the crops that the network predicts."""
_MIN_HALVED_CROP_PX = 480
"""In a half-size image, such a crop still has about as many pixels as the network's input."""
_OUTLINE_SMOOTHING_POINTS, _OUTLINE_TANGENT_POINTS = 5, 3


class MediaPipeDetector:
    """Implements `Detector` on color and polarization images. Also finds outlines and hands."""

    weights_digest: ClassVar[str] = compute_fingerprint(MODEL_SHA256)
    is_precomputed: ClassVar[bool] = False

    def __init__(self, take: Take) -> None:
        self._take = take
        # With depth, keypoints only initialize the fit, and no face or hand needs the full image.
        self._may_halve_images = any(view.kind == "depth" for view in take.views.values())
        self._cached_frame = -1
        self._cached_images: dict[tuple[str, bool], ImageArray | None] = {}

    def has_image(self, camera: str, frame: int) -> bool:
        is_halved = frame == self._cached_frame and (camera, True) in self._cached_images
        return self._get_image(camera, frame, half_size=is_halved) is not None

    def detect_people(self, camera: str, frame: int) -> FloatArray:
        if (image := self._get_image(camera, frame)) is None:
            return np.zeros((0, len(Keypoint), 3))
        landmark_sets = find_distinct_landmarks(image, propose_crops(image))
        people = [convert_to_keypoints(landmarks, image) for landmarks in landmark_sets]
        return np.reshape([person for person in people if person.any()], (-1, len(Keypoint), 3))

    def track_person(self, camera: str, frame: int, expected: FloatArray) -> FloatArray:
        if (crop := _estimate_crop(expected)) is None:
            return np.zeros_like(expected)
        is_halved = self._may_halve_images and crop.side_px >= _MIN_HALVED_CROP_PX
        is_halved = is_halved and self._take.has_half_size_images(camera)
        if (image := self._get_image(camera, frame, half_size=is_halved)) is None:
            return np.zeros_like(expected)
        if not is_halved:
            return convert_to_keypoints(find_landmarks(image, crop), image)
        # The center of pixel 0 of a half-size image is at 0.5 in the full one.
        crop = PersonCrop((crop.hips - 0.5) / 2, (crop.top - 0.5) / 2)
        keypoints = convert_to_keypoints(find_landmarks(image, crop), image)
        return (keypoints * (2, 2, 1) + (0.5, 0.5, 0)) * (keypoints[:, 2:] > 0)

    def detect_outline(
        self, camera: str, frame: int, keypoints: FloatArray, point_count: int
    ) -> FloatArray:
        """Sample the contour of the person who has `keypoints`.

        Returns:
            Pixels of shape (point_count, 2, 2): each contour point, then a point slightly further
            along the contour. All are NaN if no contour is found.
        """
        image, crop = self._get_image(camera, frame), _estimate_crop(keypoints)
        if image is None or crop is None or len(contour := find_outline(image, crop)) < point_count:
            return np.full((point_count, 2, 2), np.nan)
        contour = cv2.blur(contour, (1, _OUTLINE_SMOOTHING_POINTS))
        indices = np.arange(point_count) * len(contour) // point_count
        next_indices = (indices + _OUTLINE_TANGENT_POINTS) % len(contour)
        return np.stack([contour[indices], contour[next_indices]], axis=1)

    def detect_extremity_axes(
        self, camera: Camera, frame: int, keypoints: FloatArray
    ) -> FloatArray:
        """Return the result of `detect_extremity_axes` for the person who has `keypoints`."""
        image = self._get_image(camera.name, frame) if keypoints.any() else None
        if image is None:
            return np.full(EXTREMITY_AXES.shape, np.nan)
        return detect_extremity_axes(camera, image, keypoints)

    def _get_image(self, camera: str, frame: int, *, half_size: bool = False) -> ImageArray | None:
        """Return a BGR image, keeping those of the latest frame decoded."""
        if frame != self._cached_frame:
            self._cached_frame, self._cached_images = frame, {}
        if (camera, half_size) not in self._cached_images:
            self._cached_images[camera, half_size] = self._decode_image(camera, frame, half_size)
        return self._cached_images[camera, half_size]

    def _decode_image(self, camera: str, frame: int, half_size: bool) -> ImageArray | None:
        if (image := self._take.image(camera, frame, half_size=half_size)) is None:
            return None
        if self._take.views[camera].kind == "polarization":
            return cv2.cvtColor(convert_to_grayscale(image.pixels), cv2.COLOR_GRAY2BGR)
        return image.pixels


def propose_crops(image: ImageArray) -> list[PersonCrop]:
    """Return the person detector's crops of a BGR image and, as it needs a face, a central one."""
    height, width = image.shape[:2]
    center = PersonCrop(np.array([width / 2, height / 2]), np.array([width / 2, height / 6]))
    return [*find_people(image), center]


def find_distinct_landmarks(image: ImageArray, candidates: list[PersonCrop]) -> list[PoseLandmarks]:
    """Return the landmarks of each different person whom `candidates` show in a BGR image.

    A candidate is imprecise, so it is replaced by the crop that the landmark network predicts.
    """
    crops: list[PersonCrop] = []
    for candidate in candidates:
        if not any(map(candidate.overlaps, crops)):
            landmarks = find_landmarks(image, candidate)
            is_duplicate = any(map(landmarks.crop.overlaps, crops))
            if landmarks.presence >= _MIN_PRESENCE and not is_duplicate:
                crops.append(landmarks.crop)
    return [find_landmarks(image, crop) for crop in crops]


def _estimate_crop(keypoints: FloatArray) -> PersonCrop | None:
    """Approximate the crop that the network would predict. It needs the hips and the neck."""
    is_detected = keypoints[:, 2] > 0
    if not is_detected[[Keypoint.MID_HIP, Keypoint.NECK]].all():
        return None
    hips = keypoints[Keypoint.MID_HIP, :2]
    torso = keypoints[Keypoint.NECK, :2] - hips
    joint_radius_px = np.linalg.norm(keypoints[is_detected, :2] - hips, axis=1).max()
    radius_px = max(
        _CROP_RADIUS_PER_JOINT_RADIUS * joint_radius_px,
        _CROP_RADIUS_PER_TORSO_LENGTH * float(np.linalg.norm(torso)),
    )
    return PersonCrop(hips, hips + normalize_vectors(torso) * radius_px)


def compute_keypoint_depths_m(landmarks: PoseLandmarks) -> FloatArray:
    """Return how far each keypoint is behind the hips, shape (25,)."""
    return landmarks.depths_m[_LANDMARK_PAIRS].mean(axis=1)


def convert_to_keypoints(landmarks: PoseLandmarks, image: ImageArray) -> FloatArray:
    """Return the keypoints, shape (25, 3). Those outside `image`, or of no person, are zero."""
    keypoints = landmarks.points[_LANDMARK_PAIRS].mean(axis=1)
    is_inside = ((keypoints[:, :2] >= 0) & (keypoints[:, :2] < image.shape[1::-1])).all(axis=1)
    keypoints[:, 2] = keypoints[:, 2].clip(min=_OCCLUDED_CONFIDENCE)
    keypoints[~is_inside] = keypoints[_UNAVAILABLE_JOINTS] = 0
    return keypoints * (landmarks.presence >= _MIN_PRESENCE)
