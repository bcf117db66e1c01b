"""Building the solver's observations from detections and Kinect skeletons."""

import logging
from dataclasses import dataclass

import numpy as np

from annotate.detection.detectors import select_detector
from annotate.labels import DiscardReason
from annotate.pipeline.stages.subject_detection import SubjectDetections
from annotate.reconstruction.cloud import lift_keypoints
from annotate.reconstruction.gating import (
    MAIN_KEYPOINTS,
    MAIN_KINECT_JOINTS,
    fuse_kinect_joints,
    gate_kinect_joints,
)
from annotate.reconstruction.keypoint_errors import (
    DETECTOR_BIAS_M,
    calibrate_joint_sigmas_m,
    compute_keypoint_weights,
    measure_spikes_m,
)
from annotate.reconstruction.orientations import fuse_extremity_orientations
from annotate.reconstruction.resampling import resample_to_times
from annotate.reconstruction.triangulation import RAY_SIGMA_M, KeypointRays
from annotate.storage.takes import LoadedTake, TakeHandle
from fitting.observations import (
    JointTrack,
    Observations,
    OrientationObservations,
    RayObservations,
    SilhouetteContour,
)
from polarrig.errors import UnreadableImage
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.settings.annotate import AnnotateSettings
from polarrig.skeleton import Keypoint, KinectJoint
from polarrig.utils.arrays import FloatArray, IntArray

logger = logging.getLogger(__name__)

FIT_INPUT_SETTINGS = (
    "triangulated_joints",
    "kinect_joints",
    "kinect_repairs",
    "gate_px",
    "max_missing_joints",
    "reprojection",
    "silhouettes",
    "surface",
    "exposure_times",
)
"""The settings that decide which observations are built, and which frames are usable."""

_LIFTED_JOINT_SIGMA_M = 0.05
_MIN_CONFIDENCE = 0.01
_MAX_JOINT_STEP_M = 0.4
_MAX_RAY_STEP = _MAX_JOINT_STEP_M / 3
"""The same step as a change of a unit direction, at a range of 3 m."""


@dataclass(frozen=True, eq=False)
class FitInputs:
    """Everything that is known about some frames before they are fitted."""

    detections: SubjectDetections
    observations: Observations
    """Without point clouds, which `add_point_clouds` adds."""
    missing_joint_counts: IntArray
    """Shape (frames,): how many of the 14 main joints have no observation."""
    gated_fraction: FloatArray
    """Shape (frames,): the fraction of the Kinects' main joints that failed the gate, or NaN."""

    def get_discard_reasons(self, max_missing_joints: int) -> IntArray:
        """Return strings of shape (frames,): a `DiscardReason`, or "" for a usable frame."""
        has_no_subject = ~self.detections.keypoints.any(axis=(1, 2, 3))
        return np.select(
            [has_no_subject, self.missing_joint_counts > max_missing_joints],
            [DiscardReason.NO_SUBJECT.value, DiscardReason.MISSING_JOINTS.value],
            "",
        )


def build_fit_inputs(handle: TakeHandle, detections: SubjectDetections) -> FitInputs:
    """Triangulate the detections, gate the Kinects' joints, and collect the observations."""
    take, settings = handle.loaded, handle.study.settings.annotate
    triangulated = _triangulate_joints(take, settings, detections)
    orientations = _build_orientations(take, detections, triangulated)
    tracks = [triangulated] if settings.triangulated_joints else []
    is_triangulated = np.isfinite(triangulated.positions[..., 0]) & settings.triangulated_joints
    is_observed = is_triangulated[:, MAIN_KEYPOINTS]
    # The nose is hidden from behind, but an ear also locates the head, the last main joint.
    ears = [Keypoint.LEFT_EAR, Keypoint.RIGHT_EAR]
    is_observed[:, -1] |= is_triangulated[:, ears].any(axis=1)
    gated_fraction = np.full(len(detections.frames), np.nan)
    if settings.kinect_joints and (
        kinect_result := _build_kinect_track(take, settings, detections, triangulated)
    ):
        kinect_track, gated_fraction = kinect_result
        tracks.append(kinect_track)
        is_observed |= np.isfinite(kinect_track.positions[:, MAIN_KINECT_JOINTS, 0])
    observations = Observations(
        take.get_times_s(detections.frames),
        tuple(tracks),
        build_ray_observations(take, detections.frames, detections.keypoints)
        if settings.reprojection
        else (),
        _build_contours(take, detections) if settings.silhouettes else (),
        orientations=orientations,
    )
    return FitInputs(detections, observations, (~is_observed).sum(axis=1), gated_fraction)


def _triangulate_joints(
    take: LoadedTake, settings: AnnotateSettings, detections: SubjectDetections
) -> JointTrack:
    """Triangulate the keypoints, or lift them with depth where only one view has the subject."""
    cameras, frames = take.get_cameras("color"), detections.frames
    keypoints = detections.keypoints.transpose(1, 0, 2, 3).astype(float)
    directions = np.array(
        [_compute_keypoint_rays(camera, keypoints[view]) for view, camera in enumerate(cameras)]
    )
    if settings.exposure_times:
        frame_times_s = take.get_times_s(frames)
        for view, camera in enumerate(cameras):
            exposure_times_s = take.get_times_s(frames, camera.name)
            directions[view] = normalize_vectors(
                resample_to_times(directions[view], exposure_times_s, frame_times_s, _MAX_RAY_STEP)
            )
    source = select_detector(take.info, take.pose_model)
    origins = np.array([camera.position for camera in cameras])
    confidences = compute_keypoint_weights(keypoints[..., 2], source)
    rays = KeypointRays(
        origins, directions.reshape(len(cameras), -1, 3), confidences.reshape(len(cameras), -1)
    )
    triangulated = rays.triangulate()
    positions = triangulated.positions.reshape(len(frames), -1, 3)
    sigmas_m = calibrate_joint_sigmas_m(triangulated.sigmas_m, source).reshape(len(frames), -1)
    sigmas_m = np.hypot(sigmas_m, detections.interpolation_sigmas_m)
    sigmas_m = np.hypot(sigmas_m, measure_spikes_m(positions, take.get_times_s(frames)))

    has_subject = confidences.sum(axis=2) > 0
    for row in np.flatnonzero(has_subject.sum(axis=0) == 1):
        view = int(has_subject[:, row].argmax())
        depth_camera = take.rig.find_paired_camera(cameras[view])
        if depth_camera and (image := take.image(depth_camera.name, frames[row])):
            depth_m = depth_camera.depth_m(image.pixels)
            positions[row] = lift_keypoints(
                depth_camera, depth_m, origins[view], directions[view, row]
            )
            sigmas_m[row] = _scale_by_confidence(_LIFTED_JOINT_SIGMA_M, confidences[view, row])
    return JointTrack(source, positions, sigmas_m)


def _build_orientations(
    take: LoadedTake, detections: SubjectDetections, triangulated: JointTrack
) -> tuple[OrientationObservations, ...]:
    if np.isnan(detections.extremity_axes).all():
        return ()
    cameras, times_s = take.get_cameras("color"), take.get_times_s(detections.frames)
    return (
        fuse_extremity_orientations(
            cameras, detections.extremity_axes, triangulated.positions, times_s
        ),
    )


def _build_kinect_track(
    take: LoadedTake,
    settings: AnnotateSettings,
    detections: SubjectDetections,
    triangulated: JointTrack,
) -> tuple[JointTrack, FloatArray] | None:
    """Return the fused Kinect joints and `FitInputs.gated_fraction`; None without skeletons."""
    frames = detections.frames
    view_indices = {camera.name: view for view, camera in enumerate(take.get_cameras("color"))}
    all_positions, all_sigmas_m = [], []
    candidate_counts, accepted_counts = np.zeros((2, len(frames)))
    for depth_camera in take.get_cameras("depth"):
        stream = take.views[depth_camera.name].skeletons
        color_camera = take.rig.find_paired_camera(depth_camera)
        if stream is None or color_camera is None or color_camera.name not in view_indices:
            continue
        positions = np.full((len(frames), len(KinectJoint), 3), np.nan)
        sigmas_m = np.ones(positions.shape[:2])
        times_s = take.get_times_s(frames)
        for row, index in enumerate(take.find_nearest_samples(stream)[frames]):
            keypoints = detections.keypoints[row, view_indices[color_camera.name]]
            if index < 0 or not keypoints.any():
                continue
            try:
                skeletons = take.read_sample(stream.read, index)
            except UnreadableImage:
                logger.debug("Skipping skeleton %d of %s", index, depth_camera.name, exc_info=True)
                continue
            gate_px, repair = settings.gate_px, settings.kinect_repairs
            if gated := gate_kinect_joints(
                skeletons, depth_camera, color_camera, keypoints, gate_px, repair
            ):
                positions[row], sigmas_m[row] = gated.positions, gated.sigmas_m
                times_s[row] += (stream.times_ns[index] - take.times_ns[frames[row]]) / 1e9
                candidate_counts[row] += len(MAIN_KINECT_JOINTS)
        accepted_counts += np.isfinite(positions[:, MAIN_KINECT_JOINTS, 0]).sum(axis=1)
        if settings.exposure_times:
            frame_times_s = take.get_times_s(frames)
            positions = resample_to_times(positions, times_s, frame_times_s, _MAX_JOINT_STEP_M)
        all_positions.append(positions)
        all_sigmas_m.append(sigmas_m)
    if not all_positions:
        return None
    reference = triangulated.positions if settings.kinect_repairs else None
    fused = fuse_kinect_joints(np.array(all_positions), np.array(all_sigmas_m), reference)
    gated_fraction = 1 - accepted_counts / np.where(candidate_counts > 0, candidate_counts, np.nan)
    return JointTrack("kinect", *fused), gated_fraction


def build_ray_observations(
    take: LoadedTake, frames: IntArray, all_keypoints: FloatArray
) -> tuple[RayObservations, ...]:
    """Unproject `all_keypoints`, shape (frames, color cameras, 25, 3), for each camera."""
    joint_source, observations = select_detector(take.info, take.pose_model), []
    for view, camera in enumerate(take.get_cameras("color")):
        keypoints = all_keypoints[:, view].astype(float)
        rays = _compute_keypoint_rays(camera, keypoints)
        weights = compute_keypoint_weights(keypoints[..., 2], joint_source)
        sigmas_m = _scale_by_confidence(np.hypot(RAY_SIGMA_M, DETECTOR_BIAS_M), weights)
        lag_s = take.get_lag_s(frames, camera)
        observations.append(RayObservations(joint_source, camera.position, rays, sigmas_m, lag_s))
    return tuple(observations)


def _build_contours(
    take: LoadedTake, detections: SubjectDetections
) -> tuple[SilhouetteContour, ...]:
    contours = []
    for view, camera in enumerate(take.get_cameras("color")):
        rays, next_rays = np.moveaxis(
            camera.compute_world_rays(detections.outlines[:, view]), -2, 0
        )
        plane_normals = normalize_vectors(np.cross(rays, next_rays))
        lag_s = take.get_lag_s(detections.frames, camera)
        contours.append(SilhouetteContour(camera.position, rays, plane_normals, lag_s))
    return tuple(contours)


def _compute_keypoint_rays(camera: Camera, keypoints: FloatArray) -> FloatArray:
    """Return unit directions in world coordinates, NaN for undetected keypoints."""
    return np.where(keypoints[..., 2:] > 0, camera.compute_world_rays(keypoints[..., :2]), np.nan)


def _scale_by_confidence(sigma_m: float, confidences: FloatArray) -> FloatArray:
    return sigma_m / np.sqrt(confidences.clip(min=_MIN_CONFIDENCE))
