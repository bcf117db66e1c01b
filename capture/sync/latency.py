"""Measurement of each camera's constant latency from a motion that all cameras record.

A jump has the same vertical speed from every viewpoint. The lag that maximizes the correlation
between two cameras' speed curves is the difference of their latencies. It is accurate to a fraction
of a frame, and needs neither a calibration nor a marker. A camera may be on its side or upside
down, so both image axes are tried, with either sign.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.take import CameraView, estimate_period_ns
from polarrig.utils.arrays import FloatArray, ImageArray

logger = logging.getLogger(__name__)

_MAX_LAG_MS = 250
_MIN_OVERLAP_MS = 1500
_MIN_CORRELATION = 0.7
_THUMBNAIL_WIDTH = 256
_BLUR_SIGMA_FRACTION = 1 / 80
"""A fraction of the image height."""
_SMOOTHING_SIGMA_FRAMES = 0.7
"""Less smoothing would bias the result towards lags that align the cameras' frame times."""

_REMEDY = "Record it again, in view of every camera: stand still, and make a few quick jumps."


@dataclass(frozen=True)
class _SpeedCurve:
    times_ms: FloatArray
    speeds: FloatArray
    """Speeds along the image's y and x axes, shape (2, samples), in arbitrary units."""
    period_ms: float

    def resample(self, times_ms: FloatArray) -> FloatArray:
        """Return the Gaussian-smoothed speeds (2, times) at consecutive whole milliseconds."""
        sigma = _SMOOTHING_SIGMA_FRAMES * self.period_ms
        bins = np.round(self.times_ms - times_ms[0]).astype(int)
        in_range = (bins >= 0) & (bins < len(times_ms))
        kernel = cv2.getGaussianKernel(2 * round(4 * sigma) + 1, sigma).ravel()
        *weighted_sums, total_weight = (
            np.convolve(np.bincount(bins[in_range], values, len(times_ms)), kernel, "same")
            for values in (*self.speeds[:, in_range], None)
        )
        return np.array(weighted_sums) / np.maximum(total_weight, 1e-12)


def measure_latency_ns(views: Mapping[str, CameraView]) -> dict[str, int]:
    """Measure each camera's latency relative to the polarization camera.

    Args:
        views: The views of a sync take by camera name, with uncorrected timestamps. Without a
            polarization camera, the first view is the reference.

    Returns:
        By camera name, how much later its timestamp of an instant is than the reference's.

    Raises:
        PolarrigError: If the take is too short, or a camera's motion does not match.
    """
    reference = max(views, key=lambda camera: views[camera].kind == "polarization")
    origin_ns = int(views[reference].images.times_ns[0])
    curves = {
        camera: _compute_speed_curve(camera, view, origin_ns) for camera, view in views.items()
    }
    return {
        camera: 0 if camera == reference else _estimate_lag_ns(camera, curve, curves[reference])
        for camera, curve in curves.items()
    }


def _make_thumbnail(image: ImageArray) -> FloatArray:
    # An even factor averages whole 2x2 polarizer cells.
    factor = max(1, image.shape[1] // _THUMBNAIL_WIDTH // 2 * 2)
    resized = cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    # The square root keeps bright objects from dominating. The blur spans one frame's motion.
    gray = np.sqrt(np.atleast_3d(resized).mean(axis=2, dtype=np.float32))
    return cv2.GaussianBlur(gray, (0, 0), _BLUR_SIGMA_FRACTION * len(gray))


def _compute_speed_curve(camera: str, view: CameraView, origin_ns: int) -> _SpeedCurve:
    stream = view.infrared or view.images  # Depth images flicker at every edge.
    times_ms = (stream.times_ns - origin_ns) / 1e6
    period_ms = estimate_period_ns(stream.times_ns) / 1e6
    midpoints_ms, speeds = [], []
    previous_ms, previous = -np.inf, np.zeros(0)
    for index, time_ms in enumerate(times_ms):
        try:
            image = _make_thumbnail(stream.read(index))
        except UnreadableImage:
            logger.debug("Skipping unreadable frame %d of %s", index, camera, exc_info=True)
            continue
        if 0.5 < (time_ms - previous_ms) / period_ms < 2.5:  # Allow one dropped frame.
            midpoints_ms.append((time_ms + previous_ms) / 2)
            # Brightness constancy: the temporal change is the spatial gradient times the speed.
            displacement = np.tensordot(np.gradient(image + previous), image - previous)
            speeds.append(displacement / (time_ms - previous_ms))
        previous_ms, previous = time_ms, image
    if len(speeds) < 2:
        raise PolarrigError(
            f"The sync take has too few frames from {camera}: {len(speeds)} consecutive pairs; "
            f"expected at least 2. {_REMEDY}"
        )
    return _SpeedCurve(np.array(midpoints_ms), np.transpose(speeds), period_ms)


def _estimate_lag_ns(camera: str, curve: _SpeedCurve, reference: _SpeedCurve) -> int:
    start_ms = max(curve.times_ms[0], reference.times_ms[0])
    stop_ms = min(curve.times_ms[-1], reference.times_ms[-1])
    min_duration_ms = _MIN_OVERLAP_MS + 2 * _MAX_LAG_MS
    if stop_ms - start_ms < min_duration_ms:
        raise PolarrigError(
            f"The sync take is too short: {camera} overlaps the reference camera for "
            f"{stop_ms - start_ms:.0f} ms; expected at least {min_duration_ms} ms. {_REMEDY}"
        )
    grid_ms = np.arange(np.ceil(start_ms), stop_ms)
    signals = map(_standardize_signal, curve.resample(grid_ms))
    templates = map(_standardize_signal, reference.resample(grid_ms)[:, _MAX_LAG_MS:-_MAX_LAG_MS])
    correlations = np.max(
        [
            np.abs(cv2.matchTemplate(signal, template, cv2.TM_CCOEFF_NORMED).ravel())
            for signal, template in product(signals, templates)
        ],
        axis=0,
    )
    peak_index = int(correlations.argmax())
    lag_ms = peak_index - _MAX_LAG_MS
    if correlations[peak_index] < _MIN_CORRELATION or peak_index in (0, len(correlations) - 1):
        raise PolarrigError(
            f"{camera} did not see the same motion as the others: the best correlation is "
            f"{correlations[peak_index]:.2f} at a lag of {lag_ms} ms; expected at least "
            f"{_MIN_CORRELATION} at less than {_MAX_LAG_MS} ms. {_REMEDY}"
        )
    return lag_ms * 10**6


def _standardize_signal(values: FloatArray) -> FloatArray:
    """Return `values` with zero mean and unit variance, as a float32 image of one row."""
    return ((values - values.mean()) / (values.std() or 1)).astype(np.float32)[None]
