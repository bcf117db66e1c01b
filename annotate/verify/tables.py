"""Check a take's tables of joints and parameters. Each check returns its error message, or None."""

from pathlib import Path

import numpy as np

from fitting.model_files import BUNDLED_NAME, load_body_model
from polarrig.phspd.dataset import DatasetTake
from polarrig.skeleton import SmplJoint

_LEG_LENGTH_RANGE_M = (0.3, 1.3)
_MAX_PELVIS_OFFSET_M = 1.5
_SAMPLED_POSE_COUNT = 50
_MAX_JOINT_ERROR_M = 0.001
_MAX_ORIGINAL_JOINT_ERROR_M = 0.05
"""Looser, because the original dataset does not state how closely its two tables agree."""


def check_frame_numbers(take: DatasetTake) -> str | None:
    """Check that the tables list each labelled frame once."""
    frames, all_frames = take.bodies.frames, range(take.frame_count)
    if take.entry:
        expected = [frame for frame in all_frames if frame not in take.entry.discarded]
        if frames.tolist() != expected:
            return "pose.txt does not list the frames that are labelled according to the manifest."
    elif (np.diff(frames) == 0).any() or not np.isin(frames, all_frames).all():
        return "pose.txt lists a frame twice, or a frame that has no images."
    return None


def check_table_values(take: DatasetTake, body_model: Path | None) -> str | None:
    """Check the units of the joints and translations, and then the parameters if possible."""
    bodies = take.bodies
    if not len(bodies):
        return None
    leg_joints = bodies.joints[:, [SmplJoint.LEFT_HIP, SmplJoint.LEFT_KNEE, SmplJoint.LEFT_ANKLE]]
    lengths_m = np.linalg.norm(np.diff(leg_joints, axis=1), axis=-1).sum(axis=1)
    min_m, max_m = _LEG_LENGTH_RANGE_M
    if (outliers := lengths_m[(lengths_m < min_m) | (lengths_m > max_m)]).size:
        return (
            f"pose.txt is in the wrong unit: a leg has length {outliers[0]:.3g}; "
            f"expected {min_m} to {max_m} metres."
        )
    pelvis_offsets_m = np.linalg.norm(bodies.joints[:, 0] - bodies.translations, axis=1)
    if pelvis_offsets_m.max() > _MAX_PELVIS_OFFSET_M:
        return "the translations in shape_smpl.txt are in another unit or frame than the joints."
    if body_model or take.subject_entry.body_model == BUNDLED_NAME:
        return _check_parameters(take, body_model)
    return None


def _check_parameters(take: DatasetTake, body_model: Path | None) -> str | None:
    """Check that the body model reproduces the stored joints from the stored parameters."""
    bodies, subject = take.bodies, take.subject_entry
    model = load_body_model(body_model, subject.gender)
    if subject.body_model_digest not in ("", model.digest):
        return (
            f"the betas were fitted with {subject.body_model} ({subject.body_model_digest}), but "
            f"the loaded model is {model.name} ({model.digest})."
        )
    max_error_m = _MAX_JOINT_ERROR_M if take.entry else _MAX_ORIGINAL_JOINT_ERROR_M
    for row in range(0, len(bodies), max(1, len(bodies) // _SAMPLED_POSE_COUNT)):
        body = model.with_shape(bodies.betas[row])
        joints = body.with_pose(bodies.poses[row], bodies.translations[row]).joints
        if (error_m := np.linalg.norm(joints - bodies.joints[row], axis=1).max()) > max_error_m:
            return (
                f"frame {bodies.frames[row]}'s parameters do not reproduce its joints: the error "
                f"is {error_m:.3g} m; expected at most {max_error_m} m."
            )
    return None
