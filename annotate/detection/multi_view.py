"""Run a 2D detector on all views of a frame, to find everybody or to follow one person."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np

from annotate.detection.association import (
    MIN_LIMB_JOINT_COUNT,
    FrameDetections,
    PersonDetection,
    find_outlier_views,
)
from annotate.detection.detectors import Detector
from annotate.reconstruction.triangulation import repair_left_right_swaps
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray

_MAX_CROP_LAGS = np.array([0.015, 0.12])
"""For the median and the furthest keypoint, as fractions of the person's size in the image."""
_MIN_SHARED_FRACTION = 0.8


@dataclass(frozen=True)
class MultiViewDetector:
    """Runs one 2D detector on all of a take's colour cameras."""

    cameras: Sequence[Camera]
    detector: Detector

    def detect_people(self, frame: int) -> tuple[list[PersonDetection], int]:
        """Search all images of `frame`. Return the people, and how many views show anybody."""
        keypoints = [self.detector.detect_people(camera.name, frame) for camera in self.cameras]
        detections = FrameDetections.from_views(self.cameras, keypoints)
        if detections.view_count == 1:
            people = map(detections.locate_in_one_view, range(len(detections.views)))
            return [person for person in people if person], 1
        return detections.find_people(), detections.view_count

    def track_person(self, person: PersonDetection, frame: int) -> PersonDetection | None:
        """Detect `person`, known from a nearby frame, in `frame`. Return None if they are lost."""
        searches = np.array(
            [self._select_search_keypoints(person, view) for view in range(len(self.cameras))]
        )
        tracked = self._track_at_keypoints(person, searches[:, 0], frame)
        if tracked and person.search_keypoints is None:
            # The first correction of a new detection is not motion.
            for view, camera in enumerate(self.cameras):
                searches[view, 1] = tracked.predict_keypoints(view, camera)
        return tracked and replace(tracked, search_keypoints=searches)

    def _select_search_keypoints(self, person: PersonDetection, view: int) -> FloatArray:
        """Return a new row of `search_keypoints`, or the previous one if the person is still.

        A network's output changes with its crop. Without this hysteresis, the feedback from each
        detection to the next crop makes a still person's keypoints wander.
        """
        expected = person.predict_keypoints(view, self.cameras[view])
        new_search = np.array([expected, expected])
        if person.search_keypoints is None:
            return new_search
        previous = person.search_keypoints[view, 1]
        is_shared = (expected[:, 2] > 0) & (previous[:, 2] > 0)
        if (
            not is_shared.any()
            or is_shared.sum() < _MIN_SHARED_FRACTION * (expected[:, 2] > 0).sum()
        ):
            return new_search
        distances_px = np.linalg.norm((expected - previous)[is_shared, :2], axis=1)
        limits_px = _MAX_CROP_LAGS * np.ptp(expected[is_shared, :2], axis=0).max()
        is_still = (np.quantile(distances_px, (0.5, 1)) < limits_px).all()
        return person.search_keypoints[view] if is_still else new_search

    def _track_at_keypoints(
        self, person: PersonDetection, expected: FloatArray, frame: int
    ) -> PersonDetection | None:
        keypoints = np.array(
            [
                self.detector.track_person(camera.name, frame, view_keypoints)
                for camera, view_keypoints in zip(self.cameras, expected, strict=True)
            ]
        )
        if keypoints.any(axis=(1, 2)).sum() == 1:
            monocular = PersonDetection.from_single_view(self.cameras, keypoints)
            if monocular and not all(
                self.detector.has_image(camera.name, frame) for camera in self.cameras
            ):
                return replace(monocular, previous_joints=person.joints)
            return monocular
        keypoints, triangulated = repair_left_right_swaps(self.cameras, keypoints, person.joints)
        if triangulated.limb_joint_count < MIN_LIMB_JOINT_COUNT:
            return None
        # A view that tracked someone else is run again, at the other views' current estimate.
        if (is_outlier := find_outlier_views(keypoints, triangulated)).any():
            keypoints[is_outlier] = 0
            consensus = PersonDetection.from_triangulation(keypoints, triangulated)
            for view in np.flatnonzero(is_outlier).tolist():
                keypoints[view] = self._track_in_view(consensus, view, frame)
            keypoints, triangulated = repair_left_right_swaps(
                self.cameras, keypoints, person.joints
            )
            keypoints[find_outlier_views(keypoints, triangulated)] = 0
        if triangulated.limb_joint_count < MIN_LIMB_JOINT_COUNT:
            return None
        return PersonDetection.from_triangulation(keypoints, triangulated)

    def _track_in_view(self, person: PersonDetection, view: int, frame: int) -> FloatArray:
        camera = self.cameras[view]
        expected = person.predict_keypoints(view, camera)
        return self.detector.track_person(camera.name, frame, expected)
