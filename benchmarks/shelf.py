"""Annotation of the four people of the real Shelf sequence, against its manual 3D annotation."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np
from scipy.optimize import linear_sum_assignment

from annotate.labels import list_labelled_names, load_labels
from benchmarks.common import get_real_data_directory, print_metric, run_polarrig
from polarrig.geometry.camera import Camera
from polarrig.importers.videos import import_videos
from polarrig.io.calibration_files import read_calibration
from polarrig.io.openpose import format_openpose_filename, format_openpose_json
from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from polarrig.utils.arrays import BoolArray, FloatArray

TAKE, FPS = "shelf", 25
ANNOTATED_JOINTS = [
    SmplJoint[f"{side}_{part}"]
    for parts in (("ANKLE", "KNEE", "HIP"), ("WRIST", "ELBOW", "SHOULDER"))
    for side, step in (("RIGHT", 1), ("LEFT", -1))
    for part in parts[::step]
]
_LIMBS = np.array([(0, 1), (1, 2), (3, 4), (4, 5), (6, 7), (7, 8), (9, 10), (10, 11)])
_MAX_MATCH_DISTANCE_M = 0.3


def import_keypoints(
    directory: Path, calibration: Path, keypoints: FloatArray, take: str = TAKE
) -> Study:
    """Import `keypoints` (views, frames, people, 25, 3) with blank videos into a new study."""
    for camera, frames in zip(read_calibration(calibration), keypoints, strict=True):
        _write_blank_video(directory / "videos" / f"{camera.name}.mp4", camera, len(frames))
        (pose_directory := directory / "pose" / f"{camera.name}_json").mkdir(parents=True)
        for frame, people in enumerate(frames):
            path = pose_directory / format_openpose_filename(camera.name, frame)
            path.write_text(format_openpose_json(people))
    root, videos = directory / "study", [directory / "videos"]
    import_videos(root, videos, calibration, keypoints=directory / "pose", take=take)
    return Study.open(root)


def _write_blank_video(path: Path, camera: Camera, frame_count: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mjpeg", FPS)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = *camera.size, "yuvj420p"
        image = av.VideoFrame.from_ndarray(np.zeros((*camera.size[::-1], 3), np.uint8), "bgr24")
        (encoded,) = stream.encode(image)
        for frame in range(frame_count):
            packet = av.Packet(bytes(encoded))
            packet.stream, packet.time_base = stream, encoded.time_base
            packet.pts = packet.dts = frame
            packet.is_keyframe = True
            video.mux(packet)


def import_shelf(
    directory: Path, data_directory: Path, frames: slice = slice(None)
) -> tuple[Study, FloatArray]:
    """Import `frames` of Shelf. Return the study, and the truth, shape (actors, frames, 12, 3)."""
    with np.load(data_directory / "shelf.npz") as arrays:
        keypoints, truth = arrays["keypoints"][:, frames], arrays["truth"][:, frames]
    return import_keypoints(directory, data_directory / "calibration.toml", keypoints), truth


def load_joints(study: Study) -> FloatArray:
    """Return the labelled people's `ANNOTATED_JOINTS`, shape (people, frames, 12, 3)."""
    names = list_labelled_names(study, TAKE)
    return np.array([load_labels(study, name).joints[:, ANNOTATED_JOINTS] for name in names])


def match_actors(joints: FloatArray, truth: FloatArray) -> tuple[Sequence[int], int]:
    """Return one person for each actor, and the number of frames in which another is that actor."""
    distances_m = np.linalg.norm(truth[:, None] - joints, axis=-1).mean(axis=-1)
    match_counts = (distances_m < _MAX_MATCH_DISTANCE_M).sum(axis=-1)
    actors, people = linear_sum_assignment(match_counts, maximize=True)
    return people.tolist(), int(match_counts.sum() - match_counts[actors, people].sum())


def find_correct_limbs(joints: FloatArray, truth: FloatArray) -> BoolArray:
    """Apply the PCP criterion to one actor's annotated frames: shape (annotated frames, 8).

    A limb is correct if the mean error of its ends is at most half its length. An unlabelled frame
    has no correct limb.
    """
    is_annotated = np.isfinite(truth).all(axis=(1, 2))
    joints, truth = joints[is_annotated], truth[is_annotated]
    errors_m = np.linalg.norm(joints - truth, axis=-1)[:, _LIMBS].mean(axis=-1)
    return errors_m <= np.linalg.norm(truth[:, _LIMBS[:, 0]] - truth[:, _LIMBS[:, 1]], axis=-1) / 2


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        study, truth = import_shelf(Path(directory), get_real_data_directory() / "shelf")
        usage = run_polarrig("annotate", study.root, "--people", "all", "--workers", 1)
        joints = load_joints(study)
    people, switch_count = match_actors(joints, truth)
    print_metric("People labelled", str(len(joints)), "4")
    print_metric("Frames with another person's identity", str(switch_count), "0")
    correct_limbs = list(map(find_correct_limbs, joints[people], truth, strict=True))
    for actor, is_correct in enumerate(correct_limbs):
        target = {0: "at least 99.5", 2: "at least 98"}.get(actor, "")
        print_metric(f"PCP of actor {actor}", f"{is_correct.mean():.1%}", target)
    mean_pcp = np.mean([is_correct.mean() for is_correct in correct_limbs])
    print_metric("Mean PCP of the actors", f"{mean_pcp:.1%}", "at least 95")
    print_metric("PCP of all limbs", f"{np.vstack(correct_limbs).mean():.1%}")
    print_metric("The whole command, CPU", f"{usage.cpu_s:.1f} s")


if __name__ == "__main__":
    main()
