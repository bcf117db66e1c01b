"""The `openpose` format: the subject's 2D detections, in the layout that `import videos` reads."""

from pathlib import Path

from annotate.export.exporter import PerTakeExporter
from annotate.export.file_operations import replace_directory, write_unsynced
from annotate.export.take import ExportTake
from annotate.pipeline.stages.subject_detection import load_keypoints
from polarrig.io.openpose import format_openpose_filename, format_openpose_json
from polarrig.utils.files import escape_path_component


class OpenPoseExporter(PerTakeExporter):
    """Writes `<take>_openpose/<camera>_json/`, with one BODY_25 file per image.

    The file of a frame that has no exported label lists no people.
    """

    suffix = "_openpose"

    def write_take(self, take: ExportTake) -> None:
        with replace_directory(self.get_output_path(take.state), take.state.directory) as directory:
            self._write_keypoints(take, directory)

    def _write_keypoints(self, take: ExportTake, directory: Path) -> None:
        labelled = take.labels.labelled
        for camera, keypoints in load_keypoints(take.handle.study, take.handle.name).items():
            name = escape_path_component(camera)
            image_indices = take.handle.loaded.image_indices[camera]
            people = keypoints * labelled[:, None, None]
            for index, person in zip(image_indices, people, strict=True):
                if index >= 0:
                    path = directory / f"{name}_json" / format_openpose_filename(name, index)
                    write_unsynced(path, format_openpose_json(person[None]).encode())
