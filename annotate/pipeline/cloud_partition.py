"""Removing other people's depth points from a person's clouds, where they touch or stand close."""

from dataclasses import replace

import numpy as np

from annotate.pipeline.fit_inputs import build_fit_inputs
from annotate.pipeline.stages.subject_detection import SubjectDetections
from annotate.reconstruction.occlusion import find_foreign_points
from annotate.storage.takes import TakeHandle
from fitting.fitter import BodyFitter
from fitting.model.body import PosedBody
from fitting.model.clothed_body import ClothedBody
from fitting.observations import CloudObservations, Observations
from polarrig.utils.arrays import FloatArray, IntArray

_MAX_NEIGHBOR_DISTANCE_M = 0.6
"""Between the nearest joints of two people whose clouds may overlap."""
_MAX_MISSING_JOINTS = 8
"""An incomplete neighbor is still worth fitting, as only their visible parts have points."""


def remove_foreign_points(
    handle: TakeHandle,
    detections: SubjectDetections,
    frames: IntArray,
    observations: Observations,
    fitter: BodyFitter,
    body: PosedBody,
) -> Observations:
    """Return `observations` without the cloud points that are nearer to another person.

    Each neighbor is fitted to their joints with the mean shape, so that no person's labels depend
    on another subject's takes.

    Args:
        handle: The person.
        detections: The detections of `frames`, and possibly of more frames.
        frames: The frame indices of the observations.
        observations: With point clouds.
        fitter: The person's fitter.
        body: The person's current fit in `frames`.
    """
    if not (observations.clouds and len(detections.other_keypoints)):
        return observations
    mean_body = ClothedBody.from_mean_shape(fitter.clothed_body.model)
    fitter = BodyFitter(mean_body, fitter.marker_sets, fitter.settings)
    rows = np.searchsorted(detections.frames, frames)
    neighbors: list[list[FloatArray]] = [[] for _ in frames]
    for keypoints in detections.other_keypoints:
        inputs = build_fit_inputs(handle, replace(detections, keypoints=keypoints))
        other = replace(inputs.observations, contours=())[rows]
        joints = np.hstack([track.positions for track in other.joint_tracks])
        distances_m = np.linalg.norm(joints[:, None] - body.joints[:, :, None], axis=-1)
        is_near = (distances_m < _MAX_NEIGHBOR_DISTANCE_M).any(axis=(1, 2))
        is_usable = inputs.get_discard_reasons(_MAX_MISSING_JOINTS)[rows] == ""
        if len(near_rows := np.flatnonzero(is_near & is_usable)):
            motion = fitter.fit_joints(other[near_rows])
            posed = mean_body.shaped_body.with_pose(motion.poses, motion.translations)
            for row, vertices in zip(near_rows.tolist(), posed.vertices, strict=True):
                neighbors[row].append(vertices)
    points = np.array([cloud.points for cloud in observations.clouds])
    for row in (row for row, others in enumerate(neighbors) if others):
        is_foreign = find_foreign_points(
            points[:, row].reshape(-1, 3), body.vertices[row], neighbors[row]
        )
        points[:, row][is_foreign.reshape(len(points), -1)] = np.nan
    clouds = map(_replace_points, observations.clouds, points, strict=True)
    return replace(observations, clouds=tuple(clouds))


def _replace_points(cloud: CloudObservations, points: FloatArray) -> CloudObservations:
    """Move the NaN among `points` to the end of each frame, where the solver expects padding."""
    order = np.argsort(np.isnan(points[..., :1]), axis=1, kind="stable")
    points, normals = (np.take_along_axis(each, order, 1) for each in (points, cloud.normals))
    return replace(cloud, points=points, normals=np.where(np.isnan(points), np.nan, normals))
