"""Alignment: synchronizes the cameras of imported footage, and refines their poses."""

import tempfile
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import numpy as np

from annotate.consistency.matching import LIMB_COUNT, TrackedView, match_people
from annotate.consistency.synchronization import list_search_intervals, synchronize_views
from annotate.consistency.time_offsets import POSE_PRIOR
from annotate.consistency.view_tracking import ViewTracker
from annotate.pipeline.run_state import AnnotationRun
from annotate.pipeline.stage import Stage
from annotate.storage.clocks import AlignmentDeclaration, may_refine_poses, read_configured_clocks
from annotate.storage.takes import LoadedTake, TakeHandle
from calibration.people.refinement import PoseRefinement, refine_poses
from polarrig.errors import AmbiguousTimeOffset
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.study import Study
from polarrig.take import ClockCorrection
from polarrig.utils.files import make_natural_sort_key, write_text


@dataclass(frozen=True, eq=False)
class TakeAlignment:
    """The result of aligning one take."""

    clocks: dict[str, ClockCorrection] = field(default_factory=dict)
    refinement: PoseRefinement | None = None
    refusal: str = ""


class AlignmentStage(AlignmentDeclaration, Stage):
    """Stores a take's clock corrections, and assigns it a refined calibration.

    Both reach the other stages through `TakeHandle.digest`, so none lists this one as an input.
    """

    def process_takes(self, run: AnnotationRun) -> None:
        handles = [handle for handle in run.pending_takes if is_unaligned(handle)]
        outcomes = run.pool.run_jobs("Synchronizing cameras", align_take, handles)
        # Sorted, so that calibration names do not depend on which worker finishes first.
        for outcome in sorted(outcomes, key=lambda each: make_natural_sort_key(each.job.name)):
            if outcome.result is None:
                run.mark_failed(outcome.job, str(outcome.error))
            else:
                self._store_alignment(run, outcome.job, outcome.result)
        for handle in run.pending_takes:
            if refusal := load_alignment_refusal(handle):
                run.mark_failed(handle, refusal)

    def _store_alignment(
        self, run: AnnotationRun, handle: TakeHandle, alignment: TakeAlignment
    ) -> None:
        if refinement := alignment.refinement:
            old_name = run.study.get_calibration_name(handle.info)
            new_name = assign_calibration(run.study, handle.name, refinement.rig)
            run.result.notes.append(
                f"{handle.name}: refining the poses of calibration {old_name} lowers the error of "
                f"held-out keypoints from {1000 * refinement.initial_error_m:.0f} to "
                f"{1000 * refinement.held_out_error_m:.0f} mm. The take now uses {new_name}."
            )
        if alignment.clocks:
            run.result.notes.append(_describe_clocks(handle.name, alignment.clocks))
        cache = self.open_cache(TakeHandle.from_study(run.study, handle.name))
        cache.save_chunk(
            0,
            cameras=np.array(list(alignment.clocks), str),
            clocks=np.reshape([astuple(clock) for clock in alignment.clocks.values()], (-1, 2)),
            refusal=np.array([alignment.refusal]),
        )
        cache.delete_outdated_chunks()
        if refinement or alignment.clocks:
            # No stage precedes this one, so the run needs no restart.
            aligned = TakeHandle.from_study(run.study, handle.name)
            run.split_take(aligned, [aligned])


ALIGNMENT = AlignmentStage()


def is_unaligned(handle: TakeHandle) -> bool:
    """Return whether the take has clocks to estimate or poses to test, and no stored result."""
    study, info = handle.study, handle.info
    has_work = read_configured_clocks(study, info) is None or may_refine_poses(study, info)
    return has_work and not ALIGNMENT.open_cache(handle).has_chunk(0)


def load_alignment_refusal(handle: TakeHandle) -> str:
    """Return why the take cannot be synchronized, or an empty string."""
    cache = ALIGNMENT.open_cache(handle)
    return str(cache.load_chunks([0])["refusal"][0]) if cache.has_chunk(0) else ""


def assign_calibration(study: Study, take: str, rig: Rig) -> str:
    """Store `rig` as the calibration of one take in `study.toml`, and return its name."""
    name = study.add_calibration(rig, make_default=False)
    with study.editing() as settings:
        settings.setdefault("take_calibrations", {})[take] = name
    return name


def align_take(handle: TakeHandle) -> TakeAlignment:
    """Estimate the clocks that the settings do not give, and refine the poses if they allow it."""
    # The default detector is fast, and the result then does not depend on the setting `pose_model`.
    take = replace(replace(handle, clocks={}).loaded, pose_model=None)
    for camera in () if handle.info.keypoints else take.get_cameras("color"):
        take.require_calibrated_size(camera)
    tracker, configured = ViewTracker(take), read_configured_clocks(handle.study, handle.info)
    try:
        clocks, views = _synchronize_take(take, tracker, configured)
        refinement = None
        if views and may_refine_poses(handle.study, handle.info):
            observations = match_people(views).select_joints(slice(LIMB_COUNT))
            refinement = refine_poses(take.rig, observations, [v.camera for v in views], POSE_PRIOR)
        if refinement:
            # A later run must get the same clocks from the stored calibration.
            refined_take = replace(take, rig=_round_trip_rig(refinement.rig))
            clocks, _ = _synchronize_take(refined_take, tracker, configured)
    except AmbiguousTimeOffset as error:
        return TakeAlignment(
            refusal=f"{error} Give the cameras' offsets as time_offsets_s = {{ CAMERA = SECONDS }} "
            f'under [takes."{handle.name}"] in study.toml, or record a motion that does not repeat.'
        )
    return TakeAlignment(clocks, refinement)


def _synchronize_take(
    take: LoadedTake, tracker: ViewTracker, configured: dict[str, ClockCorrection] | None
) -> tuple[dict[str, ClockCorrection], list[TrackedView]]:
    """Return the estimated corrections, and synchronized views that show people."""
    cameras = sorted(take.get_cameras("color"), key=lambda c: c.name != take.reference_camera)
    if len(cameras) < 2:
        return {}, []
    duration_s = take.typical_duration_s
    if configured is None:
        result = synchronize_views(tracker.track_people, cameras, duration_s)
        return result.clocks, list(result.fit.views) if result.fit else []
    views, interval_s = [], np.array(list_search_intervals(duration_s)[0])
    for camera in cameras:
        clock = configured.get(camera.name, ClockCorrection())
        if tracks := tracker.track_people(camera, *clock.invert_times_s(interval_s)):
            views.append(TrackedView(camera, tracks, clock))
    return {}, views


def _round_trip_rig(rig: Rig) -> Rig:
    with tempfile.TemporaryDirectory() as directory:
        write_text(path := Path(directory, "rig.toml"), format_calibration_toml(rig))
        return read_calibration(path)


def _describe_clocks(take: str, clocks: dict[str, ClockCorrection]) -> str:
    descriptions = (
        f"{camera} {clock.offset_s:+.3f} s"
        + (f" with a drift of {1e6 * clock.drift:+,.0f} ppm" if clock.drift else "")
        for camera, clock in clocks.items()
    )
    return f"{take}: corrected the time offsets: {', '.join(descriptions)}."
