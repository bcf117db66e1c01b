"""Estimation of a polarization sensor's dark level, gains and angle convention from images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from polarrig import polarization
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.utils.arrays import FloatArray, ImageArray

MAX_DARK_LEVEL = 0.1
MIN_SIGNAL_LEVEL = 0.05
MAX_SATURATED_FRACTION = 0.01
MAX_GAIN_DEVIATION = 0.1
"""A sensor's channels differ by a few percent. A larger deviation indicates polarized light."""
MAX_FLAT_INTENSITY_RANGE = 0.1
MAX_FLAT_GAIN_RANGE = 0.03
"""The limits on the variation of the brightness and of the channel ratios in a flat image."""
MIN_DOLP = 0.25
MAX_ANGLE_ERROR_DEG = 8.0
MAX_CHANNEL_IMBALANCE = 0.4
"""The limit on |I0 + I90 - I45 - I135| over the polarized intensity. With a valid channel order
the ratio is 0, or up to 0.3 under a typical camera gamma."""

_MIN_DOUBLE_ANGLE_SINE = 0.6
"""Two polarizer angles determine the sign if the sine of twice their difference exceeds this."""
_FLAT_GRID_SIZE = 6


@dataclass(frozen=True)
class PolarimetryMeasurement:
    """The measured parameters of a polarization sensor."""

    polarimetry: Polarimetry
    errors_deg: dict[float, float]
    """For each stated polarizer angle, the error of the calibrated sensor's reading."""


def estimate_polarimetry_parameters(
    polarimetry: Polarimetry,
    dark: Sequence[ImageArray] = (),
    flat: Sequence[ImageArray] = (),
    polarizers: Mapping[float, Sequence[ImageArray]] | None = None,
) -> PolarimetryMeasurement:
    """Update the parameters that the given raw images determine.

    Each target must fill the central fifth of the image's width and height.

    Args:
        polarimetry: The current parameters, which are kept where no images are given.
        dark: Images with the lens capped, for the dark level.
        flat: Images of unpolarized light, for the gains.
        polarizers: Images of a linear polarizer at two or more angles, for the zero and sign of
            the angles. Keys are degrees counter-clockwise from horizontal, as the camera sees it.

    Raises:
        PolarrigError: If the images are badly exposed, or do not show the expected polarization.
    """
    if dark:
        dark_level = float(_measure_channel_means(dark, "dark").mean())
        if dark_level > MAX_DARK_LEVEL:
            raise PolarrigError(
                f"The dark images are at {dark_level:.0%} of full scale; expected at most "
                f"{MAX_DARK_LEVEL:.0%}. Cap the lens and retake them."
            )
        polarimetry = replace(polarimetry, dark_level=dark_level)
    if flat:
        signal = _measure_signal(flat, polarimetry, "flat")
        for image in flat:
            _require_even_light(image, polarimetry.dark_level)
        gains = signal / signal.mean()
        if (deviation := np.abs(gains - 1).max()) > MAX_GAIN_DEVIATION:
            raise PolarrigError(
                f"The light in the flat images is polarized: a channel is {deviation:.0%} from "
                f"the mean; expected at most {MAX_GAIN_DEVIATION:.0%}. Retake them of matt white "
                "paper, face on and evenly lit, and not of a screen or the sky."
            )
        polarimetry = replace(polarimetry, gains=tuple(gains.tolist()))
    if polarizers:
        return _fit_angle_convention(polarimetry, polarizers)
    return PolarimetryMeasurement(polarimetry, {})


def _crop_center(samples: ImageArray) -> ImageArray:
    height, width, _ = samples.shape
    return samples[2 * height // 5 : -2 * height // 5, 2 * width // 5 : -2 * width // 5]


def _require_even_light(image: ImageArray, dark_level: float) -> None:
    """Reject a flat image whose brightness or polarization varies over its center."""
    channels = polarization.demosaic_image(_crop_center(polarization.split_mosaic(image)))
    signal = channels - np.float32(dark_level)
    cells = cv2.resize(signal, (_FLAT_GRID_SIZE,) * 2, interpolation=cv2.INTER_AREA).reshape(-1, 4)
    intensities = cells.mean(axis=1, keepdims=True).clip(min=1e-6)
    # The deviation between pixels reveals a pattern that is finer than the cells.
    brightness_range = max(np.ptp(intensities), signal.mean(axis=2).std()) / intensities.mean()
    for quantity, variation, limit in (
        ("brightness", brightness_range, MAX_FLAT_INTENSITY_RANGE),
        ("polarization", np.ptp(cells / intensities, axis=0).max(), MAX_FLAT_GAIN_RANGE),
    ):
        if variation > limit:
            raise PolarrigError(
                f"The light in the flat images is uneven: its {quantity} varies by {variation:.0%} "
                f"over their center; expected at most {limit:.0%}. Retake them of matt white "
                "paper that fills the center, face on and evenly lit."
            )


def _measure_channel_means(images: Sequence[ImageArray], description: str) -> FloatArray:
    """Return the four channels' means over the images' centers, as fractions of full scale."""
    means = []
    for image in images:
        samples = polarization.split_mosaic(image)
        height, width, _ = samples.shape
        if min(height, width) < 5 or not np.isfinite(samples).all():
            raise PolarrigError(
                f"One of the {description} images, with shape {image.shape}, is too small or "
                "contains NaN. Pass a complete raw image."
            )
        center = _crop_center(samples)
        if (fraction := polarization.find_saturated_pixels(center).mean()) > MAX_SATURATED_FRACTION:
            raise PolarrigError(
                f"The {description} images are saturated in {fraction:.0%} of their center. "
                "Retake them with less exposure."
            )
        means.append(polarization.demosaic_image(center).mean(axis=(0, 1), dtype=float))
    return np.mean(means, axis=0)


def _measure_signal(
    images: Sequence[ImageArray], polarimetry: Polarimetry, description: str
) -> FloatArray:
    """Return the four channels' means above the dark level."""
    signal = _measure_channel_means(images, description) - polarimetry.dark_level
    if signal.mean() < MIN_SIGNAL_LEVEL:
        raise PolarrigError(
            f"The {description} images are too dark: {signal.mean():.1%} of full scale; expected "
            f"at least {MIN_SIGNAL_LEVEL:.0%}. Retake them with more exposure."
        )
    return signal


def _fit_angle_convention(
    polarimetry: Polarimetry, polarizers: Mapping[float, Sequence[ImageArray]]
) -> PolarimetryMeasurement:
    """Fit the zero and the sign that map the measured angles to the stated ones."""
    stated_deg = np.array(list(polarizers), float)
    stated_text = ", ".join(f"{angle:g}" for angle in stated_deg)
    sines = np.sin(2 * np.radians(stated_deg[:, None] - stated_deg))
    if not np.abs(sines).max() > _MIN_DOUBLE_ANGLE_SINE:
        raise PolarrigError(
            f"The polarizer angles {stated_text} cannot distinguish clockwise from "
            "counter-clockwise. Pass two that are 20 to 70 degrees apart, such as 0 and 45."
        )
    measured_deg = np.array(
        [_measure_aolp_deg(images, polarimetry, angle) for angle, images in polarizers.items()]
    )
    fits = []
    for sign in (1, -1):
        # Angles of polarization wrap at 180 degrees, so they are averaged as doubled phasors.
        phasors = np.exp(2j * np.radians(stated_deg - sign * measured_deg))
        errors_deg = -np.angle(phasors / phasors.mean(), deg=True) / 2
        zero_deg = np.angle(phasors.mean(), deg=True) / 2
        fits.append((np.abs(errors_deg).max(), sign, zero_deg, errors_deg))
    max_error_deg, sign, zero_deg, errors_deg = min(fits)
    if max_error_deg > MAX_ANGLE_ERROR_DEG:
        raise PolarrigError(
            f"The sensor reads {', '.join(f'{angle:.0f}' for angle in measured_deg)} degrees for "
            f"a polarizer at {stated_text}, which no zero or sign explains. Check the angles "
            "passed to --polarizer."
        )
    return PolarimetryMeasurement(
        replace(polarimetry, angle_zero_deg=float(zero_deg), angle_sign=sign),
        dict(zip(polarizers, errors_deg.tolist(), strict=True)),
    )


def _measure_aolp_deg(
    images: Sequence[ImageArray], polarimetry: Polarimetry, stated_deg: float
) -> float:
    """Return the angle of linear polarization under the channels' nominal angles."""
    description = f"{stated_deg:g} degree"
    channels = _measure_signal(images, polarimetry, description) / polarimetry.gains
    stokes = polarization.stokes(channels)
    dolp = float(polarization.dolp(stokes))
    if abs(channels @ [1, -1, 1, -1]) > MAX_CHANNEL_IMBALANCE * max(dolp, MIN_DOLP) * stokes[0]:
        raise PolarrigError(
            f"In the {description} images, I0 + I90 differs from I45 + I135: the channels are "
            "out of order, or not linear. Turn off the camera's gamma, binning and mirroring."
        )
    if dolp < MIN_DOLP:
        raise PolarrigError(
            f"The {description} images have a degree of polarization of {dolp:.0%}; expected at "
            f"least {MIN_DOLP:.0%}. Retake them with the polarizer over the image's center."
        )
    return float(np.degrees(polarization.compute_aolp(stokes)))
