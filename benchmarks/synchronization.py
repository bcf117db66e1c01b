"""Time offsets and calibration from people, on the real take, against its unaltered labels.

Pass "OpenPose" or "MediaPipe" to measure only one detector.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import av
import numpy as np

from benchmarks.common import get_real_data_directory, print_metric
from polarrig import Study, annotate, calibrate_people, import_videos, load_labels
from polarrig.geometry.transforms import align_points, transform_points
from polarrig.utils.arrays import FloatArray

CUT_FRAME_COUNTS = ((0, 18, 0, 18), (25, 0, 7, 13))
HEIGHT_M = 1.72
"""It was not measured. By the Qualisys calibration, the limbs are those of 1.70 m."""


def cut_take(source: Path, directory: Path, frame_counts: tuple[int, ...]) -> Path:
    """Copy the take without each camera's first frames. The videos are not encoded again."""
    (directory / "videos").mkdir(parents=True)
    cameras = (sorted(source.glob(pattern)) for pattern in ("videos/*", "pose/*"))
    for video, keypoints, count in zip(*cameras, frame_counts, strict=True):
        with av.open(video) as reader, av.open(directory / "videos" / video.name, "w") as writer:
            stream = writer.add_stream_from_template(reader.streams.video[0])
            packets: list[Any] = [packet for packet in reader.demux(video=0) if packet.size]
            start = sorted(packet.pts for packet in packets)[count]
            for packet in packets:
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - start,
                    packet.dts - start,
                    stream,
                )
                writer.mux(packet)
        (directory / "pose" / keypoints.name).mkdir(parents=True)
        for frame, path in enumerate(sorted(keypoints.iterdir())[count:]):
            shutil.copy(path, directory / "pose" / keypoints.name / f"{frame}.json")
    return directory


def label_take(take: Path, calibration: Path, detector: str, **settings: object) -> FloatArray:
    """Return the labelled joints, shape (frames, 24, 3)."""
    keypoints = take / "pose" if detector == "OpenPose" else None
    with tempfile.TemporaryDirectory() as directory:
        info = import_videos(Path(directory), [take / "videos"], calibration, keypoints=keypoints)
        with Study.open(directory).editing() as document:
            document["annotate"] = settings
        annotate(directory, workers=1)
        return load_labels(Study.open(directory), info.name).joints


def benchmark_offsets(take: Path, calibration: Path, detector: str, directory: Path) -> None:
    expected = label_take(take, calibration, detector)
    for counts in CUT_FRAME_COUNTS:
        joints = label_take(cut_take(take, directory / str(counts), counts), calibration, detector)
        errors_mm = 1000 * np.linalg.norm(joints - expected, axis=-1).mean(axis=1)
        value = f"{np.nanmean(errors_mm):.1f} mm in {np.isfinite(errors_mm).sum()} frames"
        print_metric(f"{detector}: cut by {counts} frames", value, "10 mm")


def benchmark_poses(take: Path, calibration: Path, detector: str, directory: Path) -> None:
    keypoints = take / "pose" if detector == "OpenPose" else None
    path = directory / "rig.toml"
    calibrate_people([take / "videos"], calibration, HEIGHT_M, path, keypoints=keypoints)
    joints = np.array(
        [
            label_take(take, path, detector),
            label_take(take, calibration, detector, moved_cameras="report"),  # Not refined.
        ]
    )
    actual, expected = joints[:, np.isfinite(joints).all(axis=(0, 3))]
    world_from_solved = align_points(actual, expected)
    errors_m = np.linalg.norm(transform_points(world_from_solved, actual) - expected, axis=1)
    print_metric(f"{detector}: calibrate people", f"{1000 * errors_m.mean():.1f} mm", "25 mm")
    tilt_deg = np.degrees(np.arccos(world_from_solved[2, 2]))
    print_metric(f"{detector}: tilt of the floor", f"{tilt_deg:.1f} degrees")


def main() -> None:
    data_directory = get_real_data_directory() / "pose2sim"
    inputs = data_directory / "balancing", data_directory / "calibration/Calib_qualisys.toml"
    for detector in sys.argv[1:] or ("OpenPose", "MediaPipe"):
        with tempfile.TemporaryDirectory() as directory:
            benchmark_poses(*inputs, detector, Path(directory))
            benchmark_offsets(*inputs, detector, Path(directory))


if __name__ == "__main__":
    main()
