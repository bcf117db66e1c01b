"""`calibrate people` corrects the poses of RGB-D devices with their depth."""

from dataclasses import replace

import numpy as np

from annotate.consistency.matching import TrackedView
from annotate.consistency.time_offsets import POSE_PRIOR, ClockFit
from annotate.consistency.tracks import TRACKED_JOINTS
from annotate.self_calibration.depth import refine_poses_with_depth
from benchmarks.calibration import perturb_cameras
from calibration.moved import measure_pose_change
from calibration.people.bundle import KeypointObservations
from calibration.people.cross_validation import align_cameras
from fitting.model.markers import MARKER_SETS
from polarrig.geometry.camera import Rig, transform_cameras
from polarrig.geometry.transforms import make_rigid_transform, transform_points
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth


def test_depth_corrects_the_poses_the_scale_and_the_floor(tmp_path):
    conditions = Conditions(scale=0.25, fps=4, polarization=False, synchronized=True)
    (name,) = simulate(tmp_path, frames=6, seed=6, conditions=conditions)
    truth, rng = load_truth(tmp_path, name), np.random.default_rng(0)
    true_cameras = truth.rig.get_cameras_of_kind("color")
    joints = MARKER_SETS["mediapipe"].skinned_points.compute_positions(truth.body())
    joints = joints[:, None, TRACKED_JOINTS] + rng.normal(0, 0.012, (3, 25, 3))  # Biased by view.
    points = np.stack(
        [transform_points(c.camera_from_world, joints[:, i]) for i, c in enumerate(true_cameras)], 1
    )
    coordinates = points[..., :2] / points[..., 2:]
    observations = KeypointObservations(truth.frame_times_s, coordinates, 0 * coordinates)

    wrong_rig = perturb_cameras(Rig(true_cameras), ["color2"], rng, degrees=1.5)
    wrong_world = np.diag([1.06, 1.06, 1.06, 1]) @ make_rigid_transform([0.03, 0, 0], [0, 0, 0.05])
    cameras = transform_cameras(wrong_rig.cameras, wrong_world)
    factory_cameras = [replace(camera, camera_from_world=np.eye(4)) for camera in true_cameras]
    for color in true_cameras:
        depth = truth.rig.find_paired_camera(color)
        pose = depth.camera_from_world @ color.world_from_camera
        factory_cameras.append(replace(depth, camera_from_world=pose, depth_offset_m=0))
    fit = ClockFit([TrackedView(c, []) for c in cameras], cameras, observations, POSE_PRIOR)

    take = Study.open(tmp_path).take(name)
    rig = refine_poses_with_depth(take, Rig(tuple(factory_cameras)), fit, cameras).rig
    solved = rig.get_cameras_of_kind("color")
    aligned = Rig(align_cameras(observations, solved, true_cameras))
    for camera, expected in zip(solved, true_cameras, strict=True):
        rotation_deg, shift_m = measure_pose_change(truth.rig, aligned, camera.name)
        assert rotation_deg < 0.3 and shift_m < 0.015
        assert abs(camera.position[2] - expected.position[2]) < 0.01
