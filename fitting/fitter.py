"""The coarse-to-fine fitting schedule: rigid alignment, bone orientations, joints, surface."""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field

import numpy as np
from scipy.spatial.transform import Rotation

from fitting.limbs import find_uncertain_limbs
from fitting.model.body import JOINT_COUNT
from fitting.model.clothed_body import ClothedBody
from fitting.model.markers import MARKER_SETS, MarkerSet
from fitting.model.motion import Motion
from fitting.observations import Observations
from fitting.optimization.depth_bias import DepthBiases
from fitting.optimization.prior import PosePrior, load_pose_prior
from fitting.optimization.shape import solve_shape_and_biases
from fitting.optimization.smoothing import MotionDerivatives
from fitting.optimization.solver import FitProblem, solve_motion
from fitting.terms.base import FINE_KERNEL_SCALE_M, ResidualTerm, TermContext
from fitting.terms.contact import ContactTerm
from fitting.terms.registry import TermGroup, build_residual_terms
from polarrig.settings.annotate import AnnotateSettings
from polarrig.utils.arrays import BoolArray, FloatArray

# Tuned on simulated takes of the CMU training clips.
_PRIOR_WEIGHT, _SMOOTHNESS = 0.7, 2.5
_COARSE_KERNEL_SCALE_M, _MEDIUM_KERNEL_SCALE_M = 0.05, 0.03
_COARSE_POINT_FRACTION = 0.35
"""The fraction of each cloud's points that every step except the last one uses."""
_BASE_ALIGNMENT_WEIGHT = 0.01
"""The weight of any used joint in the rigid alignment. A torso joint adds 1 to it."""
_RESTART_COST_EXCESS = 0.3
"""A frame is restarted if its cost exceeds a neighbour's by this fraction."""
_UNCERTAIN_RESTART_COST_EXCESS = 0.02
"""The same in a frame with an uncertain limb, whose few points are a small part of the cost."""
_ACCEPTED_EXCESS_FRACTION = 0.25
"""A restart is accepted if it saves this fraction of the excess that triggers one."""
_MAX_RESTART_ROUNDS = 12
_BIAS_FRAME_COUNT, _BIAS_ITERATIONS = 10, 3


@dataclass(frozen=True, eq=False)
class BodyFitter:
    """Fits the poses of one clothed body: call `fit_joints`, then `fit_surface`."""

    clothed_body: ClothedBody
    marker_sets: Mapping[str, MarkerSet] = field(default_factory=lambda: MARKER_SETS)
    """By joint source, with any shift vectors applied."""
    settings: AnnotateSettings = field(default_factory=AnnotateSettings)
    prior: PosePrior = field(default_factory=lambda: load_pose_prior().with_stiffer_spine())

    @property
    def solves_depth_biases(self) -> bool:
        return self.settings.depth_biases and self.settings.surface == "cloud"

    def fit_joints(self, observations: Observations) -> Motion:
        """Fit a pose to the joints of each frame of `observations`, with no initial estimate."""
        motion = self.initialize_pose(observations)
        if self.settings.bone_orientations:
            context = TermContext(observations, self.marker_sets, self.settings)
            problem = self.build_problem(build_residual_terms(TermGroup.ORIENTATION, context))
            motion = solve_motion(problem, motion, iterations=4)
            motion = self._align_translations(motion, observations)
        terms = self.build_joint_terms(observations)
        iterations = 2 if self.settings.bone_orientations else 6
        motion = solve_motion(self.build_problem(terms), motion, iterations)
        return self._refine_motion(terms, motion, iterations=3)

    def fit_surface(self, observations: Observations, motion: Motion) -> Motion:
        """Refine `motion`, the result of `fit_joints`, on point clouds and silhouettes.

        Where no depth shows the feet, the planted ones are then held still.
        """
        motion = self._fit_surface_terms(observations, motion)
        has_depth = any(np.isfinite(cloud.points).any() for cloud in observations.clouds)
        if self.settings.foot_contact and not has_depth:
            return self._plant_feet(observations, motion)
        return motion

    def _plant_feet(self, observations: Observations, motion: Motion) -> Motion:
        posed = self.clothed_body.shaped_body.with_pose(motion.poses, motion.translations)
        contacts = ContactTerm.from_posed_body(posed, motion.times_s)
        if not contacts.weights.any():
            return motion
        terms = [*self.build_joint_terms(observations), contacts]
        terms += self.build_surface_terms(observations, 1.0, FINE_KERNEL_SCALE_M)
        return self._refine_motion(terms, motion, iterations=2)

    def _fit_surface_terms(self, observations: Observations, motion: Motion) -> Motion:
        coarse_terms = self.build_surface_terms(
            observations, _COARSE_POINT_FRACTION, _COARSE_KERNEL_SCALE_M
        )
        if not coarse_terms:
            return motion
        joint_terms = self.build_joint_terms(observations)
        # The published terms are point-to-point, not point-to-plane, and converge more slowly.
        iterations = 1 if self.settings.surface == "cloud" and not observations.contours else 3
        motion = self._refine_motion(joint_terms + coarse_terms, motion, 2 * iterations)
        if self.solves_depth_biases and observations.clouds:
            biases = self.estimate_depth_biases(observations, motion)
            clouds = tuple(map(biases.correct_cloud, observations.clouds))
            observations = replace(observations, clouds=clouds)
        medium_terms = joint_terms + self.build_surface_terms(
            observations, _COARSE_POINT_FRACTION, _MEDIUM_KERNEL_SCALE_M
        )
        fine_terms = joint_terms + self.build_surface_terms(observations, 1.0, FINE_KERNEL_SCALE_M)
        problem = self.build_problem(medium_terms, motion)
        motion = restart_from_neighbours(problem, motion, self.find_uncertain_frames(observations))
        motion = self._refine_motion(medium_terms, motion, iterations)
        return self._refine_motion(fine_terms, motion, iterations)

    def find_uncertain_frames(self, observations: Observations) -> BoolArray:
        """Return whether the joint terms leave a limb's position open, shape (frames,)."""
        return find_uncertain_limbs(observations.joint_tracks[0]).any(axis=1)

    def estimate_depth_biases(self, observations: Observations, motion: Motion) -> DepthBiases:
        """Estimate the depth cameras' errors from evenly spaced frames of an approximate fit."""
        frames = np.unique(np.linspace(0, len(motion) - 1, _BIAS_FRAME_COUNT, dtype=int))
        sample = observations[frames]
        if not (biases := DepthBiases.from_clouds(sample.clouds)).values_m.size:
            return biases
        terms = self.build_joint_terms(sample)
        terms += self.build_surface_terms(sample, 1.0, _MEDIUM_KERNEL_SCALE_M)
        problem = self.build_problem(terms, motion)
        if problem.motion_derivatives is not None:
            problem = replace(problem, motion_derivatives=problem.motion_derivatives[frames])
        return solve_shape_and_biases(
            [problem],
            [motion[frames]],
            biases,
            _BIAS_ITERATIONS,
            optimize_betas=False,
            optimize_clothing=False,
        )[1]

    def initialize_pose(self, observations: Observations) -> Motion:
        """Return the prior's mean pose, rigidly aligned to the observed torso in each frame."""
        frame_count = len(observations.times_s)
        mean_pose = np.r_[np.zeros(3), self.prior.mean].reshape(JOINT_COUNT, 3)
        poses = np.tile(mean_pose, (frame_count, 1, 1))
        motion = Motion(observations.times_s, poses, np.zeros((frame_count, 3)))
        predicted, observed, weights = self._pair_joints(motion, observations)
        # The weighted Kabsch algorithm, for all frames at once.
        predicted, observed = (
            joints - (weights * joints).sum(1, keepdims=True) for joints in (predicted, observed)
        )
        u, _, vt = np.linalg.svd((weights * observed).transpose(0, 2, 1) @ predicted)
        u[..., 2] *= np.sign(np.linalg.det(u @ vt))[:, None]
        poses[:, 0] = Rotation.from_matrix(u @ vt).as_rotvec()
        return self._align_translations(motion, observations)

    def build_problem(
        self, terms: Sequence[ResidualTerm], motion: Motion | None = None
    ) -> FitProblem:
        """Combine `terms` with the priors that the settings enable.

        Args:
            terms: The residual terms.
            motion: The current estimate. If given, and `settings.exposure_times` is set, its
                derivatives extrapolate the body to each term's exposure time.
        """
        derivatives = None
        if motion is not None and self.settings.exposure_times:
            derivatives = MotionDerivatives.from_motion(motion)
        return FitProblem(
            self.clothed_body,
            terms,
            self.prior,
            _PRIOR_WEIGHT * self.settings.pose_prior,
            self.settings.joint_limits,
            derivatives,
        )

    def build_joint_terms(self, observations: Observations) -> list[ResidualTerm]:
        """Build the terms of `TermGroup.JOINTS`."""
        context = TermContext(observations, self.marker_sets, self.settings)
        return build_residual_terms(TermGroup.JOINTS, context)

    def build_surface_terms(
        self, observations: Observations, point_fraction: float, kernel_scale_m: float
    ) -> list[ResidualTerm]:
        """Build the terms of `TermGroup.SURFACE`. `TermContext` describes the arguments."""
        context = TermContext(
            observations, self.marker_sets, self.settings, point_fraction, kernel_scale_m
        )
        return build_residual_terms(TermGroup.SURFACE, context)

    def _refine_motion(
        self, terms: Sequence[ResidualTerm], motion: Motion, iterations: int
    ) -> Motion:
        """Iterate with the acceleration prior, updating the motion derivatives each time."""
        smoothness = _SMOOTHNESS * self.settings.smoothing
        for _ in range(iterations):
            problem = self.build_problem(terms, motion)
            motion = solve_motion(problem, motion, iterations=1, smoothness=smoothness)
        return motion

    def _align_translations(self, motion: Motion, observations: Observations) -> Motion:
        predicted, observed, weights = self._pair_joints(motion, observations)
        corrections = (weights * (observed - predicted)).sum(1)
        return replace(motion, translations=motion.translations + corrections)

    def _pair_joints(
        self, motion: Motion, observations: Observations
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return predicted and observed joints, and weights that sum to 1 and favour the torso."""
        posed = self.clothed_body.shaped_body.with_pose(motion.poses, motion.translations)
        marker_sets = [self.marker_sets[track.source] for track in observations.joint_tracks]
        observed = np.hstack([track.positions for track in observations.joint_tracks])
        joint_weights = [
            _BASE_ALIGNMENT_WEIGHT * markers.is_used
            + np.isin(range(len(markers.is_used)), markers.torso_indices)
            for markers in marker_sets
        ]
        weights = np.concatenate(joint_weights)[:, None] * np.isfinite(observed[..., :1])
        predicted = np.hstack(
            [markers.skinned_points.compute_positions(posed) for markers in marker_sets]
        )
        return predicted, np.nan_to_num(observed), weights / weights.sum(axis=1, keepdims=True)


def restart_from_neighbours(
    problem: FitProblem, motion: Motion, has_uncertain_limb: BoolArray
) -> Motion:
    """Refit each frame from a neighbour's pose where that neighbour has a much lower cost.

    A limb that the detector misplaced lies outside the surface term's basin of convergence. Each
    improved frame seeds its own neighbours in the next round, so a good fit propagates through a
    sequence of bad ones.

    Args:
        problem: The objective.
        motion: The current estimate for all observed frames, which is not modified.
        has_uncertain_limb: For each frame, whether the joints leave a limb's position open.
    """
    excesses = np.where(has_uncertain_limb, _UNCERTAIN_RESTART_COST_EXCESS, _RESTART_COST_EXCESS)
    accepted_ratios = 1 - _ACCEPTED_EXCESS_FRACTION * excesses
    all_frames = np.arange(len(motion))
    poses, translations = motion.poses.copy(), motion.translations.copy()
    best_motion = Motion(motion.times_s, poses, translations)
    costs = problem.compute_costs(best_motion, all_frames)
    seed_frames = all_frames
    for _ in range(_MAX_RESTART_ROUNDS):
        sources, targets = np.r_[seed_frames, seed_frames], np.r_[seed_frames + 1, seed_frames - 1]
        is_in_range = (targets >= 0) & (targets < len(motion))
        sources, targets = sources[is_in_range], targets[is_in_range]
        is_worse = costs[targets] > (1 + excesses[targets]) * costs[sources]
        sources, targets = sources[is_worse], targets[is_worse]
        if not len(targets):
            break
        initial = replace(best_motion[sources], translations=translations[targets])
        candidates = solve_motion(problem, initial, iterations=3, frames=targets)
        candidate_costs = problem.compute_costs(candidates, targets)
        improved_frames = []
        for row, frame in enumerate(targets):
            if candidate_costs[row] < accepted_ratios[frame] * costs[frame]:
                costs[frame] = candidate_costs[row]
                poses[frame] = candidates.poses[row]
                translations[frame] = candidates.translations[row]
                improved_frames.append(frame)
        seed_frames = np.unique(improved_frames).astype(int)
    return best_motion
