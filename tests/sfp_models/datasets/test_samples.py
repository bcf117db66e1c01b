"""Tests that augmented samples stay consistent with their labels."""

import cv2
import numpy as np
import pytest

from fitting.model_files import load_body_model
from polarrig import polarization
from polarrig.geometry.transforms import normalize_vectors
from sfp_models.datasets.cache import pack_frames
from sfp_models.datasets.frames import load_labelled_frames
from sfp_models.datasets.samples import SampleDataset, rotate_polarizers
from sfp_models.recipes import RECIPES

RECIPE = RECIPES["default"].changed({"size": 64, "rooms": 0})


@pytest.fixture(scope="module")
def packed_takes(sfp_set, tmp_path_factory):
    return pack_frames(load_labelled_frames(sfp_set)[:2], RECIPE, tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize("x_sign", [1, -1])
@pytest.mark.parametrize("roll_rad", [0, 0.4, -1.1])
def test_rotating_the_polarizers_matches_rotating_the_scene(x_sign, roll_rad):
    rng = np.random.default_rng(0)
    normals = normalize_vectors(rng.normal(size=(50, 3)))
    rays = np.c_[rng.uniform(-0.3, 0.3, (50, 2)), np.ones(50)]
    intensity = np.full(50, 0.5)
    rotation = np.diag([x_sign, 1, 1]) @ cv2.Rodrigues(np.array([0.0, 0, roll_rad]))[0]
    original = polarization.compute_reflected_channels(normals, rays, intensity)
    expected = polarization.compute_reflected_channels(
        normals @ rotation.T, rays @ rotation.T, intensity
    )
    assert rotate_polarizers(original, rotation) == pytest.approx(expected, abs=1e-6)


def test_augmented_polarization_matches_the_normal_labels(packed_takes):
    dataset = SampleDataset(packed_takes, RECIPE, "normals", seed=1)
    for sample in (dataset[index] for index in range(60)):
        channels, labels = (sample[name][sample["labelled"]] for name in ("image", "normals"))
        candidates = polarization.ambiguous_normals(channels, np.array([0, 0, 1.0]))
        cosines = np.maximum(*((candidate * labels).sum(1) for candidate in candidates))
        assert np.degrees(np.arccos(np.median(cosines))) < 17


def test_augmented_joints_project_onto_the_person(packed_takes):
    dataset, model = SampleDataset(packed_takes, RECIPE, "body", seed=1), load_body_model()
    for sample in (dataset[index] for index in range(40)):
        posed = model.with_shape(sample["betas"]).with_pose(sample["pose"], sample["translation"])
        assert np.abs(posed.joints - sample["joints"]).max() < 0.01
        projected = posed.joints @ sample["camera_matrix"].T
        columns, rows = (64 * projected[:, :2] / projected[:, 2:]).astype(int).clip(0, 63).T
        person_mask = cv2.dilate(sample["image"].max(-1), None) > 0
        assert person_mask[rows, columns].mean() > 0.9


def test_synthetic_background_preserves_the_person_and_the_labels(packed_takes):
    original_set, augmented_set = (
        SampleDataset(packed_takes, RECIPE.changed({"rooms": fraction}), "body", seed=1)
        for fraction in (0, 1)
    )
    correlations = []
    for index in range(20):
        original, augmented = original_set[index], augmented_set[index]
        for key in original.keys() - {"image"}:
            assert np.array_equal(original[key], augmented[key])
        assert 0 <= augmented["image"].min() <= augmented["image"].max() <= 1
        assert augmented["image"][original["image"] == 0].mean() > 0.005
        interior = cv2.erode(original["mask"].view(np.uint8), None).view(bool)
        intensities = [sample["image"][interior].mean(1) for sample in (original, augmented)]
        correlations.append(np.corrcoef(intensities)[0, 1])
    assert np.median(correlations) > 0.95


def test_each_epoch_has_every_frame_once_in_a_new_order(packed_takes):
    dataset = SampleDataset(packed_takes, RECIPE.changed({"augment": False}), "body", seed=3)
    depths = [dataset[index]["translation"][2] for index in range(64)]
    first_epoch, second_epoch = depths[:32], depths[32:]
    assert len(set(first_epoch)) == 32
    assert set(first_epoch) == set(second_epoch)
    assert first_epoch != second_epoch
