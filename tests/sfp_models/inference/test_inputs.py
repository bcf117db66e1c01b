"""Tests of how input files are grouped and decoded."""

import cv2
import numpy as np
import pytest

from polarrig import polarization
from polarrig.errors import PolarrigError
from polarrig.io.polarization_files import group_input_files


def test_every_input_format_gives_the_same_channels(
    channels, save_image, save_angle_images, tmp_path
):
    zeros = np.zeros_like(channels[..., :1])
    pair_path = save_image(tmp_path / "polar0-45_3.jpg", np.dstack([channels[..., :2], zeros]))
    save_image(tmp_path / "polar90-135_3.jpg", np.dstack([channels[..., 2:], zeros]))
    paths_without_angles = [
        save_image(tmp_path / f"{name}.png", channels[..., index])
        for index, name in enumerate("dcba")
    ]
    for inputs in (
        group_input_files([pair_path]),
        group_input_files([*tmp_path.glob("polar*")]),
        group_input_files(save_angle_images(tmp_path, channels)),
        group_input_files(save_angle_images(tmp_path, channels)[:1]),
        group_input_files(paths_without_angles, four=True),
        group_input_files([save_image(tmp_path / "polar_3.png", np.vstack(cv2.split(channels)))]),
    ):
        (input_image,) = inputs
        assert np.array_equal(input_image.read_pixels(), channels)
    mosaic = polarization.quantize_image(polarization.sample_mosaic(channels / 255))
    for pixels in (mosaic, cv2.merge([mosaic] * 3), cv2.cvtColor(mosaic, cv2.COLOR_GRAY2BGRA)):
        (input_image,) = group_input_files([save_image(tmp_path / "raw.png", pixels)])
        assert np.array_equal(input_image.read_pixels(), mosaic)


@pytest.mark.parametrize(
    ("dtype", "full_scale", "bits"),
    [("u2", 65535, None), ("u2", 4095, 12), ("i4", 65535, 16), ("f4", 255, 8), ("f8", 1, None)],
)
def test_any_bit_depth_gives_the_same_intensities_or_is_rejected(
    channels, save_angle_images, tmp_path, dtype, full_scale, bits
):
    expected = channels / 255
    paths = save_angle_images(tmp_path, (full_scale * expected).astype(dtype), "TIF")
    (input_image,) = group_input_files(paths)
    intensities = polarization.demosaic_image(input_image.read_pixels(bits=bits))
    assert intensities.dtype == np.float32
    assert np.abs(intensities - expected).max() < 1 / 4000
    if bits:
        with pytest.raises(PolarrigError, match="--bits"):
            input_image.read_pixels()


def test_phspd_pair_keeps_16_bit_precision(channels, save_image, tmp_path):
    expected = channels * np.uint16(256) + 7
    path = save_image(tmp_path / "polar0-45_3.png", expected[..., [0, 1, 1]])
    save_image(tmp_path / "polar90-135_3.png", expected[..., [2, 3, 3]])
    assert np.array_equal(group_input_files([path])[0].read_pixels(), expected)


def test_angle_sets_with_different_suffixes_are_separate(channels, save_angle_images, tmp_path):
    paths = [*save_angle_images(tmp_path, channels), *save_angle_images(tmp_path, channels, "TIF")]
    assert [image.description for image in group_input_files(paths)] == ["four images"] * 2


def test_inputs_with_equal_stems_get_unique_names(channels, save_image, tmp_path):
    def list_names(paths):
        return [image.name for image in group_input_files(paths)]

    paths = [save_image(tmp_path / take / "polar_1.png", channels) for take in ("walk", "run")]
    assert list_names(paths) == ["walk_polar_1.png", "run_polar_1.png"]
    paths = [save_image(tmp_path / take / "raw" / "1.png", channels) for take in ("walk", "run")]
    assert list_names(paths) == ["walk_raw_1.png", "run_raw_1.png"]
    with pytest.raises(PolarrigError, match="would share the output directory"):
        list_names([paths[0], save_image(paths[0].with_suffix(".PNG"), channels)])


def test_invalid_polarization_images_are_rejected(
    channels, save_image, save_angle_images, tmp_path
):
    *incomplete_set, removed_path = save_angle_images(tmp_path, channels)
    removed_path.unlink()
    paths_by_message = {
        "45 degrees is missing": incomplete_set,
        "from nan to nan": [save_image(tmp_path / "nan.TIF", np.full((64, 64), np.nan, "f4"))],
        "not a polarization mosaic": [save_image(tmp_path / "photo.png", channels[..., :3])],
        r"polar90-135_1\.jpg": [save_image(tmp_path / "polar0-45_1.jpg", channels[..., :3])],
        "no image file": [tmp_path / "absent.png"],
    }
    for message, paths in paths_by_message.items():
        with pytest.raises(PolarrigError, match=message):
            group_input_files(paths)[0].read_pixels()


def test_both_files_of_a_real_phspd_pair_are_read(real_data):
    (pair,) = group_input_files([real_data / "phspd/polar0-45_0001.jpg"])
    assert pair.read_pixels().mean((0, 1))[[0, 2]] == pytest.approx([129.2, 121.9], abs=0.1)
