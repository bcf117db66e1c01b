"""The simulated camera rig: its design, its true parameters and its imperfect calibration.

The world has Z up and the floor at 0. The subject stands near the origin, and the polarization
camera looks along +Y.
"""

from dataclasses import replace

import numpy as np

from polarrig.geometry.camera import (
    Z_UP_FLOOR,
    Camera,
    CameraKind,
    Rig,
)
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors
from simulation.conditions import DEFAULT_CONDITIONS, Conditions

# PHSPD's calibration (Zou et al. 2020; CamParams0906), levelled. It records no floor, so the height
# is our choice. Each row has fx, fy, cx, cy; the rotation vector of camera_from_world; position.
_PHSPD_CAMERAS = {
    "polar": ((1893.6, 1892.8, 644.4, 518.7), (1.7493, 0.0061, 0.0051), (-0.284, -4.6, 1.401)),
    "color1": ((1049.7, 1051.4, 947.3, 561.8), (1.7645, 0.3646, -0.272), (0.765, -2.29, 1.358)),
    "depth1": ((363.9, 364.2, 250.3, 199.4), (1.7598, 0.3588, -0.2747), (0.719, -2.314, 1.358)),
    "color2": ((1059.2, 1059.5, 978.2, 563.2), (1.6537, -0.3967, 0.3228), (-1.11, -2.622, 1.34)),
    "depth2": ((364.5, 364.6, 251.9, 202.0), (1.6595, -0.3941, 0.3192), (-1.158, -2.603, 1.341)),
    "color3": ((1050.4, 1050.7, 991.7, 554.4), (1.5424, -1.1491, 0.9168), (-2.456, -0.912, 1.347)),
    "depth3": ((365.0, 365.0, 256.3, 209.4), (1.5339, -1.149, 0.9038), (-2.48, -0.864, 1.348)),
}
_PHSPD_KINECT_COUNT = 3
_IMAGE_SIZES = {"polarization": (1224, 1024), "color": (1920, 1080), "depth": (512, 424)}
# PHSPD's own polynomials are not monotonic inside the image. These are, and have typical magnitude.
_DISTORTION_COEFFICIENTS = {
    "polarization": (-0.06, 0.1, 0.0, 0.0, 0.0),
    "color": (0.03, -0.025, 0.0004, -0.0003, 0.004),
    "depth": (0.09, -0.2, 0.0, 0.0, 0.09),
}
_GOLDEN_ANGLE_RAD = np.pi * (3 - np.sqrt(5))


def build_phspd_rig(
    kinects: int = 3, scale: float = 1.0, color_only: bool = False, polarization: bool = True
) -> Rig:
    """Build PHSPD's rig, with no floor plane and no depth bias.

    Args:
        kinects: The number of Kinects. Those beyond PHSPD's three are spread around the subject.
        scale: The factor applied to every image's width and height.
        color_only: Whether to include only the Kinects' color cameras.
        polarization: Whether to include the polarization camera, unless `color_only` is set.
    """
    kinds: tuple[CameraKind, ...] = ("color",) if color_only else ("color", "depth")
    cameras = [_build_camera("polar", "polarization")] if polarization and not color_only else []
    cameras += [
        _build_kinect_camera(kind, number) for kind in kinds for number in range(1, kinects + 1)
    ]
    return Rig(tuple(camera.with_scale(scale) for camera in cameras))


def _build_camera(name: str, kind: CameraKind) -> Camera:
    (fx, fy, cx, cy), rotation_vector, position = _PHSPD_CAMERAS[name]
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    rotation = make_rigid_transform(np.array(rotation_vector), np.zeros(3))
    camera_from_world = rotation @ make_rigid_transform(np.eye(3), -np.array(position))
    distortion = np.array(_DISTORTION_COEFFICIENTS[kind])
    return Camera(name, kind, _IMAGE_SIZES[kind], matrix, camera_from_world, distortion)


def _build_kinect_camera(kind: CameraKind, number: int) -> Camera:
    """Build a camera of Kinect `number`. An extra Kinect is the first one, rotated about Z."""
    extra_number = max(number - _PHSPD_KINECT_COUNT, 0)
    camera = _build_camera(f"{kind}{1 if extra_number else number}", kind)
    yaw = make_rigid_transform(np.array([0, 0, -_GOLDEN_ANGLE_RAD * extra_number]), np.zeros(3))
    return replace(
        camera,
        name=f"{kind}{number}",
        device=f"kinect{number}",
        camera_from_world=camera.camera_from_world @ yaw,
    )


def add_floor_and_depth_bias(
    rig: Rig, rng: np.random.Generator, conditions: Conditions = DEFAULT_CONDITIONS
) -> Rig:
    """Return `rig` with a floor at z = 0, and a bias of random sign on each depth camera."""
    cameras = (
        replace(camera, depth_offset_m=float(rng.choice([-1, 1])) * conditions.depth_bias_m)
        if camera.kind == "depth"
        else camera
        for camera in rig
    )
    return Rig(tuple(cameras), floor=Z_UP_FLOOR)


def build_studio_rig(conditions: Conditions, rng: np.random.Generator) -> Rig:
    """Build the true rig, with the cameras and depth bias that `conditions` specify."""
    rig = build_phspd_rig(
        conditions.kinects, conditions.scale, conditions.color_only, conditions.polarization
    )
    return add_floor_and_depth_bias(rig, rng, conditions)


def add_calibration_errors(
    rig: Rig, rng: np.random.Generator, conditions: Conditions = DEFAULT_CONDITIONS
) -> Rig:
    """Return the calibration that a study receives for the true `rig`.

    Each camera's pose has an error of the magnitude that `conditions` specify, in a random
    direction. The floor and the depth biases are omitted.
    """

    def perturb_camera(camera: Camera) -> Camera:
        axis, direction = normalize_vectors(rng.normal(size=(2, 3)))
        angle_rad = np.radians(conditions.calibration_error_deg)
        error = make_rigid_transform(angle_rad * axis, conditions.calibration_error_m * direction)
        camera_from_world = error @ camera.camera_from_world
        return replace(camera, camera_from_world=camera_from_world, depth_offset_m=0.0)

    return Rig(tuple(map(perturb_camera, rig)))
