"""Track people in one view, without using the calibration."""

from dataclasses import dataclass, field

import numpy as np

from annotate.detection.detectors import Detector
from polarrig.skeleton import Keypoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray, IntArray

_SEARCH_INTERVAL = 24
"""The whole image is searched in one of this many samples. The others continue the tracks."""
_MAX_PERSON_COUNT = 5
_MIN_RELATIVE_PROMINENCE = 0.1
_DUPLICATE_DISTANCE = 0.1
"""As a fraction of a person's extent in the image."""


@dataclass(eq=False)
class PersonTrack:
    """One person in consecutive sampled frames."""

    rows: list[int] = field(default_factory=list)
    """Indices into the sampled frames."""
    keypoints: list[FloatArray] = field(default_factory=list)
    """For each row, shape (25, 3)."""


def track_all_people(detector: Detector, camera: str, frames: IntArray) -> list[PersonTrack]:
    """Return the tracks of the most prominent people, in the order in which they appear."""
    tracks: list[PersonTrack] = []
    people: dict[PersonTrack, FloatArray] = {}
    for row, frame in enumerate(frames.tolist()):
        people = _continue_tracks(detector, camera, frame, [*people], row % _SEARCH_INTERVAL == 0)
        for track, person in people.items():
            if not track.rows:
                tracks.append(track)
            track.rows.append(row)
            track.keypoints.append(person)
    return tracks


def track_prominent_person(detector: Detector, camera: str, frames: IntArray) -> FloatArray:
    """Return the keypoints of the largest person, shape (frames, 25, 3), or zeros for nobody."""
    keypoints = np.zeros((len(frames), len(Keypoint), 3))
    tracks = track_all_people(detector, camera, frames)
    for track in sorted(tracks, key=lambda t: np.mean([*map(_measure_prominence, t.keypoints)])):
        keypoints[track.rows] = track.keypoints
    return _make_sides_consistent(keypoints)


def _make_sides_consistent(keypoints: FloatArray) -> FloatArray:
    """Undo the detector's exchanges of left and right, keeping the labels of most frames."""
    mirrored = keypoints[:, get_mirror_permutation(Keypoint)]

    def measure_steps_px(current: FloatArray) -> FloatArray:
        previous = keypoints[:-1]
        weights = np.minimum(current[..., 2], previous[..., 2])
        distances_px = np.linalg.norm(current[..., :2] - previous[..., :2], axis=-1)
        return (weights * distances_px).sum(axis=1) / (weights.sum(axis=1) + 1e-9)

    is_toggled = measure_steps_px(mirrored[1:]) < measure_steps_px(keypoints[1:]) / 2
    is_exchanged = np.cumsum([False, *is_toggled]) % 2 == 1
    is_exchanged ^= is_exchanged.mean() > 0.5
    return np.where(is_exchanged[:, None, None], mirrored, keypoints)


def _continue_tracks(
    detector: Detector, camera: str, image: int, active: list[PersonTrack], is_search_due: bool
) -> dict[PersonTrack, FloatArray]:
    """Return the most prominent people in an image, each with their existing or new track."""
    found = [(track, detector.track_person(camera, image, track.keypoints[-1])) for track in active]
    if is_search_due or not all(person.any() for _, person in found):
        found += [(PersonTrack(), person) for person in detector.detect_people(camera, image)]
    people: dict[PersonTrack, FloatArray] = {}
    prominences = [_measure_prominence(person) for _, person in found]
    min_prominence = _MIN_RELATIVE_PROMINENCE * max(prominences, default=0)
    for (track, person), prominence in zip(found, prominences, strict=True):
        is_duplicate = any(_is_duplicate(person, other) for other in people.values())
        if prominence > min_prominence and not is_duplicate:
            people[track] = person
    ranked = sorted(people.items(), key=lambda item: -_measure_prominence(item[1]))
    return dict(ranked[:_MAX_PERSON_COUNT])


def _is_duplicate(person: FloatArray, other: FloatArray) -> bool:
    is_shared = (person[:, 2] > 0) & (other[:, 2] > 0)
    if not is_shared.any():
        return False
    distances_px = np.linalg.norm((person - other)[is_shared, :2], axis=1)
    return bool(np.median(distances_px) < _DUPLICATE_DISTANCE * _measure_extent_px(other))


def _measure_prominence(keypoints: FloatArray) -> float:
    """Return the person's extent in pixels, weighted by the total confidence."""
    return _measure_extent_px(keypoints) * float(keypoints[:, 2].sum())


def _measure_extent_px(keypoints: FloatArray) -> float:
    pixels = keypoints[keypoints[:, 2] > 0, :2]
    return float(np.ptp(pixels, axis=0).max()) if len(pixels) else 0.0
