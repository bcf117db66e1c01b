"""The surface term of Zou et al. 2020, kept as a setting and for comparison."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from fitting.model.clothed_body import PosedClothedBody
from fitting.model.topology import get_mesh_topology
from fitting.terms.base import ResidualBlock, TermContext, evaluate_cauchy_loss
from polarrig.utils.arrays import FloatArray

_SIGMA_M = 0.02
"""Tuned on simulated takes of the CMU training clips."""


@dataclass(frozen=True, eq=False)
class NearestPointTerm:
    """Penalizes the distance from each coarse vertex to the nearest point of the fused cloud.

    That includes the vertices that no camera observed, which is why it is not the default.
    """

    points: FloatArray
    """World positions, shape (frames, points, 3), padded with NaN."""
    sigma_m: float
    lag_s: None = None

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Return three rows for each coarse vertex."""
        coarse_vertices = get_mesh_topology(body.clothed_body.model).coarse_vertices
        frame_count = len(body.frames)
        residuals = np.zeros((frame_count, len(coarse_vertices), 3))
        for row, (vertices, _) in enumerate(body.iterate_coarse_surfaces()):
            points = self.points[body.frames[row]]
            if len(points := points[np.isfinite(points[:, 0])]):
                residuals[row] = vertices - points[KDTree(points).query(vertices)[1]]
        residuals /= self.sigma_m
        factors, costs = evaluate_cauchy_loss(np.square(residuals).sum(axis=-1, keepdims=True))
        factors = factors * residuals.any(axis=-1, keepdims=True)
        return ResidualBlock(
            body.clothed_body.surface_points,
            np.tile(coarse_vertices.repeat(3), (frame_count, 1)),
            (np.eye(3) * factors[..., None] / self.sigma_m).reshape(frame_count, -1, 3),
            (residuals * factors).reshape(frame_count, -1),
            costs.sum(axis=(1, 2)),
        )


def build_nearest_point_terms(context: TermContext) -> list[NearestPointTerm]:
    """Build one term for all clouds together, if `settings.surface` is "nearest_point"."""
    clouds = context.observations.clouds
    if not clouds or context.settings.surface != "nearest_point":
        return []
    return [NearestPointTerm(np.hstack([cloud.points for cloud in clouds]), _SIGMA_M)]
