"""The floor and the up direction, from a simulated room and a posed body."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from pytest import approx
from scipy.spatial.transform import Rotation

from calibration.solver.world_frame import select_floor_under_board
from fitting.model_files import load_body_model
from polarrig.geometry.camera import Rig
from polarrig.geometry.floor import find_floor_in_depth, sample_depth_points
from polarrig.geometry.raycast import cast_rays
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.geometry.vertical import estimate_up
from simulation.motion.actions import generate_action_clip
from simulation.motion.placement import place_clip_on_stage
from simulation.scene.room import build_room
from simulation.sensors.rig import build_phspd_rig

FLOOR = approx([0, 0, 1, 0], abs=0.003)
ROLLS_DEG = [(0, 0, 0), (0, 90, 0), (90, 90, 90), (-90, -90, -90), (180, 180, 180)]


@cache
def generate_joints(posture):
    """Return the joints of an action, or of a body that lies `supine`, `prone` or `partly`."""
    if posture == "partly":
        return np.r_[generate_joints("supine"), generate_joints("walking")[:5]]
    body, rng = load_body_model().with_shape(np.zeros(10)), np.random.default_rng(0)
    if posture in ("supine", "prone"):
        rotation = Rotation.from_euler("yz", [180 * (posture == "prone"), 150], degrees=True)
        joints = rotation.apply(body.joints - body.joints[0]) + np.array([0, 0, 0.12])
        return joints + rng.normal(0, 0.005, (20, 24, 3))
    motion = place_clip_on_stage(generate_action_clip(posture, rng), body, 1, rng)
    return body.with_pose(motion.poses[::8], motion.translations[::8]).joints


@cache
def render_room(rolls_deg):
    """Return each depth camera and its image, after rolling it about its optical axis."""
    room, depths_m = build_room(), []
    cameras = build_phspd_rig().get_cameras_of_kind("depth")
    for camera, roll_deg in zip(cameras, rolls_deg, strict=True):
        roll = make_rigid_transform(np.radians([0, 0, roll_deg]), np.zeros(3))
        rolled_camera = replace(camera, camera_from_world=roll @ camera.camera_from_world)
        hits = cast_rays(rolled_camera, room.vertices, room.faces)
        depths_m.append((rolled_camera, hits.pad_to_image(np.where(hits.mask, hits.depth, 0))))
    return depths_m


def sample_board_centers():
    return np.random.default_rng(0).uniform([-1, -1.5, 0.7], [1, 0.5, 1.9], (40, 3))


@pytest.mark.parametrize("rolls_deg", ROLLS_DEG)
def test_floor_is_found_however_the_cameras_are_mounted(rolls_deg):
    depths_m = render_room(rolls_deg)
    rig = Rig(tuple(camera for camera, _ in depths_m))
    assert find_floor_in_depth(rig, depths_m, generate_joints("walking")) == FLOOR
    points = sample_depth_points(depths_m)
    assert select_floor_under_board(points, rig, sample_board_centers()) == FLOOR


@pytest.mark.parametrize("posture", ["greeting", "reading", "supine", "prone", "partly"])
@pytest.mark.parametrize("y_m", [0, 2.7])
def test_floor_is_found_in_any_posture_and_beside_a_wall(posture, y_m):
    joints = generate_joints(posture)
    joints = joints + np.array([0, max(y_m - joints[..., 1].max(), 0), 0])
    assert find_floor_in_depth(build_phspd_rig(), render_room((90, 90, 90)), joints) == FLOOR


def test_wall_is_not_the_floor_if_the_floor_is_not_visible():
    depths_m = [
        (camera, depth_m * (sample_world_z(camera, depth_m) > 0.3))
        for camera, depth_m in render_room((0, 0, 0))
    ]
    for posture in ("walking", "greeting", "reading"):
        assert find_floor_in_depth(build_phspd_rig(), depths_m, generate_joints(posture)) is None


def sample_world_z(camera, depth_m):
    return depth_m * (camera.pixel_rays @ camera.world_from_camera[2, :3]) + camera.position[2]


def test_operator_distinguishes_the_floor_from_a_low_ceiling():
    rng = np.random.default_rng(0)
    floor = rng.uniform([-3, -3, 0], [3, 3, 0], (3000, 3))
    room = np.r_[floor, floor + np.array([0, 0, 2.6])]
    # The cameras and the board are midway between the floor and the ceiling.
    camera_from_world = make_rigid_transform(np.eye(3), [0, 2.5, -1.3])
    rig = Rig((replace(build_phspd_rig()["depth1"], camera_from_world=camera_from_world),))
    operator = rng.uniform([-0.2, -0.1, 0], [0.2, 0.1, 1.7], (400, 3))
    assert select_floor_under_board(room, rig, sample_board_centers()) is None
    assert select_floor_under_board(np.r_[room, operator], rig, sample_board_centers()) == FLOOR


@pytest.mark.parametrize("posture", ["walking", "jumping", "reading", "supine", "prone", "partly"])
def test_up_is_estimated_from_the_person_alone(posture):
    joints, cameras = generate_joints(posture), build_phspd_rig(color_only=True).cameras
    assert estimate_up(joints, cameras).tolist() == [0, 0, 1]

    old_from_new = make_rigid_transform(cameras[0].world_from_camera[:3, :3], np.zeros(3))
    cameras = [
        replace(camera, camera_from_world=camera.camera_from_world @ old_from_new)
        for camera in cameras
    ]
    up = estimate_up(joints @ old_from_new[:3, :3], cameras)
    assert up @ old_from_new[2, :3] > np.cos(np.radians(6))


def test_calibrated_floor_is_used_unless_it_is_the_ceiling():
    joints, cameras = generate_joints("walking"), build_phspd_rig().cameras
    tilted_floor = np.array([0, np.sin(0.05), np.cos(0.05), 0])
    assert estimate_up(joints, cameras, tilted_floor) == approx(tilted_floor[:3])
    assert estimate_up(joints, cameras, np.array([0.0, 0, -1, 3])).tolist() == [0, 0, 1]
