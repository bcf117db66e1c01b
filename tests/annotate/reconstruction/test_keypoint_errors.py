"""The weight of keypoints that a detector has guessed."""

import numpy as np
import pytest

from annotate.reconstruction.keypoint_errors import (
    calibrate_joint_sigmas_m,
    compute_keypoint_weights,
    measure_spikes_m,
)
from annotate.reconstruction.triangulation import KeypointRays
from fitting.limbs import find_uncertain_limbs
from fitting.observations import JointTrack
from polarrig.skeleton import Keypoint
from tests.annotate.synthetic_keypoints import CAMERAS, make_joints, project_keypoints


@pytest.mark.parametrize(
    ("detector_name", "confidences", "is_uncertain"),
    [
        ("mediapipe", (0.1, 0.2, 0.3), True),
        ("mediapipe", (0.1, 0.9, 0.9), False),
        ("openpose", (0.3, 0.3, 0.6), False),
        ("openpose", (0, 0, 0.6), True),
    ],
)
def test_a_guessed_or_untriangulated_wrist_makes_its_arm_uncertain(
    detector_name, confidences, is_uncertain
):
    keypoints = project_keypoints(make_joints())
    keypoints[:, Keypoint.RIGHT_WRIST, 2] = confidences
    keypoints[..., 2] = compute_keypoint_weights(keypoints[..., 2], detector_name)
    joints = KeypointRays.from_keypoints(CAMERAS, keypoints).triangulate()
    sigmas_m = calibrate_joint_sigmas_m(joints.sigmas_m, detector_name)
    track = JointTrack(detector_name, joints.positions[None], sigmas_m[None])
    assert find_uncertain_limbs(track).tolist() == [[False, is_uncertain, False, False]]


@pytest.mark.parametrize("fps", [15, 30, 60, 120])
def test_a_punch_is_no_spike_at_any_frame_rate(fps):
    times_s = np.arange(fps) / fps
    reach_m = 0.6 * np.exp(-(((times_s - 0.5) / 0.08) ** 2))
    assert not measure_spikes_m(reach_m[:, None, None] * np.array([1, 0, 0]), times_s).any()


def test_a_joint_that_jumps_for_two_frames_is_a_spike():
    times_s, positions = np.arange(12) / 60, np.zeros((12, 1, 3))
    positions[5:7, 0, 0], positions[10] = 0.3, np.nan
    assert measure_spikes_m(positions, times_s)[:, 0].tolist() == [0] * 5 + [0.3] * 2 + [0] * 5
