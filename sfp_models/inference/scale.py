"""The size of a body, which one image does not determine: a taller person is further away."""

from dataclasses import dataclass, replace

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.utils.arrays import FloatArray
from sfp_models.inference.estimates import BodyEstimate

HEIGHT_RANGE_M = (0.9, 2.3)
_MIN_CAMERA_HEIGHT_M = 0.3
"""Closer to the floor, the rays to the feet are too shallow to give a range."""
_SOLE_THICKNESS_M = 0.01
_NEWTON_ITERATION_COUNT = 2


@dataclass(frozen=True)
class ScaleReference:
    """What is known about the scene's scale. A height takes precedence over a floor.

    Raises:
        PolarrigError: If the height is implausible, or the floor is not a plane below the camera.
    """

    height_m: float | None = None
    floor: FloatArray | None = None
    """(a, b, c, d) in the camera's frame, where ax + by + cz + d increases upwards from 0."""

    def __post_init__(self) -> None:
        minimum_m, maximum_m = HEIGHT_RANGE_M
        if self.height_m is not None and not minimum_m <= self.height_m <= maximum_m:
            raise PolarrigError(
                f"--height is {self.height_m:g}; expected {minimum_m} to {maximum_m} metres."
            )
        floor = self.floor
        if floor is not None and not (
            floor.shape == (4,) and np.isfinite(floor).all() and floor[:3].any() and floor[3] > 0
        ):
            raise PolarrigError(
                f"--floor is {floor.tolist()}; expected the floor's upward normal in the camera's "
                "frame and the camera's height in metres, such as 0 -1 0 1.2 for a level camera."
            )


def compute_height_m(body: BodyEstimate) -> float:
    """Return the height of `body` in the rest pose."""
    return float(np.ptp(body.posed_body.shaped.vertices[:, 1]))


def rescale_to_height(body: BodyEstimate, height_m: float) -> BodyEstimate:
    """Change the betas as little as possible to give `height_m`, and keep the size in the image."""
    model, betas = body.model, body.betas
    for _ in range(_NEWTON_ITERATION_COUNT):
        y = model.template[:, 1] + model.shape_dirs[:, 1] @ betas
        gradient = model.shape_dirs[y.argmax(), 1] - model.shape_dirs[y.argmin(), 1]
        betas = betas + gradient * (height_m - np.ptp(y)) / (gradient @ gradient)
    factor, resized = height_m / compute_height_m(body), replace(body, betas=betas)
    offset = factor * body.posed_body.joints.mean(0) - resized.posed_body.joints.mean(0)
    return replace(resized, translation=body.translation + offset)


def estimate_height_from_floor(body: BodyEstimate, floor: FloatArray) -> float | None:
    """Return the height at which `body` would touch `floor`, or None if it is not plausible."""
    *up, camera_height_m = floor / np.linalg.norm(floor[:3])
    drop_m = -(body.posed_body.vertices @ up).min() + _SOLE_THICKNESS_M
    if min(camera_height_m, drop_m) < _MIN_CAMERA_HEIGHT_M:
        return None
    height_m = compute_height_m(body) * camera_height_m / drop_m
    return float(height_m) if HEIGHT_RANGE_M[0] <= height_m <= HEIGHT_RANGE_M[1] else None
