"""The precision and recall of the quality flags, and the CPU time of the joints' uncertainty.

python -m benchmarks.flags [test] [train] [real]
"""

import time
from collections import Counter
from functools import partial
from itertools import combinations

import numpy as np

from annotate.labels import Labels, load_labels
from annotate.pipeline.fit_metrics import FitEvaluator
from annotate.quality.scoring import CHECKS, FLAG_THRESHOLD, find_dominant_checks, scores
from annotate.run import annotate
from benchmarks.common import print_metric, record_cpu_times, run_selected_parts
from benchmarks.flag_footage import CAMERA_NUMBERS, DETECTOR_NAMES, open_real_study
from benchmarks.flag_studies import RIGS, Split, iterate_flag_takes
from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from polarrig.utils.arrays import BoolArray
from simulation.truth import load_truth

GOOD_FRAME_ERROR_M, BAD_FRAME_ERROR_M = 0.015, 0.04
BAD_JOINT_ERROR_M, BAD_ANKLE_ERROR_M = 0.2, 0.1


def annotate_take(study: Study) -> Labels:
    """Annotate a study of one take, and return its labels."""
    failures = annotate(study, workers=1).failed
    assert not failures, failures
    return load_labels(study, study.take_names()[0])


def format_flagged_fraction(metrics: np.ndarray, is_selected: BoolArray) -> str:
    """Count the flagged frames among the selected records of `MEASURES`."""
    count = (scores(metrics[is_selected]) >= FLAG_THRESHOLD).sum()
    return f"{count} of {is_selected.sum()} ({count / max(is_selected.sum(), 1):.1%})"


def print_causes(metrics: np.ndarray) -> None:
    """Print how many of the flagged records each check determines."""
    indices = find_dominant_checks(metrics[scores(metrics) >= FLAG_THRESHOLD])
    for index, count in Counter(indices.tolist()).most_common():
        print_metric(f"  cause: {CHECKS[index].name}", str(count))


def benchmark_simulated_takes(split: Split) -> None:
    for rig in RIGS:
        takes = [take for take in iterate_flag_takes(split) if take.rig == rig]
        studies, start_s = [take.open_study() for take in takes], time.process_time()
        # This method is the first to read the cached uncertainty, so it includes its cost.
        with record_cpu_times(FitEvaluator, "_measure_uncertainty") as cpu_times_s:
            all_labels = list(map(annotate_take, studies))
        cpu_fraction = sum(cpu_times_s) / (time.process_time() - start_s)
        truths = [load_truth(study, study.take_names()[0]).body().joints for study in studies]
        residuals_m = np.concatenate([labels.joints for labels in all_labels]) - np.vstack(truths)
        errors_m = np.linalg.norm(residuals_m, axis=-1).mean(axis=1)
        metrics = np.concatenate([labels.evidence for labels in all_labels])
        is_good, is_bad = errors_m < GOOD_FRAME_ERROR_M, errors_m > BAD_FRAME_ERROR_M
        format_flagged = partial(format_flagged_fraction, metrics)
        print_metric(f"{rig}: labelled frames, flagged", format_flagged(np.isfinite(errors_m)))
        print_metric(f"{rig}: over 40 mm, flagged", format_flagged(is_bad), "at least 95%")
        print_metric(f"{rig}: within 15 mm, flagged", format_flagged(is_good), "under 1%")
        print_causes(metrics[is_good])
        kinds = np.repeat([take.kind for take in takes], [len(truth) for truth in truths])
        for kind in ("lying", "short"):
            print_metric(f"  of a {kind} subject", format_flagged(is_good & (kinds == kind)))
        print_metric(f"{rig}: the uncertainty's CPU time", f"{cpu_fraction:.1%}", "at most 2%")


def benchmark_real_take() -> None:
    """Compare each pair of cameras, and the take with hidden legs, with all four cameras."""
    for detector in DETECTOR_NAMES:
        reference = annotate_take(open_real_study(detector))
        value = format_flagged_fraction(reference.evidence, reference.labelled)
        print_metric(f"{detector}, four cameras: flagged", value)
        for pair in combinations(CAMERA_NUMBERS, 2):
            labels = annotate_take(open_real_study(detector, pair))
            errors_m = np.linalg.norm(labels.joints - reference.joints, axis=-1).max(axis=1)
            format_flagged = partial(format_flagged_fraction, labels.evidence)
            name = f"{detector}, cameras {pair}: worst joint"
            print_metric(f"{name} over 200 mm", format_flagged(errors_m > BAD_JOINT_ERROR_M))
            print_metric(f"{name} under 100 mm", format_flagged(errors_m < BAD_JOINT_ERROR_M / 2))
    reference = annotate_take(open_real_study("MediaPipe"))
    labels = annotate_take(open_real_study("MediaPipe", hide_legs=True))
    residuals_m = (labels.joints - reference.joints)[
        :, [SmplJoint.LEFT_ANKLE, SmplJoint.RIGHT_ANKLE]
    ]
    is_wrong = np.linalg.norm(residuals_m, axis=-1).mean(axis=1) > BAD_ANKLE_ERROR_M
    value = format_flagged_fraction(labels.evidence, is_wrong)
    print_metric("Hidden legs: ankles over 100 mm, flagged", value)
    print_causes(labels.evidence[is_wrong])


PARTS = {
    "test": partial(benchmark_simulated_takes, "test"),
    "train": partial(benchmark_simulated_takes, "train"),
    "real": benchmark_real_take,
}

if __name__ == "__main__":
    run_selected_parts(PARTS)
