"""An optional detector: a top-down ViTPose network (Xu et al. 2022), run by `transformers`.

A top-down network needs a box around each person. MediaPipe finds those boxes, and supplies the
feet if the network predicts only COCO's 17 joints.
"""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from annotate.detection.detectors.mediapipe import MediaPipeDetector
from polarrig.errors import PolarrigError
from polarrig.skeleton import Keypoint
from polarrig.take import Take
from polarrig.utils.arrays import FloatArray, ImageArray
from polarrig.utils.files import compute_checksum

_SIDES = ("LEFT", "RIGHT")
_COCO_PARTS = ("EYE", "EAR", "SHOULDER", "ELBOW", "WRIST", "HIP", "KNEE", "ANKLE")
COCO_JOINTS = [Keypoint.NOSE] + [
    Keypoint[f"{side}_{part}"] for part in _COCO_PARTS for side in _SIDES
]
_FOOT_JOINTS = {
    Keypoint[f"{side}_ANKLE"]: [
        Keypoint[f"{side}_{part}"] for part in ("BIG_TOE", "SMALL_TOE", "HEEL")
    ]
    for side in _SIDES
}
_WHOLE_BODY_JOINTS = COCO_JOINTS + [joint for foot in _FOOT_JOINTS.values() for joint in foot]
_JOINTS_BY_OUTPUT_COUNT = {17: COCO_JOINTS, 23: _WHOLE_BODY_JOINTS, 133: _WHOLE_BODY_JOINTS}
"""The BODY_25 joints of the network's leading heatmaps, for COCO and COCO-WholeBody."""

_BOX_MARGIN = 0.1
"""As a fraction of the keypoints' extent. The head, hands and feet extend past the keypoints."""
_MIN_JOINT_SCORE, _MIN_MEAN_SCORE = 0.1, 0.3
_MAX_ANKLE_DISAGREEMENT = 0.05
"""As a fraction of the box's size. Beyond it, MediaPipe's foot is not attached to the ankle."""


class VitPoseDetector(MediaPipeDetector):
    """Implements `Detector` with the network that the take's `pose_model` names."""

    def __init__(self, take: Take) -> None:
        super().__init__(take)
        self._network = load_vitpose_network(str(get_pose_model(take)))

    def detect_people(self, camera: str, frame: int) -> FloatArray:
        people = [
            self._detect_in_box(camera, frame, person, person)
            for person in super().detect_people(camera, frame)
        ]
        return np.reshape([person for person in people if person.any()], (-1, len(Keypoint), 3))

    def track_person(self, camera: str, frame: int, expected: FloatArray) -> FloatArray:
        fallback = super().track_person(camera, frame, expected)
        return self._detect_in_box(camera, frame, expected, fallback)

    def _detect_in_box(
        self, camera: str, frame: int, expected: FloatArray, fallback: FloatArray
    ) -> FloatArray:
        """Run the network around `expected`, and take any feet that it lacks from `fallback`."""
        image, keypoints = self._get_image(camera, frame), np.zeros((len(Keypoint), 3))
        if image is None or (box := compute_person_box(expected)) is None:
            return keypoints
        joints = self._network.joints
        keypoints[joints] = self._network.predict_keypoints(image, box)
        is_inside = ((keypoints[:, :2] >= 0) & (keypoints[:, :2] < image.shape[1::-1])).all(axis=1)
        keypoints[~is_inside | (keypoints[:, 2] < _MIN_JOINT_SCORE)] = 0
        if keypoints[COCO_JOINTS, 2].mean() < _MIN_MEAN_SCORE:
            return np.zeros_like(keypoints)
        for center, part in ((Keypoint.NECK, "SHOULDER"), (Keypoint.MID_HIP, "HIP")):
            pair = keypoints[[Keypoint[f"{side}_{part}"] for side in _SIDES]]
            keypoints[center] = pair.mean(axis=0) * pair[:, 2].all()
        for ankle, foot in _FOOT_JOINTS.items():
            distance_px = np.linalg.norm(keypoints[ankle, :2] - fallback[ankle, :2])
            if foot[0] not in joints and distance_px < _MAX_ANKLE_DISAGREEMENT * box[2:].max():
                keypoints[foot] = fallback[foot]
        return keypoints


class VitPoseNetwork:
    """A pretrained `VitPoseForPoseEstimation` with its preprocessing, on the GPU if there is one.

    Args:
        source: A model name on Hugging Face, or a directory that `save_pretrained` wrote.

    Raises:
        PolarrigError: `transformers` is not installed, or `source` is not a usable ViTPose model.
    """

    def __init__(self, source: str) -> None:
        try:
            import torch
            import transformers
        except ImportError as error:
            raise PolarrigError(
                f"The detector {source!r} needs transformers ({error}). Install it with "
                "`pip install 'polarrig[vitpose]'`."
            ) from error
        transformers.logging.disable_progress_bar()
        try:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            if config.model_type != "vitpose" or config.num_labels not in _JOINTS_BY_OUTPUT_COUNT:
                raise ValueError(
                    f"its type is {config.model_type!r} with {config.num_labels} outputs; "
                    f"expected 'vitpose' with one of {list(_JOINTS_BY_OUTPUT_COUNT)}"
                )
            self._processor: Any = transformers.VitPoseImageProcessor.from_pretrained(source)
            # Unlike a pickle, a safetensors file cannot run code.
            model: Any = transformers.VitPoseForPoseEstimation.from_pretrained(
                source, use_safetensors=True
            )
        except Exception as error:  # The loaders' errors have no common base class.
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise PolarrigError(
                f"Cannot load the detector {source!r}: {cause}. Under [annotate], set detector to "
                '"mediapipe", to a ViTPose model on Hugging Face, or to the directory of one.'
            ) from error
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu").requires_grad_(False)
        self.joints = _JOINTS_BY_OUTPUT_COUNT[config.num_labels]

    def predict_keypoints(self, image: ImageArray, box: FloatArray) -> FloatArray:
        """Return x, y and a score from 0 to 1 for each of `joints`, in `box` of a BGR image."""
        boxes = [[box.tolist()]]
        inputs = self._processor(image[..., ::-1].copy(), boxes=boxes, return_tensors="pt")
        pixels = inputs["pixel_values"].to(self._model.device, self._model.dtype)
        # ViTPose+ has one expert for each training set, of which the first is COCO.
        outputs = self._model(pixels, dataset_index=pixels.new_zeros(1).long())
        outputs.heatmaps = outputs.heatmaps.float()
        ((result,),) = self._processor.post_process_pose_estimation(outputs, boxes=boxes)
        return np.column_stack([result["keypoints"], result["scores"].clip(0, 1)])[
            : len(self.joints)
        ]


load_vitpose_network = cache(VitPoseNetwork)


def get_pose_model(take: Take) -> str | None:
    """Return `LoadedTake.pose_model`, or None for a take that was opened without its study."""
    return getattr(take, "pose_model", None)


def compute_person_box(keypoints: FloatArray) -> FloatArray | None:
    """Return the left, top, width and height around `keypoints` (25, 3), or None if it is empty."""
    pixels = keypoints[keypoints[:, 2] > 0, :2]
    if not len(pixels) or not (sizes_px := np.ptp(pixels, axis=0)).any():
        return None
    margin_px = _BOX_MARGIN * sizes_px.max()
    return np.r_[pixels.min(axis=0) - margin_px, sizes_px + 2 * margin_px]


def identify_pose_model(source: str) -> object:
    """Return a cache key without loading the model: its name, or its directory's checksums."""
    if not Path(source).is_dir():
        return source
    paths = sorted([*Path(source).glob("*.json"), *Path(source).glob("*.safetensors")])
    return [_compute_cached_checksum(path, path.stat().st_mtime_ns) for path in paths]


@lru_cache(maxsize=16)
def _compute_cached_checksum(path: Path, modified_ns: int) -> str:
    return compute_checksum(path)
