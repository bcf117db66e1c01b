"""`train` reports a body network that is no better than the mean pose."""

from sfp_models.checkpoints import TrainingRun
from sfp_models.datasets.frames import load_labelled_frames
from sfp_models.training import Options, train
from sfp_models.training.baseline import describe_baseline_failure


def test_only_an_error_above_the_mean_pose_is_reported(sfp_set, small_recipe, tmp_path):
    lines = []
    train(sfp_set, tmp_path, small_recipe, Options(), report=lines.append)
    assert "no better than the mean pose" in lines[-1]
    info, takes = TrainingRun.open(tmp_path).info, load_labelled_frames(sfp_set)
    assert describe_baseline_failure(100, info, takes) is None
