"""False alarms of the camera check on varied simulated takes, half of them of a lying subject."""

import shutil
import sys
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from annotate.parallel.workers import WorkerPool
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.stages.camera_check import check_cameras
from annotate.pipeline.stages.people_scan import PEOPLE_SCAN
from annotate.pipeline.stages.subject_detection import SUBJECT_DETECTION
from benchmarks.common import CACHE_DIRECTORY, print_metric
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.motion.actions import ACTION_GROUPS, generate_action_sequence
from simulation.simulate import simulate

SEEDS = range(200, 250)
"""The test of a repair was tuned on seeds below 200."""
FRAME_COUNT, FPS = 10, 5
RIG_CONDITIONS = tuple(
    Conditions.model_validate({"scale": 0.35, "fps": FPS, "skeletons": False} | options)
    for options in (
        {},
        {"color_only": True},
        {"kinects": 2},
        {"chair": True, "bystander": True},
        {
            "color_only": True,
            "kinects": 4,
            "calibration_error_m": 0.01,
            "calibration_error_deg": 0.15,
        },
    )
)


def write_motion(path: Path, rng: np.random.Generator, *, is_lying: bool) -> None:
    """Write built-in actions as an AMASS file. A lying subject is face up, down or sideways."""
    actions = rng.permutation(ACTION_GROUPS[rng.integers(1, len(ACTION_GROUPS) + 1)]).tolist()
    clip = generate_action_sequence(actions[:2], (FRAME_COUNT + 2) / FPS, rng)
    if is_lying:
        angles_deg = [90 * rng.integers(4), 90]
        clip = clip.apply_rotation(Rotation.from_euler("zy", angles_deg, degrees=True))
    rate_hz = 1 / np.diff(clip.times_s).mean()
    np.savez(path, poses=clip.poses, trans=0 * clip.root_trajectory, mocap_framerate=rate_hz)


def detect_simulated_take(seed: int) -> AnnotationRun:
    """Simulate a take unless it is cached, and detect its subject, who lies if `seed` is even."""
    directory = CACHE_DIRECTORY / "camera_check" / str(seed)
    if not (directory / "complete").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        motion_path = directory / "motion.npz"
        write_motion(motion_path, np.random.default_rng(seed), is_lying=seed % 2 == 0)
        simulate(
            directory / "study",
            frames=FRAME_COUNT,
            seed=seed,
            motions=[motion_path],
            conditions=RIG_CONDITIONS[seed % len(RIG_CONDITIONS)],
        )
        with Study.open(directory / "study").editing() as settings:
            settings["annotate"] = {"moved_cameras": "repair"}  # The most permissive policy.
        (directory / "complete").touch()
    with WorkerPool(1) as pool:
        run = AnnotationRun(Study.open(directory / "study"), (), pool)
        for stage in (PEOPLE_SCAN, SUBJECT_DETECTION):
            stage.process_takes(run)
    return run


def main() -> None:
    repair_count = refusal_count = warning_count = 0
    for seed in SEEDS:
        run = detect_simulated_take(seed)
        refusals, warnings = list(run.result.failed.values()), []
        for findings in map(check_cameras, run.pending_takes):
            refusals, warnings = findings.refusals, findings.warnings
            if findings.repair:
                repair_count += 1
                print(seed, "repairs", findings.repair.cameras, file=sys.stderr)
        refusal_count += bool(refusals)
        warning_count += bool(warnings)
        for message in (*refusals, *warnings):
            print(seed, message, file=sys.stderr)
    print_metric("Takes with a false repair", f"{repair_count} of {len(SEEDS)}", "0")
    print_metric("Takes refused", f"{refusal_count} of {len(SEEDS)}", "0")
    print_metric("Takes with a warning about a camera", f"{warning_count} of {len(SEEDS)}")


if __name__ == "__main__":
    main()
