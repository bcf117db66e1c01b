"""One person's keypoints over time in each view, and the reprojection error between the views."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from annotate.reconstruction.triangulation import LIMB_JOINTS
from calibration.solver.rays import compute_joint_errors_m
from polarrig.geometry.camera import Camera
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray, IntArray

SAMPLE_COUNT = 24
TRACKED_JOINTS = np.r_[LIMB_JOINTS, np.setdiff1d(range(len(Keypoint)), LIMB_JOINTS)]
"""All BODY_25 joints, in an order that begins with the limbs."""

_MIN_CONFIDENCE = 0.3
_MIN_POINT_COUNT = 30
_MAX_INTERPOLATION_GAP_S = 0.3
_TIME_TOLERANCE_S = 1e-6


@dataclass(frozen=True, eq=False)
class KeypointTrack:
    """One person's keypoints in one camera."""

    camera: Camera
    times_s: FloatArray
    """Exposure times in ascending order, shape (frames,)."""
    pixels: FloatArray
    """Shape (frames, joints, 2), NaN where a joint is not detected."""

    @classmethod
    def from_keypoints(
        cls,
        camera: Camera,
        times_s: FloatArray,
        keypoints: FloatArray,
        joints: IntArray = LIMB_JOINTS,
    ) -> Self:
        """Select the confident `joints` of BODY_25 `keypoints`, shape (frames, 25, 3)."""
        selected = keypoints[:, joints].astype(float)
        pixels = np.where(selected[..., 2:] >= _MIN_CONFIDENCE, selected[..., :2], np.nan)
        is_detected = np.isfinite(pixels).any(axis=(1, 2))
        return cls(camera, times_s[is_detected], pixels[is_detected])

    @cached_property
    def rays(self) -> FloatArray:
        """Unit directions in the world, shape (frames, joints, 3), NaN where undetected."""
        rays = self.camera.compute_world_rays(np.nan_to_num(self.pixels))
        return np.where(np.isnan(self.pixels[..., :1]), np.nan, rays)

    @cached_property
    def coordinates(self) -> FloatArray:
        """Undistorted x / z and y / z, with the shape and the NaN values of `pixels`."""
        rays = self.camera.compute_rays(np.nan_to_num(self.pixels))
        return np.where(np.isnan(self.pixels), np.nan, rays[..., :2])

    def interpolate_values(self, values: FloatArray, times_s: FloatArray) -> FloatArray:
        """Interpolate per-frame `values` at `times_s`. The result is NaN outside the track."""
        before = np.searchsorted(self.times_s, times_s + _TIME_TOLERANCE_S) - 1
        after = np.searchsorted(self.times_s, times_s - _TIME_TOLERANCE_S)
        is_inside = (before >= 0) & (after < len(self.times_s))
        before, after = before * is_inside, after * is_inside
        gaps_s = self.times_s[after] - self.times_s[before]
        weights = (times_s - self.times_s[before]) / np.where(gaps_s > 0, gaps_s, np.inf)
        weights[~is_inside | (gaps_s > _MAX_INTERPOLATION_GAP_S)] = np.nan
        return values[before] + weights[:, None, None] * (values[after] - values[before])


type KeypointTracks = Sequence[KeypointTrack]


def synchronize_tracks(
    tracks: KeypointTracks, sample_count: int = SAMPLE_COUNT
) -> list[KeypointTrack]:
    """Resample non-empty tracks at common times, at which as many as possible have data."""
    times_s = max((track.times_s for track in tracks), key=len)
    view_counts = sum(
        np.isfinite(track.interpolate_values(track.times_s[:, None, None], times_s)[:, 0, 0])
        for track in tracks
    )
    times_s = times_s[view_counts >= np.quantile(view_counts, 0.75, method="lower")]
    times_s = times_s[np.unique(np.linspace(0, len(times_s) - 1, sample_count).astype(int))]
    return [
        KeypointTrack(track.camera, times_s, track.interpolate_values(track.pixels, times_s))
        for track in tracks
    ]


def stack_rays(tracks: KeypointTracks) -> tuple[FloatArray, FloatArray]:
    """Return the origins (views, 3) and rays (frames, views, joints, 3) of synchronized tracks."""
    origins = np.array([track.camera.position for track in tracks])
    return origins, np.stack([track.rays for track in tracks], axis=1)


def average_errors_m(errors_m: FloatArray) -> float:
    """Return the mean of the finite errors, or infinity if they are too few to be evidence."""
    errors_m = errors_m[np.isfinite(errors_m)]
    return float(errors_m.mean()) if len(errors_m) >= _MIN_POINT_COUNT else np.inf


def measure_error_m(tracks: KeypointTracks) -> float:
    """Return the mean of `compute_joint_errors_m` for synchronized tracks."""
    return average_errors_m(compute_joint_errors_m(*stack_rays(tracks)))
