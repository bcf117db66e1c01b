"""The residual terms on joints."""

import numpy as np

from fitting.model.clothed_body import PosedClothedBody
from fitting.model.markers import KEYPOINT_MARKERS
from fitting.terms.joints import BoneDirectionTerm
from tests.fitting.synthetic import make_body, make_motion, observe_joints


def test_bone_directions_are_invariant_to_scale_and_translation():
    body, truth = make_body(), make_motion(2)
    positions = 1.3 * observe_joints(body, truth).joint_tracks[0].positions + 5
    posed = PosedClothedBody(body, np.arange(2), truth.poses, truth.translations)
    block = BoneDirectionTerm(
        KEYPOINT_MARKERS, KEYPOINT_MARKERS.segments, positions, 0.01
    ).linearize(posed)
    assert np.abs(block.residuals).max() < 1e-6
