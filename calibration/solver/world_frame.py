"""Alignment of the world frame with the floor that the depth cameras observe."""

import numpy as np
from scipy.spatial import KDTree

from polarrig.geometry.camera import Z_UP_FLOOR, Camera, Rig, transform_cameras
from polarrig.geometry.floor import fit_boundary_planes, sample_depth_points
from polarrig.geometry.transforms import invert_transform, make_rigid_transform, normalize_vectors
from polarrig.geometry.vertical import compute_camera_height_costs
from polarrig.take import Take
from polarrig.utils.arrays import FloatArray, sample_evenly

_FLOOR_FRAME_COUNT = 4
"""The board and its operator occlude part of the floor in any single frame."""
_BOARD_HEIGHT_M, _BOARD_HEIGHT_SCALE_M = 1.25, 0.6
_MAX_COST = 1.5
_MIN_COST_MARGIN = 0.2
"""The best plane must beat every plane of another orientation by this much."""
_MIN_PARALLEL_COSINE = 0.9
_LEG_HEIGHT_RANGE_M = (0.08, 0.5)
_OPERATOR_RADIUS_M = 1.0
_SURFACE_CLEARANCE_M = 0.08
_MIN_LEG_POINT_COUNT = 15
_LEG_COST_REDUCTION = 1.0


def align_rig_to_floor(rig: Rig, take: Take, board_centers: FloatArray) -> Rig:
    """Return the rig with z up and the origin on the floor, below the capture volume's center.

    The rig is returned unchanged if no depth image of `take` shows a floor, or if the floor cannot
    be distinguished from a wall or the ceiling.

    Args:
        rig: The calibrated cameras, mounted in any orientation.
        take: A board take.
        board_centers: The board's positions in metres, shape (frames, 3).
    """
    plane = _find_floor_plane(rig, take, board_centers)
    if plane is None:
        return rig
    front_camera = (rig.get_cameras_of_kind("polarization") or rig.cameras)[0]
    old_from_new = build_floor_frame(plane, rig.volume_center, front_camera)
    return Rig(transform_cameras(rig, invert_transform(old_from_new)), Z_UP_FLOOR)


def build_floor_frame(floor: FloatArray, center: FloatArray, front_camera: Camera) -> FloatArray:
    """Return `old_from_new` for a world on `floor` below `center`, whose y leads from a camera."""
    up, height_m = floor[:3], floor[:3] @ center + floor[3]
    right = normalize_vectors(np.cross(center - front_camera.position, up))
    return make_rigid_transform(np.c_[right, np.cross(up, right), up], center - height_m * up)


def select_floor_under_board(
    points: FloatArray, rig: Rig, board_centers: FloatArray
) -> FloatArray | None:
    """Return the plane that the board's operator stands on, in the format of `Rig.floor`.

    The board is carried at about chest height above it, the cameras are above it, and the
    operator's legs reach it. None is returned if no plane clearly fits best.

    Args:
        points: The room's depth points in metres, shape (points, 3).
        rig: The cameras. Only their positions are used.
        board_centers: The board's positions in metres, shape (frames, 3).
    """
    planes = fit_boundary_planes(points, board_centers.mean(axis=0))
    if not len(planes):
        return None
    normals, offsets_m = planes[:, :3], planes[:, 3:]
    positions = np.array([camera.position for camera in rig])
    board_errors_m = normals @ board_centers.T + offsets_m - _BOARD_HEIGHT_M
    costs = compute_camera_height_costs(normals @ positions.T + offsets_m)
    costs += np.square(board_errors_m / _BOARD_HEIGHT_SCALE_M).mean(axis=1)
    interior_points = points[(normals @ points.T + offsets_m > _SURFACE_CLEARANCE_M).all(axis=0)]
    has_legs = np.array([_has_legs(plane, interior_points, board_centers) for plane in planes])
    costs -= _LEG_COST_REDUCTION * has_legs
    best_index = costs.argmin()
    other_costs = costs[normals @ normals[best_index] < _MIN_PARALLEL_COSINE]
    max_cost = min(_MAX_COST, other_costs.min(initial=np.inf) - _MIN_COST_MARGIN)
    return planes[best_index] if costs[best_index] < max_cost else None


def _has_legs(plane: FloatArray, points: FloatArray, board_centers: FloatArray) -> bool:
    """Return whether `points` fill the space just above `plane`, under the board's path."""
    normal = plane[:3]
    bins = np.linspace(*_LEG_HEIGHT_RANGE_M, 4)
    projector = np.eye(3) - np.outer(normal, normal)
    distances_m = KDTree(board_centers @ projector).query(points @ projector)[0]
    heights_m = points[distances_m < _OPERATOR_RADIUS_M] @ normal + plane[3]
    return bool(np.histogram(heights_m, bins)[0].min() >= _MIN_LEG_POINT_COUNT)


def _find_floor_plane(rig: Rig, take: Take, board_centers: FloatArray) -> FloatArray | None:
    depths_m = [
        (camera, camera.depth_m(image.pixels))
        for frame in sample_evenly(np.arange(len(take)), _FLOOR_FRAME_COUNT)
        for camera in rig.get_cameras_of_kind("depth")
        if (image := take.image(camera.name, frame))
    ]
    return select_floor_under_board(sample_depth_points(depths_m), rig, board_centers)
