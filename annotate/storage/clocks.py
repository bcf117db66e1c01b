"""The clock corrections of an imported take: those in `study.toml`, or else the estimated ones."""

from typing import TYPE_CHECKING

from annotate.detection.detectors import DETECTORS, select_detector
from annotate.storage.declaration import StageDeclaration
from polarrig.errors import PolarrigError
from polarrig.settings import TakeSettings
from polarrig.study import Study
from polarrig.take import ClockCorrection, FootageSource, TakeInfo

if TYPE_CHECKING:
    from annotate.storage.takes import TakeHandle


def read_configured_clocks(study: Study, info: TakeInfo) -> dict[str, ClockCorrection] | None:
    """Return the corrections that the settings give by camera name, or None to estimate them.

    Raises:
        PolarrigError: The settings name a camera that the take does not have as imported footage.
    """
    settings = study.settings.takes.get(info.name, TakeSettings())
    cameras = info.cameras_with_own_clock
    if settings.time_offsets_s is None and settings.clock_drifts_ppm is None:
        return None if cameras and study.settings.annotate.synchronize else {}
    offsets_s, drifts_ppm = settings.time_offsets_s or {}, settings.clock_drifts_ppm or {}
    names = sorted({*offsets_s, *drifts_ppm})
    if unknown_names := [name for name in names if name not in cameras]:
        raise PolarrigError(
            f"{study.settings_path}, at takes.{info.name}: {unknown_names[0]!r} has a time offset "
            f"or a drift, but the take's imported cameras are {cameras}. Correct it there."
        )
    clocks = {
        name: ClockCorrection(offsets_s.get(name, 0.0), drifts_ppm.get(name, 0.0) / 1e6)
        for name in names
    }
    return {name: clock for name, clock in clocks.items() if clock != ClockCorrection()}


def may_refine_poses(study: Study, info: TakeInfo) -> bool:
    """Return whether the take is imported footage that nothing has assigned another calibration."""
    return (
        isinstance(info.source, FootageSource)
        and study.settings.annotate.moved_cameras in ("auto", "repair")
        and info.name not in study.settings.take_calibrations
    )


class AlignmentDeclaration(StageDeclaration):
    """What the alignment stage depends on. Opening a take needs it, to find the stored clocks."""

    name = "alignment"
    version = 2

    def identify_take(self, handle: TakeHandle) -> str:
        return handle.source_digest  # `digest` includes this stage's own result.

    def identify_resources(self, handle: TakeHandle) -> object:
        study, info = handle.study, handle.info
        if not info.cameras_with_own_clock:
            return None
        weights_digest = DETECTORS[select_detector(info)].weights_digest
        clocks = read_configured_clocks(study, info)
        return weights_digest, repr(clocks), may_refine_poses(study, info)


def load_clocks(handle: TakeHandle) -> dict[str, ClockCorrection]:
    """Return the take's corrections by camera name. There are none until they are estimated."""
    if (configured := read_configured_clocks(handle.study, handle.info)) is not None:
        return configured
    if not (cache := AlignmentDeclaration().open_cache(handle)).has_chunk(0):
        return {}
    arrays = cache.load_chunks([0])
    clocks = (ClockCorrection(*values) for values in arrays["clocks"].tolist())
    return dict(zip(arrays["cameras"].tolist(), clocks, strict=True))
