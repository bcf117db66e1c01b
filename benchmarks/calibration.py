"""Calibration of the simulated rig against ground truth, and correction of displaced cameras."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from annotate.labels import load_labels
from annotate.pipeline.camera_observations import collect_camera_observations
from annotate.run import annotate
from annotate.storage.takes import TakeHandle
from benchmarks.common import list_cmu_motions, print_metric
from calibration.moved import find_move, measure_pose_change
from calibration.solver.twists import apply_twist
from calibration.workflows import calibrate_study
from polarrig.geometry.camera import Rig, transform_cameras
from polarrig.geometry.transforms import (
    align_points,
    normalize_vectors,
    transform_points,
)
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from simulation.board import simulate_board
from simulation.conditions import Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth

SEEDS = (1, 2, 3)
PERTURBED_CAMERAS: dict[str, list[tuple[str, ...]]] = {
    "Kinect": [(f"depth{number}", f"color{number}") for number in (1, 2, 3)],
    "polarization camera": [("polar",)] * 3,
    "colour camera alone": [(f"color{number}",) for number in (1, 2, 3)],
}
"""For each scenario, the cameras that are perturbed together in each repetition."""
TARGETS = {
    "position, mm": "3",
    "direction, degrees": "0.1",
    "direction of depth cameras, degrees": "0.2",
    "depth offset, mm": "2",
    "label error, calibrated, mm": "within 1 of the above",
}


def align_rig(reference: Rig, rig: Rig) -> tuple[Rig, FloatArray]:
    """Rigidly align the camera positions of `rig` to those of `reference`.

    Returns:
        The aligned rig, and `reference_from_rig`, shape (4, 4).
    """
    positions = np.array([camera.position for camera in rig])
    reference_positions = np.array([reference[camera.name].position for camera in rig])
    reference_from_rig = align_points(positions, reference_positions)
    return replace(rig, cameras=transform_cameras(rig, reference_from_rig)), reference_from_rig


def compute_camera_errors(true_rig: Rig, rig: Rig) -> dict[str, float]:
    """Return the worst camera's errors after alignment, and the errors of the world frame."""
    rig, true_from_calibrated = align_rig(true_rig, rig)
    position_mm, direction_deg, depth_direction_deg, depth_offset_mm = [], [], [], []
    for camera in rig:
        true_camera = true_rig[camera.name]
        position_mm.append(1000 * float(np.linalg.norm(camera.position - true_camera.position)))
        rotation_deg = measure_pose_change(true_rig, rig, camera.name)[0]
        if camera.kind == "depth":
            depth_direction_deg.append(rotation_deg)
            depth_offset_mm.append(1000 * abs(camera.depth_offset_m - true_camera.depth_offset_m))
        else:
            direction_deg.append(rotation_deg)
    return {
        "position, mm": max(position_mm),
        "direction, degrees": max(direction_deg),
        "direction of depth cameras, degrees": max(depth_direction_deg),
        "depth offset, mm": max(depth_offset_mm),
        "floor height, mm": 1000 * abs(true_from_calibrated[2, 3]),
        "up direction, degrees": np.degrees(np.arccos(true_from_calibrated[2, 2])),
    }


def measure_label_error_mm(study: Study, take: str, rig: Rig) -> float:
    """Annotate a take with `rig` as its calibration, and return the mean joint error."""
    with study.editing() as settings:
        settings["take_calibrations"] = {take: study.add_calibration(rig, make_default=False)}
    result = annotate(study, relearn=True, workers=1)
    assert not result.failed and not result.notes, result
    truth, labels = load_truth(study, take), load_labels(study, take)
    _, true_from_calibrated = align_rig(truth.rig, rig)
    joints = transform_points(true_from_calibrated, labels.joints)
    return 1000 * np.nanmean(np.linalg.norm(joints - truth.body().joints, axis=-1))


def perturb_cameras(
    rig: Rig, names: Sequence[str], rng: np.random.Generator, degrees: float = 1
) -> Rig:
    """Rotate the named cameras together, about a random axis through the first of them."""
    rotation_vector = np.radians(degrees) * normalize_vectors(rng.normal(size=3))
    return apply_twist(rig, tuple(names), np.r_[-rotation_vector, 0, 0, 0])


def measure_correction_errors(
    study: Study, take: str, rig: Rig, rng: np.random.Generator
) -> dict[str, FloatArray]:
    """Perturb cameras, and measure the error that remains after the automatic correction.

    Returns:
        For each scenario, degrees and millimetres, shape (repetitions, 2). A row is NaN if no
        correction was made.
    """
    true_rig, _ = align_rig(rig, load_truth(study, take).rig)
    observations = collect_camera_observations(TakeHandle.from_study(study, take))
    errors_by_scenario = {}
    for scenario, camera_groups in PERTURBED_CAMERAS.items():
        errors = np.full((len(camera_groups), 2), np.nan)
        for row, names in enumerate(camera_groups):
            displacement = find_move(
                perturb_cameras(rig, names, rng), observations.keypoints, observations.depths_m
            )
            if displacement and displacement.is_certain and names[0] in displacement.cameras:
                changes = [measure_pose_change(true_rig, displacement.rig, name) for name in names]
                errors[row] = np.max(changes, axis=0)
        errors_by_scenario[scenario] = errors * (1, 1000)
    return errors_by_scenario


def run_trial(seed: int, directory: Path) -> tuple[dict[str, float], dict[str, FloatArray]]:
    """Simulate and calibrate one study, and return its metrics and correction errors."""
    start_s = time.process_time()
    true_rig = simulate_board(directory, seed=seed)
    study, simulation_end_s = Study.open(directory), time.process_time()
    rig = calibrate_study(study).rig
    metrics = compute_camera_errors(true_rig, rig)
    metrics["CPU to calibrate, s"] = time.process_time() - simulation_end_s
    metrics["CPU to simulate the board, s"] = simulation_end_s - start_s
    motion, conditions = list_cmu_motions("test")[seed], Conditions(fps=15)
    (take,) = simulate(directory, frames=40, seed=seed, motions=[motion], conditions=conditions)
    study = Study.open(directory)
    metrics["label error, true cameras, mm"] = measure_label_error_mm(study, take, true_rig)
    metrics["label error, calibrated, mm"] = measure_label_error_mm(study, take, rig)
    return metrics, measure_correction_errors(study, take, rig, np.random.default_rng(seed))


def main() -> None:
    trials = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as directory:
            trials.append(run_trial(seed, Path(directory)))
    print(f"The worst camera in each of {len(SEEDS)} simulated studies")
    for name in trials[0][0]:
        values = ", ".join(f"{metrics[name]:.3g}" for metrics, _ in trials)
        print_metric(name, values, TARGETS.get(name, ""))
    print("After a perturbation of 1 degree: median and worst")
    for scenario in PERTURBED_CAMERAS:
        errors_deg, errors_mm = np.concatenate([errors[scenario] for _, errors in trials]).T
        corrected = f"{np.isfinite(errors_mm).sum()} of {len(errors_mm)}"
        degrees = f"{np.nanmedian(errors_deg):.2f}, {np.nanmax(errors_deg):.2f}"
        millimetres = f"{np.nanmedian(errors_mm):.1f}, {np.nanmax(errors_mm):.1f}"
        print_metric(f"{scenario}, found and corrected", corrected, "all")
        print_metric(f"{scenario}, degrees", degrees, "0.2")
        print_metric(f"{scenario}, mm at the subject", millimetres)


if __name__ == "__main__":
    main()
