"""Tracking the subject with a fake detector, on exact geometry."""

import numpy as np
import pytest

from annotate.detection.multi_view import MultiViewDetector
from annotate.detection.tracking import SubjectTracker
from tests.annotate.synthetic_keypoints import (
    CAMERAS,
    RIG,
    estimate_subject_trajectory,
    make_joints,
    project_keypoints,
)


class IdentitySwitchingDetector:
    """Detects two people. From frame 3, color2 tracks the bystander unless the hint is exact."""

    def __init__(self, positions_m):
        self.positions_m, self.tracked_frames = positions_m, set()

    def project_subject(self, frame):
        return project_keypoints(make_joints(self.positions_m[frame]))

    def detect_people(self, camera, frame):
        view = int(camera[-1]) - 1
        bystander = project_keypoints(make_joints(0.2, 1.2))[view]
        return np.array([bystander, self.project_subject(frame)[view]])

    def track_person(self, camera, frame, expected):
        self.tracked_frames.add(frame)
        bystander, subject = self.detect_people(camera, frame)
        is_exact = np.abs(expected - subject)[:, :2].max() < 1
        return bystander if camera == "color2" and frame >= 3 and not is_exact else subject


@pytest.mark.parametrize(
    ("positions_m", "expected_frames"),
    [
        (0.01 * np.arange(13), {0, 3, 6, 9, 12}),
        (0.02 * np.arange(13) - 0.001 * np.arange(13) ** 2, {0, 3, 6, 9, 12}),
        (0.24 - 0.08 * np.abs(np.arange(7) - 3), {0, 1, 3, 4, 6}),
        (0.13 * np.arange(7), set(range(7))),
    ],
    ids=["uniform", "decelerating", "reversing", "fast"],
)
def test_tracker_recovers_a_switched_view_and_skips_frames_only_in_smooth_motion(
    positions_m, expected_frames
):
    detector, frames = IdentitySwitchingDetector(positions_m), np.arange(len(positions_m))
    multi_view_detector = MultiViewDetector(CAMERAS, detector)
    people, _ = multi_view_detector.detect_people(0)
    positions = np.array([person.position for person in people])
    trajectory = estimate_subject_trajectory(
        np.zeros(1), [positions], RIG.volume_center * (0, 0, 1)
    )
    tracker = SubjectTracker(multi_view_detector, trajectory, frames, frames / 30, 0.2)
    tracked = {row: keypoints for row, keypoints, _ in tracker.track_keypoints(max_stride=3)}
    for frame in frames:
        np.testing.assert_allclose(tracked[frame], detector.project_subject(frame), atol=0.5)
    assert detector.tracked_frames == expected_frames


def test_a_subject_whom_the_search_finds_late_is_tracked_back_to_the_first_frame():
    class LateDetector(IdentitySwitchingDetector):
        def detect_people(self, camera, frame):
            return super().detect_people(camera, frame)[: 2 * (frame >= 4)]

        def track_person(self, camera, frame, expected):
            return self.project_subject(frame)[int(camera[-1]) - 1]

    detector, frames = LateDetector(0.01 * np.arange(7)), np.arange(7)
    position = np.array([[0, 0, 1.0]])
    trajectory = estimate_subject_trajectory(np.zeros(1), [position], position[0])
    multi_view_detector = MultiViewDetector(CAMERAS, detector)
    tracker = SubjectTracker(multi_view_detector, trajectory, frames, frames / 30, 0.2)
    tracked = {row: keypoints for row, keypoints, _ in tracker.track_keypoints(max_stride=3)}
    for frame in frames:
        np.testing.assert_allclose(tracked[frame], detector.project_subject(frame), atol=0.5)
