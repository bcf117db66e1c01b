"""The verdict on a recording, from the capture log that `record` writes beside the take."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from polarrig.utils.strict_model import StrictModel

LOG_FILENAME = "recording.json"

Verdict = Literal["keep", "redo"]


class _PartialModel(StrictModel):
    """Some keys of a JSON object whose complete schema belongs to the capture package."""

    @model_validator(mode="before")
    @classmethod
    def _drop_other_keys(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if cls.has_key(key)}
        return values


class _FrameCounts(_PartialModel):
    frames: int
    dropped: int


class _RecordingStatistics(_PartialModel):
    cameras: dict[str, _FrameCounts]


class _RecordingStart(_PartialModel):
    start_ns: int


class _RecordingLimits(_PartialModel):
    max_dropped: float


class RecordingOutcome(_PartialModel):
    """The keys of `recording.json` that later steps depend on. `TakeLog` describes them."""

    version: Literal[1] = 1
    name: str
    purpose: str
    calibration: str | None
    simulated: bool
    settings: _RecordingLimits
    interval: Annotated[_RecordingStart, Field(alias="window")]
    defects: Annotated[tuple[str, ...], Field(alias="flaws")] = ()
    statistics: Annotated[_RecordingStatistics | None, Field(alias="summary")] = None
    kept: bool | None = None
    checksums: dict[str, str] = Field(default_factory=dict)
    collected: bool = False
    on_nodes: bool = True

    @property
    def retake_reasons(self) -> list[str]:
        """The defects, and a message for each camera that dropped more than `max_dropped`."""
        reasons = list(self.defects)
        for name, camera in self.statistics.cameras.items() if self.statistics else ():
            if not camera.frames:
                reasons.append(f"{name} has no frames.")
            elif camera.dropped > self.settings.max_dropped * (camera.frames + camera.dropped):
                reasons.append(f"{name} lost {camera.dropped} frames.")
        return reasons

    @property
    def verdict(self) -> Verdict | Literal["recording"]:
        """The operator's decision if there is one, and otherwise the automatic one."""
        if self.statistics is None:
            return "recording"
        keep = not self.retake_reasons if self.kept is None else self.kept
        return "keep" if keep else "redo"
