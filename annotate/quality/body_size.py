"""Checking that the body model can represent a person of the triangulated size."""

import numpy as np

from fitting.model.body import BodyModel
from polarrig.errors import PolarrigError
from polarrig.utils.arrays import FloatArray, compute_finite_median

_HEIGHT_PER_TORSO_LENGTH = 3.4
_HUMAN_HEIGHT_RANGE_M = (0.6, 2.7)
"""A height outside this range can only result from the calibration's unit."""
_MIN_RELATIVE_HEIGHT = 0.55
"""The smallest height that can be fitted, as a fraction of the body model's mean height."""


def require_supported_height(torso_lengths_m: FloatArray, model: BodyModel) -> None:
    """Check the height that follows from the median torso length. Without a length, do nothing.

    Args:
        torso_lengths_m: Distances from the neck to the middle of the hips, shape (samples,). NaN
            where they were not triangulated.
        model: The subject's body model.

    Raises:
        PolarrigError: No person has that height, or the person is too small for `model`.
    """
    if not np.isfinite(torso_lengths_m).any():
        return
    height_m = _HEIGHT_PER_TORSO_LENGTH * float(compute_finite_median(torso_lengths_m))
    min_human_m, max_human_m = _HUMAN_HEIGHT_RANGE_M
    if not min_human_m < height_m < max_human_m:
        raise PolarrigError(
            f"By this calibration the person is about {height_m:.2g} m tall; expected "
            f"{min_human_m:g} to {max_human_m:g} m, so it is in the wrong unit. Convert its "
            "translations to metres."
        )
    min_height_m = _MIN_RELATIVE_HEIGHT * np.ptp(model.template[:, 1])
    if height_m < min_height_m:
        raise PolarrigError(
            f"The person is about {height_m:.2g} m tall, the size of a small child, and the body "
            f"model {model.name} cannot fit anybody under {min_height_m:.2g} m. Pass a model of "
            "children as --body-model. If the person is taller than that, the calibration's "
            "scale is wrong: check the size of the board that it was made with."
        )
