"""Standard errors from the estimates of a cross-validation."""

import numpy as np

from polarrig.utils.arrays import FloatArray


def compute_jackknife_errors(estimates: FloatArray) -> FloatArray:
    """Return standard errors (...) from the estimates without each fold, shape (folds, ...)."""
    return np.sqrt((len(estimates) - 1) * estimates.var(axis=0))
