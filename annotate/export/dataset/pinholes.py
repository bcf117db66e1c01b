"""Convert a study's cameras to PHSPD's: renamed, undistorted and with corrected depth."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

import cv2
import numpy as np

from annotate.export.dataset.warp import BilinearWarp
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig
from polarrig.io.calibration_files import read_calibration
from polarrig.phspd.layout import POLAR_CAMERA, get_view_number
from polarrig.polarization import MOSAIC_OFFSETS
from polarrig.study import Study
from polarrig.take import TakeInfo
from polarrig.utils.arrays import FloatArray, ImageArray
from polarrig.utils.files import compute_checksum, make_natural_sort_key

_CHANNEL_COUNTS = {"color": 3, "polarization": 4}


@dataclass(frozen=True, eq=False)
class PinholeView:
    """A real camera, its ideal pinhole equivalent, and the resampling between them."""

    source_camera: Camera
    view_number: str = ""
    """The number in the exported camera's name. The polarization camera has none."""

    @cached_property
    def camera(self) -> Camera:
        """The exported camera, which has no distortion and no depth scale or offset."""
        kind = self.source_camera.kind
        return replace(
            self.source_camera.without_distortion(),
            name=POLAR_CAMERA if kind == "polarization" else kind + self.view_number,
            device=self.view_number or None,
            depth_scale=1.0,
            depth_offset_m=0.0,
        )

    def undistort_image(self, pixels: ImageArray | None) -> ImageArray:
        """Convert an image of `source_camera` to the image that `camera` would have recorded.

        Args:
            pixels: BGR, raw depth, polarization channels or a polarization mosaic. None, for a
                missing image, gives a blank result.

        Returns:
            BGR (height, width, 3), corrected depth in millimetres (height, width), or
            polarization channels (height, width, 4).
        """
        source_camera = self.source_camera
        if pixels is None:
            return self._create_blank_image()
        if source_camera.kind == "depth":
            depth_mm = np.rint(source_camera.depth_m(pixels).clip(0) * 1000).astype(np.uint16)
            return self.undistort_nearest(depth_mm)
        if pixels.ndim == 3:
            return self._warp(pixels) if source_camera.is_distorted else pixels
        return self._undistort_mosaic(pixels)

    def undistort_nearest(self, pixels: ImageArray) -> ImageArray:
        """Undistort without interpolation, which would create false surfaces at depth edges."""
        if not self.source_camera.is_distorted:
            return pixels
        return cv2.remap(pixels, self._nearest_source_pixels, None, cv2.INTER_NEAREST)

    def _create_blank_image(self) -> ImageArray:
        width, height = self.source_camera.size
        if self.source_camera.kind == "depth":
            return np.zeros((height, width), np.uint16)
        return np.zeros((height, width, _CHANNEL_COUNTS[self.source_camera.kind]), np.uint8)

    def _undistort_mosaic(self, mosaic: ImageArray) -> ImageArray:
        """Undistort and demosaic with a single interpolation per channel."""
        planes = np.empty((4, *self.source_camera.size[::-1]), mosaic.dtype)
        column_planes = cv2.split(mosaic.reshape(len(mosaic), -1, 2))
        for plane, (row, column), warp in zip(
            planes, MOSAIC_OFFSETS, self._mosaic_warps, strict=True
        ):
            warp(column_planes[column][row::2], plane)
        return np.moveaxis(planes, 0, -1)

    @cached_property
    def _nearest_source_pixels(self) -> ImageArray:
        return np.rint(self._compute_source_positions()).astype(np.int16)

    @cached_property
    def _warp(self) -> BilinearWarp:
        channel_count = _CHANNEL_COUNTS[self.source_camera.kind]
        return BilinearWarp.from_source_positions(self._compute_source_positions(), channel_count)

    @cached_property
    def _mosaic_warps(self) -> list[BilinearWarp]:
        """One warp per polarizer angle, each shifted to the center of the 2x2 superpixel."""
        positions = self._compute_source_positions()
        shifts = (0.5 - np.array(MOSAIC_OFFSETS, np.float32)) / 2
        return [BilinearWarp.from_source_positions(positions + shift[::-1], 1) for shift in shifts]

    def _compute_source_positions(self) -> FloatArray:
        """Return each pinhole pixel's (x, y) in the source image, shape (height, width, 2)."""
        camera = self.source_camera
        if camera.wide_angle_lens:
            rays = camera.without_distortion().pixel_rays
            return replace(camera, camera_from_world=np.eye(4)).project(rays).astype(np.float32)
        return cv2.initUndistortRectifyMap(
            camera.matrix, camera.distortion, None, camera.matrix, camera.size, cv2.CV_32FC2
        )[0]


def create_pinhole_views(rig: Rig) -> list[PinholeView]:
    """Return the views of the polarization camera, the color cameras and the depth cameras.

    Raises:
        PolarrigError: `rig` does not have exactly one polarization camera.
    """
    if len(polar_cameras := rig.get_cameras_of_kind("polarization")) != 1:
        raise PolarrigError(
            f"PHSPD's layout needs one polarization camera, and this rig has {len(polar_cameras)}. "
            "Use `--format smpl`."
        )
    view_numbers = _assign_view_numbers(
        (*rig.get_cameras_of_kind("color"), *rig.get_cameras_of_kind("depth"))
    )
    other_views = (PinholeView(camera, number) for camera, number in view_numbers.items())
    return [PinholeView(polar_cameras[0]), *other_views]


def load_pinhole_views(study: Study, info: TakeInfo) -> list[PinholeView]:
    """Return the views for a take's calibration, reusing those of the previous call if possible."""
    path = study.get_calibration_path(study.get_calibration_name(info))
    return _read_pinhole_views(path, compute_checksum(path))


@lru_cache(maxsize=1)  # The views' warps take 70 MB, and half a second to compute.
def _read_pinhole_views(path: Path, checksum: str) -> list[PinholeView]:
    """Read a calibration's views. `checksum` serves only as part of the cache key."""
    return create_pinhole_views(read_calibration(path))


def _assign_view_numbers(cameras: Sequence[Camera]) -> dict[Camera, str]:
    """Number the cameras from 1, giving the color and depth cameras of a device the same number."""
    # Cameras that all have PHSPD's names keep them, even if the numbers have a gap.
    numbers = {camera: get_view_number(camera.name) for camera in cameras}
    if all(
        number.isdecimal() and camera.name == camera.kind + number
        for camera, number in numbers.items()
    ):
        return numbers
    device_kinds = {(camera.device or camera.name, camera.kind) for camera in cameras}
    group_by_device = len(device_kinds) == len(cameras)
    groups = {camera: (group_by_device and camera.device) or camera.name for camera in cameras}
    group_order = sorted(set(groups.values()), key=make_natural_sort_key)
    return {camera: str(group_order.index(group) + 1) for camera, group in groups.items()}
