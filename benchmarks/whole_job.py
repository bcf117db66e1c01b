"""The whole job on the real take, from OpenPose files to a fitted body, beside Pose2Sim's.

    POLARRIG_POSE2SIM_PYTHON=env/bin/python python -m benchmarks.whole_job [speed] [long] [error]

That environment needs `pip install pose2sim`. The take has no ground truth, so the error is the
distance from the keypoints of a camera that was held out.
"""

import os
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from annotate.labels import load_labels
from annotate.pipeline.stages.subject_detection import load_keypoints
from benchmarks.commands import repeat_keypoints, repeat_videos
from benchmarks.common import (
    get_real_data_directory,
    measure_command,
    print_metric,
    run_selected_parts,
)
from benchmarks.real_take import JOINT_NAMES, read_pose2sim_joints
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.skeleton import Keypoint, SmplJoint
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray

PYTHON_VARIABLE = "POLARRIG_POSE2SIM_PYTHON"
_TRIANGULATION_STAGES = "personAssociation", "triangulation", "filtering"
_POSE2SIM_JOBS = {
    "to filtered points only": _TRIANGULATION_STAGES,
    "to joint angles, at its fastest": (*_TRIANGULATION_STAGES, "kinematics"),
    "with synchronization and its default model": (
        "synchronization",
        *_TRIANGULATION_STAGES,
        "defaultKinematics",
    ),
}
"""In this order, because later stages would read the keypoints that synchronization writes."""
_MIN_CONFIDENCE = 0.5
_POLARRIG_JOB = """
import pathlib, sys, polarrig
root = pathlib.Path(sys.argv[1])
study, calibration = root / "study", root / "calibration/rig.toml"
polarrig.import_videos(study, [root / "videos"], calibration, take="take", keypoints=root / "pose")
polarrig.annotate(study, workers=1)
polarrig.export(study, root / "export", "trc", include_flagged=True)
"""


def read_supplied_rig() -> Rig:
    return read_calibration(get_real_data_directory() / "pose2sim/calibration/Calib_qualisys.toml")


def create_project(
    directory: Path, held_out_view: int | None = None, repeat_count: int = 1
) -> Path:
    """Copy the take, repeated, into the layout that Pose2Sim expects, and return `directory`."""
    take_directory, rig = get_real_data_directory() / "pose2sim/balancing", read_supplied_rig()
    views = [view for view in range(len(rig.cameras)) if view != held_out_view]
    videos = sorted(take_directory.glob("videos/*"))
    (directory / "calibration").mkdir(parents=True)
    repeat_videos([videos[view] for view in views], repeat_count, directory / "videos")
    keypoints = repeat_keypoints(take_directory / "pose", repeat_count, directory / "pose")
    if held_out_view is not None:
        shutil.rmtree(sorted(keypoints.iterdir())[held_out_view])
    rig = replace(rig, cameras=tuple(rig.cameras[view] for view in views))
    (directory / "calibration/rig.toml").write_text(format_calibration_toml(rig))
    return directory


def run_polarrig_job(project: Path) -> float:
    """Import, annotate and export in one process, and return its CPU time in seconds."""
    return measure_command([sys.executable, "-c", _POLARRIG_JOB, project]).cpu_s


def run_pose2sim_job(project: Path, *stages: str) -> float:
    """Run Pose2Sim's `stages` in one process, and return its CPU time in seconds."""
    script = Path(__file__).with_name("pose2sim_job.py")
    return measure_command([os.environ[PYTHON_VARIABLE], "-P", script, project, *stages]).cpu_s


def benchmark_speed(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        project = create_project(Path(directory), repeat_count=repeat_count)
        polarrig_s = run_polarrig_job(project)
        print_metric(f"polarrig, the take {repeat_count} times, CPU", f"{polarrig_s:.1f} s")
        for name, stages in _POSE2SIM_JOBS.items():
            cpu_s = run_pose2sim_job(project, *stages)
            print_metric(f"Pose2Sim {name}", f"{cpu_s:.1f} s, {cpu_s / polarrig_s:.1f} times")


def compute_held_out_residuals_m(directory: Path, view: int, keypoints: FloatArray) -> FloatArray:
    """Return both programs' offsets from a held-out view's rays, shape (2, frames, joints, 3)."""
    project = create_project(directory / str(view), view)
    run_polarrig_job(project)
    run_pose2sim_job(project, *_TRIANGULATION_STAGES)
    labels = load_labels(Study.open(project / "study"), "take")
    joints = np.array(
        [
            labels.joints[:, [SmplJoint[name] for name in JOINT_NAMES]],
            read_pose2sim_joints(next(project.glob("pose-3d/*filt*.trc"))),
        ]
    )
    camera = read_supplied_rig().cameras[view]
    keypoints = keypoints[:, [Keypoint[name] for name in JOINT_NAMES]].astype(float)
    rays = camera.compute_world_rays(keypoints[..., :2])
    rays[(keypoints[..., 2] < _MIN_CONFIDENCE) | np.isnan(joints).any(axis=(0, 3))] = np.nan
    return np.cross(rays, np.cross(joints - camera.position, rays))


def benchmark_error() -> None:
    with tempfile.TemporaryDirectory() as directory:
        run_polarrig_job(project := create_project(Path(directory, "all")))
        views = load_keypoints(Study.open(project / "study"), "take").values()
        residuals_m = np.ma.masked_invalid(
            [compute_held_out_residuals_m(Path(directory), *each) for each in enumerate(views)]
        )
    # Each half of the frames is corrected by the constant offsets of the other half.
    halves = residuals_m.reshape(*residuals_m.shape[:2], 2, -1, *residuals_m.shape[3:])
    corrected_m = halves - halves.mean(axis=3, keepdims=True)[:, :, ::-1]
    for index, name in enumerate(("polarrig", "Pose2Sim")):
        errors_mm = (
            1000 * np.ma.sqrt(np.square(each[:, index]).sum(axis=-1)).mean()
            for each in (residuals_m, corrected_m)
        )
        value = "{:.1f} and {:.1f} mm".format(*errors_mm)
        print_metric(f"{name}: held-out error, as it is and less constant offsets", value)


if __name__ == "__main__":
    if PYTHON_VARIABLE in os.environ:
        run_selected_parts(
            {
                "speed": partial(benchmark_speed, repeat_count=1),
                "long": partial(benchmark_speed, repeat_count=10),
                "error": benchmark_error,
            }
        )
    else:
        print(f"Skipped: set {PYTHON_VARIABLE} to a Python that has pose2sim.")
