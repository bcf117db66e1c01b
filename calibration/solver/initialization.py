"""The initial solution: approximate intrinsics, then camera poses chained through shared views."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import cv2
import numpy as np

from calibration.solver.bundle import BundleSolution, FreeParameters, adjust_bundle
from calibration.target.observations import BoardObservations
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import invert_transform, make_rigid_transform
from polarrig.utils.arrays import FloatArray, sample_evenly

MIN_SHARED_VIEW_COUNT = 5
MIN_TILT_DEG = 5.0
INLIER_THRESHOLD_DEG = 8.0
"""Two views are consistent if their rotations between two cameras differ by less than this."""

_MAX_INTRINSICS_VIEW_COUNT = 25
_CANDIDATE_FOCAL_RATIOS = (0.4, 0.6, 0.9, 1.4, 2.2, 3.5)
"""Focal lengths as multiples of the image's longer side."""


def initialize_solution(
    observations: BoardObservations,
    intrinsics: Sequence[Camera] | None,
    initial_lenses: Mapping[str, Camera] | None = None,
) -> BundleSolution:
    """Compute a starting point for the bundle adjustment, with the first camera as the world.

    Args:
        observations: The observed corners.
        intrinsics: The cameras with known intrinsics, in the same order, or None to estimate them.
        initial_lenses: By name, the cameras whose intrinsics need no estimate.

    Raises:
        PolarrigError: If the board's tilt does not vary, or shared views do not link all cameras.
    """
    cameras = intrinsics or [
        (initial_lenses or {}).get(camera.name) or estimate_intrinsics(observations, index)
        for index, camera in enumerate(observations.cameras)
    ]
    camera_from_board = np.stack(
        [estimate_board_poses(observations, i, camera) for i, camera in enumerate(cameras)], axis=1
    )
    for camera, poses in zip(cameras, camera_from_board.swapaxes(0, 1), strict=True):
        require_varied_tilt(camera.name, poses[~np.isnan(poses[:, 0, 0])])
    cameras = _chain_camera_poses(cameras, camera_from_board)
    world_from_cameras = np.array([camera.world_from_camera for camera in cameras])
    world_from_board = world_from_cameras @ camera_from_board
    # The pose of a small planar target has a two-fold ambiguity. Each frame therefore takes the
    # pose of whichever camera best explains all views.
    candidates = [
        BundleSolution(cameras, poses, np.zeros(len(cameras)), np.zeros(2))
        for poses in world_from_board.swapaxes(0, 1)
    ]
    residuals_px = [candidate.compute_residuals_px(observations) for candidate in candidates]
    errors_px = np.linalg.norm(np.array(residuals_px), axis=-1)
    costs = np.log1p(np.nan_to_num(errors_px, nan=1e9)).sum(axis=(2, 3))
    best_poses = world_from_board[np.arange(len(world_from_board)), costs.argmin(axis=0)]
    return replace(candidates[0], world_from_board=best_poses)


def require_varied_tilt(camera_name: str, board_poses: FloatArray) -> None:
    """Reject views of the board in parallel planes, which do not determine the focal length.

    Args:
        camera_name: The camera that has these views.
        board_poses: Transforms from the board to any common frame, shape (views, 4, 4).

    Raises:
        PolarrigError: If the board's normal varies by less than `MIN_TILT_DEG`.
    """
    normals = board_poses[:, :3, 2]
    angles_deg = np.degrees(np.arccos(np.clip(normals @ normals.T, -1, 1)))
    if (tilt_deg := np.percentile(angles_deg, 90, axis=1).min()) < MIN_TILT_DEG:
        raise PolarrigError(
            f"{camera_name} saw the board in one plane only: its tilt varied by {tilt_deg:.0f} "
            "degrees. Record again, and tilt the board 30 degrees or more up, down and to each "
            "side."
        )


def estimate_intrinsics(observations: BoardObservations, camera_index: int) -> Camera:
    """Fit one camera's intrinsics to its own views, starting from the best candidate focal."""
    views = observations.select_cameras([camera_index])
    frames = sample_evenly(np.arange(len(views.corners)), _MAX_INTRINSICS_VIEW_COUNT)
    views = views.select_frames(frames)
    width, height = views.cameras[0].size

    def build_candidate(focal: float) -> BundleSolution:
        matrix = np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
        camera = replace(views.cameras[0], matrix=matrix)
        board_poses = estimate_board_poses(views, 0, camera)
        return BundleSolution((camera,), board_poses, np.zeros(1), np.zeros(2))

    def compute_mean_error_px(solution: BundleSolution) -> float:
        return float(np.nanmean(np.abs(solution.compute_residuals_px(views))))

    candidates = [build_candidate(ratio * max(width, height)) for ratio in _CANDIDATE_FOCAL_RATIOS]
    initial = min(candidates, key=compute_mean_error_px)
    return adjust_bundle(initial, views, FreeParameters.LENSES).cameras[0]


def estimate_board_poses(
    observations: BoardObservations, camera_index: int, camera: Camera
) -> FloatArray:
    """Return `camera_from_board`, shape (frames, 4, 4), NaN where the board is not visible."""
    poses = np.full((len(observations.corners), 4, 4), np.nan)
    for frame in np.flatnonzero(observations.visible[:, camera_index]).tolist():
        pixels = observations.corners[frame, camera_index, :, :2]
        observed = ~np.isnan(pixels[:, 0])
        pixels, distortion = pixels[observed], camera.distortion
        if camera.wide_angle_lens:
            pixels, distortion = camera.compute_rays(pixels) @ camera.matrix[:2].T, np.zeros(5)
        pnp_inputs = (
            observations.board.corners[observed].astype(np.float32),
            pixels.astype(np.float32),
            camera.matrix,
            distortion,
        )
        _, rotation, translation = cv2.solvePnP(*pnp_inputs, flags=cv2.SOLVEPNP_SQPNP)
        rotation, translation = cv2.solvePnPRefineLM(*pnp_inputs, rotation, translation)
        poses[frame] = make_rigid_transform(rotation, translation)
    return poses


def _chain_camera_poses(
    cameras: Sequence[Camera], camera_from_board: FloatArray
) -> tuple[Camera, ...]:
    """Compose relative poses along the spanning tree with the most inlier views."""
    inlier_counts, relative_poses = {}, {}
    for a, b in combinations(range(len(cameras)), 2):
        count, a_from_b = _estimate_relative_pose(camera_from_board[:, a], camera_from_board[:, b])
        inlier_counts[a, b] = inlier_counts[b, a] = count
        relative_poses[a, b], relative_poses[b, a] = a_from_b, invert_transform(a_from_b)
    poses = {0: np.eye(4)}
    while len(poses) < len(cameras):
        frontier = [(a, b) for a, b in relative_poses if b in poses and a not in poses]
        child, parent = max(frontier, key=inlier_counts.__getitem__)
        if inlier_counts[child, parent] < MIN_SHARED_VIEW_COUNT:
            raise _make_disconnected_error(cameras, list(poses), camera_from_board)
        poses[child] = relative_poses[child, parent] @ poses[parent]
    return tuple(replace(camera, camera_from_world=poses[i]) for i, camera in enumerate(cameras))


def _estimate_relative_pose(
    a_from_board: FloatArray, b_from_board: FloatArray
) -> tuple[int, FloatArray]:
    """Return the inlier count and the medoid of `a_from_b` over the views that both cameras have.

    The count is 0 unless the inliers are a majority.
    """
    shared = ~np.isnan(a_from_board[:, 0, 0] + b_from_board[:, 0, 0])
    if not shared.any():
        return 0, np.eye(4)
    a_from_b = a_from_board[shared] @ np.linalg.inv(b_from_board[shared])
    rotations = a_from_b[:, :3, :3].reshape(-1, 9)
    angles_deg = np.degrees(np.arccos(np.clip((rotations @ rotations.T - 1) / 2, -1, 1)))
    medoid = np.minimum(angles_deg, INLIER_THRESHOLD_DEG).sum(axis=1).argmin()
    inliers = angles_deg[medoid] < INLIER_THRESHOLD_DEG
    return int(inliers.sum()) if inliers.mean() > 0.5 else 0, a_from_b[medoid]


def _make_disconnected_error(
    cameras: Sequence[Camera], connected_indices: list[int], camera_from_board: FloatArray
) -> PolarrigError:
    connected = np.isin(np.arange(len(cameras)), connected_indices)
    minority = ~connected if connected.mean() >= 0.5 else connected
    names = np.array([camera.name for camera in cameras])
    problem = f"Nothing links {', '.join(names[minority])} to {', '.join(names[~minority])}"
    visible = (~np.isnan(camera_from_board[..., 0, 0])).astype(int)
    shared_count = (visible[:, minority].T @ visible[:, ~minority]).max()
    if shared_count < MIN_SHARED_VIEW_COUNT:
        return PolarrigError(
            f"{problem}: they share {shared_count} views of the board; expected at least "
            f"{MIN_SHARED_VIEW_COUNT}. Record again, and turn the board slowly from one to the "
            "other so that both see it at once."
        )
    return PolarrigError(
        f"{problem}: they share {shared_count} views of the board, but those give inconsistent "
        "relative poses. Check that the footage is of one recording and not mirrored, that no "
        "camera moved, and any --intrinsics. Separate photographs of each camera need "
        "--lenses-only."
    )
