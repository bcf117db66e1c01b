"""The positions of heads in the world, and the regions of the images that show them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fitting.model.body import PosedBody
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import transform_points
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray

_HEAD_RADIUS_M = 0.18
"""The radius of the blur, which includes a margin for hair and for position error."""
_HEAD_RADIUS_TOLERANCE = 0.7
"""The relative error allowed in the apparent radius of a triangulated head."""
_MIN_FOREGROUND_RADIUS_RATIO = 0.9
"""A head that appears smaller than this fraction of the subject's is treated as background."""


@dataclass(frozen=True, eq=False)
class HeadRegion:
    """A disc in one camera's image."""

    camera: Camera
    center_px: FloatArray
    radius_px: float

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of the bounding square, clipped to the image."""
        corners = self.center_px + np.array([[-self.radius_px], [self.radius_px + 1]])
        (left, top), (right, bottom) = corners.clip(0, self.camera.size).astype(int)
        return slice(top, bottom), slice(left, right)

    def is_behind(self, head: FloatArray) -> bool:
        """Return whether the region is smaller than that of a `head` at this world position."""
        other = project_head(self.camera, head)
        return other is not None and self.radius_px < _MIN_FOREGROUND_RADIUS_RATIO * other.radius_px


def locate_subject_head(subject: PosedBody) -> FloatArray:
    """Return the center of the head in world coordinates, shape (3,)."""
    head_vertices = subject.vertices[subject.shaped.model.skin_weights[:, SmplJoint.HEAD] > 0.5]
    return (head_vertices.min(0) + head_vertices.max(0)) / 2


def locate_heads(regions: Sequence[HeadRegion], subject_head: FloatArray) -> list[FloatArray]:
    """Return the world positions of the subject's head and of each head detected in two views."""
    bystander_regions = [region for region in regions if not _contains_point(region, subject_head)]
    positions = [subject_head]
    for first, second in combinations(bystander_regions, 2):
        position = _triangulate_head(first, second)
        if position is None:
            continue
        if min(np.linalg.norm(position - positions, axis=1)) > _HEAD_RADIUS_M / 2:
            positions.append(position)
    return positions


def _contains_point(region: HeadRegion, point: FloatArray) -> bool:
    return bool(np.linalg.norm(region.camera.project(point) - region.center_px) < region.radius_px)


def _triangulate_head(first: HeadRegion, second: HeadRegion) -> FloatArray | None:
    """Intersect two regions' rays, or return None if they cannot show the same head."""
    regions = first, second
    origins = np.array([region.camera.position for region in regions])
    rays = np.array([region.camera.compute_world_rays(region.center_px) for region in regions])
    ranges_m = np.linalg.lstsq(rays.T * [1, -1], origins[1] - origins[0])[0]
    closest_points = origins + ranges_m[:, None] * rays
    radii_m = ranges_m * [region.radius_px / region.camera.focal_px for region in regions]
    rays_intersect = np.linalg.norm(closest_points[0] - closest_points[1]) < _HEAD_RADIUS_M
    sizes_match = (abs(radii_m - _HEAD_RADIUS_M) < _HEAD_RADIUS_TOLERANCE * _HEAD_RADIUS_M).all()
    return closest_points.mean(0) if rays_intersect and sizes_match else None


def project_head(camera: Camera, position: FloatArray) -> HeadRegion | None:
    """Return the image region of a head, or None if the head is not in front of `camera`."""
    x, y, z = transform_points(camera.camera_from_world, position)
    if z < _HEAD_RADIUS_M:
        return None
    # Perspective elongates a sphere towards the edge of a wide-angle image.
    radius_px = _HEAD_RADIUS_M * camera.focal_px * np.linalg.norm([x, y, z]) / z**2
    return HeadRegion(camera, camera.project(position), radius_px)
