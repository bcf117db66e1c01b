"""The time offsets between cameras that did not start together, from the board's motion."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibration.solver.bundle import FreeParameters, adjust_bundle
from calibration.solver.initialization import (
    MIN_SHARED_VIEW_COUNT,
    estimate_board_poses,
    estimate_intrinsics,
    initialize_solution,
)
from calibration.solver.time_offsets import OffsetCurve, select_time_offsets
from calibration.target.observations import BoardObservations
from calibration.target.search import MAX_FRAME_COUNT, BoardSearch
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import align_points, transform_points
from polarrig.take import ClockCorrection, Take
from polarrig.utils.arrays import FloatArray

logger = logging.getLogger(__name__)

_MAX_ERROR_M = 0.1
_STEPS_PER_SAMPLE = 3
_MAX_SAMPLE_INTERVAL_S = 0.7
"""A hand-held board's pose can be interpolated over this interval."""
_MAX_RESAMPLING_SHIFT_S = 0.25
"""After a smaller change of the offsets, the same frames of a long take still show the board."""
_MAX_REFINEMENT_COUNT = 4
_LAG_TOLERANCE_FRAMES = 0.1
"""The bundle adjustment's linear model of a lag is accurate up to this."""
_MAX_SYNCHRONIZED_ERROR_M = 0.01


def synchronize_board_take(
    search: BoardSearch, take: Take, observations: BoardObservations, intrinsics: Sequence[Camera]
) -> BoardObservations:
    """Find each camera's time offset, and sample the board again at common times.

    Args:
        search: The search that found `observations`.
        take: Its only take.
        observations: The corners, on the assumption that the cameras started together.
        intrinsics: The cameras with known intrinsics, or none to estimate them.

    Raises:
        PolarrigError: No offsets make the cameras' views of the board consistent.
    """
    indices = range(len(observations.cameras))
    cameras = intrinsics or [estimate_intrinsics(observations, index) for index in indices]
    offsets_s = _search_offsets_s(search, take, observations, cameras)
    free = FreeParameters.POSES | FreeParameters.BOW | FreeParameters.LAGS
    free |= FreeParameters.NONE if intrinsics else FreeParameters.LENSES
    for iteration in range(_MAX_REFINEMENT_COUNT):
        if offsets_s.any():
            offsets_s -= offsets_s[list(take.views).index(take.reference_camera)]
            logger.info("Sampling the board with time offsets of %s s", offsets_s.round(3))
            corrections = dict(zip(take.views, map(ClockCorrection, offsets_s), strict=True))
            corrected = take.with_clocks(corrections)
            is_near = (
                np.abs(offsets_s - observations.time_offsets_s).max() < _MAX_RESAMPLING_SHIFT_S
            )
            if is_near and len(take) > MAX_FRAME_COUNT:
                observations = search.resample_observations(corrected, observations)
            else:
                observations = search.find_observations([corrected])
            observations = replace(observations, time_offsets_s=offsets_s)
        if iteration + 1 == _MAX_REFINEMENT_COUNT:
            break
        solution = adjust_bundle(initialize_solution(observations, cameras), observations, free)
        if np.ptp(solution.lags_s) * take.fps < _LAG_TOLERANCE_FRAMES:
            break
        offsets_s, cameras = offsets_s + solution.lags_s, solution.cameras
    return replace(observations, time_offsets_s=offsets_s)


def _search_offsets_s(
    search: BoardSearch, take: Take, observations: BoardObservations, cameras: Sequence[Camera]
) -> FloatArray:
    """Return approximate offsets, at which each pair of cameras has a constant relative pose."""
    tracks = _BoardTracks(take, observations, cameras)
    if tracks.are_synchronized():
        return np.zeros(len(cameras))
    frame_count = int(len(take) / take.fps / _MAX_SAMPLE_INTERVAL_S)
    if frame_count > MAX_FRAME_COUNT and tracks.interval_s > _MAX_SAMPLE_INTERVAL_S:
        tracks = _BoardTracks(take, search.find_observations([take], frame_count), cameras)
    return select_time_offsets(len(cameras), tracks.compute_curve, tracks.step_s).offsets_s


class _BoardTracks:
    """The board's outline over time, in each camera's own frame."""

    def __init__(
        self, take: Take, observations: BoardObservations, cameras: Sequence[Camera]
    ) -> None:
        self._times_s = (take.times_ns[observations.frames] - take.times_ns[0]) / 1e9
        self.interval_s = float(np.median(np.diff(self._times_s)))
        self.step_s = self.interval_s / _STEPS_PER_SAMPLE
        poses = np.array([estimate_board_poses(observations, *each) for each in enumerate(cameras)])
        width_m, height_m = observations.board.size_m
        outline = np.array([[x, y, 0, 1] for x in (0, width_m) for y in (0, height_m)])
        self._outlines = (outline @ poses.mT)[..., :3]

    def are_synchronized(self) -> bool:
        """Return whether all cameras share views, and every such pair agrees with no offset."""
        is_visible = np.isfinite(self._outlines[..., 0, 0]).astype(int)
        shared_counts = (is_visible @ is_visible.T) * (1 - np.eye(len(is_visible)))
        pairs = np.argwhere(np.triu(shared_counts) >= MIN_SHARED_VIEW_COUNT)
        errors_m = [self._measure_error(first, second, 0.0)[0] for first, second in pairs]
        is_linked = len(np.unique(pairs)) == len(is_visible)
        return is_linked and max(errors_m) < _MAX_SYNCHRONIZED_ERROR_M

    def compute_curve(self, first: int, second: int) -> OffsetCurve:
        step_count = int(np.ptp(self._times_s) / self.step_s)
        offsets_s = self.step_s * np.arange(-step_count, step_count + 1)
        errors = [self._measure_error(first, second, offset_s) for offset_s in offsets_s]
        return OffsetCurve.from_errors(offsets_s, *np.transpose(errors))

    def _measure_error(self, first: int, second: int, offset_s: float) -> tuple[float, int]:
        """Return the error in metres of the best rigid transform, and the shared view count."""
        times_s, indices = self._times_s, np.arange(len(self._times_s))
        positions = np.interp(times_s - offset_s, times_s, indices, left=np.nan, right=np.nan)
        rows = np.flatnonzero(np.isfinite(positions + self._outlines[first, :, 0, 0]))
        positions = positions[rows].round(6)
        before, after = np.floor(positions).astype(int), np.ceil(positions).astype(int)
        start, end = self._outlines[second, before], self._outlines[second, after]
        sources = start + (positions - before)[:, None, None] * (end - start)
        is_shared = np.isfinite(sources[:, 0, 0])
        is_shared &= times_s[after] - times_s[before] < 2 * self.interval_s
        if is_shared.sum() < MIN_SHARED_VIEW_COUNT:
            return np.nan, 0
        targets = self._outlines[first, rows[is_shared]].reshape(-1, 3)
        sources = sources[is_shared].reshape(-1, 3)
        aligned = transform_points(align_points(sources, targets), sources)
        errors_m = np.linalg.norm(aligned - targets, axis=1)
        return float(np.minimum(errors_m, _MAX_ERROR_M).mean()), int(is_shared.sum())
