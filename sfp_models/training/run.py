"""`polarrig sfp train`: training of both stages on a dataset, resuming from any checkpoints."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

from fitting.model_files import BUNDLED_PATH, load_body_model
from polarrig.utils.files import compute_fingerprint, write_text
from polarrig.utils.locks import acquire_lock
from sfp_models.checkpoints import (
    RUN_INFO_FILE,
    RunInfo,
    TrainingCamera,
    TrainingRun,
    load_checkpoint,
)
from sfp_models.datasets.cache import pack_frames
from sfp_models.datasets.frames import (
    LabelledFrames,
    list_subjects,
    load_labelled_frames,
    require_matching_body_model,
    split_training_and_validation,
)
from sfp_models.datasets.samples import SampleDataset
from sfp_models.networks.factory import build_body_network, build_normal_network, move_to_device
from sfp_models.recipes import RECIPES, STAGES, Recipe, StageName
from sfp_models.training.baseline import describe_baseline_failure
from sfp_models.training.distributed import DistributedContext, join_process_group
from sfp_models.training.options import Options
from sfp_models.training.preconditions import (
    LOCK_FILE,
    require_compatible_sources,
    require_resumable,
)
from sfp_models.training.sizing import get_gpu_memory_bytes, resolve_automatic_settings
from sfp_models.training.tasks import BodyTask, NormalTask, TrainingTask
from sfp_models.training.trainer import Trainer, TrainingProgress

_SIZE_MULTIPLE_PX = 64
_DEFAULT_OPTIONS = Options()


def train(
    dataset: Path,
    out: Path,
    recipe: Recipe = RECIPES["default"],
    options: Options = _DEFAULT_OPTIONS,
    report: Callable[[str], None] = print,
) -> dict[StageName, TrainingProgress]:
    """Train the normal and body networks. Repeating a call resumes an interrupted run.

    Args:
        dataset: The root directory of an export, a simulated set or the original PHSPD.
        out: The run's directory, which must be new or hold a run with the same settings.
        recipe: The networks and schedules. Its `size` is reduced to fit smaller images, and its
            `automatic` settings are chosen for the hardware.
        options: The time budget, stages, initial weights and resources.
        report: Receives a summary of the run, and then one line for each checkpoint.

    Returns:
        The final progress of each stage that was trained.

    Raises:
        PolarrigError: If the dataset, the body model, `out` or a source run is unusable, or if
            training diverges or runs out of GPU memory.
    """
    takes = load_labelled_frames(dataset, options.every)
    training, validation = split_training_and_validation(takes)
    recipe = _limit_size_to_images(recipe, training)
    initial_run = TrainingRun.open(options.start_from) if options.start_from else None
    normals_run = TrainingRun.open(options.normals_from) if options.normals_from else None
    source_runs = [source for source in (initial_run, normals_run) if source]
    recipe = _resolve_recipe(recipe, out, initial_run, normals_run, sum(map(len, training)))
    run = TrainingRun(out, _build_run_info(recipe, options, training, validation, source_runs))
    stages = [stage for stage in options.stages if not (normals_run and stage == "normals")]

    require_compatible_sources(run, stages, initial_run, normals_run)
    # These two loads only detect a different body model or a bad checkpoint before the slow work.
    if initial_run and "body" in stages and initial_run.get_best_checkpoint_path("body").exists():
        initial_run.load_body_models(options.body_model or BUNDLED_PATH)
    if "normals" not in stages:
        (normals_run or run).load_weights(build_normal_network(recipe), "normals")

    cache_directory, results = options.cache or out / "cache", {}
    with (
        join_process_group(options.workers, options.mixed_precision, options.clock) as context,
        _lock_run_directory(run, stages, context),
    ):
        if context.rank == 0:
            report(_format_summary(training, validation, recipe, context))
            if normals_run and not run.get_last_checkpoint_path("body").exists():
                checkpoint = load_checkpoint(normals_run.get_best_checkpoint_path("normals"))
                run.save_checkpoint(run.get_best_checkpoint_path("normals"), checkpoint)
        training_frames = pack_frames(training, recipe, cache_directory)
        validation_frames = pack_frames(validation, recipe, cache_directory)
        for stage in stages:
            context.wait_for_all_ranks()
            torch.manual_seed(options.seed)
            training_set = SampleDataset(training_frames, recipe, stage, options.seed)
            validation_set = SampleDataset(validation_frames, recipe, stage, seed=None)
            task = _build_task(stage, run, initial_run, context.device)
            trainer = Trainer(run, task, training_set, validation_set, context)
            initial_path = initial_run.get_best_checkpoint_path(stage) if initial_run else None
            is_fine_tuning = initial_path is not None and initial_path.exists()
            results[stage] = trainer.train_stage(report, is_fine_tuning=is_fine_tuning)
        if context.rank == 0 and "body" in results:
            error_mm = results["body"].best_error
            if message := describe_baseline_failure(error_mm, run.info, validation):
                report(message)
        context.wait_for_all_ranks()
        if context.rank == 0 and options.cache is None:
            shutil.rmtree(cache_directory)
    return results


def _limit_size_to_images(recipe: Recipe, takes: Sequence[LabelledFrames]) -> Recipe:
    shortest_side = min(min(take.camera.size) for take in takes)
    max_size = max(1, shortest_side // _SIZE_MULTIPLE_PX) * _SIZE_MULTIPLE_PX
    return recipe.model_copy(update={"size": min(recipe.size, max_size)})


def _resolve_recipe(
    recipe: Recipe,
    run_directory: Path,
    initial_run: TrainingRun | None,
    normals_run: TrainingRun | None,
    frame_count: int,
) -> Recipe:
    """Choose the automatic settings from the run being resumed, the source runs or the hardware."""
    stored_recipe = None
    if (run_directory / RUN_INFO_FILE).exists():
        stored_run = TrainingRun.open(run_directory)
        if any(stored_run.get_best_checkpoint_path(stage).exists() for stage in STAGES):
            stored_recipe = stored_run.info.recipe
    sources = zip(STAGES, (normals_run or initial_run, initial_run), strict=True)
    source_recipes = [(stage, source.info.recipe) for stage, source in sources if source]
    return resolve_automatic_settings(
        recipe, stored_recipe, source_recipes, frame_count, get_gpu_memory_bytes()
    )


def _build_run_info(
    recipe: Recipe,
    options: Options,
    training: Sequence[LabelledFrames],
    validation: Sequence[LabelledFrames],
    source_runs: Sequence[TrainingRun],
) -> RunInfo:
    """Describe the run, after checking that the body model matches the labels."""
    takes = [*training, *validation]
    gender_counts = Counter(take.gender for take in takes).most_common()
    models = {gender: load_body_model(options.body_model, gender) for gender, _ in gender_counts}
    for take in takes:
        require_matching_body_model(take, models[take.gender])
    joints = np.concatenate(
        [take.bodies.joints - take.bodies.translations[:, None] for take in training]
    )
    fingerprints = [[take.fingerprint for take in split] for split in (training, validation)]
    inherited_subjects = {subject for source in source_runs for subject in source.info.trained_on}
    cameras = sorted((take.camera for take in training), key=lambda camera: camera.focal_px)
    return RunInfo(
        recipe=recipe,
        seed=options.seed,
        minutes=options.minutes,
        data=compute_fingerprint(fingerprints),
        trained_on=sorted({take.subject_id for take in training} | inherited_subjects),
        camera=TrainingCamera.from_camera(cameras[(len(cameras) - 1) // 2]),
        body_model=options.body_model.expanduser().resolve() if options.body_model else None,
        body_model_digests={gender: model.digest for gender, model in models.items()},
        mean_joints=joints.mean(0).tolist(),
    )


@contextmanager
def _lock_run_directory(
    run: TrainingRun, stages: Sequence[StageName], context: DistributedContext
) -> Iterator[None]:
    """Lock the run's directory and write run.json, if the directory is new or resumable."""
    require_resumable(run, stages)  # On every rank, so that none is left waiting for rank 0.
    context.wait_for_all_ranks()
    with ExitStack() as stack:
        if context.rank == 0:
            message = f"{run.directory} is being trained by another process. Use a different --out."
            stack.enter_context(acquire_lock(run.directory / LOCK_FILE, message))
            write_text(run.directory / RUN_INFO_FILE, run.info.model_dump_json(indent=1))
        context.wait_for_all_ranks()
        yield


def _build_task(
    stage: StageName, run: TrainingRun, initial_run: TrainingRun | None, device: torch.device
) -> TrainingTask:
    """Build a stage's networks on `device`, and load their initial weights."""
    recipe = run.info.recipe
    normal_network = build_normal_network(recipe)
    move_to_device(normal_network, device)
    if stage == "normals":
        if initial_run:
            initial_run.load_weights(normal_network, stage)
        return NormalTask(normal_network)
    run.load_weights(normal_network, "normals")
    body_network = build_body_network(recipe, run.load_body_models())
    if initial_run and initial_run.get_best_checkpoint_path(stage).exists():
        initial_run.load_weights(body_network, stage)
    elif recipe.body.pretrained and not run.get_last_checkpoint_path(stage).exists():
        body_network.backbone.load_imagenet_weights()
    move_to_device(body_network, device)
    return BodyTask(body_network, normal_network if recipe.body.normals else None)


def _format_summary(
    training: Sequence[LabelledFrames],
    validation: Sequence[LabelledFrames],
    recipe: Recipe,
    context: DistributedContext,
) -> str:
    summary = (
        f"Training {recipe.name} at {recipe.size} px on {context}: "
        f"{_format_frame_count(training)}, and {_format_frame_count(validation)} to validate."
    )
    if list_subjects(training) == list_subjects(validation):
        summary += (
            "\nValidation is not independent: with one subject to train on, it uses the last tenth "
            "of that subject's takes, so expect larger errors on other people."
        )
    return summary


def _format_frame_count(takes: Sequence[LabelledFrames]) -> str:
    subject_count = len(list_subjects(takes))
    return f"{sum(map(len, takes)):,} frames of {subject_count} subject{'s' * (subject_count > 1)}"
