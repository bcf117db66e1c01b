"""The steps of a board calibration, from takes to a rig and its report."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np

from calibration.board_clocks import synchronize_board_take
from calibration.recorded_lenses import apply_recorded_lenses
from calibration.solver.bundle import BundleSolution, FreeParameters, adjust_bundle
from calibration.solver.depth import check_board_depths, fit_depth_corrections
from calibration.solver.initialization import initialize_solution, require_varied_tilt
from calibration.solver.world_frame import align_rig_to_floor
from calibration.target.detection import has_half_turn_symmetry
from calibration.target.diagnosis import check_observations
from calibration.target.observations import BoardObservations
from calibration.target.search import BoardSearch
from calibration.validation.cross_validation import cross_validate_solution
from calibration.validation.report import CalibrationReport
from polarrig.board import CalibrationBoard
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig
from polarrig.importers.rig_checks import apply_image_size
from polarrig.take import Take
from polarrig.utils.arrays import BoolArray, FloatArray

logger = logging.getLogger(__name__)

MAX_OUTLIER_FRACTION = 0.1
OUTLIER_MEDIAN_MULTIPLE, MIN_OUTLIER_ERROR_PX = 20, 5
"""A view is an outlier if its error exceeds both this multiple of the median and this value."""
MAX_DEVICE_BASELINE_M, MAX_DEVICE_ANGLE_DEG = 0.1, 10.0
"""The limits for two cameras in one device. An Azure Kinect's depth camera is tilted 6 degrees."""


@dataclass(frozen=True, eq=False)
class SolvedCalibration:
    """A solved rig, which must not be used if `report.failures` is not empty."""

    rig: Rig
    report: CalibrationReport
    board_centers: FloatArray = field(default_factory=lambda: np.zeros((0, 3)))
    """From `solve_rig`: the board's positions in the rig's world, shape (frames, 3)."""


def calibrate_rig(
    takes: Sequence[Take],
    board: CalibrationBoard,
    intrinsics: Rig | None = None,
    *,
    lags: bool = True,
) -> SolvedCalibration:
    """Calibrate all cameras of the takes, and align the world with the floor if one is visible.

    Args:
        takes: Takes of the board, all with the same cameras.
        board: The board's description.
        intrinsics: Cameras whose intrinsics are kept, or None to solve them.
        lags: Whether to solve a constant clock offset for each camera. It may be of any size in
            one take of imported footage, and up to about a frame otherwise.

    Raises:
        PolarrigError: If the board does not match its description, or its views do not determine
            the rig.
    """
    if has_half_turn_symmetry(board) and len(takes[0].views) > 1:
        raise PolarrigError(
            f"The board {board} looks the same upside down, so the cameras cannot number its "
            "corners consistently. Use a ChArUco board, or a checkerboard with one odd and one "
            "even side."
        )
    search = BoardSearch(board)
    observations = search.find_observations(takes)
    check_observations(observations, takes)
    is_footage = len(takes) == 1 and bool(takes[0].info.cameras_with_own_clock)
    if lags and is_footage and len(observations.cameras) > 1:
        cameras = _list_known_intrinsics(observations, intrinsics)
        observations = synchronize_board_take(search, takes[0], observations, cameras)
    initial_lenses = apply_recorded_lenses(takes[0], observations.cameras)
    solved = solve_rig(observations, intrinsics, lags=lags, initial_lenses=initial_lenses)
    rig, report = align_rig_to_floor(solved.rig, takes[-1], solved.board_centers), solved.report
    if rig.floor is None and rig.get_cameras_of_kind("depth"):
        report = report.with_note(
            "No plane in the depth images is clearly the floor, so the world is the first "
            "camera's frame. `annotate` and `export` find the floor and up from each subject."
        )
    return SolvedCalibration(rig, report)


def solve_rig(
    observations: BoardObservations,
    intrinsics: Rig | None = None,
    *,
    lags: bool = True,
    initial_lenses: Mapping[str, Camera] | None = None,
) -> SolvedCalibration:
    """Solve and validate a rig from detected corners, with the first camera as the world.

    `intrinsics`, `lags` and the errors are those of `calibrate_rig`. Without `intrinsics`, the
    cameras that `initial_lenses` names start from those lenses.
    """
    logger.info(
        "Solving %d cameras from %d frames", len(observations.cameras), len(observations.frames)
    )
    free = FreeParameters.POSES | FreeParameters.BOW
    if lags:
        free |= FreeParameters.LAGS
    if not (cameras := _list_known_intrinsics(observations, intrinsics)):
        free |= FreeParameters.LENSES
    initial = initialize_solution(observations, cameras, initial_lenses)
    solution = adjust_bundle(initial, observations, free)
    if (outliers := _find_outlier_frames(solution, observations)).any():
        observations = observations.select_frames(~outliers)
        solution = adjust_bundle(solution.select_frames(~outliers), observations, free)
    # Single views overestimate the tilt of a distant board, so check the solved poses too.
    for camera, visible in zip(solution.cameras, observations.visible.T, strict=True):
        require_varied_tilt(camera.name, solution.world_from_board[visible])
    check_board_depths(solution, observations)
    solution = fit_depth_corrections(solution, observations)

    logger.info("Cross-validating the calibration")
    report = cross_validate_solution(solution, observations, free)
    if outliers.any():
        report = report.with_note(
            f"Excluded as mistimed or misdetected: {outliers.sum()} of {len(outliers)} frames."
        )
    board_centers = (solution.world_from_board @ np.r_[observations.board.size_m / 2, 0, 1])[:, :3]
    return SolvedCalibration(Rig(_assign_devices(solution.cameras)), report, board_centers)


def _find_outlier_frames(solution: BundleSolution, observations: BoardObservations) -> BoolArray:
    """Return a mask of isolated frames with gross errors.

    Many outliers, or three consecutive ones, indicate a fault that validation must report. The
    mask is then all False.
    """
    errors_px = solution.compute_view_errors_px(observations)
    medians_px = np.nanmedian(errors_px, axis=0)
    thresholds_px = np.maximum(OUTLIER_MEDIAN_MULTIPLE * medians_px, MIN_OUTLIER_ERROR_PX)
    outliers = (errors_px > thresholds_px).any(axis=1)
    has_consecutive = (outliers[:-2] & outliers[1:-1] & outliers[2:]).any()
    return outliers & (outliers.mean() <= MAX_OUTLIER_FRACTION and not has_consecutive)


def _list_known_intrinsics(observations: BoardObservations, intrinsics: Rig | None) -> list[Camera]:
    cameras = observations.cameras
    return [_copy_intrinsics(c, intrinsics[c.name]) for c in cameras] if intrinsics else []


def _copy_intrinsics(camera: Camera, source: Camera) -> Camera:
    apply_image_size(source, camera.size, f"The footage of {camera.name}")  # Raises on a mismatch.
    return camera.with_lens(source)


def _assign_devices(cameras: Sequence[Camera]) -> tuple[Camera, ...]:
    """Assign each depth camera and its adjacent color camera to a device, named after the first."""
    devices = {}
    for depth, color in product(cameras, cameras):
        color_from_depth = color.camera_from_world @ depth.world_from_camera
        if (
            (depth.kind, color.kind) == ("depth", "color")
            and np.linalg.norm(color_from_depth[:3, 3]) < MAX_DEVICE_BASELINE_M
            and color_from_depth[2, 2] > np.cos(np.radians(MAX_DEVICE_ANGLE_DEG))
        ):
            stem = re.sub(r"[\W_]*depth$", "", depth.name)
            devices[depth.name] = devices[color.name] = stem or depth.name
    return tuple(replace(camera, device=devices.get(camera.name)) for camera in cameras)
