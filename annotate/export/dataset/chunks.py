"""The worker job of a dataset export: the images and labels of consecutive frames."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from annotate.export.dataset.chunk_inputs import ChunkInputs, find_support_frames
from annotate.export.dataset.chunk_labeller import ChunkLabeller
from annotate.export.dataset.images import ChunkImageWriter
from annotate.export.dataset.labels import ChunkLabelWriter
from annotate.export.dataset.pinholes import load_pinhole_views
from annotate.export.file_operations import write_in_bulk
from annotate.export.take import ExportTake
from polarrig.geometry.camera import Rig
from polarrig.phspd.layout import POLAR_CAMERA, TakeFiles
from polarrig.phspd.writer import TakeWriter
from polarrig.utils.files import compute_checksum

type ChunkPart = Literal["images", "labels"]


@dataclass(frozen=True)
class ExportChunk:
    """A range of a take's frames.

    The images and the labels have separate records, so that new labels do not invalidate the
    images, unless faces are blurred.
    """

    take: ExportTake
    frames: range

    def write_files(self) -> None:
        """Write each part whose files are missing, altered or outdated, and then record it."""
        inputs, blur = ChunkInputs(self.take, self.frames), self.take.options.blur_faces
        image_record = self._read_intact_record("images")
        label_record = self._read_intact_record("labels")
        blank_frames = image_record["by_camera"] if image_record else {}
        with write_in_bulk() as write_file:
            writer = replace(create_take_writer(self.take), write_function=write_file)
            images = ChunkImageWriter(inputs, replace(writer, checksums={}), blur, blank_frames)
            labels = ChunkLabelWriter(ChunkLabeller(inputs, blur), replace(writer, checksums={}))
            for frames in inputs.iterate_batches():
                if not image_record:
                    images.write_images(frames)
                if not label_record:
                    labels.write_labels(frames, images.blank_frames.get(POLAR_CAMERA, []))
        if not image_record:
            self._write_record("images", images.blank_frames, images.writer)
        if not label_record:
            self._write_record("labels", labels.boxes, labels.writer)

    def read_record(self, part: ChunkPart) -> dict[str, Any] | None:
        """Return a part's record, or None if it is missing or outdated.

        Its `checksums` are by relative path. `by_camera` has a list for each camera: the blank
        frames for "images", and the mask boxes for "labels".
        """
        name, inputs = self._get_record_name(part), self._get_record_inputs(part)
        return self.take.state.read_record(name, inputs)

    def _read_intact_record(self, part: ChunkPart) -> dict[str, Any] | None:
        """Return `read_record`, or None if a file differs from its recorded checksum."""
        record, root = self.read_record(part), self.take.state.output_directory
        is_intact = record is not None and all(
            (root / path).is_file() and compute_checksum(root / path) == checksum
            for path, checksum in record["checksums"].items()
        )
        return record if is_intact else None

    def _write_record(self, part: ChunkPart, by_camera: object, writer: TakeWriter) -> None:
        name, inputs = self._get_record_name(part), self._get_record_inputs(part)
        self.take.state.write_record(name, inputs, by_camera=by_camera, checksums=writer.checksums)

    def _get_record_name(self, part: ChunkPart) -> str:
        return f"{part}-{self.frames.start}"

    def _get_record_inputs(self, part: ChunkPart) -> list[object]:
        is_blurred = self.take.options.blur_faces
        inputs: list[object] = [self.take.handle.digest, self.frames.stop, is_blurred]
        if part == "labels" or is_blurred:
            labels, frames = self.take.labels, find_support_frames(self.take.labels, self.frames)
            arrays = frames, labels.betas, labels.poses[frames], labels.translations[frames]
            inputs += [labels.body_model_digest, *(array.tolist() for array in arrays)]
            inputs += [other.labels_checksum for other in self.take.other_people]
        return inputs


def create_take_writer(take: ExportTake) -> TakeWriter:
    """Create a writer for the take's files, with the pinhole equivalents of its cameras."""
    views = load_pinhole_views(take.handle.study, take.handle.info)
    rig = Rig(tuple(view.camera for view in views), take.handle.loaded.rig.floor)
    return TakeWriter(TakeFiles(take.state.output_directory, take.name), rig)
