"""Collection of takes: their files are downloaded from the nodes and added to the study."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from capture.master.server import MasterServer, NodeError
from capture.master.session import CaptureSession
from capture.master.transfer import RemoteFile, download_files
from capture.network.messages import StorageRequest
from capture.storage.node_storage import StreamTimes, format_part_filename, read_stream_times
from capture.storage.statistics import CaptureStatistics, compute_recording_statistics
from capture.storage.take_log import TakeLog
from capture.sync.latency import measure_latency_ns
from polarrig.errors import PolarrigError
from polarrig.recording import open_recorded_views
from polarrig.study import Study
from polarrig.take import ActionInterval, RecordedSource, Take, TakeInfo

logger = logging.getLogger(__name__)

_NODE_TIMEOUT_S = 10.0
_MAX_SYNC_DROPPED_FRACTION = 0.1
"""The measurement of latencies tolerates fewer dropped frames than this."""
_MIN_DURATION_WITH_FRAMES_NS = 10**9
"""In a shorter take, a working node may have had no frame to write."""


@dataclass(frozen=True)
class CollectionResult:
    """The outcome of collecting one take."""

    take: str
    report: str
    """The take's verdict and statistics, or the error message if `failed` is set."""
    failed: bool = False


def collect_takes(
    session: CaptureSession, *, delete: bool = False, without: Collection[str] = ()
) -> Iterator[CollectionResult]:
    """Collect every take that needs it. A take that fails does not stop the others.

    Args:
        session: An open session. An active take is stopped first.
        delete: Whether the nodes delete their copies after verification.
        without: Nodes to omit from the takes for which they cannot supply files.

    Yields:
        One result for each take.

    Raises:
        PolarrigError: If `without` names a node that no take has.
    """
    known_nodes = {node for log in session.logs.values() for node in log.settings.nodes}
    if unknown_nodes := set(without) - known_nodes:
        raise PolarrigError(
            f"No take has a node {min(unknown_nodes)!r}. The recorded nodes are: "
            f"{', '.join(sorted(known_nodes)) or 'none'}."
        )
    logs = [log for log in session.logs.values() if log.needs_collection(session.study, delete)]
    if logs:
        session.wait_for_nodes(_NODE_TIMEOUT_S)
    if session.active_take:
        session.stop_take()
    session.wait_until_flushed(_NODE_TIMEOUT_S)
    # Collect sync takes first, because the others may need the latencies that they measure.
    for name in [log.name for log in sorted(logs, key=lambda log: log.purpose != "sync")]:
        try:
            log = collect_take(session, name, delete=delete, without=without)
        except PolarrigError as error:
            logger.debug("Cannot collect take %s", name, exc_info=True)
            yield CollectionResult(name, f"{name}: {error}", failed=True)
        else:
            yield CollectionResult(name, log.report())


def collect_take(
    session: CaptureSession, take_name: str, *, delete: bool = False, without: Collection[str] = ()
) -> TakeLog:
    """Download and verify the files of one take, and add it to the study.

    Args:
        session: An open session.
        take_name: A key of `session.logs`.
        delete: Whether the nodes delete their copies after verification.
        without: Nodes to omit if they cannot supply files.

    Returns:
        The updated log.

    Raises:
        PolarrigError: If a node fails or the latencies are unknown. Calling again resumes.
    """
    logger.info("Collecting take %s", take_name)
    log, directory = session.logs[take_name], session.study.get_take_directory(take_name)
    try:
        files = _list_remote_files(session.master, log, without)
        local_names = {path.name for path in directory.glob("*.mcap")}
        # A take is immutable once collected, so a file that appears later is never added to it.
        known_names = local_names.union(log.checksums)
        late_files = [file for file in files if log.collected and file.name not in known_names]
        files = [file for file in files if file not in late_files]
        # Before a deletion, verify every local copy again, in case it has been corrupted since.
        damaged_names = session.study.open_integrity(take_name).find_damaged_files().keys()
        verified_names = set() if delete else (local_names & log.checksums.keys()) - damaged_names
        unverified_files = [file for file in files if file.name not in verified_names]
        checksums = log.checksums | download_files(unverified_files, directory, log)
        log = session.save_log(log.copy_with(checksums=checksums))
        integrity = session.study.open_integrity(take_name)
        for file in unverified_files:
            integrity.cache.add_checksum(directory / file.name, checksums[file.name])
        if log.collected:
            integrity.verify_recording()  # A node may no longer have a file that is damaged here.
        else:
            log = _add_take_to_study(session, log)
        if delete:
            for file in files:
                file.delete(log.checksums[file.name])
            if late_files:
                raise PolarrigError(
                    f"The take was added to the study without {log.interval.id}/"
                    f"{late_files[0].name}, which is still on {late_files[0].node}. "
                    "Move or delete that file by hand."
                )
            log = session.save_log(log.copy_with(on_nodes=False))
    except NodeError as error:
        raise PolarrigError(
            f"{error} No data is lost: fix the cause and run `polarrig collect` again. If a "
            "node's disk is permanently lost, add `--without NODE`."
        ) from error
    return log


def accept_take_losses(study: Study, take_name: str) -> CollectionResult:
    """Allow a take to be used although its recorded files are damaged or missing.

    Raises:
        PolarrigError: If the study has no such take.
    """
    study.read_take_info(take_name)
    defects = study.open_integrity(take_name).accept_losses()
    causes = "; ".join(f"{name} {defect}" for name, defect in defects.items())
    report = f"accepted that {causes}. Run `polarrig annotate`" if defects else "nothing is lost"
    return CollectionResult(take_name, f"{take_name}: {report}.")


def _list_remote_files(
    master: MasterServer, log: TakeLog, optional_nodes: Collection[str]
) -> list[RemoteFile]:
    recording_id = log.interval.id
    request = StorageRequest(action="sizes", recording=recording_id)
    files = []
    for node in log.settings.nodes:
        try:
            reply, _ = master.send_request(node, request)()
            if not reply.sizes and _should_have_files(node, log):
                raise NodeError(
                    f"{node} has no file of recording {recording_id}. Check that it was started "
                    "with the same --folder as during the take."
                )
        except NodeError:
            if node not in optional_nodes:
                raise
            logger.debug("Omitting node %s from take %s", node, log.name, exc_info=True)
            continue
        files += [
            RemoteFile(master, node, recording_id, part, size_bytes)
            for part, size_bytes in reply.sizes.items()
        ]
    return files


def _should_have_files(node: str, log: TakeLog) -> bool:
    """Return whether `node` must have recorded a file that the master has not verified yet.

    The statistics alone cannot decide this, because they count no frames for a node that was
    disconnected when the take stopped.
    """
    if log.collected or format_part_filename(node, 1) in log.checksums:
        return False
    if log.interval.stop_ns - log.interval.start_ns >= _MIN_DURATION_WITH_FRAMES_NS:
        return True
    statistics = log.statistics.cameras if log.statistics else {}
    cameras = log.settings.nodes[node].get_camera_names(node).values()
    return any(camera in statistics and statistics[camera].frames for camera in cameras)


def _add_take_to_study(session: CaptureSession, log: TakeLog) -> TakeLog:
    """Recompute the statistics from the downloaded files, and write the take's `take.json`.

    The statistics can change, because a disconnected node continues to record.
    """
    study, directory = session.study, session.study.get_take_directory(log.name)
    stream_times_ns = read_stream_times(directory, RecordedSource())
    if log.purpose == "sync" and stream_times_ns:
        log = _add_measured_latency(log, directory, stream_times_ns)
    elif log.latency_ns is None and stream_times_ns:
        if session.latency_ns is None:
            raise PolarrigError(
                "The files are copied and verified, but the frames cannot be matched while the "
                "cameras' latencies are unknown. Record a take with `--purpose sync`, then "
                "collect again."
            )
        log = log.copy_with(latency_ns=session.latency_ns)
    statistics = compute_recording_statistics(
        stream_times_ns, log.offsets_ns, log.interval, log.settings
    )
    log = session.save_log(log.copy_with(statistics=statistics))
    if stream_times_ns and log.name not in study.take_names():
        study.add_take(_build_take_info(log, directory))
    return session.save_log(log.copy_with(collected=True))


def _add_measured_latency(log: TakeLog, directory: Path, stream_times_ns: StreamTimes) -> TakeLog:
    """Return a sync take's log with its latencies, or with a defect if the measurement fails."""
    try:
        latency_ns = measure_latency_ns(open_recorded_views(directory, RecordedSource()))
    except PolarrigError as error:
        logger.debug("Cannot measure the latencies in take %s", log.name, exc_info=True)
        statistics = compute_recording_statistics(stream_times_ns, {}, log.interval, log.settings)
        return log.copy_with(defects=(*log.defects, format_sync_failure(statistics, error)))
    return log.copy_with(latency_ns=latency_ns)


def format_sync_failure(statistics: CaptureStatistics, error: PolarrigError) -> str:
    """Return why a sync take gave no latencies: dropped frames if there are many, else `error`."""
    losses = [
        f"{name} has {camera.frames} of {camera.frames + camera.dropped}"
        for name, camera in statistics.cameras.items()
        if camera.dropped > _MAX_SYNC_DROPPED_FRACTION * (camera.frames + camera.dropped)
    ]
    if not losses:
        return str(error)
    return (
        f"The latencies cannot be measured, because frames were dropped: {', '.join(losses)}. "
        "Close other programs on those nodes, check their cables, and record it again."
    )


def _build_take_info(log: TakeLog, directory: Path) -> TakeInfo:
    source = RecordedSource(latency_ns=log.offsets_ns)
    info = TakeInfo(
        name=log.name,
        subject=log.subject,
        purpose=log.purpose,
        calibration=log.calibration,
        source=source,
    )
    first_frame_ns = int(Take(info, open_recorded_views(directory, source)).times_ns[0])
    boundaries_ns = [*(start_ns for _, start_ns in log.actions), log.interval.stop_ns]
    boundaries_s = [max(0, time_ns - first_frame_ns) / 1e9 for time_ns in boundaries_ns]
    actions = tuple(
        ActionInterval(name=name, start_s=start_s, end_s=end_s)
        for (name, _), (start_s, end_s) in zip(log.actions, pairwise(boundaries_s), strict=True)
    )
    return info.model_copy(update={"actions": actions})
