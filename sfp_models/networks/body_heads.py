"""Heads that estimate body shape, joint rotations and position from a backbone's features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fitting.model.body import BETA_COUNT, JOINT_COUNT
from sfp_models.networks.kinematics import convert_6d_to_matrices
from sfp_models.networks.layers import Batch, DecoderBlock, build_conv_block, get_constant
from sfp_models.recipes import BodyStage

_IDENTITY_6D = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)
_UPRIGHT_6D = (1.0, 0.0, 0.0, 0.0, -1.0, 0.0)
"""The rotation of an upright body that faces the camera, whose y axis points down."""
_INITIAL_TRANSLATION_M = (0, 0, 4)
_HMR_HIDDEN_WIDTH = 1024
_HMR_ITERATION_COUNT = 3

_NOMINAL_CROP_SPAN_M = 2.0
"""The approximate side of a crop at the person's distance."""
_HEATMAP_LOGIT_SCALE = 3
_LOG_SPAN_SCALE = 0.1
_DEPTH_SCALE_M = 0.2


class HeatmapKeypoints(NamedTuple):
    """Joints located directly in the image, unconstrained by the body model."""

    positions: Tensor
    """Positions in the camera frame in metres, shape (batch, 24, 3)."""
    log_heatmaps: Tensor
    """Each joint's log probability over the crop, shape (batch, 24, rows, columns)."""


class RegressionHead(nn.Module):
    """Regresses the body parameters from pooled features.

    The paper's head is one linear layer to 85 values, or to 157 with 6D rotations. HMR's head
    refines the parameters in three iterations.

    Args:
        level_channels: The channel count of each backbone level, finest first.
        stage: The settings of stage 2.
    """

    initial_parameters: Tensor

    def __init__(self, level_channels: list[int], stage: BodyStage) -> None:
        super().__init__()
        identity = _IDENTITY_6D if stage.rotations == "6d" else (0.0, 0, 0)
        upright = _UPRIGHT_6D if stage.rotations == "6d" else (torch.pi, 0, 0)
        initial = torch.tensor(
            [*[0] * BETA_COUNT, *upright, *identity * (JOINT_COUNT - 1), *_INITIAL_TRANSLATION_M]
        )
        self.register_buffer("initial_parameters", initial)
        self.is_iterative = stage.head == "iterative"
        self.hidden_layers = nn.Sequential()
        if self.is_iterative:
            for in_features in (level_channels[-1] + len(initial), _HMR_HIDDEN_WIDTH):
                self.hidden_layers.extend(
                    [nn.Linear(in_features, _HMR_HIDDEN_WIDTH), nn.ReLU(), nn.Dropout()]
                )
        hidden_width = _HMR_HIDDEN_WIDTH if self.is_iterative else level_channels[-1]
        self.output_layer = nn.Linear(hidden_width, len(initial))
        nn.init.normal_(self.output_layer.weight, std=1e-3)

    def forward(self, levels: list[Tensor], batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Estimate the body parameters from the backbone's feature `levels`.

        Returns:
            The betas (batch, 10), the parent-relative rotations (batch, 24, 3 or 6) in the
            recipe's representation, and the translation (batch, 3) in metres.
        """
        features = levels[-1].mean((2, 3))
        parameters = self.initial_parameters.expand(len(features), -1)
        for _ in range(_HMR_ITERATION_COUNT if self.is_iterative else 1):
            inputs = torch.cat([features, parameters], 1) if self.is_iterative else features
            parameters = parameters + self.output_layer(self.hidden_layers(inputs))
        rotations = parameters[:, BETA_COUNT:-3].unflatten(1, (JOINT_COUNT, -1))
        return parameters[:, :BETA_COUNT], rotations, parameters[:, -3:]


class HeatmapHead(nn.Module):
    """Locates each joint with a heatmap, and regresses its depth and rotation from features there.

    Convolutions learn to localize from far fewer samples than regression on pooled features needs.

    Args:
        level_channels: The channel count of each backbone level, finest first.
    """

    def __init__(self, level_channels: list[int]) -> None:
        super().__init__()
        _, fine, middle, coarse = level_channels
        width = min(2 * fine, 256)
        self.context = nn.Sequential(
            nn.Linear(coarse, coarse), nn.ReLU(), nn.Linear(coarse, coarse)
        )
        self.middle_decoder = DecoderBlock(coarse, middle, middle)
        self.fine_decoder = DecoderBlock(middle, fine, width)
        self.conv_block = build_conv_block(width, width, kernel_size=1)
        # For each joint: a logit, and the offsets in x and y from the centre of the cell.
        self.heatmap_layer = nn.Conv2d(width, 3 * JOINT_COUNT, 1)
        # For each joint: a linear map to a 6D rotation and a depth.
        self.readout = nn.Parameter(torch.zeros(JOINT_COUNT, width, 7))
        self.global_regressor = nn.Linear(coarse, BETA_COUNT + 1)
        nn.init.zeros_(self.global_regressor.weight)

    def forward(
        self, levels: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Tensor, HeatmapKeypoints]:
        """Estimate the body from the backbone's feature `levels` and the cameras in `batch`.

        Returns:
            The betas (batch, 10), the joint rotations (batch, 24, 3, 3) in the camera frame, and
            the keypoints.
        """
        _, fine, middle, coarse = levels
        pooled = coarse.mean((2, 3))
        coarse = coarse + self.context(pooled)[..., None, None]
        features = self.conv_block(self.fine_decoder(self.middle_decoder(coarse, middle), fine))
        logits, offsets_x, offsets_y = self.heatmap_layer(features).flatten(2).chunk(3, 1)
        log_heatmaps = (_HEATMAP_LOGIT_SCALE * logits).log_softmax(-1)
        heatmaps, side = log_heatmaps.exp(), features.shape[-1]
        cell_centers = torch.arange(side, device=heatmaps.device) + 0.5
        x = (heatmaps * (cell_centers.repeat(side) + offsets_x)).sum(-1) / side
        y = (heatmaps * (cell_centers.repeat_interleave(side) + offsets_y)).sum(-1) / side
        camera_matrix = batch["camera_matrix"]
        inverse_matrix, _ = torch.linalg.inv_ex(camera_matrix)  # Checking would wait for the GPU.
        rays = torch.stack([x, y, torch.ones_like(x)], -1) @ inverse_matrix.mT

        joint_features = heatmaps @ features.flatten(2).mT
        joint_outputs = torch.einsum("bjc,jco->bjo", joint_features, self.readout)
        rotations_6d, depths = joint_outputs.split([6, 1], -1)
        betas, log_span = self.global_regressor(pooled).split([BETA_COUNT, 1], 1)
        focal_length = camera_matrix[:, :1, 0]
        mean_range_m = focal_length * _NOMINAL_CROP_SPAN_M * torch.exp(_LOG_SPAN_SCALE * log_span)
        relative_depths = depths - depths.mean(1, keepdim=True)
        ranges_m = mean_range_m[..., None] + _DEPTH_SCALE_M * relative_depths
        # A crop shows the body's rotation relative to the line of sight, not to the optical axis.
        upright = get_constant(_UPRIGHT_6D, rotations_6d.device)
        view_from_joint = convert_6d_to_matrices(rotations_6d + upright)
        camera_from_joint = batch["camera_from_view"][:, None] @ view_from_joint
        positions = functional.normalize(rays, dim=-1) * ranges_m
        keypoints = HeatmapKeypoints(positions, log_heatmaps.unflatten(2, (side, side)))
        return betas, camera_from_joint, keypoints
