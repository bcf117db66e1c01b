"""Import videos or image directories with their calibration."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.geometry.camera import Rig
from polarrig.importers.keypoints import find_keypoint_directories, read_validated_keypoints
from polarrig.importers.pairing import find_camera_footage, infer_take_name, match_paths_to_cameras
from polarrig.importers.registration import register_takes
from polarrig.importers.rig_checks import (
    apply_image_size,
    check_rig_geometry,
    convert_rig_to_metres,
)
from polarrig.io.calibration_files import read_calibration
from polarrig.io.footage import (
    compute_frame_times_ns,
    create_footage_source,
    open_footage_views,
    validate_fps,
)
from polarrig.io.keypoint_layouts import infer_keypoint_layout
from polarrig.io.video import VideoStream
from polarrig.settings import Gender, SubjectSettings
from polarrig.take import FootageSource, SampleStream, TakeInfo
from polarrig.utils.arrays import ImageArray
from polarrig.utils.files import require_utf8

logger = logging.getLogger(__name__)

METRES_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_DEFAULT_IMAGE_FPS = 30.0
_MAX_JITTER_FRAMES = 0.25
"""A video has a constant frame rate if all its timestamps are this close to a uniform grid."""
_MAX_SIZE_ATTEMPTS = 30


def import_videos(
    study: Path,
    videos: Sequence[Path],
    calibration: Path,
    *,
    calibration_unit: Literal["m", "cm", "mm"] = "m",
    keypoints: Path | None = None,
    keypoint_layout: str | None = None,
    take: str | None = None,
    subject: str | None = None,
    gender: Gender | None = None,
    fps: float | None = None,
    some_cameras: bool = False,
) -> TakeInfo:
    """Add one take to a study. The footage is referenced, not copied.

    Repeating an import updates the paths of the existing take's files.

    Args:
        study: The study's directory, which is created if necessary.
        videos: One video or image directory per camera, or one directory that contains them.
        calibration: The calibration file, with intrinsics and poses.
        calibration_unit: The length unit of the calibration's translations.
        keypoints: A directory with one subdirectory of OpenPose JSON files per camera.
        keypoint_layout: The joint layout of `keypoints`. By default it is inferred.
        take: The take's name. The default is the name of the footage's directory.
        subject: The subject's name. The default is a new subject, named after the take.
        gender: The subject's gender.
        fps: A constant frame rate that overrides the videos' timestamps. Without it, image
            directories get the rate of a video in the take, or else 30.
        some_cameras: Omit the calibration's cameras that have no footage.

    Returns:
        The take as stored in the study.

    Raises:
        PolarrigError: The footage, calibration and keypoints are invalid or inconsistent, or the
            take conflicts with the study.
    """
    calibrated_rig = convert_rig_to_metres(
        read_calibration(Path(calibration)), METRES_PER_UNIT[calibration_unit]
    )
    info, rig = describe_footage_take(
        videos, calibrated_rig, keypoints, keypoint_layout, fps, some_cameras=some_cameras
    )
    check_rig_geometry(rig, calibration, "Specify its unit with --calibration-unit")
    take = info.name if take is None else take
    info = info.model_copy(update={"name": take, "subject": take if subject is None else subject})
    subject_settings = SubjectSettings(gender=gender) if gender else SubjectSettings()
    return register_takes(Path(study), [info], {take: rig}, {info.subject: subject_settings})[0]


def describe_footage_take(
    videos: Sequence[Path],
    calibrated_rig: Rig,
    keypoints: Path | None,
    keypoint_layout: str | None,
    fps: float | None,
    *,
    some_cameras: bool,
) -> tuple[TakeInfo, Rig]:
    """Validate footage, with the arguments of `import_videos`, and return its take and cameras."""
    if keypoint_layout and keypoints is None:
        raise PolarrigError(
            f"--keypoint-layout {keypoint_layout} requires --keypoints. Pass both or neither."
        )
    if len(footage := find_camera_footage(videos)) < 2:
        raise PolarrigError(
            f"A take needs two cameras or more; received {len(footage)}. Pass the study, and then "
            "one video or image directory per camera, or the directory that contains them."
        )
    camera_names = [camera.name for camera in calibrated_rig.get_cameras_of_kind("color")]
    paths = match_paths_to_cameras(camera_names, footage, all_cameras=not some_cameras)
    for name, path in paths.items():
        logger.info("Matched camera %s to %s", name, path)
    source = _describe_footage(paths, fps)
    images = {name: view.images for name, view in open_footage_views(source).items()}
    cameras = (
        apply_image_size(calibrated_rig[name], _read_image_size(images[name]), path)
        for name, path in paths.items()
    )
    rig = Rig(tuple(cameras), calibrated_rig.floor)

    directories = {} if keypoints is None else find_keypoint_directories(Path(keypoints), paths)
    if directories:
        detections = (
            people
            for name, directory in directories.items()
            for people in read_validated_keypoints(directory, rig[name], images[name])
        )
        keypoint_layout = infer_keypoint_layout(detections, keypoints, keypoint_layout)
        logger.info("The keypoint layout is %s", keypoint_layout)

    take = infer_take_name(list(paths.values()))
    info = TakeInfo(
        name=take,
        subject=take,
        calibration=None,
        source=source,
        keypoints={name: require_utf8(directory) for name, directory in directories.items()},
        keypoint_layout=keypoint_layout,
    )
    return info, rig


def _describe_footage(paths: Mapping[str, Path], fps: float | None) -> FootageSource:
    """Reject truncated videos, and record the frame count and rate of constant-rate ones."""
    if fps is not None:
        validate_fps(fps)
    source, constant_rate_videos = create_footage_source(paths, fps), {}
    for camera, path in paths.items():
        if path.is_dir() or source.timestamp_table:
            continue
        video = VideoStream(path)
        if fps or _has_constant_frame_rate(video):
            constant_rate_videos[camera] = (len(video.times_ns), float(fps or video.index.fps))
    video_rates = (rate for _, rate in constant_rate_videos.values())
    image_fps = fps or next(video_rates, _DEFAULT_IMAGE_FPS)
    return source.model_copy(
        update={"fps": float(image_fps), "constant_rate_videos": constant_rate_videos}
    )


def _has_constant_frame_rate(video: VideoStream) -> bool:
    fps = video.index.fps
    expected_ns = compute_frame_times_ns(np.arange(len(video.times_ns)), fps)
    return bool(np.abs(video.times_ns - expected_ns).max() < _MAX_JITTER_FRAMES * 1e9 / fps)


def _read_image_size(images: SampleStream[ImageArray]) -> tuple[int, int]:
    """Return the (width, height) of the first readable image, or raise the last read error."""
    for index in range(min(len(images.times_ns), _MAX_SIZE_ATTEMPTS)):
        try:
            height, width, _ = images.read(index).shape
            return width, height
        except UnreadableImage as error:
            logger.debug("Cannot read image %d", index, exc_info=True)
            last_error = error
    raise last_error
