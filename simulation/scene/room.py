"""Meshes of the studio's floor, walls, furniture and props."""

from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from polarrig.geometry.transforms import transform_points
from polarrig.utils.arrays import FloatArray
from simulation.scene.surfaces import Surface, merge_surfaces

_ROOM_MIN_M, _ROOM_MAX_M = (-3.4, -5.2, 0.0), (3.2, 2.9, 3.0)
_TILE_SIZE_M = 0.6
TILE_ALBEDO = np.array([0.42, 0.47, 0.5])
_WALL_ALBEDO = (0.74, 0.77, 0.78)
_WOOD_ALBEDO = (0.2, 0.3, 0.45)
_CLUTTER_BOX_COUNT = 60
_PROP_SIZES_M = ((0.22, 0.12, 0.3), (0.035, 0.035, 0.9), (0.08, 0.08, 0.26))
"""A box, a pole and a bottle."""


def build_room() -> Surface:
    """Build a tiled floor at z = 0, walls and a ceiling, with a door, a cupboard and a poster."""
    rng = np.random.default_rng(0)
    (west, south, _), (east, north, _) = _ROOM_MIN_M, _ROOM_MAX_M
    box = _build_box((west, south, -0.05), _ROOM_MAX_M, _WALL_ALBEDO)
    inward_facing_walls = replace(box, faces=box.faces[:, ::-1])
    tile_edges = (_TILE_SIZE_M, 0, 0), (0, _TILE_SIZE_M, 0)
    tiles = [
        _build_quad((x, y, 0), *tile_edges, rng.normal(1, 0.04) * TILE_ALBEDO)
        for x in np.arange(west, east, _TILE_SIZE_M)
        for y in np.arange(south, north, _TILE_SIZE_M)
    ]
    door = _build_box((1.3, north - 0.04, 0), (2.2, north, 2.05), (0.3, 0.42, 0.56))
    cupboard = _build_box((-2.7, north - 0.45, 0), (-1.6, north, 1.3), (0.55, 0.52, 0.48))
    poster = _build_box((east - 0.02, -0.3, 1.1), (east, 0.9, 1.9), (0.6, 0.45, 0.3))
    return merge_surfaces([inward_facing_walls, *tiles, door, cupboard, poster])


def build_clutter(rng: np.random.Generator) -> Surface:
    """Build boxes on and above the floor, on the side of the stage opposite the cameras."""
    boxes = []
    for _ in range(_CLUTTER_BOX_COUNT):
        angle_rad, radius_m = rng.uniform(-0.5, 2.4), rng.uniform(1.7, 2.7)
        center = np.array([radius_m * np.cos(angle_rad), radius_m * np.sin(angle_rad), 0])
        half_size_m = rng.uniform(0.04, (0.25, 0.25, 0.5))
        center[2] = half_size_m[2] + rng.choice([0, rng.uniform(0, 1.6)])
        boxes.append(_build_box(center - half_size_m, center + half_size_m, rng.random(3)))
    return merge_surfaces(boxes)


def build_prop(rng: np.random.Generator) -> Surface:
    """Build an object under the right palm, in the frame of the right hand's joint."""
    half_size_m = rng.choice(_PROP_SIZES_M) / 2
    center = np.array([0, -0.02 - half_size_m[1], 0])
    return _build_box(center - half_size_m, center + half_size_m, rng.uniform(0.1, 0.9, 3))


def build_chair(world_from_chair: FloatArray, seat_height_m: float = 0.45) -> Surface:
    """Build a chair.

    Args:
        world_from_chair: The chair's pose, shape (4, 4). In its own frame the chair faces -Y,
            and the center of the seat is above the origin.
        seat_height_m: The height of the seat's upper surface.
    """
    seat_z = seat_height_m
    legs = [  # The rear legs, at y > 0, extend up to the backrest.
        _build_box(
            (x - 0.018, y - 0.018, 0), (x + 0.018, y + 0.018, seat_z + 0.4 * (y > 0)), _WOOD_ALBEDO
        )
        for x, y in product((-0.2, 0.2), (-0.19, 0.22))
    ]
    seat = _build_box((-0.22, -0.21, seat_z - 0.035), (0.22, 0.21, seat_z), _WOOD_ALBEDO)
    backrest = _build_box((-0.22, 0.2, seat_z + 0.2), (0.22, 0.225, seat_z + 0.42), _WOOD_ALBEDO)
    chair = merge_surfaces([*legs, seat, backrest])
    return replace(chair, vertices=transform_points(world_from_chair, chair.vertices))


def _build_box(min_corner: ArrayLike, max_corner: ArrayLike, albedo: ArrayLike) -> Surface:
    """Build an axis-aligned box whose normals point outward."""
    edges = np.diag(np.subtract(max_corner, min_corner))
    edge_pairs = [(edges[axis - 1], edges[axis]) for axis in range(3)]
    return merge_surfaces(
        [_build_quad(min_corner, second, first, albedo) for first, second in edge_pairs]
        + [_build_quad(max_corner, -first, -second, albedo) for first, second in edge_pairs]
    )


def _build_quad(
    corner: ArrayLike, first_edge: ArrayLike, second_edge: ArrayLike, albedo: ArrayLike
) -> Surface:
    """Build a parallelogram whose normal is `first_edge` x `second_edge`."""
    coefficients = np.array([[1.0, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1]])
    vertices = coefficients @ np.array([corner, first_edge, second_edge])
    return Surface(vertices, np.array([[0, 1, 2], [0, 2, 3]]), np.tile(albedo, (4, 1)))
