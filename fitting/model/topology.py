"""The properties of a body model's mesh that depend on neither its shape nor its pose."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from fitting.model.body import BodyModel
from polarrig.geometry.mesh import build_adjacency_matrix
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray, IntArray

BONES_PER_VERTEX = 4
_COARSE_VERTEX_COUNT = 900
"""At most 1024: `find_correspondences` packs an index into these vertices in 10 bits."""


@dataclass(frozen=True, eq=False)
class MeshTopology:
    """The skinning, sampling and adjacency of the vertices, for the surface terms."""

    bones: IntArray
    """The bones with the largest skin weights, shape (vertices, 4)."""
    weights: FloatArray
    """The skin weights of `bones`, normalized to sum to 1, shape (vertices, 4)."""
    coarse_vertices: IntArray
    """Indices of vertices spread evenly over the surface, about 4 cm apart."""
    neighbour_starts: IntArray
    neighbours: IntArray
    """Vertex v's neighbours are `neighbours[neighbour_starts[v] : neighbour_starts[v + 1]]`."""


@cache
def get_mesh_topology(model: BodyModel) -> MeshTopology:
    """Return the topology of `model`, which is computed on the first call."""
    bones = np.argsort(-model.skin_weights, axis=1)[:, :BONES_PER_VERTEX].copy()
    weights = np.take_along_axis(model.skin_weights, bones, axis=1).astype(float)
    adjacency = build_adjacency_matrix(model.faces)
    return MeshTopology(
        bones,
        weights / weights.sum(axis=1, keepdims=True),
        _sample_farthest_points(model.template, _COARSE_VERTEX_COUNT),
        adjacency.indptr.astype(np.int64),
        adjacency.indices.astype(np.int64),
    )


@cache
def sum_skin_weights(model: BodyModel, *body_parts: str) -> FloatArray:
    """Return each vertex's total weight for the bones of `body_parts`, shape (vertices,)."""
    return model.skin_weights[:, [joint.body_part in body_parts for joint in SmplJoint]].sum(axis=1)


def _sample_farthest_points(points: FloatArray, sample_count: int) -> IntArray:
    """Return the sorted indices that farthest point sampling selects."""
    selected, squared_distances = [0], np.full(len(points), np.inf)
    squared_norms = np.square(points).sum(axis=1)
    for _ in range(min(sample_count, len(points)) - 1):
        last = selected[-1]
        squared_distances = np.minimum(
            squared_distances, squared_norms - 2 * points @ points[last] + squared_norms[last]
        )
        selected.append(int(squared_distances.argmax()))
    return np.sort(selected)
