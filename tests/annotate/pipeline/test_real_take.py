"""Real footage of a subject and a bystander, compared with Pose2Sim's triangulation of it."""

import tomllib

import numpy as np
import pytest
import tomlkit

from annotate.labels import load_labels
from benchmarks.real_take import compute_reference_distances_mm
from fitting.model_files import load_body_model
from fitting.optimization.measurements import compute_mass_kg
from polarrig.geometry.transforms import invert_transform, make_rigid_transform
from polarrig.study import Study


@pytest.fixture
def data_directory(real_data):
    return real_data / "pose2sim"


@pytest.fixture
def import_take(run_cli, data_directory, tmp_path):
    """Return a function that imports the footage into a study at `tmp_path`."""

    def run_import(with_keypoints=True):
        videos = sorted(data_directory.glob("balancing/videos/*.mp4"))
        options = ["--calibration", data_directory / "calibration/Calib_qualisys.toml"]
        if with_keypoints:
            options += ["--keypoints", data_directory / "balancing/pose"]
        run_cli("import", "videos", tmp_path, *videos, *options)
        return Study.open(tmp_path)

    return run_import


@pytest.mark.parametrize("with_keypoints", [False, True])
def test_the_subject_is_labelled_and_never_the_bystander(
    run_cli, import_take, data_directory, with_keypoints
):
    study = import_take(with_keypoints)
    assert "frames labelled" in run_cli("annotate", study.root).output
    labels = load_labels(study, "balancing")
    distances_mm = compute_reference_distances_mm(labels, data_directory)[labels.labelled]
    assert len(distances_mm) >= 98
    assert np.median(distances_mm) < (28 if with_keypoints else 42)  # With a margin for other CPUs.
    assert distances_mm.mean(axis=1).max() < 100


def annotate_with_modified_cameras(run_cli, study, modify_camera):
    """Return the error output. The change follows the import, which has checks of its own."""
    path = study.get_calibration_path("v1")
    tables = tomllib.loads(path.read_text())
    for camera in (table for table in tables.values() if "translation" in table):
        modify_camera(camera)
    path.write_text(tomlkit.dumps(tables))
    output = run_cli("annotate", study.root, status=1).output
    assert not list(study.root.rglob("labels.npz"))
    return output


@pytest.mark.parametrize("factor", [0.3, 3.28, 1000])
def test_a_calibration_in_another_unit_is_rejected(run_cli, import_take, factor):
    def scale_translation(camera):
        camera["translation"] = [factor * value for value in camera["translation"]]

    assert "metres" in annotate_with_modified_cameras(run_cli, import_take(), scale_translation)


def test_a_calibration_with_inverted_poses_is_rejected(run_cli, import_take):
    def invert_pose(camera):
        pose = make_rigid_transform(camera["rotation"], camera["translation"])
        camera["translation"] = invert_transform(pose)[:3, 3].tolist()
        camera["rotation"] = [-value for value in camera["rotation"]]

    assert "do not meet" in annotate_with_modified_cameras(run_cli, import_take(), invert_pose)


def test_subject_near_m_selects_the_subject(run_cli, import_take):
    study = import_take()
    run_cli("annotate", study.root)
    default_pelvis = load_labels(study, "balancing").joints[0, 0]
    positions = np.load(next(study.root.rglob("sightings/*.npz")))["positions"]
    bystander = positions[np.linalg.norm(positions - default_pelvis, axis=1).argmax()]
    assert np.linalg.norm(bystander - default_pelvis) > 1.5
    with study.editing() as settings:
        settings["annotate"] = {"subject_near_m": bystander.tolist(), "max_missing_joints": 6}
    run_cli("annotate", study.root)
    pelvis = np.nanmedian(load_labels(study, "balancing").joints[:, 0], axis=0)
    assert np.linalg.norm(pelvis - bystander) < 0.4


def test_subject_data_constrain_the_shape_and_stay_private(run_cli, import_take, tmp_path_factory):
    study, output_directory = import_take(), tmp_path_factory.mktemp("export")
    subject = study.read_take_info("balancing").subject
    values = {"height_m": 1.5, "mass_kg": 76.0, "notes": "secret note", "consent_id": "secret-17"}
    with study.editing() as settings:
        settings["subjects"] = {subject: values}
    assert "height_m = 1.5, but" in run_cli("annotate", study.root, status=1).output

    with study.editing() as settings:
        settings["subjects"] = {subject: values | {"height_m": 1.78}}
    run_cli("annotate", study.root)
    body = load_body_model().with_shape(load_labels(study, "balancing").betas)
    assert np.ptp(body.vertices[:, 1]) == pytest.approx(1.78, abs=0.005)
    assert compute_mass_kg(body) == pytest.approx(76, abs=1)
    run_cli("export", study.root, output_directory, "--format", "smpl")
    contents = [path.read_bytes() for path in output_directory.rglob("*") if path.is_file()]
    assert contents and not any(b"secret" in content for content in contents)
