"""Tests of the differentiable forward kinematics."""

import roma
import torch
from smplx.lbs import batch_rigid_transform

from polarrig.skeleton import SMPL_PARENTS
from sfp_models.networks.kinematics import compute_forward_kinematics


def test_forward_kinematics_matches_smplx():
    torch.manual_seed(0)
    rotations, rest_joints = roma.random_rotmat((3, 24)), torch.randn(3, 24, 3)
    joints, absolute_rotations = compute_forward_kinematics(rotations, rest_joints)
    expected, transforms = batch_rigid_transform(rotations, rest_joints, torch.tensor(SMPL_PARENTS))
    assert torch.allclose(joints, expected, atol=1e-4)
    assert torch.allclose(absolute_rotations, transforms[..., :3, :3], atol=1e-5)
