"""Tests of the rational and fisheye lens models, against OpenCV."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from annotate.export.dataset.pinholes import PinholeView
from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.raycast import cast_rays
from polarrig.io.calibration_files import format_calibration_toml, read_calibration

MATRIX = np.array([[126.0, 0, 130], [0, 127, 126], [0, 0, 1]])
COEFFICIENTS = {
    "rational": [0.548, -0.021, 2e-5, -7e-5, -0.00265, 0.89, 0.086, -0.0139],  # Azure Kinect depth.
    "rational with a pole": [-4.3, 1.2, 0, 0, 0, -4.00001, 0, 0],
    "fisheye": [0.05, -0.02, 0.004, -0.001],
    "equidistant fisheye": [0.0] * 4,
}


def make_camera(name):
    distortion, fisheye = np.array(COEFFICIENTS[name]), "fisheye" in name
    return Camera("a", "color", (256, 256), MATRIX, np.eye(4), distortion, fisheye=fisheye)


@pytest.fixture(params=["rational", "fisheye", "equidistant fisheye"])
def camera(request):
    return make_camera(request.param)


def test_projection_matches_opencv_and_rays_invert_it(camera):
    rays = np.c_[np.random.default_rng(0).uniform(-1.2, 1.2, (500, 2)), np.ones(500)]
    rays[0, :2] = 0
    project = cv2.fisheye.projectPoints if camera.fisheye else cv2.projectPoints
    expected = project(rays[:, None], np.zeros(3), np.zeros(3), MATRIX, camera.distortion)[0][:, 0]
    np.testing.assert_allclose(camera.project(3 * rays), expected, atol=1e-9)
    np.testing.assert_allclose(camera.compute_rays(expected), rays, atol=1e-7)
    assert camera.compute_rays(np.zeros((0, 2))).shape == (0, 3)


def test_no_point_folds_back_and_every_pixel_has_a_ray(camera):
    angles = np.radians(np.arange(89))
    columns = camera.project(np.c_[np.sin(angles), 0 * angles, np.cos(angles)])[:, 0]
    assert (np.diff(columns) > 0).all()
    assert np.isfinite(camera.with_crop(-200, -200, 64, 64).pixel_rays).all()


def test_pole_beside_a_zero_does_not_limit_the_field_of_view():
    camera, ray = make_camera("rational with a pole"), np.array([0.8, 0, 1])
    assert camera.project(ray)[0] == pytest.approx(130 + 126 * 0.8 * (1 - 0.3 * 0.64), abs=0.01)
    np.testing.assert_allclose(camera.compute_rays(camera.project(ray)), ray, atol=1e-6)


def test_calibration_file_round_trips(camera, tmp_path):
    (path := tmp_path / "a.toml").write_text(format_calibration_toml(Rig((camera,))))
    stored = read_calibration(path)["a"]
    assert stored.fisheye == camera.fisheye
    assert stored.distortion.tolist() == camera.distortion.tolist()


def test_ray_casting_follows_curved_edges(camera):
    corners = np.array([[-1.2, -0.9, 1], [1.2, -0.9, 1], [1.2, 1, 1], [-1.2, 1, 1]])
    hits = cast_rays(camera, 2 * corners, np.array([[0, 1, 2], [0, 2, 3]]))
    x, y, _ = np.moveaxis(camera.pixel_rays, -1, 0)
    expected = (np.abs(x) < 1.2) & (y > -0.9) & (y < 1)
    assert (hits.pad_to_image(hits.mask) != expected).sum() < 10 < expected.sum()


def test_export_resamples_to_a_pinhole(camera):
    view = PinholeView(replace(camera, kind="depth"), "1")
    assert not view.camera.is_distorted
    columns = view.undistort_nearest(camera.pixel_rays[..., 0].copy()) * 126 + 130
    assert np.abs(columns - np.arange(256)).max() < 2.5
