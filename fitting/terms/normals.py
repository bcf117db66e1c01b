"""A residual term on a normal map, which tells how each body part is inclined to the camera."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.spatial import KDTree

from fitting.model.body import JOINT_COUNT, BodyModel
from fitting.model.clothed_body import PosedClothedBody
from fitting.model.skinning import SkinnedPoints
from fitting.model.topology import get_mesh_topology
from fitting.observations import NormalObservations
from fitting.terms.base import ResidualBlock, TermContext, evaluate_cauchy_loss
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import SMPL_PARENTS, SmplJoint

_CANDIDATE_COUNT = 4
_MAX_RAY_DISTANCE_M = 0.035
"""A coarse vertex that is this close to a ray may be the surface that the ray meets."""
_DEPTH_WEIGHT = 0.25
"""Among the candidates, a metre of range counts as this distance from the ray."""
_UNMATCHED_COST = 1.0


@dataclass(frozen=True, eq=False)
class NormalTerm:
    """Penalizes observed normals that are not perpendicular to the surface along its bone.

    The component across the bone is not used. It is sensitive to the position in the image and not
    to the pose, because a limb is nearly symmetric about its bone.
    """

    observations: NormalObservations
    lag_s: None = None

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Return one row for each observed normal."""
        observed, tangents = self.observations, _get_axial_tangents(body.clothed_body.model)
        rays, normals = observed.rays[body.frames], observed.normals[body.frames]
        indices, is_matched = np.zeros(rays.shape[:2], np.int64), np.zeros(rays.shape[:2], bool)
        for row, (vertices, vertex_normals) in enumerate(body.iterate_coarse_surfaces()):
            vertices = vertices - observed.origin
            facing = np.flatnonzero((vertices * vertex_normals).sum(axis=1) < 0)
            ranges_m = np.linalg.norm(vertices[facing], axis=1)
            tree = KDTree(vertices[facing] * (ranges_m.mean() / ranges_m[:, None]))
            distances_m, candidates = tree.query(rays[row] * ranges_m.mean(), _CANDIDATE_COUNT)
            scores = distances_m + _DEPTH_WEIGHT * ranges_m[candidates]
            best = np.where(distances_m < _MAX_RAY_DISTANCE_M, scores, np.inf).argmin(axis=1)
            indices[row] = facing[candidates[np.arange(len(best)), best]]
            is_matched[row] = distances_m[:, 0] < _MAX_RAY_DISTANCE_M
        posed_tangents = tangents.compute_positions(body.posed_body)
        directions = normals * is_matched[..., None] / observed.sigma_rad
        residuals = (np.take_along_axis(posed_tangents, indices[..., None], 1) * directions).sum(-1)
        factors, costs = evaluate_cauchy_loss(residuals**2)
        return ResidualBlock(
            tangents,
            indices,
            directions * factors[..., None],
            residuals * factors,
            np.where(is_matched, costs, _UNMATCHED_COST).sum(axis=1),
        )


def build_normal_terms(context: TermContext) -> list[NormalTerm]:
    """Build one term for each camera with a normal map."""
    return [NormalTerm(observations) for observations in context.observations.normal_maps]


@cache
def _get_axial_tangents(model: BodyModel) -> SkinnedPoints:
    """Return each coarse vertex's unit tangent that is most nearly parallel to its main bone."""
    topology, joints = get_mesh_topology(model), model.joint_regressor @ model.template
    bones = topology.bones[topology.coarse_vertices, 0]
    # A bone points at its last child, which for the pelvis is the spine. A leaf extends its parent.
    axes = joints - joints[SMPL_PARENTS]
    for joint in range(1, JOINT_COUNT):
        axes[SMPL_PARENTS[joint]] = joints[joint] - joints[SMPL_PARENTS[joint]]
    axes[SmplJoint.SPINE3] = joints[SmplJoint.NECK] - joints[SmplJoint.SPINE3]
    normals = compute_vertex_normals(model.template, model.faces)[topology.coarse_vertices]
    tangents = np.cross(normals, np.cross(axes[bones], normals))
    return SkinnedPoints.from_bone_vectors(bones, normalize_vectors(tangents).astype(float))
