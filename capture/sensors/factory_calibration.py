"""The details that RGB-D drivers store with each recording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polarrig.geometry.camera import CameraKind
from polarrig.utils.arrays import FloatArray


@dataclass(frozen=True)
class FactoryLens:
    """A camera's intrinsics as its SDK reports them, in pixels."""

    size: tuple[int, int]
    focal_px: tuple[float, float]
    center_px: tuple[float, float]
    distortion: Sequence[float]
    """In OpenCV's order: k1, k2, p1, p2, k3, and for the rational model k4, k5, k6."""

    def to_details(self) -> dict[str, Any]:
        """Return the keys `size`, `matrix` and `distortion`, with JSON values."""
        (fx, fy), (cx, cy) = map(float, self.focal_px), map(float, self.center_px)
        return {
            "size": self.size,
            "matrix": [[fx, 0, cx], [0, fy, cy], [0, 0, 1]],
            "distortion": list(map(float, self.distortion)),
        }


def build_rgbd_details(
    identity: Mapping[str, Any],
    color: FactoryLens,
    depth: FactoryLens,
    color_from_depth: FloatArray,
) -> dict[CameraKind, dict[str, Any]]:
    """Return the result of `Sensor.get_details`.

    Args:
        identity: JSON values for both cameras, such as `model` and `serial`.
        color: The color camera's lens.
        depth: The depth camera's lens.
        color_from_depth: The transform between them, shape (4, 4), in metres.
    """
    return {
        "depth": {**identity, **depth.to_details()},
        "color": {**identity, **color.to_details(), "color_from_depth": color_from_depth.tolist()},
    }
