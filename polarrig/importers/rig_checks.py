"""Normalize an imported calibration, and detect the errors that show without any keypoints."""

from dataclasses import replace

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig, scale_cameras
from polarrig.geometry.transforms import normalize_vectors, transform_points

MAX_CROP_PX = 16
"""The tolerance on the image size. Video encoders round sizes to blocks of 16 pixels."""
RIG_SPAN_RANGE_M = (0.05, 100.0)
"""The valid range of the largest distance between two cameras."""

_PRINCIPAL_POINT_TOLERANCE = 0.25
"""The relative tolerance on an image size that is inferred from the principal point."""
# The poses are inverted if their aim error is large, both absolutely and relative to the inverse's,
_MIN_INVERTED_AIM_ERROR_DEG = 20
_MIN_AIM_ERROR_RATIO = 2.5
# or if the inverse is well aimed and its cameras agree much better on the vertical direction.
_MAX_VALID_AIM_ERROR_DEG = 15
_MIN_VERTICAL_AGREEMENT = 0.9
_MIN_VERTICAL_AGREEMENT_GAIN = 0.25


def convert_rig_to_metres(rig: Rig, unit_m: float) -> Rig:
    """Scale the translations and the floor of `rig`, whose length unit is `unit_m` metres."""
    floor = None if rig.floor is None else rig.floor * [1, 1, 1, unit_m]
    return Rig(scale_cameras(rig, unit_m), floor)


def check_rig_geometry(rig: Rig, source: object, unit_remedy: str) -> None:
    """Check that the camera poses are plausible.

    Args:
        rig: The rig, in metres.
        source: The calibration's path or description, for error messages.
        unit_remedy: How to correct a wrong unit, as a sentence without its full stop.

    Raises:
        PolarrigError: The rig's span is outside `RIG_SPAN_RANGE_M`, or its poses are inverted.
    """
    min_span_m, max_span_m = RIG_SPAN_RANGE_M
    positions = np.array([camera.position for camera in rig])
    span_m = np.linalg.norm(positions[:, None] - positions, axis=-1).max()
    if span_m > max_span_m:
        raise PolarrigError(
            f"{source} puts the cameras {span_m:,.0f} m apart; expected at most {max_span_m:g} m, "
            f"so it is in the wrong unit. {unit_remedy}."
        )
    if _has_inverted_poses(rig):
        raise PolarrigError(
            f"The cameras of {source} face a common point only if their poses are inverted. "
            "Store rotations and translations in the direction from world to camera."
        )
    if span_m < min_span_m:
        raise PolarrigError(
            f"{source} puts the cameras within {span_m * 1000:.0f} mm of each other; expected at "
            f"least {min_span_m * 1000:.0f} mm, so it has only intrinsics or is in the wrong unit. "
            f"{unit_remedy}, or calibrate the camera poses."
        )


def apply_image_size(camera: Camera, size: tuple[int, int], source: object) -> Camera:
    """Return `camera` with the actual size of its images.

    Args:
        camera: The calibrated camera. Its size is (0, 0) if the calibration has none.
        size: The images' (width, height) in pixels.
        source: The footage's path, for error messages.

    Raises:
        PolarrigError: `size` is inconsistent with the size at which `camera` was calibrated.
    """
    if camera.size == (0, 0):
        inferred_size = 2 * camera.matrix[:2, 2]
        expected = "about {:.0f}x{:.0f}".format(*inferred_size)
        is_consistent = np.allclose(inferred_size, size, rtol=_PRINCIPAL_POINT_TOLERANCE)
    else:
        expected = "{}x{}".format(*camera.size)
        is_consistent = np.allclose(camera.size, size, rtol=0, atol=MAX_CROP_PX)
    if not is_consistent:
        raise PolarrigError(
            f"{source} is {size[0]}x{size[1]}, but camera {camera.name} was calibrated at "
            f"{expected}. Use footage that is not resized or rotated, with its own calibration."
        )
    return replace(camera, size=size)


def _has_inverted_poses(rig: Rig) -> bool:
    """Return whether the rig is much more plausible with every camera pose inverted."""
    if len(rig.cameras) < 3:  # The axes of two adjacent cameras can validly diverge.
        return False
    inverse = Rig(
        tuple(replace(camera, camera_from_world=camera.world_from_camera) for camera in rig)
    )
    error_deg, inverse_error_deg = _compute_aim_error_deg(rig), _compute_aim_error_deg(inverse)
    max_error_deg = max(_MIN_INVERTED_AIM_ERROR_DEG, _MIN_AIM_ERROR_RATIO * inverse_error_deg)
    min_agreement = max(
        _MIN_VERTICAL_AGREEMENT, _compute_vertical_agreement(rig) + _MIN_VERTICAL_AGREEMENT_GAIN
    )
    return error_deg > max_error_deg or (
        inverse_error_deg < _MAX_VALID_AIM_ERROR_DEG
        and _compute_vertical_agreement(inverse) > min_agreement
    )


def _compute_aim_error_deg(rig: Rig) -> float:
    """Return the mean angle between each optical axis and the point nearest to all the axes."""
    cosines = [
        normalize_vectors(transform_points(camera.camera_from_world, rig.volume_center))[2]
        for camera in rig
    ]
    return float(np.degrees(np.arccos(np.clip(cosines, -1, 1))).mean())


def _compute_vertical_agreement(rig: Rig) -> float:
    """Return the length of the mean of the cameras' y axes, which is 1 if they are parallel.

    The x axes are used if they agree better, as they do for cameras that are on their side.
    """
    image_axes = [camera.camera_from_world[:2, :3] for camera in rig]
    return float(np.linalg.norm(np.mean(image_axes, axis=0), axis=1).max())
