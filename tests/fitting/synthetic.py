"""Synthetic bodies, motions and observations with known truth, for the fitting tests."""

import numpy as np

from fitting.model.clothed_body import ClothedBody
from fitting.model.markers import KEYPOINT_MARKERS
from fitting.model.motion import Motion
from fitting.model_files import load_body_model
from fitting.observations import CloudObservations, JointTrack, Observations
from fitting.optimization.prior import get_joint_limits, load_pose_prior
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.geometry.transforms import normalize_vectors

CAMERA_ORIGINS = np.array([[0.0, 0.3, 2.5], [2.2, 0.3, 1.0], [-1.5, 0.3, 2.0]])


def make_body(seed=0, clothing_m=0.0):
    betas = np.random.default_rng(seed).normal(size=10) * 0.7
    return ClothedBody(load_body_model(), betas, np.full(24, clothing_m))


def make_motion(frame_count=30):
    """Return smooth, probable poses of a body that rotates about the vertical axis."""
    rng, prior, times_s = np.random.default_rng(0), load_pose_prior(), np.arange(frame_count) / 30
    a, b = 0.5 * rng.multivariate_normal(np.zeros(69), np.linalg.inv(prior.precision), 2)
    angles = prior.mean + np.outer(np.cos(3 * times_s), a) + np.outer(np.sin(3 * times_s), b)
    root_rotations = np.outer(times_s - 0.5, [0, 1, 0])
    poses = np.hstack([root_rotations, angles.clip(*get_joint_limits())]).reshape(-1, 24, 3)
    return Motion(times_s, poses, np.outer(times_s, [0.3, 0, 0]))


def pose_body(body, motion):
    return body.shaped_body.with_pose(motion.poses, motion.translations)


def observe_joints(body, motion, noise_m=0.0, markers=KEYPOINT_MARKERS):
    positions = markers.skinned_points.compute_positions(pose_body(body, motion))
    positions += np.random.default_rng(1).normal(0, noise_m, positions.shape)
    track = JointTrack("openpose", positions, np.full(positions.shape[:2], max(noise_m, 0.01)))
    return Observations(motion.times_s, (track,))


def observe_clouds(body, motion, lag_s=0.0):
    """Sample 400 camera-facing vertices for each frame and camera, `lag_s` after the frame."""
    rng, clouds = np.random.default_rng(2), []
    posed = pose_body(body, motion.resample(motion.times_s + lag_s))
    surfaces = body.surface_points.compute_positions(posed)
    for origin in CAMERA_ORIGINS:
        points, normals = np.zeros((2, len(motion), 400, 3))
        for frame, vertices in enumerate(surfaces):
            vertex_normals = compute_vertex_normals(vertices, body.model.faces)
            cosines = (normalize_vectors(origin - vertices) * vertex_normals).sum(1)
            selected = rng.choice(np.flatnonzero(cosines > 0.2), 400)
            points[frame], normals[frame] = vertices[selected], vertex_normals[selected]
        clouds.append(CloudObservations(origin, points, normals, np.full(len(motion), lag_s)))
    return tuple(clouds)


def compute_joint_errors_mm(body, fitted, truth):
    """Return the distances between the joints of two motions, shape (frames, 24)."""
    differences = pose_body(body, fitted).joints - pose_body(body, truth).joints
    return 1000 * np.linalg.norm(differences, axis=-1)
