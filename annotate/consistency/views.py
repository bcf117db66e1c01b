"""The tests of a take's color views, on the subject's keypoints or on a fresh detection."""

import numpy as np

from annotate.consistency.diagnosis import (
    MAX_CORRECTED_ERROR_M,
    Diagnosis,
    diagnose_tracks,
    is_suspicious,
)
from annotate.consistency.proportions import describe_implausible_bone
from annotate.consistency.tracks import KeypointTrack, measure_error_m, synchronize_tracks
from annotate.detection.detectors import create_detector
from annotate.detection.single_view import track_prominent_person
from annotate.storage.takes import LoadedTake
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_DETECTION_RATE_HZ, _DETECTION_DURATION_S = 15, 30
"""A fresh detection covers this much of the middle of a take, enough for the largest offset."""
_MIN_TRACK_LENGTH = 3
_MIN_TRACKED_FRACTION = 0.5
_PROBE_FRAME_COUNT = 4


def build_tracks(take: LoadedTake, frames: IntArray, keypoints: FloatArray) -> list[KeypointTrack]:
    """Return the tracks of the color views that have keypoints, shape (frames, views, 25, 3)."""
    tracks = (
        KeypointTrack.from_keypoints(camera, take.get_times_s(frames, camera.name), view_keypoints)
        for camera, view_keypoints in zip(
            take.get_cameras("color"), keypoints.swapaxes(0, 1), strict=True
        )
    )
    return [track for track in tracks if len(track.times_s) >= _MIN_TRACK_LENGTH]


def detect_independent_tracks(take: LoadedTake) -> list[KeypointTrack]:
    """Track a person in each color view alone, so that a wrong calibration discards nothing."""
    frames = np.arange(0, len(take), max(1, round(take.fps / _DETECTION_RATE_HZ)))
    times_s = take.get_times_s(frames)
    frames = frames[np.abs(times_s - np.median(times_s)) <= _DETECTION_DURATION_S / 2]
    detector = create_detector(take)
    keypoints = [
        track_prominent_person(detector, camera.name, frames)
        for camera in take.get_cameras("color")
    ]
    return build_tracks(take, frames, np.stack(keypoints, axis=1))


def diagnose_views(
    take: LoadedTake, subject_tracks: list[KeypointTrack], *, has_other_symptom: bool
) -> Diagnosis | None:
    """Return the fault that makes the views disagree, or None if no hypothesis is supported.

    Args:
        take: The take.
        subject_tracks: The subject's tracks, or none if tracking failed.
        has_other_symptom: Whether to test every hypothesis even if `subject_tracks` agree.
    """
    if len(take.get_cameras("color")) < 2:
        return None
    is_suspect = len(subject_tracks) > 1 and (has_other_symptom or is_suspicious(subject_tracks))
    diagnosis = diagnose_tracks(subject_tracks) if is_suspect else None
    if not (diagnosis or has_other_symptom):
        return _diagnose_layout(take, subject_tracks)
    # Tracking drops views and exchanges sides to make them agree, which can disguise the cause.
    tracks = detect_independent_tracks(take)
    if len(tracks) < 2:
        return diagnosis
    return diagnose_tracks(tracks) or diagnosis or _diagnose_layout(take, tracks)


def _diagnose_layout(take: LoadedTake, tracks: list[KeypointTrack]) -> Diagnosis | None:
    """Test whether supplied keypoints, on which the views agree, form a human skeleton."""
    if not take.info.keypoints or len(tracks) < 2:
        return None
    tracks = synchronize_tracks(tracks)
    if measure_error_m(tracks) > 2 * MAX_CORRECTED_ERROR_M:
        return None
    if finding := describe_implausible_bone(tracks):
        return Diagnosis(
            f"Read as {take.info.keypoint_layout}, the keypoints do not have human proportions: "
            f"{finding}. Convert them to that layout's joint order, and import them again."
        )
    return None


def find_unused_views(
    take: LoadedTake, keypoints: FloatArray, has_image: BoolArray
) -> tuple[list[str], bool]:
    """Examine the color views in which the subject is mostly not tracked.

    Args:
        take: The take.
        keypoints: The subject in all frames, shape (frames, views, 25, 3).
        has_image: Shape (frames, views).

    Returns:
        A message for each view that is never used, or is mostly discarded although it shows
        people, and whether any view shows people in the frames in which it is not used.
    """
    is_tracked = keypoints.any(axis=(2, 3))
    is_present = is_tracked.any(axis=1)
    detector, messages, has_unused_people = create_detector(take), [], False
    for view, camera in enumerate(take.get_cameras("color")):
        tracked_count = is_tracked[:, view].sum()
        if tracked_count and tracked_count >= _MIN_TRACKED_FRACTION * has_image[:, view].sum():
            continue
        frames = np.flatnonzero(has_image[:, view] & ~is_tracked[:, view])
        frames = frames[:: len(frames) // _PROBE_FRAME_COUNT + 1]
        people_counts = [
            len(detector.detect_people(camera.name, frame)) for frame in frames.tolist()
        ]
        shows_people = 2 * np.count_nonzero(people_counts) > len(frames)
        has_unused_people |= bool(shows_people)
        present_count = (is_present & has_image[:, view]).sum()
        if shows_people and tracked_count < _MIN_TRACKED_FRACTION * present_count:
            messages.append(
                f"{camera.name} shows people, but agrees with the other cameras in only "
                f"{tracked_count} of {present_count} frames, and is not used in the rest. Check "
                "that its footage is of this take, and its calibration."
            )
        elif not tracked_count:
            messages.append(
                f"{camera.name} never shows the subject, and is not used. Check that its footage "
                "is of this take, upright and well exposed."
            )
    return messages, has_unused_people
