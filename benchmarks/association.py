"""The cost of association and triangulation: its growth, and Pose2Sim's on the same keypoints.

The part `pose2sim` needs the package `pose2sim` on `PYTHONPATH`. It is no dependency of polarrig.
"""

import tempfile
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from annotate.detection.identities import link_identities
from annotate.run import annotate
from benchmarks.common import get_real_data_directory, print_metric, run_selected_parts
from benchmarks.keypoint_scenes import (
    FPS,
    build_camera_ring,
    build_walking_joints,
    project_people,
    track_keypoints,
)
from benchmarks.shelf import ANNOTATED_JOINTS
from polarrig.geometry.camera import Camera, Rig
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray
from simulation.conditions import Conditions
from simulation.simulate import simulate

_COMPARED_JOINTS = [Keypoint[joint.name] for joint in ANNOTATED_JOINTS]
_MAX_MATCH_DISTANCE_M, _POSE2SIM_MIN_CONFIDENCE, _POSE2SIM_MIN_AFFINITY = 0.3, 0.3, 0.2

type FramePeople = list[FloatArray]
"""For each frame, joints of shape (people, 25, 3)."""


def create_scene(
    camera_count: int, person_count: int, frame_count: int
) -> tuple[list[Camera], FloatArray, FloatArray]:
    """Return the cameras, keypoints and true joints of people who circle at several radii."""
    rng, cameras, joints = np.random.default_rng(0), build_camera_ring(camera_count), []
    for index in range(person_count):
        radius_m = 0.6 * np.sqrt(index + 0.5)
        angles = 2.4 * index + 0.4 * np.arange(frame_count) / FPS
        path = radius_m * np.column_stack([np.cos(angles), np.sin(angles)])
        joints.append(build_walking_joints(path, rng.uniform(0.9, 1.1)))
    return cameras, project_people(cameras, np.array(joints), rng), np.array(joints)


def run_polarrig_association(cameras: Sequence[Camera], keypoints: FloatArray) -> FramePeople:
    scan = track_keypoints(cameras, keypoints)
    link_identities(scan)
    return [scan.joints[rows] for rows in scan.rows_by_sample]


def run_pose2sim_association(cameras: Sequence[Camera], keypoints: FloatArray) -> FramePeople:
    """Call the functions of Pose2Sim's two stages with its defaults, without their JSON files."""
    common, association, triangulation = (
        import_module(f"Pose2Sim.{name}")
        for name in ("common", "personAssociation", "triangulation")
    )
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "rig.toml")).write_text(format_calibration_toml(Rig((*cameras,))))
        projections, calibration = common.computeP(path), common.retrieve_calib_params(path)
    people_by_frame = []
    for views in keypoints.swapaxes(0, 1).astype(float):
        detections = [people[people.any(axis=(1, 2))] for people in views]
        offsets = np.cumsum([0, *map(len, detections)])
        rows = [[person.ravel().tolist() for person in people] for people in detections]
        constraint = association.circular_constraint(offsets)
        affinity = association.compute_affinity(rows, calibration, offsets) * constraint
        affinity = association.matchSVT(affinity, offsets, constraint)
        affinity[affinity < _POSE2SIM_MIN_AFFINITY] = 0
        joints = []
        for indices in association.person_index_per_cam(affinity, offsets, 2):
            person = np.full((len(cameras), len(Keypoint), 3), np.nan)
            for view in np.flatnonzero(np.isfinite(indices)):
                person[view] = detections[view][int(indices[view])]
            person[person[..., 2] < _POSE2SIM_MIN_CONFIDENCE] = np.nan
            joints += [
                triangulation.triangulation_from_best_cameras({}, joint, joint, projections, {})[0]
                for joint in person.transpose(1, 2, 0)
            ]
        people_by_frame.append(np.reshape([j[:3] for j in joints], (-1, len(Keypoint), 3)))
    return people_by_frame


def measure_errors_m(people_by_frame: FramePeople, truth: FloatArray) -> FloatArray:
    """Return the nearest person's errors for `truth` (people, frames, 12, 3), NaN if lacking."""
    errors_m = np.full(truth.shape[:-1], np.nan)
    for frame, people in enumerate(people_by_frame):
        distances_m = np.linalg.norm(truth[:, frame, None] - people[:, _COMPARED_JOINTS], axis=-1)
        for actor, candidates_m in enumerate(distances_m if len(people) else ()):
            costs_m = np.fmin(candidates_m, 2 * _MAX_MATCH_DISTANCE_M).mean(axis=1)
            if costs_m.min() < _MAX_MATCH_DISTANCE_M:
                errors_m[actor, frame] = candidates_m[costs_m.argmin()]
    return errors_m[np.isfinite(truth[..., 0])]


def _time_association(
    associate: Callable[[Sequence[Camera], FloatArray], FramePeople],
    cameras: Sequence[Camera],
    keypoints: FloatArray,
) -> tuple[FramePeople, float]:
    associate(cameras, keypoints[:, :1])  # Loads the modules and the compiled code.
    start_s = time.process_time()
    return associate(cameras, keypoints), time.process_time() - start_s


def _format_result(cpu_s: float, mean_error_m: float, errors_m: FloatArray) -> str:
    return f"{cpu_s:.2f} s, {1000 * mean_error_m:.1f} mm, {np.isfinite(errors_m).mean():.1%}"


def benchmark_growth() -> None:
    for camera_count, person_count in ((4, 1), (16, 1), (40, 1), (4, 10), (16, 10)):
        cameras, keypoints, truth = create_scene(camera_count, person_count, 100)
        people, cpu_s = _time_association(run_polarrig_association, cameras, keypoints)
        errors_m = measure_errors_m(people, truth[:, :, _COMPARED_JOINTS])
        print_metric(
            f"100 frames, {camera_count} cameras, {person_count} people: CPU",
            _format_result(cpu_s, np.nanmean(errors_m), errors_m),
            "ten times either: at most 15 times",
        )


def benchmark_kinects() -> None:
    for kinect_count in (3, 12):  # The first run includes loading the networks.
        with tempfile.TemporaryDirectory() as directory:
            simulate(directory, frames=20, conditions=Conditions(kinects=kinect_count, scale=0.4))
            start_s = time.process_time()
            counts = annotate(directory, workers=1).counts.values()
            cpu_s, labelled_count = (
                time.process_time() - start_s,
                sum(c.labelled_count for c in counts),
            )
        print_metric(
            f"annotate, {kinect_count} Kinects: CPU", f"{cpu_s:.1f} s, {labelled_count} labels"
        )


def benchmark_pose2sim() -> None:
    if not find_spec("Pose2Sim"):
        print_metric("Pose2Sim", "not installed")
        return
    directory = get_real_data_directory() / "shelf"
    shelf_cameras = list(read_calibration(directory / "calibration.toml"))
    cameras, keypoints, joints = create_scene(8, 4, 25)
    with np.load(directory / "shelf.npz") as shelf:
        scenes = {
            "Shelf": (shelf_cameras, shelf["keypoints"], shelf["truth"]),
            "8 cameras, 4 people": (cameras, keypoints, joints[:, :, _COMPARED_JOINTS]),
        }
    for scene, (cameras, keypoints, truth) in scenes.items():
        results = [
            _time_association(associate, cameras, keypoints)
            for associate in (run_polarrig_association, run_pose2sim_association)
        ]
        errors_m = np.array([measure_errors_m(people, truth) for people, _ in results])
        is_shared = np.isfinite(errors_m).all(axis=0)
        for name, (_, cpu_s), each_m in zip(
            ("polarrig", "Pose2Sim"), results, errors_m, strict=True
        ):
            print_metric(
                f"{scene}, {name}: CPU, mean error, joints found",
                _format_result(cpu_s, each_m[is_shared].mean(), each_m),
            )


if __name__ == "__main__":
    run_selected_parts(
        {"growth": benchmark_growth, "pose2sim": benchmark_pose2sim, "kinects": benchmark_kinects}
    )
