"""Register imported takes, calibrations and subjects in a study: the last step of every import."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import format_calibration_toml
from polarrig.io.file_references import add_file_references, is_same_take
from polarrig.settings import SubjectSettings
from polarrig.study import Study
from polarrig.take import TakeInfo
from polarrig.utils.files import escape_path_component, read_text

logger = logging.getLogger(__name__)


def register_takes(
    root: Path,
    takes: Sequence[TakeInfo],
    rigs: Mapping[str, Rig],
    subjects: Mapping[str, SubjectSettings],
) -> list[TakeInfo]:
    """Add takes with their rigs and subjects to a study, creating the study if necessary.

    For a take that the study already has, only the paths of its files are updated.

    Args:
        root: The study's directory.
        takes: The takes to add, with `calibration=None`.
        rigs: The rigs by take name. A board take, or one that the study already has, needs none.
        subjects: The subjects to add, by name.

    Returns:
        The takes as stored, each with the name of its calibration.

    Raises:
        PolarrigError: A name is invalid, or a take or a gender conflicts with the study.
    """
    for name in (*subjects, *(info.name for info in takes)):
        escape_path_component(name)  # Rejects an invalid name before the study is created.
    with Study.open_or_create(root).lock:
        study = Study.open(root)  # Reload the settings: a concurrent import may have changed them.
        takes = [
            _check_take_conflicts(study, add_file_references(info, study.root), rigs.get(info.name))
            for info in takes
        ]
        for name, subject in subjects.items():
            _check_gender(study, name, subject)

        for name, subject in subjects.items():
            study.add_subject(name, subject)
        registered = []
        for info in takes:
            calibration = info.calibration
            if calibration is None and info.purpose != "board":
                # Imported footage must not replace the calibration of the study's own rig.
                calibration = study.add_calibration(
                    rigs[info.name], make_default=study.settings.real_calibration is None
                )
            registered.append(info.model_copy(update={"calibration": calibration}))
            study.write_take_info(registered[-1])
            logger.info("Registered take %s with calibration %s", info.name, calibration)
    return registered


def _check_take_conflicts(study: Study, info: TakeInfo, rig: Rig | None) -> TakeInfo:
    """Return a new take unchanged, and a reimported take with its existing calibration's name."""
    if not study.has_take(info.name):
        study.require_unused_take_name(info.name)
        return info
    existing = study.read_take_info(info.name)
    info = info.model_copy(update={"calibration": existing.calibration})
    if not is_same_take(existing, info):
        difference = "different footage or different options"
    elif rig and not _is_same_calibration(study, str(existing.calibration), rig):
        difference = f"a different calibration ({existing.calibration})"
    else:
        return info
    raise PolarrigError(
        f"The study already has a take {info.name!r}, with {difference}. Use another name or "
        "study. If the footage has only moved, repeat the first import with the same options."
    )


def _is_same_calibration(study: Study, name: str, rig: Rig) -> bool:
    return read_text(study.get_calibration_path(name)) == format_calibration_toml(rig)


def _check_gender(study: Study, name: str, subject: SubjectSettings) -> None:
    existing = study.settings.subjects.get(name, subject)
    if "gender" in subject.model_fields_set and existing.gender != subject.gender:
        raise PolarrigError(
            f"The study lists subject {name!r} as {existing.gender}, but the import specifies "
            f"{subject.gender}. If the study is wrong, correct it in {study.settings_path}."
        )
