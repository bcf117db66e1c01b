"""Rigid transforms as 4x4 matrices, named `target_from_source`, and vector normalization."""

import cv2
import numpy as np

from polarrig.utils.arrays import FloatArray

_MIN_OPENCV_POINT_COUNT = 500
"""OpenCV transforms a large cloud six times as fast as NumPy, whose inner loops are short."""


def make_rigid_transform(rotation: FloatArray, translation: FloatArray) -> FloatArray:
    """Build a 4x4 transform.

    Args:
        rotation: A 3x3 matrix, or a rotation vector in radians.
        translation: Three values, applied after the rotation.
    """
    rotation = np.asarray(rotation, float)
    matrix = np.eye(4)
    matrix[:3, :3] = cv2.Rodrigues(rotation.ravel())[0] if rotation.size == 3 else rotation
    matrix[:3, 3] = np.ravel(translation)
    return matrix


def invert_transform(target_from_source: FloatArray) -> FloatArray:
    """Return `source_from_target`. The transform must be rigid, without scale."""
    rotation = target_from_source[:3, :3].T
    return make_rigid_transform(rotation, -rotation @ target_from_source[:3, 3])


def transform_points(target_from_source: FloatArray, points: FloatArray) -> FloatArray:
    """Map `points`, shape (..., 3), from the source frame to the target frame."""
    if np.ndim(points) == 2 and len(points) > _MIN_OPENCV_POINT_COUNT:
        return cv2.transform(np.asarray(points, float)[:, None], target_from_source[:3])[:, 0]
    return points @ target_from_source[:3, :3].T + target_from_source[:3, 3]


def normalize_vectors(vectors: FloatArray) -> FloatArray:
    """Scale `vectors`, shape (..., n), to unit length. Zero vectors stay zero."""
    # `np.linalg.norm` is slow when the last axis is short.
    lengths = np.sqrt(np.einsum("...x,...x->...", vectors, vectors))
    return vectors / np.maximum(lengths, 1e-12)[..., None]


def align_points(
    source: FloatArray, target: FloatArray, *, estimate_scale: bool = False
) -> FloatArray:
    """Estimate the least-squares transform between corresponding points.

    Args:
        source: Points in the source frame, shape (points, 3).
        target: The same points in the target frame, shape (points, 3).
        estimate_scale: Whether to estimate a similarity transform instead of a rigid one.

    Returns:
        `target_from_source`, shape (4, 4). It never contains a reflection.
    """
    source_mean, target_mean = source.mean(0), target.mean(0)
    u, singular_values, vt = np.linalg.svd((target - target_mean).T @ (source - source_mean))
    signs = np.array([1, 1, np.sign(np.linalg.det(u @ vt))])
    linear_part = (u * signs) @ vt
    if estimate_scale:
        linear_part *= singular_values @ signs / np.square(source - source_mean).sum()
    return make_rigid_transform(linear_part, target_mean - linear_part @ source_mean)
