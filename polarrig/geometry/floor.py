"""Floor plane estimation from depth images that also show people and furniture."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.transforms import normalize_vectors, transform_points
from polarrig.geometry.vertical import select_floor_plane
from polarrig.utils.arrays import FloatArray

_INLIER_DISTANCE_M = 0.012
_OUTLIER_DISTANCE_M = 5 * _INLIER_DISTANCE_M
_MIN_INLIER_FRACTION = 0.02
_VOXEL_SIZE_M = 0.06
_PIXEL_STRIDE = 6
_RANSAC_TRIAL_COUNT = 600
_NEIGHBOR_COUNT = 60
_REFINEMENT_COUNT = 4
_MIN_POINT_COUNT = 100
_MAX_POINT_COUNT = 3000
_MAX_PLANE_COUNT = 8


def find_floor_in_depth(
    rig: Rig, depths_m: Sequence[tuple[Camera, FloatArray]], joints: FloatArray
) -> FloatArray | None:
    """Find the plane in depth images that a person rests on, however the cameras are mounted.

    Args:
        rig: All cameras, whose positions are above the floor.
        depths_m: As for `sample_depth_points`.
        joints: The person's SMPL joints in metres, shape (frames, 24, 3). NaN frames are ignored.

    Returns:
        The plane in the format of `Rig.floor`, or None if no floor is visible.
    """
    if not depths_m:
        return None
    viewpoint = np.mean([camera.position for camera, _ in depths_m], axis=0)
    planes = fit_boundary_planes(sample_depth_points(depths_m), viewpoint)
    return select_floor_plane(planes, joints, rig.cameras)


def sample_depth_points(depths_m: Sequence[tuple[Camera, FloatArray]]) -> FloatArray:
    """Return the world points (points, 3) of a sparse grid of pixels.

    Args:
        depths_m: Cameras, each with a depth image (height, width) that is 0 without a reading.
    """
    subsample = np.s_[::_PIXEL_STRIDE, ::_PIXEL_STRIDE]
    clouds = [np.zeros((0, 3))]
    for camera, depth_m in depths_m:
        sampled_depth_m = depth_m[subsample]
        points = (camera.pixel_rays[subsample] * sampled_depth_m[..., None])[sampled_depth_m > 0]
        clouds.append(transform_points(camera.world_from_camera, points))
    return np.vstack(clouds)


def fit_boundary_planes(points: FloatArray, viewpoint: FloatArray) -> FloatArray:
    """Fit a room's floor, walls and ceiling: large planes with no points behind them.

    Args:
        points: World coordinates in metres, shape (points, 3).
        viewpoint: A point inside the room, which the normals face.

    Returns:
        Planes in the format of `Rig.floor`, shape (planes, 4), largest first.
    """
    rng = np.random.default_rng(0)
    # Keep one point per voxel, so that a plane's score measures its area, not its point density.
    points = rng.permutation(points)
    voxel_keys = np.floor(points / _VOXEL_SIZE_M).astype(int) @ [1, 2**16, 2**32]
    points = points[np.sort(np.unique(voxel_keys, return_index=True)[1])[:_MAX_POINT_COUNT]]
    if len(points) < _MIN_POINT_COUNT:
        return np.zeros((0, 4))

    # Each RANSAC trial takes three nearby points, which are likely to be on one surface.
    a = rng.choice(points, _RANSAC_TRIAL_COUNT)
    neighbors = KDTree(points).query(a, _NEIGHBOR_COUNT)[1][:, _NEIGHBOR_COUNT // 2 :]
    b, c = points[rng.permuted(neighbors, axis=1)[:, :2].T]
    normals = normalize_vectors(np.cross(b - a, c - a))
    normals *= np.sign(((viewpoint - a) * normals).sum(axis=1, keepdims=True))
    heights_m = normals @ points.T - (normals * a).sum(axis=1, keepdims=True)
    trial_inliers = (np.abs(heights_m) < _INLIER_DISTANCE_M) & normals.any(axis=1, keepdims=True)

    planes, is_unassigned = [], np.ones(len(points), bool)
    min_score = max(_MIN_INLIER_FRACTION * len(points), 3)
    for _ in range(_MAX_PLANE_COUNT):
        inlier_counts = (trial_inliers & is_unassigned).sum(axis=1)
        if inlier_counts.max() < min_score / 2:
            break
        inliers = trial_inliers[inlier_counts.argmax()] & is_unassigned
        plane = _refine_plane(points[is_unassigned], points[inliers], viewpoint)
        distances_m = points @ plane[:3] + plane[3]
        inlier_count = (np.abs(distances_m[is_unassigned]) < _INLIER_DISTANCE_M).sum()
        # Points behind the plane are penalized, because a table top is as flat as the floor.
        if inlier_count - 2 * (distances_m < -_OUTLIER_DISTANCE_M).sum() >= min_score:
            planes.append(plane)
        is_unassigned &= (np.abs(distances_m) > 2 * _INLIER_DISTANCE_M) & ~inliers
    return np.reshape(planes, (-1, 4))


def _refine_plane(points: FloatArray, inliers: FloatArray, viewpoint: FloatArray) -> FloatArray:
    """Alternate between fitting a plane to `inliers` and selecting them from `points`."""
    for _ in range(_REFINEMENT_COUNT):
        centroid = inliers.mean(axis=0)
        normal = np.linalg.eigh((inliers - centroid).T @ (inliers - centroid))[1][:, 0]
        inliers = points[np.abs((points - centroid) @ normal) < _INLIER_DISTANCE_M]
    return np.r_[normal, -normal @ centroid] * np.sign(normal @ (viewpoint - centroid))
