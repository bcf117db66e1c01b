"""The geometry that the simulated sensors observe: the room and the clothed subjects."""

from simulation.scene.surfaces import Scene, Surface

__all__ = ["Scene", "Surface"]
