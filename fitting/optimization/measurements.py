"""A subject's measured height and mass, as constraints on the betas."""

from dataclasses import dataclass

import numpy as np

from fitting.model.body import BETA_COUNT, ShapedBody
from fitting.model.clothed_body import ClothedBody
from polarrig.utils.arrays import FloatArray

BODY_DENSITY_KG_M3 = 1010.0
"""Of an average adult, with air in the lungs."""

_HEIGHT_SIGMA_M = 0.001
_RELATIVE_MASS_SIGMA = 0.003
"""Both are below the measurements' errors, to outweigh the systematic errors of many points."""
_MAX_HEIGHT_ERROR = 0.07
_MAX_MASS_RATIO = 1.9
"""Joints alone say little about the mass, but a value in pounds is 2.2 times too large."""


@dataclass(frozen=True)
class BodyMeasurements:
    """The values that are known of one person, without shoes."""

    height_m: float | None = None
    mass_kg: float | None = None

    def linearize(self, body: ClothedBody) -> tuple[FloatArray, FloatArray]:
        """Return the Jacobian (rows, 10 betas) and the residuals (rows,), in standard deviations.

        There is one row for each known value.
        """
        vertices, shape_dirs, faces = (
            body.shaped_body.vertices,
            body.model.shape_dirs,
            body.model.faces,
        )
        rows = []
        if self.height_m is not None:
            gradient = (
                shape_dirs[vertices[:, 1].argmax(), 1] - shape_dirs[vertices[:, 1].argmin(), 1]
            )
            rows.append(np.r_[gradient, body.stature_m - self.height_m] / _HEIGHT_SIGMA_M)
        if self.mass_kg is not None:
            corners = vertices[faces]
            cofactors = np.cross(np.roll(corners, -1, axis=1), np.roll(corners, -2, axis=1))
            gradient = BODY_DENSITY_KG_M3 * np.tensordot(cofactors, shape_dirs[faces], 3) / 6
            error_kg = compute_mass_kg(body.shaped_body) - self.mass_kg
            rows.append(np.r_[gradient, error_kg] / (_RELATIVE_MASS_SIGMA * self.mass_kg))
        system = np.reshape(rows, (-1, BETA_COUNT + 1))
        return system[:, :-1], system[:, -1]

    def find_contradiction(self, body: ClothedBody) -> str | None:
        """Describe a value that `body`, which was fitted without these values, rules out."""
        if self.height_m and abs(body.stature_m / self.height_m - 1) > _MAX_HEIGHT_ERROR:
            return f"height_m = {self.height_m:g}, but the images show {body.stature_m:.2f} m"
        mass_kg = compute_mass_kg(body.shaped_body)
        if self.mass_kg and not 1 / _MAX_MASS_RATIO < mass_kg / self.mass_kg < _MAX_MASS_RATIO:
            return f"mass_kg = {self.mass_kg:g}, but the images show about {mass_kg:.0f} kg"
        return None


NO_MEASUREMENTS = BodyMeasurements()


def compute_mass_kg(body: ShapedBody) -> float:
    """Return the mass that the volume of the body's closed mesh has at the average density."""
    return float(BODY_DENSITY_KG_M3 * np.linalg.det(body.vertices[body.model.faces]).sum() / 6)
