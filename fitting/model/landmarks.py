"""Anatomical landmarks on the skin, where optical motion capture places its markers.

They are defined by geometry, not by vertex numbers, so that they suit any body model.
"""

from copy import replace

import numpy as np

from fitting.model.body import BodyModel, ShapedBody
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import IntArray

type _Vector = tuple[float, float, float]

_UP, _DOWN, _FRONT, _BACK = (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)
_LATERAL, _MEDIAL = (1, 0, 0), (-1, 0, 0)
_LANDMARK_RAYS: dict[str, tuple[str, _Vector, _Vector]] = {
    "C7": ("NECK", (0, 0, 0), _BACK),
    "CLAV": ("NECK", (0, -0.06, 0), _FRONT),
    "{}ACR": ("{}_SHOULDER", (0, 0, 0), _UP),
    "{}LEL": ("{}_ELBOW", (0, 0, 0), _UP),
    "{}MEL": ("{}_ELBOW", (0, 0, 0), _DOWN),
    "{}FAradius": ("{}_WRIST", (0, 0, 0), _FRONT),
    "{}FAulna": ("{}_WRIST", (0, 0, 0), _BACK),
    "{}ASI": ("PELVIS", (0.115, -0.01, 0), _FRONT),
    "{}PSI": ("PELVIS", (0.045, 0.02, 0), _BACK),
    "{}LFC": ("{}_KNEE", (0, 0, 0), _LATERAL),
    "{}MFC": ("{}_KNEE", (0, 0, 0), _MEDIAL),
    "{}LMAL": ("{}_ANKLE", (0, 0, 0), _LATERAL),
    "{}MMAL": ("{}_ANKLE", (0, 0, 0), _MEDIAL),
    "{}Heel": ("{}_ANKLE", (0, -0.035, 0), _BACK),
    "{}BigToe": ("{}_FOOT", (-0.015, -0.015, 0), _FRONT),
    "{}SmallToe": ("{}_FOOT", (0, -0.015, 0.01), _LATERAL),
}
"""Each landmark is where a ray leaves the mean shape in the T-pose, with the palms down.

A value is a joint, the ray's origin relative to it in metres, and the ray's direction, for the
left side. In both names, `{}` stands for each side.
"""
_SIDES = (("L", "LEFT", (1, 1, 1)), ("R", "RIGHT", (-1, 1, 1)))
_RAYS_BY_NAME = {
    name.format(letter): (SmplJoint[joint.format(side)], *np.multiply([origin, direction], signs))
    for name, (joint, origin, direction) in _LANDMARK_RAYS.items()
    for letter, side, signs in (_SIDES if "{}" in name else _SIDES[:1])
}
_MAX_RAY_LENGTH_M = 0.12
_LENGTH_REWARD = 0.5
"""Prefers the farther vertex where a ray grazes the surface, as it does along a toe."""

LANDMARK_NAMES = tuple(_RAYS_BY_NAME)


def find_landmark_vertices(model: BodyModel) -> IntArray:
    """Return the index of the vertex nearest to each of `LANDMARK_NAMES`."""
    joints = model.joint_regressor @ model.template
    normals = compute_vertex_normals(model.template, model.faces)
    indices = []
    for joint, origin, direction in _RAYS_BY_NAME.values():
        relative = model.template - joints[joint] - origin
        lengths_m = (relative @ direction).clip(0, _MAX_RAY_LENGTH_M)
        distances_m = np.linalg.norm(relative - np.outer(lengths_m, direction), axis=1)
        costs_m = distances_m - _LENGTH_REWARD * lengths_m
        indices.append(np.where(normals @ direction > 0, costs_m, np.inf).argmin())
    return np.array(indices)


def select_landmarks(body: ShapedBody) -> ShapedBody:
    """Return a body whose only vertices are `LANDMARK_NAMES`, which is fast to pose."""
    model, indices = body.model, find_landmark_vertices(body.model)
    pose_dirs = None if model.pose_dirs is None else model.pose_dirs[indices]
    subset_model = replace(model, skin_weights=model.skin_weights[indices], pose_dirs=pose_dirs)
    return ShapedBody(subset_model, body.vertices[indices], body.joints)
