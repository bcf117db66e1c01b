"""The parts of training that differ between the stages: inputs, error metric and visualization."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from polarrig.utils.arrays import ImageArray
from polarrig.visualization.colormaps import render_intensity, render_normals
from polarrig.visualization.skeleton import draw_skeleton
from sfp_models.networks.body_net import BodyNet, BodyNetOutput, project_to_crop
from sfp_models.networks.factory import NormalNet
from sfp_models.networks.layers import Batch, NormalMaps, normalize_channels, to_channels_first
from sfp_models.recipes import StageName

_RENDERED_SAMPLE_COUNT = 6
_LABEL_COLOR = (80, 200, 80)
_ESTIMATE_COLOR = (0, 140, 255)


class TrainingTask(Protocol):
    """The interface between the trainer and one stage's network."""

    stage: StageName
    error_unit: str

    @property
    def network(self) -> NormalNet | BodyNet: ...

    def list_networks(self) -> list[torch.nn.Module]:
        """List the networks that a training step runs."""

    def prepare_inputs(self, batch: Batch, completed_fraction: float = 1) -> Batch:
        """Add what earlier stages contribute to `batch` at this fraction of the schedule."""

    def compute_errors(self, output: Any, batch: Batch) -> Tensor:
        """Compute one error, in `error_unit`, for each labelled pixel or joint."""

    def render_output(self, output: Any, batch: Batch) -> ImageArray:
        """Render the first samples' outputs and labels as a BGR image."""


@dataclass
class NormalTask:
    """The `TrainingTask` of stage 1."""

    network: NormalNet
    stage: StageName = "normals"
    error_unit: str = "degrees"

    def list_networks(self) -> list[torch.nn.Module]:
        return [self.network]

    def prepare_inputs(self, batch: Batch, completed_fraction: float = 1) -> Batch:
        return batch

    def compute_errors(self, output: NormalMaps, batch: Batch) -> Tensor:
        cosines = (normalize_channels(output.normals) * to_channels_first(batch["normals"])).sum(1)
        return cosines[batch["labelled"]].clamp(-1, 1).acos().rad2deg()

    def render_output(self, output: NormalMaps, batch: Batch) -> ImageArray:
        """Render three rows: the images, the estimated normals and the labelled normals."""
        estimated = normalize_channels(output.normals) * (output.person_probability > 0.5)
        return np.vstack(
            [
                render_intensity(_tile_samples(batch["image"])),
                render_normals(_tile_samples(estimated.permute(0, 2, 3, 1))),
                render_normals(_tile_samples(batch["normals"])),
            ]
        )


@dataclass
class BodyTask:
    """The `TrainingTask` of stage 2."""

    network: BodyNet
    normal_network: NormalNet | None
    """The trained stage 1, or None if the body network takes no normals."""
    stage: StageName = "body"
    error_unit: str = "mm"

    def list_networks(self) -> list[torch.nn.Module]:
        return [self.network, self.normal_network] if self.normal_network else [self.network]

    def prepare_inputs(self, batch: Batch, completed_fraction: float = 1) -> Batch:
        """Add the labelled normals early in the schedule, and stage 1's estimates later."""
        if self.normal_network is None:
            return batch
        if completed_fraction < self.network.stage.labels_until:
            normals = to_channels_first(batch["normals"])
        else:
            with torch.no_grad():
                # In training mode the batch-norm statistics would change even without gradients.
                normals = self.normal_network.eval()(batch).masked_normals
        # Other strides would make the network compile again.
        return batch | {"estimated_normals": normals.contiguous(memory_format=torch.channels_last)}

    def compute_errors(self, output: BodyNetOutput, batch: Batch) -> Tensor:
        """Compute the joint errors with the true translation."""
        joints = output.joints + batch["translation"][:, None]
        return 1000 * (joints - batch["joints"]).norm(dim=-1).flatten()

    def render_output(self, output: BodyNetOutput, batch: Batch) -> ImageArray:
        """Draw the labelled skeletons in green and the estimated ones in orange."""
        image, size = render_intensity(_tile_samples(batch["image"])), batch["image"].shape[1]
        estimated = output.joints + output.translation[:, None]
        for joints, color in ((batch["joints"], _LABEL_COLOR), (estimated, _ESTIMATE_COLOR)):
            skeletons = project_to_crop(joints, batch)[:_RENDERED_SAMPLE_COUNT].cpu().numpy()
            for column, coordinates in enumerate(skeletons):
                draw_skeleton(image, (coordinates + np.array([column, 0])) * size - 0.5, color)
        return image


def _tile_samples(images: Tensor) -> ImageArray:
    """Concatenate the first images of (batch, height, width, channels) horizontally."""
    return torch.hstack(list(images[:_RENDERED_SAMPLE_COUNT])).float().cpu().numpy()
