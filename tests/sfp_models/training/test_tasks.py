"""Tests that a training step suits a GPU, on the meta device, which has no values to read."""

import pytest
import torch

from fitting.model_files import load_body_model
from sfp_models.datasets.cache import pack_frames
from sfp_models.datasets.device_samples import DeviceBatcher
from sfp_models.datasets.frame_pool import FramePool, WindowDataset
from sfp_models.datasets.frames import load_labelled_frames
from sfp_models.datasets.loading import SAMPLE_INDEX_LIMIT
from sfp_models.datasets.samples import SampleDataset
from sfp_models.networks.factory import build_body_network, build_normal_network, move_to_device
from sfp_models.recipes import RECIPES
from sfp_models.training.tasks import BodyTask, NormalTask

META_DEVICE = torch.device("meta")


@pytest.mark.parametrize("recipe_name", ["default", "eccv2020", "tmm2022"])
def test_forward_pass_reads_no_value_and_mixes_no_devices(
    recipe_name, sfp_set, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch, "Generator", lambda *_, create=torch.Generator: create())
    autocast = torch.autocast  # It has no meta backend.
    monkeypatch.setattr(torch, "autocast", lambda _, **options: autocast("cpu", **options))
    recipe = RECIPES[recipe_name].changed({"size": 64, "rooms": 1, "body.backbone": "slim"})
    takes = pack_frames(load_labelled_frames(sfp_set, every=8)[:1], recipe, tmp_path)
    normal_network = build_normal_network(recipe)
    body_network = build_body_network(recipe, {"neutral": load_body_model()})
    indices = range(SAMPLE_INDEX_LIMIT)
    for task in (NormalTask(normal_network), BodyTask(body_network, normal_network)):
        move_to_device(task.network, META_DEVICE)
        dataset = SampleDataset(takes, recipe, task.stage, seed=0)
        pool = FramePool(WindowDataset(dataset), indices, META_DEVICE, 2**30, worker_count=0)
        batch = next(DeviceBatcher(dataset, pool, 2).generate_batches(indices))
        loss = task.network.compute_loss(task.network(task.prepare_inputs(batch)), batch)
        assert loss.is_meta
        assert loss.requires_grad
