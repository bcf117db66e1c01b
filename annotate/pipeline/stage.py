"""The interface of an annotation stage."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from annotate.pipeline.run_state import AnnotationRun
from annotate.storage.declaration import StageDeclaration
from annotate.storage.takes import FrameChunk, TakeHandle


class Stage(StageDeclaration, ABC):
    """One step of annotation. A subclass declares what its result depends on, and computes it."""

    @abstractmethod
    def process_takes(self, run: AnnotationRun) -> None:
        """Compute and store the missing results of the run's pending takes.

        An error that concerns one take is recorded in `run`, and is not raised.
        """

    def precompute_results(self, run: AnnotationRun) -> AbstractContextManager[None]:
        """Return the context in which the previous stage runs, unless that is one of the inputs.

        A stage may use it to start on workers that the previous stage leaves idle.
        """
        return nullcontext()

    def list_missing_chunks(self, handle: TakeHandle, *parameters: object) -> list[FrameChunk]:
        """Return the take's chunks that `open_cache(handle, *parameters)` does not hold."""
        cache = self.open_cache(handle, *parameters)
        return [chunk for chunk in handle.split_into_chunks() if not cache.has_chunk(chunk.start)]
