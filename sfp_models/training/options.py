"""The options of a training run that are not part of its recipe."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from polarrig.errors import PolarrigError
from sfp_models.recipes import STAGES, StageName


@dataclass(frozen=True)
class Options:
    """The time budget, stages, initial weights and resources of `train`."""

    minutes: float | None = None
    """The training time of each stage, which replaces the recipe's epochs."""
    seed: int = 0
    stages: Sequence[StageName] = STAGES
    start_from: Path | None = None
    """A run whose weights initialize this one, as when fine-tuning from simulated to real data."""
    normals_from: Path | None = None
    """A run whose stage 1 is copied unchanged, so that only stage 2 is trained."""
    every: int = 1
    """The stride between the frames that are used."""
    body_model: Path | None = None
    """The file or directory of the dataset's body model, or None for the bundled model."""
    cache: Path | None = None
    """A directory that keeps the cached frames. By default they are deleted when the run ends."""
    workers: int | None = None
    """The number of processes that load samples. The default is 0 on a CPU, up to 8 on a GPU."""
    mixed_precision: bool | None = None
    """Whether to use bfloat16. By default it is used where the hardware supports it."""
    clock: Callable[[], float] = time.monotonic
    """Measures `minutes`, in seconds. Benchmarks on a shared machine pass `time.process_time`."""

    @classmethod
    def from_total_minutes(
        cls, total_minutes: float | None, stage: StageName | None = None, **options: Any
    ) -> Self:
        """Create options that divide a total time equally among the stages to train.

        Args:
            total_minutes: The training time of all stages together, as in `--minutes`. None uses
                the recipe's epochs.
            stage: The only stage to train. None selects both, or only "body" with `normals_from`.
            **options: Any fields other than `minutes` and `stages`.

        Raises:
            PolarrigError: If `total_minutes` is NaN.
        """
        if total_minutes is not None and math.isnan(total_minutes):
            raise PolarrigError("--minutes is not a number. Pass a positive number, such as 20.")
        if stage is None and options.get("normals_from"):
            stage = "body"
        stages = (stage,) if stage else STAGES
        minutes = None if total_minutes is None else total_minutes / len(stages)
        return cls(minutes=minutes, stages=stages, **options)
