"""The checks of the signal that enter a take's verdict, and the preview's measures."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from capture.master.displacement import DisplacementMonitor, find_reference_directory
from capture.node.frame_checks import estimate_dolp_noise
from capture.node.interference import InterferenceDetector
from capture.node.previews import encode_previews, encode_snapshot, measure_focus
from capture.sensors import SensorFrame
from polarrig.geometry.transforms import make_rigid_transform
from polarrig.io.codecs import decode_jpeg
from polarrig.polarization import (
    POLARIZER_ANGLES_DEG,
    dolp,
    quantize_image,
    sample_mosaic,
    split_mosaic,
    stokes,
)
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.live.loops import create_subject_replay
from simulation.live.rig import build_rehearsal_rig
from simulation.sensors.cameras import sensor

CONDITIONS = Conditions(scale=0.25, skeletons=False)


@pytest.fixture(scope="module")
def render():
    """Return a function that renders a camera, rotated by `rotation_deg`, at several times."""
    scene, rig = create_subject_replay(seed=3).scene, build_rehearsal_rig(CONDITIONS)

    def render_images(name, times_s, rotation_deg=(0, 0, 0)):
        rotation = make_rigid_transform(np.radians(rotation_deg), np.zeros(3))
        camera = replace(rig[name], camera_from_world=rotation @ rig[name].camera_from_world)
        simulated = sensor(camera, scene.room, CONDITIONS, np.random.default_rng(1))
        scenes = ([] if time_s is None else scene.surfaces_at(time_s) for time_s in times_s)
        return [simulated.expose(surfaces)[camera.kind] for surfaces in scenes]

    return render_images


@pytest.mark.parametrize(
    ("rotation_deg", "brightness", "expected"),
    [
        ((0, 0, 0), 0.5, False),
        ((0.1, 0, 0), 1, False),
        ((0.3, 0.4, 0), 0.7, True),
        ((0, 0, 1.5), 1, True),
        ((0, 40, 0), 1, True),
    ],
)
def test_moved_camera_is_distinguished_from_people_and_lighting(
    render, tmp_path, rotation_deg, brightness, expected
):
    def add_images(monitor, images, **options):
        for image in images:
            frame = SensorFrame(
                "color", cv2.convertScaleAbs(image, alpha=options.pop("gain", 1)), 0
            )
            monitor.add_snapshots({"color2": encode_snapshot(frame)}, **options)

    monitor = DisplacementMonitor(None)
    add_images(monitor, render("color2", [None, 0.2, None]), is_board_take=True)
    monitor.save_backgrounds(tmp_path)
    monitor = DisplacementMonitor(tmp_path)
    for image in render("color2", np.arange(5) / 9, rotation_deg):
        add_images(monitor, [image], gain=brightness, is_board_take=False)
    assert monitor.has_moved("color2") == expected


def test_reference_is_the_board_take_of_the_current_calibration(tmp_path):
    study = Study.open_or_create(tmp_path)
    logs = [
        SimpleNamespace(name=name, purpose="board", calibration=calibration)
        for name, calibration in (("monday", None), ("tuesday", "v1"))
    ]
    for path in ("takes/monday/a", "takes/tuesday/a", "calibrations/v1.txt", "calibrations/v2.txt"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    directories = [find_reference_directory(study, logs, name) for name in ("v1", "v2", "imported")]
    assert [path and path.parent.name for path in directories] == ["monday", "tuesday", None]


@pytest.mark.parametrize("fault", [None, "bump", "wander", "dropouts"])
def test_interference_is_distinguished_from_people_and_a_camera_move(render, fault):
    times_s = 0.21 * np.arange(20)
    images = np.array(render("depth2", times_s), float)
    if fault == "bump":
        images[10:] = render("depth2", times_s[10:], (0.5, 0, 0))
    elif fault == "wander":
        images += (images > 0) * 25 * np.sin(3 * times_s)[:, None, None]
    elif fault == "dropouts":
        for index, image in enumerate(images):
            image[(np.arange(len(image)) + 7 * index) % 30 < 12] = 0
    detector = InterferenceDetector()
    disturbed_count = sum(detector.check_image(image.astype(np.uint16)) for image in images)
    assert disturbed_count >= 5 if fault in ("wander", "dropouts") else disturbed_count == 0


def render_uniform_mosaic(level, degree, angle_deg, noise):
    angles = np.radians(np.subtract(POLARIZER_ANGLES_DEG, angle_deg))
    mosaic = sample_mosaic(np.tile(level * (1 + degree * np.cos(2 * angles)), (200, 1000, 1)))
    return quantize_image((mosaic + np.random.default_rng(0).normal(0, noise, mosaic.shape)) / 255)


@pytest.mark.parametrize(("level", "noise"), [(120, 1.5), (20, 2)])
def test_dolp_noise_equals_the_measured_scatter(level, noise):
    mosaic = render_uniform_mosaic(level, 0.5, 20, noise)
    expected = dolp(stokes(split_mosaic(mosaic).astype(np.float32))).std()
    assert estimate_dolp_noise(mosaic) == pytest.approx(expected, rel=0.2)


def test_real_mosaics_are_not_too_noisy(real_data):
    for path in real_data.glob("mosaics/*.png"):
        assert 0.004 < estimate_dolp_noise(cv2.imread(path, cv2.IMREAD_UNCHANGED)) < 0.02


def test_preview_shows_the_angle_and_the_histogram():
    frame = SensorFrame("polarization", render_uniform_mosaic(102, 0.2, 60, 1), 0)
    (message, _), _, (_, aolp_jpeg) = encode_previews("polar", frame)
    np.testing.assert_allclose(decode_jpeg(aolp_jpeg).mean(axis=(0, 1)), (0, 255, 0), atol=12)
    assert np.average(4 * np.arange(64) + 2, weights=message.histogram) == pytest.approx(102, abs=2)


def test_focus_falls_with_blur_but_not_with_exposure(render):
    image = render("color2", [0])[0][..., 1]
    assert measure_focus(image // 2) == pytest.approx(measure_focus(image), rel=0.05)
    assert measure_focus(cv2.GaussianBlur(image, (0, 0), 1.5)) < 0.7 * measure_focus(image)
