"""MediaPipe's two BlazePose networks (Bazarevsky et al. 2020), run on given crops.

MediaPipe's own graph chooses one person to track and keeps hidden state. Running the networks
directly lets the other views determine each view's crop. The constants are those of the graphs in
`mediapipe/modules/pose_detection` and `pose_landmark`.
"""

import threading
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from scipy.special import expit

from annotate.detection.detectors.litert import LiteRtNetwork
from annotate.detection.detectors.weights import DETECTION_MODEL, LANDMARK_MODEL, ensure_models
from polarrig.utils.arrays import FloatArray, ImageArray

# The landmark network's output tensors. The mask takes a third of its time, so it is run apart.
_LANDMARK_OUTPUTS = ("Identity", "Identity_1", "Identity_3", "Identity_4")
"""Landmarks, presence, heatmaps and metric landmarks."""
_MASK_OUTPUTS = ("Identity_2",)
_DETECTION_INPUT_PX, _LANDMARK_INPUT_PX, _HEATMAP_PX = 224, 256, 64
_BODY_LANDMARK_COUNT = 33
"""They are followed by the two points that define the predicted crop."""
_ANCHOR_LAYERS = ((28, 2), (14, 2), (7, 6))
"""For each layer of the detection network, the cells along a side and the anchors in a cell."""
CROP_SCALE = 1.25
_MIN_DETECTION_LOGIT = -0.5
_MAX_PERSON_COUNT = 6
_MAX_SAME_PERSON_DISTANCE = 0.3
"""Between two crops, as a fraction of the radius."""
_HEATMAP_RADIUS_CELLS, _MIN_HEATMAP_CONFIDENCE = 3, 0.5


@dataclass(frozen=True)
class PersonCrop:
    """A square image region around a person, rotated so that the person is upright in it."""

    hips: FloatArray
    """The center, as x and y in pixels."""
    top: FloatArray
    """The point above the head on a circle around `hips` that contains the whole person."""

    @property
    def side_px(self) -> float:
        return 2 * CROP_SCALE * float(np.linalg.norm(self.top - self.hips))

    def overlaps(self, other: PersonCrop) -> bool:
        """Return whether both crops show the same person."""
        distances_px = np.linalg.norm([self.hips - other.hips, self.top - other.top], axis=1)
        radius_px = np.linalg.norm(self.top - self.hips)
        return bool(distances_px.mean() < _MAX_SAME_PERSON_DISTANCE * radius_px)

    def compute_image_from_crop(self, size_px: int) -> FloatArray:
        """Return the affine map, shape (2, 3), from a crop of side `size_px` to the image."""
        y_axis = (self.hips - self.top) * 2 * CROP_SCALE / size_px
        linear = np.array([[y_axis[1], y_axis[0]], [-y_axis[0], y_axis[1]]])
        return np.column_stack([linear, self.hips - linear.sum(axis=1) * size_px / 2])

    def extract_image(self, image: ImageArray, size_px: int) -> FloatArray:
        """Resample the crop of a BGR image to shape (size_px, size_px, 3), as RGB from 0 to 1."""
        crop = cv2.warpAffine(
            image,
            self.compute_image_from_crop(size_px),
            (size_px, size_px),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,  # As in MediaPipe's graph; black shifts the landmarks.
        )
        return cv2.cvtColor(crop, cv2.COLOR_BGR2RGB) * np.float32(1 / 255)


@dataclass(frozen=True)
class PoseLandmarks:
    """The landmark network's output for one crop."""

    points: FloatArray
    """Shape (33, 3): x and y in image pixels, then the probability of being visible."""
    presence: float
    """The probability that the crop shows a person."""
    crop: PersonCrop
    """The crop that the network predicts for this person."""
    depths_m: FloatArray
    """How far each point is behind the hips, along the line of sight, shape (33,)."""


def find_people(image: ImageArray) -> list[PersonCrop]:
    """Return a crop for each of up to six people in a BGR image, by descending confidence."""
    height, width = image.shape[:2]
    side = min(height, width)
    network = get_network(DETECTION_MODEL)
    candidates: list[tuple[float, PersonCrop]] = []
    # Overlapping square tiles, because a person in a letterboxed image is too small to detect.
    for fraction in np.linspace(0, 1, int(np.ceil(max(height, width) / side))):
        left, top = round(fraction * (width - side)), round(fraction * (height - side))
        tile = image[top : top + side, left : left + side]
        while len(tile) >= 4 * _DETECTION_INPUT_PX:  # Halving is several times faster.
            tile = cv2.resize(tile, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        tile = cv2.resize(tile, (_DETECTION_INPUT_PX,) * 2, interpolation=cv2.INTER_AREA)
        boxes, logits = network(tile[..., ::-1] / np.float32(127.5) - 1)
        for anchor in np.flatnonzero(logits[:, 0] > _MIN_DETECTION_LOGIT):
            # A box is followed by its keypoints, of which the first two are the hips and the top.
            points = boxes[anchor, 4:8].reshape(2, 2) / _DETECTION_INPUT_PX + _get_anchors()[anchor]
            candidates.append((logits[anchor, 0], PersonCrop(*(points * side + (left, top)))))
    crops: list[PersonCrop] = []
    for _, crop in sorted(candidates, key=lambda candidate: -candidate[0]):
        if not any(map(crop.overlaps, crops)):
            crops.append(crop)
    return crops[:_MAX_PERSON_COUNT]


def find_landmarks(image: ImageArray, crop: PersonCrop) -> PoseLandmarks:
    """Run the landmark network on one crop of a BGR image."""
    network = get_network(LANDMARK_MODEL, _LANDMARK_OUTPUTS)
    values, presence, heatmaps, metric = network(crop.extract_image(image, _LANDMARK_INPUT_PX))
    values = values.reshape(-1, 5)  # x, y, z, and the logits of visibility and presence.
    points = _map_to_image(_refine_landmarks(values[:, :2], heatmaps), crop)
    visibility = expit(values[:_BODY_LANDMARK_COUNT, 3:]).prod(axis=1)
    return PoseLandmarks(
        np.column_stack([points[:_BODY_LANDMARK_COUNT], visibility]),
        float(presence[0]),
        PersonCrop(*points[_BODY_LANDMARK_COUNT : _BODY_LANDMARK_COUNT + 2]),
        metric.reshape(-1, 3)[:_BODY_LANDMARK_COUNT, 2],
    )


def compute_mask_logits(image: ImageArray, crop: PersonCrop) -> FloatArray:
    """Return the log odds that each pixel of the crop shows its person, shape (256, 256)."""
    network = get_network(LANDMARK_MODEL, _MASK_OUTPUTS)
    return network(crop.extract_image(image, _LANDMARK_INPUT_PX))[0][..., 0]


def find_outline(image: ImageArray, crop: PersonCrop) -> FloatArray:
    """Return the mask's contour in pixels, shape (points, 2), counter-clockwise as displayed."""
    mask = (compute_mask_logits(image, crop) > 0).view(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return _map_to_image(max(contours, key=len, default=np.zeros((0, 1, 2)))[:, 0], crop)


def _map_to_image(points: FloatArray, crop: PersonCrop) -> FloatArray:
    image_from_crop = crop.compute_image_from_crop(_LANDMARK_INPUT_PX)
    return points @ image_from_crop[:, :2].T + image_from_crop[:, 2]


def _refine_landmarks(points: FloatArray, heatmaps: FloatArray) -> FloatArray:
    """Move each regressed point to the local centroid of its heatmap, where that is confident."""
    cell_px = _LANDMARK_INPUT_PX / _HEATMAP_PX
    steps = np.arange(-_HEATMAP_RADIUS_CELLS, _HEATMAP_RADIUS_CELLS + 1)
    offsets = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    cells = (points / cell_px).astype(int)[:, None] + offsets
    x, y = np.moveaxis(cells.clip(0, _HEATMAP_PX - 1), -1, 0)
    weights = expit(heatmaps[y, x, np.arange(len(points))[:, None]])
    weights *= ((cells >= 0) & (cells < _HEATMAP_PX)).all(axis=-1)
    total_weights = weights.sum(1, keepdims=True) + 1e-9
    centroids = (weights[..., None] * cells).sum(1) / total_weights * cell_px
    return np.where(weights.max(1, keepdims=True) >= _MIN_HEATMAP_CONFIDENCE, centroids, points)


@cache
def _get_anchors() -> FloatArray:
    """Return the detection network's anchor centers, as fractions of its input size."""
    layers = []
    for cell_count, anchors_per_cell in _ANCHOR_LAYERS:
        steps = (np.arange(cell_count) + 0.5) / cell_count
        centers = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
        layers.append(centers.repeat(anchors_per_cell, 0))
    return np.concatenate(layers)


def get_network(filename: str, output_names: tuple[str, ...] | None = None) -> LiteRtNetwork:
    """Return this thread's instance of a network. A dask worker may have several threads."""
    return _load_network(filename, output_names, threading.get_ident())


@cache
def _load_network(
    filename: str, output_names: tuple[str, ...] | None, thread_id: int
) -> LiteRtNetwork:
    return LiteRtNetwork((ensure_models() / filename).read_bytes(), output_names)
