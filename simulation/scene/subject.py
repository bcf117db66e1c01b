"""Simulated subjects: clothed bodies with surface detail that the body model cannot represent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
from scipy import sparse

from fitting.model.body import BETA_COUNT, BodyModel, ShapedBody
from fitting.model.motion import Motion
from fitting.model_files import load_body_model
from polarrig.geometry.mesh import build_adjacency_matrix, compute_vertex_normals, subdivide_faces
from polarrig.settings import Gender
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray
from simulation.scene.appearance import Appearance, generate_appearance, sample_smooth_noise
from simulation.scene.surfaces import Surface

_HEIGHT_RANGES_M = {"female": (1.5, 1.8), "male": (1.62, 1.95), "neutral": (1.5, 1.95)}
_MAX_DARK_HAIR_ALBEDO = 0.2
_EXTREMITY_JOINTS = [
    joint for joint in SmplJoint if joint.name.endswith(("HEAD", "WRIST", "HAND", "ANKLE", "FOOT"))
]


@dataclass(frozen=True, eq=False)
class SimulatedSubject:
    """A clothed person.

    Attributes:
        gender: The gender of the body model.
        betas: The shape coefficients, shape (10,).
        body: The unclothed body. It is near the shape that `betas` give, with additional detail
            that no betas produce.
        appearance: Values on the body's mesh after each face is subdivided into four.
    """

    gender: Gender
    betas: FloatArray
    body: ShapedBody
    appearance: Appearance

    @property
    def faces(self) -> IntArray:
        """The faces of the subdivided mesh."""
        return subdivide_mesh(self.body.model).faces

    @property
    def albedo(self) -> FloatArray:
        return self.appearance.albedo

    @cached_property
    def is_dark_hair(self) -> BoolArray:
        """A mask of the subdivided mesh's vertices."""
        model = self.body.model
        head_weights = subdivide_mesh(model).interpolation @ model.skin_weights[:, SmplJoint.HEAD]
        return (head_weights > 0.5) & (self.albedo.mean(axis=1) < _MAX_DARK_HAIR_ALBEDO)

    def build_surface(self, pose: FloatArray, translation: FloatArray) -> Surface:
        """Build the clothed mesh in one pose.

        Args:
            pose: SMPL rotation vectors, shape (24, 3).
            translation: The body's translation in metres, shape (3,).
        """
        posed_body = self.body.with_pose(pose, translation)
        mesh = subdivide_mesh(self.body.model)
        # Cloth is offset along smoothed normals, which are the sums over neighboring vertices.
        body_normals = compute_vertex_normals(posed_body.vertices, self.body.model.faces)
        normals = mesh.interpolation @ (mesh.coarse_adjacency @ body_normals)
        offsets_m = self.appearance.compute_offsets_m(phase=0.3 * np.abs(pose[1:]).sum())
        normal_lengths = np.sqrt(np.einsum("va,va->v", normals, normals))
        displacements = normals * (offsets_m / normal_lengths)[:, None]
        vertices = mesh.interpolation @ posed_body.vertices + displacements
        return Surface(
            vertices,
            mesh.faces,
            self.albedo,
            closed=True,
            body=posed_body,
            is_dark_hair=self.is_dark_hair,
        )

    def build_surface_at(self, motion: Motion, time_s: float) -> Surface:
        """Build the clothed mesh in the pose that `motion` has at `time_s`."""
        sample = motion.resample(np.array([time_s]))
        return self.build_surface(sample.poses[0], sample.translations[0])


def generate_subject(
    seed: int | Sequence[int], body_model: Path | str | None = None, gender: Gender | None = None
) -> SimulatedSubject:
    """Generate a random adult, 1.50 to 1.95 m tall.

    Args:
        seed: The random seed. The same arguments give the same subject.
        body_model: The path of a body model, or None for the bundled one.
        gender: The subject's gender, or None to choose female or male at random.
    """
    rng = np.random.default_rng(seed)
    gender = gender or ("female" if rng.random() < 0.5 else "male")
    model = load_body_model(body_model, gender)
    betas = _sample_betas(model, _HEIGHT_RANGES_M[gender], rng)
    body = _add_surface_detail(model.with_shape(betas), rng)
    interpolation = subdivide_mesh(model).interpolation
    appearance = generate_appearance(
        interpolation @ body.vertices, interpolation @ model.skin_weights, body.joints, rng
    )
    return SimulatedSubject(gender, betas, body, appearance)


def _sample_betas(
    model: BodyModel, height_range_m: tuple[float, float], rng: np.random.Generator
) -> FloatArray:
    """Return the first random shape within `height_range_m`, or else the one nearest to it."""
    candidates = np.clip(rng.normal(size=(100, BETA_COUNT)), -2.5, 2.5)
    heights_m = np.ptp(model.template[:, [1]] + model.shape_dirs[:, 1] @ candidates.T, axis=0)
    return candidates[np.abs(heights_m - np.clip(heights_m, *height_range_m)).argmin()]


def _add_surface_detail(body: ShapedBody, rng: np.random.Generator) -> ShapedBody:
    """Displace the vertices by smooth noise, which is weaker on the head, hands and feet."""
    softness = 1 - 0.8 * body.model.skin_weights[:, _EXTREMITY_JOINTS].sum(1)
    detail_m = 0.0035 * sample_smooth_noise(body.vertices, (0.15, 0.5), rng)
    detail_m += 0.001 * sample_smooth_noise(body.vertices, (0.05, 0.12), rng)
    normals = compute_vertex_normals(body.vertices, body.model.faces)
    return replace(body, vertices=body.vertices + normals * (softness * detail_m)[:, None])


@dataclass(frozen=True)
class SubdividedMesh:
    """A body model's mesh after each face is divided into four."""

    faces: IntArray
    interpolation: sparse.csr_array
    """Maps values at the model's vertices to this mesh's vertices."""
    coarse_adjacency: sparse.csr_array
    """The adjacency matrix of the model's vertices."""


@lru_cache(maxsize=4)
def subdivide_mesh(model: BodyModel) -> SubdividedMesh:
    """Subdivide the mesh of `model`. The first vertices of the result are the model's own."""
    faces, interpolation = subdivide_faces(model.faces)
    adjacency = build_adjacency_matrix(model.faces)
    return SubdividedMesh(faces.astype(np.int32), interpolation, adjacency)
