"""Reading of input files, with the given camera or an assumed one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from polarrig import polarization
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, validate_focal_lengths
from polarrig.io.polarization_files import InputImage
from sfp_models.checkpoints import RunInfo, TrainingCamera
from sfp_models.inference.source_image import SourceImage

_MIN_IMAGE_SIDE_PX = 32


@dataclass(frozen=True, eq=False)
class ImageReader:
    """Reads images for a run. The last three fields are the arguments of `predict`."""

    run_info: RunInfo
    camera: Camera | None = None
    intrinsics: Sequence[float] | None = None
    bits: int | None = None

    def read_image(self, input_image: InputImage) -> SourceImage:
        """Decode `input_image`, and pair it with its camera at the world's origin.

        Raises:
            PolarrigError: If the files cannot be read, or the camera does not fit the image.
        """
        is_color = self.run_info.recipe.image == "color"
        pixels = input_image.read_pixels(color=is_color, bits=self.bits)
        height, width = np.array(pixels.shape[:2]) // (2 if pixels.ndim == 2 else 1)
        size = int(width), int(height)
        camera = self.camera or _assume_camera(self.run_info.camera, size, self.intrinsics)
        _validate_camera(camera, size, input_image.files[0])
        return SourceImage(pixels, replace(camera, camera_from_world=np.eye(4)))


def _assume_camera(
    training_camera: TrainingCamera, size: tuple[int, int], intrinsics: Sequence[float] | None
) -> Camera:
    """Return the training camera if `size` matches, or else an ideal one with its field of view."""
    fx, fy, cx, cy = training_camera.intrinsics
    polarimetry = training_camera.polarimetry
    if size != training_camera.size:
        fx = fy = fy * size[1] / training_camera.size[1]
        cx, cy = (np.array(size) - 1) / 2
        polarimetry = polarization.IDEAL_POLARIMETRY
    fx, fy, cx, cy = intrinsics or (fx, fy, cx, cy)
    matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
    return Camera("polar", "polarization", size, matrix, np.eye(4), polarimetry=polarimetry)


def _validate_camera(camera: Camera, size: tuple[int, int], path: Path) -> None:
    if min(size) < _MIN_IMAGE_SIDE_PX:
        raise PolarrigError(
            f"{path} has channels of size {size}. Pass an image with sides of "
            f"{_MIN_IMAGE_SIDE_PX} pixels or more."
        )
    if camera.size != size:
        raise PolarrigError(
            f"{path} has channels of size {size}, but {camera.name} was calibrated at "
            f"{camera.size}. Pass the image's own --calibration, or --intrinsics."
        )
    validate_focal_lengths(camera, path)
