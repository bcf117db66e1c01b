"""The `phspd` format: one dataset of images and labels, built by `annotate.export.dataset`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from annotate.export.dataset.labels import MISSING_POLARIZATION_REASON
from annotate.export.dataset.pinholes import create_pinhole_views
from annotate.export.dataset.release import DATASET_FORMAT, DatasetRelease
from annotate.export.dataset.replacement import find_unreplaceable_takes
from annotate.export.dataset.takes import find_current_entry, write_takes
from annotate.export.exporter import ExportContext, ExportCounts, Exporter
from annotate.export.state import STATE_DIRECTORY, ExportState
from annotate.export.study_index import StudyIndex
from annotate.export.take import ExportTake
from polarrig.errors import PolarrigError
from polarrig.phspd.layout import TakeFiles
from polarrig.phspd.manifest import MANIFEST_FILE_NAME, TakeEntry
from polarrig.take import TakeInfo

logger = logging.getLogger(__name__)


class PhspdExporter(Exporter):
    """Writes takes in PHSPD's layout, and keeps the manifest consistent with their files."""

    def __init__(self) -> None:
        self._valid_calibrations: set[str] = set()

    def check_output_directory(self, index: StudyIndex, output_directory: Path) -> None:
        """Reject a directory that contains a study, another dataset or the study's own images."""
        # Publishing a directory that contains a study would leak the study's keys.
        if (
            index.study.root.is_relative_to(output_directory)
            or (output_directory / "study.toml").exists()
        ):
            raise PolarrigError(
                f"{output_directory} contains a study. Export to a separate directory."
            )
        markers = Path(STATE_DIRECTORY, DATASET_FORMAT), MANIFEST_FILE_NAME
        if any((output_directory / marker).exists() for marker in markers):
            if name := index.readers_by_path.get(output_directory):
                raise PolarrigError(
                    f"Take {name!r} reads its images from {output_directory}. "
                    "Export to another directory."
                )
            return
        for name in ("pose", "color", "depth", "mask"):
            if (output_directory / name).exists():
                raise PolarrigError(
                    f"{output_directory} contains {name!r}, which is not from an export. "
                    "Export to a separate directory."
                )

    def check_take(self, index: StudyIndex, info: TakeInfo, state: ExportState) -> None:
        """Reject a take whose rig does not have exactly one polarization camera."""
        if (calibration := index.study.get_calibration_name(info)) not in self._valid_calibrations:
            create_pinhole_views(index.study.rig(info))
            self._valid_calibrations.add(calibration)

    def find_output_paths(self, state: ExportState) -> list[Path]:
        return list(TakeFiles(state.output_directory, state.take_name).find_directories())

    def is_blurred(self, state: ExportState, release: DatasetRelease) -> bool:
        return (entry := release.takes.get(state.take_name)) is not None and entry.faces_blurred

    def export_takes(self, takes: Sequence[ExportTake], context: ExportContext) -> None:
        release, result = context.release, context.result
        entries = {take.name: find_current_entry(take) for take in takes}
        outdated_takes = [take for take in takes if entries[take.name] is None]
        errors = find_unreplaceable_takes(outdated_takes, release, context.pool, context.allow_loss)
        errors |= release.find_conflicts([take for take in takes if take.name not in errors])
        result.failed |= errors
        takes = [take for take in takes if take.name not in errors]

        for take in takes:
            release.update_take(take, entries[take.name])
        result.unchanged.extend(take.name for take in takes if take.name in release.takes)
        release.save_manifest()
        outdated_takes = [take for take in takes if take.name not in release.takes]
        for take, entry_or_error in write_takes(outdated_takes, context.pool):
            if isinstance(entry_or_error, str):
                result.failed[take.name] = entry_or_error
            else:
                release.update_take(take, entry_or_error)
                release.save_manifest()
                logger.info("Exported %s", take.name)
                result.written.append(take.name)

        manifest = release.finalize_dataset()
        result.incompatibilities.extend(manifest.incompatibilities)
        result.empty_splits = manifest.empty_splits
        if message := release.describe_missing_test_split():
            result.failed[MANIFEST_FILE_NAME] = message
        for take in takes:
            if entry := release.takes.get(take.name):
                result.counts[take.name] = _count_frames(take, entry)


def _count_frames(take: ExportTake, entry: TakeEntry) -> ExportCounts:
    return ExportCounts(
        frame_count=entry.frames,
        labelled_count=entry.frames - len(entry.discarded),
        flagged_count=len(take.flagged_frames),
        missing_polarization_count=[*entry.discarded.values()].count(MISSING_POLARIZATION_REASON),
        blank_image_counts={camera: len(frames) for camera, frames in entry.missing.items()},
    )
