"""Variants of the real Pose2Sim take for measuring the quality flags."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import av

from benchmarks.common import CACHE_DIRECTORY, get_real_data_directory
from polarrig.importers.videos import import_videos
from polarrig.study import Study

CAMERA_NUMBERS = (1, 2, 3, 4)
DETECTOR_NAMES = ("MediaPipe", "OpenPose")
_DESK_COLOR_BGR = (60, 80, 110)


def open_real_study(
    detector: str, cameras: Sequence[int] = CAMERA_NUMBERS, *, hide_legs: bool = False
) -> Study:
    """Return a study of the take in some of its cameras. The first call imports and caches it.

    Args:
        detector: One of `DETECTOR_NAMES`.
        cameras: A subset of `CAMERA_NUMBERS`.
        hide_legs: Whether a uniform surface covers the lower half of every image.
    """
    name = f"real-{detector}-{''.join(map(str, cameras))}{'-hidden' * hide_legs}"
    directory, source = CACHE_DIRECTORY / "flags" / name, get_real_data_directory() / "pose2sim"
    if not (directory / "study/study.toml").exists():
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        videos = [source / f"balancing/videos/cam0{number}.mp4" for number in cameras]
        if hide_legs:
            videos = [_cover_lower_half(video, directory / video.name) for video in videos]
        keypoints = directory / "pose" if detector == "OpenPose" else None
        for number in cameras if keypoints else ():
            relative_path = f"pose/cam0{number}_json"
            shutil.copytree(source / "balancing" / relative_path, directory / relative_path)
        calibration = source / "calibration/Calib_qualisys.toml"
        import_videos(
            directory / "study", videos, calibration, keypoints=keypoints, some_cameras=True
        )
    return Study.open(directory / "study")


def _cover_lower_half(source: Path, destination: Path) -> Path:
    with av.open(source) as reader, av.open(destination, "w") as writer:
        source_stream = reader.streams.video[0]
        options = {"preset": "ultrafast", "crf": "18"}
        stream = writer.add_stream("libx264", source_stream.average_rate, options)
        stream.width, stream.height = source_stream.width, source_stream.height
        for frame in reader.decode(source_stream):
            pixels = frame.to_ndarray(format="bgr24")
            pixels[len(pixels) // 2 :] = _DESK_COLOR_BGR
            writer.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="bgr24")))
        writer.mux(stream.encode())
    return destination
