"""Stage 2 with its own backbone and with pretrained encoders, each trained for the same time.

    python -m benchmarks.sfp_encoders DATASET [--minutes M]

DATASET is a set from `polarrig simulate --sfp-set --realistic`. Stage 1 is the bundled run's.
Without a GPU, the time is that of one core. The encoders are downloaded from Hugging Face.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Dinov2Model

from benchmarks.common import CACHE_DIRECTORY, print_metric
from sfp_models.checkpoints import TrainingRun
from sfp_models.networks.backbone import ResNetBackbone
from sfp_models.pretrained import PRETRAINED_DIRECTORY
from sfp_models.training import Options, train

IMAGENET_CHANGES = {"body.backbone": "resnet18", "body.pretrained": True}
DINOV2_RATE_FACTOR = 1 / 100
"""At the head's learning rate, a transformer's pretrained features are lost in a few steps."""


class Dinov2Backbone(nn.Module):
    """DINOv2-small, with its tokens resampled to a ResNet's strides as in ViTDet."""

    level_channels = (1, 96, 192, 384)

    def __init__(self, _architecture: str, in_channels: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(in_channels, 3, 1)
        self.encoder = Dinov2Model.from_pretrained("facebook/dinov2-small")
        for module in list(self.encoder.modules()):
            for name, _ in list(module.named_parameters(recurse=False)):
                nn.utils.parametrize.register_parametrization(module, name, ScaledUpdate())
        self.projections = nn.ModuleList(nn.Conv2d(384, n, 1) for n in self.level_channels)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the features of `images` at strides 4 to 32. The head ignores the first."""
        side = images.shape[-1] // 16
        inputs = functional.interpolate(self.stem(images), 14 * side, mode="bilinear")
        tokens = self.encoder(inputs).last_hidden_state[:, 1:]
        maps = tokens.mT.unflatten(2, (side, side))
        return [
            functional.interpolate(projection(maps), 4 * side >> level, mode="bilinear")
            for level, projection in enumerate(self.projections)
        ]


class ScaledUpdate(nn.Module):
    """Stores weights at a larger scale, which lowers their learning rate under Adam or Muon."""

    def forward(self, stored: Tensor) -> Tensor:
        return stored * DINOV2_RATE_FACTOR

    def right_inverse(self, weights: Tensor) -> Tensor:
        return weights / DINOV2_RATE_FACTOR


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--minutes", type=float, default=2, help="for each encoder")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    recipe = TrainingRun.open(PRETRAINED_DIRECTORY).info.recipe
    options = Options(
        arguments.minutes,
        normals_from=PRETRAINED_DIRECTORY,
        cache=CACHE_DIRECTORY / "sfp" / "cache",
        clock=time.monotonic if torch.cuda.is_available() else time.process_time,
    )
    for title, changes, backbone_class in (
        (f"{recipe.body.backbone}, from random weights", {}, ResNetBackbone),
        ("ResNet-18, from ImageNet", IMAGENET_CHANGES, ResNetBackbone),
        ("DINOv2-small", {}, Dinov2Backbone),
    ):
        with (
            TemporaryDirectory() as directory,
            patch("sfp_models.networks.body_net.ResNetBackbone", backbone_class),
            patch("sfp_models.training.trainer._CHECKPOINTS_PER_STAGE", 1),
        ):
            run_recipe = recipe.changed(changes)
            results = train(arguments.dataset, Path(directory), run_recipe, options, lambda _: None)
        progress = results["body"]
        print_metric(title, f"{progress.best_error:.1f} mm", f"{progress.samples:,} samples")


if __name__ == "__main__":
    main()
