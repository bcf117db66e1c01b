"""The description of the scene that a rehearsal's sensors replay."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from simulation.conditions import Conditions

if TYPE_CHECKING:  # Every node process imports this package, and none needs the body model.
    from simulation.scene import Scene

ALL_STREAMS = Conditions(infrared=True, body_index=True)
"""The default conditions, with every optional Kinect stream enabled."""


@dataclass(frozen=True)
class Replay:
    """The start of a scene, which the simulated sensors play in a loop.

    Every node holds its loop in memory. At full size, a Kinect needs 7 MB per frame.

    Attributes:
        scene: The scene to render.
        frames: The length of the loop, in frames at 30 Hz.
        conditions: The image scale, the enabled streams and the sensor noise.
    """

    scene: Scene
    frames: int
    conditions: Conditions = ALL_STREAMS
