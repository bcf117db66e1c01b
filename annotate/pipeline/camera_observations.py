"""A sparse sample of all cameras' keypoints and depth images, for the camera check."""

from dataclasses import dataclass

import numpy as np

from annotate.detection.detectors import create_detector
from annotate.pipeline.stages.subject_detection import read_central_detections
from annotate.reconstruction.resampling import resample_to_times
from annotate.reconstruction.triangulation import KeypointRays
from annotate.storage.takes import LoadedTake, TakeHandle
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray, IntArray

_KEYPOINT_FRAME_COUNT, _DEPTH_FRAME_COUNT = 24, 8
_MAX_FRAME_STEP_PX, _MAX_FRAME_STEP_M = 80, 0.12
"""A keypoint or a depth that changes more than this between frames is not interpolated."""


@dataclass(frozen=True, eq=False)
class CameraObservations:
    """Data by camera name, interpolated from the exposure times to the frame times."""

    keypoint_times_s: FloatArray
    keypoints: dict[str, FloatArray]
    """Shape (frames, 25, 3), for the color and polarization cameras."""
    depths_m: dict[str, FloatArray]
    """Shape (frames, height, width), of fewer frames than the keypoints."""


def collect_camera_observations(handle: TakeHandle) -> CameraObservations:
    """Collect the arguments of `find_move` from the frames in which the subject moves least."""
    take = handle.loaded
    detections = read_central_detections(handle)
    keypoints_by_view = [
        _resample_to_frame_times(
            take, camera, detections.frames, detections.keypoints[:, view], _MAX_FRAME_STEP_PX
        )
        for view, camera in enumerate(take.get_cameras("color"))
    ]
    keypoint_frames = _select_static_frames(detections.keypoints, _KEYPOINT_FRAME_COUNT)
    color_keypoints = np.stack(keypoints_by_view, axis=1)[keypoint_frames]
    keypoints = _detect_missing_views(take, keypoint_frames, color_keypoints)
    depth_frames = _select_static_frames(detections.keypoints, _DEPTH_FRAME_COUNT)
    depths_m = {
        camera.name: np.array([_read_depth_m(take, camera, frame) for frame in depth_frames])
        for camera in take.get_cameras("depth")
    }
    return CameraObservations(take.get_times_s(keypoint_frames), keypoints, depths_m)


def _select_static_frames(keypoints: FloatArray, frame_count: int) -> IntArray:
    """From each segment of the take, select the frame in which a timing error matters least."""
    # An undetected keypoint is stored as 0, so its absence would otherwise count as no motion.
    pixels = np.where(keypoints[..., 2:] > 0, keypoints[..., :2], np.nan)
    steps_px = np.linalg.norm(np.roll(pixels, -1, axis=0) - pixels, axis=-1)
    mean_steps_px = np.fmin(steps_px, _MAX_FRAME_STEP_PX).mean(axis=(1, 2))
    segments = np.array_split(np.arange(len(keypoints)), min(frame_count, len(keypoints)))
    return np.array([segment[mean_steps_px[segment].argmin()] for segment in segments])


def _resample_to_frame_times(
    take: LoadedTake, camera: Camera, frames: IntArray, values: FloatArray, max_step: float
) -> FloatArray:
    # A walking subject who is exposed 15 ms late would look like a camera displaced by 2 cm.
    exposure_times_s = take.get_times_s(frames, camera.name)
    return resample_to_times(values, exposure_times_s, take.get_times_s(frames), max_step)


def _detect_missing_views(
    take: LoadedTake, frames: IntArray, color_keypoints: FloatArray
) -> dict[str, FloatArray]:
    """Return keypoints by camera name, running the detector on each view that has none.

    Those are the polarization view, and any color view that tracking dropped as an outlier.
    """
    color_cameras = take.get_cameras("color")
    polarization_cameras = take.get_cameras("polarization")
    cameras = [*color_cameras, *polarization_cameras]
    keypoints = np.pad(color_keypoints, [(0, 0), (0, len(polarization_cameras)), (0, 0), (0, 0)])
    detector = create_detector(take)
    for frame, frame_keypoints in zip(frames, keypoints, strict=True):
        rays = KeypointRays.from_keypoints(color_cameras, frame_keypoints[: len(color_cameras)])
        joints = rays.triangulate().positions
        for camera, view_keypoints in zip(cameras, frame_keypoints, strict=True):
            if not view_keypoints.any():
                pixels = camera.project(joints)
                expected = np.c_[np.nan_to_num(pixels), np.isfinite(pixels[:, 0])]
                view_keypoints[:] = detector.track_person(camera.name, frame, expected)
    return {camera.name: keypoints[:, view] for view, camera in enumerate(cameras)}


def _read_depth_m(take: LoadedTake, camera: Camera, frame: int) -> FloatArray:
    """Return the depth image at the frame's time, which is 0 where there is no measurement."""
    step = -int(np.sign(take.get_lag_s(np.array([frame]), camera)[0]))
    frames = np.unique(np.clip([frame, frame + step], 0, len(take) - 1))
    images = (take.image(camera.name, index) for index in frames)
    empty_depth = np.zeros(camera.size[::-1], np.float32)
    depths_m = np.array(
        [camera.depth_m(image.pixels) if image else empty_depth for image in images]
    )
    resampled_m = _resample_to_frame_times(
        take, camera, frames, depths_m.reshape(len(frames), -1, 1), _MAX_FRAME_STEP_M
    )
    return resampled_m[frames == frame].reshape(empty_depth.shape)
