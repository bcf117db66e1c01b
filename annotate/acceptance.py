"""Which acceptances hold. One holds only while the label is the one that the reviewer saw."""

import logging

import numpy as np

from annotate.calibration_transfer import get_projection_matrices, transfer_points
from annotate.labels import Labels, get_labels_path
from annotate.quality.scoring import FLAG_THRESHOLD, scores
from annotate.storage.decisions import (
    PATCH_MARGIN_FRAMES,
    AcceptDecision,
    Decision,
    JointEdit,
    RejectDecision,
    ReviewDecisions,
    encode_joints,
)
from annotate.storage.takes import TakeHandle
from fitting.model.body import JOINT_COUNT
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.study import Study
from polarrig.utils.arrays import BoolArray, FloatArray

logger = logging.getLogger(__name__)

ACCEPTANCE_TOLERANCE_M = 0.015
"""An acceptance expires if any joint is further than this from where it was accepted."""


def find_accepted_frames(study: Study, take: str, labels: Labels) -> BoolArray:
    """Return whether each of a take's `labels` has an acceptance that holds, shape (frames,).

    Raises:
        PolarrigError: The take's decisions or calibration cannot be read.
    """
    decisions = ReviewDecisions.load(study, take)
    if not decisions.history:
        return np.zeros(len(labels.joints), bool)
    rig = study.rig(study.read_take_info(study.resolve_take_name(take)))
    return match_acceptances(decisions, labels.joints, rig)


def find_flagged_frames(study: Study, take: str, labels: Labels) -> BoolArray:
    """Return whether each of a take's `labels` fails a check and is not accepted, shape (frames,).

    Raises:
        PolarrigError: The take's decisions or calibration cannot be read.
    """
    is_failing = labels.labelled & (scores(labels.evidence) >= FLAG_THRESHOLD)
    return is_failing & ~find_accepted_frames(study, take, labels)


def match_acceptances(decisions: ReviewDecisions, joints: FloatArray, rig: Rig) -> BoolArray:
    """Return whether each frame's latest verdict accepts these joints, shape (frames,).

    Args:
        decisions: The take's decisions.
        joints: The current joints in metres, shape (frames, 24, 3); NaN without a label.
        rig: The calibration of `joints`.
    """
    accepted_joints = np.full_like(joints, np.nan)
    for index, decision in enumerate(decisions.history):
        frames = slice(decision.start, decision.stop)
        if decision.stop > len(joints):  # `annotate` refuses the decisions of another recording.
            continue
        if isinstance(decision, RejectDecision):
            accepted_joints[frames] = np.nan
        elif isinstance(decision, AcceptDecision):
            if (stored_joints := decision.decode_joints()) is None:
                accepted_joints[frames] = _infer_accepted_joints(decisions, index, joints)
            else:
                accepted_joints[frames] = transfer_points(stored_joints, decision.projections, rig)
    return np.linalg.norm(joints - accepted_joints, axis=-1).max(axis=-1) <= ACCEPTANCE_TOLERANCE_M


def upgrade_decisions(handle: TakeHandle) -> None:
    """Add the stored labels and the calibration to the decisions that were saved without them.

    polarrig 1 saved neither. Call this before the take's labels are replaced.
    """
    decisions = ReviewDecisions.load(handle.study, handle.name)
    indices = [
        index
        for index, decision in enumerate(decisions.history)
        if isinstance(decision, AcceptDecision | JointEdit) and not decision.projections
    ]
    if not indices:
        return
    joints = _load_stored_joints(handle, decisions.frames)
    projections = get_projection_matrices(handle.loaded.rig)
    upgraded: list[Decision] = list(decisions.history)
    for index in indices:
        fields: dict[str, object] = {"projections": projections}
        if isinstance(upgraded[index], AcceptDecision):
            fields["joints"] = encode_joints(_infer_accepted_joints(decisions, index, joints))
        upgraded[index] = upgraded[index].model_copy(update=fields)
    decisions.model_copy(update={"history": tuple(upgraded)}).save(handle.study, handle.name)


def _infer_accepted_joints(
    decisions: ReviewDecisions, index: int, joints: FloatArray
) -> FloatArray:
    """Return the rows of `joints` that decision `index` covers; NaN where refitted after it."""
    acceptance, *later_decisions = decisions.history[index:]
    frames = np.arange(acceptance.start, acceptance.stop)
    accepted_joints = joints[frames]
    for decision in later_decisions:
        if not isinstance(decision, AcceptDecision | RejectDecision):
            accepted_joints[decision.covers_frames(frames, PATCH_MARGIN_FRAMES)] = np.nan
    return accepted_joints


def _load_stored_joints(handle: TakeHandle, frame_count: int) -> FloatArray:
    """Return the stored labels' joints, or NaN if they are lost, shape (frame_count, 24, 3)."""
    try:
        joints = Labels.load(get_labels_path(handle.study, handle.name)).joints
        if len(joints) == frame_count:
            return joints
    except PolarrigError:
        logger.debug("Cannot read the reviewed labels of %s", handle.name, exc_info=True)
    return np.full((frame_count, JOINT_COUNT, 3), np.nan)
