"""A pool of cached frames in the training device's memory.

Loader processes decode a few thousand frames a second, and a GPU trains on several times more.
A dataset that fits is therefore loaded once. A larger one is streamed through the pool, and each
frame is used a few times, with different augmentation, before it is replaced.
"""

import logging
import math

import numpy as np
import torch
from torch.utils.data import Dataset

from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray
from sfp_models.datasets import crops
from sfp_models.datasets.cache import FIXED_POINT_SCALE
from sfp_models.datasets.loading import load_batches
from sfp_models.datasets.samples import (
    FULL_IMAGE_PROBABILITY,
    MAX_SHIFT_DIVISOR,
    SampleDataset,
    get_epoch_permutation,
)

logger = logging.getLogger(__name__)

LABEL_SCALE = 127
"""The stored integer for a label of 1.0. Rounding rotates a normal by 0.2 degrees on average."""
PERSON_PIXEL_COUNT = 64

_BYTES_PER_PIXEL = 12
_LOAD_BATCH_SIZE = 16
_SAMPLES_PER_STREAMED_FRAME = 4


class WindowDataset(Dataset[dict[str, FloatArray]]):
    """Equally sized windows of the frames, each around a crop and the margin for shifting it.

    Where stage 1 would see more in the full image than in a window, some frames have a second
    window with the full image. Indices beyond the length continue into later, reshuffled epochs.
    """

    def __init__(self, samples: SampleDataset) -> None:
        recipe = samples.recipe
        self.samples = samples
        image_side = max(
            round(max(take.frames.camera.size) * take.factors.max()) for take in samples.takes
        )
        margin_px = recipe.size // MAX_SHIFT_DIVISOR if recipe.augment else 0
        self.side = int(np.clip(image_side, recipe.size, recipe.size + 2 * margin_px))
        self._full_image_count = 0
        if samples.stage == "normals" and recipe.crop and recipe.augment and image_side > self.side:
            self._full_image_count = round(len(samples) * FULL_IMAGE_PROBABILITY)

    def __len__(self) -> int:
        return len(self.samples) + self._full_image_count

    def __getitem__(self, window_index: int) -> dict[str, FloatArray]:
        samples, size = self.samples, self.samples.recipe.size
        epoch, index = divmod(window_index, len(self))
        index = get_epoch_permutation(len(self), samples.seed or 0, epoch)[index]
        is_full_image = index >= len(samples)
        if is_full_image:
            index = (index - len(samples)) * len(samples) // self._full_image_count
        take, frame_index = samples.get_frame_location(index)
        image, labels, camera = take.read_frame(frame_index)
        if is_full_image:
            crop_camera = crops.make_center_crop(camera, size, enclose_image=True)
            window_camera = crop_camera.with_crop(0, 0, self.side, self.side)
        else:
            crop_camera = samples.make_crop_camera(take, frame_index, camera)
            window_camera = self._make_window_camera(camera, crop_camera)
        labels = crops.warp_image(labels, camera, window_camera)
        labels = np.rint(labels * np.float32(LABEL_SCALE / FIXED_POINT_SCALE)).astype(np.int8)
        crop_origin_px = (window_camera.matrix - crop_camera.matrix)[:2, 2]
        person_pixels = np.flatnonzero(labels[..., 3] > 0)
        positions = np.linspace(0, len(person_pixels) - 1, PERSON_PIXEL_COUNT).astype(int)
        selected = person_pixels[positions] if len(person_pixels) else 0 * positions
        return {
            "image": crops.warp_image(image, camera, window_camera),
            "labels": labels,
            "frame_index": np.array(index),
            "crop_matrix": crop_camera.matrix,
            "crop_origin_px": crop_origin_px,
            "person_pixels": np.c_[selected % self.side, selected // self.side] - crop_origin_px,
        }

    def _make_window_camera(self, camera: Camera, crop_camera: Camera) -> Camera:
        """Centre the window on the crop, as far as that keeps it inside the image."""
        margin_px = (self.side - crop_camera.size[0]) // 2
        origin_px = np.rint((camera.matrix - crop_camera.matrix)[:2, 2]).astype(int) - margin_px
        left, top = origin_px.clip(0, np.maximum(np.array(camera.size) - self.side, 0))
        return camera.with_crop(left, top, self.side, self.side)


class FramePool:
    """One rank's windows, with the pixels on the device and the geometry on the host.

    Args:
        windows: The windows to load.
        indices: This rank's part of the window indices, from which loading starts.
        device: The device that holds the pixels.
        memory_bytes: The memory that the pixels may take.
        worker_count: The number of processes that decode frames.

    Attributes:
        images: Fixed-point channels, int16, shape (slots, side, side, 4).
        labels: A normal and the mask, int8 and scaled by `LABEL_SCALE`, with the same shape.
        geometry: Each slot's "frame_index" in the dataset, the "crop_matrix" of its crop's camera,
            the "crop_origin_px" in the window, and some "person_pixels" (x, y) in the crop.
    """

    def __init__(
        self,
        windows: WindowDataset,
        indices: range,
        device: torch.device,
        memory_bytes: int,
        worker_count: int,
    ) -> None:
        batch_count = math.ceil(len(windows) / indices.step / _LOAD_BATCH_SIZE)
        capacity = memory_bytes // (_BYTES_PER_PIXEL * windows.side**2 * _LOAD_BATCH_SIZE)
        self.is_streaming = capacity < batch_count
        if self.is_streaming:
            self.slot_count = max(capacity, 1) * _LOAD_BATCH_SIZE
        else:
            self.slot_count = math.ceil(len(windows) / indices.step)
            # All ranks divide epoch 0, so that together they hold every window.
            indices = range(indices.start % indices.step, indices.stop, indices.step)
            indices = indices[: self.slot_count]
        logger.info("Loading %d of %d windows onto %s.", self.slot_count, len(windows), device)
        shape = self.slot_count, windows.side, windows.side, 4
        self.images = torch.empty(shape, dtype=torch.int16, device=device)
        self.labels = torch.empty(shape, dtype=torch.int8, device=device)
        self.geometry: dict[str, FloatArray] = {}
        self._batches = load_batches(windows, _LOAD_BATCH_SIZE, indices, worker_count, device)
        self._next_slot, self._used_sample_count = 0, 0
        for _ in range(math.ceil(self.slot_count / _LOAD_BATCH_SIZE)):
            self._load_next_batch()

    def replace_used_frames(self, sample_count: int) -> None:
        """If the dataset is streamed, replace the oldest windows in proportion to the samples."""
        self._used_sample_count += sample_count * self.is_streaming
        batch_count, self._used_sample_count = divmod(
            self._used_sample_count, _SAMPLES_PER_STREAMED_FRAME * _LOAD_BATCH_SIZE
        )
        for _ in range(batch_count):
            self._load_next_batch()

    def _load_next_batch(self) -> None:
        batch = next(self._batches)
        slots = slice(self._next_slot, self._next_slot + len(batch["image"]))
        self.images[slots].copy_(batch.pop("image"), non_blocking=True)
        self.labels[slots].copy_(batch.pop("labels"), non_blocking=True)
        for name, tensor in batch.items():
            values = tensor.numpy()
            if name not in self.geometry:
                self.geometry[name] = np.empty((self.slot_count, *values.shape[1:]), values.dtype)
            self.geometry[name][slots] = values
        self._next_slot = slots.stop % self.slot_count
