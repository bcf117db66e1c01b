"""Adding a residual term through `RESIDUAL_TERMS`."""

import numpy as np
import pytest

from fitting.fitter import BodyFitter
from fitting.model.skinning import SkinnedPoints
from fitting.terms.base import ResidualBlock
from fitting.terms.registry import RESIDUAL_TERMS, TermFactory, TermGroup
from tests.fitting.synthetic import make_body, make_motion, observe_joints, pose_body


class PelvisHeightTerm:
    """Constrains the pelvis to a given Y coordinate."""

    lag_s = None
    sigma_m = 1e-4

    def __init__(self, height_m):
        self.height_m = height_m

    def linearize(self, body):
        pelvis = SkinnedPoints.from_bone_offsets(np.zeros(1, int), np.zeros((1, 3)))
        residuals = (body.posed_body.joints[:, :1, 1] - self.height_m) / self.sigma_m
        directions = np.tile([0, 1 / self.sigma_m, 0], (*residuals.shape, 1))
        point_indices = np.zeros(residuals.shape, int)
        return ResidualBlock(pelvis, point_indices, directions, residuals, residuals[:, 0] ** 2)


@pytest.mark.parametrize("group", [TermGroup.JOINTS, TermGroup.SURFACE])
def test_a_new_row_takes_part_in_the_fit(group, monkeypatch):
    body, truth = make_body(), make_motion(3)
    height_m = pose_body(body, truth).joints[0, 0, 1] + 0.03
    factory = TermFactory(group, lambda context: [PelvisHeightTerm(height_m)])
    monkeypatch.setitem(RESIDUAL_TERMS, "pelvis_height", factory)
    fitter, observations = BodyFitter(body), observe_joints(body, truth)
    fitted = fitter.fit_surface(observations, fitter.fit_joints(observations))
    np.testing.assert_allclose(pose_body(body, fitted).joints[:, 0, 1], height_m, atol=1e-3)
