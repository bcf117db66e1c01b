"""The scale, the poses and the floor of RGB-D devices from their depth, starting from keypoints."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from annotate.consistency.time_offsets import ClockFit
from annotate.consistency.tracks import TRACKED_JOINTS
from annotate.reconstruction.cloud import lift_keypoints
from annotate.reconstruction.resampling import resample_to_times
from calibration.people.bundle import KeypointObservations
from calibration.people.device_poses import DevicePoseFit, adjust_device_poses
from calibration.solver.world_frame import build_floor_frame
from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.geometry.camera import Camera, Rig, scale_cameras, transform_cameras
from polarrig.geometry.floor import fit_boundary_planes, sample_depth_points
from polarrig.geometry.transforms import invert_transform
from polarrig.skeleton import Keypoint
from polarrig.take import CameraView, Take
from polarrig.utils.arrays import FloatArray, compute_finite_median, sample_evenly

_DEPTH_FRAME_COUNT = 16
_MAX_DEPTH_STEP_M = 0.12
"""A depth that changes more than this between two images is not interpolated."""
_MIN_FLOOR_COSINE, _MAX_FLOOR_OFFSET_M = np.cos(np.radians(10)), 0.2
"""How far the floor in the depth images may be from the plane of the person's lowest points."""
_IS_THIN_JOINT = np.array(
    [Keypoint(j).name.endswith(("ELBOW", "WRIST", "KNEE", "ANKLE")) for j in TRACKED_JOINTS]
)
"""These lie as far behind the surface as `lift_keypoints` assumes, from any direction."""


def refine_poses_with_depth(
    take: Take, factory_rig: Rig, fit: ClockFit, cameras: Sequence[Camera]
) -> DevicePoseFit:
    """Correct the poses, the scale and the floor of a calibration from keypoints.

    Args:
        take: The recordings, with their own timestamps.
        factory_rig: The devices' cameras, each pair in a world of its own.
        fit: The keypoints and the clocks of the color cameras.
        cameras: Those cameras, in a world whose floor is at about z = 0.

    Raises:
        PolarrigError: No depth image shows the person.
    """
    observations = fit.observations
    rows = sample_evenly(np.arange(len(observations.times_s)), _DEPTH_FRAME_COUNT)
    rig, depths_m = _attach_depth_cameras(cameras, factory_rig), {}
    for view, camera in zip(fit.views, rig.get_cameras_of_kind("depth"), strict=True):
        times_s = view.clock.invert_times_s(observations.times_s[rows])
        depths_m[camera.name] = np.array(
            [_read_depth_m(take.views[camera.name], camera, time_s) for time_s in times_s]
        )
    scale = _estimate_scale(rig, observations.triangulate_joints(cameras)[rows], depths_m)
    rig = _attach_depth_cameras(scale_cameras(cameras, scale), factory_rig)
    solved = adjust_device_poses(rig, _convert_to_keypoints(observations, cameras), depths_m)
    return replace(solved, rig=_align_to_floor(solved.rig, depths_m))


def _attach_depth_cameras(cameras: Sequence[Camera], factory_rig: Rig) -> Rig:
    """Return `cameras`, followed by their depth cameras at the factory's relative poses."""
    depth_cameras = []
    for camera in cameras:
        depth = factory_rig.find_paired_camera(camera)
        assert depth is not None
        pose = depth.camera_from_world @ camera.camera_from_world
        depth_cameras.append(replace(depth, camera_from_world=pose))
    return Rig((*cameras, *depth_cameras))


def _read_depth_m(view: CameraView, camera: Camera, time_s: float) -> FloatArray:
    """Interpolate the depth image at a timestamp. It is 0 if there is no readable image near it."""
    times_s = view.images.times_ns / 1e9
    indices = np.sort(np.argsort(np.abs(times_s - time_s))[:2])
    empty_depth = np.zeros(camera.size[::-1], np.float32)
    gaps_s = np.abs(times_s[indices] - time_s)
    if len(indices) < 2 or gaps_s.min() > np.median(np.diff(times_s)):
        return empty_depth
    try:
        depths_m = np.array([camera.depth_m(view.images.read(index)) for index in indices])
    except UnreadableImage:
        return empty_depth
    resampled_m = resample_to_times(
        depths_m.reshape(2, -1, 1), times_s[indices], np.full(2, time_s), _MAX_DEPTH_STEP_M
    )
    return resampled_m[gaps_s.argmin()].reshape(empty_depth.shape)


def _estimate_scale(rig: Rig, joints: FloatArray, depths_m: dict[str, FloatArray]) -> float:
    """Return the median ratio of the measured ranges of `joints` to the triangulated ones."""
    ratios = []
    for name, images in depths_m.items():
        origin = rig[name].position
        offsets = joints[:, _IS_THIN_JOINT] - origin
        ranges_m = np.linalg.norm(offsets, axis=-1)
        lifted = [
            lift_keypoints(rig[name], image, origin, rays)
            for image, rays in zip(images, offsets / ranges_m[..., None], strict=True)
        ]
        ratios.append(np.linalg.norm(np.subtract(lifted, origin), axis=-1) / ranges_m)
    if np.isnan(scale := float(compute_finite_median(np.array(ratios)))):
        raise PolarrigError(
            "No depth image shows the person. Record them within the depth cameras' range."
        )
    return scale


def _convert_to_keypoints(
    observations: KeypointObservations, cameras: Sequence[Camera]
) -> dict[str, FloatArray]:
    """Return pixels and confidences by camera name, shape (rows, 25, 3)."""
    origins, rays = observations.compute_world_rays(cameras)
    keypoints = {}
    for index, camera in enumerate(cameras):
        pixels = camera.project(origins[index] + rays[:, index, np.argsort(TRACKED_JOINTS)])
        keypoints[camera.name] = np.dstack([pixels, np.isfinite(pixels[..., 0])])
    return keypoints


def _align_to_floor(rig: Rig, depths_m: dict[str, FloatArray]) -> Rig:
    """Move the world onto the floor in the depth images, if they show one near z = 0."""
    points = sample_depth_points(
        [(rig[name], image) for name, images in depths_m.items() for image in images]
    )
    for plane in fit_boundary_planes(points, rig.volume_center):
        if plane[2] > _MIN_FLOOR_COSINE and abs(plane[3]) < _MAX_FLOOR_OFFSET_M:
            old_from_new = build_floor_frame(plane, np.zeros(3), rig.cameras[0])
            return Rig(transform_cameras(rig.cameras, invert_transform(old_from_new)))
    return rig
