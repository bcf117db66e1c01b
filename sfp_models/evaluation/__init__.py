"""Evaluation of a training run with the metrics and tables of Zou et al. 2020."""

from sfp_models.evaluation.run import EvaluationScores, evaluate

__all__ = ["EvaluationScores", "evaluate"]
