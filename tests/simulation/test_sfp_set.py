"""The synthetic training set of `polarrig simulate --sfp-set`."""

import cv2
import numpy as np
import pytest

from fitting.model_files import load_body_model
from polarrig import polarization
from polarrig.geometry.raycast import cast_rays
from polarrig.phspd.dataset import Dataset
from simulation.sfp_set import _load_clips_by_split, simulate_sfp_set


@pytest.fixture(scope="module")
def dataset(run_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("set")
    run_cli("simulate", directory, "--sfp-set", "--subjects", 3, "--frames", 3, "--size", 128)
    return Dataset.open(directory)


def test_images_follow_the_diffuse_model_with_noise_of_one_grey_level(dataset):
    take = dataset.split("test")[0]
    normals, channels = take.normals(0).full((128, 128)), take.polar(0)
    is_person = normals.any(-1)
    assert not channels[~is_person].any()
    is_well_exposed = (
        is_person
        & (channels.min(-1) > 0.02)
        & ~polarization.find_saturated_pixels(take.image("polar", 0))
    )
    expected = polarization.compute_reflected_channels(
        normals[is_well_exposed],
        take.camera.pixel_rays[is_well_exposed],
        channels[is_well_exposed].mean(-1),
    )
    # The variance is 1 from noise plus 1/12 from rounding. Subtracting the mean removes a quarter.
    assert 255 * np.std(channels[is_well_exposed] - expected) == pytest.approx(
        np.sqrt(13 / 12 * 3 / 4), 0.15
    )


def test_clothed_label_mesh_matches_the_mask(dataset):
    take, model = dataset.split("test")[0], load_body_model()
    bodies = take.bodies
    posed_body = model.with_shape(bodies.betas[1]).with_pose(
        bodies.poses[1], bodies.translations[1]
    )
    assert posed_body.joints == pytest.approx(bodies.joints[1], abs=1e-5)
    hits = cast_rays(
        take.camera,
        take.read_clothing(1).displace_vertices(posed_body.vertices, model.faces),
        model.faces,
    )
    rendered_mask, mask = hits.pad_to_image(hits.mask), take.read_mask(1).full((128, 128))
    assert (rendered_mask & mask).sum() / (rendered_mask | mask).sum() > 0.95


@pytest.fixture(scope="module")
def realistic_dataset(run_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("realistic")
    options = "--subjects", 3, "--frames", 4, "--size", 128
    run_cli("simulate", directory, "--sfp-set", "--realistic", *options)
    return Dataset.open(directory)


def test_realistic_labels_match_each_subjects_own_camera(realistic_dataset):
    assert len({take.camera.focal_px for take in realistic_dataset}) == 3
    for take in realistic_dataset:
        for frame, joints in enumerate(take.bodies.joints):
            columns, rows = take.camera.project(joints).round().astype(int).T
            mask = cv2.dilate(take.read_mask(frame).full((128, 128)).view(np.uint8), None)
            assert mask[rows, columns].mean() > 0.9


def test_realistic_images_have_backgrounds_and_varied_exposures(realistic_dataset):
    peaks = []
    for take in (*realistic_dataset.split("validation"), *realistic_dataset.split("test")):
        for frame in range(4):
            image, mask = take.image("polar", frame), take.read_mask(frame).full((128, 128))
            assert image[~mask].mean() > 1
            peaks.append(np.quantile(image[mask], 0.99))
    assert min(peaks) < 128
    assert max(peaks) == 255


def test_no_subject_or_motion_is_in_two_splits(dataset):
    assert [take.subject_entry.split for take in dataset] == ["train", "validation", "test"]
    action_names_by_split = [
        {clip.actions[0].name for clip in clips}
        for clips in _load_clips_by_split([], [], 0).values()
    ]
    assert all(action_names_by_split)
    assert len(set.union(*action_names_by_split)) == sum(map(len, action_names_by_split))


def test_same_seed_gives_the_same_manifest(dataset, tmp_path):
    assert simulate_sfp_set(tmp_path / "again", subjects=3, frames=3, size=128) == dataset.manifest


def test_invalid_options_are_rejected_before_any_output_is_written(run_cli, dataset, tmp_path):
    assert "not empty" in run_cli("simulate", dataset.root, "--sfp-set", status=1).output
    assert (
        "--chair does not apply"
        in run_cli("simulate", tmp_path, "--sfp-set", "--chair", status=2).output
    )
    assert "--size needs --sfp-set" in run_cli("simulate", tmp_path, "--size", 64, status=2).output
    assert not any(tmp_path.iterdir())
