"""Measures that compare a frame with its neighbors in time, or with the rest of its take."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from polarrig.utils.arrays import FloatArray

_RISE_RADIUS_S = 0.14
_BASELINE_QUANTILE = 0.25
_SUFFICIENT_VIEW_COUNT = 3
_MIN_BASELINE_M = 0.016
"""A lower residual is within the detector's noise, so its variation has no meaning."""
_MIN_POLARIZATION_AGREEMENT = 0.3
_MIN_POLARIZATION_GAIN = 0.11
"""With less gain, a low agreement results from the light or the pose, and not from the label."""


@dataclass(frozen=True, eq=False)
class TakeBaselines:
    """The values that are usual in one take."""

    times_s: FloatArray
    """Frame times, shape (frames,)."""
    residuals_m: FloatArray
    """From `estimate_baselines`, shape (color cameras,)."""
    polar_agreement: float

    @classmethod
    def from_metrics(
        cls, times_s: FloatArray, metrics: FloatArray, color_residuals_m: FloatArray
    ) -> Self:
        """Estimate them from `Labels.evidence` and the color cameras' `Labels.view_misses_m`."""
        agreements = metrics["polar_agreement"][np.isfinite(metrics["polar_agreement"])]
        agreement = float(np.quantile(agreements, 1 - _BASELINE_QUANTILE)) if len(agreements) else 0
        return cls(times_s, estimate_baselines(color_residuals_m, times_s), agreement)

    def measure_deviations(self, metrics: FloatArray, view_residuals_m: FloatArray) -> None:
        """Fill in the relative measures of `metrics`, given `Labels.view_misses_m`."""
        color_residuals_m = view_residuals_m[:, : len(self.residuals_m)]
        rises = compute_residual_rise(color_residuals_m, self.times_s, self.residuals_m)
        # Where depth determines the fit, an error of the detector is no error of the label.
        metrics["reprojection_rise"] = np.where(np.isnan(metrics["cloud_miss_m"]), rises, np.nan)
        drops = (self.polar_agreement - metrics["polar_agreement"]).clip(min=0)
        drops *= metrics["polar_gain"] > _MIN_POLARIZATION_GAIN
        metrics["polar_drop"] = drops / max(self.polar_agreement, _MIN_POLARIZATION_AGREEMENT)


def compute_moving_mean(values: FloatArray, times_s: FloatArray, radius_s: float) -> FloatArray:
    """Average the finite `values`, shape (frames, ...), within `radius_s` of each of `times_s`.

    The result is NaN where the frame's own value is.
    """
    is_finite = np.isfinite(values)
    starts = np.searchsorted(times_s, times_s - radius_s)
    stops = np.searchsorted(times_s, times_s + radius_s, side="right")
    cumulative = np.cumsum([np.where(is_finite, values, 0), is_finite], axis=1, dtype=float)
    cumulative = np.insert(cumulative, 0, 0, axis=1)
    sums, counts = cumulative[:, stops] - cumulative[:, starts]
    return sums / np.where(is_finite, counts, np.nan)


def estimate_baselines(residuals_m: FloatArray, times_s: FloatArray) -> FloatArray:
    """Return each view's usual residual, shape (views,), from a take's, shape (frames, views).

    It holds the errors that persist, such as the calibration's, which differ between rigs.
    """
    smoothed_m = compute_moving_mean(residuals_m, times_s, _RISE_RADIUS_S)
    finite_columns = (column[np.isfinite(column)] for column in smoothed_m.T)
    return np.array(
        [np.quantile(column, _BASELINE_QUANTILE) if len(column) else 0 for column in finite_columns]
    )


def compute_residual_rise(
    residuals_m: FloatArray, times_s: FloatArray, baselines_m: FloatArray
) -> FloatArray:
    """Return the worst view's residual above its baseline, as a fraction of that baseline.

    Only the three best views of a frame count, because they outvote any others.

    Args:
        residuals_m: Shape (frames, views), NaN where a view lacks the subject.
        times_s: Increasing frame times, shape (frames,).
        baselines_m: From `estimate_baselines`.

    Returns:
        Shape (frames,), NaN where no view has a residual.
    """
    rises_m = compute_moving_mean(residuals_m, times_s, _RISE_RADIUS_S) - baselines_m
    rises = np.sort(rises_m / baselines_m.clip(min=_MIN_BASELINE_M), axis=1)
    return np.fmax.reduce(rises[:, :_SUFFICIENT_VIEW_COUNT], axis=1).clip(min=0)
