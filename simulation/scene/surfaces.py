"""The types that describe a scene: colored meshes, static or moving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fitting.model.body import PosedBody
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray, IntArray

_VELOCITY_STEP_S = 0.005


@dataclass(frozen=True, eq=False)
class Surface:
    """A colored triangle mesh in world coordinates.

    Attributes:
        vertices: Positions in metres, shape (vertices, 3).
        faces: Vertex indices, shape (faces, 3).
        albedo: Blue, green and red reflectance from 0 to 1, shape (vertices, 3).
        texture: An 8-bit grey or BGR image that multiplies the albedo.
        uv: Coordinates in `texture`, shape (vertices, 2), from 0 at its top left corner to 1 at
            its bottom right corner.
        closed: Whether only the front faces are rendered. Otherwise the mesh is two-sided.
        body: The posed body inside the mesh, if the mesh is a person.
        is_dark_hair: Shape (vertices,), if the mesh is a person.
        velocities: In metres per second, shape (vertices, 3), if a sensor needs them.
    """

    vertices: FloatArray
    faces: IntArray
    albedo: FloatArray
    texture: ImageArray | None = None
    uv: FloatArray | None = None
    closed: bool = False
    body: PosedBody | None = None
    is_dark_hair: BoolArray | None = None
    velocities: FloatArray | None = None

    @cached_property
    def normals(self) -> FloatArray:
        """Unit vertex normals, shape (vertices, 3)."""
        return compute_vertex_normals(self.vertices, self.faces)


@dataclass(frozen=True)
class Scene:
    """Everything that the simulated sensors observe.

    Attributes:
        room: All static geometry. Each camera renders it only once.
        surfaces_at: Returns the moving surfaces at a time in seconds on the take's clock.
    """

    room: Surface
    surfaces_at: Callable[[float], Sequence[Surface]]

    def build_surfaces_with_velocities(self, time_s: float) -> list[Surface]:
        """Return `surfaces_at(time_s)`, with velocities from a forward difference."""
        pairs = zip(
            self.surfaces_at(time_s), self.surfaces_at(time_s + _VELOCITY_STEP_S), strict=True
        )
        return [
            replace(surface, velocities=(later.vertices - surface.vertices) / _VELOCITY_STEP_S)
            for surface, later in pairs
        ]


def merge_surfaces(surfaces: Sequence[Surface]) -> Surface:
    """Concatenate untextured surfaces into one mesh."""
    offsets = np.cumsum([0, *(len(surface.vertices) for surface in surfaces[:-1])])
    faces = [surface.faces + offset for surface, offset in zip(surfaces, offsets, strict=True)]
    return Surface(
        np.concatenate([surface.vertices for surface in surfaces]),
        np.concatenate(faces),
        np.concatenate([surface.albedo for surface in surfaces]),
    )
