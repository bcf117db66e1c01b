"""The rotation of a take's world for formats whose Y axis points up."""

import numpy as np
from scipy.spatial.transform import Rotation

from annotate.export.take import ExportTake
from annotate.labels import list_labelled_names, load_labels
from annotate.reconstruction.world import find_floor_and_up
from polarrig.utils.arrays import FloatArray

_X, _Y, _Z = np.eye(3)
_Y_UP_ROTATIONS = np.array(
    [[_Y, _Z, _X], [_X, _Y, _Z], [_Z, _X, _Y], [_X, -_Z, _Y], [_X, -_Y, -_Z], [_Y, -_X, _Z]]
)
"""For each signed axis, a rotation that maps it to Y. The one for Z is Pose2Sim's."""


def compute_upright_from_world(take: ExportTake) -> FloatArray:
    """Return the rotation matrix (3, 3) that makes Y point up.

    If a world axis is up, the rotation only permutes the axes. All people of a take get the same
    rotation.
    """
    _, up = find_floor_and_up(take.handle.loaded, _load_reference_joints(take))
    rotation = _Y_UP_ROTATIONS[(_Y_UP_ROTATIONS[:, 1] @ up).argmax()]
    return Rotation.align_vectors(_Y, rotation @ up)[0].as_matrix() @ rotation


def _load_reference_joints(take: ExportTake) -> FloatArray:
    if take.handle.person is None:
        return take.labels.joints
    study = take.handle.study
    return load_labels(study, list_labelled_names(study, take.handle.info.name)[0]).joints
