"""Synthetic keypoints of walking people in a ring of cameras, and a detector that replays them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np

from annotate.detection.appearance import COLOR_COUNT, measure_proportions
from annotate.detection.identities import PeopleScan
from annotate.detection.multi_view import MultiViewDetector
from annotate.detection.people_tracking import PeopleTracker
from fitting.model.markers import KEYPOINT_MARKERS
from fitting.model_files import load_body_model
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import make_rigid_transform, normalize_vectors
from polarrig.skeleton import Keypoint, SmplJoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray

FPS = 25
_NOISE_PX, _MISSING_FRACTION, _SWAPPED_FRACTION = 3.0, 0.05, 0.02


def build_camera_ring(camera_count: int, radius_m: float = 6.0) -> list[Camera]:
    """Return 1080p cameras at various heights, which look at a point 1 m above the origin."""
    matrix, cameras = np.array([[1100.0, 0, 960], [0, 1100, 540], [0, 0, 1]]), []
    for index in range(camera_count):
        angle = 2 * np.pi * index / camera_count + 0.3
        position = np.array([radius_m * np.cos(angle), radius_m * np.sin(angle), 2 + index % 3 / 2])
        forward = normalize_vectors((0, 0, 1) - position)
        right = normalize_vectors(np.cross(forward, (0, 0, 1)))
        rotation = np.array([right, np.cross(forward, right), forward])
        pose = make_rigid_transform(rotation, -rotation @ position)
        cameras.append(Camera(f"cam{index}", "color", (1920, 1080), matrix, pose))
    return cameras


def build_walking_joints(path: FloatArray, scale: float = 1.0) -> FloatArray:
    """Return BODY_25 joints (frames, 25, 3) of a person who follows `path` (frames, 2)."""
    poses = np.zeros((len(path), len(SmplJoint), 3))
    swing = 0.4 * np.sin(2 * np.pi * np.arange(len(path)) / FPS + 40 * scale)
    poses[:, SmplJoint.PELVIS, 0] = np.pi / 2
    poses[:, [SmplJoint.LEFT_HIP, SmplJoint.RIGHT_HIP], 0] = np.outer(swing, (1, -1))
    poses[:, [SmplJoint.LEFT_SHOULDER, SmplJoint.RIGHT_SHOULDER], 2] = -1.2, 1.2
    body = load_body_model().with_shape(np.zeros(10)).with_pose(poses, np.zeros((len(path), 3)))
    joints = scale * (
        KEYPOINT_MARKERS.skinned_points.compute_positions(body) + np.array([0, 0, 1.2])
    )
    return joints + np.pad(path, [(0, 0), (0, 1)])[:, None]


def project_people(
    cameras: Sequence[Camera], joints: FloatArray, rng: np.random.Generator
) -> FloatArray:
    """Project `joints` (people, frames, 25, 3), which are NaN in a person's absence.

    Returns:
        Keypoints of shape (views, frames, people, 25, 3) in random order of people, with noise,
        missing joints and exchanged sides.
    """
    pixels = np.array([camera.project(joints.swapaxes(0, 1)) for camera in cameras])
    pixels += _NOISE_PX * rng.normal(size=pixels.shape)
    keypoints = np.concatenate([pixels, rng.uniform(0.5, 1, pixels[..., :1].shape)], axis=-1)
    is_missing = np.isnan(pixels[..., 0]) | (rng.random(pixels.shape[:-1]) < _MISSING_FRACTION)
    keypoints[is_missing] = 0
    is_swapped = rng.random(pixels.shape[:3]) < _SWAPPED_FRACTION
    keypoints[is_swapped] = keypoints[is_swapped][:, get_mirror_permutation(Keypoint)]
    order = rng.random(pixels.shape[:3]).argsort()
    return np.take_along_axis(keypoints, order[..., None, None], axis=2)


@dataclass(frozen=True)
class _ReplayDetector:
    is_precomputed: ClassVar[bool] = True
    keypoints: dict[str, FloatArray]

    def detect_people(self, camera: str, frame: int) -> FloatArray:
        return self.keypoints[camera][frame]


def track_keypoints(cameras: Sequence[Camera], keypoints: FloatArray) -> PeopleScan:
    """Associate and triangulate `keypoints` (views, frames, people, 25, 3) as the scan does."""
    replay = _ReplayDetector({camera.name: keypoints[view] for view, camera in enumerate(cameras)})
    frames = np.arange(keypoints.shape[1])
    tracker = PeopleTracker(MultiViewDetector(cameras, cast(Any, replay)), frames, frames / FPS)
    people_by_frame, _ = tracker.track_people(np.ones(len(frames), bool))
    people = [person for frame_people in people_by_frame for person in frame_people]
    joints = np.array([person.joints for person in people])
    return PeopleScan(
        frames / FPS,
        np.repeat(frames, list(map(len, people_by_frame))),
        np.array([person.position for person in people]),
        joints,
        np.hstack([measure_proportions(joints), np.full((len(people), COLOR_COUNT), np.nan)]),
    )
