"""Divide pixels and depth points among people who hide or touch each other."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from fitting.model.body import PosedBody
from polarrig.geometry.camera import Camera
from polarrig.geometry.patch import ImagePatch
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import transform_points
from polarrig.utils.arrays import BoolArray, FloatArray

_MAX_BODY_DISTANCE_M = 0.25
"""A point further than this from a body belongs neither to its clothing nor to a misfitted limb."""


def remove_hidden_pixels(
    camera: Camera, patch: ImagePatch, body: PosedBody, others: Sequence[PosedBody]
) -> ImagePatch:
    """Return a copy of `body`'s mask or normal map that is 0 where one of `others` is in front."""
    if not others or not patch.values.size:
        return patch
    region = patch.left, patch.top, *patch.values.shape[1::-1]

    def render_depth_m(person: PosedBody) -> FloatArray:
        hits = cast_rays(camera, person.vertices, person.shaped.model.faces, closed=True)
        depth_m = ImagePatch(hits.depth, *hits.box[:2]).extract_region(*region)
        return np.where(depth_m > 0, depth_m, np.inf)

    values = patch.values.copy()
    values[np.min([*map(render_depth_m, others)], axis=0) < render_depth_m(body)] = 0
    return ImagePatch(values, patch.left, patch.top)


def find_foreign_points(
    points: FloatArray, vertices: FloatArray, other_vertices: Sequence[FloatArray]
) -> BoolArray:
    """Return whether each point is nearer to another person than to the body of `vertices`.

    Args:
        points: World positions, shape (points, 3). NaN is never foreign.
        vertices: The body's world positions, shape (vertices, 3).
        other_vertices: The same for each other person.
    """
    is_foreign = np.zeros(len(points), bool)
    for other in other_vertices:
        (rows,) = np.nonzero(_is_near(points, other) & _is_near(points, vertices))
        if len(rows):
            tree = KDTree(np.vstack([vertices, other]), balanced_tree=False, compact_nodes=False)
            is_foreign[rows] |= tree.query(points[rows])[1] >= len(vertices)
    return is_foreign


def erase_other_people(
    camera: Camera, depth_m: FloatArray, body: PosedBody, others: Sequence[PosedBody]
) -> FloatArray:
    """Return a depth image, shape (height, width), without the others' pixels around `body`."""
    if not others:
        return depth_m
    points = transform_points(camera.world_from_camera, camera.pixel_rays * depth_m[..., None])
    other_vertices = [other.vertices for other in others]
    is_foreign = find_foreign_points(points.reshape(-1, 3), body.vertices, other_vertices)
    return depth_m * ~is_foreign.reshape(depth_m.shape)


def _is_near(points: FloatArray, vertices: FloatArray) -> BoolArray:
    low, high = vertices.min(0) - _MAX_BODY_DISTANCE_M, vertices.max(0) + _MAX_BODY_DISTANCE_M
    return ((points > low) & (points < high)).all(axis=1)
