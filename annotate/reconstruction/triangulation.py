"""Robust triangulation of joints, with per-joint outlier rejection and left/right repair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numba
import numpy as np

from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.skeleton import Keypoint, get_mirror_permutation
from polarrig.utils.arrays import BoolArray, FloatArray, IntArray

RAY_SIGMA_M = 0.015
"""The typical distance between a joint and the ray through its keypoint, at full confidence."""
LIMB_JOINTS = np.array(
    [
        *range(Keypoint.RIGHT_SHOULDER, Keypoint.LEFT_WRIST + 1),
        *range(Keypoint.RIGHT_HIP, Keypoint.LEFT_ANKLE + 1),
    ]
)
"""The shoulders, elbows, wrists, hips, knees and ankles."""

_INLIER_THRESHOLD_M = 0.08
_MIN_PARALLAX_SINE = 0.1
_EXPECTED_RADIUS_M, _EXPECTED_SCORE_BONUS = 0.2, 0.3
"""A hypothesis within this radius of the expected position gains up to this score."""
_MIN_SWAP_SCORE_GAIN = 0.6
_MAX_AMBIGUOUS_VIEW_COUNT = 3
"""The rays of up to this many views can intersect by chance after a left/right swap."""
_MAX_EXHAUSTIVE_SWAP_VIEW_COUNT = 4
"""With more views, the consensus survives a few swapped ones, and each is compared with it."""
_MAX_HYPOTHESIS_COUNT = 15
"""For one joint. It covers every pair of six views, and keeps the cost linear beyond that."""
_MIN_BACKWARD_OFFSET_M = 0.05
_IDENTITY, _MIRROR = np.arange(len(Keypoint)), get_mirror_permutation(Keypoint)


def _build_swap_permutation(*part_names: str) -> IntArray:
    """Return the permutation that exchanges left and right for the named parts only."""
    return np.where([joint.name.endswith(part_names) for joint in Keypoint], _MIRROR, _IDENTITY)


_SWAP_PERMUTATIONS = np.array(
    [
        _IDENTITY,
        _MIRROR,
        _build_swap_permutation("SHOULDER", "ELBOW", "WRIST"),
        _build_swap_permutation("ELBOW", "WRIST"),
        _build_swap_permutation("HIP", "KNEE", "ANKLE", "TOE", "HEEL"),
        _build_swap_permutation("KNEE", "ANKLE", "TOE", "HEEL"),
        _build_swap_permutation("ANKLE", "TOE", "HEEL"),
    ]
)


@dataclass(frozen=True, eq=False)
class TriangulatedJoints:
    """One person's joints in one frame, with the evidence for them."""

    positions: FloatArray
    """World positions, shape (joints, 3), NaN where no two views agree."""
    sigmas_m: FloatArray
    """Standard deviations, shape (joints,)."""
    inliers: BoolArray
    """Which keypoints contributed to `positions`, shape (views, joints)."""
    scores: FloatArray
    """Each joint's total confidence of inliers, each weighted by how closely it agrees."""

    @property
    def consensus_score(self) -> float:
        return float(self.scores.sum())

    @property
    def limb_joint_count(self) -> int:
        """The number of `LIMB_JOINTS` that were triangulated."""
        return int(np.isfinite(self.positions[LIMB_JOINTS, 0]).sum())


@dataclass(frozen=True, eq=False)
class KeypointRays:
    """One person's keypoints in every view, as rays in the world."""

    origins: FloatArray
    """Camera positions, shape (views, 3)."""
    directions: FloatArray
    """Unit vectors, shape (views, joints, 3)."""
    confidences: FloatArray
    """Shape (views, joints), 0 for an undetected joint."""

    @classmethod
    def from_keypoints(cls, cameras: Sequence[Camera], keypoints: FloatArray) -> Self:
        """Unproject `keypoints`: pixel x, y and confidence, shape (views, joints, 3)."""
        directions = [
            camera.compute_world_rays(view_keypoints[:, :2])
            for camera, view_keypoints in zip(cameras, keypoints, strict=True)
        ]
        origins = np.array([camera.position for camera in cameras])
        return cls(origins, np.array(directions), keypoints[..., 2].astype(float))

    def triangulate(self, expected: FloatArray | None = None) -> TriangulatedJoints:
        """Triangulate each joint from the views with the highest consensus.

        Args:
            expected: Positions that break ties, such as the previous frame's, shape (joints, 3).
                NaN where unknown.
        """
        if expected is None:
            expected = np.full(self.directions.shape[1:], np.nan)
        directions, confidences = map(np.ascontiguousarray, (self.directions, self.confidences))
        return TriangulatedJoints(
            *_triangulate_joints(self.origins, directions, confidences, expected)
        )

    def compute_votes(
        self, positions: FloatArray, radius_m: float = _INLIER_THRESHOLD_M
    ) -> FloatArray:
        """Return each ray's agreement with `positions` (joints, 3), shape (views, joints).

        A vote is the confidence, falling to 0 as the ray's distance reaches `radius_m`.
        """
        directions, confidences = map(np.ascontiguousarray, (self.directions, self.confidences))
        return _compute_joint_votes(self.origins, directions, confidences, positions, radius_m)

    def permute_joints(self, permutations: IntArray) -> KeypointRays:
        """Reorder each view's joints by its row of `permutations`, shape (views, joints)."""
        indices = np.arange(len(permutations))[:, None], permutations
        return KeypointRays(self.origins, self.directions[indices], self.confidences[indices])


def repair_left_right_swaps(
    cameras: Sequence[Camera], keypoints: FloatArray, expected: FloatArray | None = None
) -> tuple[FloatArray, TriangulatedJoints]:
    """Greedily exchange left and right in single views, while the consensus improves clearly.

    Args:
        cameras: One for each view.
        keypoints: BODY_25 pixel x, y and confidence, shape (views, 25, 3). Not modified.
        expected: As for `KeypointRays.triangulate`.

    Returns:
        The repaired keypoints and their triangulation.
    """
    permutations, triangulated = find_left_right_swaps(
        KeypointRays.from_keypoints(cameras, keypoints), expected
    )
    return np.take_along_axis(keypoints, permutations[..., None], axis=1), triangulated


def find_left_right_swaps(
    rays: KeypointRays, expected: FloatArray | None = None
) -> tuple[IntArray, TriangulatedJoints]:
    """Return the permutations, shape (views, 25), and result of `repair_left_right_swaps`."""
    permutations = np.tile(_IDENTITY, (len(rays.origins), 1))
    best = rays.triangulate(expected)
    is_repaired = False
    while (trial := _propose_swap(best, rays, permutations, expected)) is not None:
        candidate = rays.permute_joints(trial).triangulate(expected)
        if candidate.consensus_score < best.consensus_score + _MIN_SWAP_SCORE_GAIN:
            break
        best, permutations, is_repaired = candidate, trial, True
    # Consensus cannot determine which of two views was swapped, but the body's handedness can.
    if is_repaired and _is_facing_backwards(best.positions):
        permutations = permutations[:, _MIRROR]
        best = rays.permute_joints(permutations).triangulate(expected)
    return permutations, best


def _propose_swap(
    triangulated: TriangulatedJoints,
    rays: KeypointRays,
    permutations: IntArray,
    expected: FloatArray | None,
) -> IntArray | None:
    """Return the most promising variation of `permutations`, or None if none would gain enough."""
    rays = rays.permute_joints(permutations)
    if rays.confidences.any(axis=1).sum() <= _MAX_EXHAUSTIVE_SWAP_VIEW_COUNT:
        gains = _compute_swap_gains(triangulated, rays, expected)
        gains[np.arange(len(gains)) != gains.max(axis=1).argmax()] = 0  # They are not additive.
    else:
        votes = [rays.compute_votes(triangulated.positions[swap]) for swap in _SWAP_PERMUTATIONS]
        scores = np.sum(votes, axis=2).T
        gains = scores - scores[:, :1]
    gains[:, 0] = _MIN_SWAP_SCORE_GAIN
    if not (best_swaps := gains.argmax(axis=1)).any():
        return None
    return np.take_along_axis(permutations, _SWAP_PERMUTATIONS[best_swaps], axis=1)


def _compute_swap_gains(
    triangulated: TriangulatedJoints, rays: KeypointRays, expected: FloatArray | None
) -> FloatArray:
    """Return the change of the consensus score by each swap of each view, shape (views, swaps).

    Joints are triangulated independently, so mirroring a whole view scores all of its swaps.
    """
    gains = np.zeros((len(rays.origins), len(_SWAP_PERMUTATIONS)))
    for view in _find_suspect_views(triangulated, rays):
        permutations = np.where(np.arange(len(gains))[:, None] == view, _MIRROR, _IDENTITY)
        mirrored = rays.permute_joints(permutations).triangulate(expected)
        gains[view] = (_SWAP_PERMUTATIONS != _IDENTITY) @ (mirrored.scores - triangulated.scores)
    return gains


def _find_suspect_views(triangulated: TriangulatedJoints, rays: KeypointRays) -> IntArray:
    """Return the views that may be swapped: all if they are few, else those with an outlier."""
    is_detected = rays.confidences > 0
    views = np.flatnonzero(is_detected.any(axis=1))
    if len(views) <= _MAX_AMBIGUOUS_VIEW_COUNT:
        return views
    return np.flatnonzero((is_detected & ~triangulated.inliers).any(axis=1))


def _is_facing_backwards(joints: FloatArray) -> bool:
    """Return whether the nose and toes, where known, oppose the torso's forward direction."""

    def compute_midpoint(part: str) -> FloatArray:
        return (joints[Keypoint[f"LEFT_{part}"]] + joints[Keypoint[f"RIGHT_{part}"]]) / 2

    left = joints[Keypoint.LEFT_SHOULDER] - joints[Keypoint.RIGHT_SHOULDER]
    up = compute_midpoint("SHOULDER") - compute_midpoint("HIP")
    forward = normalize_vectors(np.cross(left, up))
    face_vector = joints[Keypoint.NOSE] - compute_midpoint("EAR")
    foot_vector = compute_midpoint("BIG_TOE") - compute_midpoint("HEEL")
    offsets_m = np.array([face_vector, foot_vector]) @ forward
    return bool(np.nansum(offsets_m) < -_MIN_BACKWARD_OFFSET_M and not (offsets_m > 0).any())


@numba.njit(cache=True)
def _triangulate_joints(
    origins: FloatArray, directions: FloatArray, confidences: FloatArray, expected: FloatArray
) -> tuple[FloatArray, FloatArray, BoolArray, FloatArray]:
    """Return the fields of `TriangulatedJoints`."""
    view_count, joint_count = confidences.shape
    positions, sigmas_m = np.full((joint_count, 3), np.nan), np.full(joint_count, np.nan)
    inliers, scores = np.zeros((view_count, joint_count), np.bool_), np.zeros(joint_count)
    point, weights, votes = np.empty(3), np.empty(view_count), np.empty(view_count)
    for joint in range(joint_count):
        rays, ray_confidences = directions[:, joint], confidences[:, joint]
        # RANSAC: a pair of views gives a hypothesis, and all views vote on it.
        views = np.flatnonzero(ray_confidences > 0)
        pair_count = len(views) * (len(views) - 1) // 2
        hypothesis_count = min(pair_count, _MAX_HYPOTHESIS_COUNT)
        for hypothesis in range(hypothesis_count):
            first, second = _get_pair(hypothesis * pair_count // hypothesis_count, len(views))
            weights[:] = 0
            weights[views[first]] = weights[views[second]] = 1
            if _intersect_rays(origins, rays, weights, point) > 1 / _MIN_PARALLAX_SINE:
                continue
            for _ in range(2):
                _compute_votes(origins, rays, ray_confidences, point, _INLIER_THRESHOLD_M, weights)
                error_gain = _intersect_rays(origins, rays, weights, point)
            score = _compute_votes(
                origins, rays, ray_confidences, point, _INLIER_THRESHOLD_M, votes
            )
            deviation = 0.0
            for axis in range(3):
                deviation += ((point[axis] - expected[joint, axis]) / _EXPECTED_RADIUS_M) ** 2
            if deviation < 1:
                score += _EXPECTED_SCORE_BONUS * (1 - deviation)
            if np.isfinite(error_gain) and score > scores[joint]:
                scores[joint], sigmas_m[joint] = score, RAY_SIGMA_M * error_gain
                for axis in range(3):
                    positions[joint, axis] = point[axis]
                inlier_count = 0
                for view in range(view_count):
                    inliers[view, joint] = weights[view] > 0
                    inlier_count += weights[view] > 0
                if hypothesis_count < pair_count and 3 * inlier_count > 2 * len(views):
                    break  # No other point can have as many inliers.
    return positions, sigmas_m, inliers, scores


@numba.njit(cache=True)
def _get_pair(index: int, count: int) -> tuple[int, int]:
    """Return element `index` of `itertools.combinations(range(count), 2)`."""
    first = 0
    while index >= count - 1 - first:
        index -= count - 1 - first
        first += 1
    return first, first + 1 + index


@numba.njit(cache=True)
def _compute_joint_votes(
    origins: FloatArray,
    directions: FloatArray,
    confidences: FloatArray,
    positions: FloatArray,
    radius_m: float,
) -> FloatArray:
    votes = np.empty(confidences.shape[::-1])
    for joint in range(len(votes)):
        rays, ray_confidences = directions[:, joint], confidences[:, joint]
        _compute_votes(origins, rays, ray_confidences, positions[joint], radius_m, votes[joint])
    return votes.T


@numba.njit(cache=True)
def _compute_votes(
    origins: FloatArray,
    rays: FloatArray,
    confidences: FloatArray,
    point: FloatArray,
    radius_m: float,
    votes: FloatArray,
) -> float:
    """Write each view's vote for `point` to `votes`, and return their sum."""
    total = 0.0
    for view in range(len(rays)):
        range_m = distance_m2 = 0.0
        for axis in range(3):
            range_m += (point[axis] - origins[view, axis]) * rays[view, axis]
            distance_m2 += (point[axis] - origins[view, axis]) ** 2
        weight = 1 - (distance_m2 - range_m**2) / radius_m**2
        votes[view] = confidences[view] * weight if weight > 0 and range_m > 0 else 0.0
        total += votes[view]
    return total


@numba.njit(cache=True)
def _intersect_rays(
    origins: FloatArray, rays: FloatArray, weights: FloatArray, point: FloatArray
) -> float:
    """Write the weighted least-squares intersection of the rays to `point`.

    Returns:
        The point's standard deviation for a unit standard deviation of the rays. If the system is
        singular, this is infinite and `point` is unchanged.
    """
    xx = xy = xz = yy = yz = zz = bx = by = bz = 0.0
    for view in range(len(rays)):
        w = weights[view]
        if w == 0:
            continue
        x, y, z = rays[view, 0], rays[view, 1], rays[view, 2]
        ox, oy, oz = origins[view, 0], origins[view, 1], origins[view, 2]
        dot = x * ox + y * oy + z * oz
        xx, yy, zz = xx + w * (1 - x * x), yy + w * (1 - y * y), zz + w * (1 - z * z)
        xy, xz, yz = xy - w * x * y, xz - w * x * z, yz - w * y * z
        bx, by = bx + w * (ox - dot * x), by + w * (oy - dot * y)
        bz += w * (oz - dot * z)
    # The 3x3 system is solved by cofactors, because a library call costs a hundred times as much.
    cxx, cyy, czz = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
    cxy, cxz, cyz = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
    determinant = xx * cxx + xy * cxy + xz * cxz
    if determinant < 1e-9:
        return np.inf
    point[0] = (cxx * bx + cxy * by + cxz * bz) / determinant
    point[1] = (cxy * bx + cyy * by + cyz * bz) / determinant
    point[2] = (cxz * bx + cyz * by + czz * bz) / determinant
    return float(np.sqrt((cxx + cyy + czz) / determinant / 3))
