"""Checks that a training run may start, resume, or reuse another run's weights."""

from collections.abc import Sequence

from polarrig.errors import PolarrigError
from sfp_models.checkpoints import RUN_INFO_FILE, TrainingRun
from sfp_models.recipes import STAGES, StageName

LOCK_FILE = ".lock"


def require_compatible_sources(
    run: TrainingRun,
    stages: Sequence[StageName],
    initial_run: TrainingRun | None,
    normals_run: TrainingRun | None,
) -> None:
    """Check that other runs' weights mean the same in `run`, and overwrite none of its own.

    Args:
        run: The run to train.
        stages: The stages to train.
        initial_run: The run of `Options.start_from`.
        normals_run: The run of `Options.normals_from`.

    Raises:
        PolarrigError: If a source cannot be used.
    """
    recipe = run.info.recipe
    for source in (initial_run, normals_run):
        if source and (rays := source.info.recipe.normals.rays) != recipe.normals.rays:
            raise PolarrigError(
                f"{source.directory} has normals.rays={rays}, but the recipe has "
                f"{recipe.normals.rays}. Pass --set normals.rays={str(rays).lower()}."
            )
    if normals_run is None:
        return
    if not stages:
        raise PolarrigError(
            "--normals-from leaves only stage 2 to train, which --stage excludes. Omit --stage."
        )
    if run.get_last_checkpoint_path("normals").exists():
        raise PolarrigError(
            f"{run.directory} has its own trained stage 1, which --normals-from would overwrite. "
            "Use a different --out, or --stage body instead of --normals-from."
        )
    source_recipe = normals_run.info.recipe
    if (source_recipe.size, source_recipe.crop) != (recipe.size, recipe.crop):
        raise PolarrigError(
            f"{normals_run.directory} was trained with a different crop than size={recipe.size}, "
            f"crop={recipe.crop}. Pass --size {source_recipe.size} "
            f"--set crop={str(source_recipe.crop).lower()}, or fine-tune it with --start-from."
        )


def require_resumable(run: TrainingRun, stages: Sequence[StageName]) -> None:
    """Check that `run.directory` is new, or holds a run that training `stages` can resume.

    A setting may change only if no stored checkpoint depends on it.

    Raises:
        PolarrigError: If the directory has unrelated files, or a run with different settings.
    """
    if not (run.directory / RUN_INFO_FILE).exists():
        if any(path.name != LOCK_FILE for path in run.directory.glob("*")):
            raise PolarrigError(
                f"{run.directory} is not empty and has no {RUN_INFO_FILE}. "
                "Pass a new directory as --out."
            )
        return
    started_stages = {stage for stage in STAGES if run.get_best_checkpoint_path(stage).exists()}
    changeable_keys = {"name", "outline", *set(STAGES) - started_stages}
    stored, requested = (
        {
            "body model": info.body_model_digests,
            "dataset": info.data,
            "recipe": info.recipe.model_dump(exclude=changeable_keys),
            "--minutes": info.minutes if started_stages.intersection(stages) else None,
            "--seed": info.seed,
        }
        for info in (TrainingRun.open(run.directory).info, run.info)
    )
    for name in stored:
        if started_stages and stored[name] != requested[name]:
            difference = _describe_difference(stored[name], requested[name])
            unit = " minutes for each stage" if name == "--minutes" else ""
            raise PolarrigError(
                f"{run.directory} was started with a different {name} ({difference}{unit}). "
                "Repeat the original command to resume it, or use a different --out."
            )


def _describe_difference(stored: object, requested: object, key_path: str = "") -> str:
    """Describe the first differing value of two unequal, possibly nested, settings."""
    if isinstance(stored, dict) and isinstance(requested, dict):
        key = next(key for key in stored | requested if stored.get(key) != requested.get(key))
        return _describe_difference(stored.get(key), requested.get(key), f"{key_path}.{key}")
    values = f"stored {stored!r}, requested {requested!r}"
    return f"{key_path.removeprefix('.')}: {values}" if key_path else values
