"""The state that the stages share during one call of `annotate`."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from annotate.acceptance import find_flagged_frames
from annotate.labels import Labels
from annotate.parallel.workers import WorkerPool
from annotate.pipeline.result import AnnotationResult, LabelCounts
from annotate.storage.takes import TakeHandle, group_by_subject, open_subject_takes
from polarrig.errors import PolarrigError
from polarrig.people import format_person_name
from polarrig.selection import TakeSelection, format_exclusion
from polarrig.study import Study
from polarrig.utils.files import make_natural_sort_key

logger = logging.getLogger(__name__)


class AnnotationRun:
    """Tracks which takes are pending. A take is pending until it is up to date or has failed.

    `split_take` replaces a take's handle by one for each of its people, who then finish separately.

    Args:
        study: The study to annotate.
        take_names: The requested takes; all if empty. A person's name requests their whole take.
        pool: Runs the stages' jobs.

    Attributes:
        handles: Every readable take of a subject that counts, by name, whether requested or not.
        errors: By name, the first error of each take that was processed, whether requested or not.
        result: The outcome so far.
        pass_index: The number of restarts that a change to a take's inputs has caused.
        needs_restart: Whether a take was reloaded or added during this pass.
    """

    def __init__(self, study: Study, take_names: Sequence[str], pool: WorkerPool) -> None:
        self.study, self.pool, self.result = study, pool, AnnotationResult()
        self.pass_index, self.needs_restart = 0, False
        self.errors: dict[str, str] = {}
        self._has_reloaded_take = False
        read_errors: dict[str, str] = {}
        self.handles = open_subject_takes(study, read_errors)
        self._pending: dict[str, TakeHandle] = {}
        selection = TakeSelection(study)
        for name in list(map(study.resolve_take_name, take_names)) or study.take_names():
            if name in self.handles:
                self._pending[name] = self.handles[name]
            elif name in read_errors:
                self.result.failed[name] = read_errors[name]
            elif take_names:
                self.result.failed[name] = _explain_exclusion(study, name)
            elif study.read_take_info(name).purpose == "subject":
                self.result.excluded[name] = str(selection.find_exclusion_reason(name))
        self._requested_names = set(self._pending)

    @property
    def takes_by_subject(self) -> dict[str, list[TakeHandle]]:
        """The values of `handles` by subject, in natural order of name."""
        return group_by_subject(self.handles)

    @property
    def pending_takes(self) -> list[TakeHandle]:
        """The whole takes of `pending_people`, for the stages that process everybody at once."""
        return list(dict.fromkeys(handle.whole_take for handle in self._pending.values()))

    @property
    def pending_people(self) -> list[TakeHandle]:
        """A snapshot, so that a loop over it may finish or fail people."""
        return list(self._pending.values())

    @property
    def pending_subjects(self) -> list[str]:
        """The subjects of the requested takes that are pending, sorted."""
        return sorted(
            {handle.subject for handle in filter(self._is_requested, self.pending_people)}
        )

    def split_take(self, take: TakeHandle, people: Sequence[TakeHandle]) -> None:
        """Replace the take's handles by `people`, unless they are the same."""
        if all(self.handles.get(each.name) == each for each in people) and (
            format_person_name(take.name, len(people) + 1) not in self.handles
        ):
            return
        old_names = {name for name, each in self.handles.items() if each.info.name == take.name}
        was_pending = bool(self._pending.keys() & old_names)
        self._pending = {
            name: each for name, each in self._pending.items() if name not in old_names
        }
        handles = [*(each for each in self.handles.values() if each.name not in old_names), *people]
        handles.sort(key=lambda handle: make_natural_sort_key(handle.info.name))
        self.handles = {handle.name: handle for handle in handles}
        self._pending |= {handle.name: handle for handle in people if was_pending}

    def is_pending(self, handle: TakeHandle) -> bool:
        """Return whether the take still needs work."""
        return handle.name in self._pending

    def add_takes(self, handles: Iterable[TakeHandle]) -> None:
        """Make takes pending that the requested ones depend on. A new one requests a restart."""
        for handle in handles:
            if handle.name not in self._pending:
                self._pending[handle.name], self.needs_restart = handle, True

    def drop_unrequested_takes(self) -> None:
        """Stop processing the takes that `add_takes` added, so that they are not labelled."""
        self._pending = {
            name: handle for name, handle in self._pending.items() if self._is_requested(handle)
        }

    def mark_unchanged(self, handle: TakeHandle) -> None:
        """Finish a pending take whose labels were already up to date."""
        del self._pending[handle.name]
        self.result.unchanged.append(handle.name)

    def mark_labelled(self, handle: TakeHandle, labels: Labels) -> None:
        """Finish a pending take whose `labels` have just been written."""
        is_flagged = find_flagged_frames(self.study, handle.name, labels)
        del self._pending[handle.name]
        self.result.labelled.append(handle.name)
        self.result.counts[handle.name] = LabelCounts.from_labels(labels, is_flagged)
        logger.info("Wrote the labels of take %r", handle.name)

    def mark_failed(self, handle: TakeHandle, error: str) -> None:
        """Fail a person or a whole take if pending. Only the first error is reported."""
        is_whole_take = handle.name not in self._pending and handle.person is None
        people = self.pending_people if is_whole_take else [handle]
        for person in people:
            if person.info.name == handle.info.name and self.is_pending(person):
                del self._pending[person.name]
                self.errors[person.name] = error
                if self._is_requested(handle):
                    self.result.failed[handle.name] = error

    @contextmanager
    def catch_take_errors(self, *handles: TakeHandle) -> Iterator[None]:
        """Turn a `PolarrigError` in the block into a failure of these takes alone."""
        try:
            yield
        except PolarrigError as error:
            logger.debug("Takes %s failed", [handle.name for handle in handles], exc_info=True)
            for handle in handles:
                self.mark_failed(handle, str(error))

    def reload_take(self, name: str) -> None:
        """Renew a pending take's handle after its inputs have changed, and request a restart."""
        handle = TakeHandle.from_study(self.study, name)
        self.split_take(handle, [handle])
        self.needs_restart = self._has_reloaded_take = True

    def start_next_pass(self) -> None:
        """Prepare to run the sequence of stages again."""
        self.pass_index += self._has_reloaded_take
        self.needs_restart = self._has_reloaded_take = False

    def _is_requested(self, handle: TakeHandle) -> bool:
        return handle.info.name in self._requested_names


def _explain_exclusion(study: Study, name: str) -> str:
    if reason := study.find_exclusion_reason(name):
        return format_exclusion(reason)
    return (
        f"Cannot annotate this take: it has purpose={study.read_take_info(name).purpose!r}; "
        "expected 'subject'. Remove it from the list of takes."
    )
