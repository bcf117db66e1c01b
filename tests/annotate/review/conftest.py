"""Fixtures for the tests of the review, the report and the quality scores."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from annotate.labels import load_labels
from annotate.run import annotate
from benchmarks.faults import SensorFault, inject_faults
from polarrig.study import Study
from simulation.conditions import Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth

SUBJECT = 'Zoë <b id="injected">{{ 7 * 7 }}</b>'
FAULTY_TAKE = "café <img id=injected src=x onerror=alert(1)> & 50% #1"
CLEAN_TAKE = "take 2"
TILTED_FRAMES, INTERFERENCE_FRAMES = range(8, 13), range(22, 27)


@pytest.fixture(scope="session")
def annotated_study(tmp_path_factory):
    """Two takes. In the faulty one, all Kinects tilt briefly, and later two overestimate depth."""
    root = tmp_path_factory.mktemp("review") / "étude <i id=injected>"
    faults = [
        SensorFault("perturbed", TILTED_FRAMES, ("kinect1", "kinect2", "kinect3"), [], 1),
        SensorFault("interference", INTERFERENCE_FRAMES, ("kinect1", "kinect2"), [], 0.6),
    ]
    with inject_faults([faults, []]):
        names = simulate(root, takes=2, frames=32, conditions=Conditions(scale=0.4, fps=15))
    study, truth = Study.open(root), {}
    for old_name, new_name in zip(names, (FAULTY_TAKE, CLEAN_TAKE), strict=True):
        truth[new_name], info = load_truth(study, old_name), study.read_take_info(old_name)
        (study.get_take_directory(old_name) / "take.json").unlink()
        study.get_take_directory(old_name).rename(study.get_take_directory(new_name))
        study.add_take(info.model_copy(update={"name": new_name, "subject": SUBJECT}))
    with study.editing() as settings:
        settings["annotate"] = {"moved_cameras": "ignore"}
    assert not annotate(study, workers=1).failed
    return study, truth


@pytest.fixture
def study_copy(annotated_study, tmp_path):
    """A copy of the study that a test may change, with its ground truth."""
    study, truth = annotated_study
    study = Study.open(shutil.copytree(study.root, tmp_path / study.root.name))

    def compute_errors_mm(take=FAULTY_TAKE):
        differences_m = load_labels(study, take).joints - truth[take].body().joints
        return 1000 * np.linalg.norm(differences_m, axis=-1).mean(axis=1)

    return SimpleNamespace(
        study=study,
        subject=SUBJECT,
        faulty_take=FAULTY_TAKE,
        clean_take=CLEAN_TAKE,
        tilted_frames=TILTED_FRAMES,
        interference_frames=INTERFERENCE_FRAMES,
        truth=truth,
        compute_errors_mm=compute_errors_mm,
        load_labels=lambda take=FAULTY_TAKE: load_labels(study, take),
    )


@pytest.fixture
def browser_page(browser):
    """A page that must raise no error, run no injected script, and make no external request."""
    page, unexpected_events = browser.new_page(viewport={"width": 1280, "height": 700}), []
    page.set_default_timeout(180_000)
    page.on("pageerror", unexpected_events.append)
    page.on("dialog", unexpected_events.append)
    local_prefixes = ("data:", "blob:", "file:", "http://127.0.0.1:")
    page.on(
        "request",
        lambda request: request.url.startswith(local_prefixes) or unexpected_events.append(request),
    )
    yield page
    page.close()
    assert not unexpected_events
