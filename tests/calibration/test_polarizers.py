"""Calibration of the polarization sensor."""

import cv2
import numpy as np
import pytest

from calibration.polarizers import calibrate_polarization
from calibration.solver.polarimetry import estimate_polarimetry_parameters
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.io.calibration_files import read_calibration
from polarrig.polarization import (
    POLARIZER_ANGLES_DEG,
    apply_sensor_response,
    quantize_image,
    sample_mosaic,
)
from polarrig.study import Study
from polarrig.take import RecordedSource, TakeInfo
from simulation.sensors.rig import build_phspd_rig

SENSOR = Polarimetry(0.02, (1.03, 0.98, 1.0, 0.99), angle_zero_deg=88.0, angle_sign=-1)


def render_mosaic(level, angle_deg=0.0, dolp=0.0, channel_order=(0, 1, 2, 3)):
    ideal = level * (1 + dolp * np.cos(2 * np.radians(np.array(POLARIZER_ANGLES_DEG) - angle_deg)))
    samples = sample_mosaic(
        apply_sensor_response(np.tile(ideal, (200, 200, 1)), SENSOR)[..., list(channel_order)]
    )
    return quantize_image(samples + np.random.default_rng(0).normal(0, 0.004, samples.shape))


def test_a_rotated_and_mirrored_sensor_is_measured(run_cli, tmp_path):
    study = Study.open_or_create(tmp_path)
    study.add_calibration(build_phspd_rig())
    options = []
    for option, image in (
        (["--dark"], render_mosaic(0)),
        (["--flat"], render_mosaic(0.5)),
        *((["--polarizer", angle], render_mosaic(0.4, angle, 0.95)) for angle in (0, 30, -60)),
    ):
        cv2.imwrite(path := tmp_path / f"{len(options)}.png", image)
        options += [*option, path]
    assert "calibration v2" in run_cli("calibrate", "polarization", tmp_path, *options).output
    measured = read_calibration(study.get_calibration_path("v2"))["polar"].polarimetry
    assert measured.dark_level == pytest.approx(SENSOR.dark_level, abs=5e-4)
    assert measured.gains == pytest.approx(SENSOR.gains, abs=2e-3)
    assert (measured.angle_zero_deg, measured.angle_sign) == (pytest.approx(88, abs=0.2), -1)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ({"dark": [render_mosaic(0.4)]}, "Cap the lens"),
        ({"dark": [render_mosaic(0)[:2, :2]]}, "raw image"),
        ({"dark": [render_mosaic(0) * np.float32("nan")]}, "raw image"),
        ({"flat": [render_mosaic(1.2)]}, "saturated"),
        ({"flat": [render_mosaic(0.4, 10, 0.8)]}, "is polarized"),
        ({"flat": [render_mosaic(0.5) / 255 * np.linspace(0.4, 1.6, 400)]}, "uneven: its bright"),
        (
            {"flat": [np.r_[render_mosaic(0.4, 0, 0.1)[:200], render_mosaic(0.4, 90, 0.1)[200:]]]},
            "uneven: its polarization",
        ),
        (
            {"polarizers": {a: [render_mosaic(0.4, a, 0.9)] for a in (0, 90)}},
            "cannot distinguish clockwise",
        ),
        ({"polarizers": {a: [render_mosaic(0.4)] for a in (0, 45)}}, "expected at least 25%"),
        ({"polarizers": {a: [render_mosaic(0.4, 0, 0.9)] for a in (0, 45)}}, "no zero or sign"),
        (
            {"polarizers": {a: [render_mosaic(0.4, a, 0.9, (1, 0, 2, 3))] for a in (0, 45)}},
            "out of order",
        ),
    ],
)
def test_unsuitable_images_are_rejected(images, message):
    with pytest.raises(PolarrigError, match=message):
        estimate_polarimetry_parameters(Polarimetry(), **images)


def test_earlier_takes_get_only_the_parameters_that_they_lack(tmp_path):
    study = Study.open_or_create(tmp_path)
    study.add_calibration(build_phspd_rig().with_polarimetry("polar", Polarimetry(0.01)))
    info = TakeInfo(name="walk", subject="s01", calibration="v1", source=RecordedSource())
    study.add_take(info)
    cv2.imwrite(dark_path := str(tmp_path / "dark.png"), render_mosaic(0))
    cv2.imwrite(flat_path := str(tmp_path / "flat.png"), render_mosaic(0.5))
    calibrate_polarization(study, dark_path, flat_path)
    polarimetry = Study.open(tmp_path).rig(info)["polar"].polarimetry
    assert polarimetry.dark_level == 0.01
    assert polarimetry.gains == pytest.approx(SENSOR.gains, abs=2e-3)


def test_a_rehearsals_calibration_does_not_become_the_real_one(tmp_path):
    study = Study.open_or_create(tmp_path)
    with study.editing() as settings:
        settings["calibration"] = study.add_calibration(build_phspd_rig(), make_default=False)
        settings["rehearsal_calibration"] = settings["calibration"]
    cv2.imwrite(dark_path := str(tmp_path / "dark.png"), render_mosaic(0))
    with pytest.raises(PolarrigError, match="no calibration of its real cameras"):
        calibrate_polarization(tmp_path, dark_path)
    assert Study.open(tmp_path).settings.real_calibration is None


def test_real_polarizers_confirm_the_mosaic_layout_and_angle_sign(real_data):
    image = cv2.imread(real_data / "mosaics/polarizer_IMX250MZR.png", cv2.IMREAD_GRAYSCALE)
    columns = {90: 402, 45: 1028, 0: 1554, -45: 2104}
    crops = {angle: [image[904:1304, x - 200 : x + 200]] for angle, x in columns.items()}
    sensor = estimate_polarimetry_parameters(Polarimetry(), polarizers=crops).polarimetry
    assert sensor.angle_sign == 1 and abs(sensor.angle_zero_deg) < 5
