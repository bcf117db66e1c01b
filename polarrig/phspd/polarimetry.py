"""Estimate a dataset's polarization channel gains and angle convention from its normal labels."""

from collections.abc import Iterable

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.polarization import compute_reflected_channels, stokes
from polarrig.utils.arrays import FloatArray

type PolarizationSample = tuple[FloatArray, FloatArray, FloatArray]
"""The measured channels (pixels, 4), unit normals (pixels, 3) and viewing rays (pixels, 3)."""

_MIN_CORRELATION = 0.03
_MIN_SIGN_RATIO = 1.5
"""The correlation under the chosen sign must be this many times that under the other."""
_MIN_PIXEL_COUNT = 200
_MIN_INTENSITY = 0.02
_MAX_PIXELS_PER_SAMPLE = 50_000
_PHASOR_CHANNELS = np.array([1, -1j, -1, 1j]) / 2
"""The real part of a phasor times this is its contribution to the four channels."""


def estimate_polarimetry(samples: Iterable[PolarizationSample]) -> Polarimetry:
    """Estimate the gains, angle offset and sign under which diffuse reflection explains `samples`.

    Unequal gains add the same false polarization to every pixel, which can exceed the true one.
    The angles therefore come from how the polarization varies with the normals, and the gains from
    the constant remainder.

    Raises:
        PolarrigError: There are too few pixels, or their angles correlate with the normals under
            neither sign, or under both alike.
    """
    ratios, expected = _collect_pixels(samples)
    if len(ratios) < _MIN_PIXEL_COUNT:
        raise PolarrigError(
            f"Cannot estimate the polarizer angles: {len(ratios)} well-exposed pixels have normal "
            f"labels; expected at least {_MIN_PIXEL_COUNT}. Check that the dataset has its depth, "
            "depth_segmentation and pose directories."
        )
    mean_ratios = ratios.mean(axis=0)
    measured = _compute_phasors(ratios / mean_ratios)
    # Light at angle t reads as sign * (t - zero), and a phasor's angle is twice the light's.
    predictors = np.array([expected, expected.conj()])
    centered = predictors - predictors.mean(axis=1, keepdims=True)
    # Clip the magnitudes, so that a few strongly polarized highlights cannot dominate.
    limit = 2 * np.median(np.abs(measured)) + 1e-12
    clipped = measured / np.maximum(np.abs(measured) / limit, 1)
    covariances = centered.conj() @ clipped
    correlations = np.abs(covariances) / (np.abs(centered[0] * clipped).sum() + 1e-12)
    _require_correlation(correlations)

    index = int(correlations.argmax())
    sign = (1, -1)[index]
    slope = np.vdot(centered[index], measured) / np.vdot(centered[index], centered[index])
    gains = mean_ratios / (1 + (slope * predictors[index].mean() * _PHASOR_CHANNELS).real)
    return Polarimetry(
        gains=tuple((gains / gains.mean()).tolist()),
        angle_zero_deg=float(-sign * np.angle(covariances[index], deg=True) / 2),
        angle_sign=sign,
    )


def _collect_pixels(samples: Iterable[PolarizationSample]) -> tuple[FloatArray, FloatArray]:
    """Return the usable pixels' channels over their mean, and their phasors if they are diffuse."""
    ratios, expected = [np.zeros((0, 4))], [np.zeros(0, complex)]
    for channels, normals, rays in samples:
        # `calibrated` returns a saturated pixel as four equal channels.
        is_saturated = (np.ptp(channels, axis=1) == 0) & (channels[:, 0] > 0.5)
        indices = np.flatnonzero((channels.mean(axis=1) > _MIN_INTENSITY) & ~is_saturated)
        indices = indices[:: len(indices) // _MAX_PIXELS_PER_SAMPLE + 1]
        ratios.append(channels[indices] / channels[indices].mean(axis=1, keepdims=True))
        diffuse = compute_reflected_channels(normals[indices], rays[indices], np.ones(len(indices)))
        expected.append(_compute_phasors(diffuse))
    return np.concatenate(ratios), np.concatenate(expected)


def _require_correlation(correlations: FloatArray) -> None:
    weaker, stronger = np.sort(correlations)
    if stronger < _MIN_CORRELATION:
        raise PolarrigError(
            "Cannot estimate the polarizer angles: the polarization images do not correlate with "
            f"the normal labels (correlation {stronger:.3f}; expected at least "
            f"{_MIN_CORRELATION}). Check that the images and the labels are of the same frames."
        )
    if stronger < _MIN_SIGN_RATIO * weaker:
        raise PolarrigError(
            "Cannot estimate the sign of the polarizer angles: the correlations with the normal "
            f"labels are {correlations[0]:.3f} for 1 and {correlations[1]:.3f} for -1; expected a "
            f"ratio of at least {_MIN_SIGN_RATIO}. Add more of the dataset's labelled takes."
        )


def _compute_phasors(channels: FloatArray) -> FloatArray:
    """Return the linear Stokes components as complex numbers, s1 + i s2."""
    _, s1, s2 = np.moveaxis(stokes(channels), -1, 0)
    return s1 + 1j * s2
