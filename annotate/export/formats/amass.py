"""The `amass` format: files that the loaders of the AMASS dataset read unchanged."""

from typing import Any

import numpy as np

from annotate.export.exporter import PerTakeExporter
from annotate.export.file_operations import replace_directory
from annotate.export.motion import UprightMotion
from annotate.export.take import ExportTake
from annotate.export.timing import compute_sample_times_s
from fitting.model.families import SMPL_H, SMPL_X
from polarrig.utils.arrays import BoolArray, FloatArray

_BETA_COUNT = 16
_DMPL_COUNT = 8
_MAX_INTERPOLATED_GAP_S = 0.2
_Z_UP_FROM_Y_UP = np.eye(3)[[2, 0, 1]]
"""A cyclic permutation of the axes, which restores a world that was calibrated with Z up."""


class AmassExporter(PerTakeExporter):
    """Writes `<take>_amass/<first sample>_poses.npz`, with Z up and at an integer rate.

    AMASS cannot mark a frame as missing, so a short gap is interpolated, and a longer one starts
    a new file.
    """

    suffix = "_amass"
    uses_local_workers = False

    def write_take(self, take: ExportTake) -> None:
        upright = UprightMotion.from_take(take).with_rotation(_Z_UP_FROM_Y_UP)
        fps = max(1, round(upright.fps))
        times_s = compute_sample_times_s(upright.frame_times_s[-1], fps)
        is_labelled = upright.find_labelled_times(times_s)
        with replace_directory(self.get_output_path(take.state), take.state.directory) as directory:
            for segment in find_segments(is_labelled, round(_MAX_INTERPOLATED_GAP_S * fps)):
                np.savez(
                    directory / f"{segment.start:06}_poses.npz",
                    allow_pickle=False,
                    **_build_arrays(take, upright, times_s[segment]),
                    mocap_framerate=float(fps),
                    mocap_frame_rate=float(fps),
                    interpolated=~is_labelled[segment],
                )


def find_segments(is_labelled: BoolArray, max_gap_length: int) -> list[slice]:
    """Return the runs of labelled samples, joined across gaps of up to `max_gap_length`."""
    indices = np.flatnonzero(is_labelled)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > max_gap_length + 1) + 1)
    return [slice(run[0], run[-1] + 1) for run in runs if len(run)]


def _build_arrays(take: ExportTake, upright: UprightMotion, times_s: FloatArray) -> dict[str, Any]:
    labels, motion = take.labels, upright.motion.resample(times_s)
    family = SMPL_X if upright.body.model.family == SMPL_X else SMPL_H
    parts = SMPL_X.split_poses(motion.poses)
    return {
        "poses": family.expand_poses(motion.poses),
        "trans": motion.translations,
        "betas": np.pad(labels.betas, (0, _BETA_COUNT - len(labels.betas))),
        "dmpls": np.zeros((len(motion), _DMPL_COUNT)),
        "gender": labels.gender,
        "surface_model_type": family.name,
        "num_betas": _BETA_COUNT,
        "root_orient": parts["global_orient"],
        "pose_body": parts["body_pose"],
        "pose_hand": np.hstack([parts["left_hand_pose"], parts["right_hand_pose"]]),
        "pose_jaw": parts["jaw_pose"],
        "pose_eye": np.hstack([parts["leye_pose"], parts["reye_pose"]]),
        "times_s": times_s,
        "body_model": labels.body_model,
        "body_model_digest": labels.body_model_digest,
    }
