"""A detector that reads the OpenPose JSON files that were imported with a take."""

from typing import ClassVar

import numpy as np

from polarrig.io.openpose import open_keypoint_directories
from polarrig.skeleton import Keypoint
from polarrig.take import Take
from polarrig.utils.arrays import FloatArray

_MAX_MATCH_COST = 0.25
"""As a fraction of the person's size in the image. A more distant detection is another person."""
_MIN_SHARED_JOINT_COUNT = 3
_MISSING_JOINTS_COST = 0.1
"""OpenPose may report a person both whole and as a fragment, and the whole must win."""


class OpenPoseDetector:
    """Implements `Detector` with supplied keypoints. It reads no image."""

    weights_digest: ClassVar[str] = ""
    """There are no weights. The keypoint files are part of the take's own digest."""
    is_precomputed: ClassVar[bool] = True

    def __init__(self, take: Take) -> None:
        self._image_indices = take.image_indices
        self._directories = open_keypoint_directories(take.info)

    def has_image(self, camera: str, frame: int) -> bool:
        return camera in self._directories and self._image_indices[camera][frame] >= 0

    def detect_people(self, camera: str, frame: int) -> FloatArray:
        if not self.has_image(camera, frame):
            return np.zeros((0, len(Keypoint), 3))
        image_index = int(self._image_indices[camera][frame])
        return self._directories[camera].read_keypoints(image_index).astype(float)

    def track_person(self, camera: str, frame: int, expected: FloatArray) -> FloatArray:
        best_person, best_cost = np.zeros_like(expected), _MAX_MATCH_COST
        is_expected = expected[:, 2] > 0
        for person in self.detect_people(camera, frame):
            is_shared = (person[:, 2] > 0) & is_expected
            if is_shared.sum() >= _MIN_SHARED_JOINT_COUNT:
                size_px = np.ptp(expected[is_expected, :2], axis=0).max()
                errors_px = np.linalg.norm(person[is_shared, :2] - expected[is_shared, :2], axis=1)
                missing_fraction = 1 - is_shared.mean()
                cost = np.median(errors_px) / size_px + _MISSING_JOINTS_COST * missing_fraction
                if cost < best_cost:
                    best_person, best_cost = person, cost
        return best_person
