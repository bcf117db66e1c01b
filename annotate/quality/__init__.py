"""Per-frame quality scores of labels, from measurements that need no ground truth."""

from annotate.quality.scoring import MEASURES, findings, scores

__all__ = ["MEASURES", "findings", "scores"]
