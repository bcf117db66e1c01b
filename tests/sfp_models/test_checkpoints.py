"""Tests of checkpoint safety, versions and migration."""

import shutil

import pytest
import torch

from fitting.model_files import load_body_model
from polarrig.errors import PolarrigError
from sfp_models.checkpoints import load_checkpoint
from sfp_models.inference.predictor import Predictor
from sfp_models.networks.factory import build_body_network, build_normal_network
from sfp_models.pretrained import write_weights
from sfp_models.recipes import RECIPES


def test_loading_a_checkpoint_executes_no_code(trained_run, tmp_path):
    marker_path = tmp_path / "executed"

    class FileCreatingPickle:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    run = shutil.copytree(trained_run, tmp_path / "run")
    torch.save({"version": 1, "weights": FileCreatingPickle()}, run / "normals.pt")
    with pytest.raises(PolarrigError, match="not a polarrig checkpoint"):
        Predictor(run)
    assert not marker_path.exists()


@pytest.mark.parametrize("offset_fraction", [0, 0.3, 0.7, 0.99])
def test_checkpoint_with_a_zeroed_block_is_rejected(offset_fraction, tmp_path):
    path = tmp_path / "normals.pt"
    torch.save({"version": 2, "weights": {"bias": torch.ones(10_000)}}, path)
    with path.open("r+b") as file:
        file.seek(int(offset_fraction * path.stat().st_size))
        file.write(bytes(512))
    with pytest.raises(PolarrigError, match="is corrupt"):
        load_checkpoint(path)


def test_published_weights_round_trip_and_reject_a_zeroed_block(tmp_path):
    path, weights = tmp_path / "normals.safetensors", {"kernel": torch.ones(100, 100) / 3}
    write_weights(path, {"version": 2, "body_model_digests": {"male": "0"}, "weights": weights})
    checkpoint = load_checkpoint(path)
    assert checkpoint["body_model_digests"] == {"male": "0"}
    assert torch.equal(checkpoint["weights"]["kernel"], weights["kernel"].half())
    path.write_bytes(path.read_bytes()[:-512] + bytes(512))
    with pytest.raises(PolarrigError, match="fail their checksum"):
        load_checkpoint(path)


def test_unknown_checkpoint_version_is_rejected(tmp_path):
    torch.save({"version": 3}, tmp_path / "normals.pt")
    with pytest.raises(PolarrigError, match="version 3; expected 1 to 2"):
        load_checkpoint(tmp_path / "normals.pt")


@pytest.mark.parametrize(
    ("recipe_name", "version_1_keys"),
    [
        (
            "default",
            "down.0.0.0.weight up.0.narrow.weight up.3.mix.1.bias guess.bias refine.1.weight "
            "head.to_middle.narrow.weight head.to_fine.mix.0.weight head.mix.0.weight "
            "head.maps.bias head.overall.weight backbone.layer2.0.downsample.0.weight",
        ),
        ("tmm2022", "hint_encoder.levels.0.0.0.weight head.start head.last.weight"),
        ("hmr", "prior_encoder.levels.0.0.0.weight head.hidden.3.bias backbone.conv1.weight"),
    ],
)
def test_version_1_keys_migrate_to_the_present_names(recipe_name, version_1_keys, tmp_path):
    weights = dict.fromkeys(version_1_keys.split(), torch.zeros(1))
    path = tmp_path / "checkpoint.pt"
    torch.save({"version": 1, "weights": weights, "progress": {"share": 0.5, "samples": 8}}, path)
    checkpoint, recipe = load_checkpoint(path), RECIPES[recipe_name]
    with torch.device("meta"):
        normal_network = build_normal_network(recipe)
        body_network = build_body_network(recipe, {"neutral": load_body_model()})
    present_keys = normal_network.state_dict().keys() | body_network.state_dict().keys()
    assert len(checkpoint["weights"].keys() & present_keys) == len(weights)
    assert checkpoint["progress"] == {"completed_fraction": 0.5, "samples": 8}
