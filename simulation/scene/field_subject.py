"""The subjects of the field conditions: bodies outside the model's shape space, in loose clothing.

Points are in the body's rest pose, in metres, with X to the left, Y up and Z forward.
"""

from dataclasses import replace

import numpy as np

from fitting.model.body import JOINT_COUNT, ShapedBody
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.skeleton import SMPL_PARENTS, SmplJoint, get_mirror_permutation
from simulation.scene.appearance import Appearance, sample_smooth_noise
from simulation.scene.subject import SimulatedSubject, subdivide_mesh

SHIRT_OFFSET_RANGE_M = (0.03, 0.06)
TROUSER_OFFSET_RANGE_M = (0.02, 0.045)

_BONE_LENGTH_SIGMA = 0.015
"""As a fraction of the bone's length."""
_GIRTH_SIGMA_M = 0.003
_BULGE_HEIGHT_RANGE_M = (0.005, 0.025)
_BULGES = (
    (SmplJoint.SPINE1, (0.0, -0.03, 0.12), 0.1),  # Abdomen.
    (SmplJoint.SPINE1, (0.14, -0.02, 0.0), 0.06),  # Flank.
    (SmplJoint.SPINE3, (0.08, 0.0, 0.12), 0.06),  # Chest.
    (SmplJoint.LEFT_HIP, (0.0, 0.0, -0.11), 0.08),  # Buttock.
    (SmplJoint.LEFT_HIP, (0.08, -0.1, 0.0), 0.07),  # Thigh.
)
"""Each bulge's joint, its offset from that joint, and its radius. It appears on both sides."""
_PATTERN_CONTRAST = 0.55


def add_unmodelled_shape(subject: SimulatedSubject, rng: np.random.Generator) -> SimulatedSubject:
    """Change the length and girth of each bone independently, and add bulges of soft tissue."""
    body, weights = subject.body, subject.body.model.skin_weights
    variations = rng.normal(size=(2, JOINT_COUNT))
    left_indices = np.minimum(range(JOINT_COUNT), get_mirror_permutation(SmplJoint))
    length_variations, girth_variations = variations[:, left_indices]
    joint_offsets_m = np.zeros((JOINT_COUNT, 3))
    for joint, parent in enumerate(SMPL_PARENTS[1:], start=1):
        bone = body.joints[joint] - body.joints[parent]
        stretch_m = _BONE_LENGTH_SIGMA * length_variations[joint] * bone
        joint_offsets_m[joint] = joint_offsets_m[parent] + stretch_m

    heights_m = _GIRTH_SIGMA_M * weights @ girth_variations
    mirrored_vertices = np.column_stack([np.abs(body.vertices[:, 0]), body.vertices[:, 1:]])
    for joint, offset_m, radius_m in _BULGES:
        distances_m = np.linalg.norm(mirrored_vertices - body.joints[joint] - offset_m, axis=1)
        heights_m += rng.uniform(*_BULGE_HEIGHT_RANGE_M) * np.exp(-((distances_m / radius_m) ** 2))
    normals = compute_vertex_normals(body.vertices, body.model.faces)
    vertices = body.vertices + weights @ joint_offsets_m + normals * heights_m[:, None]
    return replace(subject, body=ShapedBody(body.model, vertices, body.joints + joint_offsets_m))


def loosen_clothing(subject: SimulatedSubject, rng: np.random.Generator) -> SimulatedSubject:
    """Let the shirt hang off the waist and the trousers off the shins, and pattern the cloth."""
    body, appearance = subject.body, subject.appearance
    interpolation = subdivide_mesh(body.model).interpolation
    points, joint_ys = interpolation @ body.vertices, body.joints[:, 1]
    normals = interpolation @ compute_vertex_normals(body.vertices, body.model.faces)
    is_cloth = appearance.wrinkles_m.any(axis=1)
    shirt_ys = joint_ys[SmplJoint.PELVIS] + np.array([-0.05, -0.02, 0.12, 0.32])
    trouser_ys = joint_ys[[SmplJoint.LEFT_ANKLE] * 2 + [SmplJoint.LEFT_KNEE, SmplJoint.LEFT_HIP]]
    trouser_ys = trouser_ys + np.array([0.015, 0.06, -0.05, -0.1])
    is_beside_trunk = np.abs(points[:, 0]) < body.joints[SmplJoint.LEFT_SHOULDER, 0] + 0.08

    thickness_m, wrinkles_m = appearance.thickness_m.copy(), appearance.wrinkles_m.copy()
    for ys, (min_m, max_m), mask in (
        (shirt_ys, SHIRT_OFFSET_RANGE_M, is_cloth & is_beside_trunk),
        (trouser_ys, TROUSER_OFFSET_RANGE_M, is_cloth),
    ):
        looseness = np.interp(points[:, 1], ys, (0, 1, 1, 0)) * mask
        thickness_m += looseness * ((min_m + max_m) / 2 - thickness_m)
        # As the wrinkles' phase advances, these two patterns swing the cloth around the body.
        sway_m = (max_m - min_m) / 2 * normals[:, [0, 2]] * rng.choice([-1, 1], 2)
        wrinkles_m += looseness[:, None] * sway_m
    pattern = np.tanh(3 * sample_smooth_noise(points, (0.05, 0.14), rng)) * is_cloth
    albedo = (appearance.albedo * (1 + _PATTERN_CONTRAST * pattern[:, None])).clip(0, 1)
    return replace(subject, appearance=Appearance(albedo, thickness_m, wrinkles_m))
