"""Annotation of real footage, against Pose2Sim's triangulation, which is not ground truth."""

import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from annotate.labels import Labels, load_labels
from annotate.pipeline.stages.subject_detection import detect_subject, plan_detection
from annotate.storage.takes import TakeHandle
from benchmarks.common import get_real_data_directory, print_metric, run_polarrig
from fitting.model_files import load_body_model
from fitting.optimization.measurements import BODY_DENSITY_KG_M3, compute_mass_kg
from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray

COMPARED_JOINTS = ("Shoulder", "Elbow", "Wrist", "Knee", "Ankle")
JOINT_NAMES = [f"{side}_{name.upper()}" for side in ("LEFT", "RIGHT") for name in COMPARED_JOINTS]
FRAME_COUNT, CAMERA_COUNT = 100, 4
_PLANTED_FRAMES = slice(12, 72)
"""The subject balances on the left foot."""


def read_pose2sim_joints(path: Path) -> FloatArray:
    """Read the left and then the right `COMPARED_JOINTS` of a TRC file, shape (frames, 10, 3)."""
    marker_names = path.read_text().splitlines()[3].split()[2:]
    table = np.genfromtxt(path, skip_header=5, delimiter="\t")
    positions = table[:, 2 : 2 + 3 * len(marker_names)].reshape(len(table), -1, 3)
    # Pose2Sim omits the frames at either end that it cannot triangulate.
    markers = np.full((FRAME_COUNT, len(marker_names), 3), np.nan)
    frames = table[:, 0].astype(int) - int(table[-1, 0] == FRAME_COUNT)  # It once counted from 1.
    markers[frames] = positions[..., [2, 0, 1]]  # Y up to Z up.
    return markers[
        :, [marker_names.index(side + name) for side in "LR" for name in COMPARED_JOINTS]
    ]


def compute_reference_distances_mm(labels: Labels, data_directory: Path) -> FloatArray:
    """Return the distances from the labelled joints to Pose2Sim's, shape (frames, 10)."""
    reference = read_pose2sim_joints(next(data_directory.glob("balancing/pose-3d/*.trc")))
    joints = labels.joints[:, [SmplJoint[name] for name in JOINT_NAMES]]
    return 1000 * np.linalg.norm(joints - reference, axis=-1)


def benchmark_accuracy(directory: Path) -> None:
    """Import and annotate the take once per configuration, each in a study under `directory`."""
    data_directory = get_real_data_directory() / "pose2sim"
    videos = sorted(data_directory.glob("balancing/videos/*.mp4"))
    calibration = "--calibration", data_directory / "calibration/Calib_qualisys.toml"
    for name, import_options, annotate_settings in (
        ("MediaPipe", (), {}),
        ("MediaPipe, silhouettes", (), {"silhouettes": True}),
        ("OpenPose", ("--keypoints", data_directory / "balancing/pose"), {}),
    ):
        study_path = directory / name
        run_polarrig("import", "videos", study_path, *videos, *calibration, *import_options)
        with Study.open(study_path).editing() as settings:
            settings["annotate"] = annotate_settings
        usage = run_polarrig("annotate", study_path)
        labels = load_labels(Study.open(study_path), "balancing")
        distances_mm = compute_reference_distances_mm(labels, data_directory)[labels.labelled]
        labelled = f"{len(distances_mm)} of {FRAME_COUNT}"
        worst_frame_mm = distances_mm.mean(axis=1).max()
        print_metric(f"{name}: frames labelled", labelled, "at least 98")
        print_metric(f"{name}: median distance", f"{np.median(distances_mm):.1f} mm", "at most 28")
        planted = labels.joints[_PLANTED_FRAMES, SmplJoint.LEFT_FOOT]
        drift_mm = 1000 * np.linalg.norm(planted - np.median(planted, axis=0), axis=1).max()
        volume_l = (
            1000 * compute_mass_kg(load_body_model().with_shape(labels.betas)) / BODY_DENSITY_KG_M3
        )
        print_metric(f"{name}: drift of the planted foot", f"{drift_mm:.1f} mm", "at most 5")
        print_metric(f"{name}: volume", f"{volume_l:.1f} litres", "all within 5%")
        print_metric(f"{name}: worst frame", f"{worst_frame_mm:.0f} mm", "no bystander")
        print_metric(f"{name}: the whole command, CPU", f"{usage.cpu_s:.1f} s")


def benchmark_detection(study: Study) -> None:
    cv2.setNumThreads(1)
    handle = TakeHandle.from_study(study, "balancing")
    job = plan_detection(handle, handle.split_into_chunks())[0]
    start_s = time.process_time()
    detect_subject(job)
    image_ms = 1000 * (time.process_time() - start_s) / (FRAME_COUNT * CAMERA_COUNT)
    print_metric("Decoding and detection, CPU per image", f"{image_ms:.1f} ms", "at most 30")


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        benchmark_accuracy(Path(directory))
        benchmark_detection(Study.open(Path(directory, "MediaPipe")))
    help_s = min(run_polarrig("--help").wall_s for _ in range(5))
    print_metric("polarrig --help", f"{help_s:.2f} s", "at most 0.3")


if __name__ == "__main__":
    main()
