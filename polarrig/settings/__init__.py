"""The schema of `study.toml`. Every field name is a key in that file."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from polarrig.settings.annotate import AnnotateSettings
from polarrig.settings.capture import CaptureSettings
from polarrig.utils.strict_model import StrictModel
from polarrig.verdict import Verdict

Gender = Literal["female", "male", "neutral"]
Split = Literal["train", "validation", "test"]


class SubjectSettings(StrictModel):
    """A `[subjects.NAME]` table."""

    gender: Gender = "neutral"
    """Selects the file in a directory of SMPL models. The bundled model serves all genders."""
    split: Split | None = None
    """The subject's split in an exported dataset. If it is omitted, the export assigns one."""
    withdrawn: bool = False
    """Whether the subject has withdrawn consent. Their takes are then left out of everything."""
    height_m: float | None = Field(default=None, ge=0.8, le=2.5)
    """The height without shoes. It constrains the body shape, and is checked against the images."""
    mass_kg: float | None = Field(default=None, ge=10, le=300)
    """The mass constrains the body's volume, and is checked against the images."""
    notes: str | None = None
    """Free text, which is never exported."""
    consent_id: str | None = None
    """The identifier of the subject's consent form, which is never exported."""


class TakeSettings(StrictModel):
    """A `[takes.NAME]` table, which `polarrig mark` writes."""

    time_offsets_s: dict[str, Annotated[float, Field(gt=-1e6, lt=1e6)]] | None = None
    """The seconds to add to each imported camera's timestamps. If it is set, none is estimated."""
    clock_drifts_ppm: dict[str, Annotated[float, Field(gt=-5e5, lt=1e6)]] | None = None
    """The microseconds that each imported camera's clock loses per second."""
    verdict: Verdict | None = None
    """Overrides the verdict that the take got when it was recorded."""
    excluded: bool | None = None
    """True leaves the take out. False uses it even if it is a rehearsal or has the verdict redo."""
    people: tuple[str, ...] | None = None
    """The subjects who are person 1, 2 and so on. An empty name leaves a person unassigned."""

    @field_validator("people")
    @classmethod
    def _require_distinct_subjects(cls, people: tuple[str, ...] | None) -> tuple[str, ...] | None:
        names = list(filter(None, people or ()))
        if len(set(names)) < len(names):
            raise ValueError(f"a subject can be only one person of a take, but it lists {names}")
        return people


class StudySettings(StrictModel):
    """The top level of `study.toml`."""

    version: Literal[1] = 1
    """The version of this file's format."""
    calibration: str | None = None
    """The name of the calibration that new takes get, such as "v2". `calibrate` sets it."""
    rehearsal_calibration: str | None = None
    """The name of the latest calibration from a rehearsal. No real take gets that calibration."""
    take_calibrations: dict[str, str] = Field(default_factory=dict)
    """A table that gives single takes another calibration, for example after a camera has moved."""
    body_model: str | None = None
    """The absolute path of an SMPL file or directory. The default is the bundled model."""
    subjects: dict[str, SubjectSettings] = Field(default_factory=dict)
    """One `[subjects.NAME]` table for each subject."""
    takes: dict[str, TakeSettings] = Field(default_factory=dict)
    """One `[takes.NAME]` table for each take that needs settings of its own."""
    capture: CaptureSettings = CaptureSettings()
    """The `[capture]` table, which describes the rig."""
    annotate: AnnotateSettings = AnnotateSettings()
    """The `[annotate]` table, which controls how the body is fitted."""

    def get_take_people(self, take: str) -> tuple[str, ...]:
        """Return `TakeSettings.people` of the take named `take`, which is empty by default."""
        return self.takes.get(take, TakeSettings()).people or ()

    @property
    def real_calibration(self) -> str | None:
        """`calibration`, or None if it describes the simulated rig of a rehearsal."""
        return None if self.calibration == self.rehearsal_calibration else self.calibration
