"""The systematic errors of depth cameras, as parameters that are solved together with the body.

Each camera has six: its position error (3), a constant range error, and the excess range of a
time-of-flight sensor near the floor (multipath) and at grazing incidence. Over the volume of one
person, a small error in the camera's orientation is equivalent to a position error.
"""

from collections.abc import Iterable
from copy import replace
from dataclasses import dataclass
from typing import Self

import numpy as np

from fitting.observations import CloudObservations
from polarrig.utils.arrays import BoolArray, FloatArray

BIAS_PARAMETER_COUNT = 6

_MULTIPATH_HEIGHT_M = 0.3
_RELATIVE_SIGMAS_M = np.array([0.01, 0.01, 0.01, 0.005, 0.002, 0.002])
"""Of each parameter's deviation from its mean over the cameras."""
_MEAN_SIGMAS_M = np.array([1e-4, 1e-4, 1e-4, 0.001, 0.008, 0.003])
"""Of that mean. Only the calibration determines where the rig is, so its mean position is fixed."""
_MAX_BIAS_M = 0.03
"""A larger error is a moved camera, which the quality checks must still see."""


@dataclass(frozen=True, eq=False)
class DepthBiases:
    """The errors of some depth cameras. A cloud belongs to the camera that has its `origin`."""

    origins: FloatArray
    """Shape (cameras, 3)."""
    values_m: FloatArray
    """Shape (cameras, 6)."""

    @classmethod
    def from_clouds(cls, clouds: Iterable[CloudObservations]) -> Self:
        """Create zero biases for the cameras of the clouds that have points.

        A single camera gets none, because its errors are not separable from the pose.
        """
        origins = [cloud.origin for cloud in clouds if np.isfinite(cloud.points).any()]
        unique_origins = np.unique(np.reshape(origins, (-1, 3)), axis=0)
        if len(unique_origins) == 1:
            unique_origins = unique_origins[:0]
        return cls(unique_origins, np.zeros((len(unique_origins), BIAS_PARAMETER_COUNT)))

    def correct_cloud(self, cloud: CloudObservations) -> CloudObservations:
        """Return a copy of `cloud` without its camera's errors."""
        points, normals = _convert_cloud(cloud)
        corrections_m = self.compute_corrections_m(cloud.origin, points, normals, cloud.floor)
        return replace(cloud, points=cloud.points + corrections_m.T.reshape(cloud.points.shape))

    def compute_corrections_m(
        self, origin: FloatArray, points: FloatArray, normals: FloatArray, floor: FloatArray | None
    ) -> FloatArray:
        """Return the offsets that remove a camera's errors from `points`, shape (3, points).

        The arguments are as in `CloudObservations`, but with the points along the last axis.
        """
        values_m = (self._match_cameras(origin) @ self.values_m).astype(points.dtype)
        rays, factors = _compute_range_basis(origin, points, normals, floor)
        return values_m[:3, None] - rays * (values_m[3:] @ factors)

    def compute_jacobian(self, cloud: CloudObservations, gradients: FloatArray) -> FloatArray:
        """Return the Jacobian of residuals by the flattened values, shape (frames, points, values).

        Args:
            cloud: The points, with one residual each.
            gradients: Of each residual with respect to its point, shape (frames, points, 3).
        """
        points, normals = _convert_cloud(cloud)
        basis = _compute_range_basis(cloud.origin, points, normals, cloud.floor)
        rays, factors = (each.T.reshape(cloud.points.shape) for each in basis)
        along_rays = np.einsum("fpx,fpx->fp", gradients, rays)[..., None]
        jacobian = np.zeros((*rays.shape[:2], *self.values_m.shape))
        jacobian[:, :, self._match_cameras(cloud.origin)] = np.dstack(
            [gradients, -along_rays * factors]
        )[:, :, None]
        return jacobian.reshape(*rays.shape[:2], self.values_m.size)

    def with_values(self, values_m: FloatArray) -> DepthBiases:
        """Return a copy with the flattened `values_m`, each limited to 3 cm."""
        values_m = values_m.reshape(self.values_m.shape).clip(-_MAX_BIAS_M, _MAX_BIAS_M)
        return replace(self, values_m=values_m)

    def build_prior_precision(self, mean_sigmas_m: FloatArray = _MEAN_SIGMAS_M) -> FloatArray:
        """Return the inverse covariance of the flattened values, whose prior mean is zero.

        Args:
            mean_sigmas_m: Of each parameter's mean over the cameras, shape (6,).
        """
        camera_count = len(self.origins)
        averaging = np.full((camera_count, camera_count), 1 / max(camera_count, 1))
        relative_precision = np.kron(
            np.eye(camera_count) - averaging, np.diag(_RELATIVE_SIGMAS_M**-2)
        )
        return relative_precision + np.kron(averaging, np.diag(mean_sigmas_m**-2)) / max(
            camera_count, 1
        )

    def _match_cameras(self, origin: FloatArray) -> BoolArray:
        return (self.origins == origin).all(axis=1)


def _convert_cloud(cloud: CloudObservations) -> FloatArray:
    """Return the points and the normals of all frames, shape (2, 3, points), with 0 for NaN."""
    return np.nan_to_num(np.array([cloud.points.reshape(-1, 3).T, cloud.normals.reshape(-1, 3).T]))


def _compute_range_basis(
    origin: FloatArray, points: FloatArray, normals: FloatArray, floor: FloatArray | None
) -> tuple[FloatArray, FloatArray]:
    """Return each point's unit ray and its three range factors, each of shape (3, points)."""
    rays, factors = points - origin[:, None].astype(points.dtype), np.zeros_like(points)
    rays /= np.maximum(np.sqrt(np.einsum("xp,xp->p", rays, rays)), 1e-12)
    factors[0] = 1
    if floor is not None:
        heights_m = floor[:3].astype(points.dtype) @ points + float(floor[3])
        factors[1] = np.exp(np.maximum(heights_m, 0) / -_MULTIPATH_HEIGHT_M)
    factors[2] = 1 - np.abs(np.einsum("xp,xp->p", rays, normals))
    return rays, factors
