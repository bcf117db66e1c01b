"""The simulated camera rig, its renderer and its sensor noise models."""

from simulation.sensors.cameras import sensor

__all__ = ["sensor"]
