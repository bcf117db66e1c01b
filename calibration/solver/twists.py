"""The robust fit of a rigid displacement of some cameras, while every camera has small errors.

A twist is a rotation vector followed by a translation, both in the world's axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from calibration.solver.least_squares import (
    CAUCHY_SCALE,
    build_robust_normal_equations,
    compute_cauchy_loss,
    compute_cauchy_weights,
)
from calibration.validation.residuals import DepthConsistency, KeypointConsistency
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import invert_transform, make_rigid_transform
from polarrig.utils.arrays import FloatArray, IntArray

CALIBRATION_SIGMAS = np.r_[np.repeat([np.radians(0.04), 0.002], 3), 0.005]
"""The errors of a camera in a valid calibration: a twist, then the depth offset in metres."""
DISPLACEMENT_SIGMAS = np.repeat([np.radians(1.0), 0.008], 3)
"""The scale of a heavy-tailed prior on the twist. A bump mostly rotates a camera on its mount."""

_LOSS_SCALES = CAUCHY_SCALE * np.array([8, 4, 2, 1, 1, 1])
"""Annealed, so that a real displacement is not rejected as outliers."""
_FINITE_DIFFERENCE_STEP = 1e-5
_ERROR_COUNT = len(CALIBRATION_SIGMAS)

type CameraNames = tuple[str, ...]
type ConsistencyTerm = KeypointConsistency | DepthConsistency


def apply_twist(rig: Rig, camera_names: CameraNames, twist: FloatArray) -> Rig:
    """Rotate the named cameras together about the first one's position, and translate them."""
    pivot, rotation = rig[camera_names[0]].position, cv2.Rodrigues(twist[:3])[0]
    new_from_old = make_rigid_transform(rotation, pivot - rotation @ pivot + twist[3:])
    old_from_new = invert_transform(new_from_old)
    cameras = (
        replace(camera, camera_from_world=camera.camera_from_world @ old_from_new)
        if camera.name in camera_names
        else camera
        for camera in rig
    )
    return replace(rig, cameras=tuple(cameras))


def _perturb_camera(rig: Rig, camera_name: str, step: FloatArray) -> Rig:
    """Apply `step`, which is a twist and a change of the depth offset, to one camera."""
    cameras = (
        replace(camera, depth_offset_m=camera.depth_offset_m + step[6])
        if camera.name == camera_name
        else camera
        for camera in apply_twist(rig, (camera_name,), step[:6])
    )
    return Rig(tuple(cameras))


@dataclass(frozen=True, eq=False)
class _LinearizedBlock:
    """Residuals that depend on a few cameras."""

    residuals: FloatArray
    weights: FloatArray
    columns: IntArray
    """The indices of those cameras' errors among all cameras' errors."""
    derivatives: FloatArray
    """Shape (columns, residuals)."""

    def predict_residuals(self, errors: FloatArray) -> FloatArray:
        return self.residuals + errors[self.columns] @ self.derivatives


@dataclass(frozen=True, eq=False)
class LinearizedResiduals:
    """The residuals of all terms, linearized at `rig` in each camera's twist and depth offset."""

    rig: Rig
    camera_names: Sequence[str]
    blocks: Sequence[_LinearizedBlock]

    @classmethod
    def from_rig(
        cls, rig: Rig, terms: Sequence[ConsistencyTerm], camera_names: Sequence[str]
    ) -> Self:
        """Differentiate `terms`, which may involve only the named cameras."""
        steps, blocks = _FINITE_DIFFERENCE_STEP * np.eye(_ERROR_COUNT), []
        perturbed_rigs = [
            _perturb_camera(rig, name, step) for name in camera_names for step in steps
        ]
        all_columns = np.arange(len(perturbed_rigs)).reshape(-1, _ERROR_COUNT)
        for function in (each for term in terms for each in term.build_residual_functions(rig)):
            columns = all_columns[np.isin(camera_names, function.camera_names)].ravel()
            residuals = function.evaluate(rig)
            perturbed = np.array([function.evaluate(perturbed_rigs[column]) for column in columns])
            derivatives = (perturbed - residuals) / _FINITE_DIFFERENCE_STEP
            blocks.append(_LinearizedBlock(residuals, function.weights, columns, derivatives))
        return cls(rig, camera_names, blocks)

    @property
    def total_weight(self) -> float:
        """The number of independent measurements that the residuals represent."""
        return sum(block.weights.sum() for block in self.blocks)

    def estimate_gain(self, camera_names: CameraNames) -> float:
        """Approximate the chi-square that freeing the named cameras removes, without a fit."""
        normal_matrix, gradient = self._marginal_normal_equations
        basis = self._build_twist_basis(camera_names)
        twist_gradient = gradient @ basis
        twist_matrix = basis.T @ normal_matrix @ basis + np.eye(6)
        return float(twist_gradient @ np.linalg.solve(twist_matrix, twist_gradient))

    def compute_chi_square(self, camera_names: CameraNames = ()) -> float:
        """Return the chi-square that remains if only the named cameras have moved from `rig`."""
        return self.fit_twist(camera_names, np.zeros(6))[1]

    def fit_twist(
        self, camera_names: CameraNames, applied_twist: FloatArray
    ) -> tuple[FloatArray, float]:
        """Fit a common twist of the named cameras, together with every camera's small errors.

        Args:
            camera_names: The cameras that moved, or none for the null hypothesis.
            applied_twist: The part of the twist that `rig` already includes.

        Returns:
            The total twist, and the remaining chi-square.
        """
        # The parameters are in standard deviations: six for the twist, then seven per camera.
        basis = np.hstack([self._build_twist_basis(camera_names), np.diag(self._error_sigmas)])
        initial = np.pad(applied_twist / DISPLACEMENT_SIGMAS, (0, len(basis)))
        parameters, prior_weights = initial, np.ones(len(initial))
        for scale in _LOSS_SCALES:
            matrix, gradient = self._build_normal_equations(basis @ (parameters - initial), scale)
            prior_weights[:6] = compute_cauchy_weights(parameters[:6] ** 2, scale)
            parameters = parameters - np.linalg.solve(
                basis.T @ matrix @ basis + np.diag(prior_weights),
                gradient @ basis + prior_weights * parameters,
            )
        errors = basis @ (parameters - initial)
        data_cost = sum(
            block.weights @ compute_cauchy_loss(block.predict_residuals(errors) ** 2)
            for block in self.blocks
        )
        twist_cost = compute_cauchy_loss(parameters[:6] ** 2).sum()
        prior_cost = twist_cost + np.square(parameters[6:]).sum()
        return parameters[:6] * DISPLACEMENT_SIGMAS, float(data_cost + prior_cost)

    @cached_property
    def _error_sigmas(self) -> FloatArray:
        return np.tile(CALIBRATION_SIGMAS, len(self.camera_names))

    @cached_property
    def _marginal_normal_equations(self) -> tuple[FloatArray, FloatArray]:
        """The first iteration's equations, after eliminating the cameras' small errors."""
        errors = np.zeros_like(self._error_sigmas)
        matrix, gradient = self._build_normal_equations(errors, _LOSS_SCALES[0])
        elimination = np.linalg.solve(matrix + np.diag(self._error_sigmas**-2), matrix)
        return matrix - matrix @ elimination, gradient - gradient @ elimination

    def _build_normal_equations(
        self, errors: FloatArray, loss_scale: float
    ) -> tuple[FloatArray, FloatArray]:
        """Return the reweighted normal matrix and gradient at all cameras' `errors`."""
        matrix, gradient = np.zeros((len(errors), len(errors))), np.zeros(len(errors))
        for block in self.blocks:
            block_matrix, block_gradient = build_robust_normal_equations(
                block.derivatives.T, block.predict_residuals(errors), block.weights, loss_scale
            )
            matrix[block.columns[:, None], block.columns] += block_matrix
            gradient[block.columns] += block_gradient
        return matrix, gradient

    def _build_twist_basis(self, camera_names: CameraNames) -> FloatArray:
        """Return all cameras' errors per standard deviation of the twist, shape (errors, 6)."""
        basis = np.zeros((len(self.camera_names), _ERROR_COUNT, 6))
        for camera_basis, name in zip(basis, self.camera_names, strict=True):
            if name in camera_names:
                lever_arm = self.rig[name].position - self.rig[camera_names[0]].position
                camera_basis[:6] = np.eye(6)
                camera_basis[3:6, :3] = np.cross(lever_arm, np.eye(3))
        return basis.reshape(-1, 6) * DISPLACEMENT_SIGMAS
