"""The cross-validated errors of a calibration from people, and the limits that they must meet."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibration.people.bundle import KeypointObservations, adjust_keypoint_bundle
from calibration.people.cross_validation import align_cameras, split_by_limb, split_by_time
from calibration.people.initialization import FREE_POSE_PRIOR
from calibration.validation.jackknife import compute_jackknife_errors
from polarrig.geometry.camera import Camera
from polarrig.utils.arrays import FloatArray, compute_finite_median

MAX_KEYPOINT_ERROR_MM = 32.0
MAX_JOINT_STANDARD_ERROR_MM = 25.0
MAX_POSITION_ERROR_PER_RANGE = 0.1


@dataclass(frozen=True, eq=False)
class PeopleCalibrationReport:
    """The errors in millimetres. Without depth, they are of keypoints that were held out."""

    cameras: Sequence[Camera]
    keypoint_errors_mm: FloatArray
    """By camera, the median disagreement between the rays through a held-out joint."""
    position_standard_errors_mm: FloatArray
    """By camera, relative to the person."""
    ranges_m: FloatArray
    """By camera, the distance to the person."""
    joint_standard_error_mm: float
    """How far the poses' uncertainty moves a joint, apart from the world's frame and scale."""
    time_offsets_s: FloatArray
    """By camera, the seconds that were added to its timestamps."""

    @property
    def failures(self) -> list[str]:
        """A message for each limit that is exceeded. A NaN value fails its check."""
        failures = []
        for camera, error_mm in zip(self.cameras, self.keypoint_errors_mm, strict=True):
            if not error_mm <= MAX_KEYPOINT_ERROR_MM:
                failures.append(
                    f"{camera.name} has a held-out error of {error_mm:.0f} mm; the limit is "
                    f"{MAX_KEYPOINT_ERROR_MM:g} mm. Check that --intrinsics belongs to its lens, "
                    "and that it stood still."
                )
        limits_mm = 1000 * MAX_POSITION_ERROR_PER_RANGE * self.ranges_m
        worst = int(np.argmax(self.position_standard_errors_mm / limits_mm))
        if not (
            self.joint_standard_error_mm <= MAX_JOINT_STANDARD_ERROR_MM
            and self.position_standard_errors_mm[worst] <= limits_mm[worst]
        ):
            failures.append(
                "The motion does not determine the poses. The standard error is "
                f"{self.joint_standard_error_mm:.0f} mm for a joint and "
                f"{self.position_standard_errors_mm[worst]:.0f} mm for the position of "
                f"{self.cameras[worst].name}; the limits are {MAX_JOINT_STANDARD_ERROR_MM:g} and "
                f"{limits_mm[worst]:.0f} mm. Record a person who walks all over the volume, turns "
                "and raises their arms, or add a camera."
            )
        return failures

    def format_table(self) -> str:
        """Return a table of the cameras, and a line about the joints."""
        width = max(len("camera"), *(len(camera.name) for camera in self.cameras))
        lines = [f"{'camera':{width}}  height m  range m  offset s  error mm  position ±mm"]
        lines += [
            f"{camera.name:{width}}  {camera.position[2]:8.2f}  {self.ranges_m[index]:7.2f}  "
            f"{self.time_offsets_s[index]:+8.3f}  {self.keypoint_errors_mm[index]:8.1f}  "
            f"{self.position_standard_errors_mm[index]:12.0f}"
            for index, camera in enumerate(self.cameras)
        ]
        lines.append(
            f"Standard error of a joint from the poses: {self.joint_standard_error_mm:.1f} mm."
        )
        return "\n".join(lines)


def cross_validate_poses(
    observations: KeypointObservations, cameras: Sequence[Camera], time_offsets_s: FloatArray
) -> PeopleCalibrationReport:
    """Solve the poses without each block of time and each limb, and report the worse of the two."""
    joints, errors_mm = observations.triangulate_joints(cameras), []
    position_errors_mm, joint_errors_mm = [], []
    for masks in (split_by_time(observations), split_by_limb(observations)):
        rigs, held_out_m = [], np.full(joints.shape[:2], np.nan)
        for mask in masks:
            training = observations.select_keypoints(~mask)
            solved = adjust_keypoint_bundle(training, cameras, FREE_POSE_PRIOR).cameras
            rigs.append(align_cameras(observations, solved, cameras, estimate_scale=True))
            held_out_m = np.where(mask, observations.compute_errors_m(rigs[-1]), held_out_m)
        errors_mm.append(_compute_view_errors_mm(observations, held_out_m))
        positions = np.array([[camera.position for camera in rig] for rig in rigs])
        position_errors_mm.append(_compute_standard_errors_mm(positions))
        fold_joints = np.array([observations.triangulate_joints(rig) for rig in rigs])
        joint_errors_mm.append(compute_finite_median(_compute_standard_errors_mm(fold_joints)))
    return PeopleCalibrationReport(
        cameras,
        keypoint_errors_mm=np.max(errors_mm, axis=0),
        position_standard_errors_mm=np.max(position_errors_mm, axis=0),
        ranges_m=_measure_ranges_m(cameras, joints),
        joint_standard_error_mm=float(np.max(joint_errors_mm)),
        time_offsets_s=time_offsets_s,
    )


def evaluate_sampled_poses(
    observations: KeypointObservations,
    cameras: Sequence[Camera],
    samples: Sequence[Sequence[Camera]],
    time_offsets_s: FloatArray,
) -> PeopleCalibrationReport:
    """Report on poses that depth has determined, from `samples` of their errors' distribution."""
    rigs = [align_cameras(observations, sample, cameras) for sample in samples]
    positions = np.array([[camera.position for camera in rig] for rig in rigs])
    joints = np.array([observations.triangulate_joints(rig) for rig in rigs])
    position_errors_mm, joint_errors_mm = (
        1000 * np.linalg.norm(points.std(axis=0), axis=-1) for points in (positions, joints)
    )
    errors_m = observations.compute_errors_m(cameras)
    return PeopleCalibrationReport(
        cameras,
        keypoint_errors_mm=_compute_view_errors_mm(observations, errors_m),
        position_standard_errors_mm=position_errors_mm,
        ranges_m=_measure_ranges_m(cameras, observations.triangulate_joints(cameras)),
        joint_standard_error_mm=float(compute_finite_median(joint_errors_mm)),
        time_offsets_s=time_offsets_s,
    )


def _compute_view_errors_mm(observations: KeypointObservations, errors_m: FloatArray) -> FloatArray:
    """Return each camera's median of `errors_m`, shape (rows, joints), over what it detected."""
    is_visible = np.isfinite(observations.coordinates[..., 0])
    view_errors_m = np.where(is_visible, errors_m[:, None], np.nan)
    return 1000 * compute_finite_median(view_errors_m, axis=(0, 2))


def _measure_ranges_m(cameras: Sequence[Camera], joints: FloatArray) -> FloatArray:
    center = compute_finite_median(joints, axis=(0, 1))
    return np.linalg.norm([camera.position - center for camera in cameras], axis=1)


def _compute_standard_errors_mm(points: FloatArray) -> FloatArray:
    """Return the jackknife errors (...) of positions in metres, shape (folds, ..., 3)."""
    return 1000 * np.linalg.norm(compute_jackknife_errors(points), axis=-1)
