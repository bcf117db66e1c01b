"""The people in one image: detection, both stages on each person, refinement and confidence."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.special import expit, logit

from polarrig.geometry.raycast import cast_rays
from polarrig.utils.arrays import BoolArray, FloatArray
from sfp_models.datasets import crops
from sfp_models.inference.body_fit import KeypointRays, refine_body
from sfp_models.inference.detection import DetectedPerson, detect_people
from sfp_models.inference.estimates import BodyEstimate, NormalEstimate
from sfp_models.inference.predictor import Predictor
from sfp_models.inference.scale import (
    ScaleReference,
    estimate_height_from_floor,
    rescale_to_height,
)
from sfp_models.inference.source_image import SourceImage

logger = logging.getLogger(__name__)

_MIN_SKELETON_COVERAGE = 0.3
"""A detection is rejected unless stage 1's mask covers this fraction of its bones."""
_MAX_NETWORK_LOGIT = 4
_MIN_CONFIDENCE = 0.1
"""Below this, no body explains the region, so it is not taken as a person."""
_RETRY_ZOOM = 1.1
"""A crop that cut the person off hid part of their extent, so the next is this much larger."""
_KEYPOINT_ERROR_SCALE_M = 0.1
_OVERLAP_RANGE = (0.55, 0.9)
"""The intersection over union of the body and the mask at which the confidence is 0, and 1."""


@dataclass(frozen=True, eq=False)
class PersonEstimate:
    """The results for one person."""

    normals: NormalEstimate
    body: BodyEstimate
    confidence: float
    """From 0 to 1: how well the body agrees with the mask and, if refined, with the detector."""


@dataclass(frozen=True, eq=False)
class SegmentedPerson:
    """A person whom both the detector and stage 1 have found."""

    normals: NormalEstimate
    keypoints: KeypointRays
    presence: float
    """The detector's probability that this is a person."""


def estimate_people(
    predictor: Predictor, image: SourceImage, gender: str | None, scale: ScaleReference
) -> list[PersonEstimate]:
    """Estimate a refined body for each person, the largest first. Only that one has a known height.

    Raises:
        PolarrigError: If a network cannot be loaded, or `gender` has no body model.
    """
    people = []
    for person in segment_people(predictor, image):
        body = predictor.estimate_body(person.normals, gender)
        estimate = refine_person(person, body, scale)
        if estimate.confidence < _MIN_CONFIDENCE:
            logger.info("Rejecting a body with a confidence of %.2f.", estimate.confidence)
            continue
        people.append(estimate)
        scale = ScaleReference(floor=scale.floor)
    return people


def estimate_unrefined_person(
    predictor: Predictor, image: SourceImage, gender: str | None, scale: ScaleReference
) -> list[PersonEstimate]:
    """Apply only the two stages, to the largest person. The list is empty if there is nobody."""
    normals = predictor.estimate_normals(image.calibrate_region(image.camera)[0], image.camera)
    if not normals.has_person:
        return []
    body = predictor.estimate_body(normals, gender)
    if height_m := _find_height_m(body, scale):
        body = rescale_to_height(body, height_m)
    return [PersonEstimate(normals, body, _score_overlap(body, normals))]


def segment_people(predictor: Predictor, image: SourceImage) -> list[SegmentedPerson]:
    """Detect the people, and run stage 1 on each. The largest is first."""
    detections = detect_people(image.detector_image) or _detect_in_mask(predictor, image)
    people = []
    for detection in detections:
        others = [other for other in detections if other is not detection]
        if normals := _estimate_person_normals(predictor, image, detection, others):
            keypoints = KeypointRays.from_detection(detection, image.camera)
            people.append(SegmentedPerson(normals, keypoints, detection.landmarks.presence))
    logger.info("Stage 1 confirms %d of %d detections.", len(people), len(detections))
    return people


def refine_person(
    person: SegmentedPerson, body: BodyEstimate, scale: ScaleReference
) -> PersonEstimate:
    """Refine stage 2's `body` for `person`, at the size that `scale` implies, and score it."""
    if scale.height_m:
        body = rescale_to_height(body, scale.height_m)
    body = refine_body(body, person.normals, person.keypoints)
    if not scale.height_m and (height_m := _find_height_m(body, scale)):
        body = rescale_to_height(body, height_m)
    keypoint_error = person.keypoints.compute_error_m(body) / _KEYPOINT_ERROR_SCALE_M
    confidence = person.presence * _score_overlap(body, person.normals) / (1 + keypoint_error**3)
    return PersonEstimate(person.normals, body, confidence)


def _find_height_m(body: BodyEstimate, scale: ScaleReference) -> float | None:
    if scale.height_m or scale.floor is None:
        return scale.height_m
    if (height_m := estimate_height_from_floor(body, scale.floor)) is None:
        logger.warning("Ignoring the floor: no person of a plausible height would touch it there.")
    return height_m


def _score_overlap(body: BodyEstimate, normals: NormalEstimate) -> float:
    hits = cast_rays(normals.crop_camera, body.posed_body.vertices, body.model.faces, closed=True)
    silhouette = hits.pad_to_image(hits.mask) & normals.visible_region
    overlap = (silhouette & normals.mask).sum() / (silhouette | normals.mask).sum()
    return float(np.interp(overlap, _OVERLAP_RANGE, (0, 1)))


def _detect_in_mask(predictor: Predictor, image: SourceImage) -> Sequence[DetectedPerson]:
    """Show the detector stage 1's largest region. Its own search needs a visible head."""
    crop_camera = crops.make_center_crop(image.camera, predictor.recipe.size, enclose_image=True)
    estimate = predictor.estimate_in_crop(*image.calibrate_thumbnail(crop_camera), crop_camera)
    if not estimate.has_person:
        return []
    return detect_people(image.detector_image, [estimate.locate_person(image.camera)])


def _estimate_person_normals(
    predictor: Predictor,
    image: SourceImage,
    detection: DetectedPerson,
    others: Sequence[DetectedPerson],
) -> NormalEstimate | None:
    """Run stage 1 around `detection`, and again if that crop cuts the person off."""
    camera, size, square = image.camera, predictor.recipe.size, detection.bounding_square
    for _ in range(2):
        if predictor.recipe.crop:
            crop_camera = crops.make_person_crop(camera, square, size)
        else:
            crop_camera = crops.make_center_crop(camera, size)
        estimate = predictor.estimate_in_crop(*image.calibrate_region(crop_camera), crop_camera)
        crop_from_image = (crop_camera.matrix @ np.linalg.inv(camera.matrix))[:2]
        skeleton = _draw_skeletons([detection], crop_from_image, size)
        if (
            not skeleton.any()
            or estimate.person_probability[skeleton].mean() < _MIN_SKELETON_COVERAGE
        ):
            return None
        is_visible = crops.warp_image(np.ones(camera.size[::-1], np.uint8), camera, crop_camera) > 0
        if (other_skeletons := _draw_skeletons(others, crop_from_image, size)).any():
            is_visible &= _compute_distances_px(skeleton) <= _compute_distances_px(other_skeletons)
        detector_logits = detection.warp_mask_logits(crop_from_image, crop_camera.size)
        probability = _fuse_masks(estimate.person_probability, detector_logits)
        estimate = estimate.select_person(probability, skeleton, is_visible)
        if not estimate.has_person:
            return None
        mask = estimate.mask
        if not predictor.recipe.crop or mask.sum() == mask[1:-1, 1:-1].sum():
            break
        square = estimate.locate_person(camera) * (1, 1, _RETRY_ZOOM)
    return estimate


def _fuse_masks(network_probability: FloatArray, detector_logits: FloatArray) -> FloatArray:
    """Average the log odds: stage 1 decides near the boundary, and a certain detector elsewhere."""
    network_logits = logit(network_probability).clip(-_MAX_NETWORK_LOGIT, _MAX_NETWORK_LOGIT)
    return np.asarray(expit((network_logits + detector_logits) / 2))


def _draw_skeletons(
    people: Sequence[DetectedPerson], crop_from_image: FloatArray, size: int
) -> BoolArray:
    """Return the mask of the pixels of a crop of side `size` that are on the bones of `people`."""
    canvas = np.zeros((size, size), np.uint8)
    for person in people:
        bones = np.rint(cv2.transform(person.bones, crop_from_image)).astype(np.int32)
        cv2.polylines(canvas, list(bones), False, 1)
    return canvas.view(bool)


def _compute_distances_px(mask: BoolArray) -> FloatArray:
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 3)
