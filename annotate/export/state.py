"""The state that an export stores in its output directory, so that reruns are incremental."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import unquote

from pydantic import TypeAdapter

from polarrig.utils.files import compute_fingerprint, escape_path_component, write_text

logger = logging.getLogger(__name__)

STATE_DIRECTORY = ".export"
EXPORT_VERSION = 5
"""Part of every record's fingerprint. Increment it when a code change alters the output."""

type StateAttribute = Literal["subject", "people", "labels", "source"]
"""A value that stays valid when the inputs change.

- `subject`: the take's subject, since the take may be deleted before the subject withdraws.
- `people`: in a take with several people, all of their subjects, for the same reason.
- `labels`: the digest of the labels that the exported files were written from.
- `source`: the content digest of the recorded files at that time, and the number of labels.
"""
_ATTRIBUTE_ADAPTERS: dict[StateAttribute, TypeAdapter[Any]] = {
    "subject": TypeAdapter(str),
    "people": TypeAdapter(list[str]),
    "labels": TypeAdapter(str),
    "source": TypeAdapter(tuple[str, int]),
}
_RECORD_ADAPTER = TypeAdapter(dict[str, Any])


@dataclass(frozen=True)
class ExportState:
    """The stored state of one take in one format.

    A record is valid only for the inputs that it was written with. An attribute is always valid.
    """

    output_directory: Path
    format_name: str
    take_name: str

    @classmethod
    def find_all(cls, output_directory: Path) -> list[Self]:
        """Return the state of every take in `output_directory`, in every format."""
        return [
            cls(output_directory, directory.parent.name, unquote(directory.name))
            for directory in output_directory.glob(f"{STATE_DIRECTORY}/*/*/")
        ]

    @property
    def directory(self) -> Path:
        """The directory that holds this state's files."""
        format_directory = self.output_directory / STATE_DIRECTORY / self.format_name
        return format_directory / escape_path_component(self.take_name)

    def read_record(self, name: str, inputs: Sequence[object]) -> dict[str, Any] | None:
        """Return a record's values, or None if it is missing, corrupt or for other `inputs`."""
        values = read_state_file(self._get_record_path(name), _RECORD_ADAPTER) or {}
        fingerprint = values.pop("inputs", None)
        return values if fingerprint == _fingerprint_record(inputs, values) else None

    def write_record(self, name: str, inputs: Sequence[object], **values: Any) -> None:
        """Store `values` with the fingerprint of `inputs`. Both must be serializable as JSON."""
        record = {"inputs": _fingerprint_record(inputs, values), **values}
        write_text(self._get_record_path(name), json.dumps(record))

    def read_attribute(self, name: StateAttribute) -> Any:
        """Return an attribute's value, or None if it is missing or corrupt."""
        return read_state_file(self.directory / name, _ATTRIBUTE_ADAPTERS[name])

    def write_attribute(self, name: StateAttribute, value: object) -> None:
        """Store an attribute as JSON, unless it already has this value."""
        if self.read_attribute(name) != value:
            write_text(self.directory / name, json.dumps(value))

    def _get_record_path(self, name: str) -> Path:
        return self.directory / f"{name}.json"


def read_state_file[Value](path: Path, adapter: TypeAdapter[Value]) -> Value | None:
    """Return a JSON file's value, or None if it is missing, corrupt or of another type."""
    try:
        return adapter.validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        logger.debug("Ignoring the corrupt state file %s", path, exc_info=True)
        return None


def _fingerprint_record(inputs: Sequence[object], values: dict[str, Any]) -> str:
    """Include the values, so that a record that is corrupt but still valid JSON is rejected."""
    return compute_fingerprint(EXPORT_VERSION, tuple(inputs), values)
