"""Build fitting/data/pose_prior.npz from the training motions that tools/cmu.py writes.

Usage:
    python -m tools.build_pose_prior OUTPUT_DIRECTORY/train
"""

import sys
from pathlib import Path

import numpy as np

from fitting.model.body import JOINT_COUNT
from fitting.optimization.prior import PosePrior, mirror_poses
from tools.cmu import TEST_CLIPS

_OUTPUT_PATH = Path(__file__).parents[1] / "fitting/data/pose_prior.npz"
_POSES_PER_CLIP = 300
_JOINT_LIMIT_COVARIANCE_WEIGHT = 0.15
"""Sixteen clips cover only part of human motion, so the covariance is regularized with this
multiple of the covariance that the joint limits imply."""


def build_pose_prior(motion_directory: Path) -> PosePrior:
    """Fit a Gaussian to the AMASS files in `motion_directory` and their mirror images."""
    paths = [path for path in sorted(motion_directory.glob("*.npz")) if path.stem not in TEST_CLIPS]
    clips = [np.load(path)["poses"] for path in paths]
    poses = np.concatenate(
        [clip[np.linspace(0, len(clip) - 1, _POSES_PER_CLIP).astype(int)] for clip in clips]
    ).reshape(-1, JOINT_COUNT, 3)
    angles = np.concatenate([poses, mirror_poses(poses)])[:, 1:].reshape(2 * len(poses), -1)
    limit_covariance = np.linalg.inv(PosePrior.from_joint_limits().precision)
    covariance = np.cov(angles.T) + _JOINT_LIMIT_COVARIANCE_WEIGHT * limit_covariance
    return PosePrior(angles.mean(0), np.linalg.inv(covariance))


if __name__ == "__main__":
    prior = build_pose_prior(Path(sys.argv[1]))
    np.savez(_OUTPUT_PATH, mean=prior.mean, precision=prior.precision)
