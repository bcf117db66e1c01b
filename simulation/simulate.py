"""`polarrig simulate`: creation of simulated takes, with ground truth, in a study."""

import logging
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.study import Study
from polarrig.utils.progress import show_progress_bar
from simulation.conditions import DEFAULT_CONDITIONS, Conditions
from simulation.motion.files import read_motion
from simulation.scene.field_subject import add_unmodelled_shape, loosen_clothing
from simulation.scene.subject import SimulatedSubject, generate_subject
from simulation.sensors.rig import add_calibration_errors, build_studio_rig
from simulation.take_simulator import TakeIdentifier, TakeSimulator

logger = logging.getLogger(__name__)

MAX_SUBJECTS, MAX_TAKES, MAX_SECONDS = 99, 99, 600

_PHSPD_SUBJECT_COUNT = 12
_FEMALE_SUBJECT_NUMBERS = (1, 7, 10)  # PHSPD's loaders assume this of subjects 1 to 12.


def simulate(
    study_path: Path | str,
    *,
    subjects: int = 1,
    takes: int = 1,
    frames: int = 90,
    seed: int = 0,
    motions: Sequence[Path | str] = (),
    body_model: Path | str | None = None,
    conditions: Conditions = DEFAULT_CONDITIONS,
    calibration: str | None = None,
) -> list[str]:
    """Add simulated takes to a study. The same arguments give the same images.

    Args:
        study_path: The study's directory. The study is created if it does not exist.
        subjects: The number of subjects, from 1 to 99.
        takes: The number of takes per subject, from 1 to 99.
        frames: The number of frames per take, which may last up to 600 s.
        seed: The random seed, 0 or more.
        motions: BVH or AMASS files, which the takes use cyclically. If there are none, the takes
            use the built-in actions.
        body_model: The path of the subjects' body model, or None for the bundled one.
        conditions: The rig, the scene content and the error sources.
        calibration: The name of the study's calibration that the takes refer to. By default, a
            calibration with the errors of `conditions` is added to the study.

    Returns:
        The names of the new takes.

    Raises:
        PolarrigError: A count is out of range, a motion or model file is unusable, or the study
            already has takes of one of the subjects.
    """
    max_frames = int(MAX_SECONDS * conditions.fps)
    limits = (subjects, MAX_SUBJECTS), (takes, MAX_TAKES), (frames, max_frames)
    if seed < 0 or not all(1 <= count <= maximum for count, maximum in limits):
        raise PolarrigError(
            f"Cannot simulate {subjects=}, {takes=}, {frames=}, {seed=}; expected 1 to "
            f"{MAX_SUBJECTS} subjects, 1 to {MAX_TAKES} takes, 1 to {max_frames} frames and a "
            "seed of 0 or more."
        )
    named_clips = [(Path(path).stem, read_motion(path)) for path in motions]
    model_path = None if body_model is None else Path(body_model).expanduser()
    subjects_by_number = {
        number: _generate_numbered_subject(number, seed, model_path, conditions)
        for number in range(1, subjects + 1)
    }
    identifiers = [TakeIdentifier(*pair) for pair in product(subjects_by_number, range(takes))]
    study = Study.open_or_create(study_path)
    _require_new_subjects(study, identifiers)

    rng = np.random.default_rng(seed)
    rig = build_studio_rig(conditions, rng)
    calibration = calibration or study.add_calibration(
        add_calibration_errors(rig, rng, conditions),
        make_default=study.settings.calibration is None,
    )
    simulator = TakeSimulator(study, rig, calibration, conditions, frames, model_path)
    with show_progress_bar("Simulating", len(identifiers) * frames) as advance:
        for index, identifier in enumerate(identifiers):
            logger.info("Simulating %d frames of take %s", frames, identifier.take_name)
            subject = subjects_by_number[identifier.subject_number]
            named_clip = named_clips[index % len(named_clips)] if named_clips else None
            take_seed = (seed, identifier.subject_number, identifier.take_index + 1)
            take_rng = np.random.default_rng(take_seed)
            simulator.add_take(identifier, subject, named_clip, index, take_rng, advance)
    return [identifier.take_name for identifier in identifiers]


def _generate_numbered_subject(
    number: int, seed: int, body_model: Path | None, conditions: Conditions
) -> SimulatedSubject:
    is_female = number % _PHSPD_SUBJECT_COUNT in _FEMALE_SUBJECT_NUMBERS
    subject = generate_subject((seed, number), body_model, "female" if is_female else "male")
    shape_rng, clothing_rng = np.random.default_rng((seed, number)).spawn(2)
    if conditions.unmodelled_shape:
        subject = add_unmodelled_shape(subject, shape_rng)
    return loosen_clothing(subject, clothing_rng) if conditions.loose_clothing else subject


def _require_new_subjects(study: Study, identifiers: list[TakeIdentifier]) -> None:
    existing_subjects = {study.read_take_info(name).subject for name in study.take_names()}
    for identifier in identifiers:
        take_exists = study.is_take_name_used(identifier.take_name)
        if identifier.subject_name in existing_subjects or take_exists:
            raise PolarrigError(
                f"{study.root} already has takes of {identifier.subject_name}. Simulate into a "
                "new directory."
            )
