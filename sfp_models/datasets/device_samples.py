"""Training batches that are cropped and augmented on the device, from a `FramePool`.

The augmentation has the distribution of `SampleDataset`'s. The host draws a batch's parameters and
transforms its cameras and bodies, and never waits for the device.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from polarrig.utils.arrays import FloatArray, IntArray
from sfp_models.datasets import backgrounds, crops, samples
from sfp_models.datasets.cache import FIXED_POINT_SCALE
from sfp_models.datasets.frame_pool import LABEL_SCALE, PERSON_PIXEL_COUNT, FramePool
from sfp_models.datasets.frames import GENDERS
from sfp_models.datasets.samples import SampleDataset

_ROLL_COUNT = 256
"""Rolls come from a table of this length, which also has their polarizer matrices."""
_BACKGROUND_PIXEL_BUDGET = 2**25
_BACKGROUNDS_PER_BATCH_SAMPLE = 8


class DeviceBatcher:
    """Builds batches with the keys of `SampleDataset`.

    Args:
        dataset: Supplies the recipe, the stage, the seed and the body labels.
        pool: The windows of `dataset`.
        batch_size: The number of samples in a batch.
    """

    def __init__(self, dataset: SampleDataset, pool: FramePool, batch_size: int) -> None:
        recipe, takes = dataset.recipe, [take.frames for take in dataset.takes]
        self._recipe, self._stage, self._seed = recipe, dataset.stage, dataset.seed or 0
        self._pool, self._batch_size, self._device = pool, batch_size, pool.images.device
        patch_side = recipe.normals.patch if dataset.stage == "normals" else None
        self._side = min(patch_side or recipe.size, recipe.size)
        self._genders = np.concatenate([[GENDERS.index(take.gender)] * len(take) for take in takes])
        self._bodies = {
            name: np.concatenate([getattr(take.bodies, name) for take in takes])
            for name in ("betas", "poses", "translations", "joints")
        }
        rng, identity = np.random.default_rng(self._seed), np.eye(recipe.image_channels)
        rolls = [np.eye(3), *(samples.sample_roll(rng) for _ in range(_ROLL_COUNT - 1))]
        self._rotations = np.array([*rolls, *(samples.MIRROR_X @ roll for roll in rolls)])
        self._channel_matrices = np.array(
            [samples.rotate_polarizers(identity, rotation).T for rotation in self._rotations]
        )
        self._generator = torch.Generator(self._device)
        if recipe.augment and recipe.rooms:
            max_count = _BACKGROUNDS_PER_BATCH_SAMPLE * batch_size
            count = min(_BACKGROUND_PIXEL_BUDGET // self._side**2, max_count)
            images = np.array(
                [backgrounds.generate_background(self._side, rng) for _ in range(count)]
            )
            self._backgrounds = self._upload_array(images[..., : recipe.image_channels])

    def generate_batches(self, sample_indices: range) -> Iterator[dict[str, Tensor]]:
        """Yield batches that depend only on the seed, the pool and one rank's `sample_indices`."""
        slot_count = self._pool.slot_count
        for first_index in sample_indices[:: self._batch_size]:
            positions = first_index // sample_indices.step + np.arange(self._batch_size)
            epochs, slots = np.divmod(positions, slot_count)
            for epoch in np.unique(epochs).tolist():
                permutation = samples.get_epoch_permutation(slot_count, self._seed, epoch)
                slots[epochs == epoch] = permutation[slots[epochs == epoch]]
            yield self._build_batch(slots, np.random.default_rng([self._seed, first_index]))
            self._pool.replace_used_frames(self._batch_size)

    def _build_batch(self, slots: IntArray, rng: np.random.Generator) -> dict[str, Tensor]:
        recipe, count = self._recipe, len(slots)
        geometry = {name: values[slots] for name, values in self._pool.geometry.items()}
        rotation_indices, sample_from_crop = self._sample_transforms(geometry["person_pixels"], rng)
        rotations = self._rotations[rotation_indices]
        window_from_sample = np.linalg.inv(sample_from_crop)[:, :2]
        window_from_sample[..., 2] += geometry["crop_origin_px"]
        image, labels = self._warp_windows(slots, window_from_sample)

        gains = rng.uniform(*samples.GAIN_RANGE, (count, 1, 1)) if recipe.augment else 1
        channel_matrices = self._channel_matrices[rotation_indices] * gains / FIXED_POINT_SCALE
        # The samples are in random order, so the first ones are a random subset.
        composite_count = int(rng.binomial(count, recipe.rooms)) if recipe.augment else 0
        for index in range(composite_count):
            response = backgrounds.sample_person_response(recipe.image_channels, rng)
            channel_matrices[index] = response @ channel_matrices[index]
        image = self._mix_channels(image, channel_matrices)
        if composite_count:
            alpha = labels[:composite_count, ..., 3:] / LABEL_SCALE
            image[:composite_count] = self._composite_on_backgrounds(
                image[:composite_count], alpha, rng
            )

        normals = self._mix_channels(labels, rotations)
        lengths = torch.linalg.vector_norm(normals, dim=-1, keepdim=True)
        labelled = lengths > LABEL_SCALE / 2
        matrices = sample_from_crop @ geometry["crop_matrix"] @ rotations.mT
        arrays = crops.build_camera_inputs(matrices, self._side)
        if self._stage == "body":
            frame_indices = geometry["frame_index"]
            bodies = {name: values[frame_indices] for name, values in self._bodies.items()}
            arrays |= samples.rotate_body_labels(rotations, **bodies)
            arrays["gender"] = self._genders[frame_indices]
        return {name: self._upload_array(values) for name, values in arrays.items()} | {
            "image": image,
            "normals": normals * (labelled / lengths.clamp(min=1)),
            "labelled": labelled[..., 0],
            "mask": labels[..., 3] > LABEL_SCALE / 2,
        }

    def _sample_transforms(
        self, person_pixels: FloatArray, rng: np.random.Generator
    ) -> tuple[IntArray, FloatArray]:
        """Sample the shifts, rolls, zooms, mirrors and patches.

        Returns:
            Indices into the table of rotations, and the transforms from each crop's pixel
            coordinates to its sample's, shape (batch, 3, 3).
        """
        count, size = len(person_pixels), self._recipe.size
        rotation_indices, transforms = np.zeros(count, int), np.tile(np.eye(3), (count, 1, 1))
        if self._recipe.augment:
            is_rolled = rng.random(count) < samples.ROLL_AND_ZOOM_PROBABILITY[self._stage]
            rotation_indices += is_rolled * rng.integers(_ROLL_COUNT, size=count)
            rotation_indices += _ROLL_COUNT * rng.integers(2, size=count)
            zooms = np.where(is_rolled, rng.uniform(*samples.ZOOM_RANGE, count), 1)
            linear = zooms[:, None, None] * self._rotations[rotation_indices, :2, :2]
            max_shift_px = size // samples.MAX_SHIFT_DIVISOR
            shifts_px = rng.integers(-max_shift_px, max_shift_px, (count, 2), endpoint=True)
            transforms[:, :2, :2] = linear
            transforms[:, :2, 2] = (size - 1) / 2 - np.matvec(linear, (size - 1) / 2 + shifts_px)
        if self._side < size:
            pixels = person_pixels[np.arange(count), rng.integers(PERSON_PIXEL_COUNT, size=count)]
            centers_px = np.where(
                rng.random((count, 1)) < samples.PATCH_ON_PERSON_PROBABILITY,
                np.matvec(transforms[:, :2], np.c_[pixels, np.ones(count)]).round(),
                rng.integers(size, size=(count, 2)),
            )
            transforms[:, :2, 2] -= np.clip(centers_px - self._side // 2, 0, size - self._side)
        return rotation_indices, transforms

    def _warp_windows(self, slots: IntArray, window_from_sample: FloatArray) -> list[Tensor]:
        """Resample the images and the labels at `slots`, to shape (batch, side, side, 4)."""
        # grid_sample's coordinates run from -1 to 1 between the outer edges of the window.
        affine = window_from_sample.copy()
        affine[..., 2] += 0.5
        affine *= 2 / self._pool.images.shape[1]
        affine[..., 2] -= 1
        x_step, y_step, origin = self._upload_array(affine[:, None, None]).unbind(-1)
        coordinates = torch.arange(self._side, device=self._device)[:, None]
        grid = (origin + coordinates * x_step) + coordinates[:, None] * y_step
        indices = self._upload_array(slots)
        sources = (
            pixels.index_select(0, indices).float().permute(0, 3, 1, 2)
            for pixels in (self._pool.images, self._pool.labels)
        )
        return [
            functional.grid_sample(source, grid, align_corners=False).permute(0, 2, 3, 1)
            for source in sources
        ]

    def _mix_channels(self, images: Tensor, matrices: FloatArray) -> Tensor:
        """Apply each image's (n, n) matrix to its first n channels. Thin products are slower."""
        columns = self._upload_array(matrices[:, None, None]).unbind(-1)
        mixed = images.new_zeros(*images.shape[:-1], len(columns))
        for index, column in enumerate(columns):
            mixed.addcmul_(images[..., index, None], column)
        return mixed

    def _composite_on_backgrounds(
        self, images: Tensor, alpha: Tensor, rng: np.random.Generator
    ) -> Tensor:
        """The batched equivalent of `backgrounds.composite_on_random_background`."""
        count, _, _, channel_count = images.shape
        indices = self._upload_array(rng.integers(len(self._backgrounds), size=count))
        composite = self._backgrounds.index_select(0, indices).lerp_(images, alpha)
        shape = count, 1, 1, channel_count
        for axis in (1, 2):
            shifts_px = self._upload_array(rng.normal(0, backgrounds.CHANNEL_SHIFT_STD_PX, shape))
            differences = composite.roll(-1, axis) - composite.roll(1, axis)
            composite.addcmul_(differences, shifts_px, value=0.5)
        composite *= self._upload_array(rng.normal(1, backgrounds.CHANNEL_GAIN_STD, shape))
        self._generator.manual_seed(int(rng.integers(2**63)))
        noise = torch.empty_like(composite).normal_(generator=self._generator)
        noise_stds = self._upload_array(rng.uniform(0, backgrounds.MAX_NOISE_STD, (count, 1, 1, 1)))
        return composite.addcmul_(noise, noise_stds).clamp_(0, 1)

    def _upload_array(self, values: FloatArray | IntArray) -> Tensor:
        """Copy `values` to the device, as float32 or int64, without waiting for its queue."""
        dtype = np.float32 if values.dtype.kind == "f" else np.int64
        tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
        if self._device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)
