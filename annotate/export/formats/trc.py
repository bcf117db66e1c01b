"""The `trc` format: a take's joints and skin landmarks as marker trajectories."""

import re

import numpy as np

from annotate.export.exporter import PerTakeExporter
from annotate.export.markers import MARKER_NAMES, compute_trajectories
from annotate.export.motion import UprightMotion
from annotate.export.take import ExportTake
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import write_text

_UNSAFE_CELL_CHARACTER = re.compile(r"^\W|[^\w .-]")
"""Matches what a spreadsheet could take for a delimiter or the start of a formula."""


class TrcExporter(PerTakeExporter):
    """Writes `<take>.trc`, in metres with Y up. A discarded frame has a row of NaN."""

    suffix = ".trc"
    uses_local_workers = False

    def write_take(self, take: ExportTake) -> None:
        path, upright = self.get_output_path(take.state), UprightMotion.from_take(take)
        markers = compute_trajectories(upright, upright.frame_times_s)
        write_text(path, format_trc(path.name, upright.frame_times_s, markers, upright.fps))


def format_trc(file_name: str, times_s: FloatArray, markers: FloatArray, fps: float) -> str:
    """Return the text of a TRC file of `markers`, shape (times, markers, 3), in metres.

    A missing value is `NaN`, because OpenSim rejects a row that ends in an empty cell.
    """
    rate, frame_count = f"{fps:g}", len(times_s)
    metadata = {
        "DataRate": rate,
        "CameraRate": rate,
        "NumFrames": frame_count,
        "NumMarkers": len(MARKER_NAMES),
        "Units": "m",
        "OrigDataRate": rate,
        "OrigDataStartFrame": 1,
        "OrigNumFrames": frame_count,
    }
    numbers = range(1, len(MARKER_NAMES) + 1)
    rows: list[list[object]] = [
        ["PathFileType", 4, "(X/Y/Z)", _UNSAFE_CELL_CHARACTER.sub("_", file_name)],
        [*metadata],
        [*metadata.values()],
        ["Frame#", "Time", *(cell for name in MARKER_NAMES for cell in (name, "", ""))],
        ["", "", *(f"{axis}{number}" for number in numbers for axis in "XYZ")],
    ]
    table = np.column_stack([times_s, markers.reshape(frame_count, 3 * len(MARKER_NAMES))])
    for frame_number, values in enumerate(table.tolist(), start=1):
        rows.append([frame_number, *(f"{value:.6f}".replace("nan", "NaN") for value in values)])
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)
