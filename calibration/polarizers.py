"""`calibrate polarization`: measurement of a study's sensor, and storage of the result."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from calibration.solver.polarimetry import PolarimetryMeasurement, estimate_polarimetry_parameters
from polarrig import polarization
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.io.calibration_files import read_calibration
from polarrig.io.images import IMAGE_SUFFIXES, read_image
from polarrig.selection import TakeSelection
from polarrig.study import Study
from polarrig.take import RecordedSource
from polarrig.utils.arrays import ImageArray, sample_evenly

logger = logging.getLogger(__name__)


_IMAGES_PER_TAKE = 8
_PARAMETER_GROUPS = (("dark_level",), ("gains",), ("angle_zero_deg", "angle_sign"))
"""The fields of `Polarimetry` that are measured together."""


def calibrate_polarization(
    study: Study | Path | str,
    dark: str | None = None,
    flat: str | None = None,
    polarizers: Mapping[float, str] | None = None,
) -> tuple[str, PolarimetryMeasurement]:
    """Measure the polarization sensor, and store the result as the study's current calibration.

    Each source is the name of a take or the path of a raw image. Earlier takes get the parameters
    that their own calibration never measured.

    Args:
        study: A calibrated study with one polarization camera, or its directory.
        dark: A source recorded with the lens capped.
        flat: A source of unpolarized light.
        polarizers: Sources of a linear polarizer by its angle, as in
            `estimate_polarimetry_parameters`.

    Returns:
        The name of the new calibration version, and the measurement.

    Raises:
        PolarrigError: If no source is given, or the study or the images are unsuitable.
    """
    if not (dark or flat or polarizers):
        raise PolarrigError("There is nothing to measure. Pass --dark, --flat or --polarizer.")
    study = Study.open(study)
    # A version derived from a rehearsal's would give real takes the simulated cameras.
    if (current := study.settings.real_calibration) is None:
        raise PolarrigError(
            "The study has no calibration of its real cameras yet. Record a board take, and run "
            "`polarrig calibrate` first."
        )
    rig = read_calibration(study.get_calibration_path(current))
    if len(sensors := rig.get_cameras_of_kind("polarization")) != 1:
        raise PolarrigError(f"The rig has {len(sensors)} polarization cameras; expected 1.")
    (sensor,) = sensors

    def read_images(source: str | None) -> list[ImageArray]:
        if source is None:
            return []
        logger.info("Reading the images of %s from %s", sensor.name, source)
        if Path(source).suffix.lower() in IMAGE_SUFFIXES:
            return [read_image(Path(source), cv2.IMREAD_ANYDEPTH)]
        if (view := study.take(source).views.get(sensor.name)) is None:
            raise PolarrigError(
                f"The take {source} has no images of {sensor.name}. Name another take."
            )
        indices = sample_evenly(np.arange(len(view.images.times_ns)), _IMAGES_PER_TAKE)
        return [view.images.read(index) for index in indices]

    polarizer_images = {angle: read_images(source) for angle, source in (polarizers or {}).items()}
    measurement = estimate_polarimetry_parameters(
        sensor.polarimetry, read_images(dark), read_images(flat), polarizer_images
    )
    version = study.add_calibration(rig.with_polarimetry(sensor.name, measurement.polarimetry))
    _update_earlier_takes(study, sensor.name, measurement.polarimetry)
    return version, measurement


def _update_earlier_takes(study: Study, sensor_name: str, measured: Polarimetry) -> None:
    """Give each recorded take a calibration whose unmeasured parameters are from `measured`."""
    selection, versions = TakeSelection(study), {}
    for info in map(study.read_take_info, study.take_names()):
        is_recorded = isinstance(info.source, RecordedSource) and info.purpose == "subject"
        if not is_recorded or selection.is_rehearsal(info.name):
            continue
        rig = study.rig(info)
        for sensor in (camera for camera in rig if camera.name == sensor_name):
            polarimetry = _fill_unmeasured_parameters(sensor.polarimetry, measured)
            if polarimetry != sensor.polarimetry:
                updated_rig = rig.with_polarimetry(sensor_name, polarimetry)
                versions[info.name] = study.add_calibration(updated_rig, make_default=False)
    if versions:
        with study.editing() as settings:
            settings.setdefault("take_calibrations", {}).update(versions)
        logger.warning(
            "%d earlier takes now have this measurement too. Run `polarrig annotate` again.",
            len(versions),
        )


def _fill_unmeasured_parameters(polarimetry: Polarimetry, measured: Polarimetry) -> Polarimetry:
    ideal = polarization.IDEAL_POLARIMETRY
    for names in _PARAMETER_GROUPS:
        if all(getattr(polarimetry, name) == getattr(ideal, name) for name in names):
            polarimetry = replace(polarimetry, **{name: getattr(measured, name) for name in names})
    return polarimetry
