"""Choosing the polarization images that a fitted motion is compared with."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from annotate.quality.polar_check import (
    PolarizationAlignment,
    estimate_calibration_shift_px,
    measure_polarization_alignment,
)
from annotate.storage.takes import LoadedTake
from fitting.model.body import ShapedBody
from fitting.model.motion import Motion
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray

_INTERVAL_S = 0.28
_CALIBRATION_SAMPLE_COUNT = 3
_MAX_INTERPOLATED_GAIN_STEP = 0.06
_MIN_HALVED_FOCAL_PX = 1000
"""With a longer lens, a cell of the check has at least two pixels of a half-size image."""
_NO_ALIGNMENT = PolarizationAlignment(np.nan, np.nan, np.nan)


def measure_polarization(
    take: LoadedTake, frames: IntArray, body: ShapedBody, motion: Motion, parts: IntArray
) -> dict[str, FloatArray]:
    """Measure a few polarization images a second, and interpolate between them.

    Args:
        take: A take with a polarization camera.
        frames: The frame index of each pose of `motion`.
        body: The subject.
        motion: The fitted motion.
        parts: Each vertex's body part index, shape (vertices,).

    Returns:
        Each field of `PolarizationAlignment` by name, shape (frames,).
    """
    camera, faces = take.get_cameras("polarization")[0], body.model.faces
    is_halved = camera.focal_px >= _MIN_HALVED_FOCAL_PX and take.has_half_size_images(camera.name)
    camera = camera.with_scale(0.5) if is_halved else camera

    def read_sample(row: int) -> tuple[ImageArray, FloatArray] | None:
        if not (image := take.image(camera.name, frames[row], half_size=is_halved)):
            return None
        return image.pixels, body.with_pose(motion.poses[row], motion.translations[row]).vertices

    rows = _select_regular_rows(frames, max(1, round(_INTERVAL_S * take.fps)))
    indices = np.linspace(0, len(rows) - 1, _CALIBRATION_SAMPLE_COUNT, dtype=int)
    samples = {row: read_sample(row) for row in sorted({rows[index] for index in indices})}
    matrix = camera.matrix.copy()
    matrix[:2, 2] += estimate_calibration_shift_px(
        camera, filter(None, samples.values()), faces, parts
    )
    shifted_camera = replace(camera, matrix=matrix)

    def measure_row(row: int) -> PolarizationAlignment:
        sample = samples[row] if row in samples else read_sample(row)
        alignment = sample and measure_polarization_alignment(shifted_camera, *sample, faces, parts)
        return alignment or _NO_ALIGNMENT

    rows, alignments = _bisect_differing_rows(rows, measure_row)
    return {
        name: np.interp(np.arange(len(frames)), rows, values)
        for name, values in zip(PolarizationAlignment._fields, alignments.T, strict=True)
    }


def _select_regular_rows(frames: IntArray, stride: int) -> list[int]:
    """Return every `stride`th frame's row, and the rows at the ends of each run of frames."""
    rows_before_gaps = np.flatnonzero(np.diff(frames) > 1)
    ends = [0, len(frames) - 1, *rows_before_gaps, *(rows_before_gaps + 1)]
    return np.union1d(ends, np.flatnonzero(frames % stride == 0)).tolist()


def _bisect_differing_rows(
    rows: list[int], measure_row: Callable[[int], PolarizationAlignment]
) -> tuple[list[int], FloatArray]:
    """Measure `rows`, and further rows wherever two gains differ. Return all, sorted by row."""
    alignments: dict[int, PolarizationAlignment] = {}
    while rows:
        alignments |= {row: measure_row(row) for row in rows}
        rows = [
            (first + second) // 2
            for first, second in pairwise(sorted(alignments))
            if second - first > 1
            and abs(alignments[second].gain - alignments[first].gain) > _MAX_INTERPOLATED_GAIN_STEP
        ]
    return sorted(alignments), np.array([alignments[row] for row in sorted(alignments)])
