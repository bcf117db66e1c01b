"""Build fitting/data/shifts.json: the offsets of MediaPipe's joints on rendered people.

Usage:
    python -m tools.build_shift_table STUDY

STUDY must be an annotated study from `polarrig simulate`, with many subjects and no test motions.
The bundled table comes from 8 subjects of 200 frames each, with --seed 11 and the CMU training
clips.
"""

import json
import sys
from pathlib import Path

import numpy as np

from annotate.pipeline.fit_inputs import build_fit_inputs
from annotate.pipeline.stages.subject_detection import read_detections
from annotate.storage.takes import TakeHandle
from fitting.model.markers import KEYPOINT_MARKERS, estimate_shifts
from polarrig.skeleton import Keypoint, get_mirror_permutation
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from simulation.truth import load_truth

_OUTPUT_PATH = Path(__file__).parents[1] / "fitting/data/shifts.json"


def estimate_study_shifts(study: Study) -> FloatArray:
    """Estimate the shifts from the true to the triangulated joints: metres, shape (25, 3)."""
    residuals = []
    for name in study.take_names():
        take = TakeHandle.from_study(study, name)
        detections = read_detections(take, np.arange(len(take.loaded)))
        triangulated = build_fit_inputs(take, detections).observations.joint_tracks[0]
        true_body = load_truth(study, name).body()
        residuals.append(
            KEYPOINT_MARKERS.compute_local_residuals(true_body, triangulated.positions)
        )
    # Pooling left and right cancels the bias from the rig's cameras being on one side.
    permutation = get_mirror_permutation(Keypoint)
    residuals += [take_residuals[:, permutation] * (-1, 1, 1) for take_residuals in residuals]
    return estimate_shifts(np.concatenate(residuals))


if __name__ == "__main__":
    shifts_mm = (1000 * estimate_study_shifts(Study.open(sys.argv[1]))).round().astype(int)
    table = {
        joint.name: shifts_mm[joint].tolist()
        for joint in Keypoint
        if KEYPOINT_MARKERS.is_used[joint] and shifts_mm[joint].any()
    }
    _OUTPUT_PATH.write_text(json.dumps({"version": 1, "shifts_mm": {"mediapipe": table}}) + "\n")
