"""A review session: the decisions about the selected frames, and their effect on the labels.

This module does not depend on the user interface, so a script can review too.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from annotate.calibration_transfer import get_projection_matrices
from annotate.pipeline.corrections import FitCorrections
from annotate.pipeline.finished_takes import find_finished_takes
from annotate.pipeline.stages.frame_fit import TakeAnnotator
from annotate.pipeline.stages.subject_detection import list_people
from annotate.review.navigation import Place, ReviewNavigator
from annotate.review.sampling import ErrorRateEstimate, estimate_error_rate
from annotate.review.take_state import TakeReviewState
from annotate.run import update_reviewed_subjects
from annotate.storage.decisions import (
    AcceptDecision,
    CameraMute,
    CameraUnmute,
    Decision,
    IdentityExchange,
    JointEdit,
    RejectDecision,
    ReviewDecisions,
    encode_joints,
    get_tracks,
)
from annotate.storage.results import lock_results
from polarrig.errors import PolarrigError
from polarrig.geometry.transforms import transform_points
from polarrig.skeleton import SmplJoint
from polarrig.study import Study
from polarrig.utils.arrays import BoolArray, FloatArray

logger = logging.getLogger(__name__)


class ReviewSession(ReviewNavigator):
    """A review of one or more takes, as `reviewing` creates it.

    Each decision is saved before its method returns. `store_labels` applies the decisions to the
    stored labels.

    Attributes:
        skipped_takes: For each take that cannot be reviewed, the cause and the remedy.
    """

    def __init__(
        self, annotators: Mapping[str, TakeAnnotator], skipped_takes: Mapping[str, str]
    ) -> None:
        super().__init__({name: TakeReviewState(each) for name, each in annotators.items()})
        self.skipped_takes = skipped_takes
        self._takes_with_stale_labels: set[str] = set()

    def estimate_error_rate(self) -> ErrorRateEstimate:
        """Return the outcome of the random sample over all takes under review."""
        takes = self.takes.values()
        accepted_masks = [take.verdicts == "accept" for take in takes]
        return estimate_error_rate((take.decisions for take in takes), accepted_masks)

    def accept(self) -> Decision:
        """Accept the selected frames' labels, advance if possible, and return the decision."""
        acceptance = AcceptDecision(
            **self._get_selection_fields(),
            joints=encode_joints(self.fits["joints"][self.selection]),
            projections=get_projection_matrices(self.take.handle.loaded.rig),
        )
        return self._add_verdict(acceptance)

    def reject(self) -> Decision:
        """Discard the selected frames' labels, advance if possible, and return the decision."""
        return self._add_verdict(RejectDecision(**self._get_selection_fields()))

    def toggle_camera(self, camera: str) -> None:
        """Unmute `camera` in the selected frames if the current frame mutes it, or else mute it.

        Raises:
            PolarrigError: If the take has no color camera named `camera`.
        """
        is_muted = self.get_muted_views(self.position.frame)[self._get_view_index(camera)]
        decision_type = CameraUnmute if is_muted else CameraMute
        self._add_decision(decision_type(**self._get_selection_fields(), camera=camera))

    def get_muted_views(self, frame: int) -> BoolArray:
        """Return whether each color camera is muted in `frame` of this take, shape (cameras,)."""
        corrections = FitCorrections(self.take.handle, self.take.decisions.edits)
        return corrections.get_muted_views(np.array([frame]))[0]

    def move_joint(self, joint: SmplJoint, position_world: FloatArray) -> None:
        """Refit the selected frames with `joint` at a world position (3,) in the current frame."""
        camera = self.take.handle.loaded.get_cameras("color")[0]
        position_m = transform_points(camera.camera_from_world, np.asarray(position_world, float))
        self._add_decision(
            JointEdit(
                **self._get_selection_fields(),
                frame=self.position.frame,
                joint=joint.name,
                camera=camera.name,
                position_m=tuple(position_m.tolist()),
                projections=get_projection_matrices(self.take.handle.loaded.rig),
            )
        )

    @property
    def other_people(self) -> dict[int, TakeReviewState]:
        """By number, the other people of the current take who are under review."""
        return {
            person: other
            for other in self.takes.values()
            if other is not self.take
            and other.handle.info.name == self.take.handle.info.name
            and (person := other.handle.person)
        }

    def exchange_identities(self, person: int) -> None:
        """Exchange the current person with person number `person` in the selected frames.

        Both are refitted. Where only one of them is in view, the frames pass to the other.

        Raises:
            PolarrigError: If `person` is not another person of this take who is under review.
        """
        current_person, others = self.take.handle.person, self.other_people
        if current_person is None or person not in others:
            raise PolarrigError(
                f"Cannot exchange {self.position.take} with person {person}; expected one of the "
                f"take's other people under review, which are {sorted(others)}."
            )
        fields, frames = self._get_selection_fields(), np.array(self.selection)
        created_ns, exchanges = time.time_ns(), []
        for target, source, number in (
            (self.take, others[person], person),
            (others[person], self.take, current_person),
        ):
            tracks = get_tracks(source.decisions.edits, number, frames)
            exchange = IdentityExchange(
                **fields,
                created_ns=created_ns,
                person=number,
                tracks=(number,) * len(frames) if tracks is None else tuple(tracks.tolist()),
            )
            exchanges.append((target, [*target.decisions.history, exchange]))
            fields["sampled_frame"] = None  # The frame was sampled from the current person only.
        self._replace_decisions(exchanges, exchange)

    def undo(self) -> Decision:
        """Remove the latest decision, even of an earlier session, move to it, and return it.

        Raises:
            PolarrigError: If no take under review has a decision.
        """
        histories = {
            name: t.decisions.history for name, t in self.takes.items() if t.decisions.history
        }
        if not histories:
            raise PolarrigError("There is nothing to undo.")
        name = max(histories, key=lambda name: histories[name][-1].created_ns)
        latest = histories[name][-1]
        if name != self.position.take or not latest.start <= self.position.frame < latest.stop:
            self.go(
                Place(name, latest.start if latest.sampled_frame is None else latest.sampled_frame)
            )
        if latest.sampled_frame is not None:
            self._sampled_positions.add(Place(name, latest.sampled_frame))
        remaining = [(self.take, histories[name][:-1])]
        if isinstance(latest, IdentityExchange):
            if (other := self.other_people.get(latest.person)) is None:
                raise PolarrigError(f"To undo this exchange, review person {latest.person} too.")
            kept = (
                each for each in other.decisions.history if each.created_ns != latest.created_ns
            )
            remaining.append((other, tuple(kept)))
        self._replace_decisions(remaining, latest)
        return latest

    def store_labels(self) -> None:
        """Rewrite the labels of each take whose decisions have changed them."""
        for name in sorted(self._takes_with_stale_labels):
            logger.info("Storing the reviewed labels of %s", name)
            self.takes[name].annotator.write_labels()
            self._takes_with_stale_labels.remove(name)

    def _get_view_index(self, camera: str) -> int:
        names = [color.name for color in self.take.handle.loaded.get_cameras("color")]
        if camera not in names:
            raise PolarrigError(
                f"This take has no color camera {camera!r} to mute; expected one of {names}."
            )
        return names.index(camera)

    def _get_selection_fields(self) -> dict[str, Any]:
        """Return the fields that all decisions have: the range, and a sampled frame in it."""
        selection = self.selection
        sampled_frames = {
            frame
            for take, frame in self._sampled_positions
            if take == self.position.take and frame in selection
        }
        # A frame that an earlier decision names is already counted in the sample.
        sampled_frame = min(sampled_frames - self.take.decisions.sampled_frames, default=None)
        return {"start": selection.start, "stop": selection.stop, "sampled_frame": sampled_frame}

    def _add_verdict(self, verdict: Decision) -> Decision:
        self._add_decision(verdict)
        self.take.pending[verdict.start : verdict.stop] = False
        if self.find_next_position():
            self.go_to_next()
        return verdict

    def _add_decision(self, decision: Decision) -> None:
        self._replace_decisions([(self.take, [*self.take.decisions.history, decision])], decision)

    def _replace_decisions(
        self, histories: Sequence[tuple[TakeReviewState, Sequence[Decision]]], changed: Decision
    ) -> None:
        """Save each take's history. `changed` is the added or removed decision."""
        updates = []
        for take, history in histories:
            decisions = ReviewDecisions(
                frames=len(take),
                recording=take.handle.recording_id,
                people=len(list_people(take.handle.whole_take)) if take.handle.person else None,
                history=tuple(history),
            )
            # The refit precedes the save, so that a failing edit cannot break every later run.
            is_fitted = take is self.take and decisions.edits == take.decisions.edits
            fits = self.fits if is_fitted else take.annotator.load_corrected_fits(decisions)
            updates.append((take, decisions, fits))
        for take, decisions, fits in reversed(updates):  # The current take's fits are set last.
            decisions.save(take.handle.study, take.handle.name)
            if decisions.effect_digest != take.decisions.effect_digest:
                self._takes_with_stale_labels.add(take.handle.name)
            take.decisions = decisions
            take.pending[changed.start : changed.stop] = True
            take.update_verdicts(fits["joints"])
            self._set_fits(take, fits)


@contextmanager
def reviewing(study: Study | Path | str, takes: Sequence[str] = ()) -> Iterator[ReviewSession]:
    """Open a review session, which locks the study's results and stores the labels on exit.

    Args:
        study: The study, or its directory.
        takes: The names of the takes to review. The default is all of them.

    Raises:
        PolarrigError: If no take has current labels, or another run holds the lock.
    """
    study = Study.open(study)
    with lock_results(study):
        annotators, skipped_takes = find_finished_takes(study, takes)
        if not annotators:
            reasons = (f" {name}: {reason}" for name, reason in skipped_takes.items())
            raise PolarrigError("There is no labelled take to review." + next(reasons, ""))
        review = ReviewSession(annotators, skipped_takes)
        try:
            yield review
        finally:
            review.store_labels()
            update_reviewed_subjects(study)
