"""Calibration of a rig: intrinsics, extrinsics, clock lags, depth and polarimetry.

The entry points are in `workflows`, `printing`, `polarizers` and `moved`. `solve` runs a board
calibration through three subpackages: `target` detects the board, `solver` estimates the rig, and
`validation` measures its errors.
"""
