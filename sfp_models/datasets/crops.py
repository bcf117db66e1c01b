"""Square crops that the networks take as input.

A crop is represented by a `Camera` whose image is the crop, so its geometry stays exact.
"""

import cv2
import numpy as np

from polarrig import polarization
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

IDENTITY_ROTATION = np.eye(3)
_CROP_SCALE = 1.15
"""The ratio of a crop's side to the longer side of the person's bounding box."""


def compute_bounding_square(mask: BoolArray) -> FloatArray:
    """Return the centre x, centre y and longer side of the bounding box of `mask`, in pixels."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.array([left + (width - 1) / 2, top + (height - 1) / 2, max(width, height)])


def make_square_crop(camera: Camera, center_px: FloatArray, side_px: float, size: int) -> Camera:
    """Make the camera of a square crop, aligned with the pixel grid of `camera.with_scale`.

    Args:
        camera: The camera of the full image.
        center_px: The centre (x, y) of the square in the full image.
        side_px: The side of the square in the full image.
        size: The side of the resulting crop in pixels.
    """
    scale = size / side_px
    left, top = np.rint((center_px + 0.5) * scale - size / 2).astype(int)
    return camera.with_scale(scale).with_crop(left, top, size, size)


def make_person_crop(camera: Camera, bounding_square: FloatArray, size: int) -> Camera:
    """Make the camera of a `size` pixel crop around a result of `compute_bounding_square`.

    The crop never upsamples the image, because that would only blur the measurements.
    """
    side_px = max(size, min(_CROP_SCALE * bounding_square[2], max(camera.size)))
    return make_square_crop(camera, bounding_square[:2], side_px, size)


def make_center_crop(camera: Camera, size: int, *, enclose_image: bool = False) -> Camera:
    """Make the camera of a `size` pixel crop at the centre of the image.

    The crop is the largest square inside the image or, with `enclose_image`, the smallest square
    around it.
    """
    side_px = max(size, *camera.size) if enclose_image else min(camera.size)
    return make_square_crop(camera, (np.array(camera.size) - 1) / 2, side_px, size)


def map_box_to_image(
    corners_px: FloatArray, crop_camera: Camera, camera: Camera, margin_px: int = 0
) -> tuple[int, int, int, int]:
    """Return the left, top, width and height of a crop's box, clipped to the image of `camera`.

    Args:
        corners_px: The box's top left and bottom right corners in the crop, shape (2, 2).
        crop_camera: The camera of the crop.
        camera: The camera of the full image.
        margin_px: Added on each side, in the pixels of the full image.
    """
    corners = np.c_[corners_px, np.ones(2)].T
    first, last = (camera.matrix @ np.linalg.solve(crop_camera.matrix, corners))[:2].T
    start = np.floor(first - margin_px).astype(int).clip(0, np.array(camera.size) - 1)
    stop = np.ceil(last + margin_px + 1).astype(int).clip(start + 1, camera.size)
    left, top, width, height = np.r_[start, stop - start].tolist()
    return left, top, width, height


def resize_to_crop_scale(
    image: ImageArray, camera: Camera, crop_camera: Camera
) -> tuple[ImageArray, Camera]:
    """Resize a full image to the scale of `crop_camera`, and return it with its new camera.

    Area averaging, unlike sampling, lowers the noise.
    """
    scale = crop_camera.focal_px / camera.focal_px
    resized = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return resized, camera.with_scale(scale)


def warp_image(
    image: ImageArray,
    source: Camera,
    target: Camera,
    target_from_source: FloatArray = IDENTITY_ROTATION,
) -> ImageArray:
    """Resample an image from one camera's pixel grid to another's. Pixels outside it are zero.

    Args:
        image: The image of `source`.
        source: The camera of `image`.
        target: The camera of the result, which has the same optical centre and axis.
        target_from_source: A roll about the optical axis, possibly mirrored, shape (3, 3).
    """
    affine = source.matrix @ target_from_source.T @ np.linalg.inv(target.matrix)
    # Where the grids coincide, nearest-neighbour sampling gives the same result and is faster.
    grids_coincide = np.abs(affine - affine.round()).max() < 1e-6
    flags = (cv2.INTER_NEAREST if grids_coincide else cv2.INTER_LINEAR) | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, affine[:2], target.size, flags=flags)


def build_network_inputs(image: FloatArray, crop_camera: Camera) -> dict[str, FloatArray]:
    """Build the inputs that both stages take for a cropped `image`, shape (size, size, channels).

    Returns:
        "image", and the result of `build_camera_inputs`.
    """
    return {"image": image} | build_camera_inputs(crop_camera.matrix, crop_camera.size[0])


def build_camera_inputs(matrices: FloatArray, side: int) -> dict[str, FloatArray]:
    """Describe crops of `side` pixels with the intrinsic `matrices`, shape (..., 3, 3).

    Returns:
        "camera_matrix", which projects to crop coordinates from 0 to 1, and "camera_from_view",
        the rotation from the frame of the ray through the crop's centre.
    """
    matrices = matrices.copy()
    matrices[..., :2, 2] += 0.5
    matrices[..., :2, :] /= side
    central_rays = np.linalg.solve(matrices, [0.5, 0.5, 1])
    camera_from_view = polarization.rotate_to_ray_frame(np.eye(3), central_rays[..., None, :])
    return {
        "camera_matrix": matrices.astype(np.float32),
        "camera_from_view": camera_from_view.astype(np.float32),
    }
