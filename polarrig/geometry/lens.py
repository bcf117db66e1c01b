"""OpenCV's lens models, as maps between rays at z = 1 and distorted points at unit focal length.

The rational and fisheye formulas stop increasing at some angle outside the calibrated field of
view. Beyond it their radial factor is held constant, so that no point folds back into the image.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from polarrig.utils.arrays import FloatArray

_TABLE_ANGLES_RAD = np.radians(np.arange(0, 89.5, 0.5))
"""Angles from the optical axis. A ray at z = 1 cannot reach 90 degrees."""
_MAX_ITERATIONS = 20
_TOLERANCE = 1e-9


def apply_distortion(
    x: FloatArray, y: FloatArray, radial: FloatArray, p1: float, p2: float
) -> tuple[FloatArray, FloatArray]:
    """Scale the points (x, y) by the factors `radial`, and add the tangential distortion."""
    r2 = x * x + y * y
    return (
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y),
    )


@dataclass(frozen=True, eq=False)
class WideAngleLens:
    """A lens with the rational or the fisheye model.

    Attributes:
        coefficients: k1, k2, p1, p2, k3, k4, k5, k6, or k1, k2, k3, k4 for a fisheye.
        fisheye: Whether the radius is a polynomial of the angle from the optical axis.
    """

    coefficients: FloatArray
    fisheye: bool

    def distort_points(self, x: FloatArray, y: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the distorted coordinates of the rays (x, y, 1)."""
        radii = np.hypot(x, y)
        arguments = np.arctan(radii) if self.fisheye else radii
        radial = self._compute_radial_factors(np.minimum(arguments, self._max_argument))
        if not self.fisheye:
            return apply_distortion(x, y, radial, *self.coefficients[2:4])
        radial = radial * arguments / np.maximum(radii, 1e-300)
        return x * radial, y * radial

    def undistort_points(self, points: FloatArray) -> FloatArray:
        """Invert `distort_points` for `points` of shape (points, 2).

        A point that no ray reaches, as outside a fisheye's image circle, gets the outermost ray.
        """
        target = self._invert_approximately(*points.T)
        rays = target.copy()
        # OpenCV's fixed-point iteration diverges at wide angles. The table preconditions this one.
        for _ in range(_MAX_ITERATIONS):
            step = target - self._invert_approximately(*self.distort_points(*rays))
            rays += step
            if not (np.abs(step) > _TOLERANCE).any():
                break
        return rays.T

    def _compute_radial_factors(self, arguments: FloatArray) -> FloatArray:
        """Evaluate the model at undistorted radii, or at angles in radians for a fisheye."""
        squares = arguments * arguments
        if self.fisheye:
            k1, k2, k3, k4 = self.coefficients
            return 1 + squares * (k1 + squares * (k2 + squares * (k3 + squares * k4)))
        k1, k2, _, _, k3, k4, k5, k6 = self.coefficients
        numerators = 1 + squares * (k1 + squares * (k2 + squares * k3))
        return numerators / (1 + squares * (k4 + squares * (k5 + squares * k6)))

    @cached_property
    def _table_arguments(self) -> FloatArray:
        return _TABLE_ANGLES_RAD if self.fisheye else np.tan(_TABLE_ANGLES_RAD)

    @cached_property
    def _table_factors(self) -> FloatArray:
        """The radial factors at `_TABLE_ANGLES_RAD`, as far as the distorted radius increases."""
        factors = self._compute_radial_factors(self._table_arguments)
        # A fitted rational model often has a pole beside a zero. The median removes that spike.
        factors = np.median(sliding_window_view(np.pad(factors, 2, "edge"), 5), axis=1)
        is_increasing = np.diff(factors * self._table_arguments) > 0
        return factors[: 1 + np.argmin(np.r_[is_increasing, False])]

    @property
    def _max_argument(self) -> float:
        return float(self._table_arguments[len(self._table_factors) - 1])

    @cached_property
    def _table_radii(self) -> FloatArray:
        """The distorted radii at `_TABLE_ANGLES_RAD`."""
        padding = len(_TABLE_ANGLES_RAD) - len(self._table_factors)
        return self._table_arguments * np.pad(self._table_factors, (0, padding), "edge")

    def _invert_approximately(self, x: FloatArray, y: FloatArray) -> FloatArray:
        """Invert the radial distortion by table lookup, and return shape (2, points)."""
        radii = np.hypot(x, y)
        ray_radii = np.interp(radii, self._table_radii, np.tan(_TABLE_ANGLES_RAD))
        return np.array([x, y]) * (ray_radii / np.maximum(radii, 1e-300))
