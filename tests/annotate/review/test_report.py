"""The HTML report."""

import shutil
from unittest.mock import patch

import numpy as np

from annotate.quality.scoring import CHECKS, scores
from annotate.report import plots
from annotate.report.advice import CHECK_ADVICE
from annotate.run import annotate
from annotate.storage.decisions import RejectDecision, ReviewDecisions
from polarrig.io.images import encode_image
from polarrig_cli.report import report


def get_image_load_states(browser_page, selector):
    return browser_page.eval_on_selector_all(
        selector, "all => all.map(image => image.naturalWidth > 0)"
    )


def test_the_pages_show_the_statistics_and_escape_names(
    study_copy, run_cli, browser_page, tmp_path
):
    ReviewDecisions(frames=32, history=(RejectDecision(start=0, stop=4),)).save(
        study_copy.study, study_copy.faulty_take
    )
    annotate(study_copy.study, workers=1)
    calibration = study_copy.study.get_calibration_path("v1")
    calibration.with_suffix(".txt").write_text("<u id=injected>cam</u> misses by 0.4 px")
    calibration.with_suffix(".png").write_bytes(encode_image(".png", np.zeros((9, 9), np.uint8)))
    with patch(
        "annotate.report.take_page.load_camera_warnings",
        lambda handle: [f"{handle.name}: color2 is mirrored."],
    ):
        run_cli("report", study_copy.study.root, "--workers", 1)
    moved_report = shutil.move(study_copy.study.root / "report", tmp_path / "sent by mail")

    browser_page.goto((moved_report / "index.html").as_uri())
    assert browser_page.inner_text("h1") == study_copy.study.root.name
    assert "93.8%" in browser_page.inner_text(".headline")
    assert "rejected in review\t4\t" in browser_page.inner_text("#yield")
    assert study_copy.subject in browser_page.inner_text("#subjects")
    assert "<u id=injected>cam</u> misses" in browser_page.inner_text("#calibrations")
    assert get_image_load_states(browser_page, "#calibrations img") == [True]
    assert not browser_page.query_selector("#injected")
    assert browser_page.inner_text("#warnings").count(study_copy.clean_take) == 1
    assert "Likely reason" in browser_page.inner_text("#checks")
    take_links = browser_page.locator("#takes td:first-child a")
    browser_page.click("#takes button:has-text('labelled')")
    assert take_links.all_inner_texts() == [study_copy.clean_take, study_copy.faulty_take]
    for direction, first_take in (
        ("descending", study_copy.faulty_take),
        ("ascending", study_copy.clean_take),
    ):
        browser_page.press("#takes button:has-text('worst score')", "Enter")
        assert browser_page.inner_text(f"#takes [aria-sort={direction}]") == "worst score"
        assert take_links.first.inner_text() == first_take

    browser_page.locator("#worst a").first.click()
    browser_page.wait_for_selector("#over-time")
    browser_page.wait_for_load_state()
    assert browser_page.inner_text("h1") == study_copy.faulty_take
    assert browser_page.title().startswith(study_copy.faulty_take)
    worst = 4 + scores(study_copy.load_labels().evidence)[4:].argmax()
    assert browser_page.inner_text("#worst b") == f"Frame {worst}"
    assert browser_page.inner_text(":target b") == f"Frame {worst}"
    assert "What to do" in browser_page.inner_text(":target")
    assert get_image_load_states(browser_page, "#worst .frame:first-of-type img") == [True] * 4
    assert get_image_load_states(browser_page, "#polarization img") == [True]
    assert browser_page.locator("#cameras tr").count() == 1 + 7
    assert "nan" not in browser_page.inner_text("main").lower().split()
    assert not browser_page.query_selector("#injected")


def test_a_rerun_rewrites_only_changed_takes_and_removes_withdrawn_subjects(study_copy):
    directory = report(study_copy.study.root, workers=1).path.parent
    inodes = {path: path.stat().st_ino for path in sorted(directory.rglob("*.html"))}

    def list_rewritten_pages():
        return [path.stem for path, inode in inodes.items() if path.stat().st_ino != inode]

    report(study_copy.study)
    assert not list_rewritten_pages()
    study_copy.study.get_calibration_path("v1").with_suffix(".txt").write_text("A late verdict")
    assert "A late verdict" in report(study_copy.study).path.read_text("utf-8")
    ReviewDecisions(frames=32, history=(RejectDecision(start=0, stop=1),)).save(
        study_copy.study, study_copy.clean_take
    )
    annotate(study_copy.study, workers=1)
    report(study_copy.study.root, workers=1)
    assert (
        study_copy.clean_take in list_rewritten_pages()
        and study_copy.faulty_take not in list_rewritten_pages()
    )

    with study_copy.study.editing() as settings:
        settings["subjects"][study_copy.subject] = {"withdrawn": True}
    assert "Zoë" not in report(study_copy.study.root, workers=1).path.read_text("utf-8")
    assert not list(directory.glob("takes/*"))


def test_a_take_without_labels_is_skipped_and_named(study_copy, run_cli):
    (study_copy.study.get_results_directory(study_copy.clean_take) / "labels.npz").unlink()
    assert (
        f"Left out: {study_copy.clean_take}"
        in run_cli("report", study_copy.study.root, "--workers", 1).output
    )
    assert len(list(study_copy.study.root.glob("report/takes/*"))) == 1


def test_every_check_has_a_likely_reason_and_a_remedy():
    assert {check.measure for check in CHECKS} == set(CHECK_ADVICE)


def test_a_downsampled_plot_preserves_a_single_outlier():
    values = np.zeros(20_000)
    values[12_345] = 5
    assert plots.build_area_path(values, max_value=2, column_count=10).count("V0H") == 1
    assert plots.build_bands_path(np.array([False, True, True, False])) == "M25.00 0V100H75.00V0Z"
