"""Training throughput and utilization on a GPU, in the steady state between checkpoints.

    python -m benchmarks.sfp_gpu DATASET RECIPE [KEY=VALUE]...

DATASET is a set from `polarrig simulate --sfp-set`. The utilization is nvidia-smi's.
"""

import argparse
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import CACHE_DIRECTORY, print_metric
from sfp_models.recipes import STAGES, Recipe, StageName, build_recipe
from sfp_models.training import Options, train
from sfp_models.training.trainer import Trainer

WARMUP_STEP_COUNT = 16
MEASUREMENT_S = 3
UTILIZATION_COMMAND = (
    "nvidia-smi --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 200"
)


class MeasurementComplete(Exception):
    """Ends a training run after its throughput has been measured."""


def build_timed_step(name: str) -> Callable[..., Any]:
    """Wrap the trainer's step, so that it prints the throughput and then stops the run."""
    train_on_batch, step_count, start_s = Trainer._train_on_batch, 0, 0.0
    monitor: subprocess.Popen[str]

    def run_timed_step(trainer: Trainer, *arguments: Any) -> Any:
        nonlocal step_count, start_s, monitor
        loss = train_on_batch(trainer, *arguments)
        step_count += 1
        if step_count == WARMUP_STEP_COUNT:
            monitor = subprocess.Popen(
                UTILIZATION_COMMAND.split(), stdout=subprocess.PIPE, text=True
            )
            torch.cuda.synchronize()
            start_s = time.monotonic()
        elif step_count > WARMUP_STEP_COUNT and time.monotonic() - start_s > MEASUREMENT_S:
            torch.cuda.synchronize()
            batch_size, elapsed_s = trainer.schedule.batch, time.monotonic() - start_s
            monitor.terminate()
            utilization = np.array(monitor.communicate()[0].split(), float)[2:].mean()
            rate = (step_count - WARMUP_STEP_COUNT) * batch_size / elapsed_s
            print_metric(
                f"{name}, batch {batch_size}", f"{rate:,.0f} samples/s", f"{utilization:.0f}%"
            )
            # Stage 2 needs a stage 1 to load, but not an accurate one.
            path = trainer.run.get_best_checkpoint_path(trainer.task.stage)
            trainer.run.save_checkpoint(path, {"weights": trainer.task.network.state_dict()})
            raise MeasurementComplete
        return loss

    return run_timed_step


def benchmark_stage(dataset: Path, run_directory: Path, recipe: Recipe, stage: StageName) -> None:
    options = Options(minutes=60, stages=[stage], cache=CACHE_DIRECTORY / "sfp" / "cache")
    timed_step = build_timed_step(f"{recipe.name}, {stage}")
    with patch.object(Trainer, "_train_on_batch", timed_step), suppress(MeasurementComplete):
        train(dataset, run_directory, recipe, options, report=lambda line: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("recipe")
    parser.add_argument("assignments", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    recipe = build_recipe(arguments.recipe, arguments.assignments)
    with TemporaryDirectory() as directory:
        for stage in STAGES:
            benchmark_stage(arguments.dataset, Path(directory), recipe, stage)


if __name__ == "__main__":
    main()
