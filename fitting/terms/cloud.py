"""The default surface term: each depth point lies on the clothed body.

Correspondences go from the points to the model, not the reverse, so the parts of the body that no
camera observed stay unconstrained.
"""

from dataclasses import dataclass

import numpy as np

from fitting.model.body import BodyModel
from fitting.model.clothed_body import PosedClothedBody
from fitting.model.topology import get_mesh_topology
from fitting.observations import CloudObservations
from fitting.terms.base import ResidualBlock, TermContext
from fitting.terms.correspondences import SurfaceCorrespondences, find_correspondences
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

_SIGMA_M = 0.01
"""For the full cloud. Tuned on simulated takes of the CMU training clips."""
_TIGHT_THICKNESS_M, _SWAY_PER_THICKNESS = 0.018, 2.5
"""Cloth that is further than this from the skin moves freely, in proportion to the excess."""
_MIN_NORMAL_COSINE, _NORMAL_COSINE_RANGE = 0.1, 0.5
"""A correspondence's weight rises from 0 to 1 over this range of cosines between its normals."""
_HAND_BONES = (
    (SmplJoint.LEFT_WRIST, SmplJoint.LEFT_HAND),
    (SmplJoint.RIGHT_WRIST, SmplJoint.RIGHT_HAND),
)
_MAX_HAND_POINT_FRACTION, _HAND_OUTLIER_FRACTION = 0.06, 0.012
"""A hand holds something if it has more of a cloud's points, and this many are outliers."""
_HAND_OUTLIER_DISTANCE_M = 0.03


@dataclass(frozen=True, eq=False)
class CloudTerm:
    """Penalizes the distance from each point of one camera's cloud to the clothed surface."""

    cloud: CloudObservations
    sigma_m: float
    """Well above the sensor noise, because neighbouring points share the error of a wrinkle."""
    kernel_scale_m: float
    """Points much further than this from the surface are treated as outliers."""

    @property
    def lag_s(self) -> FloatArray:
        return self.cloud.lag_s

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Return one row for each point."""
        matches = find_correspondences(self.cloud, body)
        is_observed = np.isfinite(matches.distances_m)
        distances_m = np.where(is_observed, matches.distances_m, 0)
        # Loose cloth only bounds the body: a point may lie anywhere above the skin, but not below.
        thickness_m = body.clothed_body.thickness_m[matches.vertex_indices]
        sway_m = _SWAY_PER_THICKNESS * (thickness_m - _TIGHT_THICKNESS_M).clip(min=0)
        tolerances = np.where(distances_m < thickness_m, np.hypot(1, sway_m / _SIGMA_M), 1)
        distances_m = distances_m / tolerances
        # The Geman-McClure loss is redescending, so the points of a chair have no influence.
        robust_factors = is_observed / (1 + (distances_m / self.kernel_scale_m) ** 2)
        weights = ((matches.normal_cosines - _MIN_NORMAL_COSINE) / _NORMAL_COSINE_RANGE).clip(0, 1)
        weights = weights * _weigh_hand_points(body.clothed_body.model, matches)
        factors = robust_factors * np.sqrt(weights) / self.sigma_m
        costs = (self.kernel_scale_m / self.sigma_m) ** 2 * (is_observed - weights * robust_factors)
        return ResidualBlock(
            body.clothed_body.surface_points,
            matches.vertex_indices,
            matches.directions * (factors / tolerances)[..., None].astype(float),
            distances_m * factors,
            costs.sum(axis=1),
        )


def _weigh_hand_points(model: BodyModel, matches: SurfaceCorrespondences) -> FloatArray:
    """Return weights, shape (frames, points), that are low on a hand that holds something.

    Such a hand has more points than its area explains, and which of them are its own is unknown.
    """
    weights, is_observed = np.ones(matches.distances_m.shape), np.isfinite(matches.distances_m)
    is_outlier = np.abs(matches.distances_m) > _HAND_OUTLIER_DISTANCE_M
    totals = is_observed.sum(axis=1, keepdims=True)
    max_counts = _MAX_HAND_POINT_FRACTION * totals
    main_bones = get_mesh_topology(model).bones[matches.vertex_indices, 0]
    for wrist, hand in _HAND_BONES:
        is_on_hand = is_observed & ((main_bones == wrist) | (main_bones == hand))
        counts, outlier_counts = (
            mask.sum(axis=1, keepdims=True) for mask in (is_on_hand, is_on_hand & is_outlier)
        )
        excess = (counts > max_counts) * outlier_counts / (_HAND_OUTLIER_FRACTION * totals + 1)
        weights = np.where(is_on_hand, 1 / (1 + excess**4), weights)
    return weights


def build_cloud_terms(context: TermContext) -> list[CloudTerm]:
    """Build one term for each cloud, unless `settings.surface` is "nearest_point".

    The subsample of `context.point_fraction` has the same total weight as the full cloud.
    """
    if context.settings.surface == "nearest_point":
        return []
    sigma_m = _SIGMA_M * np.sqrt(context.point_fraction)
    return [
        CloudTerm(cloud.subsample_points(context.point_fraction), sigma_m, context.kernel_scale_m)
        for cloud in context.observations.clouds
    ]
