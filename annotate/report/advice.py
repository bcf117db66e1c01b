"""The likely reason and the remedy for each cause of a flag or a discard."""

from dataclasses import dataclass

from annotate.labels import DiscardReason
from annotate.quality.scoring import CHECKS, find_dominant_checks
from polarrig.utils.arrays import FloatArray


@dataclass(frozen=True)
class Advice:
    """What a user should know about one cause."""

    likely_reason: str
    remedy: str
    description: str = ""
    """What the check measures. It is empty for a discard."""

    def __str__(self) -> str:
        return f"Likely reason: {self.likely_reason}. What to do: {self.remedy}."


CHECK_ADVICE = {
    "polar_gain": Advice(
        "the Kinects' clocks or calibration are off together, or the polarization camera has moved",
        "reject a short run of frames; if most frames are affected, calibrate again",
        "how much better the body would match the polarization image elsewhere, as a gain in "
        "correlation. No fit uses that image.",
    ),
    "cloud_miss_m": Advice(
        "the Kinects interfere with each other, or one has moved",
        "in review, mute the Kinect whose cloud is off the body; if that persists, calibrate again",
        "from the depth points to the clothed body.",
    ),
    "part_cloud_miss_m": Advice(
        "a limb is misplaced, or a prop or loose clothing is next to it",
        "in review, drag the joint into its cloud, or accept the frame if the label is right",
        "the same, on the worst of ten parts of the body.",
    ),
    "lacking_share": Advice(
        "a limb is hidden, out of view or far from its label",
        "in review, drag its joint if a view shows it, and otherwise reject the frame",
        "the fraction of the required depth points that the least visible part lacks.",
    ),
    "reprojection_m": Advice(
        "the images are blurred, or the views disagree",
        "in review, mute the view with the largest error; if that persists, calibrate again",
        "from the body to each view's detected joints, at the subject. The headline gives it in "
        "pixels.",
    ),
    "part_reprojection_m": Advice(
        "a limb is hidden, or was detected in the wrong position",
        "in review, drag its joint, or mute the view in which the detection is wrong",
        "the same, on the worst part.",
    ),
    "gated_share": Advice(
        "the Kinects lost track of the subject, as they do from behind or near the floor",
        "accept the frame if the label matches the images, and otherwise reject it",
        "how many of the Kinects' joints disagreed with the colour images.",
    ),
    "jitter_m": Advice(
        "the pose flips between frames, often by exchanging left and right",
        "play the motion in review, and correct or reject the frames that jump",
        "the joints' distance from their trajectory through the neighboring frames.",
    ),
    "skew_m": Advice(
        "the motion is too fast for cameras that are not exposed together",
        "reject frames in which a limb misses its images; record the motion more slowly",
        "how far the body moves between the cameras' exposures of one frame.",
    ),
    "hidden_sigma_m": Advice(
        "furniture or the body itself covers the limb, so the label only guesses its pose",
        "clear the view or add a camera; accept the frame only if that limb does not matter",
        "the uncertainty of the least certain main joint that no view shows.",
    ),
    "joint_sigma_m": Advice(
        "only one view shows the limb, or the cameras that show it face each other",
        "in review, drag its joint; for later takes, add a camera at a right angle to the others",
        "the uncertainty of the least certain main joint that some view shows, from the rays' "
        "angles, their confidences and the depth points.",
    ),
    "color_reprojection_m": Advice(
        "the views disagree, and no depth shows which is right",
        "in review, mute the view with the largest error; if that persists, calibrate again",
        "the reprojection error, with a lower limit for frames without depth.",
    ),
    "color_part_reprojection_m": Advice(
        "the views disagree about a limb",
        "in review, mute the view in which the detection is wrong, or drag the joint",
        "the worst part's reprojection error, with a lower limit for frames without depth.",
    ),
    "reprojection_rise": Advice(
        "a camera was late, moved or blurred for a while, or the detector failed in it",
        "in review, mute the view with the largest error, or reject the run of frames",
        "how far the worst view's reprojection error exceeds its usual one in this take, in frames "
        "without depth.",
    ),
    "polar_drop": Advice(
        "the Kinects were late or displaced for a while",
        "reject the run of frames",
        "how much of its usual correlation with the polarization image the label has lost, in "
        "frames where it would match better elsewhere.",
    ),
    "shape_excess_sd": Advice(
        "the subject wears a coat or carries something, or the body model does not cover them",
        "record a take in close-fitting clothes, or pass another model as --body-model",
        "the distance of the subject's betas from the mean shape at that height, beyond 5 standard "
        "deviations.",
    ),
    "proximity_m": Advice(
        "two people embrace, and the detector may have mixed their bodies",
        "look at the frames in review; or import keypoints of a detector for crowds",
        "by how much another person's pelvis is, or was last seen, closer than 1 m.",
    ),
}
"""By `QualityCheck.measure`."""

DISCARD_ADVICE = {
    DiscardReason.NO_SUBJECT.value: Advice(
        "the subject was outside the views, or too small or dark in them",
        "nothing if the scene was empty; otherwise improve the light or the cameras' coverage",
    ),
    DiscardReason.MISSING_JOINTS.value: Advice(
        "much of the body was hidden or outside the images",
        "keep the whole body in at least two views",
    ),
    DiscardReason.POOR_FIT.value: Advice(
        "a camera has moved, or the views followed different people",
        "in review, mute the view that disagrees; if most frames are affected, calibrate again",
    ),
}
"""By the value of a `DiscardReason`. A rejection in review needs no advice."""


def get_advice(record: FloatArray) -> Advice | None:
    """Return the advice on the check that determines the score of one `Labels.evidence` record."""
    return CHECK_ADVICE.get(CHECKS[int(find_dominant_checks(record))].measure)
