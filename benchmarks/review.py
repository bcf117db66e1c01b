"""The recall of the quality flags, and the speed of the report and the review page.

    python -m benchmarks.review [flags] [report] [page]

All takes are simulated, with injected sensor faults.
"""

import shutil
import time
from dataclasses import replace

import numpy as np

from annotate.labels import load_labels
from annotate.pipeline.finished_takes import find_finished_takes
from annotate.pipeline.fit_metrics import FitEvaluator
from annotate.pipeline.stages.body_shape import ShapeSources, StoredShape, get_shape_paths
from annotate.pipeline.stages.frame_fit import AnnotatorFactory
from annotate.pipeline.stages.subject_detection import SUBJECT_DETECTION
from annotate.quality.scoring import CHECKS, find_dominant_checks, scores
from annotate.review.page import serve_review_page
from annotate.review.session import reviewing
from annotate.run import annotate
from annotate.storage.takes import group_by_subject, open_subject_takes
from benchmarks.common import (
    CACHE_DIRECTORY,
    link_directory,
    list_cmu_motions,
    print_metric,
    record_cpu_times,
    run_polarrig,
    run_selected_parts,
)
from benchmarks.faults import generate_faults, inject_faults
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from simulation.conditions import Conditions
from simulation.simulate import simulate
from simulation.truth import load_truth

BAD_FRAME_ERROR_M, GOOD_FRAME_ERROR_M = 0.03, 0.015


def open_faulty_study() -> Study:
    """Return the study with injected faults. The first call simulates and caches it."""
    directory = CACHE_DIRECTORY / "faults"
    if not directory.exists():
        staging_directory = CACHE_DIRECTORY / "faults-unfinished"
        shutil.rmtree(staging_directory, ignore_errors=True)
        motions = list_cmu_motions("test")
        with inject_faults(generate_faults(frame_count=360, interval=120, seed=701)):
            simulate(
                staging_directory,
                subjects=len(motions),
                frames=360,
                seed=701,
                motions=motions,
                conditions=Conditions(fps=15),
            )
        staging_directory.rename(directory)
    return Study.open(directory)


def load_metrics_and_errors(study: Study) -> tuple[np.ndarray, FloatArray, int]:
    """Return the labelled frames' quality metrics and true errors, and the total frame count."""
    metrics, errors_m, frame_count = [], [], 0
    for name in study.take_names():
        labels = load_labels(study, name)
        residuals_m = labels.joints - load_truth(study, name).body().joints
        errors_m.append(np.linalg.norm(residuals_m, axis=-1).mean(axis=1)[labels.labelled])
        metrics.append(labels.evidence[labels.labelled])
        frame_count += len(labels.labelled)
    return np.concatenate(metrics), np.concatenate(errors_m), frame_count


def benchmark_flags() -> None:
    study, start_s = open_faulty_study(), time.process_time()
    shutil.rmtree(study.root / "results", ignore_errors=True)
    with record_cpu_times(FitEvaluator, FitEvaluator.compute_metrics.__name__) as metric_times_s:
        assert not annotate(study, workers=1).failed
    annotate_s = time.process_time() - start_s
    metrics, errors_m, frame_count = load_metrics_and_errors(study)
    is_bad, is_flagged = errors_m > BAD_FRAME_ERROR_M, scores(metrics) >= 1
    print_metric("Labelled frames", f"{len(errors_m)} of {frame_count}")
    print_metric("With over 30 mm of true error", f"{is_bad.sum()} ({is_bad.mean():.1%})")

    def format_recall(frame_scores: FloatArray) -> str:
        """Count the bad frames among the 5% of frames with the highest scores."""
        count = is_bad[np.argsort(-np.nan_to_num(frame_scores))[: len(is_bad) // 20]].sum()
        return f"{count / is_bad.sum():.0%} ({count})"

    unpolarized_metrics = metrics.copy()
    unpolarized_metrics["polar_gain"] = np.nan
    print_metric("Of those, in the worst-ranked 5%", format_recall(scores(metrics)), "at least 90%")
    print_metric("  without the polarization view", format_recall(scores(unpolarized_metrics)))
    print_metric("  ranked by reprojection alone", format_recall(metrics["reprojection_px"]))
    print_metric("  ranked by cloud distance alone", format_recall(metrics["cloud_miss_m"]))
    print_metric("Of those, flagged", f"{is_flagged[is_bad].mean():.0%}")
    false_positive_rate = is_flagged[errors_m < GOOD_FRAME_ERROR_M].mean()
    print_metric("Of the frames under 15 mm, flagged", f"{false_positive_rate:.1%}")
    counts = np.bincount(find_dominant_checks(metrics[is_bad & is_flagged]), minlength=len(CHECKS))
    for check, count in zip(CHECKS, counts, strict=True):
        print_metric(f"  cause: {check.name}", str(count))
    metric_ms, total_ms = 1000 * sum(metric_times_s) / frame_count, 1000 * annotate_s / frame_count
    value = f"{metric_ms:.1f} of {total_ms:.0f} ms"
    print_metric("CPU per frame: the quality metrics, of all `annotate`", value)


def build_replicated_study(take_count: int) -> Study:
    """Build a study of `take_count` annotated takes, as hard links to the faulty study's takes."""
    source = open_faulty_study()
    annotate(source, workers=1)
    directory = CACHE_DIRECTORY / f"faults-{take_count}"
    shutil.rmtree(directory, ignore_errors=True)
    link_directory(source.root, directory, "report")
    study, originals = Study.open(directory), list(find_finished_takes(source)[0].values())
    original_by_name = {
        f"take {index}": originals[index % len(originals)]
        for index in range(len(originals), take_count)
    }
    for name, original in original_by_name.items():
        original_directory = source.get_take_directory(original.handle.name)
        link_directory(original_directory, study.get_take_directory(name), "take.json")
        study.add_take(original.handle.info.model_copy(update={"name": name}))

    # The shapes, detections and fits are copied, which is much faster than annotating each take.
    handles = open_subject_takes(study, {})
    for subject, takes in group_by_subject(handles).items():
        for path in get_shape_paths(study, subject):
            shape = StoredShape.load(path)
            assert shape is not None
            replace(shape, sources=ShapeSources.from_takes(takes, ())).save(path)
    factory = AnnotatorFactory(handles)
    for name, original in original_by_name.items():
        annotator = factory.create_annotator(name)
        assert annotator is not None
        detection_caches = (
            SUBJECT_DETECTION.open_cache(original.handle),
            SUBJECT_DETECTION.open_cache(annotator.handle),
        )
        fit_caches = original.fit_cache, annotator.fit_cache
        for original_cache, cache in (detection_caches, fit_caches):
            for start in original_cache.list_chunk_starts():
                cache.save_chunk(start, **original_cache.load_chunks([start]))
        annotator.write_labels()
    return study


def benchmark_report() -> None:
    for take_count in (16, 156):
        study = build_replicated_study(take_count)
        for run_name in ("first", "again"):
            usage = run_polarrig("report", study.root, "--workers", 1)
            value = f"{usage.cpu_s:.1f} s CPU, {usage.peak_mb:.0f} MB"
            print_metric(f"report, {take_count} takes, {run_name}", value)


# This measures the time from the next key event until the status changes to a text that contains
# `expectedText`, and until the browser has painted that.
_KEY_LATENCY_SCRIPT = """(expectedText) => { window.keyLatenciesMs = new Promise((resolve) => {
    const readStatus = () => document.querySelector("#status").textContent;
    const oldStatus = readStatus();
    addEventListener("keydown", ({ timeStamp }) => {
        const observer = new MutationObserver(() => {
            if (readStatus() === oldStatus || !readStatus().includes(expectedText)) return;
            observer.disconnect();
            const updateMs = performance.now() - timeStamp;
            const onPainted = () => resolve([updateMs, performance.now() - timeStamp]);
            requestAnimationFrame(() => setTimeout(onPainted));
        });
        observer.observe(document.body, { subtree: true, childList: true });
    }, { once: true, capture: true });
}); }"""


def benchmark_page() -> None:
    from playwright.sync_api import sync_playwright

    study = build_replicated_study(156)
    with (
        reviewing(study) as review,
        serve_review_page(review) as url,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1600, "height": 900})
        page.goto(url)
        page.wait_for_selector("#cameras image", timeout=120_000)

        def time_key(key: str, expected_text: str = "") -> FloatArray:
            time.sleep(1)  # A user looks at a frame for about this long.
            page.evaluate(_KEY_LATENCY_SCRIPT, expected_text)
            page.keyboard.press(key)
            return np.array(page.evaluate("window.keyLatenciesMs")) / 1000

        def time_mute_key(key: str) -> FloatArray:
            time_key("n")
            return time_key(key, "Refitted")

        time_key("n")
        results = {
            "Next in the queue": ([time_key("n") for _ in range(10)], "0.2 s"),
            "Accept, and next": ([time_key("y") for _ in range(10)], "0.2 s"),
            "A step along the take": ([time_key(key) for key in "lllljjjj"], "0.2 s"),
            "Mute a view, and refit": ([time_mute_key(key) for key in "123123"], "1 s"),
        }
    for name, (latencies_s, target) in results.items():
        update_s, paint_s = np.median(latencies_s, axis=0)
        value = f"{update_s:.2f}, {paint_s:.2f} ({np.max(latencies_s):.2f}) s"
        print_metric(f"{name}: in the page, painted (slowest)", value, target)


PARTS = {"flags": benchmark_flags, "report": benchmark_report, "page": benchmark_page}

if __name__ == "__main__":
    run_selected_parts(PARTS)
