"""Track the subject from frame to frame, skipping the detector while the motion is smooth."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from annotate.detection.association import PersonDetection
from annotate.detection.interpolation import estimate_interpolation_sigmas_m, interpolate_keypoints
from annotate.detection.multi_view import MultiViewDetector
from annotate.detection.trajectory import SubjectTrajectory
from annotate.reconstruction.triangulation import LIMB_JOINTS
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray, IntArray

_REDETECTION_INTERVAL_FRAMES = 5
_MAX_POSITION_STEP_M = 0.25
"""Between two detections. After a longer step, the person is far from the center of the crop."""
_MIN_INTERPOLATED_JOINT_COUNT = 11

type TrackedRow = tuple[int, FloatArray, FloatArray | None]
"""A row; the subject's keypoints, shape (views, 25, 3), which are zero in their absence; and the
result of `estimate_interpolation_sigmas_m`, or None if the detector ran on that frame."""
type PeopleByRow = dict[int, PersonDetection | None]
"""The subject in each row on which the detector has run."""


@dataclass(frozen=True, eq=False)
class SubjectTracker:
    """Tracks the subject through a sequence of frames. A "row" is an index into `frames`."""

    detector: MultiViewDetector
    trajectory: SubjectTrajectory
    frames: IntArray
    times_s: FloatArray
    """The time of each of `frames`."""
    max_deviation_m: float
    """How far from uniform motion a joint may be in the middle of an interpolated interval. The
    parabola through it then errs by about a sixth of that."""
    first_people: Sequence[PersonDetection] | None = None
    """Everybody in the first frame, if it has already been searched."""

    def track_keypoints(self, max_stride: int) -> Iterator[TrackedRow]:
        """Yield the subject's keypoints for every row, not necessarily in order.

        If a row is yielded twice, the later keypoints replace the earlier ones.

        Args:
            max_stride: The largest number of frames between two runs of the detector. An interval
                is bisected until the motion in it is smooth enough to be interpolated.
        """
        people: PeopleByRow = {}
        yield self._locate_subject(people, 0)
        start, stride = 0, max_stride
        while start < len(self.frames) - 1:
            stride = stride if people[start] else 1
            end = min(start + 2 * stride, len(self.frames) - 1)
            # The middle comes first, so that the crops never lag by more than one stride.
            for row in sorted({(start + end) // 2, end} - {start}):
                yield self._locate_subject(people, row)
            yield from self._fill_interval(people, start, end)
            rows = sorted(people)[-3:]
            is_smooth = len(rows) == 3 and self._can_interpolate(people, rows)
            start, stride = end, min(2 * (end - rows[-2]), max_stride) if is_smooth else 1
        yield from self._track_backwards(people)

    def _track_backwards(self, people: PeopleByRow) -> Iterator[TrackedRow]:
        """Yield again the rows without a subject that can be tracked from the following row.

        The search of a whole frame needs a face, and so misses poses that tracking follows.
        """
        for row in sorted(people, reverse=True):
            following = people.get(row + 1)
            if following and not people[row]:
                person = people[row] = self._track_subject(following, row + 1, row)
                if person:
                    yield row, person.keypoints, None

    def _fill_interval(self, people: PeopleByRow, start: int, end: int) -> Iterator[TrackedRow]:
        """Yield the remaining rows between the located rows `start` and `end`."""
        if end - start < 2:
            return
        if (middle := (start + end) // 2) not in people:
            yield self._locate_subject(people, middle)
        rows = [start, middle, end]
        if not self._can_interpolate(people, rows):
            yield from self._fill_interval(people, start, middle)
            yield from self._fill_interval(people, middle, end)
            return
        located, times_s = list(filter(None, map(people.get, rows))), self.times_s[rows]
        keypoints = np.array([person.keypoints for person in located])
        joints = np.array([person.joints for person in located])
        for row in range(start + 1, end):
            if row != middle:
                time_s = self.times_s[row]
                sigmas_m = estimate_interpolation_sigmas_m(joints, times_s, time_s)
                yield row, interpolate_keypoints(keypoints, times_s, time_s), sigmas_m

    def _locate_subject(self, people: PeopleByRow, row: int) -> TrackedRow:
        """Run the detector on `row`, from the last located row before it, and record it."""
        previous_row = max((other for other in people if other < row), default=row)
        previous = people.get(previous_row)
        tracked = self._track_subject(previous, previous_row, row)
        if previous and tracked and row > previous_row + 1 and _is_far(previous, tracked):
            tracked = self.detector.track_person(tracked, self.frames[row])
        person = people[row] = tracked or self._detect_subject(row)
        zeros = np.zeros((len(self.detector.cameras), len(Keypoint), 3))
        return row, person.keypoints if person else zeros, None

    def _can_interpolate(self, people: PeopleByRow, rows: list[int]) -> bool:
        """Return whether the subject moves almost uniformly through three located `rows`."""
        located = [person for person in map(people.get, rows) if person]
        view_sets = {person.keypoints.any(axis=(1, 2)).tobytes() for person in located}
        if len(located) < len(rows) or len(view_sets) > 1:
            return False
        before, middle, after = (person.joints[LIMB_JOINTS] for person in located)
        fraction = np.interp(self.times_s[rows[1]], self.times_s[rows[::2]], [0, 1])
        deviations_m = np.linalg.norm(middle - before - fraction * (after - before), axis=1)
        return bool(
            np.isfinite(deviations_m).sum() >= _MIN_INTERPOLATED_JOINT_COUNT
            and not (deviations_m > self.max_deviation_m).any()
            and not any(_is_far(*pair) for pair in pairwise(located))
        )

    def _track_subject(
        self, person: PersonDetection | None, start: int, end: int
    ) -> PersonDetection | None:
        """Track from row `start` to row `end`. None if the track is lost or is a bystander's."""
        person = person and self.detector.track_person(person, self.frames[end])
        if person is None:
            return None
        after_s, until_s = np.sort(self.times_s[[start, end]])
        if self.trajectory.is_bystander(after_s, until_s, person.position):
            return None
        # A single view cannot predict keypoints for the other views, so they search periodically.
        is_redetection_due = (
            self.frames[end] // _REDETECTION_INTERVAL_FRAMES
            > self.frames[start] // _REDETECTION_INTERVAL_FRAMES
        )
        if is_redetection_due and not person.is_triangulated and len(self.detector.cameras) > 1:
            return self._detect_subject(end) or person
        return person

    def _detect_subject(self, row: int) -> PersonDetection | None:
        """Search the whole frame, and return the person closest to the subject's trajectory."""
        time_s = self.times_s[row]
        if not self.trajectory.is_subject_expected(time_s):
            return None
        if row == 0 and self.first_people is not None:
            people = self.first_people
        else:
            people = self.detector.detect_people(self.frames[row])[0]
        distances_m = [
            self.trajectory.compute_distance_m(time_s, person.position) for person in people
        ]
        if not np.isfinite(distances_m).any():
            return None
        person = people[int(np.argmin(distances_m))]
        return self.detector.track_person(person, self.frames[row]) or person


def _is_far(before: PersonDetection, after: PersonDetection) -> bool:
    return bool(np.linalg.norm(after.position - before.position) > _MAX_POSITION_STEP_M)
