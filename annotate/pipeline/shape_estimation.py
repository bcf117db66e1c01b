"""Estimating a subject's body shape, clothing and shift vectors from a sample of frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from annotate.pipeline.cloud_inputs import add_point_clouds
from annotate.pipeline.cloud_partition import remove_foreign_points
from annotate.pipeline.fit_inputs import build_fit_inputs
from annotate.pipeline.shape_review import ReviewedTake
from annotate.pipeline.stages.subject_detection import read_detections
from annotate.quality.proximity import measure_proximity_m
from annotate.quality.scoring import MAX_PROXIMITY_M
from annotate.storage.takes import TakeHandle
from fitting.fitter import BodyFitter
from fitting.model.body import JOINT_COUNT, BodyModel, PosedBody
from fitting.model.clothed_body import ClothedBody
from fitting.model.markers import MARKER_SETS, MarkerSet, estimate_shifts, load_default_shifts
from fitting.model.motion import Motion
from fitting.model.relief import get_relief_basis
from fitting.observations import Observations
from fitting.optimization.depth_bias import DepthBiases
from fitting.optimization.measurements import NO_MEASUREMENTS, BodyMeasurements
from fitting.optimization.shape import solve_shape_and_biases
from fitting.optimization.smoothing import MotionDerivatives
from polarrig.errors import PolarrigError
from polarrig.settings.annotate import AnnotateSettings
from polarrig.skeleton import get_mirror_permutation
from polarrig.utils.arrays import FloatArray, IntArray

FITTER_SETTINGS = (
    "shift_vectors",
    "bone_orientations",
    "pose_prior",
    "joint_limits",
    "smoothing",
    "surface",
    "exposure_times",
    "depth_biases",
)
"""The settings that `create_body_fitter` and its `BodyFitter` read."""

_SAMPLE_FRAME_COUNT = 36
_CLOUD_EFFECTIVE_FRAMES, _JOINT_EFFECTIVE_FRAMES = 2, 4
"""The errors of cloth, depth and the detector recur, so all frames count as only this many."""
_SILHOUETTE_MARGIN_M = 0.003
"""Hair and even tight clothing lie between the skin and a silhouette."""
_CLOUD_POINT_FRACTION, _ITERATIONS_PER_ROUND = 0.6, 3
_KERNEL_SCALES_M = (0.06, 0.03, 0.02)
"""The scale of the surface terms' robust loss in each round, from coarse to fine."""


class UnobservedSubjectError(PolarrigError):
    """No sampled frame shows enough of the subject to estimate a shape."""


@dataclass(frozen=True, eq=False)
class ShapeEstimate:
    """The result of `estimate_shape`."""

    betas: FloatArray
    clothing_m: FloatArray
    relief: FloatArray
    shifts: dict[str, FloatArray]
    """By joint source, the shift vectors that suit this subject."""
    sampled_frames: dict[str, list[int]]
    """By take name, the indices of the frames that were used."""


def create_body_fitter(
    clothed_body: ClothedBody, shifts: Mapping[str, Any], settings: AnnotateSettings
) -> BodyFitter:
    """Create a fitter with the given shift vectors, by joint source, or else the default ones."""
    return BodyFitter(clothed_body, _build_marker_sets(shifts, settings), settings)


def _build_marker_sets(
    shifts: Mapping[str, Any], settings: AnnotateSettings
) -> Mapping[str, MarkerSet]:
    if not settings.shift_vectors:
        return MARKER_SETS
    return {
        joint_source: markers.with_shifts(
            shifts.get(joint_source, load_default_shifts(joint_source))
        )
        for joint_source, markers in MARKER_SETS.items()
    }


def estimate_shape(takes: Sequence[ReviewedTake], model: BodyModel) -> ShapeEstimate:
    """Estimate one subject's shape jointly with the poses of frames sampled from their takes.

    Args:
        takes: Takes with stored detections. Their rejected frames and muted cameras are not used.
        model: The body model for the subject's gender.

    Raises:
        UnobservedSubjectError: No sampled frame has enough observed joints.
        PolarrigError: The images contradict the subject's `height_m` or `mass_kg`.
    """
    settings = takes[0].handle.study.settings.annotate
    has_depth = settings.surface != "none" and any(
        take.handle.loaded.get_cameras("depth") for take in takes
    )
    shifts = {} if has_depth else _build_zero_shifts()
    body = ClothedBody.from_mean_shape(model)
    if settings.silhouettes and settings.clothing and not has_depth:
        body = replace(body, clothing_m=np.full(JOINT_COUNT, _SILHOUETTE_MARGIN_M))
    fitter = create_body_fitter(body, shifts, settings)
    state = _ShapeState(fitter, shifts, DepthBiases.from_clouds(()), _sample_takes(takes, fitter))
    state = state.refine_shape(None).with_point_clouds()
    if has_depth or settings.silhouettes:
        for kernel_scale_m in _KERNEL_SCALES_M:
            state = state.refine_shape(kernel_scale_m).refine_shifts()
    else:
        state = state.refine_shifts().refine_shape(None).refine_shifts()
    if settings.shape and (measurements := get_measurements(takes[0].handle)) != NO_MEASUREMENTS:
        if contradiction := measurements.find_contradiction(state.fitter.clothed_body):
            raise PolarrigError(
                f"Subject {takes[0].handle.subject!r} has {contradiction}. Correct the value "
                "in study.toml, or check the take's subject and the calibration's scale."
            )
        state = state.refine_shape(_KERNEL_SCALES_M[-1], measurements).refine_shifts()
    sampled_frames = {sample.take.handle.name: sample.frames.tolist() for sample in state.samples}
    body = state.fitter.clothed_body
    return ShapeEstimate(body.betas, body.clothing_m, body.relief, state.shifts, sampled_frames)


def get_measurements(handle: TakeHandle) -> BodyMeasurements:
    """Return the height and mass that the study's settings give for the take's subject."""
    subject = handle.study.get_subject(handle.subject)
    return BodyMeasurements(subject.height_m, subject.mass_kg)


def _build_zero_shifts() -> dict[str, FloatArray]:
    return {source: np.zeros_like(markers.offsets) for source, markers in MARKER_SETS.items()}


def compute_estimate_distance_m(
    first: ShapeEstimate, second: ShapeEstimate, model: BodyModel
) -> float:
    """Return the largest of the mean differences in rest vertices, clothing and shift vectors."""
    vertex_offsets = model.shape_dirs @ (first.betas - second.betas)
    offsets = [vertex_offsets - vertex_offsets.mean(axis=0)]
    offsets.append((first.clothing_m - second.clothing_m)[:, None])
    offsets.append(get_relief_basis(model) @ (first.relief - second.relief)[:, None])
    for source in first.shifts.keys() | second.shifts.keys():
        default_shifts = load_default_shifts(source)
        difference = first.shifts.get(source, default_shifts)
        difference = difference - second.shifts.get(source, default_shifts)
        offsets.append(difference[MARKER_SETS[source].is_used])
    return max(float(np.linalg.norm(offset, axis=1).mean()) for offset in offsets)


@dataclass(frozen=True, eq=False)
class _TakeSample:
    """Frames from throughout one take, with their current pose estimates."""

    take: ReviewedTake
    frames: IntArray
    observations: Observations
    motion: Motion
    derivatives: MotionDerivatives

    @classmethod
    def from_take(cls, take: ReviewedTake, fitter: BodyFitter, frame_count: int) -> Self | None:
        """Fit up to `frame_count` frames to their joints. Return None if none is usable."""
        handle, selected_frames = take.handle, _select_confident_frames(take, frame_count)
        if not len(selected_frames):
            return None
        # Adjacent frames give the velocity, which compensates for differing exposure times.
        neighborhoods = np.add.outer(selected_frames, [-1, 0, 1])
        frames = np.setdiff1d(neighborhoods.clip(0, len(handle.loaded) - 1), take.rejected_frames)
        inputs = build_fit_inputs(
            handle, take.mutes.filter_detections(read_detections(handle, frames))
        )
        discard_reasons = inputs.get_discard_reasons(fitter.settings.max_missing_joints)
        usable_rows = np.flatnonzero(discard_reasons == "")
        rows = np.flatnonzero(np.isin(frames[usable_rows], selected_frames))
        if not len(rows):
            return None
        observations = inputs.observations[usable_rows]
        motion = fitter.fit_joints(observations)
        derivatives = MotionDerivatives.from_motion(motion)[rows]
        return cls(take, frames[usable_rows][rows], observations[rows], motion[rows], derivatives)

    def pose_body(self, clothed_body: ClothedBody) -> PosedBody:
        return clothed_body.shaped_body.with_pose(self.motion.poses, self.motion.translations)

    def with_point_clouds(self, fitter: BodyFitter) -> Self:
        handle, frames, body = self.take.handle, self.frames, self.pose_body(fitter.clothed_body)
        observations, _ = add_point_clouds(handle, frames, self.observations, body.joints)
        detections = self.take.mutes.filter_detections(read_detections(handle, frames))
        observations = remove_foreign_points(handle, detections, frames, observations, fitter, body)
        observations = self.take.mutes.filter_clouds(observations, self.frames)
        return replace(self, observations=observations)


def _sample_takes(takes: Sequence[ReviewedTake], fitter: BodyFitter) -> list[_TakeSample]:
    frames_per_take = _SAMPLE_FRAME_COUNT // len(takes)
    samples = [
        sample for take in takes if (sample := _TakeSample.from_take(take, fitter, frames_per_take))
    ]
    if not samples:
        remedy = (
            "Check that two cameras, or a Kinect, see the whole person."
            if fitter.settings.triangulated_joints
            else "Only the Kinects' own skeletons were used: set triangulated_joints = true under "
            "[annotate]."
        )
        subject = takes[0].handle.subject
        raise UnobservedSubjectError(f"No frame shows enough of {subject} to fit a body. {remedy}")
    return samples


def _select_confident_frames(take: ReviewedTake, frame_count: int) -> IntArray:
    """From each of `frame_count` segments, select the frame of highest detector confidence."""
    handle = take.handle
    confidences = np.concatenate(
        [
            take.mutes.filter_detections(read_detections(handle, chunk.frames))
            .keypoints[..., 2]
            .sum(axis=(1, 2))
            for chunk in handle.split_into_chunks()
        ]
    )
    detected_frames = np.setdiff1d(np.flatnonzero(confidences), take.rejected_frames)
    if handle.person and not handle.info.keypoints:
        # The detector merges people who embrace, which would distort the shape in every frame.
        detections = take.mutes.filter_detections(
            read_detections(handle, np.arange(len(confidences)))
        )
        proximities_m = measure_proximity_m(
            handle.loaded.get_cameras("color"), detections.keypoints, detections.other_keypoints
        )
        is_separated = proximities_m[detected_frames] < MAX_PROXIMITY_M
        detected_frames = detected_frames[is_separated] if is_separated.any() else detected_frames
    if not len(detected_frames):
        return detected_frames
    segments = np.array_split(detected_frames, min(frame_count, len(detected_frames)))
    return np.array([frames[confidences[frames].argmax()] for frames in segments])


@dataclass(frozen=True, eq=False)
class _ShapeState:
    """The estimates between the rounds of `estimate_shape`."""

    fitter: BodyFitter
    shifts: dict[str, FloatArray]
    biases: DepthBiases
    samples: list[_TakeSample]

    def with_point_clouds(self) -> Self:
        samples = [sample.with_point_clouds(self.fitter) for sample in self.samples]
        clouds = [cloud for sample in samples for cloud in sample.observations.clouds]
        biases = DepthBiases.from_clouds(clouds if self.fitter.solves_depth_biases else ())
        return replace(self, samples=samples, biases=biases)

    def refine_shape(
        self, kernel_scale_m: float | None, measurements: BodyMeasurements = NO_MEASUREMENTS
    ) -> Self:
        """Optimize shape and poses on the joints, and on the surface if given `kernel_scale_m`."""
        fitter, settings, problems = self.fitter, self.fitter.settings, []
        for sample in self.samples:
            terms = fitter.build_joint_terms(sample.observations)
            if kernel_scale_m is not None:
                terms += fitter.build_surface_terms(
                    sample.observations, _CLOUD_POINT_FRACTION, kernel_scale_m
                )
            derivatives = sample.derivatives if settings.exposure_times else None
            problems.append(replace(fitter.build_problem(terms), motion_derivatives=derivatives))
        has_clouds = any(sample.observations.clouds for sample in self.samples)
        body, biases, motions = solve_shape_and_biases(
            problems,
            [sample.motion for sample in self.samples],
            self.biases,
            _ITERATIONS_PER_ROUND,
            optimize_betas=settings.shape,
            optimize_clothing=settings.clothing and has_clouds,
            effective_frame_count=_CLOUD_EFFECTIVE_FRAMES
            if has_clouds
            else _JOINT_EFFECTIVE_FRAMES,
            measurements=measurements,
        )
        samples = [
            replace(sample, motion=motion)
            for sample, motion in zip(self.samples, motions, strict=True)
        ]
        return replace(
            self, fitter=replace(fitter, clothed_body=body), biases=biases, samples=samples
        )

    def refine_shifts(self) -> Self:
        """Estimate the shift vectors from the residuals of the joints."""
        depth_samples = [sample for sample in self.samples if sample.observations.clouds]
        initial_shifts = _build_zero_shifts()
        if depth_samples:
            initial_shifts = {source: load_default_shifts(source) for source in MARKER_SETS}
        residuals_by_source: dict[str, list[FloatArray]] = {}
        for sample in depth_samples or self.samples:
            posed = sample.pose_body(self.fitter.clothed_body)
            for track in sample.observations.joint_tracks:
                markers = MARKER_SETS[track.source].with_shifts(initial_shifts[track.source])
                residuals = markers.compute_local_residuals(posed, track.positions)
                if not depth_samples:
                    residuals = _pool_landmark_residuals(markers, residuals)
                residuals_by_source.setdefault(track.source, []).append(residuals)
        shifts = self.shifts | {
            source: initial_shifts[source] + estimate_shifts(np.concatenate(residuals))
            for source, residuals in residuals_by_source.items()
        }
        marker_sets = _build_marker_sets(shifts, self.fitter.settings)
        return replace(self, fitter=replace(self.fitter, marker_sets=marker_sets), shifts=shifts)


def _pool_landmark_residuals(markers: MarkerSet, residuals: FloatArray) -> FloatArray:
    """Keep the part of `residuals` (frames, joints, 3) that is a shift even without depth.

    A limb joint's shift is not separable from the shape, and an asymmetric shift is not separable
    from the pose. That leaves the points of the face and the feet, with both sides pooled.
    """
    residuals = np.where(markers.is_limb_joint[:, None], np.nan, residuals)
    mirrored = residuals[:, get_mirror_permutation(markers.skeleton)] * (-1, 1, 1)
    return np.concatenate([residuals, mirrored])
