"""Phase locking of the polarization camera's trigger to the Kinects' exposures.

Kinects are free-running and have no trigger input. The master therefore selects the Kinect with
the median phase as the reference, and the polarization node adjusts its trigger times until its
exposures are in phase with that reference.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from capture.network.messages import FrameTiming
from polarrig.settings.capture import FREE_RUNNING_FPS

FREE_RUNNING_PERIOD_NS = 1e9 / FREE_RUNNING_FPS

_MIN_MEASURED_PERIODS = 30
_MAX_RELATIVE_PERIOD_ERROR = 0.01
_REFERENCE_HYSTERESIS_NS = 1e6
_LOOP_GAIN = 0.2
_MAX_CORRECTION_STEP_NS = 500_000
"""Keeps the frames evenly spaced, and limits the effect of one late trigger on the next ones."""


def compute_phase_error_ns(time_ns: int, timing: FrameTiming) -> float:
    """Return `time_ns` minus the time of the nearest exposure in `timing`."""
    half_period_ns = timing.period_ns / 2
    return (time_ns - timing.time_ns + half_period_ns) % timing.period_ns - half_period_ns


def estimate_frame_timing(times_ns: Sequence[int]) -> FrameTiming:
    """Estimate the phase and period of a camera that runs at nominally 30 Hz.

    The nominal period is returned if `times_ns` spans less than a second, or if the measured
    period differs from it by 1% or more.

    Args:
        times_ns: At least one exposure time, ascending. Frames may be missing.
    """
    gaps_ns = np.diff(times_ns)
    period_count = np.round(gaps_ns / FREE_RUNNING_PERIOD_NS).sum()
    period_ns = FREE_RUNNING_PERIOD_NS
    if period_count >= _MIN_MEASURED_PERIODS:
        measured_ns = gaps_ns.sum() / period_count
        if abs(measured_ns / FREE_RUNNING_PERIOD_NS - 1) < _MAX_RELATIVE_PERIOD_ERROR:
            period_ns = measured_ns
    return FrameTiming(time_ns=times_ns[-1], period_ns=period_ns)


def select_reference_node(timings: Mapping[str, FrameTiming], current: str | None = None) -> str:
    """Return the node with the least total phase difference to all the others.

    Args:
        timings: Frame timings by node name.
        current: The present reference, which is kept unless another is better by 1 ms.
    """

    def compute_cost_ns(node: str) -> float:
        time_ns = timings[node].time_ns
        total_ns = sum(abs(compute_phase_error_ns(time_ns, other)) for other in timings.values())
        return total_ns - _REFERENCE_HYSTERESIS_NS * (node == current)

    return min(timings, key=compute_cost_ns)


class PhaseLock:
    """A feedback loop that schedules triggers from the observed exposure times.

    The delay from a trigger to its exposure therefore need not be known.
    """

    def __init__(self) -> None:
        self._trigger_ns = 0
        self._total_correction_ns = 0.0
        self._applied_correction_ns = 0.0

    def observe_exposure(self, exposure_time_ns: int, timing: FrameTiming) -> None:
        """Correct later triggers by the phase error of one exposure relative to `timing`."""
        # At 15 or 10 fps every Kinect frame is a valid target, so use the error to the nearest.
        stride = round(timing.period_ns / FREE_RUNNING_PERIOD_NS) or 1
        kinect_timing = FrameTiming(time_ns=timing.time_ns, period_ns=timing.period_ns / stride)
        step_ns = _LOOP_GAIN * compute_phase_error_ns(exposure_time_ns, kinect_timing)
        step_ns = min(max(step_ns, -_MAX_CORRECTION_STEP_NS), _MAX_CORRECTION_STEP_NS)
        self._total_correction_ns -= step_ns

    def schedule_trigger_ns(self, now_ns: int, timing: FrameTiming) -> int:
        """Return the time of the next trigger, skipping whole periods that precede `now_ns`."""
        # Read the attribute once, because `observe_exposure` runs on another thread.
        correction_ns = self._total_correction_ns
        self._trigger_ns += round(timing.period_ns + correction_ns - self._applied_correction_ns)
        self._applied_correction_ns = correction_ns
        missed_periods = (now_ns - self._trigger_ns) // round(timing.period_ns)
        # The trigger is more than two periods ahead only if the rig clock has jumped.
        if missed_periods > 0 or missed_periods < -2:
            self._trigger_ns += missed_periods * round(timing.period_ns)
        return self._trigger_ns
