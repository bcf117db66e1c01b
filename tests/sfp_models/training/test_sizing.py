"""Tests of the settings that training chooses for the hardware."""

import pytest

from sfp_models.recipes import RECIPES, Recipe
from sfp_models.training.sizing import resolve_automatic_settings

DEFAULT = RECIPES["default"]
LARGE_GPU_BYTES = 80 * 2**30


def resolve_recipe(recipe, *, stored=None, sources=(), frame_count=50_000, memory=LARGE_GPU_BYTES):
    return resolve_automatic_settings(recipe, stored, sources, frame_count, memory)


def test_cpu_keeps_the_small_networks():
    assert resolve_recipe(DEFAULT, memory=0) == Recipe()


def test_batches_grow_with_the_memory_and_the_dataset():
    large, small = resolve_recipe(DEFAULT), resolve_recipe(DEFAULT, memory=8 * 2**30)
    assert (large.normals.width, large.body.backbone) == (32, "medium")
    assert (large.normals.batch, large.body.batch) == (64, 256)
    assert (small.normals.batch, small.body.batch) == (16, 48)
    assert resolve_recipe(DEFAULT, frame_count=100).body.batch == 16


def test_explicit_settings_are_kept_even_if_they_equal_the_defaults():
    recipe = resolve_recipe(DEFAULT.changed({"normals.width": 16, "body.batch": 16}))
    assert (recipe.normals.width, recipe.body.batch) == (16, 16)


@pytest.mark.parametrize("name", ["eccv2020", "tmm2022", "hmr"])
def test_published_recipes_are_unchanged(name):
    assert resolve_recipe(RECIPES[name]) == RECIPES[name]


def test_run_resumes_with_its_own_settings_on_other_hardware():
    gpu_recipe = resolve_recipe(DEFAULT)
    assert resolve_recipe(DEFAULT, stored=gpu_recipe, memory=0) == gpu_recipe
    assert resolve_recipe(DEFAULT, stored=Recipe()) == Recipe()


def test_source_run_sets_the_network_but_not_the_batch():
    recipe = resolve_recipe(DEFAULT, sources=[("normals", resolve_recipe(DEFAULT))], memory=0)
    assert (recipe.normals.width, recipe.normals.batch, recipe.body.backbone) == (32, 16, "slim")
