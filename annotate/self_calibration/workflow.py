"""The `calibrate people` command. Only a result that passes validation is written."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from annotate.consistency.matching import LIMB_COUNT, TrackedView, match_people
from annotate.consistency.tracks import TRACKED_JOINTS
from annotate.consistency.view_tracking import ViewTracker
from annotate.detection.detectors import select_detector
from annotate.self_calibration.depth import refine_poses_with_depth
from annotate.self_calibration.poses import select_main_person, solve_relative_poses
from annotate.self_calibration.world import align_cameras_to_floor
from calibration.people.report import (
    PeopleCalibrationReport,
    cross_validate_poses,
    evaluate_sampled_poses,
)
from calibration.workflows import validate_output_path
from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Z_UP_FLOOR, Camera, Rig
from polarrig.importers.rgbd import open_rgbd_take
from polarrig.importers.videos import describe_footage_take
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.io.footage import open_footage_views
from polarrig.take import FootageSource, RgbdSource, Take
from polarrig.utils.files import write_text
from polarrig.utils.progress import show_progress_bar

logger = logging.getLogger(__name__)

_HEIGHT_RANGE_M = (0.8, 2.5)
_NOMINAL_HEIGHT_M = 1.7
_MAX_DURATION_S = 60.0
"""Of longer footage, the middle is used."""


@dataclass(frozen=True, eq=False)
class PeopleCalibrationResult:
    """A calibration from people that passed validation and was written."""

    rig: Rig
    verdict: PeopleCalibrationReport
    """The errors measured by cross-validation."""
    path: Path


def calibrate_people(
    videos: Sequence[Path],
    intrinsics: Path | None,
    height: float | None,
    out: Path,
    *,
    keypoints: Path | None = None,
    keypoint_layout: str | None = None,
    fps: float | None = None,
) -> PeopleCalibrationResult:
    """Find the cameras' poses from a person who moves about, and write an Anipose TOML file.

    Args:
        videos: One video or image directory for each camera. They need not start together.
        intrinsics: A calibration file with the lenses. Any poses in it are ignored. If it is
            None, `videos` are RGB-D recordings, whose factory lenses are used.
        height: The standing height in metres of the person who is largest and moves most. RGB-D
            recordings need none, because their depth gives the scale.
        out: The `.toml` file to write.
        keypoints: As for `import_videos`.
        keypoint_layout: As for `import_videos`.
        fps: As for `import_videos`.

    Raises:
        PolarrigError: An argument is invalid, the motion does not determine the poses, or the
            result fails validation. `out` is then left unchanged.
    """
    validate_output_path(output_path := Path(out), intrinsics)
    if height is None and intrinsics is not None:
        raise PolarrigError("Videos need the person's --height, in metres, for their scale.")
    if height is not None and not _HEIGHT_RANGE_M[0] <= height <= _HEIGHT_RANGE_M[1]:
        raise PolarrigError(
            f"Invalid --height {height:g}; expected {_HEIGHT_RANGE_M[0]} to {_HEIGHT_RANGE_M[1]}. "
            "Give it in metres, such as 1.72."
        )
    if intrinsics is None:
        if keypoints or keypoint_layout or fps:
            raise PolarrigError("--keypoints and --fps apply only to videos, with --intrinsics.")
        take, lenses = _open_rgbd_devices(videos)
    else:
        lenses = read_calibration(Path(intrinsics), read_poses=False)
        info, lenses = describe_footage_take(
            videos, lenses, keypoints, keypoint_layout, fps, some_cameras=True
        )
        assert isinstance(info.source, FootageSource)
        take = Take(info, open_footage_views(info.source))
    report = _solve_poses(take, lenses, height or _NOMINAL_HEIGHT_M)
    if report.failures:
        lines = ["The calibration failed, and was not stored.", report.format_table()]
        raise PolarrigError("\n".join([*lines, *report.failures]))
    rig = Rig(tuple(report.cameras), floor=Z_UP_FLOOR)
    write_text(output_path, format_calibration_toml(rig))
    logger.info("Stored the calibration as %s", output_path)
    return PeopleCalibrationResult(rig, report, output_path)


def _open_rgbd_devices(recordings: Sequence[Path]) -> tuple[Take, Rig]:
    try:
        take, factory_rig = open_rgbd_take(recordings)
    except PolarrigError as error:
        raise PolarrigError(f"{error} Ordinary videos need --intrinsics.") from error
    if len(factory_rig.get_cameras_of_kind("color")) < 2:
        raise PolarrigError("One device needs no calibration. Run `polarrig import rgbd`.")
    return take, factory_rig


def _solve_poses(take: Take, lenses: Rig, height_m: float) -> PeopleCalibrationReport:
    """Solve and validate the poses of all of `lenses` but the depth cameras."""
    fit = solve_relative_poses(_track_views(take, [c for c in lenses if c.kind != "depth"]))
    subjects = [
        replace(select_main_person(view), camera=camera)
        for view, camera in zip(fit.views, fit.cameras, strict=True)
    ]
    joints = match_people(subjects).triangulate_joints(fit.cameras)[:, np.argsort(TRACKED_JOINTS)]
    cameras = align_cameras_to_floor(fit.cameras, joints, height_m, select_detector(take.info))
    center_s, first_clock = fit.observations.times_s.mean(), fit.views[0].clock
    center_timestamps_s = np.array([view.clock.invert_times_s(center_s) for view in fit.views])
    offsets_s = first_clock.invert_times_s(center_s) - center_timestamps_s
    limbs = fit.observations.select_joints(slice(LIMB_COUNT))
    if not isinstance(take.info.source, RgbdSource):
        return cross_validate_poses(limbs, cameras, offsets_s)
    solved = refine_poses_with_depth(take, lenses, fit, cameras)
    samples = [rig.get_cameras_of_kind("color") for rig in solved.sampled_rigs]
    return evaluate_sampled_poses(
        limbs, solved.rig.get_cameras_of_kind("color"), samples, offsets_s
    )


def _track_views(take: Take, lenses: Sequence[Camera]) -> list[TrackedView]:
    take = replace(take, views={camera.name: take.views[camera.name] for camera in lenses})
    start_s = max(take.typical_duration_s - _MAX_DURATION_S, 0) / 2
    tracker, views = ViewTracker(take), []
    with show_progress_bar("Tracking people", len(lenses)) as advance:
        for camera in lenses:
            if not (tracks := tracker.track_people(camera, start_s, start_s + _MAX_DURATION_S)):
                raise PolarrigError(
                    f"{camera.name} shows nobody. Check that its footage is upright and shows a "
                    "whole person, or leave it out."
                )
            views.append(TrackedView(camera, tracks))
            advance(1)
    return views
