"""`verify`: check that a dataset is complete, unaltered and consistent with its images."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from annotate.parallel.workers import WorkerPool
from annotate.verify.consistency import find_inconsistencies
from annotate.verify.inventory import FileInventory, find_corrupt_images
from polarrig.errors import PolarrigError
from polarrig.io.footage import list_visible_paths
from polarrig.phspd.dataset import Dataset
from polarrig.phspd.manifest import MANIFEST_FILE_NAME, Manifest
from polarrig.phspd.published import find_incompatibilities

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VerificationResult:
    """The outcome of `verify`."""

    take_count: int
    """The number of takes in the dataset."""
    frame_count: int
    """The number of frames in all of its takes."""
    has_checksums: bool
    """False for the original dataset, which has no manifest."""
    problems: list[str] = field(default_factory=list)
    """One message per error. The dataset is valid if this is empty."""
    incompatibilities: list[str] = field(default_factory=list)
    """The reasons why the PHSPD authors' readers cannot open the dataset. They are not errors."""
    empty_splits: list[str] = field(default_factory=list)
    """The splits of an export that have no labelled frame."""


@dataclass(frozen=True)
class _VerificationJob:
    dataset: Dataset
    take_name: str
    body_model: Path | None


def verify(
    root: Path | str,
    *,
    body_model: Path | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> VerificationResult:
    """Check every file's presence and checksum, and reproject some frames of every take.

    Args:
        root: The dataset's directory.
        body_model: The SMPL file or directory that the labels were fitted with. If it is given,
            or the dataset uses the bundled model, the parameters must reproduce the joints.
        workers: The number of local worker processes. The default is one per core.
        scheduler: The address of a dask scheduler to use instead of local workers.

    Returns:
        The dataset's size and all problems found.

    Raises:
        PolarrigError: `root` contains no takes, or its manifest is invalid.
    """
    dataset = Dataset.open(root)
    logger.info("Verifying %d takes in %s", len(dataset.takes), dataset.root)
    problems = _check_root_directory(dataset)
    # A worker can have a different working directory.
    body_model = body_model and Path(body_model).resolve()
    jobs = [
        _VerificationJob(_restrict_to_take(dataset, name), name, body_model)
        for name in dataset.takes
    ]
    with WorkerPool(workers, scheduler) as pool:
        problems_by_take = {
            outcome.job.take_name: [outcome.error] if outcome.error else outcome.result or []
            for outcome in pool.run_jobs("Verifying", _verify_take, jobs)
        }
    for name in dataset.takes:
        problems += [f"{name}: {problem}" for problem in problems_by_take[name]]
    manifest = dataset.manifest
    return VerificationResult(
        take_count=len(dataset.takes),
        frame_count=sum(take.frame_count for take in dataset),
        has_checksums=manifest is not None,
        problems=problems,
        incompatibilities=list(find_incompatibilities(manifest)) if manifest else [],
        empty_splits=manifest.empty_splits if manifest else [],
    )


def _restrict_to_take(dataset: Dataset, name: str) -> Dataset:
    """Reduce the manifest to one take, so that the job is cheap to send to a worker."""
    if (manifest := dataset.manifest) is not None:
        manifest = Manifest(subjects=manifest.subjects, takes={name: manifest.takes[name]})
    return Dataset(dataset.root, manifest)


def _check_root_directory(dataset: Dataset) -> list[str]:
    """Check the top-level files, and look for takes that the manifest does not list."""
    root, manifest = dataset.root, dataset.manifest
    if manifest is None:
        if (root / "meta").exists():  # Only exports have this directory.
            return [f"{MANIFEST_FILE_NAME} is missing. Export or copy it again."]
        return []
    existing_files = {name for name in manifest.checksums if (root / name).is_file()}
    inventory = FileInventory.from_checksums(manifest.checksums, root, existing_files)
    existing_takes = {
        unquote(path.name)
        for parent in (root / "polarization_images", root / "pose")
        if parent.is_dir()
        for path in list_visible_paths(parent)
    }
    return inventory.describe_problems() + [
        f"{name}: the take has files but is not in the manifest. Finish its export, or delete them."
        for name in sorted(existing_takes - manifest.takes.keys())
    ]


def _verify_take(job: _VerificationJob) -> list[str]:
    take, problems = job.dataset.takes[job.take_name], []
    try:
        inventory = FileInventory.from_take(take)
        problems += inventory.describe_problems()
        if take.entry is None:
            problems += find_corrupt_images(take)
        problems += find_inconsistencies(take, inventory.altered_frames, job.body_model)
    except PolarrigError as error:
        logger.debug("Cannot finish verifying %s", take.name, exc_info=True)
        problems.append(str(error))
    return problems
