"""The `c3d` format: the markers of `trc`, in the binary format of motion laboratories."""

import errno

import ezc3d
import numpy as np

from annotate.export.exporter import PerTakeExporter
from annotate.export.markers import MARKER_NAMES, compute_trajectories
from annotate.export.motion import UprightMotion
from annotate.export.take import ExportTake
from annotate.export.timing import select_uniform_times
from polarrig.errors import PolarrigError
from polarrig.utils.files import write_atomically

_BYTES_PER_VALUE = 4
_MAX_FRAME_COUNT = 2**16 - 1


class C3dExporter(PerTakeExporter):
    """Writes `<take>.c3d`, in millimetres with Y up. A discarded frame's points are invalid."""

    suffix = ".c3d"
    uses_local_workers = False

    def write_take(self, take: ExportTake) -> None:
        upright = UprightMotion.from_take(take)
        times_s, fps = select_uniform_times(take.labels.times_ns)
        if len(times_s) > _MAX_FRAME_COUNT:
            raise PolarrigError(
                f"The take has {len(times_s):,} frames, but C3D readers stop after "
                f"{_MAX_FRAME_COUNT:,}. Export it with --format trc."
            )
        points = np.ones((4, len(MARKER_NAMES), len(times_s)))
        points[:3] = 1000 * compute_trajectories(upright, times_s).T

        file = ezc3d.c3d()
        parameters = file["parameters"]["POINT"]
        parameters["RATE"]["value"] = [fps]
        parameters["UNITS"]["value"] = ["mm"]
        parameters["LABELS"]["value"] = list(MARKER_NAMES)
        file.add_parameter("POINT", "X_SCREEN", "+X")
        file.add_parameter("POINT", "Y_SCREEN", "+Y")
        file["data"]["points"] = points
        with write_atomically(self.get_output_path(take.state)) as temporary_path:
            file.write(str(temporary_path))
            # ezc3d does not report a failed write.
            if temporary_path.stat().st_size < _BYTES_PER_VALUE * points.size:
                raise OSError(errno.EIO, "The file is incomplete; the disk may be full")
