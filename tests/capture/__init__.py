"""A package, so that the simulated nodes stop after the last of its tests."""
