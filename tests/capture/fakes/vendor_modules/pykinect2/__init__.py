"""A fake of the package `pykinect2`."""
