"""The facts about a whole study that an export needs, each read once per run."""

import logging
from functools import cached_property
from pathlib import Path

from annotate.pipeline.finished_takes import open_people
from annotate.storage.takes import TakeHandle
from polarrig.errors import PolarrigError
from polarrig.io.file_references import get_external_paths
from polarrig.selection import ExclusionReason, TakeSelection
from polarrig.study import Study
from polarrig.take import TakeInfo

logger = logging.getLogger(__name__)


class StudyIndex:
    """A snapshot of a study's takes. Those with unreadable metadata are omitted.

    Attributes:
        takes: Each take's metadata, by name in natural order.
        exclusions: Why each take of a subject does not count, for those that do not.
        withdrawn_subjects: The names of the subjects who have withdrawn.
    """

    def __init__(self, study: Study) -> None:
        self.study = study
        self.takes: dict[str, TakeInfo] = {}
        self.exclusions: dict[str, ExclusionReason] = {}
        subjects = study.settings.subjects
        self.withdrawn_subjects = {name for name, subject in subjects.items() if subject.withdrawn}
        selection = TakeSelection(study)
        for name in study.take_names():
            try:
                self.takes[name] = info = study.read_take_info(name)
                if info.purpose == "subject" and (reason := selection.find_exclusion_reason(name)):
                    self.exclusions[name] = reason
            except PolarrigError:  # `export` reports this take as failed.
                logger.debug("Cannot read the metadata of %s", name, exc_info=True)

    def get_exclusion(self, name: str) -> ExclusionReason | None:
        """Return why a take, or the take of the person `name`, does not count."""
        return self.exclusions.get(self.study.resolve_take_name(name))

    @cached_property
    def people(self) -> dict[str, list[TakeHandle]]:
        """By take name, the handles of the people of each take that counts and has several."""
        people: dict[str, list[TakeHandle]] = {}
        if self.study.settings.annotate.people != 1:
            for handle in open_people(self.study, {}).values():
                if handle.person:
                    people.setdefault(handle.info.name, []).append(handle)
        return people

    @cached_property
    def subjects(self) -> list[str]:
        """The subjects who have a take that counts: first those of `study.toml`, in its order."""
        names = dict.fromkeys(
            subject
            for name, info in self.takes.items()
            if info.purpose == "subject" and name not in self.exclusions
            for subject in [each.subject for each in self.people.get(name, ())] or [info.subject]
        )
        listed_names = [name for name in self.study.settings.subjects if name in names]
        return list(dict.fromkeys([*listed_names, *names]))

    def find_co_occurring_subjects(self, subject: str) -> list[str]:
        """Return those who share a take with `subject`, directly or through other subjects."""
        connected = [subject]
        for name in connected:  # A breadth-first search: the list grows while it is iterated.
            connected += [other for other in self._partners.get(name, ()) if other not in connected]
        return connected[1:]

    @cached_property
    def _partners(self) -> dict[str, dict[str, None]]:
        """For each subject, the ordered set of the subjects in their takes."""
        partners: dict[str, dict[str, None]] = {}
        for people in self.people.values():
            subjects = dict.fromkeys(person.subject for person in people)
            for subject in subjects:
                partners.setdefault(subject, {}).update(subjects)
        return partners

    @cached_property
    def readers_by_path(self) -> dict[Path, str]:
        """The name of a take that reads each imported file or directory."""
        return {
            Path(path).resolve(): name
            for name, info in self.takes.items()
            for path in get_external_paths(info).values()
        }

    def find_reading_take(self, path: Path) -> str | None:
        """Return the name of a take whose imported input is at or under `path`, if any."""
        return self._readers_by_ancestor.get(path)

    @cached_property
    def _readers_by_ancestor(self) -> dict[Path, str]:
        return {
            ancestor: name
            for path, name in self.readers_by_path.items()
            for ancestor in (path, *path.parents)
        }
