"""The world's scale from a person's height, and its axes from the floor that they stand on."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares

from calibration.solver.world_frame import build_floor_frame
from fitting.fitter import BodyFitter
from fitting.model.clothed_body import ClothedBody
from fitting.model.markers import MARKER_SETS, load_default_shifts
from fitting.model_files import load_body_model
from fitting.observations import JointTrack, Observations
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, scale_cameras, transform_cameras
from polarrig.geometry.transforms import invert_transform, normalize_vectors
from polarrig.geometry.vertical import estimate_up
from polarrig.settings.annotate import AnnotateSettings
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import FloatArray, compute_finite_median

_MIN_FRAME_COUNT = 5
_JOINT_SIGMA_M = 0.02
_CONTACT_SIGMA_M = 0.015
_TILT_SIGMA_RAD = np.radians(2)
"""The error of an up direction that comes from the person's balance."""
_INDEPENDENT_CONTACT_COUNT = 10
_CHAIN = ("ANKLE", "KNEE", "HIP", "SHOULDER", "EAR")
"""The joints from the feet to the head. An error of an inner one cancels in the total length."""
_CHAIN_JOINTS = np.array([[Keypoint[f"{s}_{name}"] for s in ("LEFT", "RIGHT")] for name in _CHAIN])


def align_cameras_to_floor(
    cameras: Sequence[Camera], joints: FloatArray, height_m: float, detector: str
) -> tuple[Camera, ...]:
    """Return the cameras in metres, with z up and the origin on the floor below the person.

    Args:
        cameras: Poses in any world.
        joints: The person's BODY_25 joints in that world, shape (frames, 25, 3), or NaN.
        height_m: Their standing height.
        detector: The joints' source, a key of `MARKER_SETS`.

    Raises:
        PolarrigError: Too few frames show the person from the ankles to the shoulders.
    """
    joints = joints[np.isfinite(joints[:, _CHAIN_JOINTS[:-1]]).all(axis=(1, 2, 3))]
    if len(joints) < _MIN_FRAME_COUNT:
        raise PolarrigError(
            f"Only {len(joints)} of the sampled frames show the person from the ankles to the "
            f"shoulders in two cameras; expected at least {_MIN_FRAME_COUNT}. The scale and the "
            "floor need them, so record again with the whole body in view."
        )
    body = ClothedBody.from_mean_shape(load_body_model())
    markers = MARKER_SETS[detector].with_shifts(load_default_shifts(detector))
    rest_pose = body.shaped_body.with_pose(np.zeros((1, 24, 3)), np.zeros((1, 3)))
    lengths = _measure_segment_lengths(joints)
    model_lengths_m = _measure_segment_lengths(markers.skinned_points.compute_positions(rest_pose))
    # The body is fitted in a world in which the person has the model's size.
    scale = model_lengths_m[np.isfinite(lengths)].sum() / np.nansum(lengths)
    cameras, joints = scale_cameras(cameras, scale), scale * joints
    track = JointTrack(detector, joints, np.full(joints.shape[:2], _JOINT_SIGMA_M))
    settings = AnnotateSettings(smoothing=False, exposure_times=False)
    motion = BodyFitter(body, {detector: markers}, settings).fit_joints(
        Observations(np.arange(len(joints), dtype=float), (track,))
    )
    posed = body.shaped_body.with_pose(motion.poses, motion.translations)
    floor = _fit_floor(posed.vertices, estimate_up(posed.joints, cameras))
    old_from_new = build_floor_frame(floor, posed.joints[:, 0].mean(axis=0), cameras[0])
    cameras = transform_cameras(cameras, invert_transform(old_from_new))
    return scale_cameras(cameras, height_m / np.ptp(body.shaped_body.vertices[:, 1]))


def _measure_segment_lengths(joints: FloatArray) -> FloatArray:
    """Return the median length of each segment of `_CHAIN`, or NaN if it is never visible."""
    segments = np.diff(joints[:, _CHAIN_JOINTS], axis=1)
    legs = np.linalg.norm(segments[:, :2], axis=-1).mean(axis=2)
    trunk_and_neck = np.linalg.norm(segments[:, 2:].mean(axis=2), axis=-1)
    return compute_finite_median(np.c_[legs, trunk_and_neck], axis=0)


def _fit_floor(vertices: FloatArray, up: FloatArray) -> FloatArray:
    """Fit the plane, as in `Rig.floor`, to each frame's lowest vertex, with `up` as a prior."""
    contacts = vertices[np.arange(len(vertices)), (vertices @ up).argmin(axis=1)]
    center, tangents = np.median(contacts, axis=0), np.linalg.svd(up[None])[2][1:]
    weight = min(1, _INDEPENDENT_CONTACT_COUNT / len(contacts))

    def compute_residuals(parameters: FloatArray) -> FloatArray:
        heights_m = (contacts - center) @ (up + parameters[:2] @ tangents) + parameters[2]
        costs = weight * np.log1p(np.square(heights_m / _CONTACT_SIGMA_M))
        return np.r_[np.sign(heights_m) * np.sqrt(costs), parameters[:2] / _TILT_SIGMA_RAD]

    parameters = least_squares(compute_residuals, np.zeros(3)).x
    normal = normalize_vectors(up + parameters[:2] @ tangents)
    return np.r_[normal, parameters[2] - normal @ center]
