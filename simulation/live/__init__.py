"""Capture rehearsals: the real master and real nodes, with sensors that replay a rendered loop."""

from simulation.live.replay import Replay

__all__ = ["Replay"]
