"""Rendering of single polarization images with true labels, for shape from polarization.

The method is that of the supplement to Zou et al. 2020. The grey level of a color rendering is the
0 degree channel, the diffuse reflection model gives the other three channels, and noise is added.
The background is black, because only the person has a known shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from fitting.optimization.prior import mirror_poses
from polarrig.geometry.camera import Camera
from polarrig.geometry.patch import ImagePatch
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import normalize_vectors
from polarrig.polarization import compute_reflected_channels, quantize_image
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray, ImageArray
from simulation.motion.clip import MotionClip
from simulation.scene.subject import SimulatedSubject
from simulation.sensors.render import GREY_FROM_BGR

NOISE_STD = 1 / 255

_LEVEL_CAMERA_FROM_WORLD = Rotation.from_euler("x", 90, degrees=True)
_RELATIVE_FOCAL_LENGTH = 2.0
_DISTANCE_RANGE_M = (3.8, 4.8)
_PEAK_BRIGHTNESS_RANGE = (0.6, 0.9)
"""Fractions of full scale. The exposure is set for the person, as an operator would set it."""
_PITCH_RANGE_DEG = (-5, 20)
_MAX_CENTER_OFFSET_M = np.array([0.35, 0.08])
_POSE_JITTER_RAD = 0.07
ARM_JOINTS = [
    SmplJoint.LEFT_COLLAR,
    SmplJoint.RIGHT_COLLAR,
    *range(SmplJoint.LEFT_SHOULDER, len(SmplJoint)),
]


@dataclass(frozen=True, eq=False)
class SyntheticSample:
    """One rendered image and its labels. All geometry is in the camera's frame, in metres.

    Attributes:
        pose: SMPL rotation vectors, shape (24, 3).
        translation: The body's translation, shape (3,).
        joints: Joint positions, shape (24, 3).
        clothed_vertices: The clothed position of each vertex of the body model.
        channels: The 8-bit polarization image, shape (size, size, 4).
        color: The 8-bit BGR image, shape (size, size, 3).
        normals: Unit surface normals in the person's bounding box.
        mask: The person's pixels in the same box.
    """

    pose: FloatArray
    translation: FloatArray
    joints: FloatArray
    clothed_vertices: FloatArray
    channels: ImageArray
    color: ImageArray
    normals: ImagePatch
    mask: ImagePatch


def build_sample_camera(size: int) -> Camera:
    """Build a camera of `size` x `size` pixels, with about PHSPD's vertical field of view."""
    focal_px, center_px = _RELATIVE_FOCAL_LENGTH * size, (size - 1) / 2
    matrix = np.array([[focal_px, 0, center_px], [0, focal_px, center_px], [0, 0, 1]])
    return Camera("polar", "polarization", (size, size), matrix, np.eye(4))


def sample_pose(
    clips: Sequence[MotionClip], rng: np.random.Generator, *, augment: bool
) -> FloatArray:
    """Sample a frame of a clip, and view it from a random direction.

    Args:
        clips: The clips to choose from, with equal probability.
        rng: The source of all random choices.
        augment: Whether to jitter the joints and, in half of the samples, to replace the arms with
            the mirrored arms of another frame.

    Returns:
        SMPL rotation vectors in the camera's frame, shape (24, 3).
    """

    def sample_frame() -> FloatArray:
        poses = clips[int(rng.integers(len(clips)))].poses
        return poses[rng.integers(len(poses))].copy()

    pose = sample_frame()
    root_rotation = Rotation.from_rotvec(pose[0])
    if augment:
        if rng.random() < 0.5:
            pose[ARM_JOINTS] = mirror_poses(sample_frame())[ARM_JOINTS]
        pose += rng.normal(0, _POSE_JITTER_RAD, pose.shape)
    yaw = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi))
    pitch = Rotation.from_euler("x", rng.uniform(*_PITCH_RANGE_DEG), degrees=True)
    pose[0] = (pitch * _LEVEL_CAMERA_FROM_WORLD * yaw * root_rotation).as_rotvec()
    return pose


def render_sample(
    subject: SimulatedSubject, pose: FloatArray, camera: Camera, rng: np.random.Generator
) -> SyntheticSample:
    """Render a subject at a random position in view, under two random directional lights.

    Args:
        subject: The person.
        pose: SMPL rotation vectors in the camera's frame, shape (24, 3).
        camera: A square camera at the origin, as from `build_sample_camera`.
        rng: The source of the position, the lighting and the noise.
    """
    surface = subject.build_surface(pose, np.zeros(3))
    assert surface.body is not None
    joints = surface.body.joints
    position = np.r_[
        rng.uniform(-_MAX_CENTER_OFFSET_M, _MAX_CENTER_OFFSET_M), rng.uniform(*_DISTANCE_RANGE_M)
    ]
    # Another camera than `build_sample_camera`'s sees the person at the same size and position.
    position[2] *= camera.focal_px / (_RELATIVE_FOCAL_LENGTH * camera.size[0])
    position[:2] += (
        position[2] * ((camera.size[0] - 1) / 2 - camera.matrix[:2, 2]) / camera.focal_px
    )
    translation = position - (joints.min(0) + joints.max(0)) / 2 + [0, 0.08, 0]
    vertices = surface.vertices + translation
    hits = cast_rays(camera, vertices, surface.faces, closed=True)
    body_pixels = np.nonzero(hits.pad_to_image(hits.mask))
    normal_map = normalize_vectors(hits.interpolate_image(surface.normals))
    normals = normal_map[hits.mask]

    light_directions = normalize_vectors(rng.normal(size=(2, 3)) + np.array([0, -0.7, -0.7]))
    ambient, light_intensities = rng.uniform(0.3, 0.6), rng.uniform(0.15, 0.45, 2)
    irradiance = ambient + np.maximum(normals @ light_directions.T, 0) @ light_intensities
    colors = hits.interpolate_image(surface.albedo)[hits.mask] * irradiance[:, None]
    colors *= rng.uniform(*_PEAK_BRIGHTNESS_RANGE) / np.quantile(colors @ GREY_FROM_BGR, 0.99)
    rays = camera.pixel_rays[body_pixels]
    unit_channels = compute_reflected_channels(normals, rays, np.ones(len(normals)))
    channels = unit_channels * (colors @ GREY_FROM_BGR / unit_channels[:, 0])[:, None]

    def build_noisy_image(values: FloatArray) -> ImageArray:
        levels = quantize_image(rng.normal(values, NOISE_STD))
        image = np.zeros((*camera.size, levels.shape[1]), levels.dtype)
        image[body_pixels] = levels
        return image

    return SyntheticSample(
        pose=pose,
        translation=translation,
        joints=joints + translation,
        clothed_vertices=vertices[: len(subject.body.vertices)],
        channels=build_noisy_image(channels),
        color=build_noisy_image(colors),
        normals=ImagePatch(normal_map, *hits.box[:2]),
        mask=ImagePatch(hits.mask, *hits.box[:2]),
    )
