"""The measurements that a fit uses, in world coordinates and independent of any camera model.

In every class, `lag_s` has shape (frames,) and is the camera's exposure time minus the frame's
time.
"""

from copy import replace
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_FRAME_INDEPENDENT = "frame_independent"
"""The metadata key of a field that has no frame axis. All other fields have it as their first."""


@dataclass(frozen=True, eq=False)
class JointTrack:
    """3D joint positions at the frames' own times."""

    source: str = field(metadata={_FRAME_INDEPENDENT: True})
    """The source of the joint definitions: a key of `fitting.model.markers.MARKER_SETS`."""
    positions: FloatArray
    """Shape (frames, joints, 3), NaN where not observed."""
    sigmas_m: FloatArray
    """Standard deviations, shape (frames, joints)."""


@dataclass(frozen=True, eq=False)
class RayObservations:
    """One camera's 2D keypoints, as rays."""

    source: str = field(metadata={_FRAME_INDEPENDENT: True})
    """The source of the joint definitions: a key of `fitting.model.markers.MARKER_SETS`."""
    origin: FloatArray = field(metadata={_FRAME_INDEPENDENT: True})
    """The camera's position, shape (3,)."""
    rays: FloatArray
    """Unit vectors, shape (frames, joints, 3), NaN where not observed."""
    sigmas_m: FloatArray
    """Standard deviations perpendicular to the rays, shape (frames, joints)."""
    lag_s: FloatArray


@dataclass(frozen=True, eq=False)
class SilhouetteContour:
    """The contour of the subject's mask in one camera."""

    origin: FloatArray = field(metadata={_FRAME_INDEPENDENT: True})
    """The camera's position, shape (3,)."""
    rays: FloatArray
    """Unit rays through the contour, shape (frames, points, 3), NaN where there is none."""
    plane_normals: FloatArray
    """Outward unit normals of the planes tangent to the contour, with the shape of `rays`."""
    lag_s: FloatArray


@dataclass(frozen=True, eq=False)
class CloudObservations:
    """For each frame, a randomly ordered sample of one depth camera's points on the subject."""

    origin: FloatArray = field(metadata={_FRAME_INDEPENDENT: True})
    """The camera's position, shape (3,)."""
    points: FloatArray
    """Shape (frames, points, 3). A frame with fewer points is padded with NaN at the end."""
    normals: FloatArray
    """Unit vectors, with the shape and padding of `points`."""
    lag_s: FloatArray
    floor: FloatArray | None = field(default=None, metadata={_FRAME_INDEPENDENT: True})
    """The floor's plane in the format of `Rig.floor`, if it is known."""

    def subsample_points(self, fraction: float) -> CloudObservations:
        """Return a copy that keeps the leading `fraction`, from 0 to 1, of the point axis."""
        point_count = round(fraction * self.points.shape[1])
        return replace(
            self, points=self.points[:, :point_count], normals=self.normals[:, :point_count]
        )


@dataclass(frozen=True, eq=False)
class NormalObservations:
    """A sample of the subject's surface normals in one camera, at the frames' own times."""

    origin: FloatArray = field(metadata={_FRAME_INDEPENDENT: True})
    """The camera's position, shape (3,)."""
    rays: FloatArray
    """Unit vectors, shape (frames, points, 3)."""
    normals: FloatArray
    """Unit vectors, with the shape of `rays`."""
    sigma_rad: float = field(metadata={_FRAME_INDEPENDENT: True})


@dataclass(frozen=True, eq=False)
class OrientationObservations:
    """Estimated orientations of SMPL's joints, at the frames' own times."""

    world_from_joint: FloatArray
    """Shape (frames, 24, 3, 3), NaN where not observed."""
    sigmas_rad: FloatArray
    """Shape (frames, 24)."""

    @property
    def is_observed(self) -> BoolArray:
        """Shape (frames, 24)."""
        return np.isfinite(self.world_from_joint[..., 0, 0])


@dataclass(frozen=True, eq=False)
class Observations:
    """All measurements of one person over a sequence of frames. Indexing selects frames."""

    times_s: FloatArray
    """Shape (frames,), increasing."""
    joint_tracks: tuple[JointTrack, ...]
    ray_observations: tuple[RayObservations, ...] = ()
    """These replace the joint track of the same source as a residual term."""
    contours: tuple[SilhouetteContour, ...] = ()
    clouds: tuple[CloudObservations, ...] = ()
    normal_maps: tuple[NormalObservations, ...] = ()
    orientations: tuple[OrientationObservations, ...] = ()

    def __getitem__(self, frames: IntArray) -> Observations:
        return _select_frames(self, frames)


def _select_frames(observation: Any, frames: IntArray) -> Any:
    """Copy a dataclass of this module, indexing each of its per-frame arrays by `frames`."""
    selected = {}
    for attribute in fields(observation):
        value = getattr(observation, attribute.name)
        if isinstance(value, tuple):
            selected[attribute.name] = tuple(_select_frames(item, frames) for item in value)
        elif _FRAME_INDEPENDENT not in attribute.metadata:
            selected[attribute.name] = value[frames]
    return replace(observation, **selected)
