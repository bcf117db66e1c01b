"""The position in a review: the current frame, the selected range and the queue."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from annotate.quality.scoring import scores
from annotate.review.take_state import TakeReviewState
from polarrig.errors import PolarrigError


class Place(NamedTuple):
    """A position in a study: a take's name and a frame's index."""

    take: str
    frame: int


class ReviewNavigator:
    """Moves through the takes under review. It changes no decision.

    Attributes:
        takes: The takes under review, by name.
        position: The current take and frame.
        is_sampling: Whether the queue is a random sample of unflagged frames, or worst first.
        fits: The current take's fits, with the edits applied and the rejected frames included.
    """

    def __init__(self, takes: Mapping[str, TakeReviewState]) -> None:
        self.takes = takes
        self.position = Place("", 0)
        self.is_sampling = False
        self.fits: dict[str, Any] = {}
        self._range_anchor: int | None = None
        """The first marked frame of a range whose other end still follows the current frame."""
        self._marked_range = range(0)
        self._sampled_positions: set[Place] = set()
        self._history: list[Place] = []
        self.go(self.find_next_position() or Place(next(iter(self.takes)), 0))

    @property
    def take(self) -> TakeReviewState:
        return self.takes[self.position.take]

    @property
    def selection(self) -> range:
        """The frames that a decision would cover, which always include the current one."""
        frame, anchor = self.position.frame, self._range_anchor
        if anchor is not None:
            return range(min(frame, anchor), max(frame, anchor) + 1)
        return self._marked_range if frame in self._marked_range else range(frame, frame + 1)

    @property
    def is_marking_range(self) -> bool:
        """Whether one end of the selection still follows the current frame."""
        return self._range_anchor is not None

    def find_next_position(self) -> Place | None:
        """Return the queue's next frame other than the current one, or None if there is none."""
        best_priority, position = -1.0, None
        for name, take in self.takes.items():
            priorities = take.compute_priorities(self.is_sampling)
            if name == self.position.take:
                priorities[self.position.frame] = -1
            if priorities.max() > best_priority:
                best_priority, position = priorities.max(), Place(name, int(priorities.argmax()))
        return position

    def go(self, place: Place) -> None:
        """Move to `place`, with its frame clamped to the take, and clear the marked range."""
        take = self.takes[place.take]
        if place.take != self.position.take:
            self._set_fits(take, take.annotator.load_corrected_fits(take.decisions))
        self.position = Place(place.take, 0)
        self.step_frames(place.frame)
        self.clear_range()

    def go_to_next(self) -> None:
        """Remove the current frame from this session's queue, and move to the next one.

        Raises:
            PolarrigError: If the queue is empty.
        """
        if (position := self.find_next_position()) is None:
            queue = "random sample" if self.is_sampling else "worst-first queue"
            raise PolarrigError(f"No other frame is left in the {queue}.")
        self.take.pending[self.position.frame] = False
        self._history.append(self.position)
        self.go(position)
        if self.is_sampling:
            self._sampled_positions.add(position)

    def go_to_previous(self) -> None:
        """Return to the position before the last `go_to_next`, if there is one."""
        if self._history:
            self.go(self._history.pop())

    def switch_queue(self) -> None:
        """Toggle between worst first and the random sample, leaving the current frame pending.

        Raises:
            PolarrigError: If the other queue is empty. The queue is then unchanged.
        """
        previous, was_pending = self.position, self.take.pending[self.position.frame]
        self.is_sampling = not self.is_sampling
        try:
            self.go_to_next()
        except PolarrigError:
            self.is_sampling = not self.is_sampling
            raise
        self.takes[previous.take].pending[previous.frame] = was_pending

    def step_frames(self, offset: int) -> None:
        """Move by `offset` frames, stopping at the ends of the take."""
        frame = min(max(self.position.frame + offset, 0), len(self.take) - 1)
        self.position = Place(self.position.take, frame)

    def mark_range(self) -> None:
        """Start a range that extends to the current frame as it moves, or fix its second end."""
        self._marked_range = self.selection
        self._range_anchor = self.position.frame if self._range_anchor is None else None

    def select_flagged(self) -> None:
        """Select the consecutive flagged frames around the current one.

        Raises:
            PolarrigError: If the current frame is not flagged.
        """
        frame = self.position.frame
        unflagged = np.r_[-1, np.flatnonzero(~self.take.flagged), len(self.take)]
        if frame in unflagged:
            raise PolarrigError(f"Frame {frame} is not flagged. Mark a range instead.")
        index = np.searchsorted(unflagged, frame)
        self._range_anchor = None
        self._marked_range = range(unflagged[index - 1] + 1, unflagged[index])

    def clear_range(self) -> None:
        """Reduce the selection to the current frame."""
        self._range_anchor, self._marked_range = None, range(0)

    def _set_fits(self, take: TakeReviewState, fits: dict[str, Any]) -> None:
        self.fits = fits
        take.scores = np.where(fits["discards"] == "", scores(fits["evidence"]), np.nan)
