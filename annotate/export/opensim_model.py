"""The tables of a generic OpenSim skeleton, and of the markers on it.

The bodies' names and frames, and the coordinates' names and signs, follow Rajagopal et al. 2016.
X is forward, Y up and Z to the right. A row describes the right side, and a `{}` in a name also
adds its mirror image.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

type _Vector = tuple[float, float, float]

_X, _Y, _Z = (1, 0, 0), (0, 1, 0), (0, 0, 1)


@dataclass(frozen=True)
class OpenSimSegment:
    """A rigid body, and the joint to its parent."""

    name: str
    parent: str
    origin: _Vector
    """The joint's position in the parent's frame, in metres."""
    mass_kg: float
    center: _Vector
    """The center of mass in metres."""
    scale_markers: tuple[str, str]
    """The distance between these two markers scales the body."""
    rotations: dict[str, _Vector] = field(default_factory=dict)
    """The axis of each coordinate, in the order of application."""


@dataclass(frozen=True)
class OpenSimMarker:
    """A marker on a body. Scaling moves it to its position in the static trial."""

    name: str
    body: str
    location: _Vector
    weight: float = 1
    is_joint_center: bool = False
    """Whether scaling keeps the marker where it is, and aligns the body with it instead."""


# fmt: off
_SEGMENTS = (
    OpenSimSegment("pelvis", "ground", (0, 0, 0), 11.8, (-0.07, 0, 0), ("RASI", "LASI"),
                   {"pelvis_rotation": _Y, "pelvis_tilt": _Z, "pelvis_list": _X}),
    OpenSimSegment("femur_{}", "pelvis", (-0.056, -0.078, 0.077), 9.3, (0, -0.17, 0),
                   ("{}Hip", "{}Knee"),
                   {"hip_flexion_{}": _Z, "hip_adduction_{}": _X, "hip_rotation_{}": _Y}),
    OpenSimSegment("tibia_{}", "femur_{}", (0, -0.408, 0), 3.7, (0, -0.19, 0),
                   ("{}Knee", "{}Ankle"), {"knee_angle_{}": (0, 0, -1)}),
    OpenSimSegment("talus_{}", "tibia_{}", (-0.01, -0.4, 0), 0.1, (0, 0, 0),
                   ("{}Heel", "{}BigToe"), {"ankle_angle_{}": _Z}),
    OpenSimSegment("calcn_{}", "talus_{}", (-0.049, -0.042, 0.008), 1.5, (0.1, 0.01, 0),
                   ("{}Heel", "{}BigToe"), {"subtalar_angle_{}": (0.787, 0.605, -0.121)}),
    OpenSimSegment("torso", "pelvis", (-0.101, 0.082, 0), 26.8, (-0.01, 0.25, 0),
                   ("RHip", "RShoulder"),
                   {"lumbar_extension": _Z, "lumbar_bending": _X, "lumbar_rotation": _Y}),
    OpenSimSegment("humerus_{}", "torso", (0.003, 0.372, 0.17), 2.0, (0, -0.15, 0),
                   ("{}Shoulder", "{}Elbow"),
                   {"arm_flex_{}": _Z, "arm_add_{}": _X, "arm_rot_{}": _Y}),
    OpenSimSegment("ulna_{}", "humerus_{}", (0, -0.286, 0), 0.6, (0, -0.12, 0),
                   ("{}Elbow", "{}Wrist"), {"elbow_flex_{}": _Z}),
    OpenSimSegment("radius_{}", "ulna_{}", (0, 0, 0), 1.1, (0, -0.15, 0),
                   ("{}Elbow", "{}Wrist"), {"pro_sup_{}": _Y}),
)
_MARKERS = (
    OpenSimMarker("{}ASI", "pelvis", (0.01, 0.018, 0.125), 4),
    OpenSimMarker("{}PSI", "pelvis", (-0.17, 0.035, 0.045), 4),
    OpenSimMarker("{}Hip", "pelvis", (-0.056, -0.078, 0.077), 4),
    OpenSimMarker("{}Knee", "femur_{}", (0, -0.408, 0), 4, is_joint_center=True),
    OpenSimMarker("{}LFC", "femur_{}", (0, -0.408, 0.05)),
    OpenSimMarker("{}MFC", "femur_{}", (0, -0.408, -0.05)),
    OpenSimMarker("{}Ankle", "tibia_{}", (-0.01, -0.4, 0), 4, is_joint_center=True),
    OpenSimMarker("{}LMAL", "tibia_{}", (-0.01, -0.4, 0.035)),
    OpenSimMarker("{}MMAL", "tibia_{}", (-0.01, -0.4, -0.035)),
    OpenSimMarker("{}Heel", "calcn_{}", (-0.01, 0.01, 0), 4),
    OpenSimMarker("{}BigToe", "calcn_{}", (0.245, 0, -0.01), 4),
    OpenSimMarker("{}SmallToe", "calcn_{}", (0.17, 0, 0.05), 2),
    OpenSimMarker("C7", "torso", (-0.07, 0.45, 0), 2),
    OpenSimMarker("CLAV", "torso", (0.05, 0.38, 0), 2),
    OpenSimMarker("{}ACR", "torso", (0, 0.42, 0.17)),
    OpenSimMarker("{}Shoulder", "torso", (0.003, 0.372, 0.17), 2, is_joint_center=True),
    OpenSimMarker("{}Elbow", "humerus_{}", (0, -0.286, 0), 2, is_joint_center=True),
    OpenSimMarker("{}LEL", "humerus_{}", (0, -0.286, 0.035)),
    OpenSimMarker("{}MEL", "humerus_{}", (0, -0.286, -0.035)),
    OpenSimMarker("{}Wrist", "radius_{}", (0, -0.25, 0), 2, is_joint_center=True),
    OpenSimMarker("{}FAradius", "radius_{}", (0, -0.25, 0.028)),
    OpenSimMarker("{}FAulna", "radius_{}", (0, -0.25, -0.028)),
)
# fmt: on

STATIC_ZERO_COORDINATES = (
    *("pelvis_tilt", "pelvis_list", "lumbar_extension", "lumbar_bending", "lumbar_rotation"),
    *(f"{name}_{side}" for name in ("ankle_angle", "subtalar_angle") for side in "rl"),
)
"""The static trial defines the zero of these, whatever the markers' initial locations are."""


def list_segments() -> Iterator[OpenSimSegment]:
    """Yield the segments of both sides, each after its parent."""
    for segment in _SEGMENTS:
        for side, sign in _get_sides(segment.name):
            first_marker, second_marker = (
                name.format(side.upper()) for name in segment.scale_markers
            )
            yield OpenSimSegment(
                segment.name.format(side),
                segment.parent.format(side),
                _mirror_point(segment.origin, sign),
                segment.mass_kg,
                _mirror_point(segment.center, sign),
                (first_marker, second_marker),
                {
                    name.format(side): (sign * x, sign * y, z)
                    for name, (x, y, z) in segment.rotations.items()
                },
            )


def list_markers() -> Iterator[OpenSimMarker]:
    """Yield the markers of both sides."""
    for marker in _MARKERS:
        for side, sign in _get_sides(marker.name):
            yield replace(
                marker,
                name=marker.name.format(side.upper()),
                body=marker.body.format(side),
                location=_mirror_point(marker.location, sign),
            )


def _get_sides(name: str) -> list[tuple[str, int]]:
    return [("r", 1), ("l", -1)] if "{}" in name else [("", 1)]


def _mirror_point(point: _Vector, sign: int) -> _Vector:
    return point[0], point[1], sign * point[2]
