"""Rebuild the bundled shape-from-polarization run, sfp_models/data.

    POLARRIG_TEST_DATA=... python -m tools.build_pretrained WORKING_DIRECTORY

Repeating the command resumes it. sfp_models/data/MODEL_CARD.md describes the result.
"""

import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import list_cmu_motions
from sfp_models.checkpoints import RUN_INFO_FILE, TrainingRun, load_checkpoint
from sfp_models.datasets.frames import load_labelled_frames, select_split
from sfp_models.pretrained import PRETRAINED_DIRECTORY, WEIGHTS_SUFFIX, write_weights
from sfp_models.recipes import RECIPES, STAGES, StageName
from sfp_models.training import Options, train
from simulation.sfp_set import simulate_sfp_set


class TrainingSet(NamedTuple):
    """A realistic set at 128 px, with 25 frames of each subject."""

    seed: int
    """Never 0, so that the subjects of the default seed stay unseen."""
    subject_count: int
    clip_pattern: str = "*"
    """Selects the CMU clips by their file names."""


class TrainingRound(NamedTuple):
    """One schedule of one stage, which continues from that stage's previous round."""

    stage: StageName
    training_set: TrainingSet
    sample_count: int
    labels_until: float = 0


SETS = (
    TrainingSet(100, 240, "*.bvh"),
    TrainingSet(101, 400),
    TrainingSet(102, 160),
    TrainingSet(103, 500),
)
ROUNDS = (
    TrainingRound("normals", SETS[0], 23_696),
    TrainingRound("body", SETS[0], 6_752, labels_until=0.5),
    TrainingRound("normals", SETS[1], 19_200),
    TrainingRound("body", SETS[1], 21_104, labels_until=0.99),
    TrainingRound("normals", SETS[2], 16_064),
    TrainingRound("body", SETS[1], 10_992, labels_until=0.5),
    TrainingRound("normals", SETS[3], 116_544),
    TrainingRound("body", SETS[3], 63_920, labels_until=0.5),
)
RECIPE = RECIPES["default"].changed({"automatic": (), "rooms": 0.15})


def simulate_training_set(directory: Path, training_set: TrainingSet) -> Path:
    """Simulate `training_set` inside `directory` unless it exists, and return its path."""
    dataset = directory / f"set{training_set.seed}"
    if not dataset.exists():
        motions, test_motions = (
            [path for path in paths if path.match(training_set.clip_pattern)]
            for paths in (list_cmu_motions("train"), list_cmu_motions("test"))
        )
        simulate_sfp_set(
            dataset,
            subjects=training_set.subject_count,
            frames=25,
            size=128,
            seed=training_set.seed,
            motions=motions,
            test_motions=test_motions,
            realistic=True,
        )
    return dataset


def train_rounds(directory: Path) -> Path:
    """Train all `ROUNDS` inside `directory`, and return the last run, which has both stages."""
    latest_runs: dict[StageName, Path] = {}
    for index, (stage, training_set, sample_count, labels_until) in enumerate(ROUNDS):
        dataset = simulate_training_set(directory, training_set)
        frame_count = sum(map(len, select_split(load_labelled_frames(dataset), "train")))
        changes = {f"{stage}.epochs": sample_count / frame_count, "body.labels_until": labels_until}
        options = Options(
            stages=[stage],
            start_from=latest_runs.get(stage),
            normals_from=latest_runs["normals"] if stage == "body" else None,
        )
        latest_runs[stage] = directory / f"run{index}"
        train(
            dataset, latest_runs[stage], RECIPE.changed(changes | {"name": "pretrained"}), options
        )
    return latest_runs["body"]


def publish_run(run_directory: Path, output_directory: Path) -> None:
    """Copy a run's metadata, and its best weights as half-precision safetensors."""
    run = TrainingRun.open(run_directory)
    for stage in STAGES:
        checkpoint = load_checkpoint(run.get_best_checkpoint_path(stage))
        write_weights(output_directory / f"{stage}{WEIGHTS_SUFFIX}", checkpoint)
    shutil.copy(run_directory / RUN_INFO_FILE, output_directory)


def main() -> None:
    publish_run(train_rounds(Path(sys.argv[1])), PRETRAINED_DIRECTORY)


if __name__ == "__main__":
    main()
