"""Segment the subject in a depth image, without a background image.

A pixel belongs to the subject if it lies near a capsule around their skeleton, is above the floor,
and is not a flying pixel.
"""

from functools import lru_cache

import numba
import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import transform_points
from polarrig.skeleton import SMPL_PARENTS, SmplJoint
from polarrig.take import MAX_CAMERAS
from polarrig.utils.arrays import FloatArray, IntArray, compute_finite_median


def _expand_to_joints(values_by_part: dict[str, float], default: float) -> FloatArray:
    return np.array([values_by_part.get(joint.body_part, default) for joint in SmplJoint])


_CAPSULE_RADII_M = _expand_to_joints(
    {
        "PELVIS": 0.17, "SPINE": 0.18, "HIP": 0.14, "KNEE": 0.1, "ANKLE": 0.08, "FOOT": 0.07,
        "NECK": 0.12, "COLLAR": 0.13, "SHOULDER": 0.1, "HEAD": 0.13, "ELBOW": 0.07, "WRIST": 0.05,
        "HAND": 0.06,
    },
    default=0.0,
)  # fmt: skip
"""One capsule surrounds the bone that ends at each joint."""
_CAPSULE_EXTENSIONS = _expand_to_joints({"HEAD": 1.0, "HAND": 0.8, "FOOT": 0.4}, default=0.0)
"""At the extremities, a capsule extends past its joint by this fraction of the bone's length."""
_SAMPLING_WEIGHTS = _expand_to_joints(
    {"HAND": 4.0, "WRIST": 2.0, "FOOT": 2.5, "ELBOW": 1.5}, default=1.0
)
"""Small parts have as many pose parameters as large ones, so they are sampled more densely."""
_SAMPLING_FOCAL_PX = 180
"""Pixels are strided down to about this focal length. For a Kinect that is every second pixel,
which is still several times what the fit needs."""
FLOOR_CLEARANCE_M = 0.018
MAX_DEPTH_SLOPE = 4.0
"""A change in depth per unit of lateral distance above this is a discontinuity."""
_BONE_MASK, _NO_BONE_KEY = 31, np.int32(2**31 - 1)
_LIFT_RADIUS_M = 0.035
_FIRST_SURFACE_QUANTILE = 0.2
_JOINT_DEPTH_M = 0.05
"""The typical distance from the visible surface to the joint behind it."""
_MAX_RANGE_DEVIATION_M = 0.9
"""About an arm's length: the furthest that a joint can be from the joints' median range."""


def sample_person_points(
    camera: Camera,
    depth_m: FloatArray,
    joints_world: FloatArray,
    floor: FloatArray | None,
    margin_m: float | FloatArray,
    point_count: int,
    seed: int,
) -> tuple[FloatArray, FloatArray]:
    """Draw a random sample of the person's depth points, in random order.

    Args:
        camera: The depth camera.
        depth_m: Its image, shape (height, width), 0 where invalid.
        joints_world: The person's approximate SMPL joints, shape (24, 3).
        floor: The floor plane's coefficients in the world, shape (4,), or None if unknown.
        margin_m: How far outside the capsules a point may lie: one value, or one for each bone.
        point_count: The maximum number of points.
        seed: Equal seeds select the same pixels wherever two images agree.

    Returns:
        Points and unit normals in the world, each of shape (points, 3).
    """
    stride = max(1, round(camera.focal_px / _SAMPLING_FOCAL_PX))
    rows, columns, bones, normals = _find_person_pixels(
        camera, depth_m, joints_world, floor, margin_m, stride
    )
    # Sorting by exponential keys is weighted sampling without replacement.
    pixel_keys = _get_sampling_keys(seed, depth_m[::stride, ::stride].shape)
    keys = pixel_keys[rows // stride, columns // stride] / _SAMPLING_WEIGHTS[bones]
    selected = np.argsort(keys)[:point_count]
    rows, columns = rows[selected], columns[selected]
    points = camera.pixel_rays[rows, columns] * depth_m[rows, columns, None]
    world_from_camera = camera.world_from_camera
    return (
        transform_points(world_from_camera, points),
        normals[selected] @ world_from_camera[:3, :3].T,
    )


@lru_cache(maxsize=MAX_CAMERAS)
def _get_sampling_keys(seed: int, shape: tuple[int, ...]) -> FloatArray:
    return np.random.default_rng(seed).exponential(size=shape)


def lift_keypoints(
    camera: Camera, depth_m: FloatArray, origin: FloatArray, rays: FloatArray
) -> FloatArray:
    """Estimate 3D joints just behind the first surface along each keypoint's ray.

    Args:
        camera: The depth camera.
        depth_m: Its image, shape (height, width), 0 where invalid.
        origin: The world position of a colour camera next to `camera`, shape (3,).
        rays: That camera's unit rays in the world, shape (joints, 3).

    Returns:
        World positions, shape (joints, 3), NaN where a ray hits no plausible surface.
    """
    strided_depth_m = depth_m[::2, ::2]
    points = (camera.pixel_rays[::2, ::2] * strided_depth_m[..., None])[strided_depth_m > 0]
    points = (transform_points(camera.world_from_camera, points) - origin).astype(np.float32)
    projections_m = rays.astype(np.float32) @ points.T
    is_near_ray = np.square(points).sum(axis=1) - projections_m**2 < _LIFT_RADIUS_M**2
    hits_m = [row[is_near] for row, is_near in zip(projections_m, is_near_ray, strict=True)]
    ranges_m = np.array(
        [np.quantile(row, _FIRST_SURFACE_QUANTILE) if len(row) else np.nan for row in hits_m]
    )
    # A ray that narrowly misses a hand hits the background.
    ranges_m[np.abs(ranges_m - compute_finite_median(ranges_m)) >= _MAX_RANGE_DEVIATION_M] = np.nan
    return origin + rays * (ranges_m[:, None] + _JOINT_DEPTH_M)


def _find_person_pixels(
    camera: Camera,
    depth_m: FloatArray,
    joints_world: FloatArray,
    floor: FloatArray | None,
    margin_m: float | FloatArray,
    stride: int,
) -> tuple[IntArray, IntArray, IntArray, FloatArray]:
    """Return the pixels' rows, columns, nearest bones, and normals in the camera's frame."""
    # The compiled kernel does not check bounds.
    assert depth_m.shape[::-1] == camera.size, (
        f"depth_m has shape {depth_m.shape}; expected {camera.size[::-1]}"
    )
    joints = transform_points(camera.camera_from_world, joints_world)
    starts = joints[SMPL_PARENTS.clip(0)]
    axes = (joints - starts) * (1 + _CAPSULE_EXTENSIONS[:, None])
    margins_m = np.full(len(SmplJoint), margin_m)
    radii_m = (_CAPSULE_RADII_M + margins_m)[:, None]
    endpoints = np.array([starts, starts + axes])
    bounds = np.array(
        [(endpoints - radii_m).min(axis=(0, 1)), (endpoints + radii_m).max(axis=(0, 1))]
    )
    plane = np.array([0.0, 0, 0, 1]) if floor is None else floor @ camera.world_from_camera
    return _scan_depth_image(
        *(depth_m, camera.pixel_rays, MAX_DEPTH_SLOPE / camera.focal_px, stride),
        *(bounds, plane, *np.array([starts.T, axes.T], np.float32), margins_m),
    )


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _scan_depth_image(
    depth_m: FloatArray,
    rays: FloatArray,
    max_relative_jump: float,
    stride: int,
    bounds: FloatArray,
    floor: FloatArray,
    starts: FloatArray,
    axes: FloatArray,
    margins_m: FloatArray,
) -> tuple[IntArray, IntArray, IntArray, FloatArray]:
    """Test each pixel against the capsules `starts` and `axes` (3, 24), in the camera's frame."""
    height, width = depth_m.shape
    pixels = np.empty(((height // stride + 1) * (width // stride + 1), 3), np.int64)
    normals, count = np.empty((len(pixels), 3)), 0
    # Single precision, with bones along the last axis, lets the loop over bones vectorize.
    inverse_squared_lengths = (1 / ((axes**2).sum(axis=0) + 1e-9)).astype(np.float32)
    radii_m, limits_m = _CAPSULE_RADII_M.astype(np.float32), margins_m.astype(np.float32)
    zero, one = np.float32(0), np.float32(1)
    for row in range(1, height - 1, stride):
        for column in range(1, width - 1, stride):
            z = depth_m[row, column]
            if z <= 0 or not bounds[0, 2] < z < bounds[1, 2]:
                continue
            x, y = rays[row, column, 0] * z, rays[row, column, 1] * z
            if not (bounds[0, 0] < x < bounds[1, 0] and bounds[0, 1] < y < bounds[1, 1]):
                continue
            if floor[0] * x + floor[1] * y + floor[2] * z + floor[3] < FLOOR_CLEARANCE_M:
                continue
            # A minimum vectorizes whereas an argmin does not, so the low bits hold the bone.
            min_key = _NO_BONE_KEY
            for bone in range(len(radii_m)):
                dx, dy, dz = x - starts[0, bone], y - starts[1, bone], z - starts[2, bone]
                ax, ay, az = axes[0, bone], axes[1, bone], axes[2, bone]
                t = (dx * ax + dy * ay + dz * az) * inverse_squared_lengths[bone]
                t = min(max(t, zero), one)
                distance_m2 = (dx - t * ax) ** 2 + (dy - t * ay) ** 2 + (dz - t * az) ** 2
                distance_m = np.float32(np.sqrt(distance_m2) - radii_m[bone])
                key = np.float32(distance_m + one).view(np.int32) & ~_BONE_MASK | bone
                min_key = min(
                    min_key, np.int32(key if distance_m < limits_m[bone] else _NO_BONE_KEY)
                )
            if min_key == _NO_BONE_KEY:
                continue
            ux, uy, uz = _compute_tangent(depth_m, rays, row, column, 0, 1, max_relative_jump * z)
            vx, vy, vz = _compute_tangent(depth_m, rays, row, column, 1, 0, max_relative_jump * z)
            nx, ny, nz = vy * uz - vz * uy, vz * ux - vx * uz, vx * uy - vy * ux
            length = np.sqrt(nx * nx + ny * ny + nz * nz)
            if length == 0:
                continue  # A flying pixel is far from both of its neighbours along an axis.
            pixels[count, 0], pixels[count, 1], pixels[count, 2] = row, column, min_key & _BONE_MASK
            normals[count, 0], normals[count, 1] = nx / length, ny / length
            normals[count, 2] = nz / length
            count += 1
    return pixels[:count, 0], pixels[:count, 1], pixels[:count, 2], normals[:count]


@numba.njit(cache=True, fastmath=True, inline="always")
def _compute_tangent(
    depth_m: FloatArray,
    rays: FloatArray,
    row: int,
    column: int,
    row_step: int,
    column_step: int,
    max_jump_m: float,
) -> tuple[float, float, float]:
    """Return the central difference: one-sided at one discontinuity, and zero between two."""
    z = depth_m[row, column]
    has_previous = int(abs(depth_m[row - row_step, column - column_step] - z) < max_jump_m)
    has_next = int(abs(depth_m[row + row_step, column + column_step] - z) < max_jump_m)
    r0, c0 = row - has_previous * row_step, column - has_previous * column_step
    r1, c1 = row + has_next * row_step, column + has_next * column_step
    z0, z1 = depth_m[r0, c0], depth_m[r1, c1]
    if has_previous + has_next == 0:
        return 0.0, 0.0, 0.0
    return (
        float(rays[r1, c1, 0] * z1 - rays[r0, c0, 0] * z0),
        float(rays[r1, c1, 1] * z1 - rays[r0, c0, 1] * z0),
        float(z1 - z0),
    )
