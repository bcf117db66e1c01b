"""Simulated people who touch or pass each other, against the same motions performed alone."""

from pathlib import Path
from typing import Literal

import numpy as np

from annotate.acceptance import find_flagged_frames
from annotate.labels import list_labelled_names, load_labels
from annotate.run import annotate
from benchmarks.common import CACHE_DIRECTORY, print_metric
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth

type Interaction = Literal["handshake", "hug", "passing"]

FRAME_COUNT, FPS, SCALE = 30, 15, 0.5
CONTACT_FRAMES = slice(15, None)
"""The two approach each other during the first second."""
TEST_SEED = 11
"""No constant was chosen on this seed."""


def create_study(interaction: Interaction, seed: int, hidden_person: str = "none") -> Study:
    """Return the cached study of one take, simulating it first if necessary."""
    path = Path(CACHE_DIRECTORY, "people", f"{interaction}-{seed}-{hidden_person}")
    if not list(path.glob("takes/*/take.json")):
        values = {"interaction": interaction, "hidden_person": hidden_person}
        conditions = Conditions.from_dict(values | {"scale": SCALE, "fps": FPS}, "benchmark")
        simulate(path, frames=FRAME_COUNT, seed=seed, conditions=conditions)
    return Study.open(path)


def measure_person(study: Study, is_partner: bool) -> tuple[float, float, float]:
    """Return one true person's mean joint error in mm, and their labelled and flagged fractions."""
    (take,) = study.take_names()
    true_joints = load_truth(study, take, is_partner).body().joints
    errors_mm = {
        name: 1000 * np.linalg.norm(load_labels(study, name).joints - true_joints, axis=-1)
        for name in list_labelled_names(study, take)
    }
    name = min(errors_mm, key=lambda name: np.nanmedian(errors_mm[name]))
    labels = load_labels(study, name)
    is_labelled = labels.labelled[CONTACT_FRAMES]
    is_flagged = find_flagged_frames(study, name, labels)[CONTACT_FRAMES]
    error_mm = errors_mm[name][CONTACT_FRAMES][is_labelled].mean() if is_labelled.any() else np.nan
    return error_mm, is_labelled.mean(), is_flagged.mean()


def benchmark_interaction(interaction: Interaction, seed: int) -> None:
    together = create_study(interaction, seed)
    annotate(together, people="all", workers=1)
    for role, other_role in (("subject", "partner"), ("partner", "subject")):
        alone = create_study(interaction, seed, hidden_person=other_role)
        annotate(alone, workers=1)
        error_mm, labelled, flagged = measure_person(together, role == "partner")
        alone_mm, _, alone_flagged = measure_person(alone, role == "partner")
        print_metric(
            f"{interaction} {seed}, {role}: {labelled:.0%} labelled, {flagged:.0%} flagged "
            f"({alone_flagged:.0%} alone)",
            f"{error_mm:.1f} / {alone_mm:.1f} mm = {error_mm / alone_mm:.2f}",
            "at most 1.3",
        )


def main() -> None:
    interactions: tuple[Interaction, ...] = "handshake", "hug", "passing"
    for interaction in interactions:
        benchmark_interaction(interaction, TEST_SEED)


if __name__ == "__main__":
    main()
