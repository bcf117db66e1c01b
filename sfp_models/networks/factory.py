"""Construction of the networks that a recipe specifies, and their placement on a device."""

from collections.abc import Mapping

import torch

from fitting.model.body import BodyModel
from sfp_models.datasets.frames import GENDERS
from sfp_models.networks.body_net import BodyNet
from sfp_models.networks.guided_net import GuidedNet
from sfp_models.networks.paper_nets import Eccv2020Net, Tmm2022Net
from sfp_models.recipes import Recipe

type NormalNet = GuidedNet | Eccv2020Net | Tmm2022Net

_NORMAL_NETWORKS: dict[str, type[NormalNet]] = {
    "guided": GuidedNet,
    "eccv2020": Eccv2020Net,
    "tmm2022": Tmm2022Net,
}


def build_normal_network(recipe: Recipe) -> NormalNet:
    """Build the untrained stage 1 network of `recipe`."""
    return _NORMAL_NETWORKS[recipe.normals.network](recipe.normals, recipe.image_channels)


def build_body_network(recipe: Recipe, models: Mapping[str, BodyModel]) -> BodyNet:
    """Build the untrained stage 2 network of `recipe`.

    Args:
        recipe: The recipe.
        models: Body models by gender. The first substitutes for any gender that is absent.
    """
    fallback = next(iter(models.values()))
    ordered_models = [models.get(gender, fallback) for gender in GENDERS]
    return BodyNet(recipe.body, recipe.image_channels, ordered_models)


def select_device(gpu_index: int = 0) -> torch.device:
    """Return the GPU with this index if CUDA is available, and otherwise the CPU."""
    return torch.device("cuda", gpu_index) if torch.cuda.is_available() else torch.device("cpu")


def move_to_device(network: torch.nn.Module, device: torch.device) -> None:
    """Move `network` to `device`, in the channels-last memory format that convolves fastest."""
    network.to(device=device, memory_format=torch.channels_last)  # type: ignore[call-overload]
