"""Calibration of footage and of studies, through the command line and the workflows."""

from dataclasses import replace
from pathlib import Path
from shutil import copytree

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from benchmarks.calibration import compute_camera_errors
from calibration.board_takes import find_newest_board_take
from calibration.solve import calibrate_rig
from calibration.workflows import calibrate_study, calibrate_videos, open_footage_as_take
from capture.storage.take_log import TakeLog
from polarrig.board import CalibrationBoard
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.recording import RecordingWriter
from polarrig.study import Study
from polarrig.take import ClockCorrection, FootageSource, RecordedSource, TakeInfo
from simulation.board import simulate_board
from simulation.conditions import Conditions

BOARD = CalibrationBoard.from_string("charuco:7x5:50:37.5:DICT_4X4_50")
CALISCOPE_BOARD = "charuco:4x5:54:40.5:DICT_4X4_1000"
MATRIX = np.array([[500, 0, 243], [0, 500, 178], [0, 0, 1.0]])
RIG = Rig(
    tuple(
        Camera(
            name,
            "color",
            (480, 360),
            MATRIX,
            make_rigid_transform(np.array([0, yaw_rad, 0]), [0, 0, 0.9]),
        )
        for name, yaw_rad in (("cam2", -0.25), ("cam10", 0.25))
    )
)


@pytest.fixture(scope="module")
def original_footage(tmp_path_factory, render_board):
    directory, rng = tmp_path_factory.mktemp("footage é"), np.random.default_rng(0)
    for frame in range(10):
        pose = make_rigid_transform(rng.normal(0, 0.25, 3), rng.normal(0, 0.06, 3))
        pose = pose @ make_rigid_transform(np.eye(3), np.r_[-BOARD.size_m / 2, 0])
        for camera in RIG:
            (directory / camera.name).mkdir(exist_ok=True)
            cv2.imwrite(directory / camera.name / f"{frame}.png", render_board(BOARD, camera, pose))
    return directory


@pytest.fixture
def camera_directories(original_footage, tmp_path):
    return sorted(copytree(original_footage, tmp_path / "in").iterdir())


@pytest.fixture
def run_rejected(run_cli, camera_directories, tmp_path):
    """Run a calibration that must fail and leave the output file unchanged. Return its output."""

    def run(*options, board=BOARD):
        (output_path := tmp_path / "rig.toml").write_text("earlier")
        arguments = (
            "calibrate",
            "videos",
            *camera_directories,
            "--board",
            board,
            "--out",
            output_path,
            *options,
        )
        result = run_cli(*arguments, status=1)
        assert output_path.read_text() == "earlier"
        return result.output

    return run


def test_calibration_from_image_directories(run_cli, camera_directories, tmp_path):
    output_path = tmp_path / "rig.toml"
    arguments = (
        "calibrate",
        "videos",
        camera_directories[0].parent,
        "--board",
        BOARD,
        "--out",
        output_path,
    )
    assert "Passed" in run_cli(*arguments).output
    a, b = read_calibration(output_path)
    assert (a.name, b.name) == ("cam2", "cam10")
    assert a.focal_px == pytest.approx(500, abs=1.5)
    assert np.linalg.norm(a.position - b.position) == pytest.approx(1.8 * np.sin(0.25), abs=1e-3)
    assert cv2.imread(tmp_path / "rig.verdict.png").std() > 5


def test_mirrored_images_are_rejected(run_rejected, camera_directories):
    for path in camera_directories[0].iterdir():
        cv2.imwrite(path, cv2.flip(cv2.imread(path), 1))
    assert "images of cam10 are mirrored" in run_rejected()


def test_too_few_views_are_rejected(run_rejected, camera_directories):
    for path in sorted(camera_directories[1].iterdir())[3:]:
        path.unlink()
    assert f"Too few views of the board {BOARD} in cam2 (3)" in run_rejected()


@pytest.mark.parametrize(
    ("board", "message"),
    [
        ("charuco:5x7:50:37.5:DICT_4X4_50", "looks like charuco:7x5"),
        ("charuco:7x5:50:37.5:DICT_5X5_50", "looks like charuco:7x5:50:37.5:DICT_4X4"),
        ("charuco:7x5:50:30:DICT_4X4_50", "of a square, not 60%"),
        ("checkerboard:6x4:50", "same upside down"),
    ],
)
def test_a_wrong_board_description_is_rejected(run_rejected, board, message):
    assert message in run_rejected(board=board)


def test_wrong_intrinsics_fail_validation(run_rejected, tmp_path):
    wrong = Rig(tuple(replace(c, matrix=MATRIX + np.diag([150, 150, 0])) for c in RIG))
    (path := tmp_path / "lenses.toml").write_text(format_calibration_toml(wrong))
    assert "Check that --intrinsics" in run_rejected("--intrinsics", path)


def test_a_study_adopts_the_calibration_of_its_board_take(run_cli, tmp_path):
    true_rig = simulate_board(tmp_path, seed=5, frames=45, conditions=Conditions(kinects=1))
    assert "Adopted calibration v1 from board" in run_cli("calibrate", tmp_path).output
    study = Study.open(tmp_path)
    rig = study.rig(study.read_take_info("board"))
    position_mm, _, _, offset_mm, *_ = compute_camera_errors(true_rig, rig).values()
    assert position_mm < 3 and offset_mm < 2
    for camera in rig:
        assert camera.position[2] == pytest.approx(true_rig[camera.name].position[2], abs=0.005)


def test_a_board_take_without_frames_is_rejected(tmp_path):
    with pytest.raises(PolarrigError, match="frames=0"):
        simulate_board(tmp_path, frames=0)


def test_the_newest_board_take_is_the_last_recorded_not_the_last_copied(tmp_path):
    study = Study.open_or_create(tmp_path)
    for name, day in (("a", 3), ("b", 1), ("c", 2)):
        with RecordingWriter(study.get_take_directory(name) / "node-1.mcap") as writer:
            writer.write_sample("cam", "color", day * 86_400 * 10**9, np.zeros((8, 8, 3), np.uint8))
        study.add_take(
            TakeInfo(
                name=name, subject="", purpose="board", calibration=None, source=RecordedSource()
            )
        )
    assert find_newest_board_take(study) == "a"


def add_take(study, name, camera_directories, purpose="subject", calibration=None):
    source = FootageSource(
        paths={directory.name: str(directory) for directory in camera_directories}
    )
    study.add_take(
        TakeInfo(name=name, subject="s", purpose=purpose, calibration=calibration, source=source)
    )


def write_take_log(study, name, hour, **values):
    """Write the `recording.json` of a real take that started at `hour`."""
    log = TakeLog.load(Path(__file__).parents[1] / "stored/v1/study/takes/walk/recording.json")
    interval = log.interval.model_copy(update={"start_ns": hour * 3600 * 10**9})
    log.copy_with(name=name, interval=interval, simulated=False, **values).save_to_study(study)


def test_a_later_calibration_does_not_apply_to_earlier_takes(run_cli, camera_directories, tmp_path):
    study = Study.open_or_create(tmp_path / "study")
    study.add_calibration(RIG)  # As after an import, which does not calibrate the study's rig.
    add_take(study, "walk", camera_directories)
    add_take(study, "monday", camera_directories, "board")
    run_cli("calibrate", study.root, "monday", "--board", BOARD)
    add_take(study, "tuesday", camera_directories[::-1], "board")
    run_cli("calibrate", study.root, "tuesday", "--board", BOARD)
    study = Study.open(study.root)
    assert study.settings.calibration == "v3"
    assert study.get_calibration_name(study.read_take_info("walk")) == "v2"


def test_an_older_board_take_does_not_replace_an_uncollected_one(
    run_cli, camera_directories, tmp_path
):
    study = Study.open_or_create(tmp_path / "study")
    add_take(study, "board", camera_directories, "board")
    write_take_log(study, "board-2", 9, purpose="board", collected=False)
    assert "polarrig collect" in run_cli("calibrate", study.root, "--board", BOARD, status=1).output
    for takes in ([], ["board", "board-2"]):
        with pytest.raises(PolarrigError, match="board-2 is not in the study yet"):
            calibrate_study(study, takes, board=str(BOARD))
    assert Study.open(study.root).settings.calibration is None
    assert calibrate_study(study, ["board"], board=str(BOARD)).board_takes == ("board",)


def test_takes_between_the_board_take_and_its_calibration_are_listed(
    run_cli, camera_directories, tmp_path
):
    study = Study.open_or_create(tmp_path / "study")
    study.add_calibration(RIG)
    for hour, name in enumerate(["early", "board", "late"]):
        purpose = "board" if name == "board" else "subject"
        add_take(study, name, camera_directories, purpose, "v1")
        write_take_log(study, name, hour, purpose=purpose, calibration="v1")
    output = run_cli("calibrate", study.root, "--board", BOARD).output
    assert 'late = "v2"' in output and "early" not in output
    assert calibrate_study(study, board=str(BOARD)).takes_with_older_calibration == ("late",)


def test_the_study_settings_file_is_not_overwritten(run_cli, camera_directories, tmp_path):
    path = Study.open_or_create(tmp_path / "study").settings_path
    run_cli("calibrate", "videos", *camera_directories, "--board", BOARD, "--out", path, status=1)
    assert "matrix" not in path.read_text()


@pytest.mark.parametrize(
    ("command_line", "subcommand"),
    [("a.mp4 b.mp4 --out=rig.toml", "videos"), ("study polarization --dark a.png", "polarization")],
)
def test_a_missing_or_misplaced_subcommand_is_named(run_cli, command_line, subcommand):
    assert (
        f"`polarrig calibrate {subcommand}`"
        in run_cli("calibrate", *command_line.split(), status=2).output
    )


def test_a_study_without_a_board_take_is_rejected(run_cli, tmp_path):
    Study.open_or_create(tmp_path)
    assert "no take of a board" in run_cli("calibrate", tmp_path, status=1).output


def test_real_videos_agree_with_caliscope(real_data, tmp_path):
    videos, reference_path = (
        (real_data / "caliscope").glob("*.mp4"),
        real_data / "caliscope/camera_array.toml",
    )
    result = calibrate_videos(
        list(videos), CALISCOPE_BOARD, tmp_path / "rig.toml", intrinsics=reference_path
    )
    actual, expected = (
        pdist([c.position for c in rig]) for rig in (result.rig, read_calibration(reference_path))
    )
    np.testing.assert_allclose(actual, expected, atol=0.015)
    assert np.nanmedian(np.abs(result.verdict.size_errors_mm)) < 0.6


def test_real_checkerboard_photographs_agree_with_pose2sim(real_data, tmp_path):
    directory = real_data / "pose2sim/calibration"
    photographs = [directory / "intrinsics/int_cam01_img", directory / "intrinsics/int_cam04_img"]
    result = calibrate_videos(
        photographs, "checkerboard:4x7:60", tmp_path / "a.toml", lenses_only=True
    )
    reference = read_calibration(directory / "Calib_scene.toml")
    for camera_report in result.verdict.cameras:
        assert camera_report.rms_error_px < 0.5
        assert camera_report.camera.focal_px == pytest.approx(
            reference[camera_report.camera.name].focal_px, rel=0.03
        )


def test_real_videos_are_calibrated_with_any_time_offsets(real_data):
    directory = real_data / "caliscope"
    take = open_footage_as_take({path.stem: path for path in sorted(directory.glob("*.mp4"))})
    assert take.info.source.timestamp_table == str(directory / "timestamps.csv")
    take = take.with_clocks({"cam_2": ClockCorrection(-3.0)})
    report = calibrate_rig([take], CalibrationBoard.from_string(CALISCOPE_BOARD)).report
    lags_s = np.array([camera.lag_s for camera in report.cameras])
    np.testing.assert_allclose(lags_s - lags_s[0], [0, -0.125, 3.025, 0.025], atol=0.02)
    assert not report.failures and max(camera.rms_error_mm for camera in report.cameras) < 1.5
