"""Exact joints and keypoints of a person in the simulated PHSPD rig."""

import numpy as np

from annotate.detection.appearance import FEATURE_COUNT
from annotate.detection.identities import (
    PeopleScan,
    link_identities,
    rank_identities,
    select_subject,
)
from annotate.detection.trajectory import SubjectTrajectory
from fitting.model.markers import KEYPOINT_MARKERS
from fitting.model_files import load_body_model
from polarrig.skeleton import Keypoint, SmplJoint
from simulation.sensors.rig import build_phspd_rig

RIG = build_phspd_rig()
CAMERAS = RIG.get_cameras_of_kind("color")


def make_joints(x=0.0, y=0.0, markers=KEYPOINT_MARKERS):
    """Return the marker positions of a person in an asymmetric pose at (x, y)."""
    pose = np.zeros((1, 24, 3))
    pose[0, 0] = np.pi / 2, 0, 0
    pose[0, SmplJoint.LEFT_HIP, 0], pose[0, SmplJoint.LEFT_SHOULDER, 2] = -0.6, -0.9
    body = load_body_model().with_shape(np.zeros(10)).with_pose(pose, np.array([[x, y, 1.2]]))
    joints = markers.skinned_points.compute_positions(body)[0]
    if markers is KEYPOINT_MARKERS:
        shoulders = joints[[Keypoint.LEFT_SHOULDER, Keypoint.RIGHT_SHOULDER]]
        joints[Keypoint.NECK] = shoulders.mean(0)
    return joints


def estimate_subject_trajectory(times_s, people, center):
    """Select the subject from each sample's positions (people, 3), without any appearance."""
    samples = np.repeat(np.arange(len(people)), list(map(len, people)))
    joints = np.full((len(samples), len(Keypoint), 3), np.nan)
    features = np.full((len(samples), FEATURE_COUNT), np.nan)
    scan = PeopleScan(times_s, samples, np.vstack(people), joints, features)
    ranked = rank_identities(scan, link_identities(scan), center, is_user_point=False)
    return SubjectTrajectory.from_identity(scan, select_subject(scan, ranked, center))


def project_keypoints(joints):
    """Return keypoints with confidence 1 in all `CAMERAS`, shape (views, joints, 3)."""
    confidences = np.ones(len(joints))
    return np.array([np.column_stack([camera.project(joints), confidences]) for camera in CAMERAS])
