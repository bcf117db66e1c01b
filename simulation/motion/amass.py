"""Reading of AMASS motion files."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from fitting.model.body import JOINT_COUNT
from polarrig.io.npz import read_npz
from polarrig.skeleton import SmplJoint
from simulation.motion.clip import Z_UP_FROM_Y_UP, MotionClip

_TYPICAL_LEG_LENGTH_M = 0.8
_SUPPORTED_JOINT_COUNTS = (22, JOINT_COUNT, 52, 55)
"""The joint counts of the body without hands, SMPL, SMPL+H and SMPL-X."""


def read_amass(path: Path) -> MotionClip:
    """Read an AMASS `.npz` file whose world has Z or Y up.

    Raises:
        ValueError: The file holds no motion. The message is a clause that gives the cause.
    """
    arrays = read_npz(path, ("poses", "trans", "frames", "mocap_framerate", "mocap_frame_rate"))
    rate_key = "mocap_frame_rate" if "mocap_frame_rate" in arrays else "mocap_framerate"
    if missing_keys := [key for key in ("poses", "trans", rate_key) if key not in arrays]:
        raise ValueError(f"it has no {missing_keys[0]!r}")
    file_poses, translations_m = arrays["poses"].astype(float), arrays["trans"].astype(float)
    frame_numbers = arrays.get("frames", np.arange(len(translations_m)))
    frame_count, rate_hz = len(frame_numbers), float(arrays[rate_key].item())
    if translations_m.shape != (frame_count, 3) or len(file_poses) != frame_count:
        raise ValueError(
            f"its poses have shape {file_poses.shape} and its trans {translations_m.shape}; "
            f"expected {frame_count} poses and trans of shape ({frame_count}, 3)"
        )
    if not rate_hz > 0:
        raise ValueError(f"its {rate_key} is {rate_hz}; expected a positive rate")
    file_poses = file_poses.reshape(frame_count, -1, 3)
    joint_count = file_poses.shape[1]
    if joint_count not in _SUPPORTED_JOINT_COUNTS:
        raise ValueError(
            f"its poses have {joint_count} joints; expected one of {_SUPPORTED_JOINT_COUNTS}"
        )

    # After the wrists, SMPL+H and SMPL-X have finger and jaw joints where SMPL has hand joints.
    shared_count = JOINT_COUNT if joint_count == JOINT_COUNT else SmplJoint.LEFT_HAND
    poses = np.zeros((frame_count, JOINT_COUNT, 3))
    poses[:, :shared_count] = file_poses[:, :shared_count]
    times_s = (frame_numbers - frame_numbers[0]) / rate_hz
    clip = MotionClip(times_s, poses, translations_m / _TYPICAL_LEG_LENGTH_M)
    is_y_up = Rotation.from_rotvec(poses[:, 0]).apply([0, 1, 0])[:, 1].mean() > 0.8
    return clip.apply_rotation(Z_UP_FROM_Y_UP) if is_y_up else clip
