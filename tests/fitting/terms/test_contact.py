"""Foot contact, on joints with a slowly varying error."""

from copy import replace

import numpy as np
import pytest

from fitting.fitter import BodyFitter
from polarrig.skeleton import SmplJoint
from tests.fitting.synthetic import make_body, make_motion, observe_joints, pose_body


def fit_ankle_paths(speed_m_s):
    """Return the true left ankle, and the fitted one before and after `fit_surface`."""
    body, motion = make_body(), make_motion(30)
    poses, translations = motion.poses[[0] * 30], np.outer(motion.times_s, [speed_m_s, 0, 0])
    truth = replace(motion, poses=poses, translations=translations)
    errors_m = np.outer(np.cos(2 * np.pi * motion.times_s), [0, 0, 0.015])
    observations = observe_joints(body, replace(truth, translations=translations + errors_m))
    fitter = BodyFitter(body)
    initial = fitter.fit_joints(observations)
    motions = truth, initial, fitter.fit_surface(observations, initial)
    return [pose_body(body, motion).joints[:, SmplJoint.LEFT_ANKLE] for motion in motions]


def test_a_planted_foot_does_not_slide():
    _, initial, planted = fit_ankle_paths(speed_m_s=0)
    assert np.ptp(planted, axis=0).max() < 0.005 < 0.025 < np.ptp(initial, axis=0).max()


@pytest.mark.parametrize("speed_m_s", [0.15, 1.0])
def test_a_steadily_moving_foot_is_not_held(speed_m_s):
    truth, _, fitted = fit_ankle_paths(speed_m_s)
    assert np.ptp(fitted[:, 0]) == pytest.approx(np.ptp(truth[:, 0]), abs=0.005)
