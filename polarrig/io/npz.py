"""Reading untrusted `.npz` files."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from polarrig.utils.arrays import FloatArray

MAX_UNPACKED_BYTES = 2**30


def read_npz(path: Path, keys: Iterable[str]) -> dict[str, FloatArray]:
    """Return the arrays of `keys` from the file at `path`. Absent keys are omitted.

    Raises:
        ValueError: The file is damaged, exceeds `MAX_UNPACKED_BYTES` uncompressed, or a requested
            array needs pickle. The message is a clause for the caller's error message.
        FileNotFoundError: The file does not exist.
        PermissionError: The file is not readable.
    """
    try:
        with zipfile.ZipFile(path) as zip_file:
            unpacked_bytes = sum(member.file_size for member in zip_file.infolist())
        if unpacked_bytes > MAX_UNPACKED_BYTES:
            raise ValueError(
                f"it unpacks to over {MAX_UNPACKED_BYTES / 2**30:g} GB ({unpacked_bytes:,} bytes)"
            )
        with np.load(path, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in keys if key in archive}
    except (ValueError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # Corrupt data raises anything from EOFError to NotImplementedError.
        raise ValueError(f"it is damaged, or not an .npz file ({error})") from error
