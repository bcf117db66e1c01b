"""The options that determine what an export contains, and their persistence."""

from dataclasses import dataclass
from pathlib import Path

from annotate.export.file_operations import remove_path
from annotate.export.state import STATE_DIRECTORY


@dataclass(frozen=True)
class ExportOptions:
    """The arguments of `export` that affect a take's files, after defaults are resolved."""

    blur_faces: bool = False
    include_flagged: bool = False
    view_height_px: int | None = None
    """The height of each view in a video. None selects the format's default."""


def resolve_persistent_flag(output_directory: Path, name: str, requested: bool | None) -> bool:
    """Store and return `requested`, or return the directory's previous setting if it is None.

    A flag persists so that omitting its option on a rerun does not change what is released.
    """
    marker_path = output_directory / STATE_DIRECTORY / name
    if requested is None:
        return marker_path.exists()
    if not requested:
        remove_path(marker_path)
    elif not marker_path.exists():
        marker_path.touch()
    return requested
