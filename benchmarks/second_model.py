"""A substitute for a user's SMPL file, which may not be redistributed.

`python -m benchmarks.second_model OUT.npz` derives it from the bundled model. It has a different
mesh, different joint positions and a different shape basis, and it has pose blend shapes.
"""

import sys
from pathlib import Path

import numpy as np
import open3d as o3d

from fitting.model.body import BETA_COUNT, JOINT_COUNT, BodyModel
from fitting.model_files import build_body_model, load_body_model, save_smpl_npz
from polarrig.geometry.mesh import compute_vertex_normals, subdivide_faces
from polarrig.skeleton import SMPL_PARENTS, SmplJoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray, IntArray
from tools.closest_points import build_closest_point_matrix

# The offsets of the central and left joints from those of the bundled model.
JOINT_OFFSETS_MM = {
    SmplJoint.PELVIS: (0, 15, -10),
    SmplJoint.LEFT_HIP: (-10, -20, 0),
    SmplJoint.SPINE1: (0, 20, -12),
    SmplJoint.LEFT_KNEE: (4, -15, -8),
    SmplJoint.SPINE2: (0, 25, 10),
    SmplJoint.LEFT_ANKLE: (0, 10, -8),
    SmplJoint.SPINE3: (0, -20, 12),
    SmplJoint.LEFT_FOOT: (5, 0, -12),
    SmplJoint.NECK: (0, -12, -10),
    SmplJoint.LEFT_COLLAR: (12, -12, 0),
    SmplJoint.HEAD: (0, -15, 12),
    SmplJoint.LEFT_SHOULDER: (-12, -8, 5),
    SmplJoint.LEFT_ELBOW: (12, 0, -6),
    SmplJoint.LEFT_WRIST: (8, 0, 0),
    SmplJoint.LEFT_HAND: (-12, 0, -6),
}


def build_second_model(vertex_count: int = 6890) -> BodyModel:
    """Derive a model with about `vertex_count` vertices from the bundled one."""
    rng, bundled = np.random.default_rng(0), load_body_model()
    vertices, faces = _resample_mesh(bundled, vertex_count, rng)
    interpolation = build_closest_point_matrix(bundled.template, bundled.faces, vertices)
    template, skin_weights = interpolation @ bundled.template, interpolation @ bundled.skin_weights
    skin_weights *= skin_weights >= np.sort(skin_weights)[:, [-4]]
    skin_weights /= skin_weights.sum(1, keepdims=True)

    basis = np.linalg.qr(np.eye(BETA_COUNT) + 0.2 * rng.normal(size=(BETA_COUNT, BETA_COUNT)))[0]
    shape_dirs = interpolation @ bundled.shape_dirs.reshape(-1, 3 * BETA_COUNT)
    shape_dirs = shape_dirs.reshape(-1, 3, BETA_COUNT) @ basis

    # The surface moves outward or inward by up to about 2 cm where a joint bends.
    joint_proximity = 4 * skin_weights[:, 1:] * skin_weights[:, SMPL_PARENTS[1:]]
    offsets_m = joint_proximity[:, :, None] * rng.normal(0, 0.005, (JOINT_COUNT - 1, 9))
    normals = compute_vertex_normals(template, faces)
    arrays = {
        "v_template": template,
        "shapedirs": shape_dirs,
        "posedirs": normals[:, :, None] * offsets_m.reshape(len(template), 1, -1),
        "J_regressor": _fit_joint_regressor(template, bundled.joint_regressor @ bundled.template),
        "weights": skin_weights,
        "f": faces,
    }
    return build_body_model("second-model", arrays)


def _resample_mesh(
    model: BodyModel, vertex_count: int, rng: np.random.Generator
) -> tuple[FloatArray, IntArray]:
    """Subdivide, decimate and shuffle the model's template, and return its vertices and faces."""
    fine_faces, interpolation = subdivide_faces(model.faces)
    fine_vertices = interpolation @ model.template
    # Without this jitter, the decimation would undo the subdivision.
    fine_vertices += 2e-4 * rng.normal(size=fine_vertices.shape)
    mesh = o3d.t.geometry.TriangleMesh(
        o3d.core.Tensor.from_numpy(fine_vertices), o3d.core.Tensor.from_numpy(fine_faces)
    ).to_legacy()
    mesh = mesh.simplify_quadric_decimation(2 * vertex_count - 4).remove_unreferenced_vertices()
    order = rng.permutation(len(mesh.vertices))
    return np.asarray(mesh.vertices)[order], np.argsort(order)[np.asarray(mesh.triangles)]


def _fit_joint_regressor(template: FloatArray, bundled_joints: FloatArray) -> FloatArray:
    """Fit affine weights of nearby vertices that yield the joints plus `JOINT_OFFSETS_MM`."""
    offsets_mm = np.zeros((JOINT_COUNT, 3))
    for joint, offset_mm in JOINT_OFFSETS_MM.items():
        offsets_mm[joint] = offset_mm
        offsets_mm[get_mirror_permutation(SmplJoint)[joint]] = np.multiply(offset_mm, (-1, 1, 1))
    regressor = np.zeros((JOINT_COUNT, len(template)))
    for index, position in enumerate(bundled_joints + offsets_mm / 1000):
        neighbors = np.argsort(np.linalg.norm(template - position, axis=1))[:400:4]
        system = np.vstack([np.ones(len(neighbors)), template[neighbors].T])
        regressor[index, neighbors] = np.linalg.lstsq(system, np.r_[1, position])[0]
    return regressor


if __name__ == "__main__":
    save_smpl_npz(build_second_model(), Path(sys.argv[1]))
