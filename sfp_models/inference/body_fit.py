"""Refinement of stage 2's body against the detected keypoints, the mask and the normals.

Three hypotheses are fitted together, as the frames of one `Motion`: stage 2's body, its reflection
in depth, which has the same silhouette and faces the other way, and the detector's own 3D skeleton.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from fitting.fitter import BodyFitter
from fitting.model.body import JOINT_COUNT
from fitting.model.clothed_body import ClothedBody
from fitting.model.markers import MARKER_SETS, MarkerSet, load_default_shifts
from fitting.model.motion import Motion
from fitting.observations import (
    JointTrack,
    NormalObservations,
    Observations,
    OrientationObservations,
    RayObservations,
    SilhouetteContour,
)
from fitting.optimization.prior import mirror_poses
from fitting.optimization.shape import MEAN_CLOTHING_M
from fitting.optimization.solver import FitProblem, solve_motion
from fitting.terms.base import ResidualTerm, TermContext
from fitting.terms.joints import build_bone_direction_terms
from fitting.terms.registry import TermGroup, build_residual_terms
from polarrig.geometry.camera import Camera
from polarrig.geometry.transforms import normalize_vectors
from polarrig.settings.annotate import AnnotateSettings
from polarrig.skeleton import SmplJoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray
from sfp_models.inference.detection import DETECTOR_SOURCE, DetectedPerson
from sfp_models.inference.estimates import BodyEstimate, NormalEstimate

_NETWORK_SOURCE = "network"
_HYPOTHESIS_COUNT = 3
_NO_LAG = np.zeros(1)
_CONTOUR_BLUR_PX = 1.5
_START_ITERATION_COUNT = 4
_JOINT_ITERATION_COUNT = 3
_SURFACE_ITERATION_COUNT = 4

# These were tuned on simulated frames of the CMU training clips.
_KEYPOINT_SIGMA_M = 0.03
_BONE_SIGMA_M = 0.08
_MIN_NETWORK_SIGMA_M = 0.012
_DETECTOR_ERROR_M = 0.03
"""The distance from the keypoints beyond which the error is attributed to stage 2."""
_NETWORK_SIGMA_PER_ERROR = 1.0
_ORIENTATION_LEVER_M = 0.12
"""The ratio of the standard deviations of stage 2's joint positions and of its orientations."""
_NORMAL_SIGMA_RAD = 0.4
_PRIOR_WEIGHT = 0.5
_CONTOUR_POINT_COUNT = 250
_NORMAL_COUNT = 250
_OCCAM_WEIGHT, _NEUTRAL_SIGMA_M = 50, 0.06
"""A hypothesis that stage 2 constrains cannot fit the image's noise as a free one does. So its cost
gets this weight times the logarithm of stage 2's standard deviation relative to the neutral one."""


@dataclass(frozen=True, eq=False)
class KeypointRays:
    """A detected person's keypoints in the camera's frame."""

    rays: FloatArray
    """Unit vectors, shape (25, 3), NaN for a keypoint outside the image."""
    confidences: FloatArray
    """Shape (25,)."""
    depths_m: FloatArray
    """How far each keypoint is behind the hips, shape (25,)."""

    @classmethod
    def from_detection(cls, person: DetectedPerson, camera: Camera) -> Self:
        """Convert a detection in the image of `camera`."""
        pixels, confidences = person.keypoints[:, :2], person.keypoints[:, 2]
        rays = normalize_vectors(camera.compute_rays(pixels))
        return cls(np.where(confidences[:, None] > 0, rays, np.nan), confidences, person.depths_m)

    def compute_error_m(self, body: BodyEstimate) -> float:
        """Return the mean distance from `body`'s markers to their rays, weighted by confidence."""
        markers = get_marker_sets()[DETECTOR_SOURCE]
        distances_m = np.linalg.norm(np.cross(locate_keypoints(body), self.rays), axis=1)
        weights = self.confidences * markers.is_used
        return float(np.nansum(distances_m * weights) / max(weights.sum(), 1e-6))


def locate_keypoints(body: BodyEstimate) -> FloatArray:
    """Return the points of `body` that the detector's keypoints stand for, shape (25, 3)."""
    posed = body.posed_body.shaped.with_pose(body.pose[None], body.translation[None])
    return get_marker_sets()[DETECTOR_SOURCE].skinned_points.compute_positions(posed)[0]


@cache
def get_marker_sets() -> dict[str, MarkerSet]:
    """Return the joint definitions of the detector and of stage 2, by source."""
    smpl_joints = np.arange(JOINT_COUNT), np.zeros((JOINT_COUNT, 3)), np.ones(JOINT_COUNT, bool)
    shifts = load_default_shifts(DETECTOR_SOURCE)
    return {
        DETECTOR_SOURCE: MARKER_SETS[DETECTOR_SOURCE].with_shifts(shifts),
        _NETWORK_SOURCE: MarkerSet(SmplJoint, *smpl_joints),
    }


def refine_body(
    body: BodyEstimate, estimate: NormalEstimate, keypoints: KeypointRays
) -> BodyEstimate:
    """Fit the pose and translation of stage 2's `body` to one person. The betas are kept.

    Args:
        body: The initial estimate.
        estimate: The person's mask and normals. The mask must not be empty.
        keypoints: The person's detected keypoints.
    """
    fitter = BodyFitter(ClothedBody(body.model, body.betas, MEAN_CLOTHING_M), get_marker_sets())
    measured = _build_image_observations(body, estimate, keypoints)
    detector_terms = [
        *_build_terms(measured, TermGroup.JOINTS),
        *(
            replace(term, sigma_m=_BONE_SIGMA_M)
            for term in build_bone_direction_terms(_build_context(measured))
        ),
    ]
    surface_terms = _build_terms(measured, TermGroup.SURFACE)
    reflected_body = _reflect_in_depth(body)
    sigmas_m = np.array(
        [*(_estimate_sigma_m(item, keypoints) for item in (body, reflected_body)), _NEUTRAL_SIGMA_M]
    )
    regressed = _build_network_observations([body, reflected_body], sigmas_m)
    network_terms = _build_terms(regressed, TermGroup.JOINTS)

    def build_problem(terms: Sequence[ResidualTerm]) -> FitProblem:
        return FitProblem(fitter.clothed_body, terms, fitter.prior, _PRIOR_WEIGHT)

    start = fitter.initialize_pose(measured[np.array([0])])
    start_problem = build_problem(_build_terms(measured, TermGroup.ORIENTATION))
    start = solve_motion(start_problem, start, _START_ITERATION_COUNT)
    motion = Motion(
        measured.times_s,
        np.array([body.pose, reflected_body.pose, *start.poses]),
        np.array([body.translation, reflected_body.translation, *start.translations]),
    )
    joint_terms = detector_terms + network_terms
    motion = solve_motion(build_problem(joint_terms), motion, _JOINT_ITERATION_COUNT)
    problem = build_problem(joint_terms + surface_terms)
    motion = solve_motion(problem, motion, iterations=1)
    # Stage 2's terms are left out of the comparison, because the last hypothesis has none.
    all_hypotheses = np.arange(_HYPOTHESIS_COUNT)
    costs = build_problem(detector_terms + surface_terms).compute_costs(motion, all_hypotheses)
    best = (costs + _OCCAM_WEIGHT * np.log(sigmas_m / _NEUTRAL_SIGMA_M)).argmin(keepdims=True)
    motion = solve_motion(problem, motion[best], _SURFACE_ITERATION_COUNT, frames=best)
    return replace(body, pose=motion.poses[0], translation=motion.translations[0], rays=None)


def _build_context(observations: Observations) -> TermContext:
    return TermContext(observations, get_marker_sets(), AnnotateSettings())


def _build_terms(observations: Observations, group: TermGroup) -> list[ResidualTerm]:
    return build_residual_terms(group, _build_context(observations))


def _reflect_in_depth(body: BodyEstimate) -> BodyEstimate:
    """Reflect `body` along the line of sight to its pelvis, and exchange its left and right."""
    posed = body.posed_body
    view_direction = normalize_vectors(posed.joints[SmplJoint.PELVIS])
    reflection = np.eye(3) - 2 * np.outer(view_direction, view_direction)
    pose = mirror_poses(body.pose)
    root_rotation = reflection @ posed.world_from_joint[SmplJoint.PELVIS] @ np.diag([-1, 1, 1])
    pose[SmplJoint.PELVIS] = Rotation.from_matrix(root_rotation).as_rotvec()
    rays = None if body.rays is None else body.rays[get_mirror_permutation(SmplJoint)]
    return replace(body, pose=pose, rays=rays)


def _build_image_observations(
    body: BodyEstimate, estimate: NormalEstimate, keypoints: KeypointRays
) -> Observations:
    """Return the keypoints, the mask and the normals, repeated for each hypothesis."""
    sigmas_m = _KEYPOINT_SIGMA_M / np.sqrt(keypoints.confidences[None].clip(1e-3))
    ranges_m = np.linalg.norm(body.posed_body.joints[SmplJoint.PELVIS]) + keypoints.depths_m
    rays = keypoints.rays[None]
    observations = Observations(
        np.zeros(1),
        (JointTrack(DETECTOR_SOURCE, rays * ranges_m[:, None], sigmas_m),),
        (RayObservations(DETECTOR_SOURCE, np.zeros(3), rays, sigmas_m, _NO_LAG),),
        contours=(_sample_contour(estimate),),
        normal_maps=(_sample_normals(estimate),),
    )
    return observations[np.zeros(_HYPOTHESIS_COUNT, int)]


def _estimate_sigma_m(body: BodyEstimate, keypoints: KeypointRays) -> float:
    """Estimate the standard deviation of stage 2's joints from their distance to the keypoints.

    So a well-trained network outweighs the detector, and one that fails on this kind of image does
    not degrade the result.
    """
    excess_m = max(keypoints.compute_error_m(body) - _DETECTOR_ERROR_M, 0)
    return _MIN_NETWORK_SIGMA_M + _NETWORK_SIGMA_PER_ERROR * excess_m


def _build_network_observations(
    bodies: Sequence[BodyEstimate], hypothesis_sigmas_m: FloatArray
) -> Observations:
    """Return the joints and orientations of `bodies`, which the leading hypotheses start from."""
    rays = np.full((_HYPOTHESIS_COUNT, JOINT_COUNT, 3), np.nan)
    rotations = np.full((*rays.shape, 3), np.nan)
    sigmas_m = hypothesis_sigmas_m[:, None].repeat(JOINT_COUNT, axis=1)
    times_s = np.zeros(_HYPOTHESIS_COUNT)
    for index, body in enumerate(bodies):
        posed = body.posed_body
        rays[index] = normalize_vectors(posed.joints) if body.rays is None else body.rays
        rotations[index] = posed.world_from_joint
    return Observations(
        times_s,
        (),
        (RayObservations(_NETWORK_SOURCE, np.zeros(3), rays, sigmas_m, times_s),),
        orientations=(OrientationObservations(rotations, sigmas_m / _ORIENTATION_LEVER_M),),
    )


def _sample_contour(estimate: NormalEstimate) -> SilhouetteContour:
    """Sample the mask's boundary, except where the image or another person cuts it off."""
    camera, mask = estimate.crop_camera, estimate.mask.view(np.uint8)
    contours, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    pixels = np.concatenate(contours)[:, 0]
    x, y = pixels[np.linspace(0, len(pixels) - 1, _CONTOUR_POINT_COUNT).astype(int)].T
    blurred = cv2.GaussianBlur(mask.astype(np.float32), None, _CONTOUR_BLUR_PX)
    outward = normalize_vectors(-np.transpose([axis[y, x] for axis in np.gradient(blurred)[::-1]]))
    # The boundary lies half a pixel beyond the centres of the mask's outermost pixels.
    rays = normalize_vectors(camera.compute_rays(np.c_[x, y] + outward / 2))
    plane_normals = normalize_vectors(np.cross(rays, np.cross(outward @ np.eye(2, 3), rays)))
    is_free = cv2.erode(estimate.visible_region.view(np.uint8), None, borderValue=0)[y, x] > 0
    rays[~is_free] = np.nan
    return SilhouetteContour(np.zeros(3), rays[None], plane_normals[None], _NO_LAG)


def _sample_normals(estimate: NormalEstimate) -> NormalObservations:
    rows, columns = np.nonzero(estimate.mask)
    selection = np.random.default_rng(0).integers(len(rows), size=_NORMAL_COUNT)
    rows, columns = rows[selection], columns[selection]
    rays = normalize_vectors(estimate.crop_camera.compute_rays(np.c_[columns, rows].astype(float)))
    normals = estimate.normals[rows, columns].astype(float)
    return NormalObservations(np.zeros(3), rays[None], normals[None], _NORMAL_SIGMA_RAD)
