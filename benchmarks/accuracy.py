"""Label error on simulated takes, with an ablation of each annotation step.

    python -m benchmarks.accuracy [--frames N] [SUBSTRING]...

The subjects and the CMU motions were not used for tuning. The takes have the studio conditions
unless the name says field, and the keypoints are MediaPipe's own detections. With substrings, only
the configurations whose names contain one of them are run.
"""

import argparse
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from annotate.labels import load_labels
from annotate.pipeline.stages.body_shape import load_subject_model
from annotate.quality.scoring import FLAG_THRESHOLD, scores
from annotate.run import annotate
from benchmarks.common import CACHE_DIRECTORY, list_cmu_motions
from benchmarks.second_model import build_second_model
from fitting.model_files import save_smpl_npz
from polarrig.geometry.transforms import align_points, transform_points
from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from simulation.conditions import FIELD_CONDITIONS, Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth

_WRISTS = [SmplJoint.LEFT_WRIST, SmplJoint.RIGHT_WRIST]
COLOR_ONLY = {"kinect_joints": False, "surface": "none"}
PLAIN_FIT = COLOR_ONLY | {"bone_orientations": False, "shift_vectors": False}
# Each configuration has the name of a study and its `annotate` settings.
CONFIGURATIONS: dict[str, tuple[str, Mapping[str, object]]] = {
    "Default: the cloud": ("test", {}),
    "Default, field": ("field", {}),
    "Field, without depth biases": ("field", {"depth_biases": False}),
    "Field, colour only": ("field", COLOR_ONLY),
    "Without Kinect skeletons": ("test", {"kinect_joints": False}),
    "Without exposure times": ("test", {"exposure_times": False}),
    "Without a clothing offset": ("test", {"clothing": False}),
    "Without smoothing": ("test", {"smoothing": False}),
    "Detecting in every image": ("test", {"detect_every_s": 0}),
    "The paper's recipe": ("test", {"recipe": "zou2020"}),
    "Colour: plain fit": ("test", PLAIN_FIT),
    "Colour: bone orientations": ("test", PLAIN_FIT | {"bone_orientations": True}),
    "Colour: shift vectors": ("test", PLAIN_FIT | {"shift_vectors": True}),
    "Colour: both": ("test", COLOR_ONLY),
    "Colour: no face and hand networks": ("test", COLOR_ONLY | {"face_and_hands": False}),
    "Colour: both, and silhouettes": ("test", COLOR_ONLY | {"silhouettes": True}),
    "Colour: MuVS": ("test", PLAIN_FIT | {"reprojection": True, "silhouettes": True}),
    "A second body model": ("second", {}),
    "Built-in actions, chair and bystander": ("cluttered", {}),
}


@dataclass(frozen=True)
class LabelErrors:
    """Mean errors over the labelled frames of a study. `str` gives a row of the table."""

    joints_mm: float
    aligned_joints_mm: float
    vertices_mm: float
    labelled_fraction: float
    over_30_mm_fraction: float
    flagged_fraction: float
    head_deg: float
    wrists_deg: float

    def __str__(self) -> str:
        return (
            f"{self.joints_mm:8.1f}{self.aligned_joints_mm:9.1f}{self.vertices_mm:10.1f}"
            f"{self.labelled_fraction:10.1%}{self.over_30_mm_fraction:10.1%}"
            f"{self.flagged_fraction:9.1%}{self.head_deg:6.1f}{self.wrists_deg:8.1f}"
        )


def compute_label_errors(study: Study) -> LabelErrors:
    joints_mm, aligned_joints_mm, vertices_mm, frame_count = [], [], [], 0
    flagged_count, angles_deg = 0, []
    for take in study.take_names():
        labels, truth = load_labels(study, take), load_truth(study, take)
        model = load_subject_model(study, study.read_take_info(take).subject)
        body = model.with_shape(labels.betas)
        frame_count += len(labels.joints)
        flagged_count += int((scores(labels.evidence) >= FLAG_THRESHOLD).sum())
        for frame in np.flatnonzero(labels.labelled):
            true_body = truth.body(truth.frame_times_s[frame])
            joints, true_joints = labels.joints[frame], true_body.joints[0]
            procrustes = align_points(joints, true_joints, estimate_scale=True)
            aligned_joints = transform_points(procrustes, joints)
            posed = body.with_pose(labels.poses[frame], labels.translations[frame])
            rotations = posed.world_from_joint @ true_body.world_from_joint[0].mT
            angles_deg.append(np.degrees(Rotation.from_matrix(rotations).magnitude()))
            joints_mm.append(compute_mean_distance_mm(joints, true_joints))
            aligned_joints_mm.append(compute_mean_distance_mm(aligned_joints, true_joints))
            vertices_mm.append(compute_mean_distance_mm(posed.vertices, true_body.vertices[0]))
    return LabelErrors(
        joints_mm=float(np.mean(joints_mm)),
        aligned_joints_mm=float(np.mean(aligned_joints_mm)),
        vertices_mm=float(np.mean(vertices_mm)),
        labelled_fraction=len(joints_mm) / frame_count,
        over_30_mm_fraction=float(np.mean(np.greater(joints_mm, 30))),
        flagged_fraction=flagged_count / frame_count,
        head_deg=float(np.mean(angles_deg, axis=0)[SmplJoint.HEAD]),
        wrists_deg=float(np.mean(angles_deg, axis=0)[_WRISTS].mean()),
    )


def compute_mean_distance_mm(points: FloatArray, true_points: FloatArray) -> float:
    return 1000 * np.linalg.norm(points - true_points, axis=-1).mean()


def open_cached_study(name: str, frame_count: int = 200) -> tuple[Study, Path | None]:
    """Return the "test", "field", "second" or "cluttered" study, and any body model's path.

    The first call simulates the study.
    """
    directory, model_path = CACHE_DIRECTORY / f"accuracy-{name}-{frame_count}", None
    if name == "second":
        model_path = CACHE_DIRECTORY / "second_model.npz"
        save_smpl_npz(build_second_model(), model_path)
    if not (directory / "complete").exists():
        shutil.rmtree(directory, ignore_errors=True)
        motions = sorted(list_cmu_motions("test"), key=lambda path: path.stem)
        if name == "cluttered":
            conditions = Conditions(chair=True, bystander=True)
            simulate(directory, takes=3, frames=frame_count, seed=2029, conditions=conditions)
        elif name == "field":
            simulate(
                directory,
                subjects=6,
                takes=2,
                frames=frame_count,
                seed=2030,
                motions=motions,
                conditions=FIELD_CONDITIONS,
            )
        else:
            simulate(
                directory,
                subjects=6,
                frames=frame_count,
                seed=2028 if model_path else 2027,
                motions=motions,
                body_model=model_path,
            )
        (directory / "complete").touch()
    return Study.open(directory), model_path


def main(name_filters: Sequence[str], frame_count: int) -> None:
    print("Targets for the joints: 6 mm in the studio, and 10 mm in the field with 97% labelled.")
    print(f"{'':<40}  Joints  Aligned  Vertices  Labelled   Over 30  Flagged  Head  Wrists")
    for name, (study_name, annotate_settings) in CONFIGURATIONS.items():
        if name_filters and not any(substring in name for substring in name_filters):
            continue
        study, model_path = open_cached_study(study_name, frame_count)
        with study.editing() as settings:
            settings["annotate"] = annotate_settings
        if failed := annotate(study, body_model=model_path, relearn=True).failed:
            sys.exit(f"Annotation failed for {name!r}: {failed}")
        print(f"{name:<40}{compute_label_errors(study)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name_filters", nargs="*")
    parser.add_argument("--frames", dest="frame_count", type=int, default=200)
    main(**vars(parser.parse_args()))
