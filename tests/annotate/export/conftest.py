"""A small annotated study and its export, shared by the export and verification tests."""

import shutil

import pytest

from annotate.export.dataset import takes
from annotate.export.run import export
from annotate.run import annotate
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.simulate import simulate


@pytest.fixture(scope="package", autouse=True)
def short_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(takes, "FRAMES_PER_CHUNK", 2)
        yield


@pytest.fixture(scope="package")
def shared_study(tmp_path_factory):
    """Two annotated subjects with one 8-frame take each, at half size. Do not modify it."""
    root = tmp_path_factory.mktemp("study")
    simulate(root, subjects=2, frames=8, seed=3, conditions=Conditions(scale=0.5))
    study = Study.open(root)
    with study.editing() as settings:
        settings["annotate"] = {"moved_cameras": "ignore"}
    assert not annotate(study, workers=1).failed
    return study


@pytest.fixture(scope="package")
def shared_export(shared_study, tmp_path_factory, short_chunks):
    """The directory of the PHSPD export of `shared_study`. Do not modify it."""
    directory = tmp_path_factory.mktemp("export")
    assert not export(shared_study, directory, workers=1).failed
    return directory


@pytest.fixture
def study(shared_study, tmp_path):
    """A modifiable copy of `shared_study`."""
    return Study.open(shutil.copytree(shared_study.root, tmp_path / "study é"))


@pytest.fixture
def export_copy(shared_export, tmp_path):
    """A modifiable copy of `shared_export`."""
    return shutil.copytree(shared_export, tmp_path / "export é")


@pytest.fixture
def first_take():
    return "subject01_group1_time1"


@pytest.fixture
def second_take():
    return "subject02_group1_time1"


@pytest.fixture
def read_files():
    """A function that returns the bytes of every file outside `.export`, by relative path."""

    def read_published_files(root):
        paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
        return {
            path.as_posix(): (root / path).read_bytes()
            for path in paths
            if path.parts[0] != ".export"
        }

    return read_published_files
