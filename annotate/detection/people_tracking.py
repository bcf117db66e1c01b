"""Find everybody in every frame of a sequence, starting each frame from the previous one.

The result has no identities: `annotate.detection.identities` assigns them for the whole take.
"""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import Self

import numpy as np

from annotate.detection.association import FrameDetections, PersonDetection
from annotate.detection.multi_view import MultiViewDetector
from polarrig.geometry.camera import Camera
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

_MAX_UNOBSERVED_S = 0.4
"""A joint's last position guides the search for this long."""
_RANGE_GAIN = 0.2
"""In a single view, the weight of the torso's apparent length against the previous range."""


@dataclass(frozen=True, eq=False)
class _Track:
    """What the next frame needs to know about one person."""

    joints: FloatArray
    """The last known world positions, shape (25, 3)."""
    observed_s: FloatArray
    """The time of each of `joints`, shape (25,)."""

    @classmethod
    def from_person(cls, person: PersonDetection, cameras: Sequence[Camera], time_s: float) -> Self:
        """In a single view, all joints are put at the range of the person's position."""
        joints = person.joints
        if not person.is_triangulated:
            view = int(person.keypoints.any(axis=(1, 2)).argmax())
            camera, keypoints = cameras[view], person.keypoints[view]
            range_m = np.linalg.norm(person.position - camera.position)
            joints = camera.position + range_m * camera.compute_world_rays(keypoints[:, :2])
            joints[keypoints[:, 2] == 0] = np.nan
        return cls(joints, np.where(np.isfinite(joints[:, 0]), time_s, np.nan))

    def fill_joints(self, previous: _Track) -> _Track:
        """Take the unobserved joints from `previous`."""
        is_missing = np.isnan(self.observed_s)
        return _Track(
            np.where(is_missing[:, None], previous.joints, self.joints),
            np.where(is_missing, previous.observed_s, self.observed_s),
        )

    def expire_joints(self, time_s: float, max_age_s: float) -> _Track:
        is_recent = np.abs(self.observed_s - time_s) <= max_age_s
        return _Track(np.where(is_recent[:, None], self.joints, np.nan), self.observed_s)

    def predict_keypoints(self, camera: Camera) -> FloatArray:
        pixels = camera.project(self.joints)
        return np.column_stack([np.nan_to_num(pixels), np.isfinite(pixels[:, 0])])


@dataclass(frozen=True, eq=False)
class PeopleTracker:
    """Tracks everybody through a sequence of frames. A "row" is an index into `frames`."""

    detector: MultiViewDetector
    frames: IntArray
    times_s: FloatArray
    """The time of each of `frames`."""

    def track_people(self, is_searched: BoolArray) -> tuple[list[list[PersonDetection]], IntArray]:
        """Return each row's people, and the number of views that show anybody in each row.

        Args:
            is_searched: The rows whose whole images are searched for new people. Whoever is found
                is then tracked back to the row of their arrival.
        """
        people_by_row: list[list[PersonDetection]] = []
        new_tracks_by_row: list[list[_Track]] = []
        view_counts, tracks = np.zeros(len(self.frames), int), list[_Track]()
        for row in range(len(self.frames)):
            tracks = self._drop_lost_tracks(tracks, row)
            detections = self._run_detector(row, tracks, is_searched[row])
            people = self._follow_tracks(detections, tracks, [], may_add_people=True)
            view_counts[row], track_count = detections.view_count, len(tracks)
            tracks = self._update_tracks(tracks, people, row)
            people_by_row.append([person for person in people if person])
            new_tracks_by_row.append(tracks[track_count:])
        tracks = []
        for row in reversed(range(len(self.frames))):
            if tracks := self._drop_lost_tracks(tracks, row):
                detections = self._run_detector(row, tracks, is_searched=False)
                people = self._follow_tracks(detections, tracks, people_by_row[row])
                tracks = self._update_tracks(tracks, people, row)
                people_by_row[row] += [person for person in people if person]
            tracks += new_tracks_by_row[row]
        return people_by_row, view_counts

    def _drop_lost_tracks(self, tracks: Sequence[_Track], row: int) -> list[_Track]:
        max_age_s = max(_MAX_UNOBSERVED_S, 1.5 * np.ptp(self.times_s) / len(self.times_s))
        tracks = [track.expire_joints(self.times_s[row], max_age_s) for track in tracks]
        return [track for track in tracks if np.isfinite(track.joints).any()]

    def _update_tracks(
        self, tracks: Sequence[_Track], people: Sequence[PersonDetection | None], row: int
    ) -> list[_Track]:
        """Continue `tracks` with the first of `people`, and start a track for each other one."""
        updated = list(tracks)
        for index, person in enumerate(people):
            if person:
                track = _Track.from_person(person, self.detector.cameras, self.times_s[row])
                if index < len(tracks):
                    updated[index] = track.fill_joints(tracks[index])
                else:
                    updated.append(track)
        return updated

    def _run_detector(
        self, row: int, tracks: Sequence[_Track], is_searched: bool
    ) -> FrameDetections:
        detector, frame, detections = self.detector.detector, self.frames[row], []
        for camera in self.detector.cameras:
            people: list[FloatArray] = []
            if not detector.is_precomputed:
                expected = (track.predict_keypoints(camera) for track in tracks)
                people += [detector.track_person(camera.name, frame, each) for each in expected]
            if detector.is_precomputed or is_searched:
                people += list(detector.detect_people(camera.name, frame))
            keypoints = np.reshape(people, (-1, len(Keypoint), 3))
            detections.append(keypoints[keypoints.any(axis=(1, 2))])
        return FrameDetections.from_views(self.detector.cameras, detections)

    def _follow_tracks(
        self,
        detections: FrameDetections,
        tracks: Sequence[_Track],
        known_people: Sequence[PersonDetection],
        may_add_people: bool = False,
    ) -> list[PersonDetection | None]:
        """Return each track's person or None, followed by the new people.

        `known_people` are in this frame already. They compete for the detections.
        """
        known_joints = self._locate_joints(known_people)
        assignments = detections.assign_members([*(each.joints for each in tracks), *known_joints])
        people: list[PersonDetection | None] = []
        found_people = list(known_people)
        for track, members in zip(tracks, assignments, strict=False):
            person = detections.triangulate_person(members, track.joints)
            if person and person.is_duplicate(found_people):
                person = None
            people.append(person)
            found_people += filter(None, [person])
        if may_add_people:
            people += (new_people := detections.find_people(found_people))
            found_people += new_people

        # Whoever cannot be triangulated continues in one view. Nobody starts so beside other views.
        can_start_in_one_view = may_add_people and detections.view_count == 1
        if all(people) and not can_start_in_one_view:
            return people
        is_free = detections.find_unexplained(self._locate_joints(found_people))
        for index, (track, members) in enumerate(zip(tracks, assignments, strict=False)):
            if not people[index] and len(free_members := members[is_free[members]]) == 1:
                people[index] = person = _continue_in_one_view(detections, free_members[0], track)
                is_free &= detections.find_unexplained(self._locate_joints([person]))
        for member in range(len(is_free)) if can_start_in_one_view else ():
            if is_free[member] and (person := detections.locate_in_one_view(member)):
                people.append(person)
                is_free &= detections.find_unexplained(self._locate_joints([person]))
        return people

    def _locate_joints(self, people: Sequence[PersonDetection | None]) -> list[FloatArray]:
        cameras = self.detector.cameras
        return [_Track.from_person(person, cameras, 0).joints for person in people if person]


def _continue_in_one_view(
    detections: FrameDetections, member: int, track: _Track
) -> PersonDetection | None:
    """Return the person of one detection, at nearly the range of `track`."""
    if (person := detections.locate_in_one_view(member)) is None:
        return None
    origin = detections.rays.origins[member]
    previous_range_m = np.nanmedian(np.linalg.norm(track.joints - origin, axis=1))
    offset = person.position - origin
    scale = _RANGE_GAIN + (1 - _RANGE_GAIN) * previous_range_m / np.linalg.norm(offset)
    return replace(person, position=origin + scale * offset)
