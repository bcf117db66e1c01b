"""The usual causes of views that disagree. To add one, add a function and a row to `HYPOTHESES`.

Each function corrects the keypoint tracks in every way that its cause allows, and yields the
corrected tracks with a message. `annotate.consistency.diagnosis` compares the remaining errors.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations, permutations, product

import numpy as np
from scipy.optimize import linear_sum_assignment, minimize

from annotate.consistency.proportions import measure_body_size
from annotate.consistency.rotations import fit_camera_rotation, rotate_camera
from annotate.consistency.time_offsets import MIN_SAMPLE_COUNT, estimate_time_offsets
from annotate.consistency.tracks import (
    KeypointTrack,
    KeypointTracks,
    measure_error_m,
    stack_rays,
    synchronize_tracks,
)
from annotate.reconstruction.triangulation import LIMB_JOINTS
from calibration.solver.rays import MAX_ERROR_M, intersect_rays
from polarrig.skeleton import Keypoint, get_mirror_permutation
from polarrig.utils.arrays import FloatArray

MIN_OFFSET_S = 0.04
"""Offsets below this, or below one frame, are usual between cameras that run freely."""

_SCALE_GRID = np.geomspace(0.25, 4, 25)
_MAX_EXHAUSTIVE_VIEW_COUNT = 4
"""With more views, only pairs of files are exchanged, and not all permutations."""
_MIN_REPORTED_OFFSET_S = 0.1
"""A smaller offset is reported only if it is at least half of the largest."""
_LARGE_ROTATION_ITERATION_COUNT = 6
_PROBE_SCALE = 1.1
_PENALTY_PER_PARAMETER = 0.04
_MIRRORED_LIMBS = np.searchsorted(LIMB_JOINTS, get_mirror_permutation(Keypoint)[LIMB_JOINTS])


@dataclass(frozen=True, eq=False)
class Explanation:
    """One specific fault, and the synchronized tracks with that fault corrected."""

    finding: str
    """A clause that names the fault, its cameras and its values."""
    tracks: KeypointTracks
    parameter_count: float
    """The number of fitted parameters. A discrete choice counts as a fraction of one."""

    @cached_property
    def error_m(self) -> float:
        return measure_error_m(self.tracks)

    @cached_property
    def penalty_factor(self) -> float:
        """At least 1. It grows with the parameters, and as the person's size becomes unusual."""
        size = measure_body_size(self.tracks)
        return (1 + _PENALTY_PER_PARAMETER * self.parameter_count) * max(size, 1 / size) ** 2

    @property
    def cost(self) -> float:
        return min(self.error_m, MAX_ERROR_M) * self.penalty_factor


@dataclass(frozen=True)
class Hypothesis:
    """One kind of fault."""

    list_explanations: Callable[[KeypointTracks], Iterator[Explanation]]
    remedy: str


def explain_scale(tracks: KeypointTracks) -> Iterator[Explanation]:
    """Resize one view or all of them, about the image's corner or its center."""
    tracks = synchronize_tracks(tracks)
    for views, is_centered in product(_list_single_and_all_views(tracks), (False, True)):
        explain = partial(_explain_scale_factors, tracks, views, is_centered)
        initial = min(_SCALE_GRID[:, None], key=lambda factors: explain(factors).cost)
        yield explain(factors := _fit_scale_factors(explain, initial))
        if len(views) > 2 and not is_centered:  # Fewer views cannot determine an aspect ratio.
            yield explain(_fit_scale_factors(explain, np.repeat(factors, 2)))


def _explain_scale_factors(
    tracks: KeypointTracks, views: Sequence[int], is_centered: bool, factors: FloatArray
) -> Explanation:
    """Divide the views' pixels by one factor, or by one for each axis."""

    def scale_track(track: KeypointTrack) -> KeypointTrack:
        origin = is_centered * np.array(track.camera.size) / 2
        return replace(track, pixels=origin + (track.pixels - origin) / factors)

    finding = (
        f"the keypoints or images of {_join_names(tracks, views)} are at "
        f"{' by '.join(f'{factor:.2f}' for factor in factors)} times the calibrated scale"
    )
    return Explanation(finding, _map_views(tracks, views, scale_track), len(factors) ** 2)


def _fit_scale_factors(
    explain: Callable[[FloatArray], Explanation], initial: FloatArray
) -> FloatArray:
    return minimize(
        lambda factors: explain(factors).cost,
        initial,
        method="Nelder-Mead",
        bounds=[_SCALE_GRID[[0, -1]]] * len(initial),
        options={"xatol": 3e-3, "maxfev": 20 * len(initial) ** 2},
    ).x


def explain_mirroring(tracks: KeypointTracks) -> Iterator[Explanation]:
    """Flip one view, two or all of them. A detector exchanges the sides of a mirrored person."""

    def flip_track(exchanges_sides: bool, track: KeypointTrack) -> KeypointTrack:
        pixels = track.pixels * (-1, 1) + (track.camera.size[0] - 1, 0)
        return replace(track, pixels=pixels[:, _MIRRORED_LIMBS] if exchanges_sides else pixels)

    tracks = synchronize_tracks(tracks)
    subsets = {*_list_single_and_all_views(tracks), *combinations(range(len(tracks)), 2)}
    for views, exchanges_sides in product(sorted(subsets), (True, False)):
        corrected = _map_views(tracks, views, partial(flip_track, exchanges_sides))
        finding = f"the images of {_join_names(tracks, views)} are mirrored left to right"
        yield Explanation(finding, corrected, 0.25 * len(views))


def explain_swapped_files(tracks: KeypointTracks) -> Iterator[Explanation]:
    """Assign the tracks to other cameras."""
    tracks, views = synchronize_tracks(tracks), tuple(range(len(tracks)))
    if len(views) <= _MAX_EXHAUSTIVE_VIEW_COUNT:
        orders = list(permutations(views))[1:]
    else:
        orders = [views[shift:] + views[:shift] for shift in (1, -1)] + [
            tuple({first: second, second: first}.get(view, view) for view in views)
            for first, second in combinations(views, 2)
        ]
    for order in orders:
        pairs = [(track, tracks[view].camera) for track, view in zip(tracks, order, strict=True)]
        assignments = ", ".join(
            f"{track.camera.name} has the view of {camera.name}"
            for track, camera in pairs
            if camera is not track.camera
        )
        corrected = [replace(track, camera=camera) for track, camera in pairs]
        yield Explanation(f"the files are swapped: {assignments}", corrected, 0)


def explain_joint_order(tracks: KeypointTracks) -> Iterator[Explanation]:
    """Reorder one view's joints to match those that the other views triangulate."""
    tracks = synchronize_tracks(tracks)
    origins, rays = stack_rays(tracks)
    for view, track in enumerate(tracks if len(tracks) > 2 else ()):
        joints = intersect_rays(np.delete(origins, view, 0), np.delete(rays, view, 1), np.ones(1))
        offsets = joints[:, :, None] - origins[view]
        distances_m = np.linalg.norm(np.cross(offsets, track.rays[:, None]), axis=-1)
        order = linear_sum_assignment(np.fmin(distances_m, 2 * MAX_ERROR_M).mean(axis=0))[1]
        # Triangulation repairs exchanged sides, so those alone are no fault.
        if ((order != np.arange(len(order))) & (order != _MIRRORED_LIMBS)).any():
            corrected = list(tracks)
            corrected[view] = replace(track, pixels=track.pixels[:, order])
            finding = f"the joints of {track.camera.name} are in another order than the others'"
            yield Explanation(finding, corrected, 2)


def explain_time_offset(tracks: KeypointTracks) -> Iterator[Explanation]:
    """Shift the tracks in time."""
    if max(len(track.times_s) for track in tracks) < MIN_SAMPLE_COUNT:
        return
    offsets_s = estimate_time_offsets(tracks)
    corrected = [
        replace(track, times_s=track.times_s + offset_s)
        for track, offset_s in zip(tracks, offsets_s, strict=True)
    ]
    reference = np.argsort(offsets_s)[(len(tracks) - 1) // 2]
    offsets_s -= offsets_s[reference]
    descriptions = [
        f"{track.camera.name} starts {abs(offset_s):.2f} s {'later' if offset_s > 0 else 'earlier'}"
        for track, offset_s in zip(tracks, offsets_s, strict=True)
        if abs(offset_s) > min(_MIN_REPORTED_OFFSET_S, np.abs(offsets_s).max() / 2)
    ]
    frame_interval_s = max(np.median(np.diff(track.times_s)) for track in tracks)
    if np.ptp(offsets_s) > max(MIN_OFFSET_S, frame_interval_s):
        finding = (
            f"the cameras are not synchronized: {' and '.join(descriptions)} than "
            f"{tracks[reference].camera.name}"
        )
        yield Explanation(finding, synchronize_tracks(corrected), len(descriptions))


def explain_moved_camera(tracks: KeypointTracks) -> Iterator[Explanation]:
    """Rotate one camera about its position, which also approximates a small translation."""
    tracks = synchronize_tracks(tracks)
    for view, track in enumerate(tracks):
        rotation_vector = fit_camera_rotation(tracks, view, _LARGE_ROTATION_ITERATION_COUNT)
        rotation_deg = np.degrees(np.linalg.norm(rotation_vector))
        finding = f"{track.camera.name} has moved by about {rotation_deg:.1f} degrees"
        yield Explanation(finding, rotate_camera(tracks, view, rotation_vector), 3)


def list_small_corrections(tracks: KeypointTracks) -> Iterator[KeypointTracks]:
    """Yield synchronized tracks with a small change of scale, or of one camera's time.

    These two faults can leave the error within its usual range, but a step towards their
    correction lowers it.
    """
    synchronized = synchronize_tracks(tracks)
    times_s = synchronized[0].times_s
    for scale in (_PROBE_SCALE, 1 / _PROBE_SCALE):
        yield _explain_scale_factors(
            synchronized, range(len(tracks)), False, np.array([scale])
        ).tracks
    for (view, track), offset_s in product(enumerate(tracks), (-MIN_OFFSET_S, MIN_OFFSET_S)):
        pixels = track.interpolate_values(track.pixels, times_s + offset_s)
        yield [
            *synchronized[:view],
            replace(synchronized[view], pixels=pixels),
            *synchronized[view + 1 :],
        ]


MOVED_CAMERA = Hypothesis(explain_moved_camera, "Calibrate again")
HYPOTHESES = (
    Hypothesis(explain_scale, "Use images and keypoints at the calibrated resolution and zoom"),
    Hypothesis(explain_mirroring, "Flip the footage back, and import it again"),
    Hypothesis(explain_swapped_files, "Name each file after its own camera, and import them again"),
    Hypothesis(explain_joint_order, "Detect the keypoints of all cameras with one layout"),
    Hypothesis(
        explain_time_offset, "For imported footage, set time_offsets_s for the take in study.toml"
    ),
    MOVED_CAMERA,
)


def _list_single_and_all_views(tracks: KeypointTracks) -> list[tuple[int, ...]]:
    return [tuple(range(len(tracks))), *((view,) for view in range(len(tracks)))]


def _map_views(
    tracks: KeypointTracks, views: Sequence[int], correct: Callable[[KeypointTrack], KeypointTrack]
) -> KeypointTracks:
    return [correct(track) if view in views else track for view, track in enumerate(tracks)]


def _join_names(tracks: KeypointTracks, views: Sequence[int]) -> str:
    if len(views) == len(tracks):
        return "all cameras"
    return " and ".join(tracks[view].camera.name for view in views)
