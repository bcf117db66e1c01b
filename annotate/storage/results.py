"""The result store: the cached outputs of the annotation stages, under `STUDY/results`."""

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.study import Study
from polarrig.utils.arrays import FloatArray
from polarrig.utils.files import write_atomically
from polarrig.utils.locks import acquire_lock


@dataclass(frozen=True)
class ResultStore:
    """Locates a study's cached results by their cache keys. It computes no key itself."""

    study: Study

    def open_stage_cache(self, take_name: str, stage_name: str, key: str) -> StageCache:
        """Return the cache of one stage's chunks for one take."""
        return StageCache(self.study.get_results_directory(take_name) / stage_name, key)

    def get_shape_path(self, subject: str, key: str) -> Path:
        """Return the path of a subject's body shape."""
        return self.study.get_subject_directory(subject) / f"{key}.npz"


@dataclass(frozen=True)
class StageCache:
    """One stage's arrays for one take, in a file `KEY-START.npz` for each chunk."""

    directory: Path
    key: str

    def has_chunk(self, start: int) -> bool:
        """Return whether the chunk whose first frame is `start` is stored."""
        return self._get_chunk_path(start).exists()

    def save_chunk(self, start: int, **arrays: Any) -> None:
        """Atomically store the arrays of the chunk whose first frame is `start`."""
        with write_atomically(self._get_chunk_path(start)) as temporary_path:
            np.savez(temporary_path, **arrays)

    def load_chunks(self, starts: Iterable[int], omitted_name: str = "") -> dict[str, FloatArray]:
        """Load the chunks whose first frames are `starts`, concatenated along the first axis.

        The array `omitted_name` is left out, to save memory.

        Raises:
            PolarrigError: A chunk is missing or damaged.
        """
        # `annotate` skips a take whose labels are current, even if one chunk is missing. So the
        # remedy is to delete all of the take's results.
        take_directory = self.directory.parent
        chunks = []
        for start in starts:
            chunks.append(read_arrays(self._get_chunk_path(start), take_directory))
            chunks[-1].pop(omitted_name, None)
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def list_chunk_starts(self) -> list[int]:
        """Return the first frame of each stored chunk, in ascending order."""
        paths = self.directory.glob(f"{self.key}-*.npz")
        return sorted(int(path.stem.partition("-")[2]) for path in paths)

    def delete_outdated_chunks(self, *other_current_keys: str) -> None:
        """Delete every file whose key is neither `self.key` nor in `other_current_keys`."""
        for path in self.directory.glob("*"):
            if not path.name.startswith((self.key, *other_current_keys)):
                path.unlink()

    def _get_chunk_path(self, start: int) -> Path:
        return self.directory / f"{self.key}-{start}.npz"


def read_arrays(
    path: Path, path_to_delete: Path | None = None, names: Collection[str] = ()
) -> dict[str, Any]:
    """Read a stored result.

    Args:
        path: An npz file.
        path_to_delete: What the error message tells the user to delete, if not `path` itself.
            Every result can be recomputed, so deletion is always the remedy.
        names: The arrays to read. The default is all.

    Raises:
        PolarrigError: The file is missing or damaged.
    """
    try:
        with np.load(path) as arrays:
            return {name: arrays[name] for name in names or arrays}
    except (BadZipFile, EOFError, ValueError, KeyError, FileNotFoundError) as error:
        raise PolarrigError(
            f"{path} is {'damaged' if path.exists() else 'missing'}. Delete "
            f"{path_to_delete or 'it'} and run `polarrig annotate`."
        ) from error


def lock_results(study: Study) -> AbstractContextManager[None]:
    """Return a context manager that gives exclusive write access to the study's results.

    Entering it raises `PolarrigError` if another process holds the lock.
    """
    return acquire_lock(
        study.root / ".annotate.lock",
        "Another run is annotating this study, or it is open in `polarrig review`. Wait for that "
        "to end.",
    )
