"""The choice of a recipe's automatic settings: the networks' sizes and the batch sizes."""

from collections.abc import Sequence

import torch

from sfp_models.recipes import AUTOMATIC_SETTINGS, STAGES, Recipe, StageName

_GPU_NETWORKS = {
    "normals.width": 32,
    "normals.blocks": 2,
    "normals.patch": None,
    "body.backbone": "medium",
    "body.size": 256,
}
_GPU_BATCH_PIXELS: dict[StageName, int] = {"normals": 2**22, "body": 2**24}
"""A step on this many pixels takes a large GPU longer than the host needs to launch it."""
_LARGE_GPU_MEMORY_BYTES = 40 * 2**30
_MIN_STEPS_PER_EPOCH = 16


def get_gpu_memory_bytes() -> int:
    """Return the total memory of the first GPU, or 0 without one."""
    return torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0


def resolve_automatic_settings(
    recipe: Recipe,
    stored_recipe: Recipe | None,
    source_recipes: Sequence[tuple[StageName, Recipe]],
    frame_count: int,
    gpu_memory_bytes: int,
) -> Recipe:
    """Return `recipe` with a value for each of its `automatic` settings.

    Args:
        recipe: The requested recipe, whose values suit a CPU.
        stored_recipe: The recipe of the run that is being resumed. It takes precedence, so that
            a run resumes on any hardware.
        source_recipes: The stages that are initialized from another run, with its recipe. They
            keep that run's network.
        frame_count: The number of training frames.
        gpu_memory_bytes: The result of `get_gpu_memory_bytes`.
    """
    values: dict[str, object] = dict(_GPU_NETWORKS) if gpu_memory_bytes else {}
    for stage, source in source_recipes:
        keys = (key for key in _GPU_NETWORKS if key.startswith(stage) and key != "normals.patch")
        values |= {key: source.get_setting(key) for key in keys}
    if stored_recipe:
        values = {key: stored_recipe.get_setting(key) for key in AUTOMATIC_SETTINGS}
    elif gpu_memory_bytes:
        patch_side = None if "normals.patch" in recipe.automatic else recipe.normals.patch
        for stage in STAGES:
            side = (
                min(patch_side or recipe.size, recipe.size) if stage == "normals" else recipe.size
            )
            pixel_count = _GPU_BATCH_PIXELS[stage] * min(
                1, gpu_memory_bytes / _LARGE_GPU_MEMORY_BYTES
            )
            batch_size = int(min(pixel_count / side**2, frame_count / _MIN_STEPS_PER_EPOCH))
            minimum = getattr(recipe, stage).batch
            values[f"{stage}.batch"] = max(minimum, batch_size // minimum * minimum)
    changes = {key: value for key, value in values.items() if key in recipe.automatic}
    return recipe.changed(changes | {"name": recipe.name, "automatic": ()})
