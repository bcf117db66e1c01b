"""Dropped frames and synchronization skew of a take, computed from its timestamps alone."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from capture.network.messages import RecordingInterval
from capture.storage.node_storage import StreamTimes
from polarrig.settings.capture import CaptureSettings
from polarrig.take import Take, estimate_period_ns
from polarrig.utils.arrays import IntArray
from polarrig.utils.strict_model import StrictModel

_DELAY_WINDOW_FRAMES = 5
"""A delay that persists for this many frames counts as dropped frames, not as late ones."""
_BOUNDARY_TOLERANCE_PERIODS = 0.25
_MAX_SKEW_PERIODS = 0.75
"""A larger distance to the nearest frame is due to a dropped frame, and is not skew."""


class CameraStatistics(StrictModel):
    """The frame counts and skew of one camera in a take."""

    frames: int
    dropped: int
    """The maximum number of missing frames over the camera's streams."""
    skew_ms: float | None = None
    """The mean time from a reference frame to this camera's nearest, excluding gaps."""


class CaptureStatistics(StrictModel):
    """The frame counts and skew of a take."""

    frames: int
    """The frame count of the reference camera: the polarization camera, if it has frames."""
    dropped: int
    """The sum over all cameras."""
    skew_ms: float | None
    """The mean over the depth cameras, or over the others if there is none. None if unknown."""
    cameras: dict[str, CameraStatistics]


def count_missing_frames(times_ns: IntArray, start_ns: int, stop_ns: int, period_ns: float) -> int:
    """Count the frame periods in [start_ns, stop_ns) that have no frame.

    A late frame does not count as missing.

    Args:
        times_ns: Ascending frame timestamps, shape (frames,).
        start_ns: The start of the interval.
        stop_ns: The end of the interval.
        period_ns: The nominal time between frames.
    """
    elapsed_ns = times_ns[(times_ns >= start_ns) & (times_ns < stop_ns)] - start_ns
    if not len(elapsed_ns):
        return max(0, round((stop_ns - start_ns) / period_ns))
    # The delay, in periods, rises permanently at a gap but only briefly at a late frame.
    delays = elapsed_ns / period_ns - np.arange(len(elapsed_ns))
    padded_delays = np.pad(delays, (0, _DELAY_WINDOW_FRAMES - 1), "edge")
    persistent_delays = sliding_window_view(padded_delays, _DELAY_WINDOW_FRAMES).min(axis=1)
    interior_count = max(0, np.round(np.diff(persistent_delays)).sum())
    trailing_gap = (stop_ns - start_ns - elapsed_ns[-1]) / period_ns
    boundary_gaps = np.array([persistent_delays[0], trailing_gap])
    boundary_count = np.floor(boundary_gaps - _BOUNDARY_TOLERANCE_PERIODS).clip(0).sum()
    return int(interior_count + boundary_count)


def compute_skew_ms(times_ns: IntArray, reference_times_ns: IntArray) -> float | None:
    """Return the mean distance from each of `reference_times_ns` to the nearest of `times_ns`.

    Reference frames that fall into a gap are excluded. The result is None if none remains.
    """
    if not len(times_ns) or not len(reference_times_ns):
        return None
    nearest_indices = np.searchsorted(times_ns[:-1] + np.diff(times_ns) // 2, reference_times_ns)
    distances_ns = np.abs(times_ns[nearest_indices] - reference_times_ns)
    distances_ns = distances_ns[distances_ns <= _MAX_SKEW_PERIODS * estimate_period_ns(times_ns)]
    return float(distances_ns.mean() / 1e6) if len(distances_ns) else None


def compute_recording_statistics(
    stream_times_ns: StreamTimes,
    latency_ns: Mapping[str, int],
    interval: RecordingInterval,
    settings: CaptureSettings,
) -> CaptureStatistics:
    """Compare the frames of a recording with those that were expected.

    Args:
        stream_times_ns: The recorded timestamps. A camera that is absent dropped all its frames.
        latency_ns: The latency to subtract from each camera's timestamps, 0 if it is absent.
        interval: The interval that the nodes were commanded to record.
        settings: The rig's settings, which give the expected cameras and frame rates.
    """
    times_ns, kinds, dropped_counts = {}, {}, {}
    for node, node_settings in settings.nodes.items():
        period_ns = 1e9 / settings.get_recorded_fps(node)
        for kind, camera in node_settings.get_camera_names(node).items():
            raw_times_ns = {kind: [], **stream_times_ns.get(camera, {})}
            corrected_times_ns = {
                stream: np.sort(np.array(timestamps, np.int64)) - latency_ns.get(camera, 0)
                for stream, timestamps in raw_times_ns.items()
            }
            times_ns[camera], kinds[camera] = corrected_times_ns[kind], kind
            dropped_counts[camera] = max(
                count_missing_frames(timestamps, interval.start_ns, interval.stop_ns, period_ns)
                for timestamps in corrected_times_ns.values()
            )
    # With `sync = "latest"`, frames have the tick's timestamp, so their true skew is unknown.
    return _aggregate_statistics(
        times_ns, kinds, dropped_counts, include_skew=settings.sync == "nearest"
    )


def compute_take_statistics(
    take: Take, expected_cameras: Collection[str] = ()
) -> CaptureStatistics:
    """Compute the statistics of a take from its files, without a recording log.

    The intended interval is taken to run from the earliest image of any camera to the latest, so a
    camera that starts late or stops early has dropped frames.

    Args:
        take: The open take.
        expected_cameras: Camera names. One that has no view dropped every frame.
    """
    times_ns = dict.fromkeys(expected_cameras, np.zeros(0, np.int64))
    times_ns |= {camera: view.images.times_ns for camera, view in take.views.items()}
    kinds = dict.fromkeys(times_ns, "") | {name: view.kind for name, view in take.views.items()}
    all_times_ns = np.concatenate(list(times_ns.values()))
    start_ns, stop_ns = (all_times_ns.min(), all_times_ns.max() + 1) if len(take) else (0, 0)
    dropped_counts = {
        camera: count_missing_frames(times, start_ns, stop_ns, _estimate_period_ns(times, take))
        if len(times)
        else len(take)
        for camera, times in times_ns.items()
    }
    return _aggregate_statistics(times_ns, kinds, dropped_counts, include_skew=True)


def _estimate_period_ns(times_ns: IntArray, take: Take) -> float:
    return estimate_period_ns(times_ns if len(times_ns) > 1 else take.times_ns)


def _aggregate_statistics(
    times_ns: Mapping[str, IntArray],
    kinds: Mapping[str, str],
    dropped_counts: Mapping[str, int],
    *,
    include_skew: bool,
) -> CaptureStatistics:
    def rank_as_reference(camera: str) -> tuple[bool, int]:
        frame_count = len(times_ns[camera])
        return kinds[camera] == "polarization" and frame_count > 0, frame_count

    reference = max(times_ns, key=rank_as_reference)
    skews_ms = {
        camera: skew_ms
        for camera, times in times_ns.items()
        if include_skew
        and camera != reference
        and (skew_ms := compute_skew_ms(times, times_ns[reference])) is not None
    }
    depth_skews_ms = [skews_ms[camera] for camera in skews_ms if kinds[camera] == "depth"]
    averaged_skews_ms = depth_skews_ms or list(skews_ms.values())
    return CaptureStatistics(
        frames=len(times_ns[reference]),
        dropped=sum(dropped_counts.values()),
        skew_ms=round(float(np.mean(averaged_skews_ms)), 2) if averaged_skews_ms else None,
        cameras={
            camera: CameraStatistics(
                frames=len(times), dropped=dropped_counts[camera], skew_ms=skews_ms.get(camera)
            )
            for camera, times in times_ns.items()
        },
    )
