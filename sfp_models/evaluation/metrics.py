"""The error metrics of Zou et al. 2020 for normals, joints and surfaces."""

import numpy as np
from scipy.spatial import KDTree

from polarrig.geometry.transforms import align_points, transform_points
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

_JOINTS_WITHOUT_EXTREMITIES = [
    joint for joint in SmplJoint if not joint.name.endswith(("FOOT", "HAND"))
]
_ICP_ITERATION_COUNT = 20
_ICP_POINT_COUNT = 1000


def compute_angular_error_deg(normals: FloatArray, labels: FloatArray) -> float:
    """Compute the mean angle between estimated and labelled normals.

    Args:
        normals: Estimated unit normals, shape (..., 3). A zero vector counts as 90 degrees.
        labels: True unit normals of the same shape. Pixels with a zero vector are ignored.
    """
    labelled = labels.any(-1)
    cosines = (normals[labelled] * labels[labelled]).sum(-1)
    return float(np.degrees(np.arccos(cosines.clip(-1, 1))).mean())


def compute_joint_errors_mm(residuals_m: FloatArray) -> tuple[float, float]:
    """Compute the mean joint error from estimated minus true positions, shape (24, 3).

    Returns:
        The mean over the 20 joints other than the hands and feet, and the mean over all 24.
    """
    errors_mm = 1000 * np.linalg.norm(residuals_m, axis=-1)
    return errors_mm[_JOINTS_WITHOUT_EXTREMITIES].mean(), errors_mm.mean()


def compute_surface_error_mm(vertices: FloatArray, true_vertices: FloatArray) -> float:
    """Compute the mean distance from each vertex to the nearest true vertex, after scaled ICP.

    Args:
        vertices: The estimated surface in metres, shape (n, 3).
        true_vertices: The true surface in metres, shape (m, 3).
    """
    true_tree = KDTree(true_vertices)
    aligned = vertices - vertices.mean(0) + true_vertices.mean(0)
    rng = np.random.default_rng(0)
    subset = rng.choice(aligned, _ICP_POINT_COUNT)
    true_subset = rng.choice(true_vertices, _ICP_POINT_COUNT)
    for _ in range(_ICP_ITERATION_COUNT):
        # Matching is symmetric. With one-way matching, a poor mesh would score well by shrinking.
        sources = np.r_[subset, subset[KDTree(subset).query(true_subset)[1]]]
        targets = np.r_[true_vertices[true_tree.query(subset)[1]], true_subset]
        similarity = align_points(sources, targets, estimate_scale=True)
        subset = transform_points(similarity, subset)
        aligned = transform_points(similarity, aligned)
    return 1000 * float(true_tree.query(aligned)[0].mean())
