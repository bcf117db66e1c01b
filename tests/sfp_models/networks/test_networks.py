"""Tests of the networks' sizes, gradients, outputs and losses."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.utils.data import default_collate

from fitting.model_files import load_body_model
from sfp_models.datasets.cache import pack_frames
from sfp_models.datasets.frames import load_labelled_frames
from sfp_models.datasets.samples import SampleDataset
from sfp_models.networks.body_heads import HeatmapKeypoints
from sfp_models.networks.factory import build_body_network, build_normal_network
from sfp_models.networks.layers import NormalMaps, compute_candidate_normals, to_channels_first
from sfp_models.networks.paper_nets import fuse_candidates
from sfp_models.recipes import RECIPES

MODELS = {"neutral": load_body_model()}
COLOR_SETTINGS = {"image": "color", "normals.priors": "none"}


@pytest.fixture(scope="module")
def make_batch(sfp_set, tmp_path_factory):
    """Return a function that collates two unaugmented 64 px samples for a recipe and a stage."""
    takes = load_labelled_frames(sfp_set, every=8)[:1]
    cache_directory = tmp_path_factory.mktemp("cache")

    def collate_samples(recipe, stage):
        recipe = recipe.changed({"size": 64})
        packed_takes = pack_frames(takes, recipe, cache_directory)
        dataset = SampleDataset(packed_takes, recipe, stage, seed=None)
        batch = default_collate([dataset[0], dataset[1]])
        return batch | {"estimated_normals": torch.zeros(2, 3, 64, 64)}

    return collate_samples


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def assert_finite_gradients(network, batch):
    network.compute_loss(network(batch), batch).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.parametrize(
    ("name", "normal_count", "body_count_millions"),
    [("eccv2020", 7_481_760, 23.69), ("tmm2022", 8_268_876, 23.84)],
)
def test_paper_networks_have_the_released_parameter_counts(name, normal_count, body_count_millions):
    with torch.device("meta"):
        assert count_parameters(build_normal_network(RECIPES[name])) == normal_count
        body_count = count_parameters(build_body_network(RECIPES[name], MODELS))
    assert round(body_count / 1e6, 2) == body_count_millions


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(
            (name, {"normals.priors": priors})
            for name in ("default", "eccv2020")
            for priors in ("fused", "ambiguous", "none")
        ),
        ("default", COLOR_SETTINGS),
        ("eccv2020", COLOR_SETTINGS),
        ("tmm2022", {}),
    ],
)
def test_normal_network_has_finite_gradients_for_all_parameters(make_batch, name, changes):
    recipe = RECIPES[name].changed(changes | {"normals.width": 2})
    assert_finite_gradients(build_normal_network(recipe), make_batch(recipe, "normals"))


@pytest.mark.parametrize("name", RECIPES)
def test_body_network_has_finite_gradients_and_matches_the_body_model(make_batch, name):
    recipe = RECIPES[name].changed({"body.backbone": "slim"})
    network, batch = build_body_network(recipe, MODELS), make_batch(recipe, "body")
    assert_finite_gradients(network, batch)
    with torch.no_grad():
        output = network.eval()(batch)
    pose = Rotation.from_matrix(output.parent_from_joint[0].numpy()).as_rotvec()
    posed = MODELS["neutral"].with_shape(output.betas[0].numpy()).with_pose(pose, np.zeros(3))
    assert np.abs(posed.joints - output.joints[0].numpy()).max() < 1e-4


def test_true_keypoints_correct_noisy_rotations(make_batch, monkeypatch):
    network = build_body_network(RECIPES["default"], MODELS)
    batch = make_batch(RECIPES["default"], "body")
    shaped = MODELS["neutral"].with_shape(batch["betas"][0].numpy())
    noisy_pose = batch["pose"].numpy() + np.random.default_rng(0).normal(0, 0.15, (2, 24, 3))
    rotations = torch.tensor(shaped.with_pose(noisy_pose, np.zeros(3)).world_from_joint).float()
    head_output = batch["betas"], rotations, HeatmapKeypoints(batch["joints"], None)
    monkeypatch.setattr(network.head, "forward", lambda *_: head_output)
    regressed_error, corrected_error = (
        (output.joints + output.translation[:, None] - batch["joints"]).norm(dim=-1).mean()
        for output in (network.train()(batch), network.eval()(batch))
    )
    assert corrected_error < 0.3 * regressed_error


def test_correct_classes_fuse_to_the_label_with_zero_loss(make_batch):
    recipe = RECIPES["eccv2020"].changed({"normals.width": 2})
    batch = make_batch(recipe, "normals")
    target, mask = to_channels_first(batch["normals"]), batch["mask"]
    first, second = compute_candidate_normals(batch)
    classes = 1 + ((second - target).norm(dim=1) < (first - target).norm(dim=1)).long()
    logits = 30.0 * to_channels_first(torch.nn.functional.one_hot(classes * mask, 3))
    fused = torch.mul(*fuse_candidates(logits, first, second))
    assert (fused * target).sum(1)[mask].median().acos().rad2deg() < 10
    assert fused.norm(dim=1)[~mask].max() == 0
    network = build_normal_network(recipe)
    assert network.compute_loss(NormalMaps(target, logits), batch) < 1e-4
    reversed_loss = network.compute_loss(NormalMaps(-target, logits), batch).item()
    assert reversed_loss == pytest.approx(2 * mask.numpy().mean(), 1e-3)


def test_paper_body_loss_has_the_published_weights(make_batch):
    recipe = RECIPES["eccv2020"].changed({"body.backbone": "slim"})
    network, batch = build_body_network(recipe, MODELS), make_batch(recipe, "body")
    perturbed = network(batch)._replace(
        betas=batch["betas"] + 1,
        pose=batch["pose"] + 0.1,
        translation=batch["translation"] + 0.1,
        joints=batch["joints"] - batch["translation"][:, None],
    )
    expected = 0.2 * 10 + 0.5 * 72 * 0.01 + 100 * 3 * 0.01 + 3 * 72 * 0.01
    assert network.compute_loss(perturbed, batch).item() == pytest.approx(expected, 1e-4)
