"""Estimate the clothed surface from the fitted body and the depth points on it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numba import njit

from annotate.reconstruction.body_cloud import BodyPointCloud
from fitting.model.body import PosedBody
from fitting.model.topology import get_mesh_topology, sum_skin_weights
from polarrig.phspd.labels import ClothingOffsets
from polarrig.utils.arrays import FloatArray, IntArray

# These three weights are relative to a weight of about 1 for each well-observed point.
_SMOOTHNESS_WEIGHT = 0.3
_PRIOR_WEIGHT = 0.02
_MIN_OBSERVED_WEIGHT = 0.05
_HAND_OFFSET_RANGE_M = (-0.002, 0.006)
"""Points further from a hand are on an object that it holds, or on fingers in another pose."""
_SWEEP_COUNT, _OVERRELAXATION = 6, 1.4


def estimate_clothing(body: PosedBody, body_clouds: Sequence[BodyPointCloud]) -> ClothingOffsets:
    """Estimate smooth offsets along the vertex normals that move `body` onto `body_clouds`.

    Unobserved vertices get the mean offset of their bones.
    """
    model = body.shaped.model
    weights, height_sums_m = sums = np.zeros((2, len(body.vertices)))
    for body_cloud in body_clouds:
        cloud = body_cloud.cloud
        _accumulate_heights(
            *(sums, body.vertices, body.vertex_normals, body_cloud.vertex_indices),
            *(cloud.points, cloud.normals, cloud.weights),
        )
    bone_weights, bone_sums_m = sums @ model.skin_weights
    mean_m = height_sums_m.sum() / max(weights.sum(), 1e-9)
    prior_m = model.skin_weights @ ((bone_sums_m + mean_m) / (bone_weights + 1))
    topology = get_mesh_topology(model)
    deviations_m = _smooth_over_mesh(
        height_sums_m - weights * prior_m, weights, topology.neighbour_starts, topology.neighbours
    )
    offsets_m = prior_m + deviations_m
    excess_m = offsets_m - offsets_m.clip(*_HAND_OFFSET_RANGE_M)
    offsets_m -= excess_m * sum_skin_weights(model, "WRIST", "HAND")
    return ClothingOffsets(offsets_m, weights > _MIN_OBSERVED_WEIGHT)


def inflate_surface(
    body: PosedBody,
    clothing: ClothingOffsets,
    body_clouds: Sequence[BodyPointCloud],
    inflation_m: float,
) -> tuple[ClothingOffsets, list[BodyPointCloud]]:
    """Move the clothed surface and the points outwards, except on the hands and the toes.

    Those are thinner than a depth pixel's footprint, so their shape is mostly the body model's.
    """
    offsets_m = inflation_m * (1 - sum_skin_weights(body.shaped.model, "WRIST", "HAND", "FOOT"))
    clouds = [
        each.displace_points(offsets_m.take(each.vertex_indices) * each.cloud.normals)
        for each in body_clouds
    ]
    return replace(clothing, offsets_m=clothing.offsets_m + offsets_m), clouds


@njit(cache=True, nogil=True, fastmath=True)
def _accumulate_heights(
    sums: FloatArray,
    vertices: FloatArray,
    vertex_normals: FloatArray,
    vertex_indices: IntArray,
    points: FloatArray,
    normals: FloatArray,
    weights: FloatArray,
) -> None:
    """Add each point's weight, and its weighted height over its vertex, to `sums` (2, vertices)."""
    for p in range(len(weights)):
        vertex, height_m, cosine = np.uint64(vertex_indices[p]), 0.0, 0.0
        for axis in range(3):
            height_m += (points[axis, p] - vertices[vertex, axis]) * vertex_normals[vertex, axis]
            cosine += normals[axis, p] * vertex_normals[vertex, axis]
        # A point whose normal disagrees with its vertex's belongs to another limb, or to a chair.
        weight = weights[p] * max(cosine, 0.0) ** 2
        sums[0, vertex] += weight
        sums[1, vertex] += weight * height_m


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def _smooth_over_mesh(
    sums: FloatArray, weights: FloatArray, neighbor_starts: IntArray, neighbors: IntArray
) -> FloatArray:
    """Return smooth vertex values near `sums / weights`, by successive over-relaxation."""
    diagonal = weights + _PRIOR_WEIGHT + _SMOOTHNESS_WEIGHT * np.diff(neighbor_starts)
    values, steps = sums / (weights + _SMOOTHNESS_WEIGHT), _OVERRELAXATION / diagonal
    for _ in range(_SWEEP_COUNT):
        for vertex in range(len(values)):
            neighbor_sum = 0.0
            for edge in range(
                np.uint64(neighbor_starts[vertex]), np.uint64(neighbor_starts[vertex + 1])
            ):
                neighbor_sum += values[np.uint64(neighbors[edge])]
            target = steps[vertex] * (sums[vertex] + _SMOOTHNESS_WEIGHT * neighbor_sum)
            values[vertex] = (1 - _OVERRELAXATION) * values[vertex] + target
    return values
