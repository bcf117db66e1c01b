"""The silhouette term of Huang et al. 2017, kept as a setting and for comparison."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from fitting.model.clothed_body import PosedClothedBody
from fitting.model.topology import get_mesh_topology
from fitting.observations import SilhouetteContour
from fitting.terms.base import ResidualBlock, TermContext, evaluate_cauchy_loss
from polarrig.geometry.transforms import normalize_vectors
from polarrig.utils.arrays import FloatArray

_SIGMA_M = 0.04
"""Tuned on simulated takes of the CMU training clips."""
_MAX_RIM_COSINE = 0.35
"""A vertex is on the occluding contour if its normal is this close to perpendicular to its ray."""
_NORMAL_WEIGHT_M = 0.05
"""In the correspondence search, a unit difference between normals counts as this distance."""


@dataclass(frozen=True, eq=False)
class SilhouetteTerm:
    """Penalizes the distance from the body's occluding contour to a mask's tangent planes."""

    contour: SilhouetteContour
    sigma_m: float

    @property
    def lag_s(self) -> FloatArray:
        return self.contour.lag_s

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Return one row for each contour point."""
        coarse_vertices = get_mesh_topology(body.clothed_body.model).coarse_vertices
        rays = self.contour.rays[body.frames]
        plane_normals = self.contour.plane_normals[body.frames]
        vertex_indices, residuals = np.zeros(rays.shape[:2], np.int64), np.zeros(rays.shape[:2])
        for row, (vertices, normals) in enumerate(body.iterate_coarse_surfaces()):
            is_observed = np.isfinite(rays[row, :, 0])
            vertices = vertices - self.contour.origin
            vertex_rays = normalize_vectors(vertices)
            range_m = np.linalg.norm(vertices, axis=1).mean()
            rim = np.flatnonzero(np.abs((vertex_rays * normals).sum(axis=1)) < _MAX_RIM_COSINE)
            tree = KDTree(np.hstack([vertex_rays * range_m, normals * _NORMAL_WEIGHT_M])[rim])
            queries = np.hstack([rays[row] * range_m, plane_normals[row] * _NORMAL_WEIGHT_M])
            nearest = rim[tree.query(queries[is_observed])[1]]
            vertex_indices[row, is_observed] = coarse_vertices[nearest]
            distances_m = (vertices[nearest] * plane_normals[row, is_observed]).sum(axis=1)
            residuals[row, is_observed] = distances_m / self.sigma_m
        factors, costs = evaluate_cauchy_loss(residuals**2)
        return ResidualBlock(
            body.clothed_body.surface_points,
            vertex_indices,
            np.nan_to_num(plane_normals) * factors[..., None] / self.sigma_m,
            residuals * factors,
            costs.sum(axis=1),
        )


def build_silhouette_terms(context: TermContext) -> list[SilhouetteTerm]:
    """Build one term for each camera with a contour."""
    return [SilhouetteTerm(contour, _SIGMA_M) for contour in context.observations.contours]
