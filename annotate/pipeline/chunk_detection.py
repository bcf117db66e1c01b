"""Finding the keypoints of the labelled people in one chunk of frames."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from annotate.detection.interpolation import refine_interpolation
from annotate.detection.multi_view import MultiViewDetector
from annotate.detection.tracking import SubjectTracker, TrackedRow
from annotate.detection.trajectory import SubjectTrajectory
from annotate.pipeline.chunk_details import ChunkDetails
from annotate.pipeline.stages.people_scan import (
    PEOPLE_SCAN,
    create_multi_view_detector,
    load_first_sample,
)
from annotate.storage.takes import FrameChunk, TakeHandle
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import IntArray

_MAX_DEVIATION_WITH_DEPTH_M, _MAX_DEVIATION_M = 0.3, 0.06
_MAX_INTERVAL_S = 1 / 30
"""Between two detections without depth."""
_MAX_STRIDE = 8
"""A video keeps the frames of such a step, for the tracker to return to."""
_STRIDE_TOLERANCE_FRAMES = 0.1
"""A measured rate of 29.97 fps must give the same stride as 30 fps."""

type DetectionJob = tuple[FrameChunk, SubjectTrajectory | IntArray]
"""After a sparse scan, a chunk has the subject's trajectory. After a dense one, it has each
person's index among the chunk's scanned people, shape (frames, people + 1), or -1 in their
absence. The last column is the most central person, whether or not they are labelled."""


def detect_chunk(job: DetectionJob) -> dict[str, Any]:
    """Return the arrays that the detection stage stores for a chunk, by name."""
    chunk, plan = job
    take, is_tracked = chunk.handle.loaded, isinstance(plan, SubjectTrajectory)
    multi_view_detector = create_multi_view_detector(take)
    detector, cameras = multi_view_detector.detector, multi_view_detector.cameras
    person_count = 1 if isinstance(plan, SubjectTrajectory) else plan.shape[1] - 1
    details = ChunkDetails(chunk, detector, person_count)
    keypoints = np.zeros((*details.shape, len(Keypoint), 3), np.float32)
    central_keypoints = np.zeros_like(keypoints[:, 0])
    has_image = np.zeros((len(chunk.frames), len(cameras)), bool)
    interpolation_sigmas_m = np.zeros((len(chunk.frames), len(Keypoint)), np.float32)
    is_detected = np.ones(len(chunk.frames), bool)
    for row, people, sigmas_m in _iterate_keypoints(job, multi_view_detector):
        if sigmas_m is not None:
            is_detected[row], interpolation_sigmas_m[row] = False, sigmas_m
        # The detector has already decoded its frames. The take checks others without decoding.
        is_known = (is_tracked and is_detected[row]) or detector.is_precomputed
        check_image = detector.has_image if is_known else take.has_plausible_image
        has_image[row] = [check_image(camera.name, chunk.start + row) for camera in cameras]
        people = people * has_image[row, :, None, None]
        keypoints[row], central_keypoints[row] = people[:person_count], people[-1]
        details.detect_outlines(row, people)
        if is_detected[row]:  # An interpolated frame would be decoded for this alone.
            details.detect_extremities(row, people)
    times_s = take.get_times_s(chunk.frames)
    return {
        "keypoints": refine_interpolation(keypoints, times_s, is_detected),
        "central_keypoints": refine_interpolation(central_keypoints, times_s, is_detected),
        "interpolation_sigmas_m": interpolation_sigmas_m,
        "has_image": has_image,
        "outlines": details.outlines,
        "extremity_axes": details.extremity_axes,
    }


def _iterate_keypoints(job: DetectionJob, detector: MultiViewDetector) -> Iterator[TrackedRow]:
    """Yield what `SubjectTracker.track_keypoints` does, with a first axis for the people."""
    chunk, plan = job
    if isinstance(plan, SubjectTrajectory):
        times_s = chunk.handle.loaded.get_times_s(chunk.frames)
        max_stride, max_deviation_m = _get_interpolation_limits(chunk.handle)
        tracker = SubjectTracker(
            detector, plan, chunk.frames, times_s, max_deviation_m, load_first_sample(chunk)
        )
        for row, keypoints, sigmas_m in tracker.track_keypoints(max_stride):
            yield row, keypoints[None], sigmas_m
        return
    scanned = PEOPLE_SCAN.open_cache(chunk.handle).load_chunks([chunk.start])["keypoints"]
    scanned = np.concatenate([scanned, np.zeros((1, *scanned.shape[1:]))])  # For the index -1.
    for row, indices in enumerate(plan):
        yield row, scanned[indices], None


def _get_interpolation_limits(handle: TakeHandle) -> tuple[int, float]:
    """Return the `max_stride` and the `max_deviation_m` of a `SubjectTracker`.

    Where depth determines the fit, the keypoints only initialize it, so fewer images suffice.
    """
    settings, take = handle.study.settings.annotate, handle.loaded
    interval_s, max_deviation_m = settings.detect_every_s, _MAX_DEVIATION_WITH_DEPTH_M
    if settings.surface != "cloud" or not take.get_cameras("depth"):
        interval_s, max_deviation_m = min(interval_s, _MAX_INTERVAL_S), _MAX_DEVIATION_M
    stride = int(interval_s * take.fps + _STRIDE_TOLERANCE_FRAMES)
    return min(max(stride, 1), _MAX_STRIDE), max_deviation_m
