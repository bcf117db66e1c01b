"""A study: the directory that holds the settings, calibrations, takes and results."""

import logging
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import tomlkit
from filelock import FileLock

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Rig
from polarrig.io.calibration_files import format_calibration_toml, read_calibration
from polarrig.io.digests import DigestCache
from polarrig.io.file_references import resolve_file_references
from polarrig.io.footage import open_footage_views
from polarrig.io.integrity import TakeIntegrity
from polarrig.io.rgbd.views import open_rgbd_views
from polarrig.people import parse_person_name
from polarrig.phspd.views import open_phspd_views
from polarrig.recording import open_recorded_views
from polarrig.selection import ExclusionReason, TakeSelection
from polarrig.settings import StudySettings, SubjectSettings
from polarrig.take import FootageSource, PhspdSource, RecordedSource, RgbdSource, Take, TakeInfo
from polarrig.utils.files import escape_path_component, make_natural_sort_key, read_text, write_text

logger = logging.getLogger(__name__)

MAX_SETTINGS_BYTES = 2**20

_INITIAL_SETTINGS = """\
# A polarrig study. Settings that are left out keep their defaults; the manual lists them.
version = 1
"""


@dataclass(frozen=True)
class Study:
    """Access to a study directory. Create instances with `open` or `open_or_create`.

    Attributes:
        root: The directory that contains `study.toml`.
    """

    root: Path

    @classmethod
    def open(cls, root: "Study | Path | str") -> "Study":
        """Open an existing study and validate its settings.

        Args:
            root: The study directory. A `Study` is returned unchanged.

        Raises:
            PolarrigError: `study.toml` is missing or invalid.
        """
        if isinstance(root, Study):
            return root
        study = cls(Path(root).resolve())
        if not study.settings_path.is_file():
            raise PolarrigError(
                f"{root} is not a study: it has no study.toml. Check the path, or create a study "
                "with `polarrig init`, `polarrig import` or `polarrig simulate`."
            )
        _ = study.settings  # Invalid settings must stop a command before it has any effect.
        return study

    @classmethod
    def open_or_create(cls, root: Path | str) -> "Study":
        """Open the study at `root`, first creating the directory and `study.toml` if missing.

        Raises:
            PolarrigError: `root` is a file, or its `study.toml` is invalid.
        """
        study = cls(Path(root))
        if study.root.is_file():
            raise PolarrigError(f"{root} is a file. Give a directory for the study.")
        study.root.mkdir(parents=True, exist_ok=True)
        with study.lock:
            if not study.settings_path.exists():
                write_text(study.settings_path, _INITIAL_SETTINGS)
                logger.info("Created a study in %s", study.root)
        return cls.open(root)

    # Settings

    @property
    def settings_path(self) -> Path:
        return self.root / "study.toml"

    @property
    def lock(self) -> FileLock:
        """The reentrant lock for changing the settings, or adding a calibration or an import."""
        return FileLock(self.root.resolve() / ".settings.lock", is_singleton=True)

    @cached_property
    def settings(self) -> StudySettings:
        """The validated contents of `study.toml`, read once and updated by `editing`."""
        return self._parse_settings(read_text(self.settings_path, MAX_SETTINGS_BYTES))

    def _parse_settings(self, text: str) -> StudySettings:
        try:
            return StudySettings.from_dict(tomllib.loads(text), self.settings_path)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            hint = ", and in a path write / instead of \\" if "\\" in text else ""
            raise PolarrigError(
                f"{self.settings_path}: {error}. Correct it there{hint}."
            ) from error

    @contextmanager
    def editing(self) -> Iterator[Any]:
        """Edit `study.toml` under the study's lock, preserving its comments and formatting.

        Yields:
            A dictionary-like TOML document, which is validated and saved when the block ends.

        Raises:
            PolarrigError: The settings are invalid before or after the edit. Nothing is saved.
        """
        with self.lock:
            text = read_text(self.settings_path, MAX_SETTINGS_BYTES)
            self._parse_settings(text)  # The file may have changed since the study was opened.
            document = tomlkit.parse(text)
            yield document
            text = tomlkit.dumps(document)
            self.__dict__["settings"] = self._parse_settings(text)  # Updates the cached property.
            write_text(self.settings_path, text)

    # Subjects

    def get_subject(self, name: str) -> SubjectSettings:
        """Return the settings of subject `name`, or the defaults if it is not listed."""
        return self.settings.subjects.get(name, SubjectSettings())

    def list_shown_subjects(self, take: TakeInfo) -> set[str]:
        """Return the take's own subject, and each of its people who is named in `study.toml`."""
        unassigned = (
            name
            for name in self.settings.subjects
            if name.startswith(f"{take.name}_person") and self.resolve_take_name(name) == take.name
        )
        return {take.subject, *filter(None, self.settings.get_take_people(take.name)), *unassigned}

    def add_subject(self, name: str, subject: SubjectSettings) -> None:
        """Add `subject` to `study.toml`, unless a subject called `name` already exists."""
        with self.editing() as settings:
            subjects = settings.setdefault("subjects", tomlkit.table(is_super_table=True))
            subjects.setdefault(name, subject.model_dump(exclude_defaults=True))

    def get_subject_directory(self, name: str) -> Path:
        """Return the directory of the results for subject `name`."""
        return self.root / "results" / "subjects" / escape_path_component(name)

    # Calibrations

    def get_calibration_path(self, name: str) -> Path:
        """Return the path of calibration `name`, such as "v1"."""
        return self.root / "calibrations" / f"{escape_path_component(name)}.toml"

    def add_calibration(self, rig: Rig, *, make_default: bool = True) -> str:
        """Store a calibration as the next version, unless an identical version exists.

        Args:
            rig: The calibrated cameras.
            make_default: Whether new takes should use this calibration.

        Returns:
            The name of the new or identical version, such as "v2".
        """
        text = format_calibration_toml(rig)
        with self.lock:  # Without the lock, concurrent imports could choose the same version.
            paths = (self.get_calibration_path(f"v{version}") for version in count(1))
            path = next(path for path in paths if not path.exists() or read_text(path) == text)
            write_text(path, text)
        logger.info("Stored calibration %s in %s", path.stem, path)
        if make_default:
            with self.editing() as settings:
                settings["calibration"] = path.stem
        return path.stem

    def get_calibration_name(self, take: TakeInfo) -> str:
        """Return the name of the calibration that applies to `take`.

        An entry in `take_calibrations` has priority, then the take's own, then the default.

        Raises:
            PolarrigError: None of the three is set.
        """
        name = self.settings.take_calibrations.get(take.name, take.calibration)
        name = name or self.settings.real_calibration
        if name is None:
            raise PolarrigError(f"{take.name} has no calibration. Run `polarrig calibrate` first.")
        return name

    def rig(self, take: TakeInfo) -> Rig:
        """Read the calibrated cameras of `take`.

        Raises:
            PolarrigError: The take has no calibration, or its file is missing or invalid.
        """
        path = self.get_calibration_path(self.get_calibration_name(take))
        rig = _parse_calibration(path, read_text(path))
        # These are copies, so that the cache does not keep their `pixel_rays` in memory.
        return Rig(tuple(map(replace, rig)), rig.floor)

    # Takes

    def get_take_directory(self, name: str) -> Path:
        """Return the directory of the `take.json` and recordings of take `name`."""
        return self.root / "takes" / escape_path_component(name)

    def get_results_directory(self, take: str) -> Path:
        """Return the directory of the results for the take named `take`."""
        return self.root / "results" / "takes" / escape_path_component(take)

    def _get_take_info_path(self, name: str) -> Path:
        return self.get_take_directory(name) / "take.json"

    def take_names(self) -> list[str]:
        """Return the names of all takes, in natural order."""
        names = (unquote(path.parent.name) for path in self.root.glob("takes/*/take.json"))
        return sorted(names, key=make_natural_sort_key)

    def has_take(self, name: str) -> bool:
        """Return whether take `name` exists."""
        return self._get_take_info_path(name).exists()

    def resolve_take_name(self, name: str) -> str:
        """Return the take of the person `name`, such as "walk_person2". Other names are kept."""
        take, _ = parse_person_name(name)
        return take if not self.has_take(name) and self.has_take(take) else name

    def is_take_name_used(self, name: str) -> bool:
        """Return whether a take, or a recording that is not collected yet, has the name `name`."""
        return any(self.get_take_directory(name).glob("[!.]*"))

    def require_unused_take_name(self, name: str) -> None:
        """Raise `PolarrigError` if `name` is in use, as `is_take_name_used` defines it."""
        self._require_unregistered_take(name)
        if self.is_take_name_used(name):
            raise PolarrigError(
                f"A recording named {name!r} waits for `polarrig collect`. Use another name."
            )

    def _require_unregistered_take(self, name: str) -> None:
        if self.has_take(name):
            raise PolarrigError(f"The study already has a take {name!r}. Choose another name.")

    def validate_take_references(self) -> None:
        """Raise `PolarrigError` if `take_calibrations` or `takes` names a take that does not exist.

        A misspelled name would silently leave the intended take with the wrong calibration, or
        release a take that was meant to be excluded.
        """
        take_names = self.take_names()
        for key in ("take_calibrations", "takes"):
            for name in sorted(getattr(self.settings, key).keys() - set(take_names)):
                if self.is_take_name_used(name):
                    continue
                matches = get_close_matches(name, take_names, n=1, cutoff=0)
                hint = f"; the nearest is {matches[0]!r}" if matches else ""
                raise PolarrigError(
                    f"{self.settings_path}, at {key}: there is no take {name!r}{hint}. Correct "
                    "the line, or remove it if the take was deleted."
                )

    def find_exclusion_reason(self, take_name: str) -> ExclusionReason | None:
        """Return why a take is left out, or None if it counts. See `TakeSelection`."""
        return TakeSelection(self).find_exclusion_reason(take_name)

    def add_take(self, info: TakeInfo) -> None:
        """Register a take whose data files are complete.

        Raises:
            PolarrigError: A take with this name already exists.
        """
        self._require_unregistered_take(info.name)
        self.write_take_info(info)
        logger.info("Added take %r", info.name)

    def write_take_info(self, info: TakeInfo) -> None:
        """Write or replace a take's `take.json` atomically."""
        write_text(self._get_take_info_path(info.name), info.model_dump_json(indent=2))

    def read_take_info(self, name: str) -> TakeInfo:
        """Read the `take.json` of take `name`, and resolve the paths of files that have moved.

        Raises:
            PolarrigError: The take does not exist, is invalid, or its directory was renamed.
        """
        path = self._get_take_info_path(name)
        if not path.exists():
            raise PolarrigError(f"There is no take {name!r}. `polarrig status` lists the takes.")
        info = TakeInfo.from_json_file(path)
        if info.name != name:
            raise PolarrigError(
                f"{path.parent} holds the take {info.name!r}; expected {name!r}. Restore the "
                "directory's original name."
            )
        return resolve_file_references(info, self.root)

    def open_integrity(self, name: str, *, refresh: bool = False) -> TakeIntegrity:
        """Return the checks of the files of take `name`. `refresh` bypasses memoized digests."""
        cache_path = self.root / ".cache" / "digests" / f"{escape_path_component(name)}.json"
        cache = DigestCache(cache_path, refresh=refresh)
        return TakeIntegrity(name, self.get_take_directory(name), cache)

    def take(self, name: str) -> Take:
        """Open take `name` for reading.

        Raises:
            PolarrigError: The take does not exist, or its files are missing, damaged or invalid.
        """
        info = self.read_take_info(name)
        match info.source:
            case RecordedSource():
                self.open_integrity(name).verify_recording()
                return Take(info, open_recorded_views(self.get_take_directory(name), info.source))
            case FootageSource():
                return Take(info, open_footage_views(info.source))
            case PhspdSource():
                return Take(info, open_phspd_views(info))
            case RgbdSource():
                cache_directory = self.root / ".cache" / "indices" / escape_path_component(name)
                return Take(info, open_rgbd_views(info.source, cache_directory))


@lru_cache(maxsize=16)
def _parse_calibration(path: Path, _text: str) -> Rig:
    """Parse a calibration once for all of its takes. `_text` only invalidates the cache."""
    return read_calibration(path)
