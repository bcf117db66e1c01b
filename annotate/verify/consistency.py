"""Check that labels, calibration and images describe the same scene, which checksums cannot.

Each `_check_*` function returns an error message, or None if it finds no error. A `row` is an index
into `take.bodies`, which has one row per labelled frame.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from annotate.verify.tables import check_frame_numbers, check_table_values
from polarrig.errors import UnreadableImage
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import transform_points
from polarrig.phspd.dataset import DatasetTake
from polarrig.phspd.layout import POLAR_CAMERA
from polarrig.phspd.views import read_polar_jpegs
from polarrig.polarization import convert_to_grayscale, demosaic_image
from polarrig.skeleton import SMPL_PARENTS, SmplJoint
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

logger = logging.getLogger(__name__)

SAMPLED_FRAME_COUNT = 8
_MIRROR_SCORE_MARGIN = 0.04
"""Images are mirrored if mirroring them improves their score by more than this."""
_MIRRORED_MESSAGE = "the images are mirrored the wrong way: the labels fit their mirror image."


# Depth images.
_MIN_SEGMENTED_PIXELS = 50
_DEPTH_PIXEL_STRIDE = 7
_MAX_BONE_DISTANCE_M = 0.2
_MIN_NEAR_BONE_FRACTION = 0.6

# Color and polarization images.
_COMPARISON_PIXEL_SIZE_M = 0.015
"""Images and masks are downsampled until a pixel has this size at the subject's distance."""
_MIN_MASK_PIXELS = 200
_JOINT_MARGIN_PX, _MAX_JOINT_DISTANCE_M = 4, 0.25
_MIN_JOINTS_IN_MASK_FRACTION = 0.8
_SURROUND_RANGE_PX = (2, 6)
"""The band around a mask that is compared with it. The gap leaves out loose clothing."""
_MIN_CONTRAST = 0.15
_MAX_JPEG_ERROR = 8 / 255
_MIN_NORMAL_COVERAGE = 0.4


def find_inconsistencies(
    take: DatasetTake, suspect_frames: Sequence[int], body_model: Path | None
) -> list[str]:
    """Check a take's tables, and then reproject evenly spaced frames into every camera.

    Args:
        take: The take to check.
        suspect_frames: Frames to check individually as well, such as those with altered files.
        body_model: The SMPL file or directory of the labels, if it is not the bundled model.

    Returns:
        One message per distinct problem. If the tables have any, the images are not checked.

    Raises:
        PolarrigError: A file is unreadable, or an image is blank but not listed as missing.
    """
    table_problems = check_frame_numbers(take), check_table_values(take, body_model)
    if any(table_problems):
        return [problem for problem in table_problems if problem]
    frames = take.bodies.frames
    sample_count = min(len(frames), SAMPLED_FRAME_COUNT)
    sampled_rows = np.linspace(0, len(frames) - 1, sample_count).astype(int).tolist()
    suspect_rows = np.flatnonzero(np.isin(frames, suspect_frames))[:SAMPLED_FRAME_COUNT]
    locations: dict[str, list[str]] = defaultdict(list)
    for camera in take.rig:
        check_images = _check_depth_images if camera.kind == "depth" else _check_masked_images
        if problem := check_images(take, camera, sampled_rows):
            locations[problem].append(camera.name)
            continue
        for row in suspect_rows:
            if problem := check_images(take, camera, [row]):
                locations[problem].append(f"{camera.name} at frame {frames[row]}")
    if problem := _check_normals(take, sampled_rows):
        locations[problem].append(POLAR_CAMERA)
    return [f"in {', '.join(names)}, {problem}" for problem, names in locations.items()]


def _check_depth_images(take: DatasetTake, camera: Camera, rows: Sequence[int]) -> str | None:
    """Check that the segmented depth pixels unproject to points near the skeleton."""
    measurements = []
    for row, depth_mm in _read_images(take, camera, rows):
        frame = take.bodies.frames[row]
        if depth_mm.shape != camera.size[::-1] or depth_mm.dtype != np.uint16:
            return "the images are not 16-bit, or do not have the calibrated size."
        if not take.files.get_segmentation_path(camera.name, frame).exists():
            continue
        mask = take.read_segmentation(frame, camera.name)
        if mask.sum() < _MIN_SEGMENTED_PIXELS:
            continue
        joints = transform_points(camera.camera_from_world, take.bodies.joints[row])
        depth_m, mirrored_depth_m = camera.depth_m(depth_mm), camera.depth_m(depth_mm[:, ::-1])
        rays = camera.pixel_rays[mask][::_DEPTH_PIXEL_STRIDE]
        fractions = [
            _measure_near_bone_fraction(rays * z[mask][::_DEPTH_PIXEL_STRIDE, None], joints)
            for z in (depth_m, mirrored_depth_m)
        ]
        measurements.append([*fractions, np.median(depth_m[mask]) / np.median(joints[:, 2])])
    if not measurements:
        return None
    near_fraction, mirrored_near_fraction, depth_ratio = np.mean(measurements, axis=0)
    if mirrored_near_fraction > near_fraction + _MIRROR_SCORE_MARGIN:
        return _MIRRORED_MESSAGE
    if near_fraction < _MIN_NEAR_BONE_FRACTION:
        return (
            f"the segmented points lie at {depth_ratio:.3g} times the skeleton's depth, and not "
            "near it. Check the units of the images and the calibration: both must be millimetres."
        )
    return None


def _measure_near_bone_fraction(points: FloatArray, joints: FloatArray) -> float:
    """Return the fraction of `points` (points, 3) that are near a bone of `joints` (24, 3)."""
    parents = joints[SMPL_PARENTS[1:]]
    bone_samples = parents + np.linspace(0, 1, 5)[:, None, None] * (joints[1:] - parents)
    distances_m = np.linalg.norm(points[:, None] - bone_samples.reshape(-1, 3), axis=-1)
    return float(np.mean(distances_m.min(axis=1) < _MAX_BONE_DISTANCE_M))


def _check_masked_images(take: DatasetTake, camera: Camera, rows: Sequence[int]) -> str | None:
    """Check that the joints project into the mask, and that the mask covers a distinct object."""
    measurements = []
    for row, image in _read_images(take, camera, rows):
        frame, joints = take.bodies.frames[row], take.bodies.joints[row]
        if image.shape[1::-1] != camera.size:
            return "the images do not have the calibrated size."
        if camera.name == POLAR_CAMERA and not _do_jpegs_match(take, frame, image):
            return "the JPEGs differ from the lossless images. Check their mirroring and order."
        if not take.files.get_mask_path(camera.name, frame).exists():
            continue
        mask = take.read_mask(frame, camera.name).full(camera.size).view(np.uint8)
        distance_m = np.linalg.norm(joints[SmplJoint.PELVIS] - camera.position)
        scale = np.clip(distance_m / (_COMPARISON_PIXEL_SIZE_M * camera.focal_px), 0.05, 1)
        scaled_camera = camera.with_scale(scale)
        size = scaled_camera.size
        mask = cv2.resize(mask * np.uint8(255), size, interpolation=cv2.INTER_AREA) // 128
        pixels = scaled_camera.project(joints)
        x, y = np.rint(pixels[scaled_camera.contains_pixels(pixels)]).astype(int).T
        if mask.sum() < _MIN_MASK_PIXELS and len(x) < len(SmplJoint) / 2:
            continue  # The subject is out of view.
        inside_fraction = _dilate_mask(mask, _JOINT_MARGIN_PX)[y, x].mean() if len(x) else 0.0
        if take.entry and take.entry.shown_with:
            if mask.sum() < _MIN_MASK_PIXELS:
                continue  # Somebody else hides the subject.
            inside_fraction = _measure_near_joint_fraction(mask, pixels)
        if camera.name == POLAR_CAMERA:
            image = convert_to_grayscale(image)
        image = np.atleast_3d(cv2.resize(image, size, interpolation=cv2.INTER_AREA))
        contrasts = _measure_contrast(image, mask), _measure_contrast(image[:, ::-1], mask)
        measurements.append([inside_fraction, *contrasts])
    if not measurements:
        return None
    inside_fraction, contrast, mirrored_contrast = np.mean(measurements, axis=0)
    if inside_fraction < _MIN_JOINTS_IN_MASK_FRACTION:
        return (
            "the joints do not project into the masks. Check the calibration, whose unit must be "
            "millimetres, and that the masks are not mirrored."
        )
    if mirrored_contrast > contrast + _MIRROR_SCORE_MARGIN:
        return _MIRRORED_MESSAGE
    if contrast < _MIN_CONTRAST:
        return "the images show no person inside the masks. Check that they belong to this take."
    return None


def _measure_near_joint_fraction(mask: ImageArray, joints_px: FloatArray) -> float:
    """Return the fraction of a mask that is near a joint, which occlusion does not reduce."""
    distances_px = np.linalg.norm(np.argwhere(mask)[:, None, ::-1] - joints_px, axis=-1)
    is_near = distances_px < _MAX_JOINT_DISTANCE_M / _COMPARISON_PIXEL_SIZE_M
    return float(is_near.any(axis=1).mean())


def _do_jpegs_match(take: DatasetTake, frame: int, channels: ImageArray) -> bool:
    """Compare the JPEGs, which other readers use, with the lossless `channels`, which ours does."""
    files = take.files
    paths = (
        files.get_image_path(POLAR_CAMERA, frame),
        files.get_polar_90_135_path(frame),
        files.get_polar_lossless_path(frame),
    )
    if not all(path.exists() for path in paths):
        return True
    jpeg_channels = read_polar_jpegs(files, frame)
    if jpeg_channels.shape != channels.shape:
        return False
    difference = demosaic_image(jpeg_channels[::4, ::4]) - demosaic_image(channels[::4, ::4])
    return bool(np.abs(cv2.blur(difference, (5, 5))).max() < _MAX_JPEG_ERROR)


def _measure_contrast(image: ImageArray, mask: ImageArray) -> float:
    """Return the total variation distance, 0 to 1, between the colors in and around `mask`."""
    inner_px, outer_px = _SURROUND_RANGE_PX
    surround = _dilate_mask(mask, outer_px) & ~_dilate_mask(mask, inner_px)
    channel_count = image.shape[2]
    level_count = 6 if channel_count == 3 else 24
    low, high = np.percentile(image[::4, ::4], [0.5, 99.5])
    histograms = []
    for region in (mask > 0, surround):
        levels = (image[region] - low) * level_count / (high - low + 1)
        levels = levels.clip(0, level_count - 1).astype(int)
        bins = np.ravel_multi_index(tuple(levels.T), (level_count,) * channel_count)
        histograms.append(np.bincount(bins, minlength=level_count**3) / max(len(bins), 1))
    return float(np.abs(histograms[0] - histograms[1]).sum() / 2)


def _dilate_mask(mask: ImageArray, radius_px: int) -> BoolArray:
    return cv2.dilate(mask, None, iterations=radius_px) > 0


def _check_normals(take: DatasetTake, rows: Sequence[int]) -> str | None:
    """Check that the normals cover the mask, and point outwards along its boundary."""
    measurements = []
    for frame in take.bodies.frames[rows]:
        paths = take.files.get_normals_path(frame), take.files.get_mask_path(POLAR_CAMERA, frame)
        if not all(path.exists() for path in paths):
            continue
        mask, normal_patch = take.read_mask(frame), take.normals(frame)
        if mask.values.sum() > _MIN_MASK_PIXELS and normal_patch.values.size:
            normals = normal_patch.extract_region(mask.left, mask.top, *mask.values.shape[::-1])
            # The mask's gradient points inwards, so both sums are negative for outward normals.
            gradient_y, gradient_x = np.gradient(mask.values.astype(np.float32))
            inward_sums = (normals[..., 0] * gradient_x).sum(), (normals[..., 1] * gradient_y).sum()
            measurements.append([normals[mask.values].any(axis=-1).mean(), *inward_sums])
    if not measurements:
        return None
    coverage, *mean_inward_sums = np.mean(measurements, axis=0)
    if coverage < _MIN_NORMAL_COVERAGE:
        return "the normals do not cover the masks. Check the order of their box's bounds."
    if max(mean_inward_sums) > 0:
        return "the normals point into the body. Check their axes."
    return None


def _read_images(
    take: DatasetTake, camera: Camera, rows: Sequence[int]
) -> Iterator[tuple[int, ImageArray]]:
    """Yield each readable image with its row.

    In an export, an existing image may be unreadable only if the manifest lists it as missing.
    """
    for row in rows:
        frame = take.bodies.frames[row]
        try:
            yield row, take.image(camera.name, frame)
        except UnreadableImage:
            is_expected = take.entry and frame not in take.entry.missing.get(camera.name, ())
            if is_expected and take.files.get_image_path(camera.name, frame).exists():
                raise
            logger.debug("Skipping frame %d of %s", frame, camera.name, exc_info=True)
