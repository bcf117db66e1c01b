"""The network of stage 2, which estimates shape, pose and translation from an image and normals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import roma
import torch
from smplx.lbs import blend_shapes
from torch import Tensor, nn
from torch.nn import functional

from fitting.model.body import BodyModel
from sfp_models.networks.backbone import ResNetBackbone
from sfp_models.networks.body_heads import HeatmapHead, HeatmapKeypoints, RegressionHead
from sfp_models.networks.kinematics import (
    compute_forward_kinematics,
    compute_relative_rotations,
    convert_6d_to_matrices,
    get_parent_indices,
)
from sfp_models.networks.layers import Batch, concatenate_channels, to_channels_first
from sfp_models.recipes import BodyStage

_BONE_DIRECTION_WEIGHT = 400
"""Per square metre. A 5 cm bone weighs as much as the regressed rotation, and a thigh 60 times."""
_MIN_PROJECTION_DEPTH_M = 0.5
_GEODESIC_CLAMP = 1 - 1e-6
"""Keeps the gradient of the geodesic distance finite at 180 degrees."""
_KEYPOINT_IMAGE_WEIGHT = 3
_KEYPOINT_RANGE_WEIGHT = 3
_HEATMAP_LIKELIHOOD_WEIGHT = 0.1


class BodyNetOutput(NamedTuple):
    """The output of stage 2, in metres in the crop camera's frame. Axis 0 is the batch."""

    betas: Tensor
    parent_from_joint: Tensor
    camera_from_joint: Tensor
    translation: Tensor
    joints: Tensor
    """The body model's joint positions, without `translation`."""
    pose: Tensor | None
    """Rotation vectors, if the head regresses them."""
    keypoints: HeatmapKeypoints | None


class BodyNet(nn.Module):
    """A backbone and a head that estimate SMPL parameters.

    Args:
        stage: The settings of stage 2.
        image_channels: 4 for polarization images, 3 for colour images.
        models: The body models. A sample's `gender` is an index into them.
    """

    rest_joints: Tensor
    joint_shape_dirs: Tensor

    def __init__(self, stage: BodyStage, image_channels: int, models: Sequence[BodyModel]) -> None:
        super().__init__()
        self.stage = stage
        self.backbone = ResNetBackbone(stage.backbone, image_channels + 3 * stage.normals)
        channels = self.backbone.level_channels
        self.head = (
            HeatmapHead(channels) if stage.head == "heatmaps" else RegressionHead(channels, stage)
        )
        # Joints are linear in the betas, so training never needs the vertices.
        rest_joints = [model.joint_regressor @ model.template for model in models]
        shape_dirs = [np.tensordot(model.joint_regressor, model.shape_dirs, 1) for model in models]
        for name, values in (("rest_joints", rest_joints), ("joint_shape_dirs", shape_dirs)):
            self.register_buffer(name, torch.tensor(np.array(values)).float(), persistent=False)

    def forward(self, batch: Batch) -> BodyNetOutput:
        """Estimate the bodies. If the recipe uses normals, `batch` needs "estimated_normals"."""
        normals = [batch["estimated_normals"]] if self.stage.normals else []
        inputs = concatenate_channels(to_channels_first(batch["image"]), *normals)
        if self.stage.size and self.stage.size < inputs.shape[-1]:
            inputs = functional.adaptive_avg_pool2d(inputs, self.stage.size)
        levels = self.backbone.extract_features(inputs)
        # The head runs in float32, because 16-bit floats cannot resolve millimetres.
        with torch.autocast(levels[0].device.type, enabled=False):
            betas, rotations, position = self.head([level.float() for level in levels], batch)
            rest_joints = self._compute_rest_joints(betas, batch["gender"])
            if self.stage.head == "heatmaps":
                return self._fit_to_keypoints(betas, rest_joints, rotations, position)
            pose = rotations if self.stage.rotations == "axis-angle" else None
            parent_from_joint = (
                convert_6d_to_matrices(rotations) if pose is None else roma.rotvec_to_rotmat(pose)
            )
            joints, camera_from_joint = compute_forward_kinematics(parent_from_joint, rest_joints)
            return BodyNetOutput(
                betas, parent_from_joint, camera_from_joint, position, joints, pose, None
            )

    def compute_loss(self, output: BodyNetOutput, batch: Batch) -> Tensor:
        """Compute equation 6 of the ECCV 2020 paper, with the TMM 2022 reprojection term."""
        stage, true_joints = self.stage, batch["joints"]
        joints = output.joints + output.translation[:, None]
        # Unsquared, an error in range would dominate the articulation error. The joint term
        # therefore uses the true translation, and only the translation term penalizes the range.
        compared_joints = joints if stage.squared else output.joints + batch["translation"][:, None]
        reduce = self._reduce_residuals
        loss = (
            stage.shape_weight * reduce(output.betas - batch["betas"])
            + stage.pose_weight * self._compute_pose_loss(output, batch)
            + stage.translation_weight * reduce(output.translation - batch["translation"])
            + stage.joint_weight * reduce(compared_joints - true_joints)
            + stage.reprojection_weight
            * reduce(project_to_crop(joints, batch) - project_to_crop(true_joints, batch))
        )
        return loss + _compute_keypoint_loss(output.keypoints, batch) if output.keypoints else loss

    def _compute_rest_joints(self, betas: Tensor, gender: Tensor) -> Tensor:
        offsets = torch.stack([blend_shapes(betas, dirs) for dirs in self.joint_shape_dirs], 1)
        return (
            self.rest_joints[gender]
            + offsets[torch.arange(len(betas), device=betas.device), gender]
        )

    def _fit_to_keypoints(
        self,
        betas: Tensor,
        rest_joints: Tensor,
        camera_from_joint: Tensor,
        keypoints: HeatmapKeypoints,
    ) -> BodyNetOutput:
        """Translate the body to the keypoints and, in evaluation mode, align its bones with them.

        Keypoints give bone directions more accurately than regression, which supplies the twist.
        """
        if not self.training:
            parents = get_parent_indices(rest_joints.device)
            bones, rest_bones = (
                joints[:, 1:] - joints[:, parents] for joints in (keypoints.positions, rest_joints)
            )
            covariances = _BONE_DIRECTION_WEIGHT * bones[..., :, None] * rest_bones[..., None, :]
            targets = camera_from_joint.index_add(1, parents, covariances)
            camera_from_joint = roma.special_procrustes(targets.nan_to_num())
        parent_from_joint = compute_relative_rotations(camera_from_joint)
        joints, _ = compute_forward_kinematics(parent_from_joint, rest_joints)
        translation = (keypoints.positions - joints.detach()).mean(1)
        return BodyNetOutput(
            betas, parent_from_joint, camera_from_joint, translation, joints, None, keypoints
        )

    def _reduce_residuals(self, residuals: Tensor) -> Tensor:
        if self.stage.squared:
            return residuals.square().flatten(1).sum(1).mean()
        return residuals.norm(dim=-1).mean()

    def _compute_pose_loss(self, output: BodyNetOutput, batch: Batch) -> Tensor:
        if output.pose is not None:
            return self._reduce_residuals(output.pose - batch["pose"])
        true_parent_from_joint = roma.rotvec_to_rotmat(batch["pose"])
        if output.keypoints is None:
            return roma.rotmat_geodesic_distance(
                output.parent_from_joint, true_parent_from_joint, _GEODESIC_CLAMP
            ).mean()
        _, true_rotations = compute_forward_kinematics(true_parent_from_joint, batch["joints"])
        return self._reduce_residuals((output.camera_from_joint - true_rotations).flatten(2))


def project_to_crop(points: Tensor, batch: Batch) -> Tensor:
    """Project camera-frame `points` (batch, n, 3) to crop coordinates (batch, n, 2) from 0 to 1."""
    projected = points @ batch["camera_matrix"].mT
    return projected[..., :2] / projected[..., 2:].clamp(min=_MIN_PROJECTION_DEPTH_M)


def _compute_keypoint_loss(keypoints: HeatmapKeypoints, batch: Batch) -> Tensor:
    true_coordinates = project_to_crop(batch["joints"], batch)
    image_errors = (project_to_crop(keypoints.positions, batch) - true_coordinates).norm(dim=-1)
    range_residuals = keypoints.positions.norm(dim=-1) - batch["joints"].norm(dim=-1)
    range_errors = (range_residuals - range_residuals.mean(1, keepdim=True)).abs()
    # The likelihood at the true position can move a distant peak, which a distance only shifts.
    log_heatmaps = keypoints.log_heatmaps.flatten(0, 1)[:, None]
    grid = 2 * true_coordinates.view(-1, 1, 1, 2) - 1
    log_likelihoods = functional.grid_sample(log_heatmaps, grid, align_corners=False)
    return (
        _KEYPOINT_IMAGE_WEIGHT * image_errors.mean()
        + _KEYPOINT_RANGE_WEIGHT * range_errors.mean()
        - _HEATMAP_LIKELIHOOD_WEIGHT * log_likelihoods.mean()
    )
