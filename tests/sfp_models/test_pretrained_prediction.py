"""`predict` with the bundled run: several people, no people, and real images."""

import json

import numpy as np
import pytest

from polarrig import Dataset, predict, simulate_sfp_set
from polarrig.skeleton import SmplJoint


def read_joints(path):
    return np.array(json.loads(path.read_text())["joints"])


def test_each_person_gets_a_body(run_cli, save_angle_images, tmp_path):
    simulate_sfp_set(tmp_path / "set", subjects=2, frames=1, size=192)
    takes = list(Dataset.open(tmp_path / "set"))
    images = [take.image("polar", 0) for take in takes]
    paths = save_angle_images(tmp_path, np.hstack(images))
    run_cli("sfp", "predict", "pretrained", *paths, "--out", tmp_path)
    directory = tmp_path / "shot 7_000"
    body_paths = [directory / "body.json", directory / "body_2.json"]
    matrix = np.array(json.loads(body_paths[0].read_text())["camera_matrix"])
    points = sorted(
        (read_joints(path) @ matrix.T for path in body_paths), key=lambda p: p[0, 0] / p[0, 2]
    )
    for index, (take, projected) in enumerate(zip(takes, points, strict=True)):
        expected_px = take.camera.project(take.bodies.joints[0]) + np.array([192 * index, 0])
        errors_px = np.linalg.norm(projected[:, :2] / projected[:, 2:] - expected_px, axis=1)
        assert np.median(errors_px) < 5
    assert (directory / "clothed_2.ply").exists()

    (prediction,) = predict("pretrained", save_angle_images(tmp_path, images[0]), tmp_path)
    assert len(prediction.confidences) == 1
    assert prediction.confidence == pytest.approx(
        json.loads(body_paths[0].read_text())["confidence"], abs=1e-3
    )
    assert not list(directory.glob("*_2.*"))


def test_real_mosaics_without_people_give_no_body(real_data, tmp_path):
    predictions = predict("pretrained", sorted(real_data.glob("mosaics/*.png")), tmp_path)
    assert [prediction.warning for prediction in predictions] == ["No person was found."] * 2
    assert not list(tmp_path.glob("*/body*"))


def test_the_real_person_faces_the_camera(real_data, tmp_path):
    (prediction,) = predict("pretrained", [real_data / "phspd/polar0-45_0001.jpg"], tmp_path)
    joints = read_joints(prediction.folder / "body.json")
    left = joints[SmplJoint.LEFT_SHOULDER] - joints[SmplJoint.RIGHT_SHOULDER]
    assert left[0] > 0.8 * np.linalg.norm(left)
    assert prediction.warning is None
