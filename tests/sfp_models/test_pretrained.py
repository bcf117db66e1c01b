"""Tests of the bundled run."""

from pathlib import Path

from sfp_models.checkpoints import TrainingRun
from sfp_models.evaluation import evaluate
from sfp_models.pretrained import PRETRAINED_DIRECTORY
from sfp_models.recipes import RECIPES
from sfp_models.training import Options, train
from simulation.sfp_set import simulate_sfp_set

PRETRAINED = Path("pretrained")


def test_bundled_run_is_small_and_generalizes_to_a_new_subject(tmp_path):
    assert sum(path.stat().st_size for path in PRETRAINED_DIRECTORY.iterdir()) < 15e6
    size = TrainingRun.open(PRETRAINED).info.recipe.size
    simulate_sfp_set(tmp_path / "set", subjects=2, frames=3, size=size, realistic=True)
    scores = evaluate(PRETRAINED, tmp_path / "set")
    assert scores.independent
    assert scores.figures["normals_deg"] < 25  # A constant normal towards the camera scores 43.
    assert scores.figures["true_translation_24_mm"] < scores.figures["mean_pose_24_mm"]


def test_training_starts_from_the_bundled_weights(sfp_set, tmp_path):
    recipe = RECIPES["default"].changed({"normals.epochs": 0.1, "normals.learning_rate": 1e-5})
    options = Options(stages=["normals"], start_from=PRETRAINED, every=8)
    progress = train(sfp_set, tmp_path, recipe, options, report=lambda line: None)
    assert progress["normals"].best_error < 25
