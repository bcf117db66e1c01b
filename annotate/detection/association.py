"""Associate one frame's 2D detections across views, at a cost linear in their number.

No step triangulates every pair of detections. A person whose joints are approximately known, from
the previous frame or from one pair of views, collects the detections whose rays pass near them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import linear_sum_assignment

from annotate.reconstruction.triangulation import (
    LIMB_JOINTS,
    KeypointRays,
    TriangulatedJoints,
    find_left_right_swaps,
)
from polarrig.geometry.camera import Camera
from polarrig.skeleton import Keypoint, get_mirror_permutation
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

MIN_LIMB_JOINT_COUNT = 7

_MIN_INLIER_FRACTION = 0.35
"""A view shows someone else if less of its limb joints' confidence belongs to inliers."""
_TYPICAL_TORSO_LENGTH_M = 0.5
_MIN_SHARED_JOINT_COUNT = 4
_DUPLICATE_DISTANCE_M = 0.15
"""Two people whose joints are closer than this are one person. In a hug, they are twice as far."""
_TRACKING_RADIUS_M, _MATCHING_RADIUS_M = 0.35, 0.2
"""How far a ray may pass from a joint of the previous frame, and from one of the same frame."""
_MIN_AGREEMENT = 0.35
"""A detection shows a person if their joints get this fraction of its confidence as votes."""
_MIN_RELATIVE_SCORE = 0.8
"""A person cannot be assigned a detection that matches somebody else much better."""
_PARTNER_COUNT = 3
"""The number of detections that an unexplained one is triangulated with."""
_MAX_RAY_GAP_M, _MIN_PARALLAX_SINE = 0.16, 0.1
_MIRROR = get_mirror_permutation(Keypoint)


@dataclass(frozen=True, eq=False)
class PersonDetection:
    """One person in one frame, in all views."""

    keypoints: FloatArray
    """Pixel x, y and confidence, shape (views, 25, 3). Zero in a view that lacks the person."""
    joints: FloatArray
    """World positions, shape (25, 3). NaN where not triangulated, so all NaN for a single view."""
    position: FloatArray
    """The approximate centre of the person in the world, shape (3,)."""
    previous_joints: FloatArray | None = None
    """The previous frame's `joints`, if a missing image left this frame with a single view."""
    search_keypoints: FloatArray | None = None
    """Shape (views, 2, 25, 3): the keypoints that gave the crop, and those that it is kept for."""

    @classmethod
    def from_triangulation(cls, keypoints: FloatArray, triangulated: TriangulatedJoints) -> Self:
        """Create a detection whose position is the median of the triangulated limb joints."""
        limb_joints = triangulated.positions[LIMB_JOINTS]
        position = np.median(limb_joints[np.isfinite(limb_joints[:, 0])], axis=0)
        return cls(keypoints, triangulated.positions, position)

    @classmethod
    def from_single_view(cls, cameras: Sequence[Camera], keypoints: FloatArray) -> Self | None:
        """Estimate the range from the torso's apparent length. None if joints are too few."""
        view = int(keypoints.any(axis=(1, 2)).argmax())
        torso_joints = [Keypoint.NECK, Keypoint.MID_HIP]
        is_detected = keypoints[view, :, 2] > 0
        limb_joint_count = is_detected[LIMB_JOINTS].sum()
        if not is_detected[torso_joints].all() or limb_joint_count < MIN_LIMB_JOINT_COUNT:
            return None
        neck_ray, hip_ray = cameras[view].compute_world_rays(keypoints[view, torso_joints, :2])
        range_m = _TYPICAL_TORSO_LENGTH_M / (np.linalg.norm(neck_ray - hip_ray) + 1e-6)
        position = cameras[view].position + hip_ray * range_m
        return cls(keypoints, np.full((len(Keypoint), 3), np.nan), position)

    @property
    def is_triangulated(self) -> bool:
        return bool(np.isfinite(self.joints).any())

    def predict_keypoints(self, view: int, camera: Camera) -> FloatArray:
        """Project the joints into `camera`, falling back to the keypoints at index `view`."""
        joints = self.joints if self.previous_joints is None else self.previous_joints
        pixels = camera.project(joints)
        projected = np.column_stack([pixels, np.ones(len(pixels))])
        return np.where(np.isnan(pixels[:, :1]), self.keypoints[view], projected)

    def is_duplicate(self, people: Sequence[PersonDetection]) -> bool:
        """Return whether one of `people`, of the same frame, is this person."""
        joints = np.reshape([person.joints for person in people], (-1, *self.joints.shape))
        return bool((compute_pose_distances_m(self.joints, joints) < _DUPLICATE_DISTANCE_M).any())


def compute_pose_distances_m(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return the mean distance between the limb joints of two arrays of shape (..., 25, 3).

    The arrays are broadcast. The result is NaN where they have too few joints in common.
    """
    distances_m = np.linalg.norm(first[..., LIMB_JOINTS, :] - second[..., LIMB_JOINTS, :], axis=-1)
    counts = np.isfinite(distances_m).sum(axis=-1)
    return np.nansum(distances_m, -1) / np.where(counts >= _MIN_SHARED_JOINT_COUNT, counts, np.nan)


def find_outlier_views(keypoints: FloatArray, triangulated: TriangulatedJoints) -> BoolArray:
    """Return whether each view of `keypoints` (views, 25, 3) contradicts their triangulation."""
    confidences = keypoints[:, LIMB_JOINTS, 2]
    inlier_confidences = (confidences * triangulated.inliers[:, LIMB_JOINTS]).sum(axis=1)
    return inlier_confidences < _MIN_INLIER_FRACTION * confidences.sum(axis=1)


@dataclass(frozen=True, eq=False)
class FrameDetections:
    """The 2D detections of all views of one frame. A "member" is an index into them."""

    cameras: Sequence[Camera]
    views: IntArray
    """The index of each detection's camera, shape (detections,), in ascending order."""
    keypoints: FloatArray
    """Shape (detections, 25, 3)."""
    rays: KeypointRays
    """With one row for each detection."""

    @classmethod
    def from_views(cls, cameras: Sequence[Camera], detections: Sequence[FloatArray]) -> Self:
        """Unproject each camera's `detections`, shape (people, 25, 3)."""
        views = np.repeat(np.arange(len(cameras)), [len(people) for people in detections])
        keypoints = np.concatenate(detections, dtype=float)
        directions = [
            camera.compute_world_rays(people[..., :2])
            for camera, people in zip(cameras, detections, strict=True)
        ]
        origins = np.array([camera.position for camera in cameras])[views]
        rays = KeypointRays(origins, np.concatenate(directions), keypoints[..., 2].copy())
        return cls(cameras, views, keypoints, rays)

    @property
    def view_count(self) -> int:
        """The number of views that show anybody."""
        return len(set(self.views.tolist()))

    def assign_members(self, expected_joints: Sequence[FloatArray]) -> list[IntArray]:
        """Give each person at most one detection in each view.

        Args:
            expected_joints: For each person, approximate world positions of shape (25, 3).
        """
        scores = np.reshape(
            [self._score_detections(joints, _TRACKING_RADIUS_M) for joints in expected_joints],
            (len(expected_joints), len(self.views)),
        )
        scores[scores < _MIN_RELATIVE_SCORE * scores.max(axis=0, initial=0)] = 0
        person_indices = np.full(len(self.views), -1)
        for members in self._members_by_view:
            people, columns = linear_sum_assignment(scores[:, members], maximize=True)
            person_indices[members[columns]] = np.where(
                scores[people, members[columns]] > 0, people, -1
            )
        return [np.flatnonzero(person_indices == person) for person in range(len(expected_joints))]

    def triangulate_person(
        self, members: IntArray, expected_joints: FloatArray | None = None
    ) -> PersonDetection | None:
        """Triangulate `members`, without the views that disagree. None if joints are too few."""
        if len(members) < 2:
            return None
        permutations, triangulated = find_left_right_swaps(self._get_rays(members), expected_joints)
        if triangulated.limb_joint_count < MIN_LIMB_JOINT_COUNT:
            return None
        keypoints = self.keypoints[members[:, None], permutations]
        keypoints[find_outlier_views(keypoints, triangulated)] = 0
        return PersonDetection.from_triangulation(
            self._stack_views(members, keypoints), triangulated
        )

    def locate_in_one_view(self, member: int) -> PersonDetection | None:
        """Return the person of one detection, as `PersonDetection.from_single_view` does."""
        members = np.array([member])
        keypoints = self._stack_views(members, self.keypoints[members])
        return PersonDetection.from_single_view(self.cameras, keypoints)

    def find_unexplained(self, people_joints: Sequence[FloatArray]) -> BoolArray:
        """Return whether each detection shows none of the people with these joints (25, 3)."""
        is_unexplained = np.ones(len(self.views), bool)
        for joints in people_joints:
            is_unexplained &= self._score_detections(joints, _MATCHING_RADIUS_M) == 0
        return is_unexplained

    def find_people(self, known_people: Sequence[PersonDetection] = ()) -> list[PersonDetection]:
        """Return everybody but `known_people` whom two views show, best supported first."""
        is_free = self.find_unexplained([person.joints for person in known_people])
        limb_confidences = self.rays.confidences[:, LIMB_JOINTS]
        is_seed = is_free & ((limb_confidences > 0).sum(axis=1) >= MIN_LIMB_JOINT_COUNT)
        hypotheses: list[tuple[float, FloatArray]] = []
        for seed in np.argsort(-limb_confidences.sum(axis=1), kind="stable"):
            if not is_seed[seed]:
                continue
            is_seed[seed] = False
            for partner in self._find_partners(seed, is_free):
                _, triangulated = find_left_right_swaps(self._get_rays(np.array([seed, partner])))
                if triangulated.limb_joint_count >= MIN_LIMB_JOINT_COUNT:
                    members, score = self._collect_members(triangulated.positions, is_free)
                    hypotheses.append(
                        (score + triangulated.consensus_score, triangulated.positions)
                    )
                    if len(members) > 2:  # Rays of two views can meet by chance.
                        is_seed[members] = False
        people: list[PersonDetection] = []
        for _, joints in sorted(hypotheses, key=lambda hypothesis: -hypothesis[0]):
            members, _ = self._collect_members(joints, is_free)
            if person := self.triangulate_person(members):
                is_free[members] = False
                if not person.is_duplicate([*known_people, *people]):
                    people.append(person)
        return people

    @cached_property
    def _members_by_view(self) -> list[IntArray]:
        return np.split(np.arange(len(self.views)), np.flatnonzero(np.diff(self.views)) + 1)

    def _get_rays(self, members: IntArray) -> KeypointRays:
        rays = self.rays
        return KeypointRays(
            rays.origins[members], rays.directions[members], rays.confidences[members]
        )

    def _stack_views(self, members: IntArray, keypoints: FloatArray) -> FloatArray:
        stacked = np.zeros((len(self.cameras), len(Keypoint), 3))
        stacked[self.views[members]] = keypoints
        return stacked

    def _score_detections(self, joints: FloatArray, radius_m: float) -> FloatArray:
        """Return each detection's total vote for `joints`, or 0 if it shows somebody else."""
        scores = np.maximum(
            *(self.rays.compute_votes(side, radius_m).sum(1) for side in (joints, joints[_MIRROR]))
        )
        is_known = np.isfinite(joints[:, 0])
        return scores * (scores >= _MIN_AGREEMENT * (self.rays.confidences @ is_known))

    def _collect_members(self, joints: FloatArray, is_free: BoolArray) -> tuple[IntArray, float]:
        """Return each view's best free detection of `joints`, and their total score."""
        scores = self._score_detections(joints, _MATCHING_RADIUS_M) * is_free
        members = np.flatnonzero(scores)
        members = members[np.argsort(-scores[members], kind="stable")]
        members = members[np.unique(self.views[members], return_index=True)[1]]
        return members, float(scores[members].sum())

    def _find_partners(self, seed: int, is_free: BoolArray) -> IntArray:
        """Return the few free detections of other views whose rays pass closest to the seed's."""
        members = np.flatnonzero(is_free & (self.views != self.views[seed]))
        rays, scores = self._get_rays(members), np.zeros(len(members))
        baselines = rays.origins - self.rays.origins[seed]
        for joints in (LIMB_JOINTS, _MIRROR[LIMB_JOINTS]):
            normals = np.cross(self.rays.directions[seed, joints], rays.directions[:, LIMB_JOINTS])
            sines = np.linalg.norm(normals, axis=-1)
            gaps_m = np.abs(np.einsum("mja,ma->mj", normals, baselines)) / (sines + 1e-9)
            confidences = rays.confidences[:, LIMB_JOINTS] * self.rays.confidences[seed, joints]
            is_close = (gaps_m < _MAX_RAY_GAP_M) & (sines > _MIN_PARALLAX_SINE) & (confidences > 0)
            votes = is_close * np.sqrt(confidences) * (1 - gaps_m / _MAX_RAY_GAP_M)
            has_enough_joints = is_close.sum(axis=1) >= _MIN_SHARED_JOINT_COUNT
            scores = np.maximum(scores, votes.sum(axis=1) * has_enough_joints)
        best = np.argsort(-scores, kind="stable")[:_PARTNER_COUNT]
        return members[best[scores[best] > 0]]
