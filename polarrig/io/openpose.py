"""Reading and writing OpenPose JSON files.

Keypoint arrays have shape (people, joints, 3): x and y in pixels, and a confidence from 0 to 1.
All three are 0 for an undetected joint.
"""

import json
from functools import cached_property
from pathlib import Path

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.io.footage import ImageFileStream, list_file_sequence, open_footage_views
from polarrig.io.keypoint_layouts import KEYPOINT_LAYOUTS, convert_to_keypoints
from polarrig.skeleton import Keypoint
from polarrig.take import FootageSource, SampleStream, TakeInfo
from polarrig.utils.arrays import BoolArray, FloatArray
from polarrig.utils.files import open_input_file

MAX_FILE_BYTES = 4 * 2**20
MAX_PEOPLE = 200


def read_openpose_json(path: Path) -> FloatArray:
    """Read one frame's keypoints, in the file's own joint layout.

    Returns:
        Keypoints of shape (people, joints, 3). People without any detected joint are omitted.

    Raises:
        PolarrigError: The file is unreadable or malformed, or has more than `MAX_PEOPLE` people.
    """
    try:
        with open_input_file(path, MAX_FILE_BYTES) as file:
            people = json.load(file)["people"]
        rows = [
            person.get("pose_keypoints_2d") or person.get("pose_keypoints") for person in people
        ]
        values = np.array([row for row in rows if row], float)
        keypoints = values.reshape(len(values), -1 if len(values) else 0, 3)
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise PolarrigError(
            f'{path} is damaged, or is not OpenPose JSON with "people" and their '
            '"pose_keypoints_2d". Regenerate it, or delete it to skip that frame.'
        ) from error
    keypoints[~_find_detected_joints(keypoints)] = 0
    keypoints[..., 2] = np.minimum(keypoints[..., 2], 1)
    keypoints = keypoints[keypoints[..., 2].any(-1)]
    if len(keypoints) > MAX_PEOPLE:
        raise PolarrigError(
            f"{path} has over {MAX_PEOPLE} people ({len(keypoints)}). Give one file per frame."
        )
    return keypoints


def _find_detected_joints(keypoints: FloatArray) -> BoolArray:
    return np.isfinite(keypoints).all(-1) & (keypoints[..., 2] > 0)


class KeypointDirectory:
    """One camera's OpenPose JSON files, with at most one file per image.

    Args:
        path: The directory.
        layout: The files' joint layout, a key of `KEYPOINT_LAYOUTS`.
        images: The images that the files describe. If None, file numbers are image indices.
    """

    def __init__(self, path: Path, layout: str, images: SampleStream[object] | None = None) -> None:
        self.path = Path(path)
        self.layout = layout
        self._images = images

    @cached_property
    def files(self) -> dict[int, Path]:
        """The files by image index, matched by name if possible and otherwise by number."""
        sequence = list_file_sequence(self.path, frozenset({".json"}))
        if isinstance(self._images, ImageFileStream):
            image_indices = {path.stem: index for index, path in enumerate(self._images.paths)}
            paths_by_stem = {path.stem.removesuffix("_keypoints"): path for path in sequence.paths}
            if paths_by_stem.keys() & image_indices.keys():
                return {
                    image_indices[stem]: path
                    for stem, path in paths_by_stem.items()
                    if stem in image_indices
                }
        numbers = sequence.numbers
        if self._images and numbers[0] > 0 and numbers[-1] == len(self._images.times_ns):
            numbers = numbers - 1  # FFmpeg numbers extracted images from 1.
        return dict(zip(numbers.tolist(), sequence.paths, strict=True))

    def read_keypoints(self, frame: int) -> FloatArray:
        """Read the keypoints of the image with index `frame`.

        Returns:
            BODY_25 keypoints of shape (people, 25, 3), with no people if the image has no file.

        Raises:
            PolarrigError: The file is malformed, or its joint count does not match `layout`.
        """
        if frame not in self.files:
            return np.zeros((0, len(Keypoint), 3))
        people = read_openpose_json(self.files[frame])
        expected_joint_count = len(KEYPOINT_LAYOUTS[self.layout])
        if len(people) and people.shape[1] != expected_joint_count:
            raise PolarrigError(
                f"{self.files[frame]} has {people.shape[1]} joints per person; expected "
                f"{expected_joint_count} for {self.layout}. Import the take again."
            )
        return convert_to_keypoints(people, self.layout)


def open_keypoint_directories(take: TakeInfo) -> dict[str, KeypointDirectory]:
    """Return, by camera name, the imported keypoints that replace the detector for `take`."""
    if not take.keypoints or take.keypoint_layout is None:
        return {}
    views = open_footage_views(take.source) if isinstance(take.source, FootageSource) else {}
    images = {camera: view.images for camera, view in views.items()}
    return {
        camera: KeypointDirectory(Path(directory), take.keypoint_layout, images.get(camera))
        for camera, directory in take.keypoints.items()
    }


def format_openpose_json(people: FloatArray) -> str:
    """Serialize BODY_25 keypoints, shape (people, 25, 3), in the format of OpenPose 1.7."""
    is_detected = _find_detected_joints(people)
    people = np.where(is_detected[..., None], people, 0).astype(float).round(3)[is_detected.any(-1)]
    empty_fields: dict[str, list[float]] = {
        f"{part}_keypoints_{dimension}d": []
        for dimension in (2, 3)
        for part in ("pose", "face", "hand_left", "hand_right")
    }
    records = [
        {"person_id": [-1], **empty_fields, "pose_keypoints_2d": person.ravel().tolist()}
        for person in people
    ]
    return json.dumps({"version": 1.3, "people": records}, separators=(",", ":"))


def format_openpose_filename(camera: str, frame: int) -> str:
    """Return the file name that OpenPose uses for `frame` of a video named `camera`."""
    return f"{camera}_{frame:012}_keypoints.json"
