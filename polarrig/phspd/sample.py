"""Write the sample archive: a small dataset for testing a reader before the full download."""

from dataclasses import fields
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile, ZipInfo

import numpy as np

from polarrig.phspd.dataset import Dataset, DatasetTake
from polarrig.phspd.labels import BodyLabels
from polarrig.phspd.layout import TakeFiles
from polarrig.phspd.manifest import TakeEntry
from polarrig.phspd.views import read_times
from polarrig.phspd.writer import TakeWriter, write_manifest
from polarrig.utils.files import write_atomically

SAMPLE_FRAME_COUNT = 3


def write_sample(dataset: Dataset, path: Path) -> None:
    """Write a zip archive with the first `SAMPLE_FRAME_COUNT` frames of one take per split.

    In each split, the take with the most labels among those frames is selected. If any take's
    faces are blurred, only such takes are candidates.

    Args:
        dataset: An exported dataset, which must have a manifest.
        path: The archive to write.
    """
    takes = list(dataset)
    takes = [take for take in takes if take.entry and take.entry.faces_blurred] or takes
    takes.sort(key=_count_labelled_sample_frames, reverse=True)
    takes = list({take.subject_entry.split: take for take in reversed(takes)}.values())
    with (
        TemporaryDirectory() as directory,
        write_atomically(path) as temporary_path,
        ZipFile(temporary_path, "w") as archive,
    ):
        root = Path(directory)
        entries = {take.name: _copy_first_frames(take, root) for take in takes}
        write_manifest(root, {take.subject: take.subject_entry for take in takes}, entries)
        for file in sorted(file for file in root.rglob("*") if file.is_file()):
            # `ZipInfo` has a constant timestamp, so the same dataset gives the same archive.
            member = ZipInfo(f"sample/{file.relative_to(root).as_posix()}")
            member.external_attr = 0o644 << 16  # The upper 16 bits are the Unix permissions.
            archive.writestr(member, file.read_bytes())


def _count_labelled_sample_frames(take: DatasetTake) -> int:
    assert take.entry
    frames = range(min(SAMPLE_FRAME_COUNT, take.frame_count))
    return sum(frame not in take.entry.discarded for frame in frames)


def _copy_first_frames(take: DatasetTake, root: Path) -> TakeEntry:
    """Copy the sample frames of `take` into the dataset at `root`, and return their entry."""
    assert take.entry
    writer = TakeWriter(TakeFiles(root, take.name), take.rig)
    frame_count = min(SAMPLE_FRAME_COUNT, take.frame_count)
    for frame in range(frame_count):
        for file in take.files.list_frame_paths(take.entry.sizes, frame):
            if take.files.has_lossless_images or file != take.files.get_polar_lossless_path(frame):
                writer.write_file(root / file.relative_to(take.files.root), file.read_bytes())

    row_count = int(np.searchsorted(take.bodies.frames, frame_count))
    columns = (getattr(take.bodies, field.name)[:row_count] for field in fields(BodyLabels))
    writer.write_bodies(BodyLabels(*columns))
    box_lines = take.files.boxes_path.read_bytes().splitlines(keepends=True)
    writer.write_file(writer.files.boxes_path, b"".join(box_lines[:row_count]))
    times_ns = read_times(take.files)
    writer.write_times({camera: times[:frame_count] for camera, times in times_ns.items()})
    return writer.finalize_take(
        **take.entry.model_dump(include={"subject", "fps", "faces_blurred"}),
        frames=frame_count,
        discarded={
            frame: reason for frame, reason in take.entry.discarded.items() if frame < frame_count
        },
        missing={
            camera: [frame for frame in frames if frame < frame_count]
            for camera, frames in take.entry.missing.items()
        },
    )
