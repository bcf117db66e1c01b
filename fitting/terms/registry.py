"""The table of residual terms."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from fitting.terms.base import ResidualTerm, TermContext
from fitting.terms.cloud import build_cloud_terms
from fitting.terms.joints import (
    build_bone_direction_terms,
    build_face_direction_terms,
    build_joint_position_terms,
    build_reprojection_terms,
)
from fitting.terms.nearest_point import build_nearest_point_terms
from fitting.terms.normals import build_normal_terms
from fitting.terms.orientations import build_orientation_terms
from fitting.terms.silhouette import build_silhouette_terms


class TermGroup(Enum):
    """The steps of the fit that use a term."""

    ORIENTATION = auto()
    """Only the bone orientation step, which initializes the pose."""
    JOINTS = auto()
    """The joint fit, and every later step."""
    SURFACE = auto()
    """The surface fit, which starts close to the solution."""


@dataclass(frozen=True)
class TermFactory:
    """A row of `RESIDUAL_TERMS`."""

    group: TermGroup
    build_terms: Callable[[TermContext], Iterable[ResidualTerm]]
    """Returns no terms if the settings disable them or their observations are absent."""


RESIDUAL_TERMS = {
    "bone_directions": TermFactory(TermGroup.ORIENTATION, build_bone_direction_terms),
    "joint_positions": TermFactory(TermGroup.JOINTS, build_joint_position_terms),
    "face_directions": TermFactory(TermGroup.JOINTS, build_face_direction_terms),
    "reprojection": TermFactory(TermGroup.JOINTS, build_reprojection_terms),
    "silhouette": TermFactory(TermGroup.SURFACE, build_silhouette_terms),
    "nearest_point": TermFactory(TermGroup.SURFACE, build_nearest_point_terms),
    "cloud": TermFactory(TermGroup.SURFACE, build_cloud_terms),
    "orientations": TermFactory(TermGroup.JOINTS, build_orientation_terms),
    "normals": TermFactory(TermGroup.SURFACE, build_normal_terms),
}
"""Residuals are summed in the order of the rows, so reordering them changes rounding."""


def build_residual_terms(group: TermGroup, context: TermContext) -> list[ResidualTerm]:
    """Build the terms of every row of `RESIDUAL_TERMS` that belongs to `group`."""
    return [
        term
        for factory in RESIDUAL_TERMS.values()
        if factory.group is group
        for term in factory.build_terms(context)
    ]
