"""Tests of each kind of PHSPD file. Whole datasets are tested with the export."""

import pickle

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.geometry.patch import ImagePatch
from polarrig.geometry.transforms import normalize_vectors
from polarrig.io.png import encode_png
from polarrig.phspd import labels, published
from polarrig.phspd.calibration import encode_rig, read_rig
from polarrig.phspd.layout import TakeFiles
from polarrig.phspd.manifest import Manifest
from polarrig.phspd.polarimetry import estimate_polarimetry
from polarrig.polarization import (
    IDEAL_POLARIMETRY,
    apply_sensor_response,
    compute_reflected_channels,
)

RNG = np.random.default_rng(0)


@settings(derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(-8, 20)] * 2, *[st.integers(0, 15)] * 2))
def test_patch_region_equals_region_of_full_image(box):
    left, top, width, height = box
    image = np.zeros((60, 60), int)
    image[13:17, 15:21] = values = np.arange(1, 25).reshape(4, 6)
    expected = image[10 + top :, 10 + left :][:height, :width]
    np.testing.assert_array_equal(ImagePatch(values, 5, 3).extract_region(*box), expected)


def test_cropping_keeps_margin_inside_image():
    assert ImagePatch(np.pad([[1, 1]], 4), 0, 20).crop_to_content((100, 27), margin=10).bounds == (
        0,
        16,
        14,
        27,
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_encoded_png_is_decoded_by_opencv(dtype):
    image = RNG.integers(np.iinfo(dtype).max + 1, size=(7, 13), dtype=dtype)[:, ::-1]
    decoded = cv2.imdecode(np.frombuffer(encode_png(image), np.uint8), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(decoded, image, strict=True)


def test_normals_are_stored_pointing_away_and_frontal_normal_stays_labelled(tmp_path):
    normals = normalize_vectors(RNG.normal(size=(3, 4, 3)))
    normals[..., 2] = -np.abs(normals[..., 2])
    normals[0, :3] = [0, 0, 0], [0, 0, -1], [-0.6, 0, -0.8]
    (path := tmp_path / "normal.pkl").write_bytes(
        labels.encode_normals(ImagePatch(normals, 20, 10))
    )
    angles, *box = pickle.loads(path.read_bytes())
    assert (box, angles.dtype) == ([10, 13, 20, 24], np.int16)
    assert angles[0, :3, 0].tolist() == [0, 1, 6435] and angles[0, 2, 1] == 15708
    np.testing.assert_allclose(labels.read_normals(path).values, normals, atol=2e-4)


@pytest.mark.parametrize("text", ["0 1 2\n1 3\n", "0 1 x\n", "0 1 nan\n", "0 1 2 3\n"])
def test_malformed_table_is_rejected(tmp_path, text):
    (tmp_path / "pose.txt").write_text(text)
    with pytest.raises(PolarrigError, match="not in PHSPD's format"):
        labels.read_table(tmp_path / "pose.txt", 2)


@pytest.mark.parametrize(("zero_deg", "sign"), [(0, 1), (80, -1), (-30, 1), (10, -1)])
def test_polarimetry_is_estimated_from_noisy_normals(zero_deg, sign):
    normals = normalize_vectors(RNG.normal(size=(20_000, 3)))
    rays = np.tile([0, 0, 1.0], (len(normals), 1))
    truth = Polarimetry(angle_zero_deg=zero_deg, angle_sign=sign)
    channels = apply_sensor_response(
        compute_reflected_channels(normals, rays, np.full(len(rays), 0.5)), truth
    )
    channels += RNG.normal(0, 0.01, channels.shape)
    estimated = estimate_polarimetry(
        [(channels, normalize_vectors(RNG.normal(normals, 0.2)), rays)]
    )
    assert (estimated.angle_zero_deg, estimated.angle_sign) == (
        pytest.approx(zero_deg, abs=1),
        sign,
    )
    with pytest.raises(PolarrigError, match="do not correlate"):
        estimate_polarimetry([(channels, RNG.permutation(normals), rays)])


@pytest.mark.parametrize(("zero_deg", "sign"), [(0, 1), (80, -1), (-30, 1)])
def test_polarimetry_estimate_separates_gains_from_angles(zero_deg, sign):
    # A standing person's normals are mostly horizontal, so the mean polarization is not zero.
    rng = np.random.default_rng(0)
    normals = normalize_vectors(rng.normal([0, 0, -1], [0.8, 0.35, 0], (20_000, 3)))
    rays = np.tile([0, 0, 1.0], (len(normals), 1))
    truth = Polarimetry(0.0, (1.015, 1.012, 0.967, 1.006), zero_deg, sign)
    ideal_channels = compute_reflected_channels(normals, rays, np.full(len(rays), 0.5))
    channels = rng.normal(apply_sensor_response(ideal_channels, truth), 0.005)
    estimated = estimate_polarimetry([(channels, normals, rays)])
    assert estimated.angle_sign == sign
    assert estimated.angle_zero_deg == pytest.approx(zero_deg, abs=1)
    assert estimated.gains == pytest.approx(truth.gains, abs=0.002)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "newer polarrig"),
        ("{", "damaged"),
        ('{"checksums": {"../x": ""}}', "pattern"),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(PolarrigError, match=message):
        Manifest.load(tmp_path)


@pytest.mark.parametrize("focal_px", [2e9, 0, -2000])
def test_calibration_with_invalid_focal_length_is_rejected(tmp_path, focal_px):
    stored = {"param_p": [2000, focal_px, 612, 512, 0, 0, 0]}
    (path := tmp_path / "CamParams0906.pkl").write_bytes(pickle.dumps(stored))
    with pytest.raises(PolarrigError, match="focal length"):
        read_rig(path, {"polar": (1224, 1024)}, IDEAL_POLARIMETRY, None)


def test_cameras_are_found_under_their_original_view_numbers(tmp_path):
    files, cameras = TakeFiles(tmp_path, "walk"), ["polar", "color01", "color2", "color10"]
    for camera in cameras:
        files.get_image_directory(camera).mkdir(parents=True)
    assert files.find_cameras() == cameras


@pytest.mark.parametrize("name", published.CALIBRATION_FILE_NAMES)
def test_real_calibrations_match_published_rig_and_round_trip(real_data, tmp_path, name):
    rig = read_rig(real_data / "phspd" / name, published.IMAGE_SIZES, IDEAL_POLARIMETRY, None)
    for camera in rig.get_cameras_of_kind("depth"):
        assert np.linalg.norm(
            camera.position - rig.find_paired_camera(camera).position
        ) == pytest.approx(0.052, abs=0.003)
        assert 2 < np.linalg.norm(camera.position - rig.volume_center) < 3
    (tmp_path / name).write_bytes(encode_rig(rig))
    for camera in read_rig(tmp_path / name, published.IMAGE_SIZES, IDEAL_POLARIMETRY, None):
        np.testing.assert_allclose(
            camera.project(rig.volume_center), rig[camera.name].project(rig.volume_center)
        )
