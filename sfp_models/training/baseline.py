"""Comparison of a trained body network with the mean pose, which ignores the image."""

from collections.abc import Sequence

import numpy as np

from sfp_models.checkpoints import RunInfo
from sfp_models.datasets.frames import LabelledFrames


def describe_baseline_failure(
    error_mm: float, info: RunInfo, validation: Sequence[LabelledFrames]
) -> str | None:
    """Return a message if the validation joint error `error_mm` is no less than the mean pose's."""
    joints = np.concatenate(
        [take.bodies.joints - take.bodies.translations[:, None] for take in validation]
    )
    baseline_mm = 1000 * np.linalg.norm(joints - info.mean_joints, axis=-1).mean()
    if error_mm < baseline_mm:
        return None
    return (
        f"The body network is no better than the mean pose: its joint error on the validation "
        f"frames is {error_mm:.0f} mm, and the mean pose's is {baseline_mm:.0f} mm. Train for "
        "longer or on more subjects, or pass --start-from pretrained."
    )
