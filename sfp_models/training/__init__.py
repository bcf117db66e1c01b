"""Training of both stages: options, the training loop, the optimizer and distributed execution."""

from sfp_models.training.options import Options
from sfp_models.training.run import train
from sfp_models.training.trainer import TrainingProgress

__all__ = ["Options", "TrainingProgress", "train"]
