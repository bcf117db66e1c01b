"""The program on each capture PC: it reads one sensor and records it for the master."""

from capture.node.service import Node

__all__ = ["Node"]
