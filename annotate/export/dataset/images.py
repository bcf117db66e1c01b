"""Write the polarization, color and depth images of one chunk."""

from collections.abc import Iterator
from dataclasses import dataclass

from annotate.export.dataset.chunk_inputs import ChunkInputs
from annotate.export.dataset.face_blur import blur_faces
from annotate.export.dataset.head_detection import IncrementalPersonDetector
from annotate.export.dataset.image_copies import copy_image_files, has_lossless_source
from annotate.export.dataset.pinholes import PinholeView
from polarrig.phspd.layout import POLAR_CAMERA
from polarrig.phspd.views import is_blank
from polarrig.phspd.writer import TakeWriter
from polarrig.utils.arrays import ImageArray


@dataclass(frozen=True, eq=False)
class ChunkImageWriter:
    """Writes every camera's undistorted images, blurring faces if `blur` is set."""

    inputs: ChunkInputs
    writer: TakeWriter
    blur: bool
    blank_frames: dict[str, list[int]]
    """Receives, by camera name, the frames whose image is missing and is written blank."""

    def write_images(self, frames: range) -> None:
        """Write the images of one of the chunk's batches."""
        inputs, writer = self.inputs, self.writer
        polar_camera = inputs.views[0].source_camera
        lossless = self.blur or has_lossless_source(inputs.loaded_take, polar_camera)
        # Processing one camera at a time keeps its warp in the CPU cache.
        uncopied_images = (
            (frame, view, _read_undistorted_image(inputs, view, frame))
            for view in inputs.views
            for frame in copy_image_files(inputs, writer, view, frames)
        )
        images = _iterate_blurred_images(inputs, frames) if self.blur else uncopied_images
        for frame, view, pixels in images:
            name = view.camera.name
            if is_blank(pixels):
                self.blank_frames.setdefault(name, []).append(frame)
            if name == POLAR_CAMERA:
                writer.write_polarization(frame, pixels, lossless=lossless)
            else:
                writer.write_image(name, frame, pixels)


def iterate_polarization_images(
    inputs: ChunkInputs, frames: range, blur: bool
) -> Iterator[tuple[int, ImageArray]]:
    """Yield each frame's number and undistorted polarization channels, blank if missing."""
    if blur:
        images = _iterate_blurred_images(inputs, frames)
        return ((frame, pixels) for frame, view, pixels in images if view is inputs.views[0])
    return ((frame, _read_undistorted_image(inputs, inputs.views[0], frame)) for frame in frames)


def _iterate_blurred_images(
    inputs: ChunkInputs, frames: range
) -> Iterator[tuple[int, PinholeView, ImageArray]]:
    """Yield the images frame by frame, because blurring needs all views of a frame together."""
    views = inputs.views
    detectors = {view.camera: IncrementalPersonDetector() for view in views}
    for frame in frames:
        images = {view.camera: _read_undistorted_image(inputs, view, frame) for view in views}
        body = inputs.get_posed_body(frame) if inputs.labels.labelled[frame] else None
        images = blur_faces(images, body, detectors, inputs.get_other_bodies(frame))
        yield from ((frame, view, images[view.camera]) for view in views)


def _read_undistorted_image(inputs: ChunkInputs, view: PinholeView, frame: int) -> ImageArray:
    return view.undistort_image(inputs.read_pixels(view.source_camera, frame))
