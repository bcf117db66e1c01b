"""Tests of reading and writing calibration files."""

from dataclasses import replace

import numpy as np
import pytest
import tomlkit

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Polarimetry, Rig
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io.calibration_files import format_calibration_toml, read_calibration

MATRIX = [[900.0, 0.0, 640.0], [0.0, 901.0, 360.0], [0.0, 0.0, 1.0]]
CAMERA_TABLE = {
    "size": [1280.0, 720.0],
    "matrix": MATRIX,
    "distortions": [0.1, -0.2, 0.001, 0.002],
    "rotation": [0.1, 0.2, 0.3],
    "translation": [1, 2, 3],
}


def make_random_rig(camera_count):
    rng = np.random.default_rng(0)
    cameras = [
        Camera(
            f'cam "{index}" é',
            "color",
            (1280, 720),
            np.array(MATRIX),
            make_rigid_transform(*rng.normal(size=(2, 3))),
            rng.normal(0, 0.01, 5),
        )
        for index in range(camera_count)
    ]
    polarimetry = Polarimetry(0.01, (1.01, 0.99, 1.02, 0.98), 90.0, -1)
    cameras[0] = replace(cameras[0], kind="polarization", polarimetry=polarimetry)
    cameras[1] = replace(cameras[1], kind="depth", device="k", depth_scale=1.5, depth_offset_m=0.25)
    return Rig(tuple(cameras), np.array([0, 0.6, 0.8, 1.5]))


def write_windows_toml(tmp_path, text):
    (path := tmp_path / "Rig é.TOML").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return path


def test_toml_round_trip_preserves_every_field(tmp_path):
    rig = make_random_rig(12)
    loaded_rig = read_calibration(write_windows_toml(tmp_path, format_calibration_toml(rig)))
    assert format_calibration_toml(loaded_rig) == format_calibration_toml(rig)
    assert loaded_rig.floor.tolist() == rig.floor.tolist()
    for expected, actual in zip(rig, loaded_rig, strict=True):
        for field in (
            "name",
            "kind",
            "size",
            "device",
            "depth_scale",
            "depth_offset_m",
            "polarimetry",
        ):
            assert getattr(expected, field) == getattr(actual, field)
        for field in ("matrix", "distortion", "camera_from_world"):
            np.testing.assert_allclose(getattr(expected, field), getattr(actual, field), atol=1e-9)


def test_aniposelib_loads_cameras_in_order_with_equal_projections(tmp_path):
    from aniposelib.cameras import CameraGroup

    rig = make_random_rig(12)
    (path := tmp_path / "rig.toml").write_text(format_calibration_toml(rig), encoding="utf-8")
    for camera, anipose_camera in zip(rig, CameraGroup.load(str(path)).cameras, strict=True):
        point = camera.position + camera.world_from_camera[:3, :3] @ [0.4, -0.3, 2]
        np.testing.assert_allclose(
            anipose_camera.project(point).ravel(), camera.project(point), atol=1e-6
        )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"fisheye": True, "distortions": [0.1] * 5}, "expected four, k1 to k4"),
        ({"distortions": [0.1] * 12}, "at most eight"),
        ({"matrix": np.transpose(MATRIX).tolist()}, "transposed"),
        ({"matrix": [[9e9, 0, 640], *MATRIX[1:]]}, "focal length of 9e.09 .* in pixels"),
        ({"matrix": [MATRIX[0], [0, 12, 360], MATRIX[2]]}, "focal length of 12 "),
        ({"matrix": [[9e9, 0, 640], *MATRIX[1:]], "size": [0, 0]}, "focal length"),
        ({"rotation": np.diag([1, 1, -1]).tolist()}, "mirrored"),
        ({"rotation": [1, 0, 0, 0]}, "neither a rotation vector"),
        ({"translation": "null"}, "`translation` is missing"),
        ({"translation": [1, 2, float("nan")]}, "`translation` is malformed"),
        ({"name": "good"}, "2 cameras named"),
    ],
)
def test_unsupported_or_malformed_cameras_are_rejected(tmp_path, overrides, expected_message):
    with pytest.raises(PolarrigError, match=expected_message):
        read_calibration(
            write_windows_toml(
                tmp_path, tomlkit.dumps({"good": CAMERA_TABLE, "bad": CAMERA_TABLE | overrides})
            )
        )


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("a,b\n1,2", "not TOML"),
        ("[project]\nname = 'x'", "no cameras"),
        (tomlkit.dumps({"a": CAMERA_TABLE, "metadata": {"polarrig_version": 2}}), "newer"),
    ],
)
def test_unsupported_files_are_rejected(tmp_path, text, expected_message):
    with pytest.raises(PolarrigError, match=expected_message):
        read_calibration(write_windows_toml(tmp_path, text))


def test_caliscope_intrinsics_are_read_without_extrinsics(tmp_path):
    cameras = {"0": CAMERA_TABLE | {"rotation": "null"}, "1": CAMERA_TABLE | {"ignore": True}}
    (camera,) = read_calibration(
        write_windows_toml(tmp_path, tomlkit.dumps({"cameras": cameras})), read_poses=False
    )
    assert (camera.name, camera.matrix.tolist()) == ("cam_0", MATRIX)


@pytest.mark.parametrize(
    ("file", "name", "size", "focal_px", "translation_z"),
    [
        ("pose2sim/calibration/Calib_qualisys.toml", "cam_03", (1088, 1920), 1681.598, 4.35351),
        ("caliscope/camera_array.toml", "cam_2", (1280, 720), 650.802, 0.64928),
        ("easymocap", "2", (0, 0), 1270.547, 5.86538),
        ("easymocap/extri.yml", "2", (0, 0), 1270.547, 5.86538),
    ],
)
def test_real_calibration_files_are_read(real_data, file, name, size, focal_px, translation_z):
    rig = read_calibration(real_data / file)
    assert rig[name].size == size
    assert rig[name].matrix[0, 0] == pytest.approx(focal_px, abs=1e-3)
    assert rig[name].camera_from_world[2, 3] == pytest.approx(translation_z, abs=1e-5)
    assert all(np.isfinite(camera.project(rig.volume_center)).all() for camera in rig)


def test_errors_name_missing_or_malformed_easymocap_files(tmp_path):
    (tmp_path / "intri.yml").write_text('%YAML:1.0\n---\nnames:\n  - "1"\n')
    with pytest.raises(PolarrigError, match=r"extri\.yml"):
        read_calibration(tmp_path)
    (tmp_path / "extri.yml").write_text("%YAML:1.0\n---\nnames: [1, {\n")
    with pytest.raises(PolarrigError, match="not YAML"):
        read_calibration(tmp_path)


def test_easymocap_windows_line_endings_and_disabled_cameras_are_handled(tmp_path):
    def write_yaml(name, **matrices):
        lines = ["%YAML:1.0", "---", "names:", '  - "01"', '  - "none"']
        for key, values in matrices.items():
            rows, columns = np.shape(values)
            lines += [f"{key}_01: !!opencv-matrix", f"  rows: {rows}", f"  cols: {columns}"]
            lines += ["  dt: d", f"  data: {np.ravel(values).tolist()}"]
        (tmp_path / name).write_bytes("\r\r\n".join(lines).encode())

    write_yaml("intri.yml", K=MATRIX, dist=[CAMERA_TABLE["distortions"]])
    write_yaml("extri.yml", R=np.zeros((3, 1)), T=[[1], [2], [3]])
    (camera,) = read_calibration(tmp_path)
    assert (camera.name, camera.matrix.tolist()) == ("01", MATRIX)
    assert camera.position.tolist() == [-1, -2, -3]


def test_comment_before_easymocap_header_is_ignored(real_data, tmp_path):
    for name in ("intri.yml", "extri.yml"):
        text = (real_data / "easymocap" / name).read_text()
        (tmp_path / name).write_text(f"# Zoë's rig\n\n{text}", encoding="utf-8")
    assert read_calibration(tmp_path)["2"].matrix[0, 0] == pytest.approx(1270.547, abs=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("900., 0.,", "900. 0.,", "line 10: Missing ,"),
        ("900., 0.,", "900.,", r"`K_1` \(intri.yml, line 6\) is not an OpenCV matrix"),
        ("900., 0.,", "-900., 0.,", r"`K_1` \(intri.yml, line 6\) is \[\[-900"),
        ("dist_1", "dist_2", r"`dist_1` \(intri.yml\) is missing"),
        ("dist_1", "K_1", "`K_1` .* occurs twice"),
        ("names", "cameras", "no key `names`"),
    ],
)
def test_easymocap_error_names_the_line_or_the_key(tmp_path, old, new, message):
    text = (
        '# A comment\n%YAML:1.0\n---\nnames:\n  - "1"\n'
        "K_1: !!opencv-matrix\n  rows: 3\n  cols: 3\n  dt: d\n"
        "  data: [900., 0., 640., 0., 900., 360., 0., 0., 1.]\ndist_1: [0.1, 0., 0., 0., 0.]\n"
    )
    (path := tmp_path / "intri.yml").write_text(text)
    assert read_calibration(path, read_poses=False)["1"].distortion[0] == 0.1
    path.write_text(text.replace(old, new, 1))
    with pytest.raises(PolarrigError, match=message):
        read_calibration(path, read_poses=False)
