"""The `overlay` format: a video of the fitted body drawn over all views."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from annotate.export.dataset.release import DatasetRelease
from annotate.export.exporter import ExportCounts, PerTakeExporter
from annotate.export.file_operations import remove_path
from annotate.export.state import ExportState
from annotate.export.take import ExportTake
from annotate.visualization.overlay_video import OverlayVideo, is_video_blurred
from polarrig.io.video_writer import concatenate_videos

_FRAMES_PER_PART = 50
_PARTS_DIRECTORY = "parts"


class OverlayExporter(PerTakeExporter):
    """Writes `<take>.mp4`, which shows all of the take's labelled people."""

    suffix = ".mp4"

    def get_record_inputs(self, take: ExportTake) -> tuple[object, ...]:
        return (
            *super().get_record_inputs(take),
            take.options.blur_faces,
            take.options.view_height_px,
        )

    def is_blurred(self, state: ExportState, release: DatasetRelease) -> bool:
        return is_video_blurred(self.get_output_path(state))

    def write_take(self, take: ExportTake) -> None:
        """Delete the parts of an interrupted run. The video is written in parts, and joined."""
        remove_path(take.state.directory / _PARTS_DIRECTORY)

    def list_chunks(self, take: ExportTake) -> list[range]:
        return take.split_frames(_FRAMES_PER_PART)

    def write_chunk(self, take: ExportTake, frames: range) -> None:
        options = take.options
        people = {person.handle.person: person.labels for person in _list_people(take)}
        video = OverlayVideo(take.handle, people, options.view_height_px, options.blur_faces)
        video.write_video(_get_part_path(take, frames), frames)

    def finish_take(self, take: ExportTake) -> None:
        part_paths = [_get_part_path(take, frames) for frames in self.list_chunks(take)]
        concatenate_videos(self.get_output_path(take.state), part_paths)
        remove_path(take.state.directory / _PARTS_DIRECTORY)

    def count_frames(self, take: ExportTake) -> ExportCounts:
        """Count the frames in which anybody is labelled, and those in which anybody is flagged."""
        if not take.other_people:
            return super().count_frames(take)
        people = _list_people(take)
        is_labelled = np.any([person.labels.labelled for person in people], axis=0)
        flagged_frames = {frame for person in people for frame in person.flagged_frames}
        return ExportCounts(take.frame_count, int(is_labelled.sum()), len(flagged_frames))


def _get_part_path(take: ExportTake, frames: range) -> Path:
    return take.state.directory / _PARTS_DIRECTORY / f"{frames.start}.mp4"


def _list_people(take: ExportTake) -> list[ExportTake]:
    return [take, *(replace(other, options=take.options) for other in take.other_people)]
