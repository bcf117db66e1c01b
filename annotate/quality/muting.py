"""Keeping a frame's quality checks in force when a reviewer mutes the views that they need."""

import numpy as np

from annotate.quality.scoring import CHECKS
from polarrig.utils.arrays import BoolArray, FloatArray


def restore_unverified_measures(
    metrics: FloatArray, unedited: FloatArray, view_residuals_m: FloatArray, is_muted: BoolArray
) -> None:
    """In each frame with a muted view, restore the measures that the other views cannot verify.

    Those are the measures that have no value any more. If a single view remains, they are also
    all that have improved, because a fit agrees with one view whether it is right or wrong.

    Args:
        metrics: Records of `MEASURES` after the edits, shape (frames,). Modified in place.
        unedited: The same frames' records without any edit.
        view_residuals_m: `Labels.view_misses_m` after the edits.
        is_muted: Shape (frames, color cameras).
    """
    has_mute = is_muted.any(axis=1)
    color_counts, depth_counts = (
        is_used.sum(axis=1)
        for is_used in np.hsplit(np.isfinite(view_residuals_m), [is_muted.shape[1]])
    )
    for check in CHECKS:
        values, old_values = metrics[check.measure], unedited[check.measure]
        view_counts = depth_counts if check.uses_depth else color_counts
        is_unverified = np.isnan(values) | (view_counts < 2) & (values < old_values)
        rows = has_mute & is_unverified & np.isfinite(old_values)
        for name in filter(None, (check.measure, check.part_measure)):
            metrics[name][rows] = unedited[name][rows]
