"""The master's log of each take, which is on disk before the take's first frame."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import unquote

from pydantic import Field

from capture.json_model import JsonFileModel
from capture.network.messages import RecordingInterval
from capture.storage.statistics import CaptureStatistics, compute_take_statistics
from polarrig.errors import PolarrigError
from polarrig.settings import TakeSettings
from polarrig.settings.capture import CaptureSettings
from polarrig.study import Study
from polarrig.take import RecordedSource, TakePurpose
from polarrig.verdict import LOG_FILENAME, RecordingOutcome, Verdict


class TakeLog(JsonFileModel):
    """The contents of a take's `recording.json`."""

    version: Literal[1] = 1
    name: str
    """The take's unique name: `planned_name`, with a number appended for a retake."""
    planned_name: str
    """The name that was requested."""
    subject: str
    purpose: TakePurpose
    calibration: str | None
    simulated: bool
    settings: CaptureSettings
    epoch_ns: int
    """The rig clock minus the master's host clock."""
    interval: Annotated[RecordingInterval, Field(alias="window")]
    latency_ns: dict[str, int] | None
    """Latencies by camera name. None until a sync take has measured them."""
    actions: tuple[tuple[str, int], ...] = ()
    """The name of each action that was started, and its start time on the rig clock."""
    defects: Annotated[tuple[str, ...], Field(alias="flaws")] = ()
    """The reasons for a retake, other than dropped frames."""
    statistics: Annotated[CaptureStatistics | None, Field(alias="summary")] = None
    """None while the take is being recorded."""
    kept: bool | None = None
    """The operator's decision, which overrides the automatic verdict."""
    checksums: dict[str, str] = Field(default_factory=dict)
    """By file name, the SHA-256 that was verified on both the node and the master."""
    collected: bool = False
    """Whether collection has finished. The take is then in the study, unless it has no frames."""
    on_nodes: bool = True
    """Whether the nodes still hold their copies."""

    @property
    def offsets_ns(self) -> dict[str, int]:
        """The offset to subtract from each camera's timestamps.

        It is empty with `sync = "latest"`, where frames have the timestamp of the master's tick.
        """
        return (self.latency_ns or {}) if self.settings.sync == "nearest" else {}

    def needs_collection(self, study: Study, delete: bool = False) -> bool:
        """Return whether `polarrig collect` has work to do for this take.

        It has if the take was never collected, or if the nodes still hold their copies and either
        `delete` is set or a file in `study` is missing or damaged.
        """
        if not self.collected or not self.on_nodes:
            return not self.collected
        return delete or bool(study.open_integrity(self.name).find_damaged_files())

    @property
    def retake_reasons(self) -> list[str]:
        """The defects, and a message for each camera that dropped more than `max_dropped`."""
        return self._outcome.retake_reasons

    @property
    def verdict(self) -> Verdict | Literal["recording"]:
        """The operator's decision if there is one, and otherwise the automatic one."""
        return self._outcome.verdict

    @property
    def _outcome(self) -> RecordingOutcome:
        return RecordingOutcome.model_validate(self, from_attributes=True)

    def is_kept(self, study: Study) -> bool:
        """Return whether the verdict is keep, after any change by `polarrig mark`."""
        overrides = study.settings.takes.get(self.name, TakeSettings())
        if overrides.excluded is not None:
            return not overrides.excluded
        return (overrides.verdict or self.verdict) == "keep"

    def report(self) -> str:
        """Return one line for the operator, with the verdict, statistics and retake reasons."""
        if (statistics := self.statistics) is None:
            return f"{self.name}: recording."
        skew = "" if statistics.skew_ms is None else f", skew {statistics.skew_ms:.1f} ms"
        metrics = f"{statistics.frames} frames, {statistics.dropped} dropped{skew}."
        if self.purpose == "sync" and self.latency_ns:
            latencies = (f"{camera} {ns / 1e6:.0f}" for camera, ns in self.latency_ns.items())
            metrics += f" Latency in ms: {', '.join(latencies)}."
        return " ".join([f"{self.name}: {self.verdict.upper()}.", metrics, *self.retake_reasons])

    def save_to_study(self, study: Study) -> Self:
        """Write the log to the take's directory in `study`, and return it."""
        self.save(get_log_path(study, self.name))
        return self


def get_log_path(study: Study, take_name: str) -> Path:
    """Return the path of a take's log, which exists only if the rig recorded the take."""
    return study.get_take_directory(take_name) / LOG_FILENAME


def load_all_take_logs(study: Study, errors: dict[str, str] | None = None) -> list[TakeLog]:
    """Load the logs of all takes that the rig recorded, collected or not, oldest first.

    Args:
        study: The study.
        errors: Receives, by take name, the error message of each unreadable log. Without it, such
            a log raises `PolarrigError`.
    """
    logs = []
    for path in study.root.glob(f"takes/*/{LOG_FILENAME}"):
        try:
            logs.append(TakeLog.load(path))
        except PolarrigError as error:
            if errors is None:
                raise
            errors[unquote(path.parent.name)] = str(error)
    return sorted(logs, key=lambda log: log.interval.start_ns)


def load_take_statistics(study: Study, take_name: str) -> CaptureStatistics:
    """Return a take's statistics from its log, or compute them if it has none or has lost files.

    Raises:
        PolarrigError: The take's recording is damaged or unreadable.
    """
    path, integrity = get_log_path(study, take_name), study.open_integrity(take_name)
    integrity.verify_recording()
    stored_statistics = TakeLog.load(path).statistics if path.exists() else None
    if stored_statistics and not integrity.has_accepted_losses:
        return stored_statistics
    take, expected_cameras = study.take(take_name), list[str]()
    if stored_statistics:
        expected_cameras = list(stored_statistics.cameras)
    elif isinstance(take.info.source, RecordedSource) and take.info.purpose == "subject":
        with suppress(PolarrigError):  # A take needs no calibration until it is annotated.
            expected_cameras = [camera.name for camera in study.rig(take.info)]
    return compute_take_statistics(take, expected_cameras)
