"""2D pose detectors: their interface, and the table of implementations.

To add a detector, implement `Detector` in a new module, add a row to `DETECTORS`, and add its joint
definitions under the same name to `fitting.model.markers.MARKER_SETS`.
"""

from typing import ClassVar, Protocol

from annotate.detection.detectors.mediapipe import MediaPipeDetector
from annotate.detection.detectors.openpose import OpenPoseDetector
from annotate.detection.detectors.vitpose import VitPoseDetector, get_pose_model
from polarrig.take import Take, TakeInfo
from polarrig.utils.arrays import FloatArray


class Detector(Protocol):
    """Finds people in one take's images.

    A person's keypoints have shape (25, 3), indexed by `Keypoint`: x and y in pixels, then the
    confidence, which is 0 for an undetected joint. A detector keeps no state about any person, so
    one instance can track several people, in any order of frames.
    """

    weights_digest: ClassVar[str]
    """Identifies the network's weights in cache keys. Reading it must load and download nothing."""
    is_precomputed: ClassVar[bool]
    """Whether `detect_people` only looks up its result, and so can run on every frame."""

    def __init__(self, take: Take) -> None: ...

    def has_image(self, camera: str, frame: int) -> bool:
        """Return False if the camera's image of this frame is missing or corrupt."""

    def detect_people(self, camera: str, frame: int) -> FloatArray:
        """Return the keypoints of everybody in the image, shape (people, 25, 3)."""

    def track_person(self, camera: str, frame: int, expected: FloatArray) -> FloatArray:
        """Return the keypoints of the person near the `expected` ones, or zeros if nobody is."""


DETECTORS: dict[str, type[Detector]] = {
    "mediapipe": MediaPipeDetector,
    "openpose": OpenPoseDetector,
    "vitpose": VitPoseDetector,
}
"""By name. The name is also the joint source under which shift vectors are stored."""


def select_detector(info: TakeInfo, pose_model: str | None = None) -> str:
    """Return the name of a take's detector. Supplied keypoints take precedence over any network."""
    if info.keypoints:
        return "openpose"
    return "vitpose" if pose_model else "mediapipe"


def create_detector(take: Take) -> Detector:
    """Create the detector that `select_detector` names for the take."""
    return DETECTORS[select_detector(take.info, get_pose_model(take))](take)
