"""Tests of importing videos, image directories and keypoints, including invalid input."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from click.testing import CliRunner

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors
from polarrig.importers.pairing import match_paths_to_cameras
from polarrig.importers.rig_checks import _has_inverted_poses
from polarrig.importers.videos import import_videos
from polarrig.io.calibration_files import format_calibration_toml
from polarrig.io.file_references import compute_take_identity
from polarrig.io.openpose import open_keypoint_directories
from polarrig.io.video import VideoStream
from polarrig.study import Study
from polarrig_cli.main import main

SIZE = (96, 64)
NAMES = ("cam_1", "cam_2", "cam_10")


def render_frame_number(number, size=SIZE):
    """Encode `number` as eight binary stripes, with noise so that no frame compresses well."""
    bits = np.unpackbits(np.uint8([number % 256]))[None] * 200
    stripes = cv2.resize(bits, size, interpolation=cv2.INTER_NEAREST)[..., None]
    return stripes + np.random.default_rng(number).integers(40, size=(*size[::-1], 3), dtype="u1")


def decode_frame_number(image):
    return np.packbits(cv2.resize(image[..., 1], (8, 1), interpolation=cv2.INTER_AREA) > 120)[0]


def write_video(path, frames=range(12), size=SIZE, codec="h264", rotation=0, **container):
    with av.open(str(path), "w", options=container) as video:
        stream = video.add_stream(codec, 25, {"g": "7", "bf": "0" if codec == "mjpeg" else "2"})
        stream.cctx.width, stream.cctx.height = size
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if rotation:
            stream.set_display_rotation(rotation)
        for number in frames:
            frame = av.VideoFrame.from_ndarray(render_frame_number(number, size), format="bgr24")
            frame.pts, frame.time_base = number, Fraction(1, 25)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return path


def build_ring_cameras():
    cameras = []
    for name, angle in zip(NAMES, (0.3, 1.9, 3.8), strict=True):
        position = np.array([3 * np.cos(angle) + 1, 4 * np.sin(angle), 1.8])
        forward = normalize_vectors([1, 0, 1] - position)
        right = normalize_vectors(np.cross(forward, [0, 0, 1]))
        rotation = np.array([right, np.cross(forward, right), forward])
        matrix = np.array([[80.0, 0, 48], [0, 80, 32], [0, 0, 1]])
        cameras.append(
            Camera(
                name, "color", SIZE, matrix, make_rigid_transform(rotation, -rotation @ position)
            )
        )
    return cameras


class ImportScenario:
    """Three videos and their calibration, which a test can corrupt and then import."""

    def __init__(self, directory):
        self.study, self.directory = directory / "study", directory / "Walk é" / "videos"
        self.directory.mkdir(parents=True)
        self.videos = [write_video(self.directory / f"Cam{n:02}.MP4") for n in (10, 1, 2)]
        self.calibration = directory / "calibration.toml"
        self.write_calibration(build_ring_cameras())

    def write_calibration(self, cameras):
        self.calibration.write_text(format_calibration_toml(Rig(tuple(cameras))))

    def write_image_directories(self, numbers=range(1, 13)):
        self.videos = [self.directory / name for name in NAMES]
        for directory in self.videos:
            directory.mkdir()
            (directory / "._img1.png").write_text("AppleDouble metadata")
            for number in numbers:
                cv2.imencode(".png", render_frame_number(number))[1].tofile(
                    directory / f"img{number}_v2.PNG"
                )

    def write_keypoints(self, names, scale=1):
        for camera in NAMES:
            (directory := self.directory.parent / "pose" / f"{camera}_json").mkdir(parents=True)
            for value, name in enumerate(names):
                people = [{"pose_keypoints_2d": [(value + 10) * scale, 20 * scale, 0.9] * 18}]
                (directory / f"{name}_keypoints.json").write_text(json.dumps({"people": people}))
        return directory.parent

    def import_take(self, **options):
        info = import_videos(self.study, self.videos, self.calibration, **options)
        return Study.open(self.study).take(info.name)

    def assert_rejected(self, message, **options):
        with pytest.raises(PolarrigError, match=message):
            self.import_take(**options)
        assert not self.study.exists()


@pytest.fixture
def scenario(tmp_path):
    return ImportScenario(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        *((suffix, "h264") for suffix in ("mp4", "mkv", "mts", "avi")),
        *(("avi", "mjpeg"), ("avi", "mpeg4"), ("mov", "hevc")),
    ],
)
def test_every_frame_is_decoded_exactly_in_any_order(tmp_path, suffix, codec):
    video = VideoStream(write_video(tmp_path / f"video.{suffix}", range(40), codec=codec))
    np.testing.assert_allclose(video.times_ns, np.arange(40) * 40e6)
    assert not video.index.missing_duration_s
    order = [*range(40), *np.random.default_rng(0).integers(40, size=40)]
    assert [decode_frame_number(video.read(index)) for index in order] == order


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "mts"])
def test_corrupt_video_raises_only_polarrig_errors(tmp_path, suffix):
    video_bytes = np.fromfile(write_video(tmp_path / f"whole.{suffix}", range(30)), np.uint8)
    frames_read = 0
    for seed in range(12):
        rng, damaged = np.random.default_rng(seed), video_bytes.copy()
        damaged[rng.integers(len(video_bytes)) :][:200] = rng.integers(256)
        damaged.tofile(path := tmp_path / f"{seed}.{suffix}")
        video = VideoStream(path)
        for index in (*range(30), 20, 3):
            with suppress(PolarrigError):
                frames_read += video.read(index).ndim == 3
    assert frames_read > 12 * 20


def test_rotated_video_is_oriented_like_opencv(tmp_path):
    path = write_video(tmp_path / "video.mp4", rotation=-90)
    np.testing.assert_array_equal(VideoStream(path).read(0), cv2.VideoCapture(str(path)).read()[1])
    assert VideoStream(path).read(0).shape == (*SIZE, 3)


def test_command_infers_take_name_and_matches_videos_to_cameras(scenario, run_cli):
    output = run_cli(
        *("import", "videos", scenario.study, *scenario.videos),
        *("--calibration", scenario.calibration, "--gender", "female"),
    ).output
    assert "Imported Walk é: 12 frames at 25 fps" in output
    assert f"cam_10: {scenario.directory / 'Cam10.MP4'}" in output
    assert Study.open(scenario.study).get_subject("Walk é").gender == "female"


def test_short_cropped_and_frame_dropping_videos_stay_synchronized(scenario):
    write_video(scenario.videos[1], range(9), size=(88, 64))
    write_video(scenario.videos[2], [0, 1, 2, 3, 6, 7, 8, 9, 10, 11])
    take = scenario.import_take()
    assert len(take) == 12
    assert Study.open(scenario.study).rig(take.info)["cam_1"].size == (88, 64)
    assert take.image("cam_1", 10) is None and take.image("cam_2", 4) is None
    assert [decode_frame_number(take.image(name, 7).pixels) for name in NAMES] == [7, 7, 7]


def test_missing_or_corrupt_image_affects_only_its_frame(scenario):
    scenario.write_image_directories()
    (scenario.videos[0] / "img1_v2.PNG").unlink()
    (scenario.videos[1] / "img5_v2.PNG").unlink()
    (scenario.videos[2] / "img6_v2.PNG").write_bytes(b"")
    scenario.videos = [scenario.directory / name for name in reversed(NAMES)]
    take = scenario.import_take(fps=50)
    assert (len(take), take.fps) == (12, 50)
    assert not any(take.image(name, frame) for name, frame in zip(NAMES, (0, 4, 5), strict=True))
    assert [decode_frame_number(take.image(name, 9).pixels) for name in NAMES] == [10, 10, 10]


@pytest.mark.parametrize(
    ("numbers", "first"), [(range(12), 0), (range(1, 13), 0), (range(4, 9), 4)]
)
def test_keypoint_files_may_start_at_0_or_1_and_cover_a_subrange(scenario, numbers, first):
    take = scenario.import_take(
        keypoints=scenario.write_keypoints([f"video_{n:012}" for n in numbers])
    )
    directory = open_keypoint_directories(take.info)["cam_10"]
    assert directory.read_keypoints(first + 2)[0, 0, 0] == 12
    assert directory.read_keypoints(12).shape == (0, 25, 3)


def test_keypoints_of_alternate_frames_keep_their_frame_numbers(scenario):
    take = scenario.import_take(
        keypoints=scenario.write_keypoints([f"video_{n:012}" for n in (0, 2, 4)])
    )
    directory = open_keypoint_directories(take.info)["cam_1"]
    assert [len(directory.read_keypoints(index)) for index in range(6)] == [1, 0, 1, 0, 1, 0]


def test_keypoints_of_images_are_matched_by_name(scenario):
    scenario.write_image_directories(range(4001, 4007))
    take = scenario.import_take(keypoints=scenario.write_keypoints(["img4002_v2", "img4005_v2"]))
    directory = open_keypoint_directories(take.info)["cam_2"]
    assert [len(directory.read_keypoints(index)) for index in range(6)] == [0, 1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("count", "scale", "message"),
    [(30, 1, "reaches frame 29"), (9, 0.01, "not pixels"), (9, 9, "not pixels")],
)
def test_keypoints_of_other_footage_are_rejected(scenario, count, scale, message):
    scenario.assert_rejected(message, keypoints=scenario.write_keypoints(range(count), scale))


@pytest.mark.parametrize(
    ("suffix", "options"),
    [("mp4", {}), ("mp4", {"movflags": "faststart"}), ("mkv", {}), ("avi", {})],
)
def test_truncated_video_is_rejected(scenario, suffix, options):
    path = scenario.videos[1] = write_video(
        scenario.directory / f"cam1.{suffix}", range(60), **options
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    scenario.assert_rejected("truncated")


def test_missing_duplicate_resized_and_invalid_videos_are_rejected(scenario):
    first, *others = scenario.videos
    scenario.videos = [scenario.directory / "cam10.avi", *others]
    scenario.assert_rejected("There is no video")
    scenario.videos[0].write_text(f"ffconcat version 1.0\nfile {first.name}\n")
    scenario.assert_rejected("is no video")
    write_video(scenario.videos[0], size=(48, 32))
    scenario.assert_rejected("is 48x32, but camera cam_10 was calibrated at 96x64")
    scenario.videos = [others[0], *others]
    scenario.assert_rejected("Pass each path once")


def test_cameras_without_footage_are_omitted_only_on_request(scenario):
    scenario.videos.pop(1)
    scenario.assert_rejected("do not match.*--some-cameras")
    assert list(scenario.import_take(some_cameras=True).views) == ["cam_2", "cam_10"]


@pytest.mark.parametrize(("scale", "message"), [(1000, "unit"), (100, "unit"), (0.001, "unit")])
def test_calibration_in_wrong_unit_is_rejected(scenario, scale, message):
    poses = [
        make_rigid_transform(
            camera.camera_from_world[:3, :3], scale * camera.camera_from_world[:3, 3]
        )
        for camera in build_ring_cameras()
    ]
    scenario.write_calibration(
        replace(camera, camera_from_world=pose)
        for camera, pose in zip(build_ring_cameras(), poses, strict=True)
    )
    scenario.assert_rejected(message)
    if name := {1000: "mm", 100: "cm"}.get(scale):
        info = scenario.import_take(calibration_unit=name).info
        for imported, expected in zip(
            Study.open(scenario.study).rig(info), build_ring_cameras(), strict=True
        ):
            np.testing.assert_allclose(imported.position, expected.position, atol=1e-6)


@pytest.mark.parametrize("roll_deg", [90, -90, 180])
@pytest.mark.parametrize("world_pitch_deg", [0, 90, -90])
def test_rolled_cameras_are_not_taken_for_inverted(roll_deg, world_pitch_deg):
    roll = make_rigid_transform(np.radians([0, 0, roll_deg]), np.zeros(3))
    old_from_new = make_rigid_transform(np.radians([world_pitch_deg, 0, 0]), np.zeros(3))
    cameras = tuple(
        replace(camera, camera_from_world=roll @ camera.camera_from_world @ old_from_new)
        for camera in build_ring_cameras()
    )
    assert not _has_inverted_poses(Rig(cameras))


def test_inverted_calibration_is_rejected(scenario):
    scenario.write_calibration(
        replace(camera, camera_from_world=camera.world_from_camera)
        for camera in build_ring_cameras()
    )
    scenario.assert_rejected("inverted")


@pytest.mark.parametrize("unrelated_file", ["img5_v2 - Copy.PNG", "background.png", "img5_v2.jpg"])
def test_unrelated_image_file_is_reported(scenario, unrelated_file):
    scenario.write_image_directories()
    shutil.copy(scenario.videos[1] / "img5_v2.PNG", scenario.videos[1] / unrelated_file)
    scenario.assert_rejected(f"{unrelated_file} does not fit")


def test_unrelated_keypoint_file_is_reported(scenario):
    directory = scenario.write_keypoints(
        [*(f"video_{n:012}" for n in range(12)), "video_000000000003 (1)"]
    )
    scenario.assert_rejected(r"\(1\)_keypoints.json does not fit", keypoints=directory)


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("io.video.MAX_FRAMES", "over 2 frames"),
        ("io.video.MAX_SIDE_PX", "over 2 pixels"),
        ("io.footage.MAX_FRAMES", "over 2 files"),
        ("importers.pairing.MAX_CAMERAS", "at most 2 cameras"),
    ],
)
def test_footage_exceeding_a_limit_is_rejected(scenario, monkeypatch, limit, message):
    monkeypatch.setattr(f"polarrig.{limit}", 2)
    scenario.videos = [scenario.directory]
    scenario.assert_rejected(message)


def test_frame_limit_applies_to_video_without_frame_count(tmp_path, monkeypatch):
    monkeypatch.setattr("polarrig.io.video.MAX_FRAMES", 11)
    with pytest.raises(PolarrigError, match="over 11 frames"):
        VideoStream(write_video(tmp_path / "video.mts")).read(0)


def test_name_of_uncollected_recording_is_rejected(scenario):
    study = Study.open_or_create(scenario.study)
    study.get_take_directory("walk").mkdir(parents=True)
    (study.get_take_directory("walk") / "recording.json").write_text("{}")
    with pytest.raises(PolarrigError, match="waits for `polarrig collect`"):
        scenario.import_take(take="walk")
    assert not study.take_names()


def test_unencodable_names_do_not_crash(scenario):
    scenario.assert_rejected("another encoding", take="caf\udce9")
    arguments = [
        "import",
        "videos",
        scenario.study,
        scenario.directory,
        "--calibration",
        scenario.calibration,
    ]
    result = CliRunner(charset="cp1252").invoke(main, [*map(str, arguments), "--take", "歩"])
    assert result.exit_code == 0 and r"Imported \u6b69" in result.output


@pytest.mark.parametrize("images", [False, True])
def test_study_copied_with_footage_reads_the_copy(tmp_path, images):
    scenario = ImportScenario(tmp_path / "laptop")
    if images:
        scenario.write_image_directories(range(12))
    info = scenario.import_take(keypoints=scenario.write_keypoints(range(12))).info
    before = compute_take_identity(info)
    shutil.copytree(tmp_path / "laptop", tmp_path / "cluster", copy_function=shutil.copy)
    shutil.rmtree(tmp_path / "laptop")
    take = Study.open(tmp_path / "cluster/study").take(info.name)
    assert decode_frame_number(take.image("cam_2", 7).pixels) == 7
    assert open_keypoint_directories(take.info)["cam_2"].read_keypoints(3)[0, 0, 0] == 13
    assert compute_take_identity(take.info) == before


def test_moved_study_ignores_different_footage_with_same_name(tmp_path):
    monday, tuesday = ImportScenario(tmp_path / "monday"), ImportScenario(tmp_path / "tuesday")
    for video in tuesday.videos:
        write_video(video, range(100, 112))
    name = monday.import_take().info.name
    take = Study.open(monday.study.rename(tuesday.study)).take(name)
    assert decode_frame_number(take.image("cam_2", 7).pixels) == 7


@pytest.mark.parametrize("has_links", [True, False])
def test_repeated_import_relinks_moved_footage(scenario, tmp_path, run_cli, has_links):
    info = scenario.import_take().info
    study, before = Study.open(scenario.study), compute_take_identity(info)
    if not has_links:
        study.write_take_info(info.model_copy(update={"file_references": {}}))
    directory = scenario.directory.rename(tmp_path / "archive")
    with pytest.raises(PolarrigError, match="repeat its import"):
        study.take(info.name).image("cam_2", 7)
    assert not has_links or compute_take_identity(study.read_take_info(info.name)) == before

    arguments = (
        "import",
        "videos",
        scenario.study,
        directory,
        "--calibration",
        scenario.calibration,
    )
    assert "Relinked" in run_cli(*arguments, "--take", info.name).output
    assert decode_frame_number(study.take(info.name).image("cam_2", 7).pixels) == 7
    assert compute_take_identity(study.read_take_info(info.name)) == before


def test_different_footage_or_calibration_does_not_replace_take(scenario, tmp_path):
    scenario.import_take()
    other = ImportScenario(tmp_path / "other")
    write_video(other.videos[0], range(100, 112))
    with pytest.raises(PolarrigError, match="different footage"):
        import_videos(scenario.study, other.videos, scenario.calibration)
    scenario.write_calibration(
        replace(camera, distortion=np.full(5, 0.01)) for camera in build_ring_cameras()
    )
    with pytest.raises(PolarrigError, match="different calibration"):
        scenario.import_take()


def test_overwritten_footage_changes_take_identity(scenario):
    before = compute_take_identity(info := scenario.import_take().info)
    write_video(scenario.videos[0], range(100, 112))
    assert compute_take_identity(info) != before


def test_concurrent_imports_keep_their_calibrations(scenario, tmp_path):
    def import_take(number):
        cameras = tuple(
            replace(camera, distortion=np.full(5, number / 100)) for camera in build_ring_cameras()
        )
        (path := tmp_path / f"{number}.toml").write_text(format_calibration_toml(Rig(cameras)))
        return import_videos(scenario.study, scenario.videos, path, take=f"take{number}")

    with ThreadPoolExecutor(6) as pool:
        infos = list(pool.map(import_take, range(6)))
    study = Study.open(scenario.study)
    assert [study.rig(info)["cam_1"].distortion[0] for info in infos] == [n / 100 for n in range(6)]
    assert len(study.settings.subjects) == 6


def test_conflict_with_study_changes_nothing(scenario):
    scenario.import_take(subject="Ann", gender="female")
    before = {path: path.read_bytes() for path in scenario.study.rglob("*.*") if path.is_file()}
    conflicts = {"different options": {"fps": 50}, "as female": {"take": "b", "gender": "male"}}
    for message, options in conflicts.items():
        with pytest.raises(PolarrigError, match=message):
            scenario.import_take(subject="Ann", **options)
    assert before == {
        path: path.read_bytes() for path in scenario.study.rglob("*.*") if path.is_file()
    }


@pytest.mark.parametrize(
    ("cameras", "files", "expected"),
    [
        ("left right", "z_left a_right", "z_left a_right"),
        ("1 2 3", "take3_cam2 take3_cam3 take3_cam1", "take3_cam1 take3_cam2 take3_cam3"),
        ("cam_0 cam_1 cam_2", "cam3 cam1 cam2", "cam1 cam2 cam3"),
        ("int_cam01_img int_cam02_img", "v2 v1", "v1 v2"),
        ("a b c", "GX10 GX9 GX11", "GX9 GX10 GX11"),
        ("cam1 cam2", "cam2/video cam1/video", "cam1/video cam2/video"),
        ("cam1 cam2 cam3", "cam1 cam3 cam4", None),
        ("cam1 cam2", "cam1 cam2 cam3", None),
        ("left right back", "v1 v2 v3", None),
    ],
)
def test_paths_match_by_name_then_by_order_but_never_partially(tmp_path, cameras, files, expected):
    def build_paths(names):
        return [tmp_path / f"{name}.mp4" for name in names.split()]

    if expected is None:
        with pytest.raises(PolarrigError, match="do not match"):
            match_paths_to_cameras(cameras.split(), build_paths(files))
    else:
        matches = match_paths_to_cameras(cameras.split(), build_paths(files))
        assert matches == dict(zip(cameras.split(), build_paths(expected), strict=True))


def test_real_footage_imports_with_body_25b_keypoints(real_data, tmp_path):
    directory = real_data / "pose2sim"
    arguments = (
        tmp_path / "study",
        [directory / "balancing/videos"],
        directory / "calibration/Calib_qualisys.toml",
    )
    with pytest.raises(PolarrigError, match="laid out as BODY_25B, not as BODY_25"):
        import_videos(*arguments, keypoints=directory / "balancing/pose", keypoint_layout="BODY_25")
    info = import_videos(*arguments, keypoints=directory / "balancing/pose")
    assert (info.name, info.keypoint_layout) == ("balancing", "BODY_25B")
    assert len(Study.open(arguments[0]).take(info.name)) == 100
