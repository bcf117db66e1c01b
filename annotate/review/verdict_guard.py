"""Debouncing of verdicts, so that none applies to a label that the reviewer has not seen."""

import math

MIN_VIEWING_TIME_S = 0.4


class VerdictGuard:
    """Refuses a verdict that follows a verdict or a refit before its result could be seen.

    All times are those of `time.monotonic`.
    """

    def __init__(self) -> None:
        self._earliest_verdict_s = -math.inf

    def record_change(self) -> None:
        """Record that a decision has changed the current frame or its label."""
        self._earliest_verdict_s = math.inf

    def record_drawing(self, time_s: float) -> None:
        """Record that the current frame was sent to the browser at `time_s`."""
        if self._earliest_verdict_s == math.inf:
            self._earliest_verdict_s = time_s + MIN_VIEWING_TIME_S

    def admit_verdict(self, received_s: float) -> bool:
        """Return whether a verdict that was received at `received_s` may be applied.

        A refused verdict restarts the interval, so that a held key never judges a second frame.
        """
        if received_s >= self._earliest_verdict_s:
            return True
        self._earliest_verdict_s = max(self._earliest_verdict_s, received_s + MIN_VIEWING_TIME_S)
        return False
