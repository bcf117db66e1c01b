"""The labelled frames of a dataset as a PyTorch dataset, for training other networks."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from polarrig.errors import PolarrigError
from polarrig.geometry.transforms import normalize_vectors
from sfp_models.datasets import crops
from sfp_models.datasets.frames import load_labelled_frames, select_split


class TorchDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """The labelled frames of an export, a simulated set or the original PHSPD.

    A sample is a dictionary. Geometry is in metres in the polarization camera's OpenCV frame, and
    tensors are float32 unless stated.

    - `image` (4, height, width): the calibrated channels, as fractions of full scale.
    - `normals` (3, height, width): unit vectors towards the camera, and 0 where unlabelled.
    - `mask` (height, width): boolean, the person's pixels.
    - `camera_matrix` (3, 3): the intrinsics of these images.
    - `betas` (10), `pose` (24, 3), `translation` (3) and `joints` (24, 3): the SMPL labels.
    - `joints_px` (24, 2): the joints in these images.
    - `take`, `subject`, `gender` and `frame`: three strings and an integer.

    Args:
        root: The dataset's directory.
        split: "train", "validation" or "test". The default is all frames.
        size: The side in pixels of a square crop around the person. The default is the whole image.
        every: The stride between the selected frames of a take.

    Raises:
        PolarrigError: If the dataset cannot be read, the selection has no labelled frame, or `size`
            or `every` is less than 1.
    """

    def __init__(
        self, root: Path | str, split: str | None = None, size: int | None = None, every: int = 1
    ) -> None:
        if every < 1 or (size is not None and size < 1):
            raise PolarrigError(
                f"Cannot load frames with {size=} and {every=}; expected 1 or more."
            )
        takes = load_labelled_frames(Path(root), every)
        if not takes:
            raise PolarrigError(f"{root} has no labelled frames. Annotate and export again.")
        self._takes = takes if split is None else select_split(takes, split)
        self._starts = np.cumsum([0, *map(len, self._takes)])
        self._size = size

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]  # Resolves a negative index, and raises IndexError.
        take_index = int(np.searchsorted(self._starts, index, side="right")) - 1
        frames, row = self._takes[take_index], index - int(self._starts[take_index])
        camera, bodies = frames.camera, frames.bodies
        image, (normals, mask) = frames.read_image(row, "polarization"), frames.read_normals(row)
        if self._size:
            source = camera
            if mask.any():
                square = crops.compute_bounding_square(mask)
                camera = crops.make_person_crop(source, square, self._size)
            else:
                camera = crops.make_center_crop(source, self._size, enclose_image=True)
            layers = np.dstack([mask, normals.any(-1)]).astype(np.float32)
            image, normals, coverage = (
                crops.warp_image(*crops.resize_to_crop_scale(values, source, camera), camera)
                for values in (image, normals, layers)
            )
            mask = coverage[..., 0] > 0.5
            normals = normalize_vectors(normals) * (coverage[..., 1:] > 0.5)
        arrays = {
            "image": np.moveaxis(image, -1, 0),
            "normals": np.moveaxis(normals, -1, 0),
            "camera_matrix": camera.matrix,
            "betas": bodies.betas[row],
            "pose": bodies.poses[row],
            "translation": bodies.translations[row],
            "joints": bodies.joints[row],
            "joints_px": camera.project(bodies.joints[row]),
        }
        return {
            **{
                name: torch.from_numpy(np.array(values, np.float32, order="C"))
                for name, values in arrays.items()
            },
            "mask": torch.from_numpy(mask),
            "take": frames.take.name,
            "subject": frames.take.subject,
            "gender": frames.gender,
            "frame": int(bodies.frames[row]),
        }
