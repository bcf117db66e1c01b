"""The board corners that all cameras observed, at common frame times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from calibration.target.corners import MIN_CORNER_COUNT
from polarrig.board import CalibrationBoard
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class BoardObservations:
    """The input of the solver: each camera's corners in each frame."""

    board: CalibrationBoard
    cameras: tuple[Camera, ...]
    """Uncalibrated cameras, of which only the names, kinds and sizes are meaningful."""
    frames: IntArray
    """Each frame's index in its take."""
    corners: FloatArray
    """Shape (frames, cameras, corners, 3): x and y in pixels and the depth reading in metres, at
    the frame's time. Unobserved values are NaN."""
    rates: FloatArray
    """The time derivatives of `corners`, per second."""
    time_offsets_s: FloatArray | float = 0.0
    """The seconds that were added to each camera's timestamps before sampling."""

    @property
    def visible(self) -> BoolArray:
        """Shape (frames, cameras): whether the camera observed enough corners in the frame."""
        return (~np.isnan(self.corners[..., 0])).sum(axis=2) >= MIN_CORNER_COUNT

    def select_frames(self, selection: IntArray | BoolArray) -> Self:
        """Return the observations at the given indices or mask of the frame axis."""
        return replace(
            self,
            frames=self.frames[selection],
            corners=self.corners[selection],
            rates=self.rates[selection],
        )

    def select_cameras(self, indices: Sequence[int]) -> Self:
        """Return the given cameras' observations, in the frames where any of them has the board."""
        cameras = tuple(self.cameras[index] for index in indices)
        selected = replace(
            self, cameras=cameras, corners=self.corners[:, indices], rates=self.rates[:, indices]
        )
        return selected.drop_empty_frames()

    def drop_empty_frames(self) -> Self:
        """Return the frames in which the board is visible to at least one camera."""
        return self.select_frames(np.flatnonzero(self.visible.any(axis=1)))

    def compensate_lags(self, lags_s: FloatArray) -> FloatArray:
        """Return `corners`, corrected for cameras that expose `lags_s` after their timestamps."""
        return self.corners - np.nan_to_num(self.rates) * lags_s[:, None, None]
