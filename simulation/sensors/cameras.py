"""The interface of the simulated cameras, and the class for each kind."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from polarrig.geometry.camera import Camera, CameraKind
from simulation.conditions import Conditions
from simulation.scene.surfaces import Surface
from simulation.sensors.color import SimulatedColorSensor
from simulation.sensors.depth import SimulatedDepthSensor
from simulation.sensors.polarization import SimulatedPolarizationSensor
from simulation.sensors.render import (
    StreamSamples,
)


class SimulatedSensor(Protocol):
    """A camera that renders moving surfaces in a fixed room."""

    def expose(self, surfaces: Sequence[Surface]) -> StreamSamples:
        """Render one frame, and return each stream's sample in the format that a take stores."""


_SENSOR_CLASSES: dict[CameraKind, Callable[..., SimulatedSensor]] = {
    "color": SimulatedColorSensor,
    "depth": SimulatedDepthSensor,
    "polarization": SimulatedPolarizationSensor,
}


def sensor(
    camera: Camera, room: Surface, conditions: Conditions, rng: np.random.Generator
) -> SimulatedSensor:
    """Create the simulated sensor for a camera's kind.

    Args:
        camera: The true camera.
        room: The static geometry, which is rendered once, here.
        conditions: The enabled streams and the noise levels.
        rng: The source of noise. The sensor draws from it in every exposure.
    """
    return _SENSOR_CLASSES[camera.kind](camera, room, conditions, rng)
