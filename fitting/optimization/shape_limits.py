"""The range of plausible betas, for a person of any height.

A body model's betas have unit variance over adults, so a child needs large ones. The betas that
only scale the whole body to the person's height therefore do not count as a deviation.
"""

from functools import lru_cache

import numpy as np

from fitting.model.body import BETA_COUNT, BodyModel
from polarrig.utils.arrays import FloatArray

MAX_BETA_DEVIATION = 3.0
"""In standard deviations."""
_SIZE_RAMP = (0.08, 0.2)
"""Between these relative differences from the mean height, the allowance for size phases in."""


def compute_beta_bounds(model: BodyModel, betas: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the lower and upper bounds, each of shape (10,), at the height that `betas` give."""
    lower, upper = _compute_size_interval(model, betas)
    return lower - MAX_BETA_DEVIATION, upper + MAX_BETA_DEVIATION


def compute_shape_distance(model: BodyModel, betas: FloatArray) -> float:
    """Return the Mahalanobis distance of `betas` from the mean shape at the same height.

    It is about 3 for a typical person, and exceeds 6 for one person in 10,000.
    """
    return float(np.linalg.norm(betas - betas.clip(*_compute_size_interval(model, betas))))


def _compute_size_interval(model: BodyModel, betas: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return, for each beta, the interval from 0 to its value in the mean shape at this height."""
    mean_ys = model.template[:, 1]
    growth = np.ptp(mean_ys + model.shape_dirs[:, 1] @ betas) / np.ptp(mean_ys) - 1
    size_betas = growth * np.interp(abs(growth), _SIZE_RAMP, (0, 1)) * _get_scaling_betas(model)
    return size_betas.clip(max=0), size_betas.clip(min=0)


@lru_cache(maxsize=4)
def _get_scaling_betas(model: BodyModel) -> FloatArray:
    """Return the betas that come closest to doubling the size of the mean shape."""
    shape_dirs = model.shape_dirs - model.shape_dirs.mean(axis=0)
    displacements = model.template - model.template.mean(axis=0)
    return np.linalg.lstsq(shape_dirs.reshape(-1, BETA_COUNT), displacements.ravel())[0]
