"""Copy the image files of an imported dataset, which avoids a slow and lossy re-encoding."""

from itertools import batched
from pathlib import Path

from annotate.export.dataset.chunk_inputs import ChunkInputs
from annotate.export.dataset.pinholes import PinholeView
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera
from polarrig.io.images import MAX_IMAGE_BYTES
from polarrig.io.jpeg_scan import find_regular_jpegs
from polarrig.phspd.views import DatasetImageStream
from polarrig.phspd.writer import TakeWriter
from polarrig.take import Take
from polarrig.utils.files import open_input_file

_FRAMES_PER_CHECK = 5
"""Several JPEG files are checked together in less time than one after the other."""


def has_lossless_source(take: Take, camera: Camera) -> bool:
    """Return False if the polarization `camera`'s images are JPEG files that an export copies."""
    images = _find_copyable_stream(take, camera)
    return images is None or images.files.has_lossless_images


def copy_image_files(
    inputs: ChunkInputs, writer: TakeWriter, view: PinholeView, frames: range
) -> list[int]:
    """Copy a view's files of those `frames` in which they are intact and need no conversion.

    Returns:
        The other frames. Nothing was written for them, and decoding finds the cause.
    """
    camera, remaining_frames = view.source_camera, list(frames)
    if (images := _find_copyable_stream(inputs.loaded_take, camera)) is None:
        return remaining_frames
    for group in batched(frames, _FRAMES_PER_CHECK, strict=False):
        files = {frame: _read_source_files(inputs, images, camera, frame) for frame in group}
        jpegs = {
            path: data
            for each in files.values()
            for path, data in each.items()
            if path.suffix == ".jpg"
        }
        is_regular = dict(
            zip(jpegs, find_regular_jpegs([*jpegs.values()], camera.size), strict=True)
        )
        for frame, contents in files.items():
            if contents and all(is_regular.get(path, True) for path in contents):
                output_paths = writer.files.list_image_paths(view.camera.name, frame)
                for path, data in zip(output_paths, contents.values(), strict=False):
                    writer.write_file(path, data)
                remaining_frames.remove(frame)
    return remaining_frames


def _read_source_files(
    inputs: ChunkInputs, images: DatasetImageStream, camera: Camera, frame: int
) -> dict[Path, bytes]:
    """Return the contents of an image's files, or nothing if one is unreadable or a damaged PNG."""
    if (index := inputs.loaded_take.image_indices[camera.name][frame]) < 0:
        return {}
    paths, contents = images.list_paths(index), {}
    if camera.kind == "polarization" and not images.files.has_lossless_images:
        paths.pop()
    for path in paths:
        try:
            with open_input_file(path, MAX_IMAGE_BYTES) as file:
                contents[path] = file.read()
        except PolarrigError:
            return {}
        if path.suffix == ".png" and inputs.read_pixels(camera, frame) is None:
            return {}
    return contents


def _find_copyable_stream(take: Take, camera: Camera) -> DatasetImageStream | None:
    images = take.views[camera.name].images if camera.name in take.views else None
    is_ideal = not camera.is_distorted and (camera.depth_scale, camera.depth_offset_m) == (1, 0)
    return images if is_ideal and isinstance(images, DatasetImageStream) else None
