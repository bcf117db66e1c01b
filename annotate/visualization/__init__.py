"""Rendering of fitted bodies over the images of a take."""
