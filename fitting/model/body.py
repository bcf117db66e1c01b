"""A body in SMPL's layout: `BodyModel`, then `ShapedBody`, then `PosedBody`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import njit
from scipy import sparse
from scipy.spatial.transform import Rotation

from fitting.model.families import SMPL, ModelFamily
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.skeleton import SMPL_PARENTS
from polarrig.utils.arrays import FloatArray, IntArray

JOINT_COUNT = 24
BETA_COUNT = 10
POSE_FEATURE_COUNT = 9 * (JOINT_COUNT - 1)
"""The inputs of the pose blend shapes: one rotation matrix for each joint except the root."""


@dataclass(frozen=True, eq=False)
class BodyModel:
    """A statistical body model. Y is up, the body faces +Z in a T-pose, and lengths are metres."""

    name: str
    digest: str
    """Content hash of the arrays. Betas are valid only for the model they were fitted with."""
    template: FloatArray
    """Vertices of the mean shape, shape (vertices, 3)."""
    shape_dirs: FloatArray
    """Shape blend shapes, shape (vertices, 3, 10 betas)."""
    pose_dirs: FloatArray | None
    """Pose blend shapes, shape (vertices, 3, 207), or None if the model has none."""
    joint_regressor: FloatArray
    """Maps rest vertices to rest joints, shape (24 joints, vertices)."""
    skin_weights: FloatArray
    """Linear blend skinning weights, shape (vertices, 24 joints)."""
    faces: IntArray
    """Vertex indices, shape (triangles, 3), counter-clockwise when viewed from outside."""
    family: ModelFamily = SMPL
    """The kind of file that the arrays are from. They have SMPL's layout in every family."""

    @cached_property
    def joint_dirs(self) -> FloatArray:
        """Jacobian of the rest joints with respect to the betas, shape (24, 3, 10)."""
        return np.tensordot(self.joint_regressor, self.shape_dirs, axes=1)

    @cached_property
    def sparse_skin_weights(self) -> sparse.csc_array:
        """`skin_weights` without its zeros, grouped by joint."""
        return sparse.csc_array(self.skin_weights, dtype=float)

    def with_shape(self, betas: FloatArray) -> ShapedBody:
        """Return the body in the rest pose for the shape coefficients `betas`, shape (10,)."""
        vertices = self.template + self.shape_dirs @ betas
        return ShapedBody(self, vertices, self.joint_regressor @ vertices)


@dataclass(frozen=True, eq=False)
class ShapedBody:
    """One person's body in the rest pose."""

    model: BodyModel
    vertices: FloatArray
    """Shape (vertices, 3), in metres."""
    joints: FloatArray
    """Shape (24, 3), in metres."""

    def with_pose(self, pose: FloatArray, translation: FloatArray) -> PosedBody:
        """Pose the body by forward kinematics.

        Args:
            pose: SMPL rotation vectors in radians, shape (..., 24, 3). The first is the root's
                orientation in the world; the others are relative to their parent joints.
            translation: SMPL translation in metres, shape (..., 3).
        """
        parent_from_joint = (
            Rotation.from_rotvec(pose.reshape(-1, 3)).as_matrix().reshape(*pose.shape, 3)
        )
        world_from_joint = parent_from_joint.copy()
        joints = np.empty(pose.shape)
        joints[..., 0, :] = self.joints[0] + translation
        for joint, parent in enumerate(SMPL_PARENTS[1:], start=1):
            world_from_parent = world_from_joint[..., parent, :, :]
            bone = self.joints[joint] - self.joints[parent]
            joints[..., joint, :] = joints[..., parent, :] + world_from_parent @ bone
            world_from_joint[..., joint, :, :] = (
                world_from_parent @ parent_from_joint[..., joint, :, :]
            )
        return PosedBody(self, parent_from_joint, world_from_joint, joints)


@dataclass(frozen=True, eq=False)
class PosedBody:
    """A shaped body in one pose or a batch of poses. Vertices are computed on first access."""

    shaped: ShapedBody
    parent_from_joint: FloatArray
    """Local joint rotations, shape (..., 24, 3, 3)."""
    world_from_joint: FloatArray
    """Global joint rotations, shape (..., 24, 3, 3)."""
    joints: FloatArray
    """World positions in metres, shape (..., 24, 3)."""

    def select_pose(self, index: int) -> PosedBody:
        """Return one pose of a batch. The blend shapes are evaluated once, for the whole batch."""
        rotations = self.parent_from_joint[index], self.world_from_joint[index]
        body = PosedBody(self.shaped, *rotations, self.joints[index])
        if self.pose_offsets is not None:
            vars(body)["pose_offsets"] = self.pose_offsets[index]
        return body

    @cached_property
    def pose_offsets(self) -> FloatArray | None:
        """Pose blend shape offsets, float32 (..., vertices, 3), or None if the model has none."""
        if (pose_dirs := self.shaped.model.pose_dirs) is None:
            return None
        batch_shape = self.joints.shape[:-2]
        features = (self.parent_from_joint[..., 1:, :, :] - np.eye(3)).reshape(*batch_shape, -1)
        offsets = features.astype(pose_dirs.dtype) @ pose_dirs.reshape(-1, POSE_FEATURE_COUNT).T
        return offsets.reshape(*batch_shape, -1, 3).astype(np.float32, copy=False)

    @cached_property
    def vertices(self) -> FloatArray:
        """World positions by linear blend skinning, shape (..., vertices, 3)."""
        rest_vertices = self.shaped.vertices
        if self.pose_offsets is not None:
            rest_vertices = rest_vertices + self.pose_offsets
        rotated_joints = np.einsum("...jab,jb->...ja", self.world_from_joint, self.shaped.joints)
        offsets = (self.joints - rotated_joints)[..., None]
        transforms = np.concatenate([self.world_from_joint, offsets], axis=-1)
        weights = self.shaped.model.sparse_skin_weights
        vertices = _skin_vertices(
            transforms.reshape(-1, JOINT_COUNT, 3, 4),
            np.ascontiguousarray(rest_vertices, float).reshape(-1, weights.shape[0], 3),
            *(weights.indptr, weights.indices, weights.data),
        )
        return vertices.reshape(*self.joints.shape[:-2], weights.shape[0], 3)

    @cached_property
    def vertex_normals(self) -> FloatArray:
        """Outward unit normals of a single pose, shape (vertices, 3)."""
        return compute_vertex_normals(self.vertices, self.shaped.model.faces)


@njit(cache=True, nogil=True, fastmath=True)
def _skin_vertices(
    transforms: FloatArray,
    rest_vertices: FloatArray,
    joint_starts: IntArray,
    vertex_indices: IntArray,
    weights: FloatArray,
) -> FloatArray:
    """Blend `transforms` (poses, 24, 3, 4) of `rest_vertices` (poses or 1, vertices, 3)."""
    vertices = np.zeros((len(transforms), rest_vertices.shape[1], 3))
    for pose in range(len(transforms)):
        rest = rest_vertices[pose % len(rest_vertices)]
        for joint in range(JOINT_COUNT):
            (xx, xy, xz, tx), (yx, yy, yz, ty), (zx, zy, zz, tz) = transforms[pose, joint]
            for index in range(np.uint64(joint_starts[joint]), np.uint64(joint_starts[joint + 1])):
                vertex, weight = np.uint32(vertex_indices[index]), weights[index]
                x, y, z = rest[vertex, 0], rest[vertex, 1], rest[vertex, 2]
                vertices[pose, vertex, 0] += weight * (xx * x + xy * y + xz * z + tx)
                vertices[pose, vertex, 1] += weight * (yx * x + yy * y + yz * z + ty)
                vertices[pose, vertex, 2] += weight * (zx * x + zy * y + zz * z + tz)
    return vertices
