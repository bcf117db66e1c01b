"""Tests of importing a dataset. Annotating an imported one is tested with the export."""

import shutil
from pathlib import Path

import pytest

from polarrig.errors import PolarrigError
from polarrig.importers.phspd import import_phspd
from polarrig.io.file_references import compute_take_identity
from polarrig.phspd.dataset import Dataset
from polarrig.study import Study


def test_dataset_is_found_after_moving_with_study_and_relinked_after_moving_alone(tmp_path):
    old_directory, new_directory = tmp_path / "laptop", tmp_path / "cluster"
    shutil.copytree(Path(__file__).parents[2] / "stored/v1/dataset", old_directory / "dataset")
    (info,) = import_phspd(old_directory / "study", old_directory / "dataset")
    identity, image = (
        compute_take_identity(info),
        Study.open(old_directory / "study").take("walk").image("color1", 1),
    )
    old_directory.rename(new_directory)
    study = Study.open(new_directory / "study")
    assert (study.take("walk").image("color1", 1).pixels == image.pixels).all()

    (new_directory / "dataset").rename(tmp_path / "archive")
    with pytest.raises(PolarrigError, match="back"):
        study.take("walk")
    assert import_phspd(study.root, tmp_path / "archive") == []
    assert (study.take("walk").image("color1", 1).pixels == image.pixels).all()
    assert compute_take_identity(study.read_take_info("walk")) == identity


def test_unknown_polarizer_angles_are_refused_unless_given(run_cli, tmp_path):
    study, dataset = tmp_path / "study", tmp_path / "dataset"
    shutil.copytree(Path(__file__).parents[2] / "stored/v1/dataset", dataset)
    (dataset / "manifest.json").unlink()
    shutil.rmtree(dataset / "pose")
    with pytest.raises(PolarrigError, match=r"0 well-exposed pixels.*--polarizer-angles"):
        import_phspd(study, dataset)
    assert not study.exists()
    run_cli("import", "phspd", study, dataset, "--polarizer-angles", 90, -1)
    opened = Study.open(study)
    polarimetry = opened.rig(opened.read_take_info("walk"))["polar"].polarimetry
    assert (polarimetry.angle_zero_deg, polarimetry.angle_sign) == (90, -1)


def test_unreadable_take_does_not_prevent_the_polarimetry_estimate(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "stored/v1/dataset", tmp_path, dirs_exist_ok=True)
    (tmp_path / "manifest.json").unlink()
    expected = Dataset.open(tmp_path).estimated_polarimetry
    for directory in ("polarization_images", "pose"):
        shutil.copytree(tmp_path / directory / "walk", tmp_path / directory / "damaged")
    (tmp_path / "pose/damaged/pose.txt").write_text("not numbers")
    assert Dataset.open(tmp_path).estimated_polarimetry == expected
