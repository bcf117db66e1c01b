"""An input image whose pixels are calibrated only where a network needs them."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from polarrig import polarization
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray, ImageArray
from sfp_models.datasets import crops
from sfp_models.inference.detection import render_detector_image

_REGION_MARGIN_PX = 8


@dataclass(frozen=True, eq=False)
class SourceImage:
    """The decoded pixels of one image, with their camera."""

    pixels: ImageArray
    """A mosaic (2 * height, 2 * width), four channels (height, width, 4), or 8-bit BGR."""
    camera: Camera
    """Its frame is the world frame, and its size is (width, height)."""
    is_calibrated: bool = False
    """Whether `pixels` are already the networks' input, from 0 to 1."""

    @cached_property
    def detector_image(self) -> ImageArray:
        """The intensity as a BGR image (height, width, 3), exposed for the 2D detector."""
        if self.pixels.ndim == 2:
            intensity = cv2.resize(self.pixels, self.camera.size, interpolation=cv2.INTER_AREA)
        else:
            channel_count = self.pixels.shape[2]
            intensity = cv2.transform(self.pixels, np.full((1, channel_count), 1 / channel_count))
        return render_detector_image(intensity)

    def calibrate_region(self, crop_camera: Camera) -> tuple[FloatArray, Camera]:
        """Return the networks' input for a box of the image around a crop, and the box's camera."""
        corners_px = np.array([(0, 0), crop_camera.size])
        box = crops.map_box_to_image(corners_px, crop_camera, self.camera, _REGION_MARGIN_PX)
        left, top, width, height = np.multiply(box, 2 if self.pixels.ndim == 2 else 1)
        region = self.pixels[top : top + height, left : left + width]
        return self._calibrate(region), self.camera.with_crop(*box)

    def calibrate_thumbnail(self, crop_camera: Camera) -> tuple[FloatArray, Camera]:
        """Return the whole image at the scale of `crop_camera`, and its camera.

        It is shrunk first, which is faster and leaves saturated pixels' ratios uncorrected.
        """
        channels = polarization.split_mosaic(self.pixels) if self.pixels.ndim == 2 else self.pixels
        thumbnail, camera = crops.resize_to_crop_scale(channels, self.camera, crop_camera)
        return self._calibrate(thumbnail), camera

    def _calibrate(self, pixels: ImageArray) -> FloatArray:
        if self.is_calibrated:
            return pixels
        if pixels.shape[2:] == (3,):
            return pixels / np.float32(255)
        return polarization.calibrated(pixels, self.camera.polarimetry)
