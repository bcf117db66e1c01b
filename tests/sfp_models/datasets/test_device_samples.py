"""Tests of the GPU's data path, which also runs on a CPU."""

import cv2
import numpy as np
import pytest

from fitting.model_files import load_body_model
from polarrig import polarization
from sfp_models.datasets.cache import pack_frames
from sfp_models.datasets.device_samples import DeviceBatcher
from sfp_models.datasets.frame_pool import FramePool, WindowDataset
from sfp_models.datasets.frames import load_labelled_frames
from sfp_models.datasets.loading import SAMPLE_INDEX_LIMIT
from sfp_models.datasets.samples import SampleDataset
from sfp_models.networks.factory import select_device
from sfp_models.recipes import RECIPES
from simulation.sfp_set import simulate_sfp_set

RECIPE = RECIPES["default"].changed({"size": 128, "rooms": 0})
FRAME_COUNT = 20


@pytest.fixture(scope="module")
def packed_takes(tmp_path_factory):
    """Frames that are larger than a window even at the crop's scale."""
    directory = tmp_path_factory.mktemp("device")
    simulate_sfp_set(directory / "set", subjects=1, frames=FRAME_COUNT, size=192)
    return pack_frames(load_labelled_frames(directory / "set"), RECIPE, directory / "cache")


def generate_batches(dataset, batch_size, first_index=0, world_size=1, memory_bytes=2**30):
    indices = range(first_index, SAMPLE_INDEX_LIMIT, world_size)
    pool = FramePool(WindowDataset(dataset), indices, select_device(), memory_bytes, 0)
    for batch in DeviceBatcher(dataset, pool, batch_size).generate_batches(indices):
        yield {name: values.cpu().numpy() for name, values in batch.items()}


def test_unaugmented_batch_equals_the_loaded_samples(packed_takes):
    dataset = SampleDataset(packed_takes, RECIPE.changed({"augment": False}), "body", seed=1)
    batch = next(generate_batches(dataset, FRAME_COUNT))
    for index in range(FRAME_COUNT):
        expected = dataset[index]
        row = np.abs(batch["translation"] - expected["translation"]).sum(1).argmin()
        assert batch.keys() == expected.keys()
        for name in expected.keys() - {"normals", "mask", "labelled"}:
            assert np.abs(batch[name][row] - expected[name]).max() < 1e-4, name
        assert (batch["mask"][row] != expected["mask"]).mean() < 0.001
        assert np.quantile(np.abs(batch["normals"][row] - expected["normals"]), 0.999) < 0.01


def test_augmented_patches_match_their_normal_labels(packed_takes):
    batch = next(generate_batches(SampleDataset(packed_takes, RECIPE, "normals", seed=1), 60))
    assert batch["image"].shape == (60, 64, 64, 4)
    assert batch["mask"].any((1, 2)).mean() > 0.9
    for image, normals, labelled in zip(
        batch["image"], batch["normals"], batch["labelled"], strict=True
    ):
        if labelled.sum() > 100:
            candidates = polarization.ambiguous_normals(image[labelled], np.array([0, 0, 1.0]))
            cosines = np.maximum(
                *((candidate * normals[labelled]).sum(1) for candidate in candidates)
            )
            assert np.degrees(np.arccos(np.median(cosines))) < 17


def test_augmented_joints_project_onto_the_person(packed_takes):
    dataset = SampleDataset(packed_takes, RECIPE.changed({"rooms": 0.5}), "body", seed=1)
    batch, model = next(generate_batches(dataset, 24)), load_body_model()
    for index in range(24):
        sample = {name: values[index] for name, values in batch.items()}
        posed = model.with_shape(sample["betas"]).with_pose(sample["pose"], sample["translation"])
        assert np.abs(posed.joints - sample["joints"]).max() < 0.01
        projected = posed.joints @ sample["camera_matrix"].T
        columns, rows = (128 * projected[:, :2] / projected[:, 2:]).astype(int).clip(0, 127).T
        assert cv2.dilate(sample["mask"].astype(np.uint8), None)[rows, columns].mean() > 0.9
    assert 6 < (np.median(batch["image"], axis=(1, 2, 3)) > 0.002).sum() < 18


def test_resumed_batches_continue_the_sequence(packed_takes):
    dataset = SampleDataset(packed_takes, RECIPE.changed({"rooms": 0.5}), "normals", seed=1)
    batches = generate_batches(dataset, 8)
    next(batches)
    assert np.array_equal(next(batches)["image"], next(generate_batches(dataset, 8, 8))["image"])


def test_ranks_and_streaming_cover_every_frame(packed_takes):
    dataset = SampleDataset(packed_takes, RECIPE.changed({"augment": False}), "body", seed=1)
    first, second = (
        set(next(generate_batches(dataset, 10, rank, world_size=2))["translation"][:, 2])
        for rank in range(2)
    )
    assert len(first) == len(second) == 10
    assert first.isdisjoint(second)
    streamed = generate_batches(dataset, 16, memory_bytes=1)
    depths = [set(next(streamed)["translation"][:, 2]) for _ in range(5)]
    assert len(depths[0]) == 16
    assert set.union(*depths) == first | second
