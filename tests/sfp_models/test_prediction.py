"""Tests of `predict`: its output files, warnings and errors."""

import json
import shutil

import cv2
import numpy as np
import pytest

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import format_calibration_toml
from sfp_models.datasets.frames import load_labelled_frames
from sfp_models.evaluation.metrics import compute_angular_error_deg
from sfp_models.prediction import predict, read_polarization_camera


def test_predict_writes_full_size_normals_in_the_phspd_convention(
    run_cli, trained_run, held_out_frame, save_angle_images, tmp_path
):
    channels, labels = held_out_frame
    paths = save_angle_images(tmp_path / "é", channels)
    run_cli("sfp", "predict", trained_run, *paths, "--out", tmp_path)
    directory = tmp_path / "shot 7_000"
    normals = np.load(directory / "normal.npy")
    mask, true_mask = normals.any(-1), labels.any(-1)
    assert normals.shape == (64, 96, 3)
    assert (mask & true_mask).sum() / (mask | true_mask).sum() > 0.85
    assert np.linalg.norm(normals[mask], axis=-1) == pytest.approx(1, abs=1e-5)
    assert compute_angular_error_deg(-normals, labels * mask[..., None]) < 18
    body = json.loads((directory / "body.json").read_text())
    assert [len(body[name]) for name in ("betas", "pose", "translation")] == [10, 72, 3]
    assert (directory / "clothed.ply").stat().st_size > 3 * (directory / "body.ply").stat().st_size
    assert cv2.imread(str(directory / "picture.png")).shape == (512, 5 * 512, 3)


def test_implausible_image_size_or_focal_length_is_rejected(
    trained_run, channels, save_image, save_angle_images, tmp_path
):
    strip_path = save_image(tmp_path / "strip.png", np.ones((2, 900), "u1"))
    with pytest.raises(PolarrigError, match="sides of 32"):
        predict(trained_run, [strip_path], tmp_path)
    paths = save_angle_images(tmp_path, channels)
    with pytest.raises(PolarrigError, match=r"focal length of 2 .* in pixels"):
        predict(trained_run, paths, tmp_path, intrinsics=(2, 2, 0.5, 0.5))


def test_empty_image_gives_no_body(trained_run, save_image, tmp_path):
    path = save_image(tmp_path / "dark.png", np.zeros((128, 160), np.uint16))
    (prediction,) = predict(trained_run, [path], tmp_path)
    assert prediction.warning == "No person was found."
    assert not np.load(prediction.folder / "normal.npy").any()
    assert not (prediction.folder / "body.json").exists()


def test_background_classified_as_the_person_gives_a_warning(
    trained_run, channels, save_angle_images, tmp_path
):
    paths = save_angle_images(tmp_path, np.maximum(channels, 90))
    (prediction,) = predict(trained_run, paths, tmp_path, refine=False)
    assert "do not trust" in prediction.warning


def test_error_names_a_missing_checkpoint(trained_run, channels, save_angle_images, tmp_path):
    run = shutil.copytree(trained_run, tmp_path / "run")
    (run / "body.pt").unlink()
    with pytest.raises(PolarrigError, match=r"body\.pt is missing"):
        predict(run, save_angle_images(tmp_path, channels), tmp_path / "out")


def test_calibration_must_have_one_polarization_camera(sfp_set, tmp_path):
    take, path = load_labelled_frames(sfp_set)[0].take, tmp_path / "calibration.toml"
    path.write_text(format_calibration_toml(take.rig))
    assert read_polarization_camera(path).matrix == pytest.approx(take.camera.matrix)
    path.write_text(format_calibration_toml(Rig(take.rig.get_cameras_of_kind("color"))))
    with pytest.raises(PolarrigError, match="0 polarization cameras; expected 1"):
        read_polarization_camera(path)
