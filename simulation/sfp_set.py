"""`polarrig simulate --sfp-set`: a large training set with true labels, in PHSPD's layout."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from polarrig.errors import PolarrigError
from polarrig.geometry.camera import Camera, Rig
from polarrig.geometry.mesh import compute_vertex_normals
from polarrig.phspd.labels import BodyLabels, ClothingOffsets
from polarrig.phspd.layout import DEFAULT_FPS, POLAR_CAMERA, TakeFiles
from polarrig.phspd.manifest import Manifest, SubjectEntry, TakeEntry
from polarrig.phspd.writer import TakeWriter, write_manifest
from polarrig.settings import Split
from polarrig.utils.processes import map_in_processes
from polarrig.utils.progress import show_progress_bar
from simulation.motion.actions import ACTION_NAMES, generate_action_clip
from simulation.motion.clip import MotionClip
from simulation.motion.files import read_motion
from simulation.scene.subject import SimulatedSubject, generate_subject
from simulation.sfp_outfits import dress_subject
from simulation.sfp_realistic import (
    render_realistic_sample,
    sample_realistic_camera,
    sample_varied_pose,
)
from simulation.sfp_samples import SyntheticSample, build_sample_camera, render_sample, sample_pose

logger = logging.getLogger(__name__)

MAX_SUBJECTS, MAX_FRAMES, IMAGE_SIZE_RANGE_PX = 20_000, 20_000, (64, 2048)

_HOLDOUT_DIVISOR = 10
"""Validation and test each get the number of subjects, and of motions, divided by this."""
_MAX_HOLDOUT_COUNT = 100
_MIN_FRAMES_PER_WORKER = 100
_IDEAL_SAMPLE_PROBABILITY = 0.06
"""The fraction of a realistic set's training samples that are ideal, as a segmented image is."""


def simulate_sfp_set(
    dataset: Path,
    *,
    subjects: int = 200,
    frames: int = 50,
    size: int = 256,
    seed: int = 0,
    motions: Sequence[Path] = (),
    test_motions: Sequence[Path] = (),
    body_model: Path | None = None,
    realistic: bool = False,
) -> Manifest:
    """Write a dataset of independent synthetic samples. No subject or motion is in two splits.

    Args:
        dataset: The output directory, which must be empty or absent.
        subjects: The number of subjects, from 1 to 20,000.
        frames: The number of samples per subject, from 1 to 20,000.
        size: The width and height of the images, from 64 to 2,048 pixels.
        seed: The random seed, 0 or more.
        motions: BVH or AMASS files that supply poses, in addition to the built-in actions.
        test_motions: Motion files that supply all the poses of the test split, if any are given.
        body_model: The path of the subjects' body model, or None for the bundled one.
        realistic: Whether to vary the lenses, materials, shadows, backgrounds and sensor errors.
            Otherwise the images are the paper's: ideal diffuse reflection on a black background.

    Returns:
        The dataset's manifest.

    Raises:
        PolarrigError: A value is out of range, `dataset` is not empty, or a motion or model file
            is unusable.
    """
    min_size, max_size = IMAGE_SIZE_RANGE_PX
    limits = (1, subjects, MAX_SUBJECTS), (1, frames, MAX_FRAMES), (min_size, size, max_size)
    if seed < 0 or not all(minimum <= value <= maximum for minimum, value, maximum in limits):
        raise PolarrigError(
            f"Cannot simulate {subjects=}, {frames=}, {size=}, {seed=}; expected 1 to "
            f"{MAX_SUBJECTS} subjects, 1 to {MAX_FRAMES} frames, a size of {min_size} to "
            f"{max_size} and a seed of 0 or more."
        )
    if dataset.exists() and (not dataset.is_dir() or any(dataset.iterdir())):
        raise PolarrigError(f"{dataset} is not empty. Simulate the set into a new directory.")
    clips_by_split = _load_clips_by_split(motions, test_motions, seed)
    splits, dataset = _assign_splits(subjects), dataset.resolve()
    dataset.parent.mkdir(parents=True, exist_ok=True)
    logger.info("Simulating %d samples each of %d subjects into %s", frames, subjects, dataset)

    # A partial set would look complete, so it is written elsewhere and moved into place at the end.
    with TemporaryDirectory(prefix=".partial", dir=dataset.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / "set"
        write_subject = partial(
            _write_subject,
            dataset=staging_directory,
            frame_count=frames,
            size=size,
            seed=seed,
            clips_by_split=clips_by_split,
            body_model=body_model,
            realistic=realistic,
        )
        worker_count = subjects * frames // _MIN_FRAMES_PER_WORKER
        subject_entries, take_entries = {}, {}
        with (
            map_in_processes(write_subject, list(enumerate(splits)), worker_count) as entries,
            show_progress_bar("Simulating", subjects * frames) as advance,
        ):
            for subject_entry, take_entry in entries:
                subject_entries[take_entry.subject] = subject_entry
                take_entries[f"{take_entry.subject}_shots"] = take_entry
                advance(frames)
        manifest = write_manifest(staging_directory, subject_entries, take_entries)
        dataset.mkdir(exist_ok=True)
        for path in sorted(staging_directory.iterdir(), key=Path.is_file):  # Directories first.
            path.rename(dataset / path.name)
    return manifest


def _write_subject(
    index_and_split: tuple[int, Split],
    *,
    dataset: Path,
    frame_count: int,
    size: int,
    seed: int,
    clips_by_split: Mapping[Split, list[MotionClip]],
    body_model: Path | None,
    realistic: bool,
) -> tuple[SubjectEntry, TakeEntry]:
    """Generate one subject and write their take. The result depends only on the arguments."""
    index, split = index_and_split
    name, subject = f"person{index + 1:04}", generate_subject((seed, index, 2), body_model)
    rng = np.random.default_rng((seed, index, 3))
    camera = sample_realistic_camera(size, rng) if realistic else build_sample_camera(size)
    rig = Rig((camera, replace(camera, name="color1", kind="color")))
    writer = TakeWriter(TakeFiles(dataset, f"{name}_shots"), rig)
    generate_samples = _generate_realistic_samples if realistic else _generate_ideal_samples
    samples = generate_samples(subject, clips_by_split[split], camera, split, rng)
    _write_samples(writer, subject, islice(samples, frame_count), split)
    model = subject.body.model
    subject_entry = SubjectEntry(
        gender=subject.gender, split=split, body_model=model.name, body_model_digest=model.digest
    )
    return subject_entry, writer.finalize_take(subject=name, frames=frame_count, fps=DEFAULT_FPS)


def _assign_splits(count: int) -> list[Split]:
    """Return each item's split, training first. Validation needs three items, and test two."""
    holdout_count = min(max(1, count // _HOLDOUT_DIVISOR), _MAX_HOLDOUT_COUNT)
    validation_count, test_count = holdout_count * (count > 2), holdout_count * (count > 1)
    counts: dict[Split, int] = {
        "train": count - validation_count - test_count,
        "validation": validation_count,
        "test": test_count,
    }
    return [split for split, split_count in counts.items() for _ in range(split_count)]


def _load_clips_by_split(
    motions: Sequence[Path], test_motions: Sequence[Path], seed: int
) -> Mapping[Split, list[MotionClip]]:
    """Distribute the built-in actions and `motions` at random over the splits.

    If there are `test_motions`, they form the test split, and its other clips go to training.
    """
    test_paths = {path.resolve() for path in test_motions}
    paths = dict.fromkeys(path.resolve() for path in motions if path.resolve() not in test_paths)
    rng = np.random.default_rng(seed)
    clips = [*(generate_action_clip(name, rng) for name in ACTION_NAMES), *map(read_motion, paths)]
    clips_by_split: dict[Split, list[MotionClip]] = {"train": [], "validation": [], "test": []}
    for index, split in zip(rng.permutation(len(clips)), _assign_splits(len(clips)), strict=True):
        clips_by_split["train" if split == "test" and test_paths else split].append(clips[index])
    clips_by_split["test"] += map(read_motion, test_motions)
    return clips_by_split


def _generate_ideal_samples(
    subject: SimulatedSubject,
    clips: Sequence[MotionClip],
    camera: Camera,
    split: Split,
    rng: np.random.Generator,
) -> Iterator[SyntheticSample]:
    while True:
        yield render_sample(subject, sample_pose(clips, rng, augment=split == "train"), camera, rng)


def _generate_realistic_samples(
    subject: SimulatedSubject,
    clips: Sequence[MotionClip],
    camera: Camera,
    split: Split,
    rng: np.random.Generator,
) -> Iterator[SyntheticSample]:
    dressed, is_training = dress_subject(subject, rng), split == "train"
    while True:
        pose = (
            sample_varied_pose(clips, rng)
            if is_training
            else sample_pose(clips, rng, augment=False)
        )
        if is_training and rng.random() < _IDEAL_SAMPLE_PROBABILITY:
            yield render_sample(subject, pose, camera, rng)
        else:
            yield render_realistic_sample(dressed, pose, camera, rng)


def _write_samples(
    writer: TakeWriter, subject: SimulatedSubject, samples: Iterable[SyntheticSample], split: Split
) -> None:
    label_rows, boxes = [], []
    for frame, sample in enumerate(samples):
        writer.write_polarization(frame, sample.channels, jpegs=False)
        writer.write_image("color1", frame, sample.color)
        writer.write_normals(frame, sample.normals)
        boxes.append(writer.write_mask(POLAR_CAMERA, frame, sample.mask))
        if split != "train":  # Only evaluation reads the clothing.
            writer.write_clothing(frame, _compute_clothing_offsets(subject, sample))
        label_rows.append((frame, sample.translation, subject.betas, sample.pose, sample.joints))
    labels = BodyLabels(*map(np.array, zip(*label_rows, strict=True)))
    writer.write_bodies(labels)
    writer.write_boxes(labels.frames, {POLAR_CAMERA: np.array(boxes)})


def _compute_clothing_offsets(
    subject: SimulatedSubject, sample: SyntheticSample
) -> ClothingOffsets:
    """Measure the clothed surface along the normals of the body that the labels describe."""
    model = subject.body.model
    vertices = model.with_shape(subject.betas).with_pose(sample.pose, sample.translation).vertices
    normals = compute_vertex_normals(vertices, model.faces)
    offsets_m = ((sample.clothed_vertices - vertices) * normals).sum(1)
    return ClothingOffsets(offsets_m, observed=np.ones(len(vertices), bool))
