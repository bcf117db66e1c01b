"""The relief: how a person's outer surface departs from their shape and its per-bone clothing.

Sleeves and hems end between joints. Without parameters of their own, they move the joints. The
relief is a weighted sum of smooth offsets along the normals, which are equal on the left and the
right. Each weight has a standard normal prior.
"""

from functools import cache

import numpy as np

from fitting.model.body import BodyModel
from fitting.model.topology import sum_skin_weights
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

_ARM_RING_COUNT, _TRUNK_RING_COUNT = 10, 26
RELIEF_PARAMETER_COUNT = _ARM_RING_COUNT + _TRUNK_RING_COUNT

_RING_SIGMA_M = 0.006
_RING_WIDTH = 0.6
"""The standard deviation of a ring's Gaussian profile, as a fraction of the rings' spacing."""


@cache
def get_relief_basis(model: BodyModel) -> FloatArray:
    """Return each parameter's offsets in metres, shape (vertices, parameters).

    Each is a ring around both arms, or around the legs and the trunk. The head and the hands have
    none.
    """
    x_m, y_m, _ = model.template.T
    joints = model.joint_regressor @ model.template
    arm_weights = sum_skin_weights(model, "SHOULDER", "ELBOW")
    trunk_weights = 1 - arm_weights - sum_skin_weights(model, "WRIST", "HAND", "HEAD")
    arm_range_m = joints[[SmplJoint.LEFT_SHOULDER, SmplJoint.LEFT_WRIST], 0]
    trunk_range_m = joints[[SmplJoint.LEFT_FOOT, SmplJoint.NECK], 1]
    arm_rings = arm_weights[:, None] * _build_rings(np.abs(x_m), arm_range_m, _ARM_RING_COUNT)
    trunk_rings = trunk_weights[:, None] * _build_rings(y_m, trunk_range_m, _TRUNK_RING_COUNT)
    return _RING_SIGMA_M * np.hstack([arm_rings, trunk_rings])


def _build_rings(coordinates_m: FloatArray, range_m: FloatArray, ring_count: int) -> FloatArray:
    """Return Gaussians of `coordinates_m` that cover `range_m` evenly, shape (vertices, rings)."""
    centers_m, spacing_m = np.linspace(range_m[0], range_m[1], ring_count, retstep=True)
    return np.exp(
        -0.5 * np.square((coordinates_m[:, None] - centers_m) / (_RING_WIDTH * spacing_m))
    )
