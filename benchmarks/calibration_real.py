"""Calibration on real footage, against Caliscope's own result, aniposelib and Pose2Sim's lenses.

Every rig is evaluated on the same corners, which OpenCV's ChArUco detector finds and aniposelib
triangulates. The evaluation is therefore independent of polarrig's detector and solver.
"""

import io
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from aniposelib.boards import CharucoBoard
from aniposelib.cameras import CameraGroup
from scipy.interpolate import make_interp_spline
from scipy.optimize import minimize
from scipy.spatial.distance import pdist

from benchmarks.common import get_real_data_directory
from calibration.solve import solve_rig
from calibration.target.search import BoardSearch
from calibration.workflows import calibrate_videos, open_footage_as_take
from polarrig.board import CalibrationBoard
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.utils.arrays import FloatArray, ImageArray

CALISCOPE_BOARD = "charuco:4x5:54:40.5:DICT_4X4_1000"
CORNER_COUNT = 12
FOLD_COUNT = 4

type CornerErrors = tuple[FloatArray, FloatArray]
"""Reprojection errors in pixels, and errors of the distances between corners in millimetres."""


class InvertedCharucoBoard(CharucoBoard):
    """Caliscope's white-on-black board. aniposelib itself detects only black on white."""

    def __init__(self) -> None:
        super().__init__(4, 5, 0.054, 0.0405, marker_bits=4, dict_size=1000)

    def detect_image(self, image: ImageArray, camera: Any = None) -> Any:
        return super().detect_image(255 - image)


def convert_to_camera_group(rig: Rig) -> CameraGroup:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rig.toml")
        path.write_text(format_calibration_toml(rig))
        return CameraGroup.load(str(path))


def detect_reference_corners(videos: list[Path]) -> FloatArray:
    """Detect corners with OpenCV's default settings, shape (cameras, frames, corners, 2)."""
    detector = cv2.aruco.CharucoDetector(InvertedCharucoBoard().board)

    def detect_in_video(path: Path) -> Iterator[FloatArray]:
        video = cv2.VideoCapture(str(path))
        while (image := video.read()[1]) is not None:
            pixels, corner_ids, _, _ = detector.detectBoard(255 - image)
            corners = np.full((CORNER_COUNT, 2), np.nan)
            if pixels is not None:
                corners[corner_ids.ravel()] = pixels.reshape(-1, 2)
            yield corners

    return np.array([list(detect_in_video(path)) for path in videos])


def compute_corner_errors(camera_group: CameraGroup, corners: FloatArray) -> CornerErrors:
    pixels = corners.reshape(len(corners), -1, 2)
    points = np.array(camera_group.triangulate(pixels))
    errors_px = np.linalg.norm(camera_group.reprojection_error(points, pixels), axis=-1)
    distances_m = np.array([pdist(frame) for frame in points.reshape(-1, CORNER_COUNT, 3)])
    expected_m = pdist(CalibrationBoard.from_string(CALISCOPE_BOARD).corners)
    return errors_px.ravel(), 1000 * (distances_m - expected_m).ravel()


def synchronize_corners(camera_group: CameraGroup, corners: FloatArray) -> FloatArray:
    """Interpolate the corners at the time offsets that give this rig its least mean error."""
    frames = np.arange(corners.shape[1])

    def shift_corners(offsets: FloatArray) -> FloatArray:
        shifted = (
            make_interp_spline(frames, pixels, k=1, check_finite=False)(frames - offset)
            for pixels, offset in zip(corners[1:], offsets, strict=True)
        )
        return np.array([corners[0], *shifted])

    def compute_mean_error_px(offsets: FloatArray) -> float:
        return float(np.nanmean(compute_corner_errors(camera_group, shift_corners(offsets))[0]))

    simplex = 0.01 - 0.5 * np.eye(len(corners), len(corners) - 1)
    options = {"initial_simplex": simplex, "xatol": 0.01, "fatol": 1e-3}
    return shift_corners(
        minimize(compute_mean_error_px, simplex[0], method="Nelder-Mead", options=options).x
    )


def print_corner_errors(name: str, *folds: CornerErrors) -> None:
    px, mm = (np.concatenate(errors) for errors in zip(*folds, strict=True))
    print(
        f"  {name:11} reprojection median {np.nanmedian(px):.3f}, mean {np.nanmean(px):.3f}, "
        f"RMS {np.sqrt(np.nanmean(px**2)):.3f} px; board size median "
        f"{np.nanmedian(np.abs(mm)):.2f}, RMS {np.sqrt(np.nanmean(mm**2)):.2f} mm"
    )


def call_and_print_time[T](name: str, function: Callable[[], T]) -> T:
    start_wall_s, start_cpu_s = time.perf_counter(), time.process_time()
    with redirect_stdout(io.StringIO()):
        result = function()
    cpu_s, wall_s = time.process_time() - start_cpu_s, time.perf_counter() - start_wall_s
    print(f"  {name:11} {cpu_s:.1f} s CPU, {wall_s:.1f} s")
    return result


def benchmark_extrinsics(directory: Path, output_path: Path) -> None:
    """Calibrate Caliscope's four videos with its own lens parameters."""
    videos, reference_path = sorted(directory.glob("*.mp4")), directory / "camera_array.toml"
    reference_rig, corners = read_calibration(reference_path), detect_reference_corners(videos)
    options = {"init_intrinsics": False, "only_extrinsics": True, "verbose": False}
    np.random.seed(0)  # noqa: NPY002  aniposelib samples from the global generator.

    print("From videos to result (target: twice as fast as aniposelib)")
    result = call_and_print_time(
        "polarrig",
        lambda: calibrate_videos(videos, CALISCOPE_BOARD, output_path, intrinsics=reference_path),
    )
    anipose_group = convert_to_camera_group(reference_rig)
    video_lists = [[str(path)] for path in videos]
    _, detections_by_camera = call_and_print_time(
        "aniposelib",
        lambda: anipose_group.calibrate_videos(video_lists, InvertedCharucoBoard(), **options),
    )

    no_lags = calibrate_videos(
        videos, CALISCOPE_BOARD, output_path, intrinsics=reference_path, lags=False
    )
    camera_groups = {
        "polarrig": convert_to_camera_group(result.rig),
        "--no-lags": convert_to_camera_group(no_lags.rig),
        "Caliscope": convert_to_camera_group(reference_rig),
        "aniposelib": anipose_group,
    }
    print("All frames, at each rig's best time offsets (target: no worse than Caliscope)")
    for name, group in camera_groups.items():
        print_corner_errors(name, compute_corner_errors(group, synchronize_corners(group, corners)))
    print("All frames, as if those of one index were simultaneous")
    for name, group in camera_groups.items():
        print_corner_errors(name, compute_corner_errors(group, corners))
    early_view = np.argmin([camera.lag_s for camera in result.verdict.cameras])
    print(f"The same without {videos[early_view].stem}, which runs early")
    other_corners = corners.copy()
    other_corners[early_view] = np.nan
    for name, group in camera_groups.items():
        print_corner_errors(name, compute_corner_errors(group, other_corners))

    print(f"{FOLD_COUNT} held-out blocks of frames, same lenses (target: no worse than aniposelib)")
    take = open_footage_as_take({path.stem: path for path in videos})
    observations = BoardSearch(CalibrationBoard.from_string(CALISCOPE_BOARD)).find_observations(
        [take]
    )
    is_board_visible = np.isfinite(corners[..., 0]).sum(axis=2) >= 6
    usable_frames = np.flatnonzero(is_board_visible.sum(axis=0) >= 2)
    polarrig_errors, anipose_errors = [], []
    for test_frames in np.array_split(usable_frames, FOLD_COUNT):
        test_corners = corners[:, test_frames]
        training = observations.select_frames(~np.isin(observations.frames, test_frames))
        rig = solve_rig(training, reference_rig, lags=False).rig
        polarrig_errors.append(compute_corner_errors(convert_to_camera_group(rig), test_corners))
        training_rows = [
            [row for row in rows if row["framenum"][1] not in test_frames]
            for rows in deepcopy(detections_by_camera)
        ]
        anipose_group = convert_to_camera_group(reference_rig)
        with redirect_stdout(io.StringIO()):
            anipose_group.calibrate_rows(training_rows, InvertedCharucoBoard(), **options)
        anipose_errors.append(compute_corner_errors(anipose_group, test_corners))
    print_corner_errors("polarrig", *polarrig_errors)
    print_corner_errors("aniposelib", *anipose_errors)


def benchmark_intrinsics(directory: Path, output_path: Path) -> None:
    """Calibrate the lenses from Pose2Sim's checkerboard photographs."""
    print("Checkerboard photographs (targets: under 0.5 px, focal length within 3% of Pose2Sim's)")
    inputs = sorted((directory / "intrinsics").iterdir())
    result = calibrate_videos(inputs, "checkerboard:4x7:60", output_path, lenses_only=True)
    reference_rig = read_calibration(directory / "Calib_scene.toml")
    for report in result.verdict.cameras:
        focal_error = report.camera.focal_px / reference_rig[report.camera.name].focal_px - 1
        print(
            f"  {report.camera.name}: {report.view_count} views, "
            f"{report.rms_error_px:.2f} px held out, {focal_error:+.2%}"
        )


def main() -> None:
    data_directory = get_real_data_directory()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_extrinsics(data_directory / "caliscope", Path(directory, "rig.toml"))
        benchmark_intrinsics(
            data_directory / "pose2sim/calibration", Path(directory, "lenses.toml")
        )


if __name__ == "__main__":
    main()
