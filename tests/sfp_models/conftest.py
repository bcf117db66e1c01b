"""A simulated dataset, a small recipe and a trained run, shared by the tests of `sfp_models`."""

import cv2
import numpy as np
import pytest
import torch

from sfp_models.datasets.frames import load_labelled_frames
from sfp_models.recipes import RECIPES
from sfp_models.training import Options, train
from simulation.sfp_set import simulate_sfp_set

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def sfp_set(tmp_path_factory):
    """A dataset at 64 px with four training subjects, one validation and one test subject."""
    dataset = tmp_path_factory.mktemp("sfp") / "set"
    simulate_sfp_set(dataset, subjects=6, frames=16, size=64)
    return dataset


@pytest.fixture(scope="session")
def small_recipe():
    """The default recipe, reduced so that it trains in a second."""
    changes = {"normals.width": 4, "normals.epochs": 0.25, "body.epochs": 0.125}
    return RECIPES["default"].changed(changes | {"normals.batch": 2, "body.batch": 2})


@pytest.fixture(scope="session")
def trained_run(sfp_set, tmp_path_factory):
    """The directory of a run with both stages trained on `sfp_set`."""
    run = tmp_path_factory.mktemp("sfp") / "run"
    changes = {"normals.width": 8, "normals.epochs": 9, "normals.batch": 4, "body.epochs": 2}
    # A few seconds of training are too few to also separate a person from background clutter.
    recipe = RECIPES["default"].changed(changes | {"normals.learning_rate": 0.01, "rooms": 0})
    train(sfp_set, run, recipe, Options(), report=lambda line: None)
    return run


@pytest.fixture(scope="session")
def held_out_frame(sfp_set):
    """The channels and normals of a test frame, padded so that the person is off-centre."""
    frames = load_labelled_frames(sfp_set)[-1]
    padding = (0, 0), (26, 6), (0, 0)
    normals, _ = frames.read_normals(0)
    return np.pad(frames.take.image("polar", 0), padding), np.pad(normals, padding)


@pytest.fixture(scope="session")
def channels(held_out_frame):
    """The 8-bit polarization channels of `held_out_frame`."""
    return held_out_frame[0]


@pytest.fixture(scope="session")
def save_image():
    """Return a function that saves pixels losslessly, as TIFF for ".TIF" and otherwise as PNG."""

    def save_pixels(path, pixels):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cv2.imencode(".tif" if path.suffix == ".TIF" else ".png", pixels)[1])
        return path

    return save_pixels


@pytest.fixture(scope="session")
def save_angle_images(save_image):
    """Return a function that saves one file for each angle, and lists them out of order."""

    def save_channels(directory, channels, suffix="PNG"):
        return [
            save_image(directory / f"shot 7_{angle:03}.{suffix}", channels[..., angle // 45])
            for angle in (90, 0, 135, 45)
        ]

    return save_channels
