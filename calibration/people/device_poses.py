"""Adjustment of RGB-D devices' poses on their depth images and a person's keypoints together.

Keypoints leave a pose about a degree off. The surfaces that two devices share correct that, and
the keypoints constrain whatever those surfaces do not, such as a translation along the floor.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import approx_fprime
from scipy.spatial.distance import pdist

from calibration.solver.least_squares import (
    CAUCHY_SCALE,
    build_robust_normal_equations,
)
from calibration.validation.residuals import DepthConsistency, KeypointConsistency, ResidualFunction
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.utils.arrays import FloatArray

_PRIOR_SIGMAS = np.repeat([np.radians(5), 0.2], 3)
"""The errors of a pose from keypoints: a rotation about the person, and a translation in metres."""
_SCALE_SIGMA = 0.01
"""The relative error of the initial scale."""
_LOSS_SCALES = CAUCHY_SCALE * np.array([16, 16, 8, 8, 8, 4, 4, 4, 2, 2, 2, 1, 1, 1, 1])
"""One for each iteration. They are annealed, so that the initial errors are not outliers."""
_FINITE_DIFFERENCE_STEP = 1e-4
_SAMPLED_RIG_COUNT = 20


@dataclass(frozen=True, eq=False)
class DevicePoseFit:
    """The adjusted poses, and their uncertainty."""

    rig: Rig
    sampled_rigs: list[Rig]
    """Rigs that are drawn from the distribution of the poses' errors."""


def adjust_device_poses(
    rig: Rig, keypoints: Mapping[str, FloatArray], depths_m: Mapping[str, FloatArray]
) -> DevicePoseFit:
    """Move each device rigidly, so that the views agree best.

    Args:
        rig: The color and the depth camera of each device, within a few degrees and 1% in scale.
        keypoints: As for `KeypointConsistency`.
        depths_m: As for `DepthConsistency`. The images of one index are simultaneous.
    """
    devices = list(dict.fromkeys(camera.device for camera in rig))
    from_center = make_rigid_transform(np.zeros(3), rig.volume_center)
    to_center = make_rigid_transform(np.zeros(3), -rig.volume_center)

    def move_devices(parameters: FloatArray) -> Rig:
        steps = {
            device: from_center @ make_rigid_transform(twist[:3], twist[3:]) @ to_center
            for device, twist in zip(
                devices, parameters.reshape(-1, 6) * _PRIOR_SIGMAS, strict=True
            )
        }
        return Rig(
            tuple(replace(c, camera_from_world=c.camera_from_world @ steps[c.device]) for c in rig)
        )

    def compute_residuals(parameters: FloatArray, functions: list[ResidualFunction]) -> FloatArray:
        candidate = move_devices(parameters)
        scale = _sum_baselines_m(candidate) / _sum_baselines_m(rig)
        keypoint_residuals, *depth_residuals = (each.evaluate(candidate) for each in functions)
        # Without the division, shrinking the world would lower the keypoints' residuals.
        return np.hstack([keypoint_residuals / scale, *depth_residuals, (scale - 1) / _SCALE_SIGMA])

    terms = KeypointConsistency(rig, keypoints), DepthConsistency(rig, depths_m)
    parameters = np.zeros(6 * len(devices))  # In units of `_PRIOR_SIGMAS`.
    for loss_scale in _LOSS_SCALES:
        current = move_devices(parameters)
        functions = [each for term in terms for each in term.build_residual_functions(current)]
        residuals = compute_residuals(parameters, functions)
        jacobian = approx_fprime(parameters, compute_residuals, _FINITE_DIFFERENCE_STEP, functions)
        weights = np.concatenate([*(each.weights for each in functions), [1]])
        matrix, gradient = build_robust_normal_equations(jacobian, residuals, weights, loss_scale)
        covariance = np.linalg.inv(matrix + np.eye(len(parameters)))
        parameters = parameters - covariance @ (gradient + parameters)
    rng = np.random.default_rng(0)
    samples = rng.multivariate_normal(parameters, covariance, _SAMPLED_RIG_COUNT)
    return DevicePoseFit(move_devices(parameters), [*map(move_devices, samples)])


def _sum_baselines_m(rig: Rig) -> float:
    return float(pdist([camera.position for camera in rig]).sum())
