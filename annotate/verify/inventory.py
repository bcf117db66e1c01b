"""Compare a take's files with the layout and with their recorded checksums."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from polarrig.errors import PolarrigError, UnreadableImage
from polarrig.io.footage import list_visible_paths
from polarrig.io.images import IMAGE_SUFFIXES, read_image
from polarrig.phspd.dataset import DatasetTake
from polarrig.utils.files import compute_checksum, make_natural_sort_key, read_text

_MAX_LISTED_PATHS = 5
_MAX_CHECKSUM_FILE_BYTES = 2**30


@dataclass(frozen=True)
class FileInventory:
    """The files that are not as expected, as POSIX paths relative to the dataset's root."""

    missing: set[str]
    altered: set[str]
    unlisted: set[str]

    @classmethod
    def from_take(cls, take: DatasetTake) -> Self:
        """Check a take's files. Without a valid `SHA256SUMS`, only missing files are found."""
        root = take.files.root

        def format_path(path: Path) -> str:
            return path.relative_to(root).as_posix()

        existing = {
            format_path(path)
            for directory in take.files.find_directories()
            for path in list_visible_paths(directory)
        }
        missing = set(map(format_path, _list_required_paths(take))) - existing
        if take.entry is None:
            return cls(missing, set(), set())
        checksum_file = format_path(take.files.checksums_path)
        if checksum_file not in existing:
            return cls(missing | {checksum_file}, set(), set())
        if compute_checksum(root / checksum_file) != take.entry.checksums:
            return cls(missing, {checksum_file}, set())
        checksums = _read_checksums(root / checksum_file)
        inventory = cls.from_checksums(checksums, root, existing - {checksum_file})
        return replace(inventory, missing=inventory.missing | missing)

    @classmethod
    def from_checksums(cls, checksums: Mapping[str, str], root: Path, existing: set[str]) -> Self:
        """Compare the `existing` paths under `root` with the expected SHA-256 `checksums`."""
        altered = {
            path
            for path in checksums.keys() & existing
            if compute_checksum(root / path) != checksums[path]
        }
        return cls(checksums.keys() - existing, altered, existing - checksums.keys())

    @property
    def altered_frames(self) -> list[int]:
        """The sorted numbers of the frames that have an altered file."""
        matches = (re.search(r"_(\d+)\.\w+$", path) for path in self.altered)
        return sorted({int(match[1]) for match in matches if match})

    def describe_problems(self) -> list[str]:
        """Return one message for each of the three categories that is not empty."""
        categories = (
            (self.missing, "missing. Copy or export the dataset again."),
            (self.altered, "altered since the export. Delete them, then copy or export again."),
            (self.unlisted, "not part of the export. Delete what does not belong."),
        )
        return [
            f"{_format_path_list(paths)} {'is' if len(paths) == 1 else 'are'} {description}"
            for paths, description in categories
            if paths
        ]


def find_corrupt_images(take: DatasetTake) -> list[str]:
    """Decode every image of a take that has no checksums, and return a message if any fails."""
    files, corrupt_paths = take.files, []
    for camera in files.find_cameras():
        for path in list_visible_paths(files.get_image_directory(camera)):
            if path.suffix in IMAGE_SUFFIXES:
                try:
                    read_image(path)
                except UnreadableImage:
                    corrupt_paths.append(path.relative_to(files.root).as_posix())
    if not corrupt_paths:
        return []
    return [f"{_format_path_list(corrupt_paths)} cannot be decoded. Copy the dataset again."]


def _format_path_list(paths: Collection[str]) -> str:
    text = ", ".join(sorted(paths, key=make_natural_sort_key)[:_MAX_LISTED_PATHS])
    omitted_count = len(paths) - _MAX_LISTED_PATHS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _list_required_paths(take: DatasetTake) -> Iterator[Path]:
    """Yield the paths that the layout requires in the take's existing directories.

    A directory that is missing entirely is detected only by the checksums.
    """
    files = take.files
    yield from (files.joints_path, files.parameters_path)
    cameras = list(take.entry.sizes) if take.entry else files.find_cameras()
    all_directories = set(files.find_directories())
    image_directories = {files.get_image_directory(camera) for camera in cameras}
    # The original dataset is not documented to have label files for unlabelled frames.
    has_original_labels = not take.entry and files.joints_path.exists()
    labelled_frames = set(take.bodies.frames) if has_original_labels else set()
    for frame in range(take.frame_count):
        has_labels = take.entry or frame in labelled_frames
        directories = all_directories if has_labels else image_directories
        paths = files.list_frame_paths(cameras, frame)
        yield from (path for path in paths if path.parent in directories)


def _read_checksums(path: Path) -> dict[str, str]:
    lines = read_text(path, _MAX_CHECKSUM_FILE_BYTES).split("\n")
    try:
        return {
            name: checksum for checksum, name in (line.split("  ", 1) for line in lines if line)
        }
    except ValueError as error:
        raise PolarrigError(
            f"{path} is malformed: expected a checksum and a path on each line. "
            "Export the take again."
        ) from error
