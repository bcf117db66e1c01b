"""Locating an imported take's external files after they or the study have moved.

A path alone is not sufficient: `videos/cam1.mp4` of another recording may now be at the expected
path. Each `FileReference` therefore holds a digest of a sample of the contents, which copying
preserves. It identifies the footage. `polarrig.io.integrity` detects changes within it.

A file's role is its key in `TakeInfo.file_references`: `footage/CAMERA`, `keypoints/CAMERA`,
`timestamps` or `dataset`.
"""

import logging
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

from polarrig.phspd.layout import TakeFiles
from polarrig.take import FileReference, FootageSource, PhspdSource, RgbdSource, TakeInfo
from polarrig.utils.files import compute_fingerprint, list_visible_names

logger = logging.getLogger(__name__)

_SAMPLED_BYTES = 4096


def add_file_references(info: TakeInfo, study_directory: Path) -> TakeInfo:
    """Return `info` with each external file's digest and path relative to `study_directory`."""
    references = {}
    for role, path in get_external_paths(info).items():
        try:
            relative_path = Path(os.path.relpath(path, study_directory)).as_posix()
        except ValueError:  # Windows has no relative paths between drives.
            relative_path = path
        digest = _compute_content_digest(info, Path(path))
        references[role] = FileReference(from_study=relative_path, digest=digest)
    return info.model_copy(update={"file_references": references})


def resolve_file_references(info: TakeInfo, study_directory: Path) -> TakeInfo:
    """Return `info` with updated paths for the files that have moved together with the study.

    One file with its stored digest at its relative path proves that the footage has moved too.
    The other files at their relative paths are then used even if they have been edited since.
    """
    paths = get_external_paths(info)
    moved_paths, has_moved = {}, False
    for role, reference in info.file_references.items():
        candidate = os.path.normpath(study_directory / reference.from_study)
        if candidate != paths.get(role) and (
            digest := _compute_content_digest(info, Path(candidate))
        ):
            moved_paths[role] = candidate
            has_moved |= digest == reference.digest
    if has_moved:
        paths |= moved_paths
    return _replace_external_paths(info, paths)


def compute_take_identity(info: TakeInfo) -> dict[str, object]:
    """Return `info` as JSON-like values for cache keys, with digests in place of paths.

    The result depends on the files' contents but not on their location. Inaccessible files keep
    their stored digest, so unplugging a disk does not invalidate results.
    """
    digests = {
        role: current or stored for role, (current, stored) in _collect_digests(info).items()
    }
    info = _replace_external_paths(info, digests)
    return info.model_dump(exclude_defaults=True, exclude={"file_references"})


def is_same_take(existing: TakeInfo, reimported: TakeInfo) -> bool:
    """Return whether two imports differ only in their images' paths and their keypoint files."""
    return _dump_without_paths(existing) == _dump_without_paths(reimported) and all(
        role.startswith("keypoints/")
        or not any(digests)
        or reimported.file_references[role].digest in digests
        for role, digests in _collect_digests(existing).items()
    )


def _dump_without_paths(info: TakeInfo) -> dict[str, object]:
    empty_paths = dict.fromkeys(get_external_paths(info), "")
    return _replace_external_paths(info, empty_paths).model_dump(exclude={"file_references"})


def get_external_paths(info: TakeInfo) -> dict[str, str]:
    """Return, by role, the paths that the take reads outside its own directory."""
    paths = {f"keypoints/{camera}": path for camera, path in info.keypoints.items()}
    if isinstance(info.source, FootageSource):
        paths |= {f"footage/{camera}": path for camera, path in info.source.paths.items()}
        if info.source.timestamp_table:
            paths["timestamps"] = info.source.timestamp_table
    if isinstance(info.source, RgbdSource):
        paths |= {f"footage/{name}": file.path for name, file in info.source.recordings.items()}
    if isinstance(info.source, PhspdSource):
        paths["dataset"] = info.source.dataset
    return paths


def _replace_external_paths(info: TakeInfo, paths: Mapping[str, str]) -> TakeInfo:
    """Return `info` with each external path replaced by the entry of `paths` for its role."""
    source = info.source
    if isinstance(source, FootageSource):
        footage = {camera: paths[f"footage/{camera}"] for camera in source.paths}
        source = source.model_copy(
            update={"paths": footage, "timestamp_table": paths.get("timestamps")}
        )
    if isinstance(source, RgbdSource):
        recordings = {
            camera: recording.model_copy(update={"path": paths[f"footage/{camera}"]})
            for camera, recording in source.recordings.items()
        }
        source = source.model_copy(update={"recordings": recordings})
    if isinstance(source, PhspdSource):
        source = source.model_copy(update={"dataset": paths["dataset"]})
    keypoints = {camera: paths[f"keypoints/{camera}"] for camera in info.keypoints}
    return info.model_copy(update={"source": source, "keypoints": keypoints})


def _collect_digests(info: TakeInfo) -> dict[str, tuple[str, str]]:
    """Return, by role, the current digest and the one stored at import. Unknown ones are empty."""
    return {
        role: (
            _compute_content_digest(info, Path(path)),
            info.file_references[role].digest if role in info.file_references else "",
        )
        for role, path in get_external_paths(info).items()
    }


def _compute_content_digest(info: TakeInfo, path: Path) -> str:
    """Return a digest of the take's data at `path`, or an empty string if it is inaccessible."""
    data_paths = [path]
    try:
        if isinstance(info.source, PhspdSource):
            files = TakeFiles(path, info.name)
            data_paths = [files.get_image_directory(camera) for camera in files.find_cameras()]
        samples = [sample for data_path in data_paths for sample in _sample_contents(data_path)]
    except OSError:
        logger.debug("Cannot compute the digest of %s", path, exc_info=True)
        return ""
    return compute_fingerprint(samples) if samples else ""


def _sample_contents(path: Path) -> list[int]:
    """Return a few numbers that identify a file or directory without reading all of it.

    A file contributes its middle offset and a CRC of the bytes there. A directory contributes its
    entry count and the samples of its first, middle and last entries.
    """
    if not path.is_dir():
        with path.open("rb") as file:
            middle_offset = file.seek(file.seek(0, os.SEEK_END) // 2)
            return [middle_offset, zlib.crc32(file.read(_SAMPLED_BYTES))]
    names = sorted(list_visible_names(path))
    sampled_names = [names[0], names[(len(names) - 1) // 2], names[-1]] if names else []
    samples = [sample for name in sampled_names for sample in _sample_contents(path / name)]
    return [len(names), *samples]
