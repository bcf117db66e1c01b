"""The detector's networks are downloaded once and verified. pip reads a local wheel directory."""

import shutil
from zipfile import ZipFile

import pytest

from annotate.detection.detectors.weights import (
    DIRECTORY_VARIABLE,
    LANDMARK_MODEL,
    MODEL_SHA256,
    ensure_models,
)
from polarrig.errors import PolarrigError
from polarrig.utils.files import compute_checksum


@pytest.fixture
def model_contents():
    return {name: (ensure_models() / name).read_bytes() for name in MODEL_SHA256}


@pytest.fixture
def wheel_directory(model_contents, tmp_path, monkeypatch):
    monkeypatch.setenv(DIRECTORY_VARIABLE, str(tmp_path / "models"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels"))
    (tmp_path / "wheels").mkdir()
    return tmp_path / "wheels"


def write_wheel(directory, model_contents):
    with ZipFile(directory / "mediapipe-0.10.14-py3-none-any.whl", "w") as wheel:
        metadata = "Metadata-Version: 2.1\nName: mediapipe\nVersion: 0.10.14\n"
        wheel.writestr("mediapipe-0.10.14.dist-info/METADATA", metadata)
        wheel.writestr("mediapipe-0.10.14.dist-info/WHEEL", "Wheel-Version: 1.0\n")
        for name, content in model_contents.items():
            wheel.writestr(f"mediapipe/modules/{name}", content)


def test_a_damaged_model_is_replaced_and_then_needs_no_index(wheel_directory, model_contents):
    write_wheel(wheel_directory, model_contents)
    directory = ensure_models()
    (directory / LANDMARK_MODEL).write_bytes(model_contents[LANDMARK_MODEL][:1000])
    ensure_models()
    shutil.rmtree(wheel_directory)
    assert ensure_models() == wheel_directory.with_name("models")
    assert {name: compute_checksum(directory / name) for name in MODEL_SHA256} == MODEL_SHA256


def test_a_model_with_another_checksum_is_not_stored(wheel_directory, model_contents):
    write_wheel(wheel_directory, model_contents | {LANDMARK_MODEL: b"another network"})
    with pytest.raises(PolarrigError, match=f"expected {MODEL_SHA256[LANDMARK_MODEL]}"):
        ensure_models()
    assert not (wheel_directory.with_name("models") / LANDMARK_MODEL).exists()


def test_an_offline_machine_is_told_the_remedy(wheel_directory):
    with pytest.raises(PolarrigError, match=f"could not download.*{DIRECTORY_VARIABLE}"):
        ensure_models()
