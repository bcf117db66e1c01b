"""`import rgbd` on Matroska and RealSense recordings."""

import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from polarrig import Study, annotate, import_rgbd, load_labels
from polarrig.errors import InputUnavailable, PolarrigError, UnreadableImage
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import transform_points
from polarrig.io.calibration_files import format_calibration_toml
from polarrig.take import ClockCorrection
from simulation.conditions import Conditions
from simulation.sensors.rig import build_phspd_rig
from simulation.simulate import simulate
from simulation.truth import load_truth
from tests.polarrig.importers.rgbd_files import (
    ArrayStream,
    convert_take_to_matroska,
    write_matroska,
    write_ros1_recording,
    write_ros2_recording,
)

RIG = Rig(tuple(c.with_scale(0.125).with_crop(0, 0, 64, 48) for c in build_phspd_rig(2)))
TIMES_NS = 10**6 * np.array([0, 33, 67, 133, 167])
WALL_CLOCK_NS = 1_700_000_000 * 10**9


def make_streams(start_ns=0):
    """Return streams with a dropped frame, in which depth is exposed 5 ms after color."""
    colors = [np.full((48, 64, 3), (200, 40 * index, 20), np.uint8) for index in range(5)]
    depths = list(4 * np.random.default_rng(0).integers(0, 2000, (5, 48, 64), np.uint16))
    return {
        "COLOR": ArrayStream(start_ns + TIMES_NS, colors),
        "DEPTH": ArrayStream(start_ns + TIMES_NS + 5 * 10**6, depths),
    }


def write_device(path, number=1, streams=None, **options):
    cameras = RIG[f"color{number}"], RIG[f"depth{number}"]
    options = {"K4A_DEVICE_SERIAL_NUMBER": f"00{number}"} | options
    return write_matroska(path, *cameras, streams or make_streams(), **options)


def write_color_calibration(path):
    cameras = (replace(camera, device=None) for camera in RIG.get_cameras_of_kind("color"))
    path.write_text(format_calibration_toml(Rig(tuple(cameras))))
    return path


def assert_imported_device(root, info, depth_divisor=1):
    study, streams = Study.open(root), make_streams()
    (color, depth), views = study.rig(info), study.take(info.name).views
    for camera, expected in ((color, RIG["color1"]), (depth, RIG["depth1"])):
        np.testing.assert_allclose(camera.matrix, expected.matrix, atol=1e-4)
        np.testing.assert_allclose(camera.distortion, expected.distortion, atol=1e-6)
        expected_pose = expected.camera_from_world @ RIG["color1"].world_from_camera
        np.testing.assert_allclose(camera.camera_from_world, expected_pose, atol=1e-5)
    color_images, depth_images = views[color.name].images, views[depth.name].images
    np.testing.assert_allclose(color_images.times_ns, TIMES_NS, atol=1000)
    np.testing.assert_allclose(depth_images.times_ns, streams["DEPTH"].times_ns, atol=1000)
    for index in (3, 0, 1, 4, 2):
        assert np.allclose(color_images.read(index), streams["COLOR"].read(index), atol=3)
        assert depth_images.read(index).dtype == np.uint16
        assert (depth_images.read(index) == streams["DEPTH"].read(index) // depth_divisor).all()


def test_depth_that_precedes_all_color_is_read(tmp_path):
    streams = make_streams()
    streams["COLOR"].times_ns = TIMES_NS + 50 * 10**6
    import_rgbd(tmp_path, [write_device(tmp_path / "walk.mkv", 1, streams)])
    images = Study(tmp_path).take("walk").views["001_depth"].images
    for index in (4, 1, 3, 0, 2):
        assert (images.read(index) == streams["DEPTH"].read(index)).all()


def test_one_matroska_file_needs_no_calibration(tmp_path, run_cli):
    path = write_device(tmp_path / "walk.mkv")
    assert "Imported walk: 5 frames" in run_cli("import", "rgbd", tmp_path / "study", path).output
    assert_imported_device(tmp_path / "study", Study(tmp_path / "study").read_take_info("walk"))


@pytest.mark.parametrize(
    ("name", "write_recording"), [("a.db3", write_ros2_recording), ("a.bag", write_ros1_recording)]
)
def test_realsense_recordings_are_read_in_millimetres(tmp_path, name, write_recording):
    cameras, root = (RIG["color1"], RIG["depth1"]), tmp_path / "study"
    path = write_recording(tmp_path / name, *cameras, make_streams(WALL_CLOCK_NS), 0.00025)
    info = import_rgbd(root, [path])
    assert list(info.source.recordings) == ["123_color"]
    assert_imported_device(root, info, depth_divisor=4)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(PolarrigError, match="not a complete RealSense recording"):
        import_rgbd(tmp_path / "other", [path])


def test_the_realsense_sdk_reads_the_same_pose_from_a_bag(tmp_path):
    import pyrealsense2 as rs

    color, depth = RIG["color1"], RIG["depth1"]
    path = write_ros1_recording(tmp_path / "a.bag", color, depth, make_streams(), 0.001)
    device = rs.context({"dds": {"enabled": False}}).load_device(str(path))
    depth_profile, color_profile = (sensor.profiles[0] for sensor in device.sensors)
    pose = depth_profile.get_extrinsics_to(color_profile)
    expected = color.camera_from_world @ depth.world_from_camera
    np.testing.assert_allclose(np.reshape(pose.rotation, (3, 3)).T, expected[:3, :3], atol=1e-5)
    np.testing.assert_allclose(pose.translation, expected[:3, 3], atol=1e-5)


def test_real_azure_kinect_depth_projects_onto_its_color_image(tmp_path, real_data):
    info = import_rgbd(tmp_path, [real_data / "azure_kinect" / "recording.mkv"])
    (color, depth), take = Study(tmp_path).rig(info), Study(tmp_path).take(info.name)
    depth_m = depth.depth_m(take.image(depth.name, 0).pixels)
    pixels = color.project(
        transform_points(depth.world_from_camera, depth.pixel_rays * depth_m[..., None])
    )
    is_background = color.contains_pixels(pixels) & (depth_m > 1)
    is_background = cv2.erode(is_background.view(np.uint8), np.ones((5, 5))).view(bool)

    def compute_edges(image):
        blurred = cv2.GaussianBlur(np.log1p(image, dtype=np.float32), None, 1)
        return np.hypot(*np.gradient(blurred))

    color_edges = compute_edges(take.image(color.name, 0).pixels.mean(axis=2))
    infrared_edges = compute_edges(take.views[depth.name].infrared.read(0))[is_background]
    columns, rows = np.rint(pixels[is_background]).astype(int).T
    padded_edges = np.pad(color_edges, 12, "edge")
    scores = {
        (x, y): padded_edges[rows + y + 12, columns + x + 12] @ infrared_edges
        for x in range(-12, 13, 2)
        for y in range(-12, 13, 2)
    }
    assert np.abs(max(scores, key=scores.get)).max() <= 2


@pytest.mark.parametrize(
    ("start_ns", "mode", "expected_ms"),
    [(0, "SUBORDINATE", 70), (WALL_CLOCK_NS, "STANDALONE", 70), (0, "STANDALONE", 0)],
)
def test_devices_share_a_clock_only_if_wired_or_on_wall_time(tmp_path, start_ns, mode, expected_ms):
    for number in (1, 2):
        streams = make_streams(start_ns + number * 70 * 10**6)
        write_device(
            tmp_path / "walk" / f"cam{number}.mkv", number, streams, K4A_WIRED_SYNC_MODE=mode
        )
    calibration = write_color_calibration(tmp_path / "people.toml")
    info = import_rgbd(tmp_path / "study", [tmp_path / "walk"], calibration)
    study = Study.open(tmp_path / "study")
    assert study.take("walk").views["color2"].images.times_ns[0] == expected_ms * 10**6
    assert info.cameras_with_own_clock == ([] if mode == "SUBORDINATE" else ["color1", "color2"])
    corrected = study.take("walk").with_clocks({"color2": ClockCorrection(0.1)})
    assert corrected.views["color2_depth"].images.times_ns[0] == (expected_ms + 105) * 10**6
    assert study.rig(info)["color2_depth"].position == pytest.approx(RIG["depth2"].position)


def test_the_study_calibration_is_matched_by_serial_number(tmp_path):
    root = tmp_path / "study"
    paths = [write_device(tmp_path / "a.mkv", 2), write_device(tmp_path / "b.mkv", 1)]
    with pytest.raises(PolarrigError, match=r"--board.*calibrate people"):
        import_rgbd(root, paths)
    assert not root.exists()
    assert import_rgbd(root, paths, take="board", board=True).calibration is None
    cameras = (replace(c, name=f"00{c.name[-1]}_{c.kind}") for c in RIG if c.device)
    Study.open(root).add_calibration(Rig(tuple(cameras)))
    info = import_rgbd(root, paths, take="walk")
    assert info.source.recordings["002_color"].path == str(paths[0])
    assert Study.open(root).rig(info)["002_depth"].position == pytest.approx(RIG["depth2"].position)


def test_recordings_are_digested_and_relinked(tmp_path):
    root, path = tmp_path / "lab" / "study", write_device(tmp_path / "lab" / "walk.mkv")
    import_rgbd(root, [path])

    def compute_digest():
        return (
            Study(root).open_integrity("walk").compute_content_digest(Study(root).take("walk").info)
        )

    digest = compute_digest()
    root = (tmp_path / "lab").rename(tmp_path / "moved") / "study"
    assert Study(root).take("walk").image("001_color", 0) and compute_digest() == digest
    path = (root.parent / "walk.mkv").rename(tmp_path / "walk.mkv")
    assert len(Study(root).take("walk")) == 5
    with pytest.raises(InputUnavailable, match="repeat its import"):
        Study(root).take("walk").image("001_color", 0)
    assert_imported_device(root, import_rgbd(root, [path]))
    assert compute_digest() == digest

    data = bytearray(path.read_bytes())
    scan_offset = data.index(b"\xff\xda") + 16
    data[scan_offset : scan_offset + 8] = b"\xff\xd9" * 4
    path.write_bytes(data)
    assert compute_digest() != digest
    with pytest.raises(UnreadableImage):
        Study(root).take("walk").views["001_color"].images.read(0)
    with pytest.raises(PolarrigError, match="different footage"):
        import_rgbd(root, [write_device(tmp_path / "other" / "walk.mkv", 2)])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"attachment": b""}, "no attachment calibration.json"),
        ({"attachment": b"{"}, "calibration.json .* is malformed"),
        ({"attachment": b'{"CalibrationInformation": {"Cameras": []}}'}, "no camera at"),
        ({"streams": {"COLOR": make_streams()["COLOR"]}}, "no DEPTH track"),
    ],
)
def test_incomplete_matroska_files_are_rejected(tmp_path, options, expected_message):
    with pytest.raises(PolarrigError, match=expected_message):
        import_rgbd(tmp_path / "study", [write_device(tmp_path / "a.mkv", **options)])
    assert not (tmp_path / "study").exists()


def test_truncated_and_unrelated_recordings_are_rejected(tmp_path):
    first = write_device(tmp_path / "a.mkv", 1, make_streams(WALL_CLOCK_NS))
    second = write_device(tmp_path / "b.mkv", 2, make_streams(WALL_CLOCK_NS + 60 * 10**9))
    with pytest.raises(PolarrigError, match=r"b\.mkv starts 59\.8 s after"):
        import_rgbd(tmp_path / "study", [first, second], board=True)
    with pytest.raises(PolarrigError, match="not an RGB-D recording"):
        import_rgbd(tmp_path / "study", [shutil.copy(first, tmp_path / "a.mp4")])
    first.write_bytes(first.read_bytes()[:-7000])
    with pytest.raises(PolarrigError, match="is truncated"):
        import_rgbd(tmp_path / "study", [first])


@pytest.mark.parametrize(
    ("device_count", "options", "expected_message"),
    [
        (1, [], "One device needs no calibration"),
        (2, [], "001_color shows nobody"),
        (2, ["--intrinsics", "lenses.toml"], "need the person's --height"),
    ],
)
def test_calibration_from_people_names_what_is_missing(
    run_cli, tmp_path, device_count, options, expected_message
):
    paths = [write_device(tmp_path / f"{n}.mkv", n) for n in range(1, device_count + 1)]
    arguments = "calibrate", "people", *paths, *options, "--out", tmp_path / "rig.toml"
    assert expected_message in run_cli(*arguments, status=1).output


def test_devices_are_calibrated_from_a_person_and_then_imported(run_cli, tmp_path):
    conditions = Conditions(
        kinects=2, scale=0.3, fps=5, polarization=False, skeletons=False, synchronized=True
    )
    (name,) = simulate(tmp_path / "simulated", frames=16, seed=6, conditions=conditions)
    take, truth = Study(tmp_path / "simulated").take(name), load_truth(tmp_path / "simulated", name)
    (recordings := tmp_path / "recordings").mkdir()
    convert_take_to_matroska(take, truth.rig, recordings)
    run_cli("calibrate", "people", recordings, "--out", tmp_path / "rig.toml")

    info = import_rgbd(tmp_path / "study", [recordings], tmp_path / "rig.toml")
    rig = Study.open(tmp_path / "study").rig(info)
    names = [(f"00{n}_{kind}", f"{kind}{n}") for n in (1, 2) for kind in ("color", "depth")]
    positions, expected = np.stack([(rig[a].position, truth.rig[b].position) for a, b in names], 1)
    assert pdist(positions) == pytest.approx(pdist(expected), abs=0.02)
    assert positions[:, 2] == pytest.approx(expected[:, 2], abs=0.02)


def test_a_simulated_take_is_labelled_from_its_matroska_file(tmp_path):
    conditions = Conditions(kinects=1, scale=0.4, polarization=False, skeletons=False)
    (name,) = simulate(tmp_path / "simulated", frames=3, seed=6, conditions=conditions)
    take, truth = Study(tmp_path / "simulated").take(name), load_truth(tmp_path / "simulated", name)
    info = import_rgbd(tmp_path / "study", [convert_take_to_matroska(take, truth.rig, tmp_path)])
    assert annotate(tmp_path / "study", workers=1).labelled == [info.name]
    labels = load_labels(Study.open(tmp_path / "study"), info.name)
    joints = transform_points(truth.rig["color1"].world_from_camera, labels.joints)
    expected = truth.body(take.times_ns / 1e9).joints
    # A wrong lens or transform displaces every joint. One view can misplace a limb in any format.
    assert np.median(np.linalg.norm(joints - expected, axis=-1)) < 0.02
