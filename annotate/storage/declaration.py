"""The declaration of what a stage's result depends on, and the cache keys that follow from it."""

from typing import TYPE_CHECKING, ClassVar

from annotate.storage.results import ResultStore, StageCache
from polarrig.study import Study
from polarrig.utils.files import compute_fingerprint

if TYPE_CHECKING:  # Creating a handle reads the alignment stage's result.
    from annotate.storage.takes import TakeHandle


class StageDeclaration:
    """What the result of one stage depends on.

    A stage's cache key covers its own declaration and those of all stages upstream of it. So a
    change outdates exactly the stages that declare the changed value, and those downstream.
    """

    name: ClassVar[str]
    """A unique name. Results that belong to a take are stored in a directory of this name."""
    version: ClassVar[int] = 1
    """Increment it when a code change alters the stage's result."""
    inputs: ClassVar[tuple[StageDeclaration, ...]] = ()
    """The stages whose results this stage reads."""
    settings: ClassVar[tuple[str, ...]] = ()
    """The fields of `AnnotateSettings` that this stage reads."""
    is_per_person: ClassVar[bool] = False
    """Whether each person of a take has a result of their own, instead of sharing the take's."""

    def identify_take(self, handle: TakeHandle) -> str:
        """Return the digest of the take, as this stage reads it."""
        return handle.digest

    def identify_resources(self, handle: TakeHandle) -> object:
        """Return JSON-like values that identify any other dependency, such as a model file."""
        return None

    @property
    def lineage(self) -> list[StageDeclaration]:
        """All direct and indirect inputs, each once, followed by this stage."""
        upstream = (stage for direct_input in self.inputs for stage in direct_input.lineage)
        return [*dict.fromkeys(upstream), self]

    def compute_settings_key(self, study: Study) -> str:
        """Return the part of the cache key that is the same for every take of the study."""
        settings = study.settings.annotate
        # Defaults are omitted, so that introducing a setting outdates no stored result.
        changed_values = settings.model_dump(exclude_defaults=True)
        return compute_fingerprint(
            {
                stage.name: (
                    stage.version,
                    {name: changed_values[name] for name in changed_values.keys() & stage.settings},
                )
                for stage in self.lineage
            }
        )

    def compute_key(self, handle: TakeHandle, *parameters: object) -> str:
        """Return the cache key of this stage's result for one take.

        Args:
            handle: The take.
            *parameters: JSON-like input values that the declarations do not determine, such as a
                body shape that was estimated from other takes.
        """
        resources = {stage.name: stage.identify_resources(handle) for stage in self.lineage}
        settings_key = self.compute_settings_key(handle.study)
        return compute_fingerprint(settings_key, self.identify_take(handle), resources, parameters)

    def open_cache(self, handle: TakeHandle, *parameters: object) -> StageCache:
        """Return this stage's chunks for one take, under `compute_key(handle, *parameters)`."""
        key = self.compute_key(handle, *parameters)
        name = handle.name if self.is_per_person else handle.info.name
        return ResultStore(handle.study).open_stage_cache(name, self.name, key)
