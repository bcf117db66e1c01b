"""Reconstruct 3D joints, point clouds, the clothed surface and masks from a frame's views."""
