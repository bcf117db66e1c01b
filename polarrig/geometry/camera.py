"""Calibrated cameras and rigs, in metres, with OpenCV axes and unmirrored images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import cv2
import numpy as np

from polarrig.errors import PolarrigError
from polarrig.geometry.lens import WideAngleLens, apply_distortion
from polarrig.geometry.transforms import (
    invert_transform,
    normalize_vectors,
    transform_points,
)
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

CameraKind = Literal["color", "depth", "polarization"]

Z_UP_FLOOR = np.array([0.0, 0, 1, 0])
"""The `Rig.floor` of a world with z up and its origin on the floor."""

_UNDISTORT_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-6)
_RELATIVE_FOCAL_LENGTH_RANGE = (0.1, 50)
"""In units of the image's longer side. The field of view ranges from 157 degrees down to 1."""
_NOMINAL_SUBJECT_DISTANCE_M = 3


@dataclass(frozen=True)
class Polarimetry:
    """The deviation of a polarization sensor from an ideal one.

    The channel labelled `a` transmits light polarized at `angle_zero_deg + angle_sign * a`
    degrees, counter-clockwise from horizontal in the displayed image.

    The field names are stored in calibration files, and the `repr` is part of cache keys.

    Attributes:
        dark_level: Reading without light, as a fraction of full scale.
        gains: Gains of the 0, 45, 90 and 135 degree channels.
        angle_zero_deg: Actual angle of the channel labelled 0.
        angle_sign: 1 if the labels increase counter-clockwise, otherwise -1.
    """

    dark_level: float = 0.0
    gains: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)
    angle_zero_deg: float = 0.0
    angle_sign: int = 1


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera with OpenCV's five-coefficient, rational or fisheye lens model.

    A polarization camera is described at the resolution of one channel, which is half the width
    and height of its mosaic.

    Attributes:
        name: Unique name within the rig.
        kind: The type of image that the camera records.
        size: Image width and height in pixels.
        matrix: Intrinsic matrix, shape (3, 3).
        camera_from_world: Extrinsic transform, shape (4, 4).
        distortion: The coefficients k1, k2, p1, p2, k3, followed by k4, k5, k6 for the rational
            model. A fisheye has k1, k2, k3, k4.
        device: Name shared by the cameras in one housing, such as a Kinect's color and depth.
        depth_scale: True depth is `depth_scale * reading + depth_offset_m`.
        depth_offset_m: See `depth_scale`.
        polarimetry: Sensor calibration of a polarization camera.
        fisheye: Whether `distortion` belongs to OpenCV's fisheye model.
    """

    name: str
    kind: CameraKind
    size: tuple[int, int]
    matrix: FloatArray
    camera_from_world: FloatArray
    distortion: FloatArray = field(default_factory=lambda: np.zeros(5))
    device: str | None = None
    depth_scale: float = 1.0
    depth_offset_m: float = 0.0
    polarimetry: Polarimetry = Polarimetry()
    fisheye: bool = False

    @cached_property
    def world_from_camera(self) -> FloatArray:
        return invert_transform(self.camera_from_world)

    @property
    def position(self) -> FloatArray:
        """The optical center in world coordinates."""
        return self.world_from_camera[:3, 3]

    @property
    def focal_px(self) -> float:
        """The mean of the horizontal and vertical focal lengths."""
        return float(self.matrix[0, 0] + self.matrix[1, 1]) / 2

    @cached_property
    def is_distorted(self) -> bool:
        """Whether the lens differs from a pinhole, as a fisheye does whatever its coefficients."""
        return self.fisheye or bool(self.distortion.any())

    @cached_property
    def wide_angle_lens(self) -> WideAngleLens | None:
        """The rational or fisheye model, or None if the lens has five coefficients."""
        if self.fisheye or len(self.distortion) > 5:
            return WideAngleLens(self.distortion, self.fisheye)
        return None

    def project(self, points_world: FloatArray) -> FloatArray:
        """Project points into the image, with lens distortion.

        Args:
            points_world: World coordinates in metres, shape (..., 3).

        Returns:
            Pixel coordinates (x, y), shape (..., 2). NaN for points behind the camera.
        """
        points = transform_points(self.camera_from_world, points_world)
        z = np.where(points[..., 2] > 1e-6, points[..., 2], np.nan)
        x, y = points[..., 0] / z, points[..., 1] / z
        if lens := self.wide_angle_lens:
            x, y = lens.distort_points(x, y)
        elif self.distortion.any():
            k1, k2, p1, p2, k3 = self.distortion
            r2 = x * x + y * y
            x, y = apply_distortion(x, y, 1 + r2 * (k1 + r2 * (k2 + r2 * k3)), p1, p2)
        (fx, _, cx), (_, fy, cy) = self.matrix[:2]
        return np.stack([fx * x + cx, fy * y + cy], axis=-1)

    def compute_rays(self, pixels: FloatArray) -> FloatArray:
        """Undistort pixels into viewing rays.

        Args:
            pixels: Pixel coordinates (x, y), shape (..., 2).

        Returns:
            Directions in the camera frame, scaled to z = 1, shape (..., 3).
        """
        flat_pixels = np.asarray(pixels, float).reshape(-1, 1, 2)
        rays = np.ones((len(flat_pixels), 3))
        if (lens := self.wide_angle_lens) or not self.is_distorted:
            points = (flat_pixels[:, 0] - self.matrix[:2, 2]) / self.matrix.diagonal()[:2]
            rays[:, :2] = lens.undistort_points(points) if lens else points
        elif len(flat_pixels):
            rays[:, :2] = cv2.undistortPoints(
                flat_pixels, self.matrix, self.distortion, criteria=_UNDISTORT_CRITERIA
            ).reshape(-1, 2)
        return rays.reshape(*np.shape(pixels)[:-1], 3)

    def compute_world_rays(self, pixels: FloatArray) -> FloatArray:
        """Return the result of `compute_rays` as unit vectors in the world frame."""
        return normalize_vectors(self.compute_rays(pixels) @ self.camera_from_world[:3, :3])

    @cached_property
    def pixel_rays(self) -> FloatArray:
        """The result of `compute_rays` for every pixel: float32, shape (height, width, 3)."""
        pixel_grid = np.stack(np.meshgrid(*map(np.arange, self.size)), axis=-1)
        return self.compute_rays(pixel_grid).astype(np.float32)

    def contains_pixels(self, pixels: FloatArray) -> BoolArray:
        """Return a mask, shape (...), of the `pixels`, shape (..., 2), inside the image."""
        return ((pixels >= -0.5) & (pixels < np.array(self.size) - 0.5)).all(axis=-1)

    def depth_m(self, reading_mm: ImageArray) -> FloatArray:
        """Convert a raw depth image to calibrated depth.

        Args:
            reading_mm: Sensor readings in millimetres, 0 where there is no reading.

        Returns:
            The z coordinate in metres as float32, 0 where there is no reading.
        """
        depth = reading_mm.astype(np.float32)
        depth *= np.float32(self.depth_scale / 1000)
        if self.depth_offset_m:
            depth += np.float32(self.depth_offset_m) * (reading_mm > 0)
        return depth

    def with_lens(self, source: "Camera") -> Self:
        """Return a copy that has the intrinsic matrix and the distortion of `source`."""
        return replace(
            self, matrix=source.matrix, distortion=source.distortion, fisheye=source.fisheye
        )

    def without_distortion(self) -> Self:
        """Return the pinhole camera that has the same intrinsic matrix."""
        return replace(self, distortion=np.zeros(5), fisheye=False)

    def with_scale(self, factor: float) -> Self:
        """Return the camera that describes this camera's images after resizing by `factor`."""
        matrix = self.matrix.copy()
        matrix[:2] *= factor
        matrix[:2, 2] += (factor - 1) / 2  # Pixel centers, not corners, have integer coordinates.
        width, height = self.size
        return replace(self, matrix=matrix, size=(round(width * factor), round(height * factor)))

    def with_crop(self, left: int, top: int, width: int, height: int) -> Self:
        """Return the camera that describes this camera's images after cropping to a pixel box."""
        matrix = self.matrix.copy()
        matrix[:2, 2] -= left, top
        return replace(self, matrix=matrix, size=(width, height))


def validate_focal_lengths(camera: Camera, source: object) -> None:
    """Reject implausible focal lengths. Ray casting needs memory in proportion to them.

    Args:
        camera: The camera to check.
        source: The file or option that the camera came from, for the error message.

    Raises:
        PolarrigError: A focal length is not 0.1 to 50 times the image's longer side.
    """
    # If the calibration has no image size, estimate it from the principal point.
    side_px = max(camera.size) or 2 * camera.matrix[:2, 2].max()
    min_focal_px, max_focal_px = side_px * np.array(_RELATIVE_FOCAL_LENGTH_RANGE)
    for focal_px in camera.matrix.diagonal()[:2]:
        if not min_focal_px <= focal_px <= max_focal_px:
            raise PolarrigError(
                f"{source}, camera {camera.name}: a focal length of {focal_px:g} is implausible "
                f"for images with a longer side of {side_px:g}. Give it in pixels, from "
                f"{min_focal_px:g} to {max_focal_px:g}."
            )


@dataclass(frozen=True, eq=False)
class Rig:
    """A set of cameras calibrated in one world frame, iterable and indexable by camera name.

    Attributes:
        cameras: The cameras, in the order of the calibration file.
        floor: The floor plane (a, b, c, d), or None if it was not measured. (a, b, c) is the unit
            up vector, and ax + by + cz + d is the height of a point in metres.
    """

    cameras: tuple[Camera, ...]
    floor: FloatArray | None = None

    def __iter__(self) -> Iterator[Camera]:
        return iter(self.cameras)

    def __getitem__(self, name: str) -> Camera:
        """Return the camera called `name`, or raise `PolarrigError`."""
        for camera in self:
            if camera.name == name:
                return camera
        camera_names = ", ".join(camera.name for camera in self)
        raise PolarrigError(f"The calibration has no camera {name!r}. Use one of: {camera_names}.")

    def get_cameras_of_kind(self, kind: CameraKind) -> tuple[Camera, ...]:
        """Return the cameras of one `kind`, in rig order."""
        return tuple(camera for camera in self if camera.kind == kind)

    def with_polarimetry(self, name: str, polarimetry: Polarimetry) -> Self:
        """Return a copy in which the camera called `name` has `polarimetry`."""
        cameras = tuple(
            replace(camera, polarimetry=polarimetry) if camera.name == name else camera
            for camera in self
        )
        return replace(self, cameras=cameras)

    def find_paired_camera(self, camera: Camera) -> Camera | None:
        """Return the other camera in the same housing as `camera`, or None."""
        if not camera.device:
            return None
        return next(
            (
                other
                for other in self
                if other.name != camera.name and other.device == camera.device
            ),
            None,
        )

    @cached_property
    def volume_center(self) -> FloatArray:
        """The center of the capture volume: the point nearest to all optical axes."""
        axes = np.array([camera.world_from_camera[:3, 2] for camera in self])
        positions = np.array([camera.position for camera in self])
        projectors = np.eye(3) - axes[:, :, None] * axes[:, None, :]
        # Parallel axes leave the distance undetermined, so a weak prior regularizes it.
        prior_weight = 1e-3 * len(axes)
        prior_center = (positions + _NOMINAL_SUBJECT_DISTANCE_M * axes).mean(0)
        right_side = np.einsum("cij,cj->i", projectors, positions) + prior_weight * prior_center
        return np.linalg.solve(projectors.sum(0) + prior_weight * np.eye(3), right_side)


def transform_cameras(cameras: Iterable[Camera], new_from_old: FloatArray) -> tuple[Camera, ...]:
    """Return the cameras in another world. `new_from_old`, shape (4, 4), may include a scale."""
    scale, old_from_new = np.cbrt(np.linalg.det(new_from_old)), np.linalg.inv(new_from_old)
    scaling = np.diag([scale, scale, scale, 1])
    return tuple(
        replace(camera, camera_from_world=scaling @ camera.camera_from_world @ old_from_new)
        for camera in cameras
    )


def scale_cameras(cameras: Iterable[Camera], scale: float) -> tuple[Camera, ...]:
    """Return the cameras in a world whose lengths are multiplied by `scale`."""
    scaled_cameras = []
    for camera in cameras:
        pose = camera.camera_from_world.copy()
        pose[:3, 3] *= scale
        scaled_cameras.append(replace(camera, camera_from_world=pose))
    return tuple(scaled_cameras)
