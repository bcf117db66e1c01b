"""Cheap checks of a node's newest frames, for live monitoring."""

import numpy as np

from polarrig.skeleton import KinectJoint
from polarrig.utils.arrays import BoolArray, FloatArray, ImageArray

_SATURATION_FRACTION = 0.98
"""Below 1, because 12-bit values that are stored in 16 bits never reach full scale."""
_NOISE_COLUMN_COUNT = 64
_TRIMMED_MEAN_PER_SIGMA = 0.5586
"""The mean of the smallest 80% of a standard normal variable's absolute values."""
_TAN_HALF_FIELD_OF_VIEW = np.tan(np.radians([70.6, 60.0]) / 2)
"""Horizontal and vertical, for a Kinect's depth camera."""
_EXTREMITY_JOINTS = [KinectJoint.HEAD, KinectJoint.LEFT_ANKLE, KinectJoint.RIGHT_ANKLE]


def find_saturated_samples(samples: ImageArray | FloatArray, full_scale: int) -> BoolArray:
    """Return a mask of the `samples` that are at or above 98% of `full_scale`."""
    return samples >= _SATURATION_FRACTION * full_scale


def estimate_saturated_fraction(mosaic: ImageArray) -> float:
    """Estimate the fraction of pixels at or above 98% of full scale.

    Args:
        mosaic: A raw polarization image, shape (height, width).
    """
    # An odd stride samples all four polarizer angles.
    return float(find_saturated_samples(mosaic[::7, ::7], np.iinfo(mosaic.dtype).max).mean())


def is_subject_in_view(skeletons: FloatArray) -> bool:
    """Return whether any tracked person has the head and both ankles inside the depth image.

    Args:
        skeletons: Kinect joints in the depth camera's frame, shape (people, 25, 4).
    """
    joints = skeletons[:, _EXTREMITY_JOINTS]
    in_view = np.abs(joints[..., :2]) < _TAN_HALF_FIELD_OF_VIEW * joints[..., 2:3]
    return bool(in_view.all(axis=(1, 2)).any())


def estimate_dolp_noise(mosaic: ImageArray) -> float:
    """Estimate the standard deviation of one pixel's DoLP, where the image's center is brightest.

    The sums of opposite polarizers are equal for any light, so their difference is pure noise.

    Args:
        mosaic: A raw polarization image, shape (height, width).
    """
    height, width = (side // 8 * 2 for side in mosaic.shape)
    center = mosaic[height : mosaic.shape[0] - height, width : mosaic.shape[1] - width]
    stride = 2 * max(1, center.shape[1] // _NOISE_COLUMN_COUNT // 2)
    i90, i45, i135, i0 = (
        center[row::stride, column::stride].astype(np.float32).ravel()
        for row, column in np.ndindex(2, 2)
    )
    intensities = np.maximum((i0 + i45 + i90 + i135) / 2, 1)
    bright = intensities >= np.percentile(intensities, 75)
    residuals = ((i0 + i90 - i45 - i135) / intensities)[bright]
    # The median removes unequal gains, and the largest deviations are edges and not noise.
    deviations = np.sort(np.abs(residuals - np.median(residuals)))
    sigma = deviations[: 1 + len(deviations) * 4 // 5].mean() / _TRIMMED_MEAN_PER_SIGMA
    quantization_sigma = 2 / np.sqrt(12) / np.median(intensities[bright])
    return float(max(sigma, quantization_sigma) / np.sqrt(2))
