"""Estimation of the camera parameters from observations."""
