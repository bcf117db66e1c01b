"""Write the per-frame labels of one chunk: masks, depth segmentations, clothing and normals."""

from collections.abc import Collection, Iterable

import numpy as np

from annotate.export.dataset.chunk_labeller import ChunkLabeller
from annotate.reconstruction.cloud_alignment import SurfaceObservation
from polarrig.geometry.patch import ImagePatch
from polarrig.phspd.labels import ClothingOffsets
from polarrig.phspd.writer import TakeWriter

MISSING_POLARIZATION_REASON = "the polarization image is missing"
"""The discard reason of a frame that has a label, but not the image that it describes."""

type BoundingBox = tuple[int, int, int, int]
"""(left, right, top, bottom) in pixels."""


class ChunkLabelWriter:
    """Writes the labels that a `ChunkLabeller` computes.

    Attributes:
        boxes: The mask boxes of the labelled frames that have been written, by camera name.
        writer: The destination of the files.
    """

    def __init__(self, labeller: ChunkLabeller, writer: TakeWriter) -> None:
        self.boxes: dict[str, list[BoundingBox]] = {}
        self._labeller, self._inputs, self.writer = labeller, labeller.inputs, writer

    def write_labels(self, frames: Iterable[int], blank_frames: Collection[int]) -> None:
        """Write the label files of `frames`. The `blank_frames` have no image, so get no label."""
        for frame in frames:
            if not self._inputs.labels.labelled[frame] or frame in blank_frames:
                self._write_empty_labels(frame)
                continue
            self._write_masks(frame)
            self._write_segmentations(frame, observation := self._labeller.observe_surface(frame))
            clothing, normals = self._labeller.compute_surface_labels(frame, observation)
            self.writer.write_clothing(frame, clothing)
            self.writer.write_normals(frame, normals)

    def _write_masks(self, frame: int) -> None:
        for view in self._inputs.views:
            if view.camera.kind != "depth":
                name, mask = view.camera.name, self._labeller.render_mask(view, frame)
                self.boxes.setdefault(name, []).append(self.writer.write_mask(name, frame, mask))

    def _write_segmentations(self, frame: int, observation: SurfaceObservation) -> None:
        for view in self._inputs.views:
            if view.camera.kind == "depth":
                mask = np.zeros(view.source_camera.size[::-1], np.uint8)
                if body_cloud := observation.clouds.get(view.source_camera):
                    mask[body_cloud.cloud.rows, body_cloud.cloud.columns] = 1
                undistorted_mask = view.undistort_nearest(mask).view(bool)
                self.writer.write_segmentation(view.camera.name, frame, undistorted_mask)

    def _write_empty_labels(self, frame: int) -> None:
        """Write empty files for an unlabelled frame, since PHSPD's numbering has no gaps."""
        writer, empty_mask = self.writer, np.zeros((1, 1), bool)
        for camera in writer.rig:
            if camera.kind == "depth":
                writer.write_segmentation(camera.name, frame, empty_mask)
            else:
                writer.write_mask(camera.name, frame, ImagePatch(empty_mask))
        writer.write_normals(frame, ImagePatch(np.zeros((0, 0, 3))))
        writer.write_clothing(frame, ClothingOffsets(np.zeros(0), np.zeros(0, bool)))
