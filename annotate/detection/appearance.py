"""Describe a person by their proportions and colors, to recognize them when they return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from annotate.detection.association import PersonDetection
from polarrig.geometry.camera import Camera
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray, ImageArray, IntArray, compute_finite_median


def _get_bone_joints(*bones: tuple[str, str]) -> IntArray:
    """Return the joint indices of the left and right bones, shape (bones, sides, ends)."""
    return np.array(
        [
            [[Keypoint[end.format(side)] for end in bone] for side in ("LEFT", "RIGHT")]
            for bone in bones
        ]
    )


_BONES = _get_bone_joints(
    ("{}_SHOULDER", "{}_HIP"),
    ("{}_HIP", "{}_KNEE"),
    ("{}_KNEE", "{}_ANKLE"),
    ("{}_SHOULDER", "{}_ELBOW"),
    ("{}_ELBOW", "{}_WRIST"),
    ("LEFT_SHOULDER", "RIGHT_SHOULDER"),
)
_TORSO, _THIGH, _SHIN, _UPPER_ARM, _FOREARM, _SHOULDERS = range(len(_BONES))
_COLOR_SEGMENTS = np.concatenate([_get_bone_joints(("NECK", "{}_HIP")), _BONES[_THIGH:_SHOULDERS]])
_SEGMENT_FRACTIONS = np.linspace(0.3, 0.8, 6)[:, None]
_MIN_KEYPOINT_CONFIDENCE = 0.3
_MIN_IMAGE_RANGE = 8
"""An image with a smaller range of levels is a placeholder beside supplied keypoints."""

PROPORTION_COUNT, COLOR_COUNT = 4, 3 * len(_COLOR_SEGMENTS)
FEATURE_COUNT = PROPORTION_COUNT + COLOR_COUNT

# Standard deviations of each feature: the logarithms of the size and of three ratios, then CIELAB.
_POPULATION_SD, _PERSISTENT_SD, _SAMPLE_SD = np.hstack(
    [
        [(0.06, 0.04, 0.04, 0.07), (0.012, 0.025, 0.025, 0.04), (0.025, 0.05, 0.05, 0.08)],
        np.tile([(22, 14, 16), (6, 2.5, 3), (7, 3, 3.5)], len(_COLOR_SEGMENTS)),
    ]
)
"""Between people; between two visits of one person, however long; and of one sample."""
_TYPICAL_RATIOS, _MAX_RATIO_FACTOR = (0.38, 0.4, 0.26), 1.7
_MIN_FEATURE_LOG_ODDS = -6
"""No single feature, which an occlusion can spoil, outweighs all others."""
_MAX_COLOR_LOG_ODDS = 3
"""Equal colors prove little, because people may wear a uniform."""


@dataclass(frozen=True, eq=False)
class AppearanceModel:
    """The mean features of one or more people, each array of shape (..., FEATURE_COUNT)."""

    means: FloatArray
    """Zero where the weight is zero."""
    weights: FloatArray
    """The number of independent samples."""

    @classmethod
    def from_samples(cls, features: FloatArray, max_weight: float) -> Self:
        """Summarize `features` (samples, FEATURE_COUNT), which are NaN where not measured."""
        weights = np.minimum(np.isfinite(features).sum(axis=0), max_weight)
        return cls(np.nan_to_num(compute_finite_median(features, 0)), weights)

    @classmethod
    def stack(cls, models: Sequence[AppearanceModel]) -> Self:
        """Combine models along a new first axis."""
        shape = len(models), FEATURE_COUNT
        means = np.reshape([model.means for model in models], shape)
        return cls(means, np.reshape([model.weights for model in models], shape))

    @property
    def is_human(self) -> bool:
        """False for one person's model if their proportions can only be a false match of views."""
        deviations = np.abs(self.means[1:PROPORTION_COUNT] - np.log(_TYPICAL_RATIOS))
        is_measured = self.weights[1:PROPORTION_COUNT] > 0
        return bool((deviations[is_measured] < np.log(_MAX_RATIO_FACTOR)).all())

    def merge(self, other: AppearanceModel) -> AppearanceModel:
        """Return the model of both sets of samples."""
        weights = self.weights + other.weights
        sums = self.weights * self.means + other.weights * other.means
        return AppearanceModel(sums / np.maximum(weights, 1e-9), weights)

    def compute_log_odds(self, other: AppearanceModel) -> FloatArray:
        """Return the log likelihood ratio of one person against two, broadcasting the models."""
        inverse_weights = 1 / (self.weights + 1e-9) + 1 / (other.weights + 1e-9)
        same_variances = 2 * _PERSISTENT_SD**2 + _SAMPLE_SD**2 * inverse_weights
        different_variances = same_variances + 2 * _POPULATION_SD**2
        log_odds = 0.5 * np.log(different_variances / same_variances)
        precisions = 1 / same_variances - 1 / different_variances
        log_odds -= 0.5 * precisions * (self.means - other.means) ** 2
        proportions, colors = np.split(log_odds.clip(_MIN_FEATURE_LOG_ODDS), [PROPORTION_COUNT], -1)
        return proportions.sum(axis=-1) + np.minimum(colors.sum(axis=-1), _MAX_COLOR_LOG_ODDS)


def measure_proportions(joints: FloatArray) -> FloatArray:
    """Reduce BODY_25 `joints` (people, 25, 3) to features of shape (people, PROPORTION_COUNT)."""
    lengths_m = np.linalg.norm(joints[:, _BONES[..., 0]] - joints[:, _BONES[..., 1]], axis=-1)
    lengths_m = compute_finite_median(lengths_m, 2).T + 1e-6
    size_m = lengths_m[_TORSO] + lengths_m[_THIGH] + lengths_m[_SHIN]
    arm_m = lengths_m[_UPPER_ARM] + lengths_m[_FOREARM]
    return np.log([size_m, *np.array([lengths_m[_TORSO], arm_m, lengths_m[_SHOULDERS]]) / size_m]).T


def measure_colors(
    people: Sequence[PersonDetection],
    cameras: Sequence[Camera],
    images: Sequence[ImageArray | None],
) -> FloatArray:
    """Return the CIELAB colors of each person's torso and limbs, shape (people, COLOR_COUNT).

    A color is the median over the views in which no nearer person may cover the part, or NaN.

    Args:
        people: Everybody in one frame.
        cameras: One for each view.
        images: Each view's BGR image, or None.
    """
    shape = len(people), len(_COLOR_SEGMENTS), len(cameras), 2 * len(_SEGMENT_FRACTIONS), 3
    samples = np.full(shape, np.nan)
    for view, (camera, image) in enumerate(zip(cameras, images, strict=True)):
        if image is None or np.ptp(image[::16, ::16], axis=(0, 1)).max() < _MIN_IMAGE_RANGE:
            continue
        is_covered = np.zeros(image.shape[:2], bool)
        ranges_m = [np.linalg.norm(person.position - camera.position) for person in people]
        for index in np.argsort(ranges_m):
            ends = people[index].keypoints[view][_COLOR_SEGMENTS][..., None, :]
            points = ends[:, :, 0] + _SEGMENT_FRACTIONS * (ends[:, :, 1] - ends[:, :, 0])
            pixels = points[..., :2].clip(0, np.array(image.shape[1::-1]) - 1).astype(int)
            columns, rows = np.moveaxis(pixels, -1, 0)
            bgr = image[rows, columns].reshape(len(points), -1, 3) / np.float32(255)
            is_visible = (ends[..., 2] > _MIN_KEYPOINT_CONFIDENCE).all(2) & ~is_covered[
                rows, columns
            ]
            lab = cv2.cvtColor(bgr, cv2.COLOR_BGR2Lab)
            samples[index, :, view] = np.where(is_visible.reshape(len(lab), -1, 1), lab, np.nan)
            keypoints = people[index].predict_keypoints(view, camera)
            if len(corners := keypoints[keypoints[:, 2] > 0, :2].clip(0, 2**16).astype(int)):
                (left, top), (right, bottom) = corners.min(axis=0), corners.max(axis=0)
                is_covered[top:bottom, left:right] = True
    return compute_finite_median(samples, (2, 3)).reshape(len(people), COLOR_COUNT)
