"""The body that the solver fits: a shape with a layer of clothing, at rest and posed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from fitting.model.body import BETA_COUNT, JOINT_COUNT, BodyModel, PosedBody, ShapedBody
from fitting.model.relief import RELIEF_PARAMETER_COUNT, get_relief_basis
from fitting.model.skinning import SkinnedPoints, compute_rotation_axes
from fitting.model.topology import get_mesh_topology
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.transforms import normalize_vectors
from polarrig.utils.arrays import FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class ClothedBody:
    """One person's body shape and clothing thickness."""

    model: BodyModel
    betas: FloatArray
    """Shape coefficients, shape (10,)."""
    clothing_m: FloatArray
    """Thickness over each bone, shape (24,). It keeps clothing from being fitted as body shape."""
    relief: FloatArray = field(default_factory=lambda: np.zeros(RELIEF_PARAMETER_COUNT))
    """The weights of `get_relief_basis`, which add to the thickness."""

    @classmethod
    def from_mean_shape(cls, model: BodyModel) -> Self:
        """Create the mean shape of `model`, without clothing."""
        return cls(model, np.zeros(BETA_COUNT), np.zeros(JOINT_COUNT))

    @cached_property
    def shaped_body(self) -> ShapedBody:
        """The body without its clothing."""
        return self.model.with_shape(self.betas)

    @cached_property
    def normals(self) -> FloatArray:
        """Vertex normals in the rest pose, shape (vertices, 3)."""
        normals = compute_vertex_normals(self.shaped_body.vertices, self.model.faces)
        return np.ascontiguousarray(normals, float)

    @cached_property
    def vertices(self) -> FloatArray:
        """Clothed vertices in the rest pose, shape (vertices, 3)."""
        return self.shaped_body.vertices + self.normals * self.thickness_m[:, None]

    @cached_property
    def thickness_m(self) -> FloatArray:
        """The clothing thickness at each vertex, shape (vertices,)."""
        thickness_m = self.model.skin_weights @ self.clothing_m
        if self.relief.any():
            return thickness_m + get_relief_basis(self.model) @ self.relief
        return thickness_m

    @cached_property
    def surface_points(self) -> SkinnedPoints:
        """The clothed vertices as skinned points, without pose blend shapes."""
        topology = get_mesh_topology(self.model)
        offsets = self.vertices[:, None] - self.shaped_body.joints[topology.bones]
        return SkinnedPoints(topology.bones, topology.weights, offsets, np.arange(len(offsets)))

    @property
    def stature_m(self) -> float:
        """The height of the unclothed body in the rest pose."""
        return float(np.ptp(self.shaped_body.vertices[:, 1]))


@dataclass(frozen=True, eq=False)
class PosedClothedBody:
    """A clothed body, posed for a subset of the observed frames."""

    clothed_body: ClothedBody
    frames: IntArray
    """For each pose, its index along the frame axis of the observations."""
    poses: FloatArray
    """Rotation vectors, shape (frames, 24, 3)."""
    translations: FloatArray
    """Shape (frames, 3), in metres."""

    @cached_property
    def posed_body(self) -> PosedBody:
        """The posed body without its clothing."""
        return self.clothed_body.shaped_body.with_pose(self.poses, self.translations)

    @cached_property
    def rotation_axes(self) -> FloatArray:
        """The result of `compute_rotation_axes`, shape (frames, 24, 3, 3)."""
        return compute_rotation_axes(self.posed_body, self.poses)

    def iterate_coarse_surfaces(self) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield each frame's coarse clothed vertices and their unit normals, in the world."""
        clothed_body, posed = self.clothed_body, self.posed_body
        topology = get_mesh_topology(clothed_body.model)
        coarse = topology.coarse_vertices
        bones, weights = topology.bones[coarse], topology.weights[coarse]
        for row in range(len(self.frames)):
            offsets = clothed_body.surface_points.offsets[coarse]
            if posed.pose_offsets is not None:
                offsets = offsets + posed.pose_offsets[row, coarse, None]
            vertices, normal_endpoints = (
                SkinnedPoints(bones, weights, local).compute_positions(posed, slice(row, row + 1))[
                    0
                ]
                for local in (offsets, offsets + clothed_body.normals[coarse, None])
            )
            yield vertices, normalize_vectors(normal_endpoints - vertices)
