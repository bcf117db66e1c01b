"""MediaPipe's face and hand networks (Kartynnik et al. 2019; Zhang et al. 2020), on close crops.

In the pose network's crop a hand is ten pixels long, so that network mostly guesses how the hands
and the head are turned. These networks see them at the image's full resolution.
"""

from dataclasses import dataclass

import numpy as np

from annotate.detection.detectors.blazepose import CROP_SCALE, PersonCrop, get_network
from annotate.detection.detectors.weights import FACE_MODEL, HAND_MODEL
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import Keypoint, SmplJoint
from polarrig.utils.arrays import FloatArray, ImageArray

EXTREMITY_JOINTS = (SmplJoint.HEAD, SmplJoint.LEFT_WRIST, SmplJoint.RIGHT_WRIST)
EXTREMITY_KEYPOINTS = (Keypoint.NOSE, Keypoint.LEFT_WRIST, Keypoint.RIGHT_WRIST)
EXTREMITY_AXES = normalize_vectors(
    np.array(
        [
            [(1, 0, 0), (0, 1, 0.035)],
            [(1, -0.13, -0.03), (0.15, -0.03, 1)],
            [(-1, -0.13, -0.03), (-0.15, -0.03, 1)],
        ]
    )
)
"""The directions of `detect_extremity_axes` in each joint's frame, measured on rendered people."""

_FACE_KEYPOINTS = [joint for joint in Keypoint if joint.name.endswith(("NOSE", "EYE", "EAR"))]
_MIN_CONFIDENCE = 0.3
_MIN_TORSO_PER_EXTENT = 0.35
"""A torso that is foreshortened counts as this fraction of the keypoints' extent."""
_MIN_CROP_PX = 24
_PALM_PER_FOREARM = 0.33


@dataclass(frozen=True)
class _LandmarkNetwork:
    """A network whose outputs begin with 3D landmarks and their presence."""

    filename: str
    input_px: int
    crop_per_torso: float
    min_presence: float
    axes: tuple[tuple[list[int], list[int]], ...]
    """Each axis runs from the mean of some landmarks to the mean of others."""

    def detect_axes(
        self, camera: Camera, image: ImageArray, center: FloatArray, up: FloatArray, torso_px: float
    ) -> tuple[FloatArray, list[FloatArray]]:
        """Return the axes, shape (2, 3), or NaN for an absent part, and the other outputs."""
        side_px = self.crop_per_torso * torso_px
        crop = PersonCrop(center, center + normalize_vectors(up) * side_px / (2 * CROP_SCALE))
        values, presence, *others = get_network(self.filename)(
            crop.extract_image(image, self.input_px)
        )
        landmarks = values.reshape(-1, 3)
        points = np.array([[landmarks[end].mean(axis=0) for end in axis] for axis in self.axes])
        image_from_crop = crop.compute_image_from_crop(self.input_px)
        rays = camera.compute_world_rays(
            points[..., :2] @ image_from_crop[:, :2].T + image_from_crop[:, 2]
        )
        points = rays * (1 + points[..., 2:] * side_px / self.input_px / camera.focal_px)
        is_present = presence.item() >= self.min_presence and side_px >= _MIN_CROP_PX
        return np.where(is_present, points[:, 1] - points[:, 0], np.nan), others


# The face's presence is a logit, and the hand's a probability.
_FACE_NETWORK = _LandmarkNetwork(FACE_MODEL, 192, 0.48, 0.5, (([234], [454]), ([152], [10])))
_HAND_NETWORK = _LandmarkNetwork(HAND_MODEL, 224, 0.42, 0.5, (([0], [5, 17]), ([17], [5])))


def detect_extremity_axes(camera: Camera, image: ImageArray, keypoints: FloatArray) -> FloatArray:
    """Measure two axes of the face and of each hand in one image.

    The face's axes run from the right ear to the left, and from the chin to the forehead. A hand's
    run from the wrist to the knuckles, and from the little finger to the index finger.

    Args:
        camera: The image's camera.
        image: BGR pixels.
        keypoints: The person's pixel x, y and confidence in `image`, shape (25, 3).

    Returns:
        World vectors divided by their range, shape (3 extremities, 2 axes, 3), in the order of
        `EXTREMITY_JOINTS`. They are NaN for an extremity that the image does not show.
    """
    axes = np.full(EXTREMITY_AXES.shape, np.nan)
    pixels, confidences = keypoints[:, :2].astype(float), keypoints[:, 2]
    if not confidences[[Keypoint.NECK, Keypoint.MID_HIP]].all():
        return axes
    torso_px = max(
        float(np.linalg.norm(pixels[Keypoint.NECK] - pixels[Keypoint.MID_HIP])),
        _MIN_TORSO_PER_EXTENT * np.ptp(pixels[confidences > 0], axis=0).max(),
    )
    if confidences[_FACE_KEYPOINTS].all():
        center = pixels[[Keypoint.NOSE, *_FACE_KEYPOINTS]].mean(axis=0)
        up = pixels[[Keypoint.LEFT_EAR, Keypoint.RIGHT_EAR]].mean(axis=0) - pixels[Keypoint.NECK]
        axes[0], _ = _FACE_NETWORK.detect_axes(camera, image, center, up, torso_px)
    for index, side in enumerate(("LEFT", "RIGHT"), start=1):
        elbow, wrist = Keypoint[f"{side}_ELBOW"], Keypoint[f"{side}_WRIST"]
        if confidences[wrist] >= _MIN_CONFIDENCE and confidences[elbow]:
            forearm = pixels[wrist] - pixels[elbow]
            center = pixels[wrist] + _PALM_PER_FOREARM * forearm
            hand_axes, others = _HAND_NETWORK.detect_axes(camera, image, center, forearm, torso_px)
            # A hand of the other side is the wrong hand, or has its palm and its back exchanged.
            if (others[0].item() > 0.5) == (side == "RIGHT"):
                axes[index] = hand_axes
    return axes
