"""Tests of the public PyTorch dataset."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader

from polarrig import Dataset, PolarrigError, TorchDataset


def test_samples_equal_the_labels_of_their_split(sfp_set):
    samples = pickle.loads(pickle.dumps(TorchDataset(sfp_set, "train", every=4)))
    take = Dataset.open(sfp_set).split("train")[-1]
    sample = samples[-1]
    assert (len(samples), sample["take"], sample["frame"]) == (16, take.name, 12)
    assert sample["image"].permute(1, 2, 0).numpy() == pytest.approx(take.polar(12))
    assert sample["joints"].numpy() == pytest.approx(take.bodies.joints[12], abs=1e-6)
    with pytest.raises(IndexError):
        samples[16]


@pytest.mark.parametrize("size", [None, 48, 96])
def test_batches_have_joints_inside_the_mask(sfp_set, size):
    batch = next(iter(DataLoader(TorchDataset(str(sfp_set), size=size), batch_size=8)))
    side = size or 64
    assert batch["normals"].shape == (8, 3, side, side)
    columns, rows = batch["joints_px"].round().long().unbind(-1)
    assert batch["mask"][torch.arange(8)[:, None], rows, columns].float().mean() > 0.85
    lengths = batch["normals"].norm(dim=1)[batch["mask"]]
    assert (lengths - 1).abs().median() < 1e-5


def test_invalid_selection_is_refused(sfp_set):
    with pytest.raises(PolarrigError, match="val split has no labelled frames"):
        TorchDataset(sfp_set, "val")
    with pytest.raises(PolarrigError, match="size=0"):
        TorchDataset(sfp_set, size=0)
