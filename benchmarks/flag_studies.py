"""Simulated takes for measuring the quality flags: three rigs, three kinds of subject, and faults.

Each take is a study of its own, so that its subject's shape is estimated from that take alone.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
from scipy.spatial.transform import Rotation

from benchmarks.common import CACHE_DIRECTORY, list_cmu_motions
from benchmarks.faults import FAULT_KINDS, SensorFault, inject_faults
from fitting.model.body import BETA_COUNT
from fitting.model.motion import Motion
from fitting.model_files import load_body_model, save_smpl_npz
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.motion.clip import MotionClip
from simulation.motion.placement import place_clip_on_stage
from simulation.simulate import simulate

type Split = Literal["train", "test"]

RIGS = {
    "full": Conditions(scale=0.5, fps=15),
    "colour-only": Conditions(scale=0.5, fps=15, color_only=True),
    "one-Kinect": Conditions(scale=0.5, fps=15, kinects=1),
}
_SEEDS = {"train": 1400, "test": 3400}
_FRAME_COUNT, _FIRST_FAULT_FRAME = 32, 14
_SHORT_SCALE = 0.78
"""The size of a short subject relative to an adult, which gives about 1.33 m."""
TAKE_KINDS = ("lying", "short", "lying", *FAULT_KINDS)
"""An unusual subject with intact sensors, or an upright adult with one sensor fault."""


@dataclass(frozen=True)
class FlagTake:
    """One take of the benchmark."""

    split: Split
    rig: str
    """A key of `RIGS`."""
    index: int
    """Selects the kind, the motion and the seed."""

    @property
    def kind(self) -> str:
        return TAKE_KINDS[self.index % len(TAKE_KINDS)]

    def open_study(self) -> Study:
        """Return the take's study. The first call simulates and caches it."""
        directory = CACHE_DIRECTORY / "flags" / f"{self.split}-{self.rig}-{self.index}"
        if not directory.exists():
            staging_directory = directory.with_suffix(".unfinished")
            shutil.rmtree(staging_directory, ignore_errors=True)
            self._simulate_take(staging_directory)
            staging_directory.rename(directory)
        return Study.open(directory)

    def _simulate_take(self, directory: Path) -> None:
        seed = _SEEDS[self.split] + 100 * list(RIGS).index(self.rig) + self.index
        motions, rng = list_cmu_motions(self.split), np.random.default_rng(seed)
        body_model = None
        with ExitStack() as stack:
            if self.kind == "lying":
                lay_on_floor = partial(_lay_on_floor, rng.choice([0, 90, 180]), rng.uniform(0, 360))
                stack.enter_context(
                    patch("simulation.take_simulator.place_clip_on_stage", lay_on_floor)
                )
            elif self.kind == "short":
                body_model = save_scaled_model(_SHORT_SCALE)
                betas = rng.normal(scale=0.7, size=BETA_COUNT)
                stack.enter_context(
                    patch("simulation.scene.subject._sample_betas", return_value=betas)
                )
            else:
                stack.enter_context(inject_faults([[self._sample_fault(rng)]]))
            simulate(
                directory,
                frames=_FRAME_COUNT,
                seed=seed,
                motions=[motions[seed % len(motions)]],
                body_model=body_model,
                conditions=RIGS[self.rig],
            )
        with Study.open(directory).editing() as settings:
            settings["annotate"] = {"moved_cameras": "ignore"}

    def _sample_fault(self, rng: np.random.Generator) -> SensorFault:
        fault = SensorFault.sample_fault(self.kind, _FIRST_FAULT_FRAME, rng)
        if self.rig == "one-Kinect":
            return replace(fault, kinects=("kinect1",))
        if self.rig == "colour-only" and self.kind in ("late", "perturbed"):
            # If all cameras shared such a fault, no image would contradict the label.
            return replace(fault, kinects=fault.kinects[:2])
        return fault


def iterate_flag_takes(split: Split, repeat_count: int = 1) -> Iterator[FlagTake]:
    """Yield `repeat_count` takes of each kind on each rig."""
    for index in range(repeat_count * len(TAKE_KINDS)):
        for rig in RIGS:
            yield FlagTake(split, rig, index)


def save_scaled_model(scale: float) -> Path:
    """Save the bundled model at `scale` times its size, which no betas of its own produce."""
    model, path = load_body_model(), CACHE_DIRECTORY / "flags" / f"model-{scale}.npz"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        scaled = replace(
            model, template=scale * model.template, shape_dirs=scale * model.shape_dirs
        )
        save_smpl_npz(scaled, path)
    return path


def _lay_on_floor(roll_deg: float, yaw_deg: float, clip: MotionClip, *arguments: Any) -> Motion:
    """Place a clip with the body lying, and with half of the clip's joint rotations.

    With a `roll_deg` of 0 the body is on its back, and with 180 it is face down.
    """
    poses = clip.poses / 2
    poses[:, 0] = Rotation.from_euler("y", roll_deg, degrees=True).as_rotvec()
    clip = replace(clip, poses=poses, root_trajectory=np.zeros_like(clip.root_trajectory))
    motion = place_clip_on_stage(clip, *arguments)
    yaw = Rotation.from_euler("z", yaw_deg, degrees=True)
    motion.poses[:, 0] = (yaw * Rotation.from_rotvec(motion.poses[:, 0])).as_rotvec()
    return motion
