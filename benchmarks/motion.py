"""The motion formats, as Blender and OpenSim read them.

POLARRIG_CONSUMER_PYTHON=env/bin/python python -m benchmarks.motion [STUDY]

That environment needs `pip install bpy opensim`. The default study is a simulated one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import ezc3d
import numpy as np
from scipy.spatial import KDTree

from annotate.export.armature import JOINT_NAMES
from annotate.export.run import export
from annotate.export.timing import compute_relative_times_s
from annotate.labels import Labels, load_labels
from annotate.run import annotate
from benchmarks.common import CACHE_DIRECTORY, get_real_data_directory, print_metric
from fitting.model_files import load_body_model
from polarrig.geometry.transforms import normalize_vectors
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from simulation.conditions import Conditions
from simulation.simulate import simulate

DIRECTORY = (CACHE_DIRECTORY / "motion").resolve()
_HINGES = {"knee_angle": ("Hip", "Knee", "Ankle"), "elbow_flex": ("Shoulder", "Elbow", "Wrist")}


def get_study() -> Study:
    """Return the command line's study, or a cached one of a basketball shot. Its world has Z up."""
    if sys.argv[1:]:
        return Study.open(sys.argv[1])
    if not (root := DIRECTORY / "study").exists():
        motions = [get_real_data_directory() / "cmu/bvh/06_14.bvh"]
        simulate(root, frames=45, motions=motions, conditions=Conditions(scale=0.4))
    assert not annotate(root, workers=1).failed
    return Study.open(root)


def run_consumer(consumer: str, take: str, labels: Labels) -> dict[str, FloatArray]:
    """Return the arrays that `motion_consumers.py` reads from the exported `take`."""
    script, stem = Path(__file__).with_name("motion_consumers.py").resolve(), DIRECTORY / take
    times_s = compute_relative_times_s(labels.times_ns).tolist()
    subprocess.run(
        [os.environ["POLARRIG_CONSUMER_PYTHON"], "-P", script, consumer, stem],
        input=json.dumps({"joint_names": JOINT_NAMES, "times_s": times_s}).encode(),
        stdout=subprocess.DEVNULL,
        cwd=f"{stem}_opensim",
        check=True,
    )
    return dict(np.load(f"{stem}.{consumer}.npz"))


def compute_flexion_deg(joints: FloatArray, names: list[str]) -> FloatArray:
    """Return the angle between the two bones that the three joints `names` span."""
    bones = normalize_vectors(np.diff(joints[:, list(map(JOINT_NAMES.index, names))], axis=1))
    return np.degrees(np.arccos(np.vecdot(bones[:, 0], bones[:, 1])))


def main() -> None:
    if "POLARRIG_CONSUMER_PYTHON" not in os.environ:
        print("Skipped: set POLARRIG_CONSUMER_PYTHON to a Python that has bpy and opensim.")
        return
    study = get_study()
    take = study.take_names()[0]
    labels = load_labels(study, take)
    for name in ("gltf", "bvh", "trc", "c3d", "opensim"):
        assert not export(study, DIRECTORY, name, takes=[take], include_flagged=True).failed
    blender, opensim = (run_consumer(name, take, labels) for name in ("blender", "opensim"))
    c3d_points_mm = ezc3d.c3d(f"{DIRECTORY / take}.c3d")["data"]["points"]

    def convert_from_blender(points: FloatArray) -> FloatArray:
        return points[..., [1, 0, 2]] * (-1, 1, 1)

    joints_by_reader = {
        **{f"{name} in Blender": convert_from_blender(blender[name]) for name in ("gltf", "bvh")},
        "trc in OpenSim": opensim["trc"][..., [2, 0, 1]],
        "c3d in ezc3d": c3d_points_mm[[2, 0, 1], : len(JOINT_NAMES)].T / 1000,
    }
    for name, joints in joints_by_reader.items():
        error_m = np.linalg.norm(joints - labels.joints, axis=-1)[labels.labelled].max()
        print_metric(f"{name}, largest joint error", f"{1000 * error_m:.4f} mm", "1 mm")
    body = load_body_model(study.settings.body_model, labels.gender).with_shape(labels.betas)
    last = np.flatnonzero(labels.labelled)[-1]
    vertices = body.with_pose(labels.poses[last], labels.translations[last]).vertices
    error_m = KDTree(vertices).query(convert_from_blender(blender["vertices"]))[0].max()
    print_metric("gltf in Blender, largest vertex error", f"{1000 * error_m:.4f} mm")
    rms_mm = 1000 * opensim["marker_error_RMS"]
    print_metric("Inverse kinematics, RMS marker error", f"{rms_mm.mean():.1f} mm", "20 mm")
    for coordinate, parts in _HINGES.items():
        errors_deg = [
            opensim[f"{coordinate}_{side.lower()}"]
            - compute_flexion_deg(labels.joints[labels.labelled], [side + part for part in parts])
            for side in "LR"
        ]
        value = f"{np.abs(errors_deg).mean():.1f} degrees"
        print_metric(f"{coordinate} against the angle between the labels' bones", value)


if __name__ == "__main__":
    main()
