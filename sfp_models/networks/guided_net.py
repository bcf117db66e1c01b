"""The default normal network: a small U-Net whose coarse normal resolves the azimuth ambiguity.

The papers classify each pixel as the first or the second candidate normal. That label is
discontinuous wherever the azimuth wraps, although the surface is smooth there. A coarse normal is
continuous, and selecting the candidate nearer to it makes the same choice.
"""

from itertools import pairwise

import torch
from timm.models.resnet import BasicBlock
from torch import Tensor, nn
from torch.nn import functional

from sfp_models.networks.layers import (
    Batch,
    DecoderBlock,
    NormalMaps,
    build_conv_block,
    compute_candidate_normals,
    concatenate_channels,
    get_constant,
    normalize_channels,
    to_channels_first,
)
from sfp_models.recipes import NormalStage

_WIDTH_MULTIPLIERS = (1, 2, 3, 4, 6)
_TOWARDS_CAMERA = (0.0, 0.0, -1.0)
_POLARIZATION_FEATURE_COUNT = 7
"""The number of channels that `_compute_input_features` returns when it has candidates."""
_INTENSITY_OFFSET = 0.02
"""Added to the intensity in logarithms and denominators, to suppress noise in dark pixels."""
_CANDIDATE_LOGIT_SCALE = 16
_RESIDUAL_SCALE = 0.1


class GuidedNet(nn.Module):
    """Estimates normals and a person mask from an image.

    Args:
        stage: The settings of stage 1.
        image_channels: 4 for polarization images, 3 for colour images.
    """

    def __init__(self, stage: NormalStage, image_channels: int) -> None:
        super().__init__()
        self.stage = stage
        widths = [stage.width * multiplier for multiplier in _WIDTH_MULTIPLIERS]
        in_channels = image_channels + 1 if stage.priors == "none" else _POLARIZATION_FEATURE_COUNT
        self.stem = build_conv_block(in_channels, stage.width)
        self.encoder = nn.ModuleList(
            nn.Sequential(
                build_conv_block(fine, coarse, stride=2), build_conv_block(coarse, coarse)
            )
            for fine, coarse in pairwise(widths)
        )
        for level, width in zip(self.encoder[-2:], widths[-2:], strict=True):
            assert isinstance(level, nn.Sequential)
            level.extend(BasicBlock(width, width) for _ in range(stage.blocks))
        self.decoder = nn.ModuleList(
            DecoderBlock(coarse, fine, fine) for coarse, fine in pairwise(widths[::-1])
        )
        self.coarse_head = nn.Conv2d(stage.width, 5, 1)  # A normal and two class logits.
        guidance_channels = 8 if stage.priors == "fused" else 3
        self.refinement_head = nn.Sequential(
            build_conv_block(stage.width + guidance_channels, stage.width),
            nn.Conv2d(stage.width, 4, 1),  # A residual normal and a gate logit.
        )

    def forward(self, batch: Batch) -> NormalMaps:
        """Estimate the maps for `batch["image"]`, shape (batch, height, width, channels)."""
        candidates = None if self.stage.priors == "none" else compute_candidate_normals(batch)
        inputs = _compute_input_features(to_channels_first(batch["image"]), candidates)
        features = self._run_unet(inputs)
        offset, class_logits = self.coarse_head(features).float().split([3, 2], 1)
        coarse = normalize_channels(
            offset + get_constant(_TOWARDS_CAMERA, offset.device)[:, None, None]
        )
        detached = coarse.detach()
        if candidates is None or self.stage.priors != "fused":
            residual = self.refinement_head(concatenate_channels(features, detached))[:, :3]
            return NormalMaps(detached + _RESIDUAL_SCALE * residual, class_logits, coarse)

        first, second = candidates
        preference = (detached * (first - second)).sum(1, keepdim=True)
        fused = torch.lerp(second, first, torch.sigmoid(_CANDIDATE_LOGIT_SCALE * preference))
        correction = fused - detached
        guidance = concatenate_channels(
            features, detached, 4 * correction, first[:, 2:], inputs[:, :1]
        )
        residual, gate = self.refinement_head(guidance).float().split([3, 1], 1)
        normals = detached + gate.sigmoid() * correction + _RESIDUAL_SCALE * residual
        return NormalMaps(normals, class_logits, coarse)

    def compute_loss(self, maps: NormalMaps, batch: Batch) -> Tensor:
        """Compute the mean chordal distance to the labelled normals, plus the mask's loss.

        Like the angular error that is reported, the unsquared distance is not dominated by the
        worst pixels.
        """
        assert maps.coarse_normals is not None
        target, labelled = to_channels_first(batch["normals"]), batch["labelled"]
        final_error, coarse_error = (
            ((normals - target).square().sum(1) + 1e-4).sqrt()
            for normals in (normalize_channels(maps.normals), maps.coarse_normals)
        )
        normal_loss = ((final_error + coarse_error) * labelled).sum() / labelled.sum().clamp(min=1)
        log_odds = maps.class_logits[:, 1] - maps.class_logits[:, 0]
        mask_loss = functional.binary_cross_entropy_with_logits(log_odds, batch["mask"].float())
        return normal_loss + self.stage.class_weight * mask_loss

    def _run_unet(self, inputs: Tensor) -> Tensor:
        skips = [self.stem(inputs)]
        for block in self.encoder:
            skips.append(block(skips[-1]))
        features = skips.pop()
        for block in self.decoder:
            features = block(features, skips.pop())
        return features


def _compute_input_features(image: Tensor, candidates: tuple[Tensor, Tensor] | None) -> Tensor:
    """Return the log intensity, then polarization features that neither wrap nor need albedo."""
    intensity = image.mean(1, keepdim=True)
    log_intensity = torch.log(intensity.clamp(min=0) + _INTENSITY_OFFSET) / 2 + 1
    denominator = intensity + _INTENSITY_OFFSET
    if candidates is None:
        contrast = 4 * (image - intensity) / denominator
        return concatenate_channels(log_intensity, contrast + intensity)
    stokes_ratios = torch.tanh(6 * (image[:, :2] - image[:, 2:]) / denominator)
    x, y, _ = candidates[0].split(1, 1)
    sin_zenith = (x * x + y * y + 1e-8).sqrt()
    confidence = intensity / denominator  # In dark pixels the candidates are noise.
    return concatenate_channels(
        log_intensity,
        intensity,
        stokes_ratios,
        (x * x - y * y) * confidence / sin_zenith,  # The cosine of twice the azimuth, scaled.
        2 * x * y * confidence / sin_zenith,  # The sine of twice the azimuth, scaled.
        sin_zenith * confidence,
    )
