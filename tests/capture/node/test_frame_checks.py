"""The checks that a node runs on its newest frames."""

import numpy as np
import pytest

from capture.node.frame_checks import estimate_saturated_fraction, is_subject_in_view
from polarrig.skeleton import KinectJoint


def test_subject_is_in_view_only_with_head_and_ankles():
    visible = np.tile([0.0, 0.0, 2.0, 2.0], (1, 25, 1))
    cropped = visible.copy()
    cropped[0, KinectJoint.LEFT_ANKLE, 1] = 1.3
    assert is_subject_in_view(np.concatenate([cropped, visible]))
    assert not is_subject_in_view(cropped) and not is_subject_in_view(visible[:0])


@pytest.mark.parametrize("full_scale", [np.uint8(255), np.uint16(65520)])
def test_saturation_of_one_polarizer_angle_is_detected(full_scale):
    mosaic = np.full((280, 280), full_scale // 2)
    mosaic[1::2, 1::2] = full_scale
    assert estimate_saturated_fraction(mosaic) == 0.25
