"""Tests of `polarrig show`."""

import subprocess
import sys

import cv2
import numpy as np
import pytest

from annotate.visualization.dataset_panels import build_dataset_panels
from polarrig import PolarrigError, show
from polarrig.polarization import POLARIZER_ANGLES_DEG, quantize_image, sample_mosaic
from polarrig.visualization.colormaps import render_dolp
from polarrig.visualization.panels import build_polarization_panels


def make_channels(degree, angle_deg):
    angles = np.radians(np.subtract(POLARIZER_ANGLES_DEG, angle_deg))
    return np.tile(0.4 * (1 + degree * np.cos(2 * angles)), (8, 8, 1)).astype(np.float32)


@pytest.fixture
def mosaic_path(tmp_path):
    cv2.imwrite(tmp_path / "mosaic.png", quantize_image(sample_mosaic(make_channels(0.3, 60))))
    return tmp_path / "mosaic.png"


@pytest.mark.parametrize(("degree", "angle_deg"), [(0.05, 20), (0.3, 60), (0.9, 150)])
def test_colors_match_the_legends(degree, angle_deg):
    _, *panels = build_polarization_panels(make_channels(degree, angle_deg))
    for panel, value in zip(panels, (degree, angle_deg), strict=True):
        position = np.float32([[value / float(panel.legend[-1].rstrip("°"))]])
        np.testing.assert_allclose(panel.image[0, 0], panel.colormap(position)[0, 0], atol=3)


def test_black_image_is_unpolarized():
    _, degree, angle = build_polarization_panels(np.zeros((4, 4, 4), np.float32))
    assert (degree.image == render_dolp(np.zeros((4, 4)))).all() and not angle.image.any()


def test_image_is_shown_without_torch_or_numba(mosaic_path, tmp_path):
    script = "import sys, polarrig; polarrig.show(*sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, mosaic_path, tmp_path / "out.png"]
    assert not {"torch", "numba"} & set(subprocess.check_output(command, text=True).split())
    blue, green, red = cv2.imread(tmp_path / "out.png")[200, -200]
    assert green == 255 and max(blue, red) < 20


def test_dataset_frame_has_its_labels(shared_export, second_take, tmp_path, run_cli):
    result = run_cli("show", shared_export, "--take", second_take, "--out", tmp_path / "a.png")
    assert f"frame 4 of {second_take}" in result.output and (tmp_path / "a.png").exists()
    (intensity, _, _, *panels), _ = build_dataset_panels(shared_export, None, 0, None)
    assert [panel.title for panel in panels] == ["Normal labels", "Mask", "Body"]
    normals, mask = (panel.image.any(-1) for panel in panels[:2])
    body = (panels[2].image != intensity.image).any(-1)
    assert mask.mean() > 0.1 and normals[mask].mean() > 0.9 and (body != mask).mean() < 0.02


def test_invalid_arguments_are_rejected(shared_study, shared_export, mosaic_path, tmp_path):
    for source, options, message in [
        (mosaic_path, {"out": mosaic_path}, "would replace the input"),
        (mosaic_path, {"out": tmp_path / "a.pdf"}, "ends in .png"),
        (mosaic_path, {"frame": 0}, "are for a dataset"),
        (shared_study.root, {}, "is a study"),
        (shared_export, {"frame": 8}, "expected 0 to 7"),
        (shared_export, {"take": "walk"}, "no take 'walk'"),
    ]:
        with pytest.raises(PolarrigError, match=message):
            show(source, **{"out": tmp_path / "a.png"} | options)
