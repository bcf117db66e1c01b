"""The crop of a tracked person, with a detector whose error depends on its crop."""

import numpy as np
import pytest

from annotate.detection.association import PersonDetection
from annotate.detection.multi_view import MultiViewDetector
from simulation.sensors.rig import build_phspd_rig

CAMERAS = [build_phspd_rig()["color1"]]
KEYPOINTS = np.column_stack([np.full(25, 900.0), np.linspace(300, 900, 25), np.ones(25)])


class CropDependentDetector:
    def __init__(self, speed_px):
        self.speed_px = speed_px

    def has_image(self, camera, frame):
        return True

    def track_person(self, camera, frame, expected):
        true_x = KEYPOINTS[0, 0] + self.speed_px * frame
        self.crop_lag_px = abs(true_x - expected[0, 0])
        return np.column_stack([true_x + 12 * np.sin(expected[:, 0]), KEYPOINTS[:, 1:]])


@pytest.mark.parametrize("speed_px", [0, 3, 30])
def test_the_crop_follows_a_moving_person_and_stays_on_a_still_one(speed_px):
    detector, xs = CropDependentDetector(speed_px), []
    person = PersonDetection.from_single_view(CAMERAS, KEYPOINTS[None])
    for frame in range(30):
        person = MultiViewDetector(CAMERAS, detector).track_person(person, frame)
        xs.append(person.keypoints[0, 0, 0])
    assert detector.crop_lag_px < 40 + speed_px
    assert np.ptp(xs) == pytest.approx(29 * speed_px, abs=24 if speed_px else 0)
