"""The shape-from-polarization networks against the paper's recipe, on a simulated set.

    python -m benchmarks.sfp [--core-minutes M] [--size PX] [PART]...

The training budget is CPU time on one thread, so that a busy machine favors no recipe. Runs are
cached and resumed. The default budget takes about 2.5 hours.
"""

import argparse
import time
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

from benchmarks.common import CACHE_DIRECTORY, list_cmu_motions, print_metric
from sfp_models.datasets.cache import pack_frames
from sfp_models.datasets.frames import load_labelled_frames, select_split
from sfp_models.datasets.samples import SampleDataset
from sfp_models.evaluation import evaluate
from sfp_models.inference.predictor import Predictor
from sfp_models.recipes import RECIPES, STAGES, StageName
from sfp_models.training import Options, train
from simulation.sfp_set import simulate_sfp_set

type RecipeChanges = dict[str, Any]

WORKING_DIRECTORY = CACHE_DIRECTORY / "sfp"
ABLATION_BUDGET_FRACTION = 0.2
TEST_FRAME_COUNT = 300
# Each ablation has a base recipe, the changes to it, and the paper's result.
NORMAL_ABLATIONS: dict[str, tuple[str, RecipeChanges, str]] = {
    "default": ("default", {}, "paper 7.10"),
    "no fused normal": ("default", {"normals.priors": "ambiguous"}, "paper 7.43"),
    "no priors": ("default", {"normals.priors": "none"}, "paper 13.89"),
    "colour": ("default", {"image": "color", "normals.priors": "none"}, "paper 19.49"),
    "tmm2022": ("tmm2022", {}, ""),
}
BODY_ABLATIONS: dict[str, RecipeChanges] = {
    "default": {},
    "pretrained ResNet-18": {"body.backbone": "resnet18", "body.pretrained": True},
    "HMR's head": {"body.head": "iterative"},
}


def get_simulated_dataset(size: int, subject_count: int = 300, frame_count: int = 40) -> Path:
    """Return the directory of a synthetic set. The first call simulates and caches it."""
    dataset = WORKING_DIRECTORY / f"set-{size}-{subject_count}"
    if not dataset.exists():
        start_s = time.process_time()
        simulate_sfp_set(
            dataset,
            subjects=subject_count,
            frames=frame_count,
            size=size,
            motions=list_cmu_motions("train"),
            test_motions=list_cmu_motions("test"),
        )
        fps = subject_count * frame_count / (time.process_time() - start_s)
        print_metric(f"Simulating at {size} px", f"{fps:.0f} frames/s per core")
    return dataset


def train_stage(
    size: int,
    name: str,
    recipe_name: str,
    changes: RecipeChanges,
    minutes: float,
    stage: StageName,
    normals_from: Path | None = None,
) -> Path:
    """Train or resume one stage of the run called `name`, and return the run's directory."""
    run = WORKING_DIRECTORY / f"{name}-{size}px-{minutes:g}min"
    has_gpu = torch.cuda.is_available()
    options = Options(
        minutes,
        stages=[stage],
        normals_from=normals_from,
        cache=WORKING_DIRECTORY / "cache",
        workers=None if has_gpu else 0,
        clock=time.monotonic if has_gpu else time.process_time,
    )
    recipe = RECIPES[recipe_name].changed(changes | {"size": size})
    dataset = get_simulated_dataset(size)
    progress = train(dataset, run, recipe, options, report=lambda line: None)[stage]
    value = f"{progress.samples:,} samples"
    print_metric(f"{name}, {stage}: trained", value, f"{minutes:g} core-minutes")
    return run


@cache
def evaluate_run(run: Path, size: int) -> Mapping[str, float]:
    return evaluate(run, get_simulated_dataset(size), frames=TEST_FRAME_COUNT).figures


def format_joint_errors(metrics: Mapping[str, float], prefix: str = "true_translation") -> str:
    """Format the mean errors over 20 and over 24 joints."""
    return f"{metrics[f'{prefix}_20_mm']:.1f}/{metrics[f'{prefix}_24_mm']:.1f} mm"


def benchmark_recipe(name: str, size: int, minutes: float) -> None:
    train_stage(size, name, name, {}, minutes, "normals")
    metrics = evaluate_run(train_stage(size, name, name, {}, minutes, "body"), size)
    normals = f"{metrics['normals_deg']:.2f} deg"
    joints = format_joint_errors(metrics)
    predicted_joints = format_joint_errors(metrics, "predicted_translation")
    surfaces = f"{metrics['naked_surface_mm']:.2f} to {metrics['clothed_surface_mm']:.2f} mm"
    print_metric(f"{name}: normals", normals, "< 7.1; 30% below eccv2020")
    print_metric(f"{name}: joints, true translation", joints, "25% below the mean pose")
    print_metric(f"{name}: joints, predicted translation", predicted_joints)
    print_metric(f"{name}: surface, naked to refined", surfaces, "lower")
    print_metric("Mean pose", format_joint_errors(metrics, "mean_pose"))
    print_metric("Linear method", f"{metrics['linear_deg']:.2f} deg", "paper 20.03")


def benchmark_normal_ablations(size: int, minutes: float) -> None:
    ablation_minutes = ABLATION_BUDGET_FRACTION * minutes
    for name, (recipe_name, changes, paper_result) in NORMAL_ABLATIONS.items():
        run = train_stage(size, name, recipe_name, changes, ablation_minutes, "normals")
        error_deg = evaluate_run(run, size)["normals_deg"]
        print_metric(f"{name}: normals", f"{error_deg:.2f} deg", paper_result)


def benchmark_body_without_normals(size: int, minutes: float) -> None:
    normals_run = train_stage(size, "default", "default", {}, minutes, "normals")
    changes = {"body.normals": False}
    run = train_stage(size, "no normals", "default", changes, minutes, "body", normals_run)
    joints = format_joint_errors(evaluate_run(run, size))
    print_metric("no normals: joints, true translation", joints, "paper 83.4/94.0")


def benchmark_body_ablations(size: int, minutes: float) -> None:
    normals_run = train_stage(size, "default", "default", {}, minutes, "normals")
    ablation_minutes = ABLATION_BUDGET_FRACTION * minutes
    for name, changes in BODY_ABLATIONS.items():
        run = train_stage(
            size, f"body {name}", "default", changes, ablation_minutes, "body", normals_run
        )
        joints = format_joint_errors(evaluate_run(run, size))
        print_metric(f"{name}: joints, true translation", joints)


def benchmark_speed(size: int, minutes: float) -> None:
    """Measure the throughput of data loading, and the latency of inference."""
    takes = load_labelled_frames(get_simulated_dataset(256, subject_count=10))
    for recipe in (RECIPES["default"], RECIPES["eccv2020"].changed({"size": 256})):
        frames = pack_frames(takes, recipe, WORKING_DIRECTORY / "cache")
        for stage in STAGES:
            loader = torch.utils.data.DataLoader(SampleDataset(frames, recipe, stage, seed=0), 16)
            start_s = time.process_time()
            rate = sum(len(batch["image"]) for batch in loader) / (time.process_time() - start_s)
            value = f"{rate:.0f} samples/s per core"
            print_metric(f"Loading {recipe.name}, {stage}", value, ">= 200")

    predictor = Predictor(train_stage(size, "default", "default", {}, minutes, "body"))
    take = select_split(load_labelled_frames(get_simulated_dataset(size)), "test")[0]
    cpu_times_s = []
    for index in range(10):
        start_s = time.process_time()
        normals = predictor.estimate_normals(take.read_image(index, "polarization"), take.camera)
        body = predictor.estimate_body(normals)
        networks_end_s = time.process_time()
        predictor.estimate_clothed_mesh(normals, body)
        cpu_times_s.append((networks_end_s - start_s, time.process_time() - networks_end_s))
    networks_s, refinement_s = np.median(cpu_times_s, axis=0)
    print_metric("Both networks on an image", f"{networks_s:.3f} s")
    print_metric("Refinement", f"{refinement_s:.3f} s", "< 0.5")


PARTS: dict[str, Callable[[int, float], None]] = {
    "default": partial(benchmark_recipe, "default"),
    "eccv2020": partial(benchmark_recipe, "eccv2020"),
    "normal-ablations": benchmark_normal_ablations,
    "no-normals": benchmark_body_without_normals,
    "body-ablations": benchmark_body_ablations,
    "speed": benchmark_speed,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--core-minutes", type=float, default=20, help="per recipe and stage")
    parser.add_argument("--size", type=int, default=128, help="the image size in pixels")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    for name in arguments.parts or PARTS:
        PARTS[name](arguments.size, arguments.core_minutes)


if __name__ == "__main__":
    main()
