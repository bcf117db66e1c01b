"""The normal networks of Zou et al., ECCV 2020 and TMM 2022.

Both classify each pixel between the two candidate normals, fuse the candidates, and refine the
fused normal.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from sfp_models.networks.layers import (
    Batch,
    NormalMaps,
    build_conv_block,
    compute_candidate_normals,
    concatenate_channels,
    normalize_channels,
    to_channels_first,
)
from sfp_models.recipes import NormalStage

_LEVEL_COUNT = 6
_FUSION_LOGIT_SCALE = 10  # The authors' factor on the logits before fusion.
_IGNORED_CLASS = -1


class ConvEncoder(nn.Module):
    """Six levels, each of which halves the resolution. The first has `width` channels."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        widths = [width << level for level in range(_LEVEL_COUNT)]
        self.levels = nn.ModuleList(
            nn.Sequential(
                build_conv_block(fine, coarse, stride=2),
                build_conv_block(coarse, coarse),
                build_conv_block(coarse, coarse),
            )
            for fine, coarse in pairwise([in_channels, *widths])
        )

    def forward(self, *maps: Tensor) -> list[Tensor]:
        """Encode the concatenated `maps`, and return each level's features, finest first."""
        features = [concatenate_channels(*maps)]
        for level in self.levels:
            features.append(level(features[-1]))
        return features[1:]


class ConvDecoder(nn.Module):
    """Decodes encoder features to three channels. No skip connection is at full resolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width << level for level in reversed(range(_LEVEL_COUNT))]
        self.levels = nn.ModuleList(
            nn.Sequential(
                nn.ConvTranspose2d(
                    coarse, fine, 3, stride=2, padding=1, output_padding=1, bias=False
                ),
                nn.BatchNorm2d(fine),
                nn.ReLU(inplace=True),
                build_conv_block(fine, fine),
                # The output level has no final ReLU.
                build_conv_block(fine, fine) if fine != 3 else build_conv_block(fine, fine)[:-1],
            )
            for coarse, fine in pairwise([*widths, 3])
        )

    def forward(self, *encodings: list[Tensor]) -> Tensor:
        """Decode the level-wise sum of the outputs of any number of `ConvEncoder`s."""
        features = torch.zeros(())
        for level, *skips in zip(self.levels, *map(reversed, encodings), strict=True):
            features = level(sum(skips, features))
        return features.float()


def fuse_candidates(class_logits: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Blend the two candidate normals by their class probabilities (equation 4).

    Args:
        class_logits: Logits of the background, `first` and `second`.
        first: The first candidate. All three arguments have shape (batch, 3, height, width).
        second: The second candidate.

    Returns:
        The soft person mask and the unit normal. Their product is the paper's fused normal.
    """
    probabilities = (_FUSION_LOGIT_SCALE * class_logits).softmax(1)
    background, first_weight, second_weight = probabilities.split(1, 1)
    return 1 - background, normalize_channels(first_weight * first + second_weight * second)


def _compute_class_loss(class_logits: Tensor, batch: Batch) -> Tensor:
    """Cross-entropy against the background (0) or the candidate nearer to the label (1 or 2)."""
    classes = batch["mask"].long()
    if batch["image"].shape[-1] == 4:
        first, second = compute_candidate_normals(batch)
        classes += ((second - first) * to_channels_first(batch["normals"])).sum(1) > 0
    classes = classes.masked_fill(batch["mask"] & ~batch["labelled"], _IGNORED_CLASS)
    return functional.cross_entropy(class_logits, classes, ignore_index=_IGNORED_CLASS)


class Eccv2020Net(nn.Module):
    """The ECCV 2020 network and its ablations. The arguments are those of `GuidedNet`."""

    def __init__(self, stage: NormalStage, image_channels: int) -> None:
        super().__init__()
        self.stage = stage
        prior_channels = {"fused": 9, "ambiguous": 6, "none": 0}[stage.priors]
        self.class_encoder = ConvEncoder(image_channels + min(prior_channels, 6), stage.width)
        self.class_decoder = ConvDecoder(stage.width)
        self.image_encoder = ConvEncoder(image_channels, stage.width)
        self.prior_encoder = ConvEncoder(prior_channels, stage.width) if prior_channels else None
        self.normal_decoder = ConvDecoder(stage.width)

    def forward(self, batch: Batch) -> NormalMaps:
        image = to_channels_first(batch["image"])
        priors = [*compute_candidate_normals(batch)] if self.prior_encoder else []
        class_logits = self.class_decoder(self.class_encoder(image, *priors))
        if self.stage.priors == "fused":
            priors.append(torch.mul(*fuse_candidates(class_logits, *priors)))
        encodings = [self.image_encoder(image)]
        if self.prior_encoder:
            encodings.append(self.prior_encoder(*priors))
        return NormalMaps(self.normal_decoder(*encodings), class_logits)

    def compute_loss(self, maps: NormalMaps, batch: Batch) -> Tensor:
        """Compute equation 5, which is a mean over all pixels."""
        cosines = (normalize_channels(maps.normals) * to_channels_first(batch["normals"])).sum(1)
        normal_loss = ((1 - cosines) * batch["labelled"]).mean()
        return self.stage.class_weight * _compute_class_loss(maps.class_logits, batch) + normal_loss


class Tmm2022Net(nn.Module):
    """The TMM 2022 network, which adds a coarse normal. The arguments are those of `GuidedNet`."""

    def __init__(self, stage: NormalStage, image_channels: int) -> None:
        super().__init__()
        self.stage = stage
        self.image_encoder = ConvEncoder(image_channels, stage.width)
        self.candidate_encoder = ConvEncoder(6, stage.width)
        self.guidance_encoder = ConvEncoder(7, stage.width)
        self.class_decoder = ConvDecoder(stage.width)
        self.coarse_decoder = ConvDecoder(stage.width)
        self.normal_decoder = ConvDecoder(stage.width)

    def forward(self, batch: Batch) -> NormalMaps:
        candidates = compute_candidate_normals(batch)
        image_features = self.image_encoder(to_channels_first(batch["image"]))
        candidate_features = self.candidate_encoder(*candidates)
        class_logits = self.class_decoder(candidate_features)
        coarse = self.coarse_decoder(image_features, candidate_features)
        mask, fused = fuse_candidates(class_logits, *candidates)
        cosine_distance = 1 - (fused * normalize_channels(coarse)).sum(1, keepdim=True)
        guidance = mask.detach() * concatenate_channels(fused, coarse, cosine_distance)
        normals = self.normal_decoder(image_features, self.guidance_encoder(guidance))
        return NormalMaps(normals, class_logits, coarse)

    def compute_loss(self, maps: NormalMaps, batch: Batch) -> Tensor:
        """Compute the loss of the authors' released code."""
        assert maps.coarse_normals is not None
        target, labelled = to_channels_first(batch["normals"]), batch["labelled"]
        estimates = maps.normals, maps.coarse_normals
        final_error, coarse_error = (
            1 - (normalize_channels(normals) * target).sum(1) for normals in estimates
        )
        coarse_error = functional.smooth_l1_loss(
            coarse_error, 0 * coarse_error, reduction="none", beta=0.5
        )
        length_error = sum((normals.norm(dim=1) - 1).square() for normals in estimates)
        errors = final_error + coarse_error + 0.2 * length_error
        normal_loss = (errors * labelled).sum() / labelled.sum().clamp(min=1)
        return self.stage.class_weight * _compute_class_loss(maps.class_logits, batch) + normal_loss
