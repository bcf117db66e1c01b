"""The `smpl` format: a take's body model parameters as an npz file."""

import numpy as np

from annotate.export.exporter import PerTakeExporter
from annotate.export.motion import load_shaped_body
from annotate.export.take import ExportTake
from annotate.export.timing import compute_relative_times_s, estimate_fps
from polarrig.skeleton import SmplJoint
from polarrig.utils.files import write_atomically

FILE_VERSION = 1


class SmplExporter(PerTakeExporter):
    """Writes `<take>.npz`, in the world frame. Discarded frames have no row."""

    suffix = ".npz"
    uses_local_workers = False

    def write_take(self, take: ExportTake) -> None:
        labels, family = take.labels, load_shaped_body(take).model.family
        labelled = labels.labelled
        with write_atomically(self.get_output_path(take.state)) as temporary_path:
            np.savez(
                temporary_path,
                allow_pickle=False,
                version=FILE_VERSION,
                poses=labels.poses[labelled].reshape(-1, 3 * len(SmplJoint)),
                trans=labels.translations[labelled],
                betas=labels.betas,
                gender=labels.gender,
                mocap_framerate=estimate_fps(labels.times_ns),
                frames=np.flatnonzero(labelled),
                times_s=compute_relative_times_s(labels.times_ns)[labelled],
                joints=labels.joints[labelled],
                discarded_frames=np.flatnonzero(~labelled),
                discard_reasons=labels.discards[~labelled],
                body_model=labels.body_model,
                body_model_digest=labels.body_model_digest,
                model_type=family.name,
                transl=labels.translations[labelled],
                **family.split_poses(labels.poses[labelled]),
            )
