"""Export whole takes in PHSPD's layout: run their chunks, then write their tables.

A take is in the manifest, and has a `pose` directory, only while all its files are complete and
consistent.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from annotate.export.dataset.chunks import ChunkPart, ExportChunk, create_take_writer
from annotate.export.dataset.labels import MISSING_POLARIZATION_REASON
from annotate.export.dataset.pinholes import create_pinhole_views
from annotate.export.file_operations import remove_path
from annotate.export.inventory import are_files_intact, record_files
from annotate.export.take import ExportTake, discard_frames
from annotate.labels import Labels
from annotate.parallel.workers import WorkerPool
from annotate.storage.takes import LoadedTake
from polarrig.errors import PolarrigError
from polarrig.geometry.transforms import transform_points
from polarrig.phspd.labels import BodyLabels
from polarrig.phspd.layout import POLAR_CAMERA, TakeFiles
from polarrig.phspd.manifest import TakeEntry
from polarrig.phspd.views import NO_IMAGE
from polarrig.phspd.writer import TakeWriter
from polarrig.utils.arrays import FloatArray, IntArray
from polarrig.utils.files import compute_checksum

logger = logging.getLogger(__name__)

FRAMES_PER_CHUNK = 100
_QUALITY_METRICS = ("joint_miss_m", "reprojection_px", "cloud_miss_m", "polar_miss_m", "jitter_m")


def find_current_entry(take: ExportTake) -> TakeEntry | None:
    """Return the take's manifest entry if its exported files are up to date, and else None."""
    record = take.state.read_record("take", _get_record_inputs(take))
    directories = TakeFiles(take.state.output_directory, take.name).find_directories()
    if record is None or not are_files_intact(take.state, list(directories)):
        return None
    if record["entry"]["subject"] != take.handle.subject:  # The labels may be identical.
        return None
    calibration_path = take.state.output_directory / record["entry"]["calibration"]
    if calibration_path.exists() and compute_checksum(calibration_path) == record["calibration"]:
        return TakeEntry.model_validate(record["entry"])
    return None


def split_frames(take: ExportTake) -> list[range]:
    """Return the take's frames as consecutive ranges, one for each export job."""
    return take.split_frames(FRAMES_PER_CHUNK)


def write_takes(
    takes: Sequence[ExportTake], pool: WorkerPool
) -> Iterator[tuple[ExportTake, TakeEntry | str]]:
    """Write `takes` on `pool`, and yield each as it finishes, with its entry or error message."""
    pending_chunks: dict[str, list[ExportChunk]] = {}
    for take in takes:
        remove_path(TakeFiles(take.state.output_directory, take.name).joints_path.parent)
        pending_chunks[take.name] = [ExportChunk(take, frames) for frames in split_frames(take)]
    jobs = [chunk for chunks in pending_chunks.values() for chunk in chunks]
    remaining_counts = Counter(job.take.name for job in jobs)
    for outcome in pool.run_jobs("Exporting frames", ExportChunk.write_files, jobs):
        take = outcome.job.take
        remaining_counts[take.name] -= 1
        if take.name in pending_chunks and (outcome.error or not remaining_counts[take.name]):
            chunks = pending_chunks.pop(take.name)
            try:
                yield take, outcome.error or _finalize_take(take, chunks)
            except PolarrigError as error:
                logger.debug("Cannot finalize %s", take.name, exc_info=True)
                yield take, str(error)


def _get_record_inputs(take: ExportTake) -> tuple[object, ...]:
    return take.handle.digest, take.labels_digest, take.flagged_frames, take.options.blur_faces


def _finalize_take(take: ExportTake, chunks: Sequence[ExportChunk]) -> TakeEntry:
    """Merge the chunks' records, write the take's tables, and delete all other files."""
    handle, writer = take.handle, create_take_writer(take)
    blank_frames = _merge_chunk_records(chunks, "images", writer)
    blank_polar_frames = blank_frames.get(POLAR_CAMERA, [])
    labels = discard_frames(take.labels, blank_polar_frames, MISSING_POLARIZATION_REASON)
    boxes = _merge_chunk_records(chunks, "labels", writer)
    bodies = transform_labels(labels, writer.rig[POLAR_CAMERA].camera_from_world)
    writer.write_times(_compute_exposure_times_ns(handle.loaded, blank_frames))
    writer.write_boxes(bodies.frames, {camera: np.array(rows) for camera, rows in boxes.items()})
    writer.write_bodies(bodies)
    discarded_frames = np.flatnonzero(~labels.labelled)
    entry = writer.finalize_take(
        subject=handle.subject,
        frames=take.frame_count,
        fps=round(handle.loaded.fps, 3),
        discarded={int(frame): str(labels.discards[frame]) for frame in discarded_frames},
        missing=blank_frames,
        actions=handle.info.actions,
        faces_blurred=take.options.blur_faces,
        shown_with=tuple(other.handle.name for other in take.other_people),
        quality=_summarize_quality(labels, take.flagged_frames),
    )
    _delete_unlisted_files(writer)
    calibration_checksum = compute_checksum(writer.files.root / entry.calibration)
    take.record_source()
    take.state.write_record(
        "take",
        _get_record_inputs(take),
        entry=entry.model_dump(mode="json"),
        calibration=calibration_checksum,
    )
    checksums_name = writer.files.checksums_path.relative_to(writer.files.root).as_posix()
    checksums = writer.checksums | {checksums_name: entry.checksums}
    record_files(take.state, list(writer.files.find_directories()), checksums)
    return entry


def _merge_chunk_records(
    chunks: Sequence[ExportChunk], part: ChunkPart, writer: TakeWriter
) -> dict[str, list[Any]]:
    """Add the chunks' checksums to `writer`, and return their concatenated per-camera lists."""
    merged: dict[str, list[Any]] = {}
    for chunk in chunks:
        if (record := chunk.read_record(part)) is None:
            raise PolarrigError(
                f"The workers' files are not in {writer.files.root}. Export to a file system that "
                "they share with this machine."
            )
        writer.checksums.update(record["checksums"])
        for camera, values in record["by_camera"].items():
            merged.setdefault(camera, []).extend(values)
    return merged


def _delete_unlisted_files(writer: TakeWriter) -> None:
    files = writer.files
    expected_paths = {files.checksums_path, *(files.root / path for path in writer.checksums)}
    for directory in list(files.find_directories()):
        existing_paths = set(directory.iterdir())
        is_unused = existing_paths.isdisjoint(expected_paths)
        for path in [directory] if is_unused else existing_paths - expected_paths:
            remove_path(path)


def _compute_exposure_times_ns(
    take: LoadedTake, blank_frames: Mapping[str, list[int]]
) -> dict[str, IntArray]:
    """Return each exported camera's exposure times, relative to the take's first frame."""
    times_ns = {}
    for view in create_pinhole_views(take.rig):
        name, source_name = view.camera.name, view.source_camera.name
        frames = np.arange(len(take))
        times_s = take.get_times_s(frames, source_name if source_name in take.views else None)
        times_ns[name] = np.rint(times_s * 1e9).astype(np.int64)
        # The polarization camera's times define the frames, even where it has no image.
        if name != POLAR_CAMERA:
            times_ns[name][blank_frames.get(name, [])] = NO_IMAGE
    return times_ns


def transform_labels(labels: Labels, camera_from_world: FloatArray) -> BodyLabels:
    """Return the labelled frames' parameters and joints in a camera's frame."""
    frames = np.flatnonzero(labels.labelled)
    poses, joints = labels.poses[frames], transform_points(camera_from_world, labels.joints[frames])
    if len(frames):
        rotation = Rotation.from_matrix(camera_from_world[:3, :3])
        poses[:, 0] = (rotation * Rotation.from_rotvec(poses[:, 0])).as_rotvec()
    # SMPL rotates about its pelvis, not its origin, so the translation follows the pelvis.
    translations = labels.translations[frames] + joints[:, 0] - labels.joints[frames, 0]
    return BodyLabels(frames, translations, np.tile(labels.betas, (len(frames), 1)), poses, joints)


def _summarize_quality(labels: Labels, flagged_frames: Sequence[int]) -> dict[str, float]:
    """Return each metric's median over the labelled frames, and the fraction that is flagged."""
    metrics = labels.evidence[labels.labelled]
    finite_values = {name: metrics[name][np.isfinite(metrics[name])] for name in _QUALITY_METRICS}
    quality = {name: np.median(values) for name, values in finite_values.items() if len(values)}
    if len(metrics):
        quality["flagged_share"] = np.isin(np.flatnonzero(labels.labelled), flagged_frames).mean()
    return {name: round(float(value), 5) for name, value in quality.items()}
