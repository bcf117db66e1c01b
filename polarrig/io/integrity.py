"""Verification of a take's files, and the digest of their contents."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import Field

from polarrig.errors import (
    DamagedRecording,
    make_missing_footage_error,
    make_unavailable_input_error,
)
from polarrig.io.digests import DigestCache
from polarrig.io.file_references import get_external_paths
from polarrig.io.images import IMAGE_SUFFIXES
from polarrig.io.mcap_index import has_footer
from polarrig.phspd.layout import TakeFiles
from polarrig.recording import list_recording_paths
from polarrig.take import RecordedSource, TakeInfo
from polarrig.utils.files import compute_fingerprint, list_visible_names, write_text
from polarrig.utils.strict_model import StrictModel
from polarrig.verdict import LOG_FILENAME, RecordingOutcome

_LOSSES_FILENAME = "losses.json"
_MISSING_DIGEST = "missing"
_DATA_SUFFIXES = (*IMAGE_SUFFIXES, ".json")


class AcceptedLosses(StrictModel):
    """The contents of a take's `losses.json`."""

    version: Literal[1] = 1
    files: dict[str, str] = Field(default_factory=dict)
    """By name, the digest of each damaged file when its loss was accepted, or "missing"."""


@dataclass(frozen=True)
class TakeIntegrity:
    """Checks one take's files. An instance examines each file once, so create one per check.

    Attributes:
        name: The take's name.
        directory: The take's directory.
        cache: The take's memoized digests.
    """

    name: str
    directory: Path
    cache: DigestCache

    @property
    def has_accepted_losses(self) -> bool:
        """Whether a recorded file is damaged or missing, and the user has accepted that."""
        return any(self._recording_digests.get(name) == loss for name, loss in self._losses.items())

    def find_damaged_files(self) -> dict[str, str]:
        """Return, by file name, the defect of each recorded file whose loss is not accepted.

        Raises:
            InputUnavailable: A file cannot be read.
        """
        return {
            name: defect
            for name, digest in self._recording_digests.items()
            if digest != self._losses.get(name) and (defect := self._describe_defect(name, digest))
        }

    def verify_recording(self) -> None:
        """Check that the recorded files are as they were collected. Imported takes have none.

        Raises:
            DamagedRecording: A file is missing, truncated or altered.
            InputUnavailable: A file cannot be read.
        """
        if defects := self.find_damaged_files():
            causes = "; ".join(f"{name} {defect}" for name, defect in defects.items())
            remedy = "Restore it from a backup"
            if self._log and self._log.on_nodes:
                remedy += ", or fetch the nodes' copies with `polarrig collect`"
            raise DamagedRecording(
                f"The recording in {self.directory} is damaged: {causes}. {remedy}. If it is "
                "permanently lost, use what remains with "
                f"`polarrig collect STUDY --accept-loss {self.name}`."
            )

    def accept_losses(self) -> dict[str, str]:
        """Accept the damaged files in their present state, and return `find_damaged_files()`.

        The original checksums remain valid, so a file can still be restored.
        """
        if defects := self.find_damaged_files():
            files = self._losses | {name: self._recording_digests[name] for name in defects}
            text = AcceptedLosses(files=files).model_dump_json(indent=2)
            write_text(self.directory / _LOSSES_FILENAME, text)
        return defects

    def compute_content_digest(self, info: TakeInfo, *, allow_offline: bool = True) -> str:
        """Verify the take, and return a digest of every byte that is read from it.

        Args:
            info: The take's metadata, with resolved paths.
            allow_offline: Whether imported footage that is entirely unreachable keeps its last
                digest, so that unplugging a disk outdates no result.

        Raises:
            DamagedRecording: A recorded file is missing, truncated or altered.
            InputUnavailable: A file cannot be read.
        """
        self.verify_recording()
        digests = dict(self._recording_digests) if isinstance(info.source, RecordedSource) else {}
        for role, path in get_external_paths(info).items():
            with _translate_os_errors(path):
                if paths := _list_external_files(info, role, Path(path)):
                    digests[role] = self.cache.compute_digest(role, paths)
                elif allow_offline:
                    digests[role] = self.cache.get_last_digest(role)
                else:
                    raise make_missing_footage_error(path)
        return compute_fingerprint(digests)

    @property
    def checksums(self) -> Mapping[str, str]:
        """By file name, the SHA-256 in the recording log. Empty if there is no log."""
        return self._log.checksums if self._log else {}

    @cached_property
    def _log(self) -> RecordingOutcome | None:
        path = self.directory / LOG_FILENAME
        return RecordingOutcome.from_json_file(path) if path.exists() else None

    @cached_property
    def _losses(self) -> dict[str, str]:
        path = self.directory / _LOSSES_FILENAME
        return AcceptedLosses.from_json_file(path).files if path.exists() else {}

    @cached_property
    def _recording_digests(self) -> dict[str, str]:
        """By name, the digest of each MCAP file that exists or has a checksum."""
        digests = dict.fromkeys(self.checksums, _MISSING_DIGEST)
        with _translate_os_errors(self.directory):
            for path in list_recording_paths(self.directory):
                digests[path.name] = self.cache.compute_digest(
                    path.name, [str(path)], "sha256" if path.name in self.checksums else "xxh3"
                )
        return digests

    def _describe_defect(self, name: str, digest: str) -> str:
        """Return what is wrong with a recorded file, or "" if it is intact."""
        # A node that crashed leaves a truncated file, which its checksum then vouches for.
        if digest == self.checksums.get(name):
            return ""
        if digest == _MISSING_DIGEST:
            return "is missing"
        with _translate_os_errors(self.directory):
            if not has_footer(self.directory / name):
                return "is truncated"
        if name in self.checksums:
            return f"differs from its checksum in {LOG_FILENAME}"
        return ""


@contextmanager
def _translate_os_errors(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise make_unavailable_input_error(error.filename or path, error) from error


def _list_external_files(info: TakeInfo, role: str, path: Path) -> list[str]:
    """List the files that the take reads at `path`. There are none if it is offline."""
    if role != "dataset":
        return _list_data_files(path)
    files = TakeFiles(path, info.name)
    paths = [files.get_image_directory(camera) for camera in files.find_cameras()]
    paths += [files.get_polar_lossless_path(0).parent, files.times_path]
    return [file for data_path in paths for file in _list_data_files(data_path)]


def _list_data_files(path: Path) -> list[str]:
    if path.is_file():
        return [str(path)]
    names = sorted(list_visible_names(path)) if path.is_dir() else []
    prefix = f"{path}{os.sep}"
    return [prefix + name for name in names if name.lower().endswith(_DATA_SUFFIXES)]
