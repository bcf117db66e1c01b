"""How close another person is, which a detector that crops around one person cannot cope with."""

from collections.abc import Sequence

import numpy as np

from annotate.reconstruction.triangulation import KeypointRays
from polarrig.geometry.camera import Camera
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray

_REFERENCE_DISTANCE_M = 1.0


def measure_proximity_m(
    cameras: Sequence[Camera], keypoints: FloatArray, other_keypoints: FloatArray
) -> FloatArray:
    """Return by how much the nearest other pelvis is closer than 1 m, shape (frames,).

    Somebody who disappears keeps their last distance until they return, and likewise before they
    appear, because the detector may have merged the two bodies.

    Args:
        cameras: One for each view.
        keypoints: The person's, shape (frames, views, 25, 3).
        other_keypoints: Shape (others, frames, views, 25, 3).
    """

    def locate_pelvis(person: FloatArray) -> FloatArray:
        hips = person[:, :, Keypoint.MID_HIP].swapaxes(0, 1)
        return KeypointRays.from_keypoints(cameras, hips).triangulate().positions

    pelvis, frames = locate_pelvis(keypoints), np.arange(len(keypoints))
    nearest_m = np.full(len(frames), _REFERENCE_DISTANCE_M)
    for other in other_keypoints:
        distances_m = np.linalg.norm(locate_pelvis(other) - pelvis, axis=1)
        if len(known := np.flatnonzero(np.isfinite(distances_m))):
            previous, following = (
                np.searchsorted(known, frames, "right") - 1,
                known.searchsorted(frames),
            )
            neighbors = known[np.clip([previous, following], 0, len(known) - 1)]
            nearest_m = np.minimum(nearest_m, distances_m[neighbors].min(axis=0))
    return _REFERENCE_DISTANCE_M - nearest_m
