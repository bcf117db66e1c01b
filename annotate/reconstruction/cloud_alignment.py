"""Correct the depth cameras' errors from the regions where their clouds overlap.

The body fit solves the same errors on a sample of points and on a body that only approximates the
clothing. Normal labels need the clouds to agree with each other, to a pixel of the image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from annotate.reconstruction.body_cloud import BodyPointCloud
from fitting.model.body import PosedBody
from fitting.observations import CloudObservations
from fitting.optimization.depth_bias import DepthBiases
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_POINT_SIGMA_M = 0.03
"""Well above the noise, because neighbouring points share their errors."""
_OUTLIER_SCALE_M = 0.008
_ITERATION_COUNT = 2
_MEAN_SIGMAS_M = np.array([1e-4, 1e-4, 1e-4, 0.005, 0.015, 0.012])


@dataclass(frozen=True, eq=False)
class SurfaceObservation:
    """One frame's fitted body, and each depth camera's points on it."""

    body: PosedBody
    clouds: dict[Camera, BodyPointCloud]
    floor: FloatArray | None
    """The floor plane's coefficients in the world, shape (4,), or None if unknown."""

    def correct_clouds(self, biases: DepthBiases) -> list[BodyPointCloud]:
        """Return copies of the clouds whose points are without their cameras' errors."""
        return [
            each.displace_points(
                biases.compute_corrections_m(
                    camera.position, each.cloud.points, each.cloud.normals, self.floor
                )
            )
            for camera, each in self.clouds.items()
        ]


@dataclass(frozen=True, eq=False)
class _PointSample:
    """Some of one cloud's points, with the index, position and normal of each one's vertex."""

    cloud: CloudObservations
    vertex_indices: IntArray
    vertices: FloatArray
    vertex_normals: FloatArray


def estimate_cloud_biases(frames: Sequence[SurfaceObservation]) -> DepthBiases:
    """Return the errors whose correction gives all points at one vertex the same height over it."""
    # Each frame contributes different vertices, so the cost does not grow with their number.
    samples = [
        _sample_points(frame, camera, each.vertex_indices % len(frames) == index)
        for index, frame in enumerate(frames)
        for camera, each in frame.clouds.items()
    ]
    biases = DepthBiases.from_clouds(sample.cloud for sample in samples)
    if not biases.values_m.size:
        return biases
    vertex_indices = np.concatenate([sample.vertex_indices for sample in samples])
    normals = np.vstack([sample.vertex_normals for sample in samples])
    offsets_m = np.vstack([sample.cloud.points[0] - sample.vertices for sample in samples])
    jacobians = [
        biases.compute_jacobian(sample.cloud, sample.vertex_normals[None])[0] for sample in samples
    ]
    system = np.column_stack([np.vstack(jacobians), np.vecdot(offsets_m, normals)])
    cosines = np.vecdot(np.vstack([sample.cloud.normals[0] for sample in samples]), normals)
    base_weights = cosines.clip(min=0) ** 4
    weights, precision = base_weights, biases.build_prior_precision(_MEAN_SIGMAS_M)
    for _ in range(_ITERATION_COUNT):
        # Subtracting each vertex's mean eliminates the unknown thickness of the clothing.
        sums = sparse.csr_array((weights, (vertex_indices, np.arange(len(weights)))))
        means = sums @ system / (sums.sum(axis=1)[:, None] + 1e-9)
        centered = system - means[vertex_indices]
        gram_matrix = (centered.T * weights) @ centered / _POINT_SIGMA_M**2
        values_m = -np.linalg.solve(gram_matrix[:-1, :-1] + precision, gram_matrix[:-1, -1])
        weights = base_weights / (1 + (centered @ np.r_[values_m, 1] / _OUTLIER_SCALE_M) ** 2)
    return biases.with_values(values_m)


def _sample_points(
    frame: SurfaceObservation, camera: Camera, is_selected: BoolArray
) -> _PointSample:
    cloud, indices = frame.clouds[camera].cloud, frame.clouds[camera].vertex_indices[is_selected]
    points, normals = (each.T[None, is_selected] for each in (cloud.points, cloud.normals))
    observations = CloudObservations(camera.position, points, normals, np.zeros(1), frame.floor)
    vertices, vertex_normals = frame.body.vertices[indices], frame.body.vertex_normals[indices]
    return _PointSample(observations, indices, vertices, vertex_normals)
