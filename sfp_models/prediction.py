"""`polarrig sfp predict`: normals, body parameters and a clothed mesh from image files."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera
from polarrig.io.calibration_files import read_calibration
from polarrig.io.polarization_files import group_input_files
from polarrig.utils.arrays import FloatArray
from polarrig.utils.progress import show_progress_bar
from sfp_models.inference.image_reader import ImageReader
from sfp_models.inference.outputs import OVERVIEW_FILE, write_results
from sfp_models.inference.people import estimate_people, estimate_unrefined_person
from sfp_models.inference.predictor import Predictor
from sfp_models.inference.scale import ScaleReference

logger = logging.getLogger(__name__)

_MAX_PLAUSIBLE_PERSON_FRACTION = 0.5
_MIN_RELIABLE_CONFIDENCE = 0.5


@dataclass(frozen=True)
class Prediction:
    """The outcome for one input image."""

    folder: Path
    """The directory of the output files."""
    input_description: str
    """How the input files were interpreted."""
    person_fraction: float
    """The fraction of the pixels classified as a person. At 0 there is no body."""
    confidences: tuple[float, ...] = ()
    """Each body's confidence from 0 to 1, in the order of their files: the largest is first."""

    @property
    def confidence(self) -> float:
        """The confidence of the body in body.json, or 0 if there is none."""
        return self.confidences[0] if self.confidences else 0.0

    @property
    def warning(self) -> str | None:
        """The reason why the result is empty or unreliable, if there is one."""
        if not self.person_fraction:
            return "No person was found."
        if self.person_fraction > _MAX_PLAUSIBLE_PERSON_FRACTION:
            return (
                f"{self.person_fraction:.0%} of the image was classified as the person, so do not "
                "trust the result. Train on images with this kind of background, or set the "
                "background to black."
            )
        if (confidence := min(self.confidences, default=1)) < _MIN_RELIABLE_CONFIDENCE:
            return (
                f"A body has a confidence of {confidence:.2f}, below {_MIN_RELIABLE_CONFIDENCE}: "
                f"it does not explain the image well. Check it in {self.picture}."
            )
        return None

    @property
    def picture(self) -> Path:
        """The path of the image that shows the input and the results side by side."""
        return self.folder / OVERVIEW_FILE


def predict(
    run: Path | str,
    images: Sequence[Path | str],
    out: Path | str,
    camera: Camera | None = None,
    intrinsics: tuple[float, float, float, float] | None = None,
    gender: str | None = None,
    body_model: Path | None = None,
    four: bool = False,
    bits: int | None = None,
    *,
    refine: bool | None = None,
    height_m: float | None = None,
    floor: Sequence[float] | FloatArray | None = None,
) -> list[Prediction]:
    """Estimate normals, and each person's body and clothed mesh, and write them to files.

    Args:
        run: The output directory of `train`, or "pretrained" for the bundled run.
        images: Mosaics, PHSPD pairs, sets of four polarizer images, or lossless exported images.
        out: The output directory, which gets one subdirectory for each input image.
        camera: The calibrated camera, as from `read_polarization_camera`. Without it and
            `intrinsics`, the training set's camera or field of view is assumed.
        intrinsics: fx, fy, cx and cy in the pixels of one channel, as an alternative to `camera`.
        gender: Selects the body model. The default is the most frequent gender in training.
        body_model: The body model's file or directory, if it has moved since training.
        four: Take each four consecutive `images` as 0, 45, 90 and 135 degrees.
        bits: The sensor's bit depth, such as 12 for 12-bit samples in a 16-bit file.
        refine: Find the people with the 2D detector, and fit each body to its keypoints, mask and
            normals. Otherwise, the result is the networks' own, for the largest person. The
            default is to refine unless the run has one of the papers' recipes.
        height_m: The largest person's height, which fixes their range.
        floor: The floor plane (a, b, c, d) in the camera's frame, as from `read_floor_plane`. It
            fixes the range of anyone whose height is unknown, assuming that they touch it.

    Returns:
        One result for each input image.

    Raises:
        PolarrigError: If the run or an image cannot be read, the camera does not fit an image, or
            `height_m` or `floor` is implausible.
    """
    if intrinsics and camera:
        raise PolarrigError("Both --calibration and --intrinsics were given. Pass only one.")
    if intrinsics and not np.isfinite(intrinsics).all():
        raise PolarrigError(f"--intrinsics is {intrinsics}; expected four finite numbers.")
    scale = ScaleReference(height_m, None if floor is None else np.array(floor, float))
    inputs = group_input_files([Path(image) for image in images], four=four)
    predictor = Predictor(Path(run), body_model)
    if refine is None:
        refine = not predictor.recipe.is_published
    estimate = estimate_people if refine else estimate_unrefined_person
    reader, predictions = ImageReader(predictor.run.info, camera, intrinsics, bits), []
    with show_progress_bar("Predicting", len(inputs)) as advance:
        for input_image in inputs:
            directory = Path(out, input_image.name)
            logger.info("Predicting from %s into %s.", input_image.files[0], directory)
            image = reader.read_image(input_image)
            people = estimate(predictor, image, gender, scale)
            person_fraction = write_results(directory, predictor, image, people)
            description = input_image.description + (", a mosaic" if image.pixels.ndim == 2 else "")
            confidences = tuple(person.confidence for person in people)
            predictions.append(Prediction(directory, description, person_fraction, confidences))
            advance(1)
    return predictions


def read_polarization_camera(calibration_path: Path) -> Camera:
    """Read the polarization camera from a calibration file, for the `camera` of `predict`.

    Raises:
        PolarrigError: If the file is invalid, or does not have exactly one polarization camera.
    """
    cameras = read_calibration(calibration_path).get_cameras_of_kind("polarization")
    if len(cameras) != 1:
        raise PolarrigError(
            f"{calibration_path} has {len(cameras)} polarization cameras; expected 1. "
            "Use --intrinsics instead."
        )
    return cameras[0]


def read_floor_plane(calibration_path: Path) -> FloatArray | None:
    """Read a calibration's floor in its polarization camera's frame, or None if it has none.

    Raises:
        PolarrigError: As for `read_polarization_camera`.
    """
    camera, floor = (
        read_polarization_camera(calibration_path),
        read_calibration(calibration_path).floor,
    )
    return None if floor is None else floor @ camera.world_from_camera
