"""Residual terms on joints: their 3D positions, their keypoint rays, and bone directions."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fitting.model.clothed_body import PosedClothedBody
from fitting.model.markers import MarkerSet
from fitting.model.skinning import SkinnedPoints
from fitting.observations import Observations
from fitting.terms.base import CAUCHY_SCALE, ResidualBlock, TermContext, evaluate_cauchy_loss
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_BONE_SIGMA_M = 0.03
"""Tuned on simulated takes of the CMU training clips."""
_BONE_CAUCHY_SCALE = 4 * CAUCHY_SCALE
"""Directions start far from their targets, where a narrow robust loss would stall."""
_FACE_SIGMA_M, _MEASURED_FACE_SIGMA_FACTOR = 0.006, 2.0
_RIGID_FACE_SOURCES = ("mediapipe",)
"""These regress all points of a face together, so the differences between them are precise."""


@dataclass(frozen=True, eq=False)
class JointTerm:
    """Penalizes the Mahalanobis distance from each marker to its observed position."""

    markers: MarkerSet
    positions: FloatArray
    """World positions, shape (frames, joints, 3), NaN where not observed."""
    sqrt_information: FloatArray
    """Maps an error in metres to standard deviations, shape (frames, joints, 2 or 3, 3)."""
    lag_s: FloatArray | None = None

    @classmethod
    def from_positions(
        cls, markers: MarkerSet, positions: FloatArray, sigmas_m: FloatArray | float
    ) -> Self:
        """Create a term for `positions` with isotropic uncertainty `sigmas_m` (frames, joints)."""
        sigmas_m = np.broadcast_to(sigmas_m, positions.shape[:2])
        return cls(markers, positions, np.eye(3) / sigmas_m[..., None, None])

    @classmethod
    def from_rays(
        cls,
        markers: MarkerSet,
        origin: FloatArray,
        rays: FloatArray,
        sigmas_m: FloatArray,
        lag_s: FloatArray,
    ) -> Self:
        """Create a reprojection term, which penalizes only the error perpendicular to each ray.

        The arguments after `markers` are the fields of `RayObservations`.
        """
        least_parallel_axes = np.eye(3)[np.abs(np.nan_to_num(rays)).argmin(axis=-1)]
        perpendiculars = normalize_vectors(np.cross(rays, least_parallel_axes))
        bases = np.stack([perpendiculars, np.cross(rays, perpendiculars)], axis=-2)
        return cls(markers, origin + rays, bases / sigmas_m[..., None, None], lag_s)

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Return two or three rows for each marker."""
        points = self.markers.skinned_points
        errors_m = points.compute_positions(body.posed_body) - self.positions[body.frames]
        errors_m[:, ~self.markers.is_used] = np.nan
        sqrt_information = self.sqrt_information[body.frames]
        residuals = np.einsum("fjrx,fjx->fjr", sqrt_information, errors_m)
        return build_robust_block(points, sqrt_information, residuals, CAUCHY_SCALE)


@dataclass(frozen=True, eq=False)
class BoneDirectionTerm:
    """Penalizes errors in bone direction and ignores bone length (Ajanohoun et al. 2021).

    An error in shape or translation therefore cannot distort the pose.
    """

    markers: MarkerSet
    segments: IntArray
    """Pairs of joint indices, shape (segments, 2)."""
    positions: FloatArray
    """World positions of the joints, shape (frames, joints, 3), NaN where not observed."""
    sigma_m: float
    cauchy_scale: float = _BONE_CAUCHY_SCALE
    lag_s: None = None

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Return three rows for each of `segments`."""
        starts, ends = self.segments.T
        bones = self.markers.skinned_points.build_difference_vectors(starts, ends)
        vectors = bones.compute_positions(body.posed_body)
        directions = normalize_vectors(vectors)
        observed = self.positions[body.frames]
        observed_directions = normalize_vectors(observed[:, ends] - observed[:, starts])
        # A short bone's endpoints constrain its direction less. Scaling by the length also cancels
        # the division by the length in the derivative of a unit vector.
        lengths_m = np.linalg.norm(vectors, axis=-1, keepdims=True)
        errors_m = (directions - observed_directions) * lengths_m
        projections = np.eye(3) - directions[..., :, None] * directions[..., None, :]
        return build_robust_block(
            bones, projections / self.sigma_m, errors_m / self.sigma_m, self.cauchy_scale
        )


def build_bone_direction_terms(context: TermContext) -> list[BoneDirectionTerm]:
    """Build one term for each joint track."""
    return [
        BoneDirectionTerm(markers, markers.segments, track.positions, _BONE_SIGMA_M)
        for track in context.observations.joint_tracks
        for markers in [context.marker_sets[track.source]]
    ]


def build_face_direction_terms(context: TermContext) -> list[BoneDirectionTerm]:
    """Build one term for each track with precise face points, unless depth shows the head.

    It omits the frames in which the head's orientation is observed directly.
    """
    if context.observations.clouds or not context.settings.bone_orientations:
        return []
    mask = np.where(_find_measured_heads(context.observations), np.nan, 1)[:, None, None]
    return [
        BoneDirectionTerm(
            markers, markers.face_segments, mask * track.positions, _FACE_SIGMA_M, CAUCHY_SCALE
        )
        for track in context.observations.joint_tracks
        if track.source in _RIGID_FACE_SOURCES
        for markers in [context.marker_sets[track.source]]
    ]


def build_joint_position_terms(context: TermContext) -> list[JointTerm]:
    """Build one term for each joint track whose source has no ray observations.

    The face's points get less weight where the head's orientation is observed directly.
    """
    ray_sources = {view.source for view in context.observations.ray_observations}
    is_measured, terms = _find_measured_heads(context.observations)[:, None], []
    for track in context.observations.joint_tracks:
        if track.source not in ray_sources:
            markers = context.marker_sets[track.source]
            is_face = np.isin(range(len(markers.bones)), markers.face_segments)
            factors = np.where(is_measured & is_face, _MEASURED_FACE_SIGMA_FACTOR, 1)
            sigmas_m = factors * track.sigmas_m
            terms.append(JointTerm.from_positions(markers, track.positions, sigmas_m))
    return terms


def _find_measured_heads(observations: Observations) -> BoolArray:
    """Return whether each frame has an observation of the head's orientation."""
    is_measured = np.zeros(len(observations.times_s), bool)
    for orientations in observations.orientations:
        is_measured |= orientations.is_observed[:, SmplJoint.HEAD]
    return is_measured


def build_reprojection_terms(context: TermContext) -> list[JointTerm]:
    """Build one term for each camera with ray observations."""
    return [
        JointTerm.from_rays(
            context.marker_sets[view.source], view.origin, view.rays, view.sigmas_m, view.lag_s
        )
        for view in context.observations.ray_observations
    ]


def build_robust_block(
    points: SkinnedPoints, gradients: FloatArray, residuals: FloatArray, cauchy_scale: float
) -> ResidualBlock:
    """Apply the Cauchy loss to each point's `residuals` (frames, points, n), NaN if unobserved."""
    frame_count, point_count, rows_per_point = residuals.shape
    is_observed = np.isfinite(residuals.sum(axis=-1, keepdims=True))
    residuals = np.where(is_observed, residuals, 0)
    factors, costs = evaluate_cauchy_loss(
        np.square(residuals).sum(axis=-1, keepdims=True), cauchy_scale
    )
    directions = np.where(is_observed[..., None], gradients * factors[..., None], 0)
    return ResidualBlock(
        points,
        np.tile(np.arange(point_count).repeat(rows_per_point), (frame_count, 1)),
        directions.reshape(frame_count, -1, 3),
        (residuals * factors).reshape(frame_count, -1),
        costs.sum(axis=(1, 2)),
    )
