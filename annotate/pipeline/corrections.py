"""Applying a reviewer's edits, as patches over a take's fitted chunks.

Each edit refits its own frames and a few on either side, subject to the edits before it. A patch
depends on no later edit, so it is fitted once, and undoing an edit requires no fit.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from annotate.calibration_transfer import extract_camera_pose, transfer_points
from annotate.pipeline.joint_constraints import JointConstraint, constrain_joints
from annotate.pipeline.stages.subject_detection import SubjectDetections, read_detections
from annotate.storage.decisions import (
    PATCH_MARGIN_FRAMES,
    CameraMute,
    Edit,
    IdentityExchange,
    JointEdit,
    ReviewDecisions,
    get_decisions_path,
    get_tracks,
)
from annotate.storage.takes import CHUNK_FRAME_COUNT, FrameChunk, TakeHandle
from fitting.fitter import BodyFitter
from fitting.model.body import JOINT_COUNT
from fitting.model.markers import MARKER_SETS
from fitting.observations import Observations
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import invert_transform, transform_points
from polarrig.skeleton import SMPL_PARENTS, SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_DISTAL_PARTS = {"WRIST", "HAND", "ANKLE", "FOOT"}
"""An edit of the parent joint also invalidates the detections of these."""


@dataclass(frozen=True, eq=False)
class FitCorrections:
    """The edits that affect one fit."""

    handle: TakeHandle
    edits: list[Edit]

    def get_muted_views(self, frames: IntArray) -> BoolArray:
        """Return whether each view is muted, shape (frames, color cameras)."""
        camera_names = [camera.name for camera in self.handle.loaded.get_cameras("color")]
        is_muted = np.zeros((len(frames), len(camera_names)), bool)
        for edit in self.edits:
            if isinstance(edit, CameraMute):
                is_muted[:, camera_names.index(edit.camera)] |= edit.covers_frames(frames)
        return is_muted

    def filter_detections(self, detections: SubjectDetections) -> SubjectDetections:
        """Apply the exchanges, and empty the muted views. Their Kinect joints fail the gate."""
        if (tracks := get_tracks(self.edits, self.handle.person, detections.frames)) is not None:
            detections = read_detections(self.handle, detections.frames, tracks)
        is_muted = self.get_muted_views(detections.frames)
        return replace(
            detections,
            keypoints=np.where(is_muted[..., None, None], 0, detections.keypoints),
            outlines=_mask_with_nan(detections.outlines, is_muted),
            extremity_axes=_mask_with_nan(detections.extremity_axes, is_muted),
        )

    def filter_joints(self, observations: Observations, frames: IntArray) -> Observations:
        """Remove the observations of the edited joints."""
        is_edited = np.zeros((len(frames), JOINT_COUNT), bool)
        for edit in self._joint_edits:
            is_edited[:, SmplJoint[edit.joint]] |= edit.covers_frames(frames)
        for joint in SmplJoint:
            if joint.body_part in _DISTAL_PARTS:
                is_edited[:, joint] |= is_edited[:, SMPL_PARENTS[joint]]

        def mask_markers(values: FloatArray, joint_source: str) -> FloatArray:
            return _mask_with_nan(values, is_edited[:, MARKER_SETS[joint_source].bones])

        return replace(
            observations,
            joint_tracks=tuple(
                replace(track, positions=mask_markers(track.positions, track.source))
                for track in observations.joint_tracks
            ),
            ray_observations=tuple(
                replace(view, rays=mask_markers(view.rays, view.source))
                for view in observations.ray_observations
            ),
            orientations=tuple(
                replace(each, world_from_joint=_mask_with_nan(each.world_from_joint, is_edited))
                for each in observations.orientations
            ),
        )

    def filter_clouds(self, observations: Observations, frames: IntArray) -> Observations:
        """Remove the muted Kinects' depth points."""
        take = self.handle.loaded
        is_muted = dict(zip(take.get_cameras("color"), self.get_muted_views(frames).T, strict=True))
        color_cameras = map(take.rig.find_paired_camera, take.get_cameras("depth"))
        clouds = tuple(
            replace(cloud, points=_mask_with_nan(cloud.points, is_muted[camera]))
            if camera in is_muted
            else cloud
            # There are no clouds if the setting `surface` is "none".
            for cloud, camera in zip(observations.clouds, color_cameras, strict=False)
        )
        return replace(observations, clouds=clouds)

    def add_joint_constraints(self, fitter: BodyFitter) -> BodyFitter:
        """Return a fitter that constrains the edited joints to the reviewer's positions."""
        take = self.handle.loaded
        constraints = [
            JointConstraint(
                float(take.get_times_s(np.array([edit.frame]))[0]),
                SmplJoint[edit.joint],
                _locate_edited_joint(edit, take.rig),
            )
            for edit in self._joint_edits
        ]
        return constrain_joints(fitter, constraints)

    @property
    def _joint_edits(self) -> list[JointEdit]:
        return [edit for edit in self.edits if isinstance(edit, JointEdit)]


def iterate_patches(
    handle: TakeHandle, decisions: ReviewDecisions
) -> Iterator[tuple[FrameChunk, FitCorrections]]:
    """Yield each chunk to refit with its edits. A later patch overwrites an earlier one.

    Raises:
        PolarrigError: The decisions were made for another take or recording.
    """
    if decisions.history:
        _require_same_take(handle, decisions)
    edits = decisions.edits
    for index, edit in enumerate(edits):
        patch_start = max(edit.start - PATCH_MARGIN_FRAMES, 0)
        patch_stop = min(edit.stop + PATCH_MARGIN_FRAMES, len(handle.loaded))
        for start in range(patch_start, patch_stop, CHUNK_FRAME_COUNT):
            chunk = FrameChunk(handle, start, min(start + CHUNK_FRAME_COUNT, patch_stop))
            first, last = chunk.padded_frames[[0, -1]]
            overlapping_edits = [
                other for other in edits[: index + 1] if other.start <= last and other.stop > first
            ]
            yield chunk, FitCorrections(handle, overlapping_edits)


def _require_same_take(handle: TakeHandle, decisions: ReviewDecisions) -> None:
    take, path = handle.loaded, get_decisions_path(handle.study, handle.name)
    camera_names = {camera.name for camera in take.get_cameras("color")}
    edited_camera_names = {
        edit.camera for edit in decisions.edits if not isinstance(edit, IdentityExchange)
    }
    if decisions.frames != len(take) or edited_camera_names - camera_names:
        raise PolarrigError(
            f"{path} was made for a take with other frames or cameras: it has {decisions.frames} "
            f"frames and edits in {sorted(edited_camera_names)}; expected {len(take)} frames and "
            f"cameras among {sorted(camera_names)}. Restore that take, or move the file away and "
            "review again."
        )
    if decisions.recording not in (None, handle.recording_id):
        raise PolarrigError(
            f"{path} was made for another recording, or for footage that has since changed: it has "
            f"recording={decisions.recording!r}; expected {handle.recording_id!r}. Move the file "
            'away and review again; or if the frames show the same scene, delete its "recording" '
            "line."
        )


def _locate_edited_joint(edit: JointEdit, rig: Rig) -> FloatArray:
    """Return the edit's target in the world of `rig`, shape (3,)."""
    position = np.array(edit.position_m)
    if edit.camera not in edit.projections:
        return transform_points(rig[edit.camera].world_from_camera, position)
    camera_from_world = extract_camera_pose(edit.projections[edit.camera])
    position_world = transform_points(invert_transform(camera_from_world), position)
    return transfer_points(position_world, edit.projections, rig)


def _mask_with_nan(values: FloatArray, mask: BoolArray) -> FloatArray:
    masked = values.copy()
    masked[mask] = np.nan
    return masked
