"""Detection of the people in one image, with the 2D detector that was trained on real people."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import cv2
import numpy as np

from annotate.detection.detectors import blazepose, mediapipe
from polarrig.polarization import quantize_image
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray, ImageArray

DETECTOR_SOURCE = "mediapipe"
"""The key of the detector's joint definitions in `fitting.model.markers.MARKER_SETS`."""

_WHITE_QUANTILE, _MIN_WHITE_LEVEL, _GAMMA = 0.99, 0.02, 0.6
_QUANTILE_STRIDE = 7
_CROWN_PER_NECK = 0.75
"""The distance from the ears to the top of the head, relative to that from the shoulders."""
_EXTENT_PER_KEYPOINT_EXTENT = 1.04
_PROPOSAL_RADIUS_PER_SIDE = 0.55
_OUTSIDE_LOGIT = -20
_MAX_SHARED_KEYPOINT_FRACTION = 0.6
_SKELETON_CHAINS = (
    ("NOSE", "NECK", "MID_HIP"),
    *(
        chain
        for side in ("LEFT", "RIGHT")
        for chain in (
            ("NECK", f"{side}_SHOULDER", f"{side}_ELBOW", f"{side}_WRIST"),
            (f"{side}_SHOULDER", f"{side}_HIP", f"{side}_KNEE", f"{side}_ANKLE", f"{side}_BIG_TOE"),
        )
    ),
)
_SKELETON_BONES = np.array(
    [[Keypoint[name] for name in pair] for chain in _SKELETON_CHAINS for pair in pairwise(chain)]
)


@dataclass(frozen=True, eq=False)
class DetectedPerson:
    """One person, as the detector sees them."""

    image: ImageArray
    landmarks: blazepose.PoseLandmarks

    @cached_property
    def keypoints(self) -> FloatArray:
        """Indexed by `Keypoint`: x and y in pixels, then a confidence, 0 outside the image."""
        return mediapipe.convert_to_keypoints(self.landmarks, self.image)

    @property
    def depths_m(self) -> FloatArray:
        """How far each keypoint is behind the hips, shape (25,)."""
        return mediapipe.compute_keypoint_depths_m(self.landmarks)

    @cached_property
    def mask_logits(self) -> FloatArray:
        """The log odds that each pixel of a square around the person shows them."""
        return blazepose.compute_mask_logits(self.image, self.landmarks.crop)

    @property
    def image_from_mask(self) -> FloatArray:
        """The affine map from the pixels of `mask_logits` to the image's, shape (2, 3)."""
        return self.landmarks.crop.compute_image_from_crop(len(self.mask_logits))

    @property
    def bounding_square(self) -> FloatArray:
        """The approximate centre x, centre y and longer side of the person, in pixels."""
        keypoints, is_detected = self.keypoints[:, :2], self.keypoints[:, 2] > 0
        points, ears = keypoints[is_detected], [Keypoint.LEFT_EAR, Keypoint.RIGHT_EAR]
        if is_detected[[*ears, Keypoint.NECK]].all():
            head = keypoints[ears].mean(0)
            crown = head + _CROWN_PER_NECK * (head - keypoints[Keypoint.NECK])
            points = np.vstack([points, crown])
        center = (points.min(0) + points.max(0)) / 2
        return np.r_[center, _EXTENT_PER_KEYPOINT_EXTENT * np.ptp(points, axis=0).max()]

    @property
    def bones(self) -> FloatArray:
        """The endpoints in pixels of the bones inside the image, shape (bones, 2, 2)."""
        endpoints = self.keypoints[_SKELETON_BONES]
        return endpoints[(endpoints[..., 2] > 0).all(axis=1), :, :2]

    def warp_mask_logits(self, target_from_image: FloatArray, size: tuple[int, int]) -> FloatArray:
        """Resample `mask_logits` to an image of `size`, given its affine map of shape (2, 3)."""
        affine = target_from_image @ np.vstack([self.image_from_mask, (0, 0, 1)])
        return cv2.warpAffine(self.mask_logits, affine, size, borderValue=_OUTSIDE_LOGIT)

    def is_inside_mask_of(self, other: Self) -> bool:
        """Return whether `other`'s mask covers most keypoints, as for a repeated detection."""
        mask_from_image = cv2.invertAffineTransform(other.image_from_mask)
        pixels = cv2.transform(self.bones, mask_from_image).reshape(-1, 2)
        x, y = pixels.astype(int).clip(0, len(other.mask_logits) - 1).T
        return bool((other.mask_logits[y, x] > 0).mean() > _MAX_SHARED_KEYPOINT_FRACTION)


def render_detector_image(intensity: ImageArray) -> ImageArray:
    """Convert a linear `intensity` (height, width) of any scale to a well-exposed BGR image."""
    full_scale = np.iinfo(intensity.dtype).max if intensity.dtype.kind == "u" else 1
    samples = intensity[::_QUANTILE_STRIDE, ::_QUANTILE_STRIDE]
    white_level = max(float(np.quantile(samples, _WHITE_QUANTILE)), _MIN_WHITE_LEVEL * full_scale)
    linear = cv2.convertScaleAbs(intensity, alpha=255 / white_level)
    gamma_table = quantize_image(np.linspace(0, 1, 256) ** _GAMMA)
    return cv2.cvtColor(cv2.LUT(linear, gamma_table), cv2.COLOR_GRAY2BGR)


def detect_people(
    image: ImageArray, bounding_squares: Iterable[FloatArray] | None = None
) -> Sequence[DetectedPerson]:
    """Detect the people in a result of `render_detector_image`, the largest first.

    Args:
        image: The BGR image.
        bounding_squares: The only regions to examine, each as its centre x, centre y and side in
            pixels. The default is to search the whole image.
    """
    if bounding_squares is None:
        candidates = mediapipe.propose_crops(image)
    else:
        candidates = [
            blazepose.PersonCrop(np.r_[x, y], np.r_[x, y - _PROPOSAL_RADIUS_PER_SIDE * side])
            for x, y, side in bounding_squares
        ]
    landmark_sets = mediapipe.find_distinct_landmarks(image, candidates)
    people: list[DetectedPerson] = []
    for landmarks in sorted(landmark_sets, key=lambda landmarks: -landmarks.presence):
        person = DetectedPerson(image, landmarks)
        if len(person.bones) and not any(map(person.is_inside_mask_of, people)):
            people.append(person)
    return sorted(people, key=lambda person: -person.bounding_square[2])
