"""Measuring, without ground truth, how well the observations support each frame's fit."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from annotate.detection.detectors import select_detector
from annotate.pipeline.fit_inputs import FitInputs, build_ray_observations
from annotate.pipeline.joint_uncertainty import estimate_joint_uncertainty, find_visible_keypoints
from annotate.pipeline.polarization_metrics import measure_polarization
from annotate.quality.scoring import BODY_PARTS, MEASURES
from annotate.storage.takes import LoadedTake, TakeHandle
from fitting.fitter import BodyFitter
from fitting.model.clothed_body import PosedClothedBody
from fitting.model.motion import Motion
from fitting.observations import Observations
from fitting.optimization.shape_limits import compute_shape_distance
from fitting.optimization.solver import FitProblem
from fitting.terms.correspondences import find_correspondences
from polarrig.geometry.camera import Camera
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray, compute_finite_median

_PART_OF_BONE = np.array(
    [
        next(index for index, joints in enumerate(BODY_PARTS.values()) if joint in joints)
        for joint in SmplJoint
    ]
)
"""For each SMPL joint, the index of its part in `BODY_PARTS`."""
_IS_MAIN_JOINT = np.isin(
    [joint.body_part for joint in SmplJoint],
    ("HEAD", "SHOULDER", "ELBOW", "WRIST", "HIP", "KNEE", "ANKLE"),
)
_MIN_UNSUPPORTED_SIGMA_M = 0.025
"""A part whose joints are more certain than this needs no depth points of its own."""
_MAX_TYPICAL_SHAPE_DISTANCE = 5.0
"""One person in 200 has a greater `compute_shape_distance`."""
_MAX_JOINT_RESIDUAL_M = 0.1
_RESIDUAL_CLIP_M = 0.15
"""In a part's mean, all larger residuals count the same."""
_CLOUD_POINT_FRACTION = 0.35
_INLIER_DISTANCE_M, _FULL_SUPPORT_POINT_COUNT = 0.02, 12
_MAX_INTERVAL_SPREAD_FRAMES = 0.2
"""Jitter is measured only where the frame intervals differ by less than this."""


def measure_fit_inputs(handle: TakeHandle, inputs: FitInputs) -> tuple[FloatArray, FloatArray]:
    """Return `Labels.evidence` and `Labels.view_misses_m`, with NaN wherever a fit is needed."""
    metrics = np.full(len(inputs.missing_joint_counts), np.nan, MEASURES)
    metrics["missing_images"] = (~inputs.detections.has_image).sum(axis=1)
    metrics["missing_joints"] = inputs.missing_joint_counts
    metrics["gated_share"] = inputs.gated_fraction
    view_count = len(handle.loaded.get_cameras("color")) + len(handle.loaded.get_cameras("depth"))
    return metrics, np.full((len(metrics), view_count), np.nan, np.float32)


def find_poor_fits(metrics: FloatArray) -> BoolArray:
    """Return whether each frame's median joint residual is too large to keep its label."""
    return metrics["joint_miss_m"] > _MAX_JOINT_RESIDUAL_M


@dataclass(frozen=True, eq=False)
class FitEvaluator:
    """Compares the fitted motion of some frames with their observations."""

    take: LoadedTake
    frames: IntArray
    keypoints: FloatArray
    """Shape (frames, color cameras, 25, 3)."""
    interpolation_sigmas_m: FloatArray
    """Shape (frames, 25)."""
    fitter: BodyFitter
    observations: Observations
    motion: Motion

    def compute_metrics(self, metrics: FloatArray) -> FloatArray:
        """Fill in `metrics`, records of `MEASURES`, and return `Labels.view_misses_m`."""
        self._measure_joints(metrics)
        self._measure_motion(metrics)
        self._measure_polarization(metrics)
        self._measure_uncertainty(metrics)
        self._measure_shape(metrics)
        residuals_m = [self._measure_reprojection(metrics), self._measure_clouds(metrics)]
        has_no_depth = np.isnan(metrics["cloud_miss_m"])
        for name in ("reprojection_m", "part_reprojection_m"):
            metrics[f"color_{name}"][has_no_depth] = metrics[name][has_no_depth]
        return np.hstack(residuals_m)

    @cached_property
    def joint_sigmas_m(self) -> FloatArray:
        """`Labels.joint_sigmas_m`, shape (frames, 24)."""
        keypoints = self.keypoints * self._is_visible[..., None]
        rays = build_ray_observations(self.take, self.frames, keypoints)
        return estimate_joint_uncertainty(self.fitter, self.observations, self.motion, rays)

    @cached_property
    def _is_visible(self) -> BoolArray:
        detector_name = select_detector(self.take.info, self.take.pose_model)
        return find_visible_keypoints(self.keypoints, self.motion.times_s, detector_name)

    @cached_property
    def _problem(self) -> FitProblem:
        return self.fitter.build_problem([], self.motion)

    @cached_property
    def _rows(self) -> IntArray:
        return np.arange(len(self.frames))

    @cached_property
    def _body_at_frame_times(self) -> PosedClothedBody:
        return self._problem.pose_body(self.motion, self._rows)

    @cached_property
    def _part_of_vertex(self) -> IntArray:
        return _PART_OF_BONE[self.fitter.clothed_body.model.skin_weights.argmax(axis=1)]

    def _get_lag_s(self, camera: Camera) -> FloatArray:
        return self.take.get_lag_s(self.frames, camera)

    def _pose_body_at_exposures(self, camera: Camera) -> PosedClothedBody:
        return self._problem.pose_body(self.motion, self._rows, self._get_lag_s(camera))

    def _measure_joints(self, metrics: FloatArray) -> None:
        body, residuals = self._body_at_frame_times.posed_body, []
        for track in self.observations.joint_tracks:
            markers = self.fitter.marker_sets[track.source]
            residuals.append(
                markers.compute_local_residuals(body, track.positions)[:, markers.is_used]
            )
        distances_m = np.linalg.norm(np.hstack(residuals), axis=-1)
        metrics["joint_miss_m"] = compute_finite_median(distances_m, 1)

    def _measure_uncertainty(self, metrics: FloatArray) -> None:
        markers = self.fitter.marker_sets[select_detector(self.take.info, self.take.pose_model)]
        is_on_bone = markers.bones[:, None] == np.arange(len(SmplJoint))
        is_shown = (self._is_visible.any(axis=1) & markers.is_used) @ is_on_bone
        metrics["joint_sigma_m"], metrics["sigma_part"] = _find_worst_part(
            _compute_part_sigmas(self.joint_sigmas_m * is_shown)
        )
        metrics["hidden_sigma_m"], metrics["hidden_part"] = _find_worst_part(
            _compute_part_sigmas(self.joint_sigmas_m * ~is_shown)
        )

    def _measure_shape(self, metrics: FloatArray) -> None:
        distance = compute_shape_distance(
            self.fitter.clothed_body.model, self.fitter.clothed_body.betas
        )
        metrics["shape_excess_sd"] = max(distance - _MAX_TYPICAL_SHAPE_DISTANCE, 0)

    def _measure_reprojection(self, metrics: FloatArray) -> FloatArray:
        """Return the median residual in metres, shape (frames, color cameras)."""
        markers = self.fitter.marker_sets[select_detector(self.take.info, self.take.pose_model)]
        confidences = self.keypoints[..., 2] * markers.is_used
        residuals_px, residuals_m = np.empty((2, *confidences.shape))
        for view, camera in enumerate(self.take.get_cameras("color")):
            body = self._pose_body_at_exposures(camera).posed_body
            points = markers.skinned_points.compute_positions(body)
            offsets_px = camera.project(points) - self.keypoints[:, view, :, :2]
            residuals_px[:, view] = np.linalg.norm(offsets_px, axis=-1)
            ranges_m = np.linalg.norm(points - camera.position, axis=-1)
            residuals_m[:, view] = residuals_px[:, view] * ranges_m / camera.focal_px
        # The error of an interpolated keypoint is no evidence against the fit.
        variances_m2 = residuals_m**2 - self.interpolation_sigmas_m[:, None] ** 2
        residuals_m = np.sqrt(variances_m2.clip(min=0))
        residuals_px[confidences == 0] = residuals_m[confidences == 0] = np.nan
        metrics["reprojection_px"] = compute_finite_median(residuals_px, (1, 2))
        metrics["reprojection_m"] = compute_finite_median(residuals_m, (1, 2))
        # One wrong arm barely changes a median, so the worst part is measured too.
        part_means_m = _compute_part_means(residuals_m, confidences, _PART_OF_BONE[markers.bones])
        metrics["part_reprojection_m"], metrics["reprojection_part"] = _find_worst_part(
            part_means_m
        )
        return compute_finite_median(residuals_m, 2)

    def _measure_clouds(self, metrics: FloatArray) -> FloatArray:
        """Return the median distance from the surface in metres, shape (frames, depth cameras)."""
        cameras = self.take.get_cameras("depth")
        if not self.observations.clouds:
            return np.full((len(self.frames), len(cameras)), np.nan)
        matches = [
            find_correspondences(
                cloud.subsample_points(_CLOUD_POINT_FRACTION), self._pose_body_at_exposures(camera)
            )
            for cloud, camera in zip(self.observations.clouds, cameras, strict=True)
        ]
        distances_m = np.abs(np.stack([match.distances_m for match in matches], axis=1))
        parts = self._part_of_vertex[np.stack([match.vertex_indices for match in matches], axis=1)]
        metrics["cloud_miss_m"] = compute_finite_median(distances_m, (1, 2))
        needs_depth = _compute_part_sigmas(self.joint_sigmas_m) > _MIN_UNSUPPORTED_SIGMA_M
        _measure_cloud_parts(metrics, distances_m, parts, needs_depth)
        return compute_finite_median(distances_m, 2)

    def _measure_motion(self, metrics: FloatArray) -> None:
        joints, times_s = self._body_at_frame_times.posed_body.joints, self.motion.times_s
        if len(joints) >= 5:
            # The distance from the cubic through two frames on either side. It is near zero for
            # any smooth motion.
            jitter_m = np.linalg.norm(np.diff(joints, 4, axis=0) / 6, axis=-1).mean(axis=1)
            is_consecutive = self.frames[4:] - self.frames[:-4] == 4
            interval_spreads_s = np.ptp(sliding_window_view(np.diff(times_s), 4), axis=1)
            is_regular = interval_spreads_s < _MAX_INTERVAL_SPREAD_FRAMES / self.take.fps
            metrics["jitter_m"][2:-2] = np.where(is_consecutive & is_regular, jitter_m, np.nan)
        if len(joints) >= 2:
            speeds = np.linalg.norm(np.gradient(joints, times_s, axis=0), axis=-1).mean(axis=1)
            cameras = (*self.take.get_cameras("color"), *self.take.get_cameras("depth"))
            metrics["skew_m"] = speeds * np.abs([*map(self._get_lag_s, cameras)]).max(axis=0)

    def _measure_polarization(self, metrics: FloatArray) -> None:
        if self.take.get_cameras("polarization"):
            body, parts = self.fitter.clothed_body.shaped_body, self._part_of_vertex
            measures = measure_polarization(self.take, self.frames, body, self.motion, parts)
            for name, values in measures.items():
                metrics[f"polar_{name}"] = values


def _measure_cloud_parts(
    metrics: FloatArray,
    distances_m: FloatArray,
    parts: IntArray,
    needs_depth: BoolArray | bool = True,
) -> None:
    """Fill in the metrics by body part.

    Args:
        metrics: Records of `MEASURES`, shape (frames,).
        distances_m: From each point to the body, shape (frames, views, points).
        parts: The part nearest to each point, with the same shape.
        needs_depth: Whether a lack of points on a part counts, shape (frames, parts).
    """
    is_in_part = parts[:, None] == np.arange(len(BODY_PARTS))[:, None, None]
    part_distances_m = np.where(is_in_part, distances_m[:, None], np.nan)
    sorted_m = np.sort(part_distances_m.reshape(*is_in_part.shape[:2], -1))
    point_counts = np.isfinite(sorted_m).sum(axis=2)
    # The lower quartile, because a ceiling above a raised hand can outnumber the hand's points.
    # A floor can outnumber them many times, so a few points on the part always suffice.
    ranks = (point_counts // 4).clip(max=_FULL_SUPPORT_POINT_COUNT // 2)
    quartiles_m = np.take_along_axis(sorted_m, ranks[..., None], axis=2)[..., 0]
    quartiles_m = np.where(point_counts >= _FULL_SUPPORT_POINT_COUNT / 2, quartiles_m, 0)
    view_counts = np.isfinite(distances_m).any(axis=2).sum(axis=1)
    metrics["part_cloud_miss_m"], metrics["cloud_part"] = _find_worst_part(
        quartiles_m, view_counts > 0
    )
    inlier_counts = (sorted_m < _INLIER_DISTANCE_M).sum(axis=2).clip(max=_FULL_SUPPORT_POINT_COUNT)
    # In a single view some part is usually occluded, so this metric needs two.
    metrics["lacking_share"], metrics["lacking_part"] = _find_worst_part(
        needs_depth * (1 - inlier_counts / _FULL_SUPPORT_POINT_COUNT), view_counts > 1
    )


def _compute_part_sigmas(joint_sigmas_m: FloatArray) -> FloatArray:
    """Reduce shape (frames, 24) to each part's maximum over main joints, shape (frames, parts)."""
    is_in_part = _PART_OF_BONE[:, None] == np.arange(len(BODY_PARTS))
    return ((joint_sigmas_m * _IS_MAIN_JOINT)[..., None] * is_in_part).max(axis=1)


def _compute_part_means(
    residuals_m: FloatArray, confidences: FloatArray, parts: IntArray
) -> FloatArray:
    """Reduce shape (frames, views, joints) to confidence-weighted means, shape (frames, parts).

    A part whose total confidence is under 1 is scaled down in proportion.
    """
    weights = np.where(np.isfinite(residuals_m), confidences, 0)
    is_in_part = parts[:, None] == np.arange(len(BODY_PARTS))
    clipped_m = np.nan_to_num(residuals_m).clip(max=_RESIDUAL_CLIP_M)
    sums_m = (weights * clipped_m).sum(axis=1) @ is_in_part
    return sums_m / np.maximum(weights.sum(axis=1) @ is_in_part, 1)


def _find_worst_part(
    values: FloatArray, is_valid: BoolArray | bool = True
) -> tuple[FloatArray, IntArray]:
    """Return each frame's maximum over parts, NaN where not valid, and that part's index."""
    return np.where(is_valid, values.max(axis=1), np.nan), values.argmax(axis=1)
