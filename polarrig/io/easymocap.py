"""Reading EasyMocap's calibration files, which are in OpenCV's dialect of YAML."""

import re
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from polarrig.errors import PolarrigError
from polarrig.utils.files import read_text

MAX_CALIBRATION_BYTES = 2**20
SOURCE_KEYS = "_source_keys"
"""An optional entry of a table: by field, the key and the line that the user's file has it at."""
_MAX_YAML_BRACKET_COUNT = 10_000
"""Bounds the nesting depth, because OpenCV's YAML parser recurses without a limit."""
type CalibrationTable = dict[str, Any]


def read_easymocap_tables(path: Path, read_poses: bool) -> list[CalibrationTable]:
    """Convert EasyMocap's intri.yml and extri.yml to camera tables with Anipose's keys."""
    directory = path if path.is_dir() else path.parent
    files = {file.name.lower().replace(".yaml", ".yml"): file for file in directory.glob("*")}
    if not path.is_dir() and path not in (files.get("intri.yml"), files.get("extri.yml")):
        raise PolarrigError(
            f"{path} is not an existing EasyMocap intri.yml or extri.yml. Check the path."
        )
    if "intri.yml" not in files:
        raise PolarrigError(
            f"{directory} contains no intri.yml. Give the path of the calibration file."
        )
    intrinsics = _YamlFile.read(files["intri.yml"])
    extrinsics_path = files.get("extri.yml", directory / "extri.yml")
    extrinsics = _YamlFile.read(extrinsics_path) if read_poses else _YamlFile(extrinsics_path)
    if "names" not in intrinsics.values:
        raise PolarrigError(f"{intrinsics.path} has no key `names`. List the cameras under it.")
    names = np.array(intrinsics.values["names"], object).ravel().tolist()
    # "none" is EasyMocap's marker for a disabled camera.
    return [
        _build_easymocap_table(name, intrinsics, extrinsics) for name in names if name != "none"
    ]


def _build_easymocap_table(
    name: object, intrinsics: "_YamlFile", extrinsics: "_YamlFile"
) -> CalibrationTable:
    size = [intrinsics.values.get(f"{side}_{name}", 0) for side in "WH"]
    table: CalibrationTable = {"name": name, "size": [0, 0] if -1 in size else size}
    source_keys = {
        "name": intrinsics.describe_key("names"),
        "size": " or ".join(intrinsics.describe_key(f"{side}_{name}") for side in "WH"),
    }
    for field, file, prefixes in (
        ("matrix", intrinsics, ["K"]),
        ("distortions", intrinsics, ["dist", "D"]),
        ("rotation", extrinsics, ["R", "Rot"]),
        ("translation", extrinsics, ["T"]),
    ):
        keys = [f"{prefix}_{name}" for prefix in prefixes]
        key = next((key for key in keys if key in file.values), keys[0])
        source_keys[field] = file.describe_key(key)
        if key in file.values:
            table[field] = file.values[key]
    return table | {SOURCE_KEYS: source_keys}


@dataclass(frozen=True)
class _YamlFile:
    """The top-level entries of a file in OpenCV's dialect of YAML."""

    path: Path
    text: str = ""
    values: CalibrationTable = dataclass_field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Parse a file, or raise a `PolarrigError` that names the line or the key at fault."""
        file = cls(path, read_text(path, MAX_CALIBRATION_BYTES))
        storage = file._parse_text()
        for key in storage.root().keys():  # noqa: SIM118 - A `FileNode` is not a mapping.
            if key in file.values:
                raise PolarrigError(f"{path}: {file.describe_key(key)} occurs twice. Remove one.")
            try:
                file.values[key] = _convert_yaml_node(storage.getNode(key))
            except (cv2.error, SystemError, AttributeError, RecursionError) as error:
                raise PolarrigError(
                    f"{path}: {file.describe_key(key)} is not an OpenCV matrix; expected `rows`, "
                    "`cols`, `dt`, and `data` with rows times cols numbers. Correct it there."
                ) from error
        return file

    def describe_key(self, key: str) -> str:
        """Return the key with the file's name, and with its line number if it is present."""
        match = re.search(rf"^[ \t]*{re.escape(key)}[ \t]*:", self.text, re.MULTILINE)
        line = f", line {len(self.text[: match.end()].splitlines())}" if match else ""
        return f"`{key}` ({self.path.name}{line})"

    def _parse_text(self) -> Any:
        # OpenCV requires `%YAML` at the very start, so leading comments are stripped.
        body = re.sub(r"\A(?:\s|#.*)*+", "", self.text)
        storage = cv2.FileStorage()
        cause = "it has no keys"
        if body.count("[") > _MAX_YAML_BRACKET_COUNT:
            cause = f"it has over {_MAX_YAML_BRACKET_COUNT} opening brackets"
        else:
            try:
                storage.open(body + "\n", cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
                if storage.root().isMap():
                    return storage
            except cv2.error as error:
                cause = str(error.err)
                if match := re.search(r"\((\d+)\): (.*)", error.func):
                    stripped_line_count = self.text.count("\n") - body.count("\n")
                    cause = f"line {int(match[1]) + stripped_line_count}: {match[2]}"
        raise PolarrigError(
            f"{self.path} is not YAML in OpenCV's format ({cause}). Correct it, or export it "
            "again from EasyMocap."
        )


def _convert_yaml_node(node: Any) -> Any:
    """Convert a `cv2.FileNode` to nested lists, a number or a string."""
    if node.isMap():
        return node.mat().tolist()
    if node.isSeq():
        return [_convert_yaml_node(node.at(index)) for index in range(node.size())]
    if node.isReal():
        return node.real()
    return int(node.real()) if node.isInt() else node.string()
