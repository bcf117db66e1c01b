"""Each frame's quality score and its cause, from measurements that need no ground truth.

Each check divides one measure by its limit, and the score is the largest of these ratios. A frame
is flagged if its score is at least `FLAG_THRESHOLD`.
"""

from dataclasses import dataclass

import numpy as np

from polarrig.skeleton import SmplJoint
from polarrig.utils.arrays import FloatArray, IntArray

FLAG_THRESHOLD = 1

_LIMB_BONES = {
    "upper arm": ("SHOULDER",),
    "forearm": ("ELBOW", "WRIST", "HAND"),
    "thigh": ("HIP",),
    "lower leg": ("KNEE", "ANKLE", "FOOT"),
}
BODY_PARTS = {
    "torso": [joint for joint in SmplJoint if joint.body_part in ("PELVIS", "SPINE", "COLLAR")],
    "head": [SmplJoint.NECK, SmplJoint.HEAD],
} | {
    f"{side.lower()} {part}": [SmplJoint[f"{side}_{bone}"] for bone in bones]
    for side in ("LEFT", "RIGHT")
    for part, bones in _LIMB_BONES.items()
}
"""The bones in each part of the body."""

MEASURES = np.dtype(
    [
        (name, np.float32)
        for name in (
            "missing_images",  # The number of absent or corrupt color and depth images.
            "missing_joints",  # The number of unobserved joints among the 14 main ones.
            "gated_share",  # The fraction of the Kinects' main joints that gating rejected.
            "joint_miss_m",  # The median distance from the fitted to the observed joints.
            "reprojection_px",  # The median reprojection error of the joints over all views.
            "reprojection_m",  # The reprojection error as a distance at the subject.
            "part_reprojection_m",  # The mean of that distance over the worst body part.
            "reprojection_part",  # The index of that part in `BODY_PARTS`.
            "cloud_miss_m",  # The median distance from the point cloud to the clothed body.
            "part_cloud_miss_m",  # The lower quartile of that distance over the worst body part.
            "cloud_part",  # The index of that part.
            "lacking_share",  # The fraction of required depth points that the sparsest part lacks.
            "lacking_part",  # The index of that part.
            "jitter_m",  # The joints' mean distance from their interpolation between neighbors.
            "skew_m",  # The joints' displacement from the frame's time to its furthest exposure.
            "polar_miss_m",  # The three fields of `polar_check.PolarizationAlignment`.
            "polar_gain",
            "polar_agreement",
            "joint_sigma_m",  # The largest uncertainty of a main joint that some view shows.
            "sigma_part",  # The index of its part.
            "hidden_sigma_m",  # The largest uncertainty of a main joint that no view shows.
            "hidden_part",  # The index of its part.
            "color_reprojection_m",  # `reprojection_m`, in a frame without depth.
            "color_part_reprojection_m",  # `part_reprojection_m`, in a frame without depth.
            "reprojection_rise",  # From `compute_residual_rise`, in a frame without depth.
            "polar_drop",  # The fraction of the take's usual `polar_agreement` that is lost.
            "shape_excess_sd",  # The distance of the betas beyond the usual range.
            "proximity_m",  # From `measure_proximity_m`, if a network detected several people.
        )
    ]
)
"""The record type of `Labels.evidence`. A measure that could not be computed is NaN."""


@dataclass(frozen=True)
class QualityCheck:
    """An upper limit on one field of `MEASURES`."""

    name: str
    measure: str
    limit: float
    message_template: str
    """Describes a high value, with the optional fields {value}, {part} and {polar_offset}."""
    part_measure: str | None = None
    """The measure that holds the index of the body part in which this measure was worst."""
    uses_depth: bool = False
    """Whether the measure compares the body with the depth cameras' points."""

    def format_value(self, value: float) -> str:
        """Format a value of the measure in the unit that its name ends with, or else in percent.

        NaN gives an empty string.
        """
        if not np.isfinite(value):
            return ""
        if self.measure.endswith("_sd"):
            return f"{value:.1f} SD"
        return f"{1000 * value:.0f} mm" if self.measure.endswith("_m") else f"{value:.0%}"


MAX_PROXIMITY_M = 0.4
_MAX_JOINT_SIGMA_M = 0.068

# The limits were tuned on simulated takes of the training clips and on the real test take, to flag
# mean errors above 40 mm and none below 15 mm.
CHECKS = (
    QualityCheck(
        "polarization view",
        "polar_gain",
        0.21,
        "The polarization camera sees the body {polar_offset} from the label.",
    ),
    QualityCheck(
        "cloud distance",
        "cloud_miss_m",
        0.014,
        "The cloud is {value} from the body.",
        uses_depth=True,
    ),
    QualityCheck(
        "cloud, worst part",
        "part_cloud_miss_m",
        0.03,
        "The cloud is {value} from the {part}.",
        "cloud_part",
        uses_depth=True,
    ),
    QualityCheck(
        "part without depth",
        "lacking_share",
        0.9,
        "Few or no depth points constrain the {part}.",
        "lacking_part",
        uses_depth=True,
    ),
    QualityCheck(
        "reprojection", "reprojection_m", 0.06, "The body is {value} from the detected joints."
    ),
    QualityCheck(
        "reprojection, worst part",
        "part_reprojection_m",
        0.14,
        "The {part} is {value} or more from the detected joints.",
        "reprojection_part",
    ),
    QualityCheck(
        "gated joints", "gated_share", 0.5, "Gating rejected {value} of the Kinects' joints."
    ),
    QualityCheck("jitter", "jitter_m", 0.1, "The joints are {value} from their trajectory."),
    QualityCheck("skew", "skew_m", 0.12, "The body moves {value} between this frame's exposures."),
    QualityCheck(
        "hidden limb",
        "hidden_sigma_m",
        _MAX_JOINT_SIGMA_M,
        "The {part} is hidden in every view, so its position is uncertain by {value}.",
        "hidden_part",
    ),
    QualityCheck(
        "joint uncertainty",
        "joint_sigma_m",
        _MAX_JOINT_SIGMA_M,
        "The views that show the {part} leave its position uncertain by {value}.",
        "sigma_part",
    ),
    QualityCheck(
        "reprojection without depth",
        "color_reprojection_m",
        0.045,
        "No depth confirms the body, which is {value} from the detected joints.",
    ),
    QualityCheck(
        "reprojection without depth, worst part",
        "color_part_reprojection_m",
        0.08,
        "No depth confirms the {part}, which is {value} from the detected joints.",
        "reprojection_part",
    ),
    QualityCheck(
        "view disagreement",
        "reprojection_rise",
        0.55,
        "One view's joints are {value} further from the body than usual in this take.",
    ),
    QualityCheck(
        "polarization drop",
        "polar_drop",
        0.3,
        "The polarization image matches the label {value} less than usual in this take.",
    ),
    QualityCheck(
        "body shape",
        "shape_excess_sd",
        1.0,
        "The fitted shape is {value} beyond the usual range of the body model.",
    ),
    QualityCheck(
        "close contact",
        "proximity_m",
        MAX_PROXIMITY_M,
        "Another person is, or was last seen, {value} closer than 1 m.",
    ),
)


def add_missing_measures(evidence: FloatArray) -> FloatArray:
    """Convert an earlier release's records to `MEASURES`, with NaN for the measures they lack."""
    if evidence.dtype == MEASURES:
        return evidence
    converted = np.full(evidence.shape, np.nan, MEASURES)
    for name in set(MEASURES.names or ()) & set(evidence.dtype.names or ()):
        converted[name] = evidence[name]
    return converted


def compute_limit_ratios(evidence: FloatArray) -> FloatArray:
    """Return each measure over its limit, shape (frames, checks), with 0 where it is NaN."""
    evidence = add_missing_measures(evidence)
    ratios = [evidence[check.measure] / check.limit for check in CHECKS]
    return np.nan_to_num(np.stack(ratios, axis=-1))


def scores(evidence: FloatArray) -> FloatArray:
    """Return each frame's score. Higher is worse, and a score of 1 or more is flagged.

    Args:
        evidence: `Labels.evidence`, shape (frames,), with the dtype `MEASURES`.
    """
    return compute_limit_ratios(evidence).max(axis=-1)


def find_dominant_checks(evidence: FloatArray) -> IntArray:
    """Return, for each frame, the index in `CHECKS` of the check that determines its score."""
    return compute_limit_ratios(evidence).argmax(axis=-1)


def findings(record: FloatArray) -> list[str]:
    """Describe each check that one frame fails, worst first.

    If no check fails, the one that is closest to its limit is described.

    Args:
        record: One element of `Labels.evidence`.
    """
    ratios = compute_limit_ratios(record)
    count = max(1, (ratios >= FLAG_THRESHOLD).sum())
    checks = [CHECKS[index] for index in np.argsort(-ratios)[:count] if ratios[index]]
    return [
        check.message_template.format(
            value=check.format_value(float(record[check.measure])),
            part=check.part_measure and list(BODY_PARTS)[int(record[check.part_measure])],
            polar_offset=f"{1000 * record['polar_miss_m']:.0f} mm",
        )
        for check in checks
    ]
