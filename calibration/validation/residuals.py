"""Residuals that measure a rig's consistency on a take, from keypoints and from depth images.

Correspondences are established once, with one rig. The residuals are then a smooth function of
any nearby rig.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from calibration.solver.rays import intersect_rays
from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray, IntArray

MIN_KEYPOINT_CONFIDENCE = 0.5
KEYPOINT_SIGMA_M = 0.012
"""A detector's typical joint error, which differs between viewpoints."""
DEPTH_SIGMA_PER_RANGE = 0.003
"""A Kinect's noise and bias together with the calibration's error, per metre of range."""
DEPTH_EFFECTIVE_SAMPLE_COUNT = 150
"""The independent readings that one pair of depth cameras is worth, as their errors correlate."""
MAX_CORRESPONDENCE_DISTANCE_M = 0.2
MIN_NORMAL_COSINE = 0.85

_MIN_INCIDENCE_COSINE = 0.2
_SAMPLES_PER_REGION = 1500
_MAX_NEIGHBOR_COUNT = 3
"""Comparing every pair of many depth cameras would cost several times the fit."""
_CENTRAL_REGION_RADIUS_M = 1
_RELIABLE_JOINTS = [
    joint
    for joint in Keypoint
    if joint.name.endswith(("NOSE", "SHOULDER", "ELBOW", "WRIST", "T_HIP", "KNEE", "ANKLE"))
]
"""The other joints are derived from these, or are occluded from most viewpoints."""


@dataclass(frozen=True, eq=False)
class ResidualFunction:
    """Residuals with fixed correspondences, as a function of a few of the rig's cameras."""

    camera_names: Sequence[str]
    evaluate: Callable[[Rig], FloatArray]
    """Returns the residuals in standard deviations, shape (residuals,)."""
    weights: FloatArray
    """The fraction of an independent measurement that each residual represents."""


class KeypointConsistency:
    """The distances between the cameras' rays through each of one person's joints."""

    def __init__(self, rig: Rig, keypoints: Mapping[str, FloatArray]) -> None:
        """Take BODY_25 pixels and confidences, shape (frames, 25, 3), by camera name."""
        self._camera_names = list(keypoints)
        joints = np.stack([values[:, _RELIABLE_JOINTS] for values in keypoints.values()], axis=1)
        is_confident = joints[..., 2] >= MIN_KEYPOINT_CONFIDENCE
        self._visible = is_confident & np.isfinite(joints).all(axis=-1)
        pixels = np.nan_to_num(joints[..., :2]).swapaxes(0, 1)
        self._camera_rays = [
            normalize_vectors(rig[name].compute_rays(camera_pixels))
            for name, camera_pixels in zip(keypoints, pixels, strict=True)
        ]

    def build_residual_functions(self, rig: Rig) -> list[ResidualFunction]:
        """Return the residuals of the joints that `rig` can triangulate."""
        valid = np.isfinite(self._compute_residuals(rig)[..., 0])
        # A detector's error persists from frame to frame, so each joint counts once per view.
        weights = np.full(3 * valid.sum(), 1 / max(len(valid), 10))

        def evaluate_residuals(candidate: Rig) -> FloatArray:
            return np.nan_to_num(self._compute_residuals(candidate)[valid]).ravel()

        return [ResidualFunction(self._camera_names, evaluate_residuals, weights)]

    def _compute_residuals(self, rig: Rig) -> FloatArray:
        cameras = [rig[name] for name in self._camera_names]
        world_rays = [
            rays @ camera.camera_from_world[:3, :3]
            for rays, camera in zip(self._camera_rays, cameras, strict=True)
        ]
        rays = np.where(self._visible[..., None], np.stack(world_rays, axis=1), np.nan)
        origins = np.array([camera.position for camera in cameras])
        points = intersect_rays(origins, rays, np.ones(1))
        return np.cross(points[:, None] - origins[:, None], rays) / KEYPOINT_SIGMA_M


class DepthConsistency:
    """The point-to-plane distances between the depth cameras' views of the subject and the room."""

    def __init__(self, rig: Rig, depths_m: Mapping[str, FloatArray]) -> None:
        """Take depth images, shape (frames, height, width), by camera name."""
        self._surface_maps = {
            name: np.array([_compute_surface_map(rig[name], image) for image in images])
            for name, images in depths_m.items()
        }
        self._samples = {
            name: _sample_surface_maps(rig[name], rig.volume_center, surface_maps)
            for name, surface_maps in self._surface_maps.items()
        }
        self._neighbors = {name: _find_neighbors(rig, name, list(depths_m)) for name in depths_m}

    def build_residual_functions(self, rig: Rig) -> list[ResidualFunction]:
        """Return the residuals of the points that correspond under `rig`, for each camera pair."""
        return [
            self._compare_cameras(rig[name], rig[neighbor])
            for name, neighbors in self._neighbors.items()
            for neighbor in neighbors
        ]

    def _compare_cameras(self, source: Camera, target: Camera) -> ResidualFunction:
        sources, targets, normals = self._find_correspondences(source, target)
        sigmas_m = DEPTH_SIGMA_PER_RANGE * np.maximum(sources[:, 2], targets[:, 2])

        def evaluate_residuals(candidate: Rig) -> FloatArray:
            new_source, new_target = candidate[source.name], candidate[target.name]
            target_from_source = new_target.camera_from_world @ new_source.world_from_camera
            new_sources = _update_depth_offset(sources, source, new_source)
            new_targets = _update_depth_offset(targets, target, new_target)
            differences = transform_points(target_from_source, new_sources) - new_targets
            return np.einsum("pi,pi->p", differences, normals) / sigmas_m

        # Each pair of cameras occurs twice, once in each direction.
        weights = np.full(len(sources), DEPTH_EFFECTIVE_SAMPLE_COUNT / 2 / max(len(sources), 300))
        return ResidualFunction((source.name, target.name), evaluate_residuals, weights)

    def _find_correspondences(
        self, source: Camera, target: Camera
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Associate the samples of `source` with points of `target` by projection.

        Returns:
            The source points in their camera's frame, and the target points and mean normals in
            the frame of `target`.
        """
        frames, points, normals = self._samples[source.name]
        pixels = target.project(transform_points(source.world_from_camera, points))
        # At half resolution, an odd last row or column has no cell.
        inside = target.contains_pixels(pixels) & target.contains_pixels(pixels + 1)
        columns, rows = (np.where(inside[:, None], pixels + 0.5, 0).astype(int) // 2).T
        cells = self._surface_maps[target.name][frames, rows, columns]
        target_points, target_normals = cells.swapaxes(0, 1)
        target_from_source = target.camera_from_world @ source.world_from_camera
        normals = normals @ target_from_source[:3, :3].T
        differences = transform_points(target_from_source, points) - target_points
        matched = (
            inside
            & (np.linalg.norm(differences, axis=1) < MAX_CORRESPONDENCE_DISTANCE_M)
            & ((normals * target_normals).sum(axis=1) > MIN_NORMAL_COSINE)
        )
        mean_normals = normalize_vectors(normals + target_normals)
        return points[matched], target_points[matched], mean_normals[matched]


def _find_neighbors(rig: Rig, name: str, names: list[str]) -> list[str]:
    """Return the few of `names` that are nearest to camera `name`, in their original order."""
    others = [other for other in names if other != name]
    distances_m = [np.linalg.norm(rig[other].position - rig[name].position) for other in others]
    return [others[index] for index in sorted(np.argsort(distances_m)[:_MAX_NEIGHBOR_COUNT])]


def _update_depth_offset(points: FloatArray, original: Camera, updated: Camera) -> FloatArray:
    """Move points along their rays by the change in the camera's depth offset."""
    return points * (1 + (updated.depth_offset_m - original.depth_offset_m) / points[:, 2:])


def _compute_surface_map(camera: Camera, depth_m: FloatArray) -> FloatArray:
    """Return points and normals at half resolution, shape (rows, columns, 2, 3).

    Holes and depth edges are NaN.
    """
    depth_m = np.where(depth_m > 0, depth_m, np.nan).astype(np.float32)
    width, height = (side // 2 for side in camera.size)
    points = (camera.pixel_rays * depth_m[..., None])[: 2 * height, : 2 * width]
    points = cv2.resize(points, (width, height), interpolation=cv2.INTER_AREA)
    tangents_x, tangents_y = (cv2.Sobel(points, -1, *order, ksize=3) for order in ((1, 0), (0, 1)))
    normals = normalize_vectors(np.cross(tangents_y, tangents_x))
    valid = np.abs((normals * normalize_vectors(points)).sum(axis=-1)) > _MIN_INCIDENCE_COSINE
    return np.where(valid[..., None, None], np.stack([points, normals], axis=2), np.nan)


def _sample_surface_maps(
    camera: Camera, volume_center: FloatArray, surface_maps: FloatArray
) -> tuple[IntArray, FloatArray, FloatArray]:
    """Sample frames, points and normals, equally from near `volume_center` and from elsewhere."""
    valid = np.isfinite(surface_maps[..., 1, 0])
    frames, (points, normals) = np.nonzero(valid)[0], surface_maps[valid].swapaxes(0, 1)
    center = transform_points(camera.camera_from_world, volume_center)
    central = np.linalg.norm(points - center, axis=1) < _CENTRAL_REGION_RADIUS_M
    rng = np.random.default_rng(0)
    indices = np.concatenate(
        [rng.permutation(np.flatnonzero(m))[:_SAMPLES_PER_REGION] for m in (central, ~central)]
    )
    return frames[indices], points[indices].astype(float), normals[indices]
