"""An on-disk cache of frames at the training resolution, with one file for each take.

Decoding a full polarization image takes 30 ms, and computing missing normals takes longer. Doing
either at every training step would leave a GPU idle.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import zstandard
from filelock import FileLock

from polarrig.geometry.camera import Camera
from polarrig.polarization import rotate_to_ray_frame
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray
from polarrig.utils.files import compute_fingerprint, write_atomically
from polarrig.utils.processes import map_in_processes
from polarrig.utils.progress import show_progress_bar
from sfp_models.datasets import crops
from sfp_models.datasets.frames import LabelledFrames
from sfp_models.recipes import Recipe

logger = logging.getLogger(__name__)

FIXED_POINT_SCALE = 4096
"""The stored integer for 1.0. Downsampling reduces the noise, so 8 bits would be too coarse."""
_CACHE_VERSION = 1
_MIN_FRAMES_PER_WORKER = 200
_ZSTD_LEVEL = -1  # Negative levels skip entropy coding, which would double the time to read.


@dataclass(frozen=True, eq=False)
class PackedFrames:
    """The cached frames of one take. The last three fields are the keys of its index file."""

    frames: LabelledFrames
    path: Path
    offsets: IntArray
    """The byte offset of each frame in `path`, followed by the file's size."""
    factors: FloatArray
    """The scale of each stored image relative to the original."""
    boxes: FloatArray
    """The person's `compute_bounding_square` in each stored image."""

    def read_frame(self, index: int) -> tuple[ImageArray, ImageArray, Camera]:
        """Read one frame.

        Returns:
            The image, the labels (a normal, then the mask) and their camera. Both arrays are
            int16 of shape (height, width, 4), scaled by `FIXED_POINT_SCALE`.
        """
        start, end = self.offsets[index : index + 2]
        with self.path.open("rb") as file:
            file.seek(start)
            data = zstandard.decompress(file.read(end - start))
        camera = self.frames.camera.with_scale(self.factors[index])
        image, labels = np.frombuffer(data, np.int16).reshape(2, *camera.size[::-1], 4)
        return image, labels, camera


def pack_frames(
    takes: Sequence[LabelledFrames], recipe: Recipe, cache_directory: Path
) -> list[PackedFrames]:
    """Write the takes that are not yet cached, and open all of them.

    Args:
        takes: The frames to cache.
        recipe: Determines the image kind, the resolution and the frame of the normals.
        cache_directory: Created if necessary. Processes that share it divide the work.
    """
    logger.info("Caching the frames of %d takes in %s.", len(takes), cache_directory)
    cache_directory.mkdir(parents=True, exist_ok=True)
    settings = _CACHE_VERSION, recipe.image, recipe.size, recipe.crop, recipe.normals.rays
    paths = [
        cache_directory / f"{compute_fingerprint(take.fingerprint, settings)}.bin" for take in takes
    ]
    missing = [index for index, path in enumerate(paths) if not path.with_suffix(".npz").exists()]
    frame_count = sum(len(takes[index]) for index in missing)
    # Each take refers to its whole dataset, so all are sent to a worker once.
    pack_take = partial(_pack_take, takes, paths, recipe)
    with (
        map_in_processes(pack_take, missing, frame_count // _MIN_FRAMES_PER_WORKER) as completions,
        show_progress_bar("Preparing frames", frame_count) as advance,
    ):
        for index, _ in zip(missing, completions, strict=True):
            advance(len(takes[index]))
    return [
        PackedFrames(take, path, **np.load(path.with_suffix(".npz")))
        for take, path in zip(takes, paths, strict=True)
    ]


def _pack_take(
    takes: Sequence[LabelledFrames], paths: Sequence[Path], recipe: Recipe, take_index: int
) -> None:
    """Write the data file and then the index file, whose presence marks the take as complete."""
    frames, path = takes[take_index], paths[take_index]
    index_path = path.with_suffix(".npz")
    with FileLock(path.with_suffix(".lock")):
        if index_path.exists():
            return
        offsets, factors, boxes = [0], [], []
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            for index in range(len(frames)):
                pixels, factor, box = _downsample_frame(frames, index, recipe)
                byte_count = file.write(zstandard.compress(pixels.data, _ZSTD_LEVEL))
                offsets.append(offsets[-1] + byte_count)
                factors.append(factor)
                boxes.append(box)
        with write_atomically(index_path) as temporary_path:
            np.savez(temporary_path, offsets=offsets, factors=factors, boxes=boxes)


def _downsample_frame(
    frames: LabelledFrames, index: int, recipe: Recipe
) -> tuple[ImageArray, float, FloatArray]:
    """Return the stacked fixed-point image and labels, their scale, and the bounding square."""
    camera, image = frames.camera, frames.read_image(index, recipe.image)
    normals, mask = frames.read_normals(index)
    labels = np.zeros((*mask.shape, 4), np.float32)
    rows, columns = np.nonzero(mask)
    targets = normals[rows, columns]
    if recipe.normals.rays:
        pixels = np.c_[columns, rows, np.ones(len(rows))]  # A dataset's cameras are pinholes.
        targets = rotate_to_ray_frame(targets, pixels @ np.linalg.inv(camera.matrix).T)
    labels[rows, columns] = np.c_[targets, np.ones(len(rows))]
    if recipe.crop:
        box = crops.compute_bounding_square(mask)
        crop_camera = crops.make_person_crop(camera, box, recipe.size)
    else:
        crop_camera = crops.make_center_crop(camera, recipe.size)
    image, _ = crops.resize_to_crop_scale(image, camera, crop_camera)
    labels, _ = crops.resize_to_crop_scale(labels, camera, crop_camera)
    stacked = np.zeros((2, *labels.shape), np.int16)
    stacked[0, ..., : image.shape[2]] = np.rint(FIXED_POINT_SCALE * image)
    stacked[1] = np.rint(FIXED_POINT_SCALE * labels)
    scale = crop_camera.focal_px / camera.focal_px
    return stacked, scale, crops.compute_bounding_square(labels[..., 3] > 0.5)
