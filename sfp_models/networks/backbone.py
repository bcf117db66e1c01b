"""The feature extractor of stage 2: timm's ResNet (He et al. 2016) without its classifier."""

import logging
from typing import Any, cast

import torch
from timm.models import load_state_dict_from_hf
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from polarrig.errors import PolarrigError

logger = logging.getLogger(__name__)

_SLIM_WIDTH = 24
_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "slim": {
        "block": BasicBlock,
        "layers": (1, 2, 2, 1),
        "channels": tuple(_SLIM_WIDTH << level for level in range(4)),
        # Only timm's deep stem can be narrower than 64 channels. It outputs twice `stem_width`.
        "stem_type": "deep",
        "stem_width": _SLIM_WIDTH // 2,
    },
    "medium": {
        "block": BasicBlock,
        "layers": (2, 2, 2, 2),
        "channels": (48, 96, 160, 256),
        "stem_type": "deep",
        "stem_width": 24,
    },
    "resnet18": {"block": BasicBlock, "layers": (2, 2, 2, 2)},
    "resnet50": {"block": Bottleneck, "layers": (3, 4, 6, 3)},
}


class ResNetBackbone(ResNet):
    """A ResNet that extracts features at four scales.

    Args:
        architecture: "slim", "medium", "resnet18" or "resnet50".
        in_channels: The number of input channels, at least 3.
    """

    def __init__(self, architecture: str, in_channels: int) -> None:
        # The recipes are tuned for torch's default initialization, which replaces timm's below.
        # Forking keeps the weights for a given seed independent of how many values timm draws.
        with torch.random.fork_rng(devices=[]):
            super().__init__(
                in_chans=in_channels,
                num_classes=0,
                zero_init_last=False,
                **_ARCHITECTURES[architecture],
            )
            if architecture == "slim":
                self.add_module("conv1", nn.Conv2d(in_channels, _SLIM_WIDTH, 3, 2, 1, bias=False))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                module.reset_parameters()
        self.architecture = architecture
        self.level_channels = [cast(int, level["num_chs"]) for level in self.feature_info[1:]]

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Return the features of `images` (batch, channels, height, width) at strides 4 to 32."""
        levels = self.forward_intermediates(images, indices=4, intermediates_only=True)
        return cast(list[Tensor], levels)

    def load_imagenet_weights(self) -> None:
        """Load timm's ImageNet weights, which are downloaded once and cached.

        Raises:
            PolarrigError: If the weights cannot be downloaded.
        """
        repository = f"timm/{self.architecture}.a1_in1k"
        logger.info("Loading pretrained weights from %s.", repository)
        try:
            weights = load_state_dict_from_hf(repository, "model.safetensors")
        except Exception as error:  # The hub's exceptions have no common base class.
            raise PolarrigError(
                f"Cannot download {repository} from Hugging Face ({error}). "
                "Connect this machine to the internet, or train with --set body.pretrained=false."
            ) from error
        # The last three input channels, which are the normals if the recipe uses them, take the
        # RGB filters. The other channels take their mean.
        rgb_filters = weights["conv1.weight"]
        filters = rgb_filters.mean(1, keepdim=True).repeat(1, self.in_chans, 1, 1)
        filters[:, -3:] = rgb_filters
        weights["conv1.weight"] = filters
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
