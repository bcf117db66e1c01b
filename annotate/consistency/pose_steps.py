"""Detection of a camera that moves during a take, from a step in its keypoints' residuals."""

import numpy as np
from numpy import ma

from annotate.consistency.tracks import (
    KeypointTracks,
    stack_rays,
    synchronize_tracks,
)
from calibration.solver.rays import compute_ray_residuals
from polarrig.utils.arrays import FloatArray

_MAX_SAMPLE_COUNT = 120
_WINDOW_SAMPLE_COUNT = 3
"""The fewest samples on each side of a step."""
_MIN_STEP_M = 0.013
"""Of a residual. Triangulation spreads a camera's shift over all views, which about halves it."""
_MIN_RELATIVE_STEP = 2
"""To the view's usual residual. A detector that errs more, as on a lying subject, jumps more."""
_MAX_STEP_M = 0.2
"""A larger step is a match with another person, which tracking discards."""
_MIN_AGREEING_FRACTION = 0.9
_FRAME_TOLERANCE, _JOINT_TOLERANCE = 0.3, 0.5
"""The deviation from an ideal step up to which a frame or a joint agrees, relative to the step."""
_MIN_JOINT_COUNT = 6
_MAX_AMBIGUOUS_VIEW_COUNT = 3


def describe_pose_step(tracks: KeypointTracks) -> str | None:
    """Return sentences about a camera that moves during the take, or None if none does.

    A detector's bias changes with the subject's pose too. But only a move shifts all joints in one
    direction, abruptly, and for the rest of the take.
    """
    tracks = [track for track in tracks if len(track.times_s) >= 2 * _WINDOW_SAMPLE_COUNT]
    if len(tracks) < 2:
        return None
    tracks = synchronize_tracks(tracks, _MAX_SAMPLE_COUNT)
    residuals = ma.masked_invalid(compute_ray_residuals(*stack_rays(tracks)))
    steps = []
    for view, track in enumerate(tracks):
        rows = np.flatnonzero(residuals[:, view, :, 0].count(axis=1) >= _MIN_JOINT_COUNT)
        if len(rows) >= 2 * _WINDOW_SAMPLE_COUNT and (step := _find_step(residuals[rows, view])):
            steps.append((step[0], track.times_s[rows[step[1]]], track.camera.name))
    if not steps:
        return None
    step_m, time_s, name = max(steps)
    # With few views, triangulation can assign the largest residual to a camera that did not move.
    if len(tracks) <= _MAX_AMBIGUOUS_VIEW_COUNT:
        name = " or ".join(camera_name for *_, camera_name in sorted(steps, reverse=True))
    return (
        f"{name} moved during the take, at about {time_s:.1f} s: its residual changes there by "
        f"{1000 * step_m:.0f} mm. A take has one calibration, so calibrate and record again, or "
        "import the footage before and after that time as two takes."
    )


def _find_step(residuals: ma.MaskedArray) -> tuple[float, int] | None:
    """Return a step's size in metres and its first row, in residuals (frames, joints, 3)."""
    offsets: FloatArray = ma.median(residuals - residuals.mean(axis=0), axis=1).filled()
    count, window = len(offsets), _WINDOW_SAMPLE_COUNT
    splits = np.arange(window, count - window + 1)
    sums = np.cumsum(offsets - offsets.mean(axis=0), axis=0)[splits - 1]
    split = splits[np.argmax(np.square(sums).sum(axis=1) / (splits * (count - splits)))]
    before, after = np.median(offsets[:split], axis=0), np.median(offsets[split:], axis=0)
    step_m = np.linalg.norm(after - before)
    distances_m = np.linalg.norm(residuals.filled(np.nan), axis=-1)
    baseline_m = min(np.nanmedian(side) for side in np.split(distances_m, [split]))
    if not max(_MIN_STEP_M, _MIN_RELATIVE_STEP * baseline_m) < step_m < _MAX_STEP_M:
        return None
    # In these units, the step is from 0 to 1.
    axis = (after - before) / step_m**2
    levels = (offsets - before) @ axis
    joint_steps = ma.median(residuals[split:], axis=0) - ma.median(residuals[:split], axis=0)
    fractions = (
        (np.abs(levels - (np.arange(count) >= split)) < _FRAME_TOLERANCE).mean(),
        (np.abs(joint_steps.dot(axis, strict=True) - 1) < _JOINT_TOLERANCE).mean(),
    )
    jump = np.median(levels[split : split + window]) - np.median(levels[split - window : split])
    is_step = min(fractions) >= _MIN_AGREEING_FRACTION and jump > 1 - _FRAME_TOLERANCE
    return (float(step_m), int(split)) if is_step else None
