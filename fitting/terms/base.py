"""The interface between residual terms and the solver."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fitting.model.clothed_body import PosedClothedBody
from fitting.model.markers import MarkerSet
from fitting.model.skinning import SkinnedPoints
from fitting.observations import Observations
from polarrig.settings.annotate import AnnotateSettings
from polarrig.utils.arrays import FloatArray, IntArray

CAUCHY_SCALE = 2.0
"""The default scale of the Cauchy loss, in standard deviations."""
FINE_KERNEL_SCALE_M = 0.02
"""The robust scale of the surface terms in the last iterations of a fit."""


@dataclass(frozen=True, eq=False)
class ResidualBlock:
    """A linearized term. Each row measures one skinned point along one direction.

    The solver derives the Jacobians for pose and shape from the points and the directions.
    """

    points: SkinnedPoints
    point_indices: IntArray
    """Indices into `points`, shape (frames, rows)."""
    directions: FloatArray
    """The gradient of each residual with respect to its point, shape (frames, rows, 3)."""
    residuals: FloatArray
    """In standard deviations, shape (frames, rows). Unused rows are 0 here and in `directions`."""
    costs: FloatArray
    """The robust cost, which the squared residuals approximate locally, shape (frames,)."""


class ResidualTerm(Protocol):
    """One summand of the fit's objective."""

    @property
    def lag_s(self) -> FloatArray | None:
        """Exposure time minus frame time, shape (frames,), or None if they are equal."""

    def linearize(self, body: PosedClothedBody) -> ResidualBlock:
        """Evaluate the residuals and their gradients for the frames `body.frames`."""


@dataclass(frozen=True, eq=False)
class TermContext:
    """The inputs from which a row of `registry.RESIDUAL_TERMS` builds its terms."""

    observations: Observations
    marker_sets: Mapping[str, MarkerSet]
    """By joint source, with any shift vectors applied."""
    settings: AnnotateSettings
    point_fraction: float = 1.0
    """The fraction of dense observations to use. Coarse iterations use fewer points."""
    kernel_scale_m: float = FINE_KERNEL_SCALE_M
    """The distance from the surface beyond which a point becomes an outlier."""


def evaluate_cauchy_loss(
    squared_residuals: FloatArray, scale: float = CAUCHY_SCALE
) -> tuple[FloatArray, FloatArray]:
    """Evaluate the Cauchy loss for iteratively reweighted least squares.

    Args:
        squared_residuals: In squared standard deviations, of any shape.
        scale: The residual, in standard deviations, whose weight is one half.

    Returns:
        The factors by which to multiply the residuals and their gradients, and the robust costs.
    """
    ratios = squared_residuals / scale**2
    return 1 / np.sqrt(1 + ratios), scale**2 * np.log1p(ratios)
