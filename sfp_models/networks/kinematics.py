"""Differentiable conversions between pose representations on the SMPL kinematic tree."""

import roma
import torch
from torch import Tensor
from torch.nn import functional

from polarrig.skeleton import SMPL_PARENTS
from sfp_models.networks.layers import get_constant

_PARENT_INDICES = tuple(map(int, SMPL_PARENTS[1:]))
_DOUBLING_STEP_COUNT = 4
"""Each step of forward kinematics doubles the composed chain, and SMPL's longest has 9 joints."""


def get_parent_indices(device: torch.device) -> Tensor:
    """Return the parent of each joint after the root, shape (23,)."""
    return get_constant(_PARENT_INDICES, device)


def convert_6d_to_matrices(rotations_6d: Tensor) -> Tensor:
    """Convert the continuous 6D representation (Zhou et al. 2019) to rotation matrices.

    Args:
        rotations_6d: Two unnormalized matrix columns, one after the other, shape (..., 6).

    Returns:
        Rotation matrices, shape (..., 3, 3).
    """
    return roma.special_gramschmidt(rotations_6d.unflatten(-1, (2, 3)).mT, epsilon=1e-12)


def compute_relative_rotations(camera_from_joint: Tensor) -> Tensor:
    """Convert absolute joint rotations (batch, 24, 3, 3) to SMPL's parent-relative rotations."""
    children = (
        camera_from_joint[:, get_parent_indices(camera_from_joint.device)].mT
        @ camera_from_joint[:, 1:]
    )
    return torch.cat([camera_from_joint[:, :1], children], 1)


def compute_forward_kinematics(
    parent_from_joint: Tensor, rest_joints: Tensor
) -> tuple[Tensor, Tensor]:
    """Pose a skeleton.

    Args:
        parent_from_joint: Parent-relative rotations, shape (batch, 24, 3, 3).
        rest_joints: Joint positions in the rest pose in metres, shape (batch, 24, 3).

    Returns:
        The posed joint positions and the absolute joint rotations.
    """
    # smplx's loop over the joints launches 23 products, and waits for a GPU to index the parents.
    device, identity_index = rest_joints.device, len(SMPL_PARENTS)
    bones = rest_joints[:, 1:] - rest_joints[:, get_parent_indices(device)]
    offsets = torch.cat([rest_joints[:, :1], bones], 1)[..., None]
    # Adding the identity gives each transform a last row, and appends the root's parent.
    transforms = torch.cat([parent_from_joint - torch.eye(3, device=device), offsets], -1)
    transforms = functional.pad(transforms, (0, 0, 0, 1, 0, 1)) + torch.eye(4, device=device)
    ancestors = get_constant((identity_index, *_PARENT_INDICES, identity_index), device)
    for _ in range(_DOUBLING_STEP_COUNT):
        transforms = transforms.index_select(1, ancestors) @ transforms
        ancestors = ancestors[ancestors]
    return transforms[:, :-1, :3, 3], transforms[:, :-1, :3, :3]
