"""Foot contact: a heel or a toe that is planted stays at one position.

A detector's error changes with the pose, so without this term a planted foot slides by several
centimetres. No floor is needed, so steps count too, and a foot on a treadmill is left alone.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage

from fitting.model.body import PosedBody
from fitting.model.clothed_body import PosedClothedBody
from fitting.model.skinning import SkinnedPoints
from fitting.terms.base import ResidualBlock
from fitting.terms.joints import build_robust_block
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

_CONTACT_POINTS = SkinnedPoints.from_bone_offsets(
    np.array(
        [SmplJoint.LEFT_ANKLE, SmplJoint.RIGHT_ANKLE, SmplJoint.LEFT_FOOT, SmplJoint.RIGHT_FOOT]
    ),
    np.array([[0, -0.03, -0.02]] * 2 + [[0, 0, 0]] * 2),
)
"""The heels, and the balls of the feet."""
_SIGMA_M, _CAUCHY_SCALE = 0.003, 15.0
_SPEED_RADIUS_S = 0.14
_MAX_SPEED_M_S = 0.25
_MAX_DRIFT_M_S = 0.1
"""Over a whole contact. A steadier motion than this is a slow step, and not detector noise."""
_MAX_DEVIATION_M = 0.065
_MAX_LIFT_M = 0.12
"""Above the lowest of the four points."""
_MIN_DURATION_S = 0.2
_RAMP_S = 0.06
"""The weight rises over this time at each end of a contact, so that the foot does not snap."""


@dataclass(frozen=True, eq=False)
class ContactTerm:
    """Penalizes the distance from each planted point to its median position in that contact."""

    anchors: FloatArray
    """World positions, shape (frames, 4 points, 3), NaN where the point is not planted."""
    weights: FloatArray
    """From 0 to 1, shape (frames, 4 points)."""
    lag_s: None = None

    @classmethod
    def from_posed_body(cls, posed: PosedBody, times_s: FloatArray) -> Self:
        """Detect the contacts in a fit without this term, with one pose for each of `times_s`."""
        positions = _CONTACT_POINTS.compute_positions(posed)
        up = normalize_vectors((posed.joints[:, SmplJoint.PELVIS] - positions.mean(1)).mean(0))
        heights_m = positions @ up
        is_low = heights_m - heights_m.min(axis=1, keepdims=True) < _MAX_LIFT_M
        is_still = is_low & (_compute_speeds(positions, times_s) < _MAX_SPEED_M_S)
        anchors, weights = np.full(positions.shape, np.nan), np.zeros(is_still.shape)
        for point in range(positions.shape[1]):
            for (frames,) in ndimage.find_objects(ndimage.label(is_still[:, point])[0]):
                path, path_times_s = positions[frames, point], times_s[frames]
                if _is_planted(path, path_times_s):
                    anchors[frames, point] = np.median(path, axis=0)
                    weights[frames, point] = _compute_ramps(times_s, frames)
        return cls(anchors, weights)

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Return three rows for each point."""
        errors_m = _CONTACT_POINTS.compute_positions(body.posed_body) - self.anchors[body.frames]
        factors = self.weights[body.frames][..., None] / _SIGMA_M
        gradients = factors[..., None] * np.eye(3)
        return build_robust_block(_CONTACT_POINTS, gradients, factors * errors_m, _CAUCHY_SCALE)


def _compute_speeds(positions: FloatArray, times_s: FloatArray) -> FloatArray:
    """Return the mean speeds (frames, points) around each frame. NaN in an isolated frame."""
    before = np.searchsorted(times_s, times_s - _SPEED_RADIUS_S)
    after = np.searchsorted(times_s, times_s + _SPEED_RADIUS_S, side="right") - 1
    durations_s = np.where(after > before, times_s[after] - times_s[before], np.nan)
    return np.linalg.norm(positions[after] - positions[before], axis=-1) / durations_s[:, None]


def _is_planted(path: FloatArray, times_s: FloatArray) -> bool:
    """Return whether a slow point's `path`, shape (frames, 3), is noise around one position."""
    if np.ptp(times_s) < _MIN_DURATION_S:
        return False
    drift_m_s = np.linalg.norm(np.polyfit(times_s - times_s[0], path, 1)[0])
    deviation_m = np.quantile(np.linalg.norm(path - np.median(path, axis=0), axis=1), 0.9)
    return bool(drift_m_s < _MAX_DRIFT_M_S and deviation_m < _MAX_DEVIATION_M)


def _compute_ramps(times_s: FloatArray, frames: slice) -> FloatArray:
    """Return weights for `frames` that fall towards the nearest frame outside them."""
    padded_s = np.r_[-np.inf, times_s, np.inf]
    margins_s = np.minimum(
        times_s[frames] - padded_s[frames.start], padded_s[frames.stop + 1] - times_s[frames]
    )
    return np.minimum(margins_s / _RAMP_S, 1) ** 2
