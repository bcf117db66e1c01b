"""Choosing, from a take's people scan, who is labelled."""

import numpy as np

from annotate.detection.identities import (
    Identity,
    PeopleScan,
    link_identities,
    rank_identities,
    select_people,
    select_subject,
)
from annotate.pipeline.stages.people_scan import load_people_scan
from annotate.quality.body_size import require_supported_height
from annotate.storage.takes import TakeHandle
from fitting.model_files import load_body_model
from polarrig.errors import PolarrigError
from polarrig.skeleton import Keypoint
from polarrig.utils.arrays import IntArray

_MIN_TRIANGULATED_FRACTION = 0.2
"""Of the scanned frames in which two or more views show somebody."""
_MAX_POINT_DISTANCE_M = 2.0
"""From `subject_near_m` to the center of a body. The point may lie on the floor."""


def choose_people(handle: TakeHandle) -> tuple[PeopleScan, list[Identity], Identity]:
    """Return the scan, the people to label in numerical order, and the most central person.

    Raises:
        PolarrigError: Nobody is in view or near `subject_near_m`, the scan shows that the
            calibration is wrong, or the people are too small for the body model.
    """
    study, settings = handle.study, handle.study.settings.annotate
    scan, view_counts = load_people_scan(handle)
    _validate_scan(scan, view_counts)
    torsos = scan.joints[:, Keypoint.NECK] - scan.joints[:, Keypoint.MID_HIP]
    model = load_body_model(study.settings.body_model, study.get_subject(handle.subject).gender)
    require_supported_height(np.linalg.norm(torsos, axis=1), model)

    identities, point = link_identities(scan), settings.subject_near_m
    volume_center = handle.loaded.rig.volume_center
    closest_m = np.linalg.norm(scan.positions - (point or volume_center), axis=1).min()
    if point and closest_m > _MAX_POINT_DISTANCE_M:
        raise PolarrigError(
            f"Nobody comes within {closest_m:.1f} m of subject_near_m = {list(point)}; expected at "
            f"most {_MAX_POINT_DISTANCE_M:g} m. Give a point on the subject's path, in metres, in "
            "the calibration's world."
        )
    ranked = rank_identities(scan, identities, volume_center, is_user_point=False)
    central_person = select_subject(scan, ranked, volume_center)
    if point:
        ranked = rank_identities(scan, identities, np.asarray(point), is_user_point=True)
    count = None if settings.people == "all" else settings.people
    people = select_people(scan, ranked, count, handle.loaded.get_cameras("color")[0])
    if len(people) <= 1:
        people = [ranked[0] if point else central_person]
    return scan, people, central_person


def _validate_scan(scan: PeopleScan, view_counts: IntArray) -> None:
    has_people = np.isin(np.arange(len(view_counts)), scan.samples)[view_counts >= 2]
    if len(has_people) and has_people.mean() < _MIN_TRIANGULATED_FRACTION:
        raise PolarrigError(
            "The cameras see somebody, but their rays do not meet in space in "
            f"{(~has_people).sum()} of {len(has_people)} sampled frames. Check "
            "that each video has its own camera, and that the calibration maps the world to the "
            "cameras, in metres."
        )
    if not len(scan.samples):
        raise PolarrigError(
            "Nobody is in view. Check that these are the right videos, and that they show a "
            "whole person."
        )
