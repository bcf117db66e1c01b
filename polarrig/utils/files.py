"""File-system helpers: bounded reads, atomic writes, portable names and content hashes."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import BinaryIO

from polarrig.errors import PolarrigError

MAX_TEXT_BYTES = 16 * 2**20
MAX_NAME_BYTES = 200

_HIDDEN_NAME_PREFIXES = (".", "__MACOSX", "Thumbs.db", "desktop.ini")
_SURROGATE_CHARACTER = re.compile("[\ud800-\udfff]")
"""Python decodes file name bytes that are not valid UTF-8 to these."""
_UNSAFE_PATH_CHARACTER = re.compile(r'[\x00-\x1f<>:"/\\|?*%]|^\.|[. ]$')
_FINGERPRINT_LENGTH = 16


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block completes.

    Missing parent directories are created.

    Raises:
        OSError: Writing failed. The error names `path` instead of the temporary path.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix is kept because NumPy and OpenCV select the format by it.
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial{path.suffix}")
    try:
        yield temporary_path
        # Without fsync, a power failure can leave an empty file under the new name.
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary_path)):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 with Unix line endings."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


@contextmanager
def open_input_file(path: Path, max_bytes: int) -> Iterator[BinaryIO]:
    """Open a user-supplied file for binary reading.

    Raises:
        PolarrigError: The file is larger than `max_bytes`, or cannot be opened or read.
    """
    try:
        if (size_bytes := path.stat().st_size) > max_bytes:
            raise PolarrigError(
                f"{path} has {size_bytes:,} bytes, which is over the limit of "
                f"{max_bytes // 2**20} MB for this file type. Check the path."
            )
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise PolarrigError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read a user-supplied UTF-8 file, with or without a byte-order mark.

    Raises:
        PolarrigError: The file is larger than `max_bytes`, unreadable or not UTF-8.
    """
    try:
        with open_input_file(path, max_bytes) as file, TextIOWrapper(file, "utf-8-sig") as text:
            return text.read()
    except UnicodeDecodeError as error:
        raise PolarrigError(
            f"{path} is not UTF-8 text. Check the path, or save the file again as UTF-8."
        ) from error


def list_visible_names(directory: Path) -> list[str]:
    """List the names in `directory`, unordered, without hidden files of macOS and Windows."""
    names = os.listdir(directory)  # noqa: PTH208
    return [name for name in names if not name.startswith(_HIDDEN_NAME_PREFIXES)]


def require_utf8(name: Path | str) -> str:
    """Return a path or name as a string that can be stored in a UTF-8 file.

    Raises:
        PolarrigError: `name` was decoded from bytes that are not valid UTF-8.
    """
    if _SURROGATE_CHARACTER.search(text := str(name)):
        raise PolarrigError(
            f"{text!a} has characters in another encoding than UTF-8, as names from old ZIP "
            "archives do. Rename it."
        )
    return text


def escape_path_component(name: str) -> str:
    """Percent-encode `name` so that it is one valid path component on every platform.

    `urllib.parse.unquote` is the inverse.

    Raises:
        PolarrigError: `name` is empty, not UTF-8, or over `MAX_NAME_BYTES` after escaping.
    """
    escaped_name = _UNSAFE_PATH_CHARACTER.sub(lambda match: f"%{ord(match[0]):02X}", name)
    size_bytes = len(require_utf8(escaped_name).encode())
    if not 0 < size_bytes <= MAX_NAME_BYTES:
        raise PolarrigError(
            f"The name {name!r} has {size_bytes} bytes as a file name; expected 1 to "
            f"{MAX_NAME_BYTES}. Choose another name."
        )
    return escaped_name


def make_natural_sort_key(name: object) -> list[str | int]:
    """Return a case-insensitive sort key that orders cam2 before cam10."""
    parts = re.split(r"(\d+)", str(name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def compute_fingerprint(*inputs: object) -> str:
    """Return a short hexadecimal digest of `inputs`, for use as a cache key.

    Values that are not JSON-serializable are hashed by their `str`. Studies store these
    digests, so any change to the serialization invalidates existing results.
    """
    text = json.dumps(inputs, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:_FINGERPRINT_LENGTH]


def compute_checksum(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
