"""What every format of RGB-D recording provides."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, validate_focal_lengths
from polarrig.io.codecs import StreamKind
from polarrig.utils.arrays import ImageArray, IntArray

MAX_BASELINE_M = 0.5

type StreamIndex = dict[StreamKind, IntArray]
"""By stream, one row per image in time order. The first column is the time on the device's clock
in nanoseconds. The others locate the image, and depend on the format."""


class VendorModel(BaseModel):
    """Values from a vendor's file. Unknown keys are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)


@dataclass(frozen=True)
class RgbdDevice:
    """The camera that made a recording, with its factory calibration.

    Attributes:
        serial: The serial number, or "" if the file has none.
        color: The color camera. It is the world's origin.
        depth: The depth camera.
        is_wired: Whether a sync cable gave it the clock of the other devices.
    """

    serial: str
    color: Camera
    depth: Camera
    is_wired: bool = False

    def validate_calibration(self, path: Path) -> None:
        """Raise `PolarrigError` if the calibration from the file at `path` is implausible."""
        for camera in (self.color, self.depth):
            validate_focal_lengths(camera, path)
        rotation = self.depth.camera_from_world[:3, :3]
        is_rigid = np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-3)
        if not (is_rigid and np.linalg.norm(self.depth.position) < MAX_BASELINE_M):
            raise PolarrigError(
                f"{path} has no valid transform from its depth camera to its color camera; "
                f"expected a rotation, and a translation under {MAX_BASELINE_M} m. Copy it again."
            )


class RgbdFile(Protocol):
    """One device's recording. The file is opened on first use.

    Every method raises `PolarrigError` if the file is missing or is not a valid recording.
    """

    def read_device(self) -> RgbdDevice:
        """Read the serial number and the factory calibration."""

    def build_index(self) -> StreamIndex:
        """List the color, depth and infrared images, which may read the whole file."""

    def read_image(self, kind: StreamKind, rows: IntArray, index: int) -> ImageArray:
        """Decode image `index` of the stream that `rows` lists, as `CameraView` specifies.

        Raises:
            UnreadableImage: The image is damaged.
        """
