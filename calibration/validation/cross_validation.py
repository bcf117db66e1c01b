"""Cross-validation of a calibration on board views that were held out of the solve.

The recording is split into blocks of time, and the blocks into folds. Each fold is measured with a
rig solved without it, so every view is evaluated and none influences its own evaluation. The
variation between those rigs shows how well the views constrain the cameras, which a small
reprojection error does not.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Self

import numpy as np
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from calibration.solver.bundle import BundleSolution, FreeParameters, adjust_bundle
from calibration.solver.depth import fit_depth_corrections
from calibration.solver.rays import compute_world_rays, intersect_rays
from calibration.target.observations import BoardObservations
from calibration.validation import acceptance
from calibration.validation.jackknife import compute_jackknife_errors
from calibration.validation.report import CalibrationReport, CameraCalibrationReport
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import align_points, invert_transform, transform_points
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray, sample_evenly

FOLD_COUNT = 5

_MAX_SIZE_CHECK_CORNER_COUNT = 50
_MIN_LAG_DISPLACEMENT_PX = 0.05


def cross_validate_solution(
    solution: BundleSolution, observations: BoardObservations, free: FreeParameters
) -> CalibrationReport:
    """Measure the errors of a solution, and apply the acceptance limits.

    Args:
        solution: The result of the adjustment on all of `observations`.
        observations: The observed corners.
        free: The parameters that were solved for `solution`.
    """
    fold_indices = _assign_folds(observations)
    folds = [
        _Fold.from_held_out_frames(fold_indices == index, solution, observations, free)
        for index in range(FOLD_COUNT)
    ]
    time_order = np.argsort(np.argsort(fold_indices, kind="stable"))
    view_errors_px = np.concatenate([fold.compute_view_errors_px() for fold in folds])[time_order]
    size_errors_mm = np.concatenate([fold.compute_size_errors_mm() for fold in folds])[time_order]
    surfaces_mm = np.concatenate([fold.compute_surface_offsets_mm() for fold in folds])[time_order]
    depth_differences_mm = _compute_depth_differences(solution.cameras, surfaces_mm)
    with_lags = adjust_bundle(solution, observations, free | FreeParameters.LAGS)
    lags_s = _compute_observable_lags(with_lags, observations)
    board_centers = solution.compute_world_corners(observations.board).mean(axis=1)

    reports = []
    for index, camera in enumerate(solution.cameras):
        pixels = observations.corners[:, index, :, :2]
        poses = np.array([fold.world_from_cameras[index] for fold in folds])
        rotations = Rotation.from_matrix(camera.camera_from_world[:3, :3] @ poses[:, :3, :3])
        rotations_deg = rotations.as_rotvec(degrees=True)
        reports.append(
            CameraCalibrationReport(
                camera=camera,
                pixels=pixels[~np.isnan(pixels[..., 0])],
                view_errors_px=view_errors_px[:, index],
                ranges_m=np.linalg.norm(board_centers - camera.position, axis=1),
                position_standard_error_mm=_compute_vector_standard_error(1000 * poses[:, :3, 3]),
                rotation_standard_error_deg=_compute_vector_standard_error(rotations_deg),
                lag_s=float(lags_s[index]),
            )
        )

    failures: list[str] = []
    notes: list[str] = []
    for report in reports:
        failures += acceptance.find_camera_failures(report, len(reports), free)
        notes += acceptance.find_camera_warnings(report, free)
    failures += acceptance.find_metric_failures(size_errors_mm, depth_differences_mm)
    if FreeParameters.LENSES not in free:
        failures += acceptance.find_focal_length_failures(with_lags, observations)
    return CalibrationReport(
        tuple(reports), size_errors_mm, depth_differences_mm, tuple(failures), tuple(notes)
    )


def _assign_folds(observations: BoardObservations) -> IntArray:
    """Return each frame's fold index.

    The blocks are the longest for which no fold holds over half of any camera's useful views:
    those that it shares with another camera, and those with depth.
    """
    visible = observations.visible
    frame_count, camera_count = visible.shape
    shared = visible & (visible.sum(axis=1, keepdims=True) >= min(camera_count, 2))
    is_informative = np.c_[shared, np.isfinite(observations.corners[..., 2]).any(axis=2)]
    for block_count in (2 * FOLD_COUNT, 4 * FOLD_COUNT, 8 * FOLD_COUNT, frame_count):
        block_indices = np.arange(frame_count) * min(block_count, frame_count) // frame_count
        fold_indices = block_indices % FOLD_COUNT
        counts = np.array(
            [is_informative[fold_indices == k].sum(axis=0) for k in range(FOLD_COUNT)]
        )
        if (2 * counts <= is_informative.sum(axis=0)).all():
            break
    return fold_indices


def _compute_vector_standard_error(estimates: FloatArray) -> float:
    """Return the standard error of a vector from its estimates, shape (folds, dimensions)."""
    return float(np.linalg.norm(compute_jackknife_errors(estimates)))


def _compute_observable_lags(
    solution: BundleSolution, observations: BoardObservations
) -> FloatArray:
    """Return the lags relative to their median, and 0 where a static board leaves them unknown."""
    lags_s = solution.lags_s + observations.time_offsets_s
    lags_s -= np.median(lags_s)
    displacements_px = np.abs(observations.compensate_lags(lags_s) - observations.corners)[..., :2]
    return lags_s * (np.nanmean(displacements_px, axis=(0, 2, 3)) > _MIN_LAG_DISPLACEMENT_PX)


def _compute_depth_differences(
    cameras: Sequence[Camera], surfaces_mm: FloatArray
) -> dict[tuple[str, str], FloatArray]:
    """Subtract the surface offsets of each pair of cameras that has depth in a common frame."""
    return {
        (first.name, second.name): differences_mm
        for (a, first), (b, second) in combinations(enumerate(cameras), 2)
        if np.isfinite(differences_mm := surfaces_mm[:, a] - surfaces_mm[:, b]).any()
    }


@dataclass(frozen=True, eq=False)
class _Fold:
    """One fold's held-out views, with the rig that was solved without them."""

    held_out: BoardObservations
    solution: BundleSolution
    """That rig, with the board poses fitted to `held_out`."""
    world_from_cameras: list[FloatArray]
    """The camera poses in the full solution's world, aligned through the common board poses."""

    @classmethod
    def from_held_out_frames(
        cls,
        held_out_mask: BoolArray,
        full_solution: BundleSolution,
        observations: BoardObservations,
        free: FreeParameters,
    ) -> Self:
        training = observations.select_frames(~held_out_mask)
        held_out = observations.select_frames(held_out_mask)
        initial = full_solution.select_frames(~held_out_mask)
        solved = fit_depth_corrections(adjust_bundle(initial, training, free), training)
        full_from_fold = align_points(
            solved.compute_world_corners(training.board).reshape(-1, 3),
            initial.compute_world_corners(training.board).reshape(-1, 3),
        )
        board_poses = invert_transform(full_from_fold) @ full_solution.world_from_board
        solved = replace(solved, world_from_board=board_poses[held_out_mask])
        return cls(
            held_out,
            adjust_bundle(solved, held_out, FreeParameters.NONE),
            [full_from_fold @ camera.world_from_camera for camera in solved.cameras],
        )

    def compute_view_errors_px(self) -> FloatArray:
        return self.solution.compute_view_errors_px(self.held_out)

    def compute_size_errors_mm(self) -> FloatArray:
        """Return triangulated minus true distances between corners, shape (frames, pairs)."""
        cameras, board = self.solution.cameras, self.held_out.board
        pixels = self.held_out.compensate_lags(self.solution.lags_s)[..., :2]
        triangulated = intersect_rays(
            origins=np.array([camera.position for camera in cameras]),
            rays=compute_world_rays(cameras, pixels),
            weights=np.array([[camera.focal_px**2] for camera in cameras]),
        )
        subset = sample_evenly(np.arange(len(board.corners)), _MAX_SIZE_CHECK_CORNER_COUNT)
        distances_m = np.array([pdist(corners[subset]) for corners in triangulated])
        return 1000 * (distances_m - pdist(board.corners[subset]))

    def compute_surface_offsets_mm(self) -> FloatArray:
        """Unproject each corner by its depth, and return its coordinate along the board's normal.

        The shape is (frames, cameras, corners), with NaN where there is no depth.
        """
        all_corners = self.held_out.compensate_lags(self.solution.lags_s)
        normals = self.solution.world_from_board[:, None, :3, 2]
        offsets_m = []
        for camera, corners in zip(self.solution.cameras, all_corners.swapaxes(0, 1), strict=True):
            depths_m = camera.depth_scale * corners[..., 2:] + camera.depth_offset_m
            rays = camera.compute_rays(np.nan_to_num(corners[..., :2]))
            points = transform_points(camera.world_from_camera, rays * depths_m)
            offsets_m.append((points * normals).sum(axis=-1))
        return 1000 * np.stack(offsets_m, axis=1)
