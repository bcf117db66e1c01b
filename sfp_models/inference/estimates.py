"""The results of the two stages for one image."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import numpy as np
import torch

from fitting.model.body import BodyModel, PosedBody
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.utils.arrays import BoolArray, FloatArray
from sfp_models.datasets import crops
from sfp_models.networks.layers import Batch

_MIN_PERSON_PIXELS = 16


@dataclass(frozen=True, eq=False)
class NormalEstimate:
    """The result of stage 1 for one image, on the pixels of its crop."""

    crop_camera: Camera
    normals: FloatArray
    """Camera-frame normals towards the camera, shape (size, size, 3), including the background."""
    person_probability: FloatArray
    """The probability that each pixel shows the person, shape (size, size)."""
    batch: Batch
    """The input of stage 2, as a batch of one sample."""
    visible_region: BoolArray
    """The pixels that may show this person: inside the image, and not nearer to another person."""
    seed_pixels: BoolArray | None = None
    """Pixels that are probably on the person. Without them, the person is the largest region."""

    @cached_property
    def mask(self) -> BoolArray:
        """The pixels of the person."""
        foreground = (self.person_probability > 0.5) & self.visible_region
        return _select_component(foreground, self.seed_pixels)

    @property
    def has_person(self) -> bool:
        return bool(self.mask.sum() >= _MIN_PERSON_PIXELS)

    def select_person(
        self, probability: FloatArray, seed_pixels: BoolArray, visible_region: BoolArray
    ) -> Self:
        """Return the estimate of one person, in which stage 2 gets nobody else's normals."""
        selected = replace(
            self,
            person_probability=probability,
            seed_pixels=seed_pixels,
            visible_region=visible_region,
        )
        normals = self.batch["estimated_normals"]
        near_mask = torch.from_numpy(cv2.dilate(selected.mask.view(np.uint8), None, iterations=2))
        return replace(
            selected, batch=self.batch | {"estimated_normals": normals * near_mask.to(normals)}
        )

    def locate_person(self, camera: Camera) -> FloatArray:
        """Return the mask's centre x, centre y and longer side, in the pixels of `camera`."""
        x, y, side = crops.compute_bounding_square(self.mask)
        center_px = (camera.matrix @ np.linalg.solve(self.crop_camera.matrix, [x, y, 1]))[:2]
        return np.r_[center_px, side * camera.focal_px / self.crop_camera.focal_px]

    def find_image_box(self, camera: Camera) -> tuple[int, int, int, int]:
        """Return the left, top, width and height in the image of `camera` that contain the mask."""
        left, top, width, height = cv2.boundingRect(self.mask.view(np.uint8))
        corners = np.array([[left - 2, top - 2], [left + width + 1, top + height + 1]])
        return crops.map_box_to_image(corners, self.crop_camera, camera)

    def warp_to_image(self, camera: Camera) -> tuple[FloatArray, BoolArray]:
        """Resample the normals and the mask to the full image of `camera`; 0 outside the crop."""
        probability = self.person_probability
        dilated_mask = cv2.dilate(self.mask.view(np.uint8), None)
        # Weighting keeps the arbitrary normals of the background out of the silhouette's pixels.
        weighted = np.dstack(
            [self.normals * (probability[..., None] + 1e-3), probability * dilated_mask]
        )
        warped = crops.warp_image(weighted, self.crop_camera, camera)
        return normalize_vectors(warped[..., :3]), warped[..., 3] > 0.5


@dataclass(frozen=True, eq=False)
class BodyEstimate:
    """The result of stage 2 for one image: SMPL parameters in the camera's frame."""

    model: BodyModel
    gender: str
    betas: FloatArray
    pose: FloatArray
    """Rotation vectors, shape (24, 3)."""
    translation: FloatArray
    """In metres."""
    rays: FloatArray | None = None
    """Unit rays to the joints, shape (24, 3), if the network located them in the image."""

    @cached_property
    def posed_body(self) -> PosedBody:
        return self.model.with_shape(self.betas).with_pose(self.pose, self.translation)


def _select_component(mask: BoolArray, seed_pixels: BoolArray | None) -> BoolArray:
    """Keep the component with the most `seed_pixels`, or else the largest.

    Components that nearly touch count as one, because a thin wrist may break a mask.
    """
    dilated = cv2.dilate(mask.view(np.uint8), None, iterations=len(mask) // 64)
    _, components = cv2.connectedComponents(dilated)
    votes = components[mask if seed_pixels is None else mask & seed_pixels]
    return mask & (components == np.bincount(votes, minlength=1).argmax())
