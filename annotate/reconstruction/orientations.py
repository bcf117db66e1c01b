"""The orientations of the head and the hands, from their axes in each view."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from annotate.detection.detectors.extremities import (
    EXTREMITY_AXES,
    EXTREMITY_JOINTS,
    EXTREMITY_KEYPOINTS,
)
from fitting.model.body import JOINT_COUNT
from fitting.observations import OrientationObservations
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

_FACE_SIGMA_RAD, _HAND_SIGMA_RAD = np.radians(3), np.radians(16)
"""In one view. They are below the networks' errors, to outweigh the pose prior in every frame."""
_HAND_DEPTH_WEIGHT = 0.05
"""The inverse variance of a hand's axes along the line of sight, relative to that across it."""
_MIN_FACE_COSINE = np.cos(np.radians(65))
"""The face network fails on a profile."""
_MAX_INTERPOLATION_GAP_S = 0.35


def fuse_extremity_orientations(
    cameras: Sequence[Camera], axes: FloatArray, keypoints: FloatArray, times_s: FloatArray
) -> OrientationObservations:
    """Combine the views in each measured frame, and interpolate between those frames.

    Args:
        cameras: One for each view.
        axes: From `detect_extremity_axes`, shape (frames, views, 3 extremities, 2, 3).
        keypoints: Triangulated world positions, shape (frames, 25, 3).
        times_s: Increasing frame times, shape (frames,).
    """
    world_from_joint = np.full((len(times_s), JOINT_COUNT, 3, 3), np.nan)
    sigmas_rad = np.ones((len(times_s), JOINT_COUNT))
    origins = np.array([camera.position for camera in cameras])
    for index, joint in enumerate(EXTREMITY_JOINTS):
        offsets = keypoints[:, None, EXTREMITY_KEYPOINTS[index]] - origins
        vectors = axes[:, :, index] * np.linalg.norm(offsets, axis=-1)[..., None, None]
        fuse_views = _fuse_face_views if joint is SmplJoint.HEAD else _fuse_hand_views
        fused, sample_sigmas_rad = fuse_views(vectors, normalize_vectors(offsets))
        if not len(rows := np.flatnonzero(np.isfinite(sample_sigmas_rad))):
            continue
        rotations = Rotation.concatenate(
            [
                Rotation.align_vectors(normalize_vectors(fused[row]), EXTREMITY_AXES[index])[0]
                for row in rows
            ]
        )
        world_from_joint[:, joint] = _interpolate_rotations(rotations, times_s[rows], times_s)
        sigmas_rad[:, joint] = np.interp(times_s, times_s[rows], sample_sigmas_rad[rows])
    return OrientationObservations(world_from_joint, sigmas_rad)


def _fuse_face_views(vectors: FloatArray, rays: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Average `vectors` (frames, views, 2, 3), favouring the views that see the face frontally.

    Returns:
        The vectors, shape (frames, 2, 3), and the rotation's sigma, which is NaN without a view.
    """
    forward = normalize_vectors(np.cross(vectors[:, :, 0], vectors[:, :, 1]))
    cosines = -(forward * rays).sum(axis=-1)
    weights = np.where(cosines > _MIN_FACE_COSINE, cosines**4, 0)
    totals = np.where(weights.any(axis=1), weights.sum(axis=1), np.nan)
    return np.einsum("fv,fvax->fax", weights, np.nan_to_num(vectors)), _FACE_SIGMA_RAD / totals**0.5


def _fuse_hand_views(vectors: FloatArray, rays: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Do what `_fuse_face_views` does, by a triangulation of the vectors."""
    is_visible = np.isfinite(vectors).all(axis=(2, 3))
    along_rays = np.nan_to_num(rays[..., :, None] * rays[..., None, :])
    information = is_visible[..., None, None] * (np.eye(3) - (1 - _HAND_DEPTH_WEIGHT) * along_rays)
    weighted_sums = (np.nan_to_num(vectors) @ information).sum(axis=1)
    view_counts = np.where(is_visible.any(axis=1), is_visible.sum(axis=1), np.nan)
    return weighted_sums @ np.linalg.pinv(information.sum(axis=1)), _HAND_SIGMA_RAD / view_counts


def _interpolate_rotations(
    rotations: Rotation, sample_times_s: FloatArray, times_s: FloatArray
) -> FloatArray:
    """Return matrices, shape (times, 3, 3), which are NaN outside the samples and in long gaps."""
    padded_s = np.r_[-np.inf, sample_times_s, np.inf]
    next_s = padded_s[np.searchsorted(padded_s, times_s)]
    previous_s = padded_s[np.searchsorted(padded_s, times_s, side="right") - 1]
    is_covered = next_s - previous_s <= _MAX_INTERPOLATION_GAP_S
    if len(rotations) > 1:
        rotations = Slerp(sample_times_s, rotations)(times_s[is_covered])
    matrices = np.full((len(times_s), 3, 3), np.nan)
    matrices[is_covered] = rotations.as_matrix()
    return matrices
