"""Detection and correction of one camera or device that has moved since the calibration.

Every camera may have a small pose error, as in any calibration. Each hypothesis additionally frees
one camera or device. It is accepted if it lowers the chi-square substantially, also on data that it
was not fitted to, and the displacement exceeds what a biased detector could cause. It is certain if
no other hypothesis fits as well.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from calibration.solver.twists import (
    CameraNames,
    ConsistencyTerm,
    LinearizedResiduals,
    apply_twist,
)
from calibration.validation.residuals import DepthConsistency, KeypointConsistency
from polarrig.geometry.camera import Rig
from polarrig.geometry.transforms import transform_points
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray

MIN_CHI_SQUARE_GAIN = 15.0
"""The required improvement over the hypothesis that nothing has moved."""
ALTERNATIVE_GAIN_FRACTION = 0.7
"""A hypothesis with this fraction of the best one's gain cannot be ruled out."""
PARTIAL_DEVICE_PENALTY = 8.0
"""The chi-square penalty for moving one camera of a device without the other."""
MIN_POSE_CHANGE = {"depth": (0.3, 0.015), "color": (0.55, 0.025), "polarization": (0.55, 0.025)}
"""In degrees, and in metres at the subject. Sensor or detector bias can cause smaller changes."""
MIN_HELD_OUT_GAIN = 6.0
"""The required decrease of the chi-square on each half of the data, by a fit to the other half."""
POSE_TOLERANCE = (2.0, 0.1)
"""In degrees, and in metres at the subject. Valid calibrations of ordinary cameras reach this."""
RGBD_POSE_TOLERANCE = (0.55, 0.035)
"""The same for the devices of an RGB-D rig. The body fit solves for errors up to this size."""

_MAX_LINEARIZATIONS = 6
_TWIST_TOLERANCE = 1e-3
_MAX_REDUCED_CHI_SQUARE = 1.5
_MAX_HYPOTHESIS_COUNT = 10
"""Only the most promising ones get a robust fit, whose cost grows with the number of cameras."""
_MAX_GROUP_SIZE = 7
"""Keypoints are compared within groups of cameras, since a group's cost is cubic in its size."""
_IS_LEG_JOINT = np.array([joint.name.endswith(("HIP", "KNEE", "ANKLE")) for joint in Keypoint])


@dataclass(frozen=True, eq=False)
class CameraDisplacement:
    """The estimated displacement of one camera, or of the cameras of one device."""

    cameras: CameraNames
    rotation_deg: float
    shift_m: float
    """The resulting displacement of the capture volume's center."""
    rig: Rig
    """The rig with the corrected poses."""
    alternative_hypotheses: tuple[CameraNames, ...]
    """Other cameras whose displacement would explain the take about as well."""
    is_certain: bool
    """Whether there is no alternative, and the corrected rig is as consistent as a valid one."""
    is_tolerable: bool
    """Whether it is within the pose tolerance of this kind of rig."""


def find_move(
    rig: Rig, keypoints: Mapping[str, FloatArray], depths_m: Mapping[str, FloatArray] | None = None
) -> CameraDisplacement | None:
    """Find the camera or device whose displacement best explains a take's inconsistency.

    Args:
        rig: The calibration to test.
        keypoints: The subject's pixels and confidences by camera name, shape
            (frames, 25, 3).
        depths_m: Full depth images by camera name, shape (frames, height, width), with 0 for
            invalid pixels. Eight frames are enough.

    Returns:
        The displacement, or None if the take shows none or has too few cameras to compare.
    """
    observations = _Observations(keypoints, depths_m or {})
    terms, observed_cameras = observations.build_terms(rig), observations.camera_names
    if not terms:
        return None
    problem = LinearizedResiduals.from_rig(rig, terms, observed_cameras)
    if (null_chi_square := problem.compute_chi_square()) < MIN_CHI_SQUARE_GAIN:
        return None
    penalties = _list_hypotheses(rig, observed_cameras)
    ranked = sorted(penalties, key=lambda each: penalties[each] - problem.estimate_gain(each))
    gains = {
        hypothesis: null_chi_square - problem.compute_chi_square(hypothesis) - penalty
        for hypothesis, penalty in penalties.items()
        if hypothesis in ranked[:_MAX_HYPOTHESIS_COUNT]
    }
    best = max(gains, key=gains.__getitem__)
    if gains[best] < MIN_CHI_SQUARE_GAIN:
        return None

    corrected, reduced_chi_square = _correct_poses(problem, terms, best)
    pose_change = measure_pose_change(rig, corrected, best[0])
    thresholds = [MIN_POSE_CHANGE[rig[name].kind] for name in best if name in observed_cameras]
    if np.less(pose_change, thresholds).all():
        return None
    alternatives = tuple(
        hypothesis
        for hypothesis, gain in gains.items()
        if set(hypothesis).isdisjoint(best) and gain > ALTERNATIVE_GAIN_FRACTION * gains[best]
    )
    is_certain = bool(not alternatives and reduced_chi_square < _MAX_REDUCED_CHI_SQUARE)
    tolerance = POSE_TOLERANCE if len(observations.depths_m) < 2 else RGBD_POSE_TOLERANCE
    is_tolerable = np.less(pose_change, tolerance).all()
    if is_tolerable and not is_certain:
        return None
    if not all(_cross_validate(rig, best, *fold) for fold in observations.list_folds()):
        return None
    return CameraDisplacement(
        best, *pose_change, corrected, alternatives, is_certain, bool(is_tolerable)
    )


def _correct_poses(
    problem: LinearizedResiduals, terms: Sequence[ConsistencyTerm], camera_names: CameraNames
) -> tuple[Rig, float]:
    """Return the rig with the cameras' common twist corrected, and its reduced chi-square."""
    rig, twist = problem.rig, np.zeros(6)
    for _ in range(_MAX_LINEARIZATIONS):
        previous_twist = twist
        twist, chi_square = problem.fit_twist(camera_names, twist)
        corrected = apply_twist(rig, camera_names, twist)
        if np.abs(twist - previous_twist).max() < _TWIST_TOLERANCE:
            break
        problem = LinearizedResiduals.from_rig(corrected, terms, problem.camera_names)
    return corrected, chi_square / max(problem.total_weight, 1)


def _cross_validate(
    rig: Rig, camera_names: CameraNames, training: _Observations, held_out: _Observations
) -> bool:
    """Return whether a twist that is fitted to `training` lowers the error of `held_out`."""
    training_terms, held_out_terms = training.build_terms(rig), held_out.build_terms(rig)
    problem = LinearizedResiduals.from_rig(rig, training_terms, training.camera_names)
    corrected, _ = _correct_poses(problem, training_terms, camera_names)
    before, after = (
        LinearizedResiduals.from_rig(candidate, held_out_terms, held_out.camera_names)
        for candidate in (rig, corrected)
    )
    return before.compute_chi_square() - after.compute_chi_square() > MIN_HELD_OUT_GAIN


def measure_pose_change(before: Rig, after: Rig, camera_name: str) -> tuple[float, float]:
    """Compare one camera's pose in two rigs.

    Returns:
        The rotation in degrees, and the displacement in metres of the capture volume's center in
        the camera's frame.
    """
    new_from_old = after[camera_name].camera_from_world @ before[camera_name].world_from_camera
    center = transform_points(before[camera_name].camera_from_world, before.volume_center)
    rotation_deg = np.degrees(np.linalg.norm(cv2.Rodrigues(new_from_old[:3, :3])[0]))
    shift_m = np.linalg.norm(transform_points(new_from_old, center) - center)
    return float(rotation_deg), float(shift_m)


def _list_hypotheses(rig: Rig, camera_names: Sequence[str]) -> dict[CameraNames, float]:
    """Return each device and each single camera, with its chi-square penalty."""
    penalties: dict[CameraNames, float] = {}
    for name in camera_names:
        paired = rig.find_paired_camera(rig[name])
        penalties[name,] = PARTIAL_DEVICE_PENALTY if paired else 0
        if paired:
            penalties[tuple(sorted((name, paired.name)))] = 0
    return penalties


@dataclass(frozen=True, eq=False)
class _Observations:
    """The arguments of `find_move`, or a subset of them."""

    keypoints: Mapping[str, FloatArray]
    depths_m: Mapping[str, FloatArray]

    @property
    def camera_names(self) -> list[str]:
        """The cameras whose data can be compared with another camera's."""
        return [name for data in (self.keypoints, self.depths_m) if len(data) > 1 for name in data]

    def build_terms(self, rig: Rig) -> list[ConsistencyTerm]:
        views, terms = list(self.keypoints.items()), list[ConsistencyTerm]()
        group_count = -(-len(views) // _MAX_GROUP_SIZE) if len(views) > 1 else 0
        # Interleaved, because cameras with consecutive names have the least parallax.
        terms += [KeypointConsistency(rig, dict(views[i::group_count])) for i in range(group_count)]
        if len(self.depths_m) > 1:
            terms.append(DepthConsistency(rig, self.depths_m))
        return terms

    def list_folds(self) -> list[tuple[_Observations, _Observations]]:
        """Return disjoint pairs of training and held-out observations.

        A detector's error persists over time and between adjacent joints, so the keypoints are
        split into the upper and the lower body. The depth images are split by time.
        """
        upper, lower = (
            _Observations(
                {name: values * joint_mask[:, None] for name, values in self.keypoints.items()},
                {
                    name: np.array_split(images, 2)[half]
                    for name, images in self.depths_m.items()
                    if len(images) > 1
                },
            )
            for half, joint_mask in enumerate((~_IS_LEG_JOINT, _IS_LEG_JOINT))
        )
        return [(upper, lower), (lower, upper)]
