"""Tests of recipe overrides and learning-rate schedules."""

import pytest

from sfp_models.recipes import RECIPES, build_recipe


def test_paper_schedule_drops_the_learning_rate_at_the_published_epochs():
    normals, body = RECIPES["eccv2020"].normals, RECIPES["eccv2020"].body
    normal_rates = [normals.compute_learning_rate(epoch / 20) for epoch in (14.9, 15)]
    body_rates = [body.compute_learning_rate(epoch / 30) for epoch in (4.9, 5)]
    assert normal_rates == pytest.approx([1e-3, 1e-4])
    assert body_rates == pytest.approx([1e-3, 1e-4])


def test_assignments_extend_the_recipe_name_and_size_does_not():
    recipe = build_recipe("default", ["body.normals=false", "normals.patch=null"], size=128)
    assert recipe.name == "default body.normals=false normals.patch=null"
    assert (recipe.body.normals, recipe.normals.patch, recipe.size) == (False, None, 128)


def test_misspelt_setting_gets_a_suggestion(run_cli, sfp_set, tmp_path):
    arguments = "sfp", "train", sfp_set, "--out", tmp_path, "--set", "body.nromals=0"
    assert "the nearest is 'normals'" in run_cli(*arguments, status=1).output
