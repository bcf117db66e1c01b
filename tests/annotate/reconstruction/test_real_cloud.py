"""Segmentation and surface fitting on a real Kinect cloud of a clothed person, without truth."""

from copy import replace

import numpy as np
import open3d as o3d
import pytest

from annotate.reconstruction.body_cloud import BodyPointCloud
from annotate.reconstruction.cloud import sample_person_points
from fitting.fitter import BodyFitter
from fitting.model.clothed_body import ClothedBody
from fitting.model_files import load_body_model
from fitting.observations import CloudObservations, JointTrack, Observations
from fitting.optimization.shape import solve_shape
from fitting.terms.correspondences import find_correspondences
from polarrig.geometry.camera import Camera
from polarrig.geometry.floor import fit_boundary_planes
from polarrig.geometry.transforms import make_rigid_transform, transform_points
from polarrig.skeleton import Keypoint

# Model-labelled from renderings of the cloud, to about 4 cm. They substitute for a detector.
APPROXIMATE_JOINTS = {
    "LEFT_SHOULDER": (0.02, 0.39, -0.16), "RIGHT_SHOULDER": (-0.11, 0.39, 0.08),
    "LEFT_ELBOW": (0.12, 0.12, -0.24), "RIGHT_ELBOW": (-0.09, 0.16, 0.19),
    "LEFT_WRIST": (0.32, 0.18, -0.06), "RIGHT_WRIST": (0.11, 0.26, 0.31),
    "LEFT_HIP": (0.04, -0.09, -0.09), "RIGHT_HIP": (-0.05, -0.09, 0.06),
    "LEFT_KNEE": (0.02, -0.46, -0.09), "RIGHT_KNEE": (-0.10, -0.46, 0.05),
    "LEFT_ANKLE": (-0.01, -0.79, -0.11), "RIGHT_ANKLE": (-0.13, -0.79, 0.04),
}  # fmt: skip


@pytest.fixture(scope="module")
def points(real_data):
    return np.asarray(o3d.io.read_point_cloud(str(real_data / "kinect/person_cloud.ply")).points)


def render_depth_image(points, azimuth_rad):
    """Return a camera and its depth image of the cloud, which was fused from several Kinects."""
    rotation = make_rigid_transform([0, azimuth_rad, 0], [0, 0, 0])
    camera_from_world = make_rigid_transform([np.pi, 0, 0], [0, 0, 2.5]) @ rotation
    matrix = np.array([[180.0, 0, 128], [0, 180, 106], [0, 0, 1]])
    camera = Camera("depth", "depth", (256, 212), matrix, camera_from_world)
    columns, rows = camera.project(points).round().astype(int).T
    depth_m = np.full((212, 256), np.inf, np.float32)
    np.minimum.at(depth_m, (rows, columns), transform_points(camera_from_world, points)[:, 2])
    return camera, np.nan_to_num(depth_m, posinf=0)


def test_floor_plane_lies_under_the_feet(points):
    (floor,) = fit_boundary_planes(points, np.zeros(3))
    assert floor[1] > np.cos(np.radians(2))
    assert floor[3] == pytest.approx(0.86, abs=0.012)


def test_person_is_segmented_and_fitted(points):
    (floor,) = fit_boundary_planes(points, np.zeros(3))
    positions = [APPROXIMATE_JOINTS.get(joint.name, (np.nan,) * 3) for joint in Keypoint]
    track = JointTrack("openpose", np.array([positions]), np.full((1, 25), 0.04))
    observations = Observations(np.zeros(1), (track,))
    body = ClothedBody.from_mean_shape(load_body_model())
    fitter = BodyFitter(body)
    motion = fitter.fit_joints(observations)
    joints = body.shaped_body.with_pose(motion.poses[0], motion.translations[0]).joints

    views, clouds = [render_depth_image(points, azimuth) for azimuth in (0, 2.1, 4.2)], []
    for camera, depth_m in views:
        sample, normals = sample_person_points(camera, depth_m, joints, floor, 0.15, 1200, seed=0)
        origin = camera.position.copy()
        clouds.append(CloudObservations(origin, sample[None], normals[None], np.zeros(1)))
    observations = replace(observations, clouds=tuple(clouds))
    for kernel_scale_m in (0.06, 0.03, 0.02):
        terms = fitter.build_joint_terms(observations)
        terms += fitter.build_surface_terms(observations, 1.0, kernel_scale_m)
        problem = fitter.build_problem(terms)
        body, (motion,) = solve_shape([problem], [motion], 6, optimize_clothing=True)
        fitter = replace(fitter, clothed_body=body)
    posed = fitter.build_problem([]).pose_body(motion, np.arange(1))
    distances_m = np.hstack([find_correspondences(cloud, posed).distances_m for cloud in clouds])
    assert np.median(np.abs(distances_m)) < 0.007

    fitted = body.shaped_body.with_pose(motion.poses[0], motion.translations[0])
    for camera, depth_m in views:
        cloud = BodyPointCloud.from_depth_image(camera, depth_m, floor, fitted, fitted).cloud
        mask = np.zeros(depth_m.shape, bool)
        mask[cloud.rows, cloud.columns] = True
        is_person = mask[depth_m > 0]
        camera_points = (camera.pixel_rays * depth_m[..., None])[depth_m > 0]
        x, y, z = transform_points(camera.world_from_camera, camera_points).T
        is_background = (y > 0.8) | ((y < -0.8) & (np.hypot(x, z) > 0.3))
        assert is_background.sum() > 50 and not is_person[is_background].any()
        assert is_person[(y > -0.8) & (y < 0.45)].mean() > 0.88
