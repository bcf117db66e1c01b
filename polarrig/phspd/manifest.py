"""The schema of `manifest.json`, which describes an export. The original dataset has none."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Polarimetry
from polarrig.phspd.layout import POLAR_CAMERA
from polarrig.settings import Gender, Split
from polarrig.take import ActionInterval
from polarrig.utils.strict_model import StrictModel

MANIFEST_FILE_NAME = "manifest.json"
_MAX_MANIFEST_BYTES = 2**28

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
"""The name of a file in the dataset's root. The pattern rejects paths to other directories."""
CameraName = Annotated[str, Field(pattern=r"^(polar|(color|depth)\d+)$")]
ImageDimension = Annotated[int, Field(gt=0, le=2**15)]


class SubjectEntry(StrictModel):
    """The metadata of one subject."""

    gender: Gender
    split: Split
    body_model: str
    body_model_digest: str
    """Identifies the model that the betas were fitted with. They are valid for no other."""


class TakeEntry(StrictModel):
    """The metadata of one take."""

    subject: str
    frames: int = Field(ge=0, le=10**7)
    """The number of frames, including unlabelled ones."""
    fps: float = Field(gt=0)
    calibration: FileName
    sizes: dict[CameraName, tuple[ImageDimension, ImageDimension]]
    """Each camera's (width, height) in pixels."""
    polarimetry: Polarimetry
    floor: tuple[float, float, float, float] | None = None
    """The floor plane in the polarization camera's frame, if it is known."""
    checksums: str
    """The SHA-256 of the take's `SHA256SUMS` file, which lists all its other files."""
    discarded: dict[int, str] = Field(default_factory=dict)
    """The discard reason of each unlabelled frame."""
    missing: dict[str, list[int]] = Field(default_factory=dict)
    """The frames whose image is blank, by camera."""
    actions: tuple[ActionInterval, ...] = ()
    faces_blurred: bool = False
    shown_with: tuple[str, ...] = Field(default=(), exclude_if=lambda names: not names)
    """The takes that label other people in the same images. The masks omit what they hide."""
    quality: dict[str, float] = Field(default_factory=dict)
    """Each metric's median over the labelled frames, and the fraction of them that is flagged."""


class Manifest(StrictModel):
    """The subjects, takes and top-level files of an exported dataset."""

    version: Literal[1] = 1
    subjects: dict[str, SubjectEntry] = Field(default_factory=dict)
    takes: dict[str, TakeEntry] = Field(default_factory=dict)
    spot_check: str = ""
    """The result of reviewing randomly sampled frames, as text."""
    incompatibilities: Annotated[tuple[str, ...], Field(alias="departures")] = ()
    """The dataset's incompatibilities with the PHSPD authors' readers."""
    checksums: dict[FileName, str] = Field(default_factory=dict)
    """The SHA-256 of each other file in the dataset's root."""

    @property
    def empty_splits(self) -> list[str]:
        """The splits that have no labelled frame."""
        takes = (take for take in self.takes.values() if take.frames > len(take.discarded))
        filled_splits = {self.subjects[take.subject].split for take in takes}
        return [split for split in get_args(Split) if split not in filled_splits]

    @classmethod
    def load(cls, root: Path) -> Self | None:
        """Read the manifest in the directory `root`, or return None if there is none.

        Raises:
            PolarrigError: The manifest is malformed, inconsistent or of a newer version.
        """
        if not (path := root / MANIFEST_FILE_NAME).exists():
            return None
        remedy = "Copy it again, or delete it and export again"
        manifest = cls.from_json_file(path, remedy, max_bytes=_MAX_MANIFEST_BYTES)
        for name, take in manifest.takes.items():
            if take.subject not in manifest.subjects or POLAR_CAMERA not in take.sizes:
                raise PolarrigError(
                    f"{path} lacks the subject {take.subject!r} or the camera {POLAR_CAMERA!r} "
                    f"of take {name!r}. Copy it again."
                )
        return manifest
