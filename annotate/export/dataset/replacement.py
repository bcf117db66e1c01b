"""Check that a released take can be rewritten, before its entry leaves the manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

from annotate.export.dataset.pinholes import create_pinhole_views
from annotate.export.dataset.release import DatasetRelease
from annotate.export.loss import has_source_changed, make_loss_error
from annotate.export.take import ExportTake
from annotate.parallel.workers import WorkerPool
from polarrig.phspd.manifest import TakeEntry


@dataclass(frozen=True)
class _ReplacementCheck:
    take: ExportTake
    entry: TakeEntry
    allow_loss: bool

    def require_input(self) -> None:
        """Raise `PolarrigError` if the input is unreachable, or lacks an exported image."""
        self.take.handle.require_unchanged(allow_offline=False)
        if self.allow_loss or not has_source_changed(self.take):
            return
        loaded, frame_count = self.take.handle.loaded, self.entry.frames
        if len(loaded) < frame_count:
            raise make_loss_error(f"it has {len(loaded)} frames, and had {frame_count}")
        for view in create_pinhole_views(loaded.rig):
            name, source_name = view.camera.name, view.source_camera.name
            if name not in self.entry.sizes:
                continue
            for frame in sorted(set(range(frame_count)) - set(self.entry.missing.get(name, ()))):
                if source_name not in loaded.views or not loaded.has_image(source_name, frame):
                    raise make_loss_error(f"frame {frame} of {source_name} is missing or corrupt")


def find_unreplaceable_takes(
    takes: Sequence[ExportTake], release: DatasetRelease, pool: WorkerPool, allow_loss: bool
) -> dict[str, str]:
    """Return an error message for each of `takes` whose released files must be kept, by name."""
    checks = [
        _ReplacementCheck(take, entry, allow_loss)
        for take in takes
        if (entry := release.takes.get(take.name))
    ]
    outcomes = pool.run_jobs("Checking input", _ReplacementCheck.require_input, checks)
    return {outcome.job.take.name: outcome.error for outcome in outcomes if outcome.error}
