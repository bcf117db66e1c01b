"""Import a dataset in PHSPD's layout, in order to annotate its images again.

The dataset's own labels are not imported.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry, Rig
from polarrig.importers.registration import register_takes
from polarrig.importers.rig_checks import check_rig_geometry
from polarrig.io.footage import validate_fps
from polarrig.phspd.dataset import Dataset, DatasetTake
from polarrig.phspd.layout import DEFAULT_FPS, POLAR_CAMERA
from polarrig.settings import SubjectSettings
from polarrig.study import Study
from polarrig.take import PhspdSource, TakeInfo
from polarrig.utils.files import require_utf8

logger = logging.getLogger(__name__)


def import_phspd(
    study: Path | str,
    dataset: Path | str,
    *,
    takes: Sequence[str] = (),
    fps: float = DEFAULT_FPS,
    polarizer_angles: tuple[float, int] | None = None,
) -> list[TakeInfo]:
    """Add a dataset's takes to a study. The images are referenced, not copied.

    A take that the study already has is relinked, so that it is read from `dataset` afterwards.

    Args:
        study: The study's directory, which is created if necessary.
        dataset: The dataset's directory.
        takes: The names of the takes to import. The default is all.
        fps: The frame rate of takes that have no timestamps.
        polarizer_angles: The `angle_zero_deg` and `angle_sign` of `Polarimetry`. By default they
            are the manifest's, or are estimated from the dataset's labels.

    Returns:
        The takes that are new to the study.

    Raises:
        PolarrigError: The dataset or an option is invalid, the polarizer angles cannot be
            estimated, or a take conflicts with the study.
    """
    root, reader = Path(study), Dataset.open(dataset)
    if unknown_names := [name for name in takes if name not in reader.takes]:
        raise PolarrigError(
            f"{dataset} has no take {unknown_names[0]!r}. Pass the name of a directory in its "
            "polarization_images."
        )
    validate_fps(fps)
    source = PhspdSource(dataset=require_utf8(reader.root), fps=fps)
    selected_takes = [take for take in reader if take.name in (takes or reader.takes)]
    new_takes = [take for take in selected_takes if not Study(root).has_take(take.name)]
    logger.info("Importing %d takes, of which %d are new", len(selected_takes), len(new_takes))

    rigs = {
        take.name: _read_valid_rig(take).with_polarimetry(
            POLAR_CAMERA, _select_polarimetry(take, polarizer_angles)
        )
        for take in new_takes
    }
    infos = [
        TakeInfo(
            name=take.name,
            subject=take.subject,
            calibration=None,
            source=source,
            actions=take.entry.actions if take.entry else (),
        )
        for take in selected_takes
    ]
    entries = {take.subject: take.subject_entry for take in new_takes}
    subjects = {
        name: SubjectSettings(gender=entry.gender, split=entry.split)
        for name, entry in entries.items()
    }
    return [info for info in register_takes(root, infos, rigs, subjects) if info.name in rigs]


def _read_valid_rig(take: DatasetTake) -> Rig:
    if not take.rig.get_cameras_of_kind("color"):
        raise PolarrigError(
            f"Take {take.name!r} has no color images in {take.files.root / 'color'}, which joint "
            "detection needs. Add them, or select the other takes with --take."
        )
    check_rig_geometry(
        take.rig, f"{take.name}'s CamParams file", "Store its translations in millimetres"
    )
    return take.rig


def _select_polarimetry(take: DatasetTake, angles: tuple[float, int] | None) -> Polarimetry:
    if angles is not None:
        zero_deg, sign = angles
        if not math.isfinite(zero_deg) or sign not in (1, -1):
            raise PolarrigError(
                f"The polarizer angles are {zero_deg:g} {sign:g}; expected a zero in degrees and a "
                "sign of 1 or -1. Correct --polarizer-angles."
            )
        return replace(take.rig[POLAR_CAMERA].polarimetry, angle_zero_deg=zero_deg, angle_sign=sign)
    try:
        return take.camera.polarimetry
    except PolarrigError as error:
        raise PolarrigError(
            f"{error} If you know the angles, pass --polarizer-angles ZERO SIGN."
        ) from error
