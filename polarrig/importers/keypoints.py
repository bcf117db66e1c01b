"""Find and validate the OpenPose keypoint files that accompany imported footage."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera
from polarrig.importers.pairing import get_distinguishing_name, match_paths_to_cameras
from polarrig.io.footage import contains_file_type, list_visible_paths
from polarrig.io.openpose import KeypointDirectory, read_openpose_json
from polarrig.take import SampleStream
from polarrig.utils.arrays import FloatArray, ImageArray

_MIN_VALID_KEYPOINT_FRACTION = 0.6


def find_keypoint_directories(root: Path, footage: Mapping[str, Path]) -> dict[str, Path]:
    """Return each camera's directory of JSON files, by camera name.

    Args:
        root: The directory that contains them. They are named after the cameras or the footage.
        footage: Each camera's video or image directory, by camera name.

    Raises:
        PolarrigError: `root` has no such directories, or they do not match the cameras.
    """
    children = list_visible_paths(root.resolve()) if root.is_dir() else []
    directories = [path for path in children if contains_file_type(path, frozenset({".json"}))]
    if not directories:
        raise PolarrigError(
            f"{root} contains no directories of JSON files. Pass --keypoints a directory with one "
            "subdirectory per camera, such as cam01_json."
        )
    paths = list(footage.values())
    camera_by_footage_name = {
        get_distinguishing_name(path, paths): camera for camera, path in footage.items()
    }
    if len(directories) > len(footage):  # Ignore the directories of cameras without footage.
        names = {*camera_by_footage_name, *footage}
        matching = [path for path in directories if path.name.removesuffix("_json") in names]
        directories = matching or directories
    if {path.name.removesuffix("_json") for path in directories} == footage.keys():
        return match_paths_to_cameras(list(footage), directories)
    matches = match_paths_to_cameras(list(camera_by_footage_name), directories)
    return {camera_by_footage_name[name]: path for name, path in matches.items()}


def read_validated_keypoints(
    directory: Path, camera: Camera, images: SampleStream[ImageArray]
) -> Iterator[FloatArray]:
    """Yield each file's keypoints (people, joints, 3), and check that they belong to `images`.

    Raises:
        PolarrigError: The files go past the end of `images`; or, after the last file, too few
            keypoints were pixel coordinates inside the camera's image.
    """
    files = KeypointDirectory(directory, "", images).files
    if max(files) > len(images.times_ns) + 1:  # Decoders disagree about the last frame or two.
        raise PolarrigError(
            f"{directory} reaches frame {max(files)}, but the footage of {camera.name} has "
            f"{len(images.times_ns)} frames. Pass the keypoints that were detected in this footage."
        )
    total_count = inside_count = normalized_count = 0
    for path in files.values():
        people = read_openpose_json(path)
        pixels = people[people[..., 2] > 0][:, :2]
        total_count += len(pixels)
        inside_count += int(camera.contains_pixels(pixels).sum())
        normalized_count += int((np.abs(pixels) <= 1).all(-1).sum())
        yield people
    valid_count = min(inside_count, total_count - normalized_count)
    if valid_count < _MIN_VALID_KEYPOINT_FRACTION * total_count:
        width, height = camera.size
        raise PolarrigError(
            f"The keypoints in {directory} are not pixels of {camera.name}'s {width}x{height} "
            f"images: only {valid_count} of {total_count} are in range. Detect them at full size, "
            "with --keypoint_scale 0."
        )
