"""Types, tensor operations and layers that the networks share."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from polarrig import polarization

_STOKES_FROM_CHANNELS = tuple(map(tuple, polarization.STOKES_FROM_CHANNELS.tolist()))

type Batch = dict[str, Tensor]
"""Collated samples, with the keys that `SampleDataset` documents."""


class NormalMaps(NamedTuple):
    """The output of stage 1. Each field has shape (batch, channels, height, width)."""

    normals: Tensor
    """Normals that point towards the camera. They are not always of unit length."""
    class_logits: Tensor
    """Logits of the background, then of the person or of each of the two candidate normals."""
    coarse_normals: Tensor | None = None

    @property
    def person_probability(self) -> Tensor:
        """The probability that a pixel shows the person, shape (batch, 1, height, width)."""
        return 1 - self.class_logits.softmax(1)[:, :1]

    @property
    def masked_normals(self) -> Tensor:
        """Unit normals scaled by `person_probability`, which are the input of stage 2."""
        return normalize_channels(self.normals) * self.person_probability


def get_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    """Return `values` as a cached tensor. Each copy to a GPU would wait for its queued work."""
    if torch.compiler.is_compiling():  # A compiled graph stores its own constants.
        return torch.tensor(values, device=device)
    return _get_cached_constant(values, device)


@cache
def _get_cached_constant(values: tuple[Any, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # The tensor may later take part in training.
        return torch.tensor(values, device=device)


def to_channels_first(images: Tensor) -> Tensor:
    """View (batch, height, width, channels) as (batch, channels, height, width), without a copy."""
    return images.permute(0, 3, 1, 2)


def concatenate_channels(*maps: Tensor) -> Tensor:
    """Concatenate maps along axis 1, in the channels-last memory format that convolves fastest."""
    return to_channels_first(torch.cat([tensor.permute(0, 2, 3, 1) for tensor in maps], -1))


def normalize_channels(vectors: Tensor) -> Tensor:
    """Normalize along axis 1 in float32, with a gradient that stays finite at zero."""
    vectors = vectors.float()
    return vectors * (vectors.square().sum(1, keepdim=True) + 1e-8).rsqrt()


def compute_candidate_normals(batch: Batch) -> tuple[Tensor, Tensor]:
    """Compute the two diffuse normals that explain each pixel of `batch["image"]`.

    Returns:
        Two maps of shape (batch, 3, height, width), whose azimuths differ by 180 degrees.
    """
    image = batch["image"]
    # The polarized signal is 1% of the intensity, which bfloat16 cannot resolve.
    with torch.autocast(image.device.type, enabled=False):
        stokes = image @ get_constant(_STOKES_FROM_CHANNELS, image.device)
    x, y, z = polarization.compute_upward_normal(stokes)
    first, second = torch.stack([x, y, z], -1), torch.stack([-x, -y, z], -1)
    return to_channels_first(first), to_channels_first(second)


def build_conv_block(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Sequential:
    """Build a padded convolution followed by batch normalization and ReLU."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class DecoderBlock(nn.Module):
    """Upsamples coarse features and merges them with skip features of twice the resolution."""

    def __init__(self, coarse_channels: int, skip_channels: int, out_channels: int) -> None:
        super().__init__()
        self.projection = nn.Conv2d(coarse_channels, skip_channels, 1, bias=False)
        self.conv_block = build_conv_block(skip_channels, out_channels)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        projected = self.projection(coarse)
        with torch.autocast(coarse.device.type, enabled=False):  # It would convert to float32.
            upsampled = functional.interpolate(projected, scale_factor=2)
        return self.conv_block(skip + upsampled)
