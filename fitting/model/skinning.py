"""Points skinned to a body's bones, and their Jacobian with respect to the pose.

Every data term is built on these points. A frame has 75 pose parameters: the translation (3), a
small world-frame rotation of the whole body about the pelvis (3), and the rotation vectors of the
other 23 joints (69). An "increment" is a change in these parameters.
"""

from dataclasses import dataclass
from typing import Self

import numba
import numpy as np
from scipy.spatial.transform import Rotation

from fitting.model.body import JOINT_COUNT, PosedBody
from polarrig.skeleton import SMPL_PARENTS
from polarrig.utils.arrays import FloatArray, IntArray

POSE_PARAMETER_COUNT = 75


@dataclass(frozen=True, eq=False)
class SkinnedPoints:
    """Points that are weighted sums of offsets fixed to bones.

    Point k is the sum over i of `weights[k, i]` times the world position of `offsets[k, i]` on the
    bone `bones[k, i]`. One bone gives a marker, weights that sum to 1 give a skinned vertex, and
    weights of 1 and -1 give the vector between two markers.
    """

    bones: IntArray
    """SMPL joint indices, shape (points, bones per point)."""
    weights: FloatArray
    """Shape (points, bones per point)."""
    offsets: FloatArray
    """Metres from each bone's joint, in the joint's frame, shape (points, bones per point, 3)."""
    vertex_indices: IntArray | None = None
    """The mesh vertex of each point, shape (points,), if the points lie on the clothed surface.

    This selects the shape Jacobian. The offsets of surface points change with the betas and the
    clothing thickness. None declares the offsets constant, as a marker's are.
    """

    @classmethod
    def from_bone_offsets(cls, bones: IntArray, offsets: FloatArray) -> Self:
        """Create markers, each fixed to one of `bones` (points,) at `offsets` (points, 3)."""
        return cls(bones[:, None].copy(), np.ones((len(bones), 1)), offsets[:, None].copy())

    @classmethod
    def from_bone_vectors(cls, bones: IntArray, vectors: FloatArray) -> Self:
        """Create `vectors` (points, 3) that rotate with `bones` (points,) and do not translate."""
        offsets = np.stack([vectors, np.zeros_like(vectors)], axis=1)
        return cls(np.c_[bones, bones], np.tile([1.0, -1.0], (len(bones), 1)), offsets)

    def build_difference_vectors(self, starts: IntArray, ends: IntArray) -> SkinnedPoints:
        """Return the vectors from the markers at indices `starts` to those at indices `ends`."""
        return SkinnedPoints(
            np.hstack([self.bones[ends], self.bones[starts]]),
            np.hstack([self.weights[ends], -self.weights[starts]]),
            np.hstack([self.offsets[ends], self.offsets[starts]]),
        )

    def compute_positions(self, posed: PosedBody, frames: slice = np.s_[:]) -> FloatArray:
        """Return world positions, shape (frames, points, 3), for a slice of the batch `posed`."""
        joints, rotations = posed.joints[frames], posed.world_from_joint[frames]
        return _skin_points(joints, rotations, self.bones, self.weights, self.offsets)


JOINT_POINTS = SkinnedPoints.from_bone_offsets(np.arange(JOINT_COUNT), np.zeros((JOINT_COUNT, 3)))
"""The centres of the body model's own joints."""


def compute_rotation_axes(posed: PosedBody, poses: FloatArray) -> FloatArray:
    """Compute the matrices that map each joint's increment to a world-frame rotation vector.

    Args:
        posed: The body in `poses`.
        poses: Rotation vectors, shape (frames, 24, 3).

    Returns:
        Shape (frames, 24, 3, 3).
    """
    axes = _apply_right_jacobians(posed.world_from_joint, poses)
    axes[:, 0] = np.eye(3)
    return axes


@numba.njit(cache=True, fastmath=True)
def _apply_right_jacobians(rotations: FloatArray, poses: FloatArray) -> FloatArray:
    """Multiply each rotation by the exponential map's right Jacobian at the rotation vector."""
    axes = np.empty(rotations.shape)
    for f, j in np.ndindex(poses.shape[:2]):
        x, y, z = poses[f, j, 0], poses[f, j, 1], poses[f, j, 2]
        angle = np.sqrt(x * x + y * y + z * z) + 1e-6
        first, second = (1 - np.cos(angle)) / angle**2, (angle - np.sin(angle)) / angle**3
        for row in range(3):
            # A row times the vector's skew matrix is its cross product with the vector.
            a, b, c = rotations[f, j, row, 0], rotations[f, j, row, 1], rotations[f, j, row, 2]
            u, v, w = b * z - c * y, c * x - a * z, a * y - b * x
            axes[f, j, row, 0] = a - first * u + second * (v * z - w * y)
            axes[f, j, row, 1] = b - first * v + second * (w * x - u * z)
            axes[f, j, row, 2] = c - first * w + second * (u * y - v * x)
    return axes


def apply_pose_increments(
    poses: FloatArray, translations: FloatArray, increments: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return `poses` (frames, 24, 3) and `translations` after `increments` (frames, 75)."""
    new_poses = poses + increments[:, 3:].reshape(poses.shape)
    root_rotations = Rotation.from_rotvec(increments[:, 3:6]) * Rotation.from_rotvec(poses[:, 0])
    new_poses[:, 0] = root_rotations.as_rotvec()
    return new_poses, translations + increments[:, :3]


def compute_pose_increments(poses: FloatArray, translations: FloatArray) -> FloatArray:
    """Return the increments, shape (frames - 1, 75), that lead from each frame to the next.

    This is the inverse of `apply_pose_increments`.
    """
    rotation_increments = np.diff(poses, axis=0)
    if len(rotation_increments):
        root_rotations = Rotation.from_rotvec(poses[:, 0])
        rotation_increments[:, 0] = (root_rotations[1:] * root_rotations[:-1].inv()).as_rotvec()
    return np.hstack(
        [np.diff(translations, axis=0), rotation_increments.reshape(-1, POSE_PARAMETER_COUNT - 3)]
    )


@numba.njit(cache=True, fastmath=True, inline="always")
def _transform_offset(
    joints: FloatArray, rotations: FloatArray, bone: int, x: float, y: float, z: float
) -> tuple[float, float, float]:
    """Return the world position of the offset (x, y, z) in the frame of `bone`."""
    r, b = rotations, bone
    return (
        joints[b, 0] + r[b, 0, 0] * x + r[b, 0, 1] * y + r[b, 0, 2] * z,
        joints[b, 1] + r[b, 1, 0] * x + r[b, 1, 1] * y + r[b, 1, 2] * z,
        joints[b, 2] + r[b, 2, 0] * x + r[b, 2, 1] * y + r[b, 2, 2] * z,
    )


@numba.njit(cache=True, fastmath=True)
def _skin_points(
    joints: FloatArray,
    rotations: FloatArray,
    bones: IntArray,
    weights: FloatArray,
    offsets: FloatArray,
) -> FloatArray:
    points = np.zeros((len(joints), len(bones), 3))
    for frame in range(len(joints)):
        frame_joints, frame_rotations = joints[frame], rotations[frame]
        for k in range(len(bones)):
            for i in range(bones.shape[1]):
                x, y, z = offsets[k, i, 0], offsets[k, i, 1], offsets[k, i, 2]
                point = _transform_offset(frame_joints, frame_rotations, bones[k, i], x, y, z)
                for axis in range(3):
                    points[frame, k, axis] += weights[k, i] * point[axis]
    return points


@numba.njit(cache=True, fastmath=True)
def fill_pose_jacobian(
    joints: FloatArray,
    rotations: FloatArray,
    rotation_axes: FloatArray,
    bones: IntArray,
    weights: FloatArray,
    offsets: FloatArray,
    point_indices: IntArray,
    directions: FloatArray,
    jacobian: FloatArray,
) -> None:
    """Write one frame's pose Jacobian into the first 75 columns of `jacobian`.

    Row r is the derivative of the point `point_indices[r]`, projected on `directions[r]`.

    Args:
        joints: World joint positions, shape (24, 3).
        rotations: `world_from_joint`, shape (24, 3, 3).
        rotation_axes: From `compute_rotation_axes`, shape (24, 3, 3).
        bones: `SkinnedPoints.bones`.
        weights: `SkinnedPoints.weights`.
        offsets: `SkinnedPoints.offsets`.
        point_indices: Shape (rows,).
        directions: Shape (rows, 3).
        jacobian: The output, shape (rows, at least 75).
    """
    jacobian[:, :POSE_PARAMETER_COUNT] = 0
    for row in range(len(point_indices)):
        k = point_indices[row]
        for i in range(bones.shape[1]):
            weight = weights[k, i]
            nx, ny = weight * directions[row, 0], weight * directions[row, 1]
            nz = weight * directions[row, 2]
            if nx == 0 and ny == 0 and nz == 0:
                continue
            jacobian[row, 0] += nx
            jacobian[row, 1] += ny
            jacobian[row, 2] += nz
            joint = bones[k, i]
            px, py, pz = _transform_offset(
                joints, rotations, joint, offsets[k, i, 0], offsets[k, i, 1], offsets[k, i, 2]
            )
            # The bone's joint and each of its ancestors rotate the point: (point - joint) x n.
            while joint >= 0:
                x, y, z = px - joints[joint, 0], py - joints[joint, 1], pz - joints[joint, 2]
                tx, ty, tz = y * nz - z * ny, z * nx - x * nz, x * ny - y * nx
                for axis in range(3):
                    derivative = (
                        tx * rotation_axes[joint, 0, axis]
                        + ty * rotation_axes[joint, 1, axis]
                        + tz * rotation_axes[joint, 2, axis]
                    )
                    jacobian[row, 3 + 3 * joint + axis] += derivative
                joint = SMPL_PARENTS[joint]
